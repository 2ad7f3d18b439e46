"""A provider's extra request headers, from its settings and its vendor's variables."""

import re
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from streamweir.common.errors import ConfigError
from streamweir.settings import Configuration
from streamweir.settings.providers import ProviderSettings

# These belong to one vendor's own provider, and are never sent by another provider.
_VENDOR_HEADER_VARIABLES: Final[Mapping[str, Mapping[str, str]]] = {
    "anthropic": {"anthropic-workspace-id": "ANTHROPIC_WORKSPACE_ID"},
    "openai": {"openai-organization": "OPENAI_ORG_ID", "openai-project": "OPENAI_PROJECT_ID"},
}
# These determine how the HTTP message is framed and decoded.
_RESERVED_HEADERS: Final = frozenset(
    {"host", "connection", "keep-alive", "upgrade", "te", "trailer", "expect", "transfer-encoding"}
    | {"content-length", "content-type", "content-encoding", "accept-encoding"}
)
_CLOUD_CREDENTIAL_HEADERS: Final = frozenset(
    {"authorization", "api-key", "x-amz-date", "x-amz-security-token"}
)
_HEADER_NAME: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CREDENTIAL_NAME: Final = re.compile(r"auth|key|token|secret|password|cookie")


class ProviderHeaders(NamedTuple):
    # By lowercase name.
    values: Mapping[str, str]
    secrets: tuple[str, ...]


def resolve_headers(
    provider_name: str, provider_settings: ProviderSettings, config: Configuration
) -> ProviderHeaders:
    """Raises `ConfigError` for a header that cannot be sent. No message contains a value."""
    values: dict[str, str] = {}
    secrets: set[str] = set()
    for setting, name, value in _read_entries(provider_name, provider_settings, config):
        name = name.lower()
        if message := _validate_header(
            name, value, values, is_cloud=provider_settings.cloud is not None
        ):
            raise config.build_config_error("providers", provider_name, setting, text=message)
        values[name] = value
        if setting == "headers_env" or _CREDENTIAL_NAME.search(name):
            # An error may quote the token without its scheme, such as `Bearer`.
            secrets |= {value, value.partition(" ")[2]}
    if not provider_settings.cloud and provider_settings.host in (None, provider_name):
        for name, variable in _VENDOR_HEADER_VARIABLES.get(provider_name, {}).items():
            if variable in config.variables and name not in values:
                values[name] = read_header_variable(variable, config)
    return ProviderHeaders(values, tuple(secrets))


def read_header_variable(variable: str, config: Configuration) -> str:
    value = config.variables[variable]
    if not (value.isascii() and value.isprintable()) or value[0] in "\"'":
        raise ConfigError(
            f"{variable} contains a quote, a line break or a non-printable or non-ASCII character. "
            "Paste it again, as plain text."
        )
    return value


def require_variable(variable: str, config: Configuration, *path: str) -> None:
    """Raises `ConfigError` about the setting at `path` if `variable` is not set."""
    if variable not in config.variables:
        # A key pasted here by mistake can look like a name, and must not be printed.
        display_name = variable if variable.isupper() else "a variable"
        message = f"names {display_name}, which is not set. Set it in the environment or in .env."
        raise config.build_config_error(*path, text=message)


def _read_entries(
    provider_name: str, provider_settings: ProviderSettings, config: Configuration
) -> Iterator[tuple[str, str, str]]:
    """Yields the setting, name and value of each configured header."""
    for name, value in provider_settings.headers.items():
        yield "headers", name, value.get_secret_value().strip()
    for name, variable in provider_settings.headers_env.items():
        require_variable(variable, config, "providers", provider_name, "headers_env", name)
        yield "headers_env", name, read_header_variable(variable, config)


def _validate_header(
    name: str, value: str, previous_headers: Mapping[str, str], *, is_cloud: bool
) -> str | None:
    """Returns an error message, or None if the header is valid."""
    if not _HEADER_NAME.fullmatch(name):
        # The name is not quoted, since it may be a whole `Name: secret` line.
        return 'has an invalid header name. Use no spaces or colons, as in { "X-Team" = "..." }.'
    if name in _RESERVED_HEADERS or (is_cloud and name in _CLOUD_CREDENTIAL_HEADERS):
        return f"cannot set `{name}`, which the gateway sets or manages itself. Remove it."
    if name in previous_headers:
        return f"sets `{name}` a second time. Header names are case-insensitive."
    if not (value.isascii() and value.isprintable()):
        return f"has a value for `{name}` with a line break or a non-ASCII character."
    return None
