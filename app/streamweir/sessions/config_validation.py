"""Validates the settings of sessions, MCP servers and hooks at start-up."""

import shutil
from importlib.util import find_spec

from streamweir.common.regex import PatternError
from streamweir.gateway.hooks import import_function
from streamweir.sessions.guardrails.factory import find_duplicate_rule_name
from streamweir.sessions.guardrails.rules import RuleSet
from streamweir.settings import Configuration


def check_session_settings(config: Configuration) -> None:
    """Raises `ConfigError`."""
    _check_hooks(config)
    _check_rules(config)
    _check_mcp_servers(config)


def _check_hooks(config: Configuration) -> None:
    for name, reference in config.settings.hooks:
        try:
            if isinstance(reference, str):
                import_function(reference)
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            raise config.build_config_error(
                "hooks", name, text=f"cannot be loaded ({cause})."
            ) from None


def _check_rules(config: Configuration) -> None:
    rules = config.settings.sessions.rules
    if name := find_duplicate_rule_name(rules):
        raise config.build_config_error("sessions", "rules", text=f"has two rules named {name!r}.")
    try:
        RuleSet(rules)
    except PatternError as error:
        raise config.build_config_error(
            "sessions", "rules", text=f"is not usable. {error}"
        ) from None


def _check_mcp_servers(config: Configuration) -> None:
    servers = config.settings.mcp_servers
    if servers and find_spec("mcp") is None:
        raise config.build_config_error("mcp_servers", text="needs its SDK: pip install '.[mcp]'")
    for name, server in servers.items():
        for variable in filter(None, [*server.pass_env, server.token_env]):
            if variable not in config.variables:
                message = f"needs the variable {variable}, which is not set."
                raise config.build_config_error("mcp_servers", name, text=message)
        # With `cwd` or `PATH` set, the gateway's own search path does not apply.
        has_custom_search_path = server.cwd or "PATH" in server.env
        if server.command and not has_custom_search_path and not shutil.which(server.command[0]):
            message = f"names {server.command[0]!r}, and there is no such program."
            raise config.build_config_error("mcp_servers", name, "command", text=message)
