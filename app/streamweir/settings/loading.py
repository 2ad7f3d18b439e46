"""Loads the settings. Precedence: flags, the environment, `.env`, then the TOML file."""

import io
import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from dotenv import dotenv_values
from dotenv.parser import parse_stream
from pydantic import ValidationError
from pydantic_settings import EnvSettingsSource, SettingsError

from streamweir.common.errors import ConfigError
from streamweir.common.validation_messages import (
    ValidationIssue,
    find_closest_name,
    list_validation_issues,
)
from streamweir.settings.root import ENV_PREFIX, Settings

DEFAULT_CONFIG_FILE = Path("streamweir.toml")
DOTENV_FILE = Path(".env")
CONFIG_FILE_VARIABLE = f"{ENV_PREFIX}CONFIG"
# The tables within a named table whose own keys are case-sensitive.
_CASE_SENSITIVE_TABLES = ("env", "tool_fees")


@dataclass(frozen=True, slots=True)
class Configuration:
    settings: Settings
    # The non-empty variables of `.env` and the environment, which takes precedence.
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    file: Path | None = None
    # The content of `file`.
    text: str | None = field(default=None, repr=False)
    # The command-line settings, which a reload applies again.
    flags: Mapping[str, Any] = field(default_factory=dict)
    # Whether an earlier configuration of this process had a caller's key, and an admin key.
    had_keys: bool = False
    had_admin_key: bool = False

    def build_config_error(self, *path: str, text: str) -> ConfigError:
        """Build an error for the setting at `path`, naming the file or variable that set it."""
        return ConfigError(_format_issue(ValidationIssue(path, text), self.variables, self.file))


def load_config(file: Path | None = None, **flags: Any) -> Configuration:
    """Raises `ConfigError` with the location of each invalid setting and how to correct it."""
    variables = _read_variables()
    if file is None and CONFIG_FILE_VARIABLE in variables:
        file = Path(variables[CONFIG_FILE_VARIABLE]).expanduser()
    if file is None and DEFAULT_CONFIG_FILE.exists():
        file = DEFAULT_CONFIG_FILE
    flags = {name: value for name, value in flags.items() if value is not None}
    text = _read_text(file) if file else None
    file_values = _parse_toml(file, text) if text else {}
    values = _merge_tables(file_values, _parse_variables(variables)) | flags
    try:
        settings = Settings.model_validate(values)
    except ValidationError as error:
        issues = list_validation_issues(error, Settings, values)
        raise ConfigError(
            "\n".join(_format_issue(issue, variables, file) for issue in issues)
        ) from None
    return Configuration(settings, variables, file, text, flags)


def reload_config(config: Configuration) -> Configuration:
    """Loads the sources of `config` again."""
    # A pipe would be empty on a second read.
    if config.file and not config.file.is_file():
        raise ConfigError(f"{config.file} is missing, or is not a regular file.")
    return load_config(config.file, **config.flags)


def read_regular_file(file: Path) -> str | None:
    """Returns None if `file` is not a regular file of UTF-8 text, or cannot be read."""
    try:
        return _read_text(file) if file.is_file() else None
    except (ConfigError, OSError):
        return None


def _read_text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"{file} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{file} is not UTF-8 text. Save it again as UTF-8.") from None


def _parse_toml(file: Path | None, text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(
            f'{file} is not valid TOML: {error}. Write one `name = "value"` to a line, '
            "with text in straight quotes."
        ) from None


def _read_variables() -> dict[str, str]:
    text = _read_text(DOTENV_FILE) if DOTENV_FILE.is_file() else ""
    for line in parse_stream(io.StringIO(text)):
        if line.error or (line.key and not (line.key.isidentifier() and line.value is not None)):
            # dotenv would skip the line, which could silently drop a key or a limit.
            raise ConfigError(
                f"{DOTENV_FILE}, line {line.original.line}: write it as NAME=value, "
                "or start it with # to comment it out."
            )
    layers = (dotenv_values(stream=io.StringIO(text)), os.environ)
    return {
        name: value.strip()
        for layer in layers
        for name, value in layer.items()
        if value and value.strip()
    }


def _parse_variables(variables: Mapping[str, str]) -> dict[str, Any]:
    own_variables = {
        name: value for name, value in variables.items() if name.upper().startswith(ENV_PREFIX)
    }
    for name in map(str.upper, own_variables):
        section, *nested_names = name.removeprefix(ENV_PREFIX).lower().split("__")
        if section not in Settings.model_fields and (suggestion := _suggest_setting_name(section)):
            corrected_name = "__".join([ENV_PREFIX + suggestion, *nested_names]).upper()
            raise ConfigError(f"{name} is not a setting. Did you mean {corrected_name}?")
    source = EnvSettingsSource(Settings)
    source.env_vars = {_normalize_case(name): value for name, value in own_variables.items()}
    try:
        return source()
    except SettingsError as error:
        raise ConfigError(
            f"A {ENV_PREFIX} variable is not usable ({error}). Give a list or a table as JSON, "
            f"or one of its values after two underscores, as in {ENV_PREFIX}RETRY__MAX_ATTEMPTS."
        ) from None


def _normalize_case(variable_name: str) -> str:
    """Lowercases the name, except for a key such as TOKEN in `MCP_SERVERS__NAME__ENV__TOKEN`."""
    match variable_name.split("__"):
        case [_, _, table, key] if table.lower() in _CASE_SENSITIVE_TABLES:
            return variable_name.removesuffix(key).lower() + key
    return variable_name.lower()


def _suggest_setting_name(unknown_name: str) -> str | None:
    """Match only close typos, because Kubernetes also sets variables with a service's prefix."""
    names = list(Settings.model_fields)
    for name, setting in Settings.model_fields.items():
        names += [
            f"{name}__{nested_name}"
            for nested_name in getattr(setting.annotation, "model_fields", ())
        ]
    return find_closest_name(unknown_name, names, cutoff=0.85)


def _merge_tables(base: dict[str, Any], overrides: dict[str, Any]) -> dict[str, Any]:
    merged = dict(base)
    # Variable names are case-insensitive, and must match a table such as [providers.Local].
    names_by_lowercase = {name.lower(): name for name in base}
    for override_name, value in overrides.items():
        name = names_by_lowercase.get(override_name.lower(), override_name)
        are_both_tables = isinstance(value, dict) and isinstance(base.get(name), dict)
        merged[name] = _merge_tables(base[name], value) if are_both_tables else value
    return merged


def _format_issue(issue: ValidationIssue, variables: Mapping[str, str], file: Path | None) -> str:
    names = {name.upper(): name for name in variables}
    for length in range(len(issue.path), 0, -1):
        variable_name = (ENV_PREFIX + "__".join(map(str, issue.path[:length]))).upper()
        if name := names.get(variable_name):
            source = "the environment" if name in os.environ else DOTENV_FILE
            return f"{name} in {source}: `{issue.location}` {issue.message}"
    subject = f"`{issue.location}`" if issue.path else "The configuration"
    return f"{file}: {subject} {issue.message}" if file else f"{subject} {issue.message}"
