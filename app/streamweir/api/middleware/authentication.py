"""The access rules: API keys, stream tokens, and the restrictions of a gateway without keys."""

import ipaddress
import re
import time
from collections.abc import Iterator, Mapping
from functools import lru_cache
from typing import Final
from urllib.parse import parse_qsl

from starlette.types import Scope

from streamweir.api.compat import InboundProtocol, find_key_protocol, find_protocol
from streamweir.api.dependencies import ADMIN_PREFIX, MISSING_KEY_MESSAGE, REQUEST_STATE_KEY
from streamweir.common.errors import GatewayError
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.keys import get_configured_keys
from streamweir.settings import Configuration
from streamweir.settings.accounting import hash_key
from streamweir.storage.keys.records import has_had_stored_keys

_PROBE_PATHS: Final = frozenset({"/healthz", "/readyz"})
_PROXY_HEADERS: Final = frozenset(
    {
        b"cf-connecting-ip",
        b"forwarded",
        b"true-client-ip",
        b"via",
        b"x-forwarded-for",
        b"x-forwarded-host",
        b"x-forwarded-proto",
        b"x-real-ip",
    }
)
_TOKEN_PATH_PATTERN: Final = re.compile(r"/v1/stream|/v1/streams/[^/]+")
_GENERATED_KEY_PATTERN: Final = re.compile(rb"\bsw-[\w-]{43}\s*$")
# The cache holds whole headers, including those of requests that were refused.
_MAX_CACHED_CREDENTIALS: Final = 256
_ANONYMOUS_KEY_NAME: Final = ""
_ADMIN_KEY_MISUSE_MESSAGE: Final = (
    "The admin key grants only /admin. Create a caller's key with POST /admin/keys."
)

RawHeaders = Mapping[bytes, bytes]


class UnknownKeyError(GatewayError):
    """The key has the format of a stored key, so another replica may have just created it."""


class Authenticator:
    """The access rules of one `ConfigSnapshot`."""

    def __init__(self, snapshot: ConfigSnapshot) -> None:
        self.snapshot = snapshot
        self._allow_anonymous = snapshot.settings.allow_anonymous
        self._origins = frozenset(origin.encode() for origin in snapshot.settings.cors_origins)
        self._names_by_hash = snapshot.keys.names_by_hash
        self._expiry_by_name = snapshot.keys.expiry_by_name
        self._requires_key = snapshot.keys.requires_key
        self._admin_hash = snapshot.keys.admin_hash
        cache_size = min(2 * len(self._names_by_hash), _MAX_CACHED_CREDENTIALS)
        self._find_cached_key_name = lru_cache(cache_size)(self._find_key_name)

    def authenticate_request(self, scope: Scope, path: str, headers: RawHeaders) -> str | None:
        """Returns the name of the caller's key, or None if the request has none and needs none.

        `path` is relative to the scope's `root_path`.
        """
        if path.startswith(ADMIN_PREFIX):
            self._check_admin_access(scope, headers)
            scope[REQUEST_STATE_KEY].has_admin_access = True
            return None
        if self._requires_key:
            return self._check_api_key(scope, path, headers)
        if not self._allow_anonymous and path not in _PROBE_PATHS:
            _check_local_client(scope, headers)
        if _is_api_path(path):
            _check_origin(headers, self._origins)
            if self._admin_hash:
                credentials = _list_credentials(headers)
                if protocol := find_key_protocol(path):
                    credentials += _list_protocol_credentials(protocol, scope, headers)
                if self._has_admin_key(credentials):
                    raise GatewayError("authentication", _ADMIN_KEY_MISUSE_MESSAGE)
        return _ANONYMOUS_KEY_NAME

    def _check_admin_access(self, scope: Scope, headers: RawHeaders) -> None:
        if not (self._requires_key or self.snapshot.keys.requires_admin_key):
            # `allow_anonymous` and `cors_origins` share the models, not the administration.
            if not _is_local_client(scope, headers):
                raise GatewayError(
                    "permission",
                    "Without an admin key, /admin serves only this machine, at localhost and not "
                    "through a proxy. Set STREAMWEIR_ADMIN_KEY.",
                )
            _check_origin(headers, None)
            return
        credentials = _list_credentials(headers)
        if self._has_admin_key(credentials):
            return
        if not self._admin_hash:
            message = "This gateway requires keys but has no admin key. Set STREAMWEIR_ADMIN_KEY."
            raise GatewayError("permission", message)
        if key_name := self._find_key_name(*credentials):
            scope[REQUEST_STATE_KEY].refused_key_name = key_name
            raise GatewayError("permission", "/admin needs the admin key, not a caller's key.")
        message = "Send the admin key (STREAMWEIR_ADMIN_KEY), as `Authorization: Bearer KEY`."
        prefix = "The key is not this gateway's admin key. " if any(credentials) else ""
        raise GatewayError("authentication", prefix + message)

    def _check_api_key(self, scope: Scope, path: str, headers: RawHeaders) -> str | None:
        credentials = [headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")]
        key_name = self._find_cached_key_name(*credentials)
        if not key_name and (protocol := find_key_protocol(path)):
            credentials += _list_protocol_credentials(protocol, scope, headers)
            key_name = self._find_cached_key_name(*credentials)
        if key_name and not (
            key_name in self._expiry_by_name and self._expiry_by_name[key_name] <= time.time()
        ):
            return key_name
        if not (_is_api_path(path) or path.startswith("/metrics")) or _has_stream_token(
            scope, path
        ):
            return None
        if key_name:
            scope[REQUEST_STATE_KEY].refused_key_name = key_name
            self.snapshot.keys.check_expiry(key_name)
        if any(credential.endswith((b'"', b"'")) for credential in credentials):
            message = (
                "The key is enclosed in quotes. Remove them: `docker run --env-file` keeps quotes "
                "as part of the value."
            )
        elif self._has_admin_key(credentials):
            message = _ADMIN_KEY_MISUSE_MESSAGE
        elif any(credentials):
            message = "The key is not one of this gateway's."
            if any(map(_GENERATED_KEY_PATTERN.search, credentials)):
                raise UnknownKeyError("authentication", message)
        else:
            message = MISSING_KEY_MESSAGE
        raise GatewayError("authentication", message)

    def _has_admin_key(self, credentials: list[bytes]) -> bool:
        return any(digest == self._admin_hash for digest in _hash_credentials(*credentials))

    def _find_key_name(self, *credentials: bytes) -> str | None:
        # The timing of a lookup by hash reveals nothing about a key.
        for digest in _hash_credentials(*credentials):
            # A stored key that is then set as the admin key stops being a caller's key.
            if digest in self._names_by_hash and digest != self._admin_hash:
                return self._names_by_hash[digest]
        return None


def _list_credentials(headers: RawHeaders) -> list[bytes]:
    return [headers.get(b"authorization", b""), headers.get(b"x-api-key", b"")]


def _hash_credentials(authorization: bytes, *api_keys: bytes) -> Iterator[str]:
    """Covers every header, because some clients send a placeholder in one of them."""
    scheme, _, bearer_token = authorization.partition(b" ")
    keys = map(bytes.strip, (bearer_token if scheme.lower() == b"bearer" else b"", *api_keys))
    return (hash_key(key) for key in keys if key)


def _check_origin(headers: RawHeaders, allowed_origins: frozenset[bytes] | None) -> None:
    """Rejects cross-site requests: an <img> on any page could start a billed generation.

    `allowed_origins` is None for a route to which `cors_origins` does not apply.
    """
    if b"sec-purpose" in headers and b"prefetch" in headers[b"sec-purpose"]:
        raise GatewayError("permission", "A browser's prefetch is not served.")
    origin, site = headers.get(b"origin"), headers.get(b"sec-fetch-site")
    if origin is not None and allowed_origins and not allowed_origins.isdisjoint((origin, b"*")):
        return
    is_same_host = origin is None or origin.partition(b"://")[2] == headers.get(b"host")
    if site == b"same-origin" or (is_same_host and site in (None, b"none")):
        return
    message = "Requests from another site's pages are refused."
    if allowed_origins is not None:
        message += " To allow one, list its origin in `cors_origins`."
    raise GatewayError("permission", message)


def check_network_exposure(config: Configuration) -> None:
    """Raises `ConfigError` if `host` is not loopback but remote clients would all be rejected."""
    settings = config.settings
    if not (
        is_loopback(settings.host)
        or settings.allow_anonymous
        or settings.admin_key
        or get_configured_keys(settings)
        or has_had_stored_keys(settings)
    ):
        message = (
            "reaches beyond this machine, but the gateway has no keys. Make one with `streamweir "
            "keys new NAME` or set STREAMWEIR_API_KEY, or set `allow_anonymous = true` if all who "
            "can reach it may spend on your providers."
        )
        raise config.build_config_error("host", text=message)


def _list_protocol_credentials(
    protocol: InboundProtocol, scope: Scope, headers: RawHeaders
) -> list[bytes]:
    credentials = []
    if protocol.key_header not in ("authorization", "x-api-key"):
        credentials.append(headers.get(protocol.key_header.encode(), b""))
    if protocol.key_parameter and not any(credentials):
        parameters = dict(parse_qsl(scope["query_string"].decode("latin-1")))
        credentials.append(parameters.get(protocol.key_parameter, "").encode())
    return credentials


def _is_api_path(path: str) -> bool:
    return path.startswith("/v1") or find_protocol(path) is not None


def _has_stream_token(scope: Scope, path: str) -> bool:
    """Checks only that a token is present. The route verifies it."""
    return bool(_TOKEN_PATH_PATTERN.fullmatch(path)) and b"&token=" in b"&" + scope["query_string"]


def _is_local_client(scope: Scope, headers: RawHeaders) -> bool:
    peer = scope.get("client")
    # Checking `Host` prevents DNS rebinding.
    is_local = peer and is_loopback(peer[0]) and _is_loopback_host(headers.get(b"host", b""))
    return bool(is_local) and _PROXY_HEADERS.isdisjoint(headers)


def _check_local_client(scope: Scope, headers: RawHeaders) -> None:
    if not _is_local_client(scope, headers):
        raise GatewayError(
            "permission",
            "This gateway has no keys, so it serves only its own machine, at localhost and not "
            "through a proxy. Give it a key, or set `allow_anonymous = true`.",
        )


@lru_cache(maxsize=16)
def _is_loopback_host(host_header: bytes) -> bool:
    host = host_header.decode("latin-1")
    name = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
    return is_loopback(name)


@lru_cache(maxsize=256)
def is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return f".{host}".lower().removesuffix(".").endswith(".localhost")
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
