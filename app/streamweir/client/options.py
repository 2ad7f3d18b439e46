"""Client configuration: base URL, API key and timeouts."""

import os
import re
from dataclasses import dataclass, field
from typing import Any, Final

import httpx2

from streamweir.stream.wire import QUOTED_KEY_HINT, is_quoted

DEFAULT_URL: Final = "http://127.0.0.1:8000"
# Longer than the gateway's ping interval (15 s), and shorter than its resume grace period (30 s).
IDLE_TIMEOUT_SECONDS: Final = 20.0
RESUME_TIMEOUT_SECONDS: Final = 30.0

_LOOPBACK_HOST_PATTERN: Final = re.compile(r"(.+\.)?localhost|127(\.\d+){3}|::1")


@dataclass(frozen=True, slots=True)
class ClientOptions:
    url: str
    headers: dict[str, str] = field(repr=False)
    idle_timeout: float
    resume_timeout: float

    def build_http_arguments(self) -> dict[str, Any]:
        return {
            # Each stream occupies a connection, and a cancel request must not wait for one.
            "limits": httpx2.Limits(max_connections=None, max_keepalive_connections=20),
            # A proxy would resolve a loopback address to its own host.
            "trust_env": not _LOOPBACK_HOST_PATTERN.fullmatch(httpx2.URL(self.url).host),
        }


def resolve_gateway_url(url: str | None) -> str:
    text = (url or os.environ.get("STREAMWEIR_URL") or DEFAULT_URL).strip()
    try:
        parsed = httpx2.URL(text if "://" in text else f"http://{text}")
    except httpx2.InvalidURL:
        parsed = httpx2.URL()
    # Neither message quotes the URL, which may contain a key.
    if parsed.scheme not in ("http", "https") or not parsed.host or (parsed.port or 0) > 65535:
        raise ValueError(f"The gateway's URL should look like {DEFAULT_URL}.")
    if parsed.userinfo or parsed.query or parsed.fragment:
        raise ValueError("The gateway's URL takes no password or query. A key goes in a header.")
    return str(parsed).rstrip("/").removesuffix("/v1")


def build_auth_headers(api_key: str | None) -> dict[str, str]:
    key = (os.environ.get("STREAMWEIR_API_KEY", "") if api_key is None else api_key).strip()
    if is_quoted(key):
        source = "STREAMWEIR_API_KEY" if api_key is None else "`api_key`"
        raise ValueError(f"{source} is enclosed in quotes: {QUOTED_KEY_HINT}.")
    # The HTTP library's error message would contain the key.
    if not (key.isascii() and key.isprintable()):
        raise ValueError("The API key has a character that is invalid in an HTTP header.")
    return {"authorization": f"Bearer {key}"} if key else {}
