"""JSON responses and error responses."""

import asyncio
import math
from collections.abc import AsyncIterator, Iterable, Mapping
from typing import Final

from starlette.responses import Response, StreamingResponse
from starlette.types import Receive, Scope, Send

from streamweir.common.errors import GatewayError, ReplicaUnavailableError, get_error_status
from streamweir.stream import AssistantMessage, ErrorInfo
from streamweir.stream.responses import ErrorBody
from streamweir.stream.wire import WireModel

_JSON_HEADERS: Final = {"cache-control": "no-store", "x-content-type-options": "nosniff"}
# Only a proxy that has the `@failover` location sends this header.
_FAILOVER_HEADER: Final = (b"x-streamweir-failover", b"on")


class PiecewiseJsonResponse(StreamingResponse):
    """Writes a large body in `pieces`, so that it neither is copied whole nor delays streams."""

    def __init__(
        self, pieces: Iterable[bytes], status: int = 200, headers: Mapping[str, str] | None = None
    ) -> None:
        self.pieces = pieces
        headers = {**_JSON_HEADERS, **(headers or {})}
        super().__init__(_yield_between_pieces(pieces), status, headers, "application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # The body is finite, so it needs no task that waits for a disconnect.
        await self.stream_response(send)


async def _yield_between_pieces(pieces: Iterable[bytes]) -> AsyncIterator[bytes]:
    for piece in pieces:
        yield piece
        await asyncio.sleep(0)


def build_error_headers(error: ErrorInfo) -> dict[str, str]:
    headers = {}
    if error.retry_after_ms is not None:
        headers["retry-after"] = str(math.ceil(error.retry_after_ms / 1000))
    if get_error_status(error) == 401:
        headers["www-authenticate"] = "Bearer"
    return headers


def build_json_response(
    body: WireModel | bytes, status: int = 200, headers: Mapping[str, str] | None = None
) -> Response:
    content = body if isinstance(body, bytes) else body.to_json()
    return Response(content, status, {**_JSON_HEADERS, **(headers or {})}, "application/json")


def build_error_response(error: ErrorInfo, message: AssistantMessage | None = None) -> Response:
    body = ErrorBody(error=error, message=message)
    return build_json_response(body, get_error_status(error), build_error_headers(error))


def build_failover_response(scope: Scope, error: GatewayError) -> Response | None:
    """Builds the response that makes nginx (deploy/nginx.conf) retry on another replica.

    Returns None if `error` must be sent to the client instead. A status is not enough: a provider's
    overload is a 503 too, and that request may be billed.
    """
    if isinstance(error, ReplicaUnavailableError) and _FAILOVER_HEADER in scope["headers"]:
        return Response(status_code=503, headers={"x-accel-redirect": "@failover"})
    return None
