"""Validation of `valkey_url`, the URL of a Valkey or Redis server."""

from typing import Annotated, Final
from urllib.parse import parse_qsl, urlsplit

from pydantic import AfterValidator, SecretStr

# Maps each accepted scheme to the scheme that the client library expects.
_SCHEMES: Final = {
    "redis": "redis",
    "rediss": "rediss",
    "valkey": "redis",
    "valkeys": "rediss",
    "unix": "unix",
}
_OPTIONS: Final = ("db", "username", "password")
_TLS_OPTIONS: Final = (
    "ssl_ca_certs",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_cert_reqs",
    "ssl_check_hostname",
)
_INVALID_URL_MESSAGE: Final = (
    "give valkey://HOST:PORT/DB or redis://HOST:PORT/DB (valkeys:// or rediss:// for TLS), "
    "or unix:///PATH, with any of / ? # @ [ ] in a password percent-encoded"
)


def _normalize_url(secret: SecretStr) -> SecretStr:
    """Errors never quote the URL: in a mistyped URL, any part could be the password."""
    raw_scheme, _, remainder = secret.get_secret_value().strip().partition("://")
    scheme = _SCHEMES.get(raw_scheme.lower())
    url = f"{scheme}://{remainder}"
    if scheme is None or not _is_valid_server_url(url):
        raise ValueError(_INVALID_URL_MESSAGE)
    allowed_options = _OPTIONS + (_TLS_OPTIONS if scheme == "rediss" else ())
    options = dict(parse_qsl(urlsplit(url).query, keep_blank_values=True))
    if options.keys() - allowed_options or not options.get("db", "0").isdecimal():
        raise ValueError(f"after the ?, give only {', '.join(allowed_options)}; db is a number")
    return SecretStr(url)


def _is_valid_server_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        port = parts.port
    except ValueError:
        return False
    if parts.scheme == "unix":
        return bool(parts.path) and not parts.hostname
    database = parts.path.strip("/") or "0"
    return bool(parts.hostname) and port != 0 and database.isdecimal() and not parts.fragment


ValkeyUrl = Annotated[SecretStr, AfterValidator(_normalize_url)]
