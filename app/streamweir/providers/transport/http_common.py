"""Request encoding, TLS and errors, which are the same for the direct and httpx2 transports."""

import errno
import os
import re
import socket
import ssl
from collections.abc import Mapping
from functools import cache
from typing import Final

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.common.offload import encode_incrementally, run_in_worker_thread
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.provider import (
    PreparedRequest,
    RequestSigner,
    SignedRequest,
    Target,
    UrlReplacement,
)
from streamweir.providers.transport import UpstreamResponse
from streamweir.providers.transport.proxies import HttpOrigin
from streamweir.stream import ErrorInfo

IDLE_TIMEOUT_SECONDS: Final = 15
# How long `UpstreamResponse.close(may_finish=True)` waits for the end of the body.
DRAIN_TIMEOUT_SECONDS: Final = 1

_HEADER_LINE: Final = re.compile(r"[\w!#$%&'*+.^`|~-]+: [\t\x20-\x7e]*", re.ASCII)
# The transport sets these itself.
_RESERVED_HEADERS: Final = frozenset({"host", "content-length", "connection", "transfer-encoding"})


def build_request_url(target: Target, replacement: UrlReplacement | None) -> str:
    provider = target.provider
    url = ADAPTERS[provider.api].build_stream_url(provider.base_url, target.model)
    return replacement.apply_to(url) if replacement else url


async def sign_request(
    signer: RequestSigner, model: str, prepared: PreparedRequest
) -> SignedRequest:
    request, replacement = await signer.sign(model, prepared), prepared.url_replacement
    return request._replace(url=replacement.apply_to(request.url)) if replacement else request


async def encode_body(prepared: PreparedRequest) -> bytes:
    if prepared.is_large:
        return await run_in_worker_thread(encode_incrementally, prepared.body)
    return msgspec.json.encode(prepared.body)


def validate_headers(headers: Mapping[str, str]) -> dict[str, str]:
    """Returns `headers` without the reserved ones. Raises `GatewayError` if one is invalid."""
    allowed = {name: value for name, value in headers.items() if name not in _RESERVED_HEADERS}
    if not all(_HEADER_LINE.fullmatch(f"{name}: {value}") for name, value in allowed.items()):
        raise GatewayError("invalid_request", "A header for the provider is not printable ASCII.")
    return {name: value.strip() for name, value in allowed.items()}


@cache
def load_tls_context() -> ssl.SSLContext:
    """Trusts the system's certificates, or `SSL_CERT_FILE`. The first call blocks."""
    context = ssl.create_default_context()
    context.set_alpn_protocols(["http/1.1"])
    return context


def create_connect_error(peer: HttpOrigin, error: OSError, connect_timeout: float) -> GatewayError:
    if isinstance(error, TimeoutError):
        limit = f"{connect_timeout:g} s (timeouts.connect)"
        return GatewayError("timeout", f"Could not connect to {peer} within {limit}.")
    if isinstance(error, ssl.SSLError):
        message = f"No TLS connection to {peer}: {error}"
        return GatewayError("upstream_error", message, retryable=False)
    if error.errno in (errno.EMFILE, errno.ENFILE):
        return GatewayError("unavailable", "The gateway has run out of file descriptors.")
    has_errno = error.errno and not isinstance(error, socket.gaierror)
    cause = os.strerror(error.errno or 0) if has_errno else error.strerror or "no connection"
    return GatewayError("upstream_error", f"Could not connect to {peer}: {cause}.")


def describe_read_failure(response: UpstreamResponse | None, *, is_invalid: bool) -> ErrorInfo:
    """The connection closed, or sent invalid HTTP. `response` is None before its headers."""
    if response:
        cause = "sent invalid HTTP" if is_invalid else "closed the connection"
        message = f"The provider {cause} in mid-response."
        is_retryable = response.headers.get("x-should-retry") != "false"
        return GatewayError("upstream_disconnected", message, retryable=is_retryable).info
    if is_invalid:
        return GatewayError(
            "upstream_malformed", "The provider did not send a valid HTTP response."
        ).info
    message = "The provider closed the connection without a response."
    return GatewayError("upstream_disconnected", message).info
