"""The `Transport` protocol. `router.create_transport` combines its three implementations."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Final, Protocol

from streamweir.common.errors import GatewayError
from streamweir.providers import error_classifier
from streamweir.providers.decoding.frame_recorder import FrameRecorder
from streamweir.providers.provider import PreparedRequest, Target

_MAX_ERROR_BODY_BYTES: Final = 64 * 1024
_ERROR_BODY_TIMEOUT_SECONDS: Final = 5

# Receives the next chunk of a body, and returns True to stop reading.
BodyConsumer = Callable[[bytes], bool]


class UpstreamResponse(Protocol):
    status: int
    # By lowercase name.
    headers: dict[str, str]

    async def consume(self, consumer: BodyConsumer) -> bool:
        """Returns True if `consumer` stopped the read, and False at the end of the body.

        A later call continues the read. A lost connection raises `GatewayError`, after all the
        bytes that preceded it have been consumed.
        """

    def close(self, *, may_finish: bool = False) -> None:
        """With `may_finish`, the rest of the body is drained so the connection can be reused."""


class Transport(Protocol):
    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        """Returns when the response headers arrive, or raises `GatewayError`.

        Calls `on_sent` once the provider may have the request. Redirects are not followed.
        """

    async def close(self) -> None: ...


async def read_limited_body(
    response: UpstreamResponse, max_bytes: int, timeout_seconds: float
) -> bytes:
    """Returns the part of the body that arrives before a limit is reached or the read fails."""
    body = bytearray()

    def append_chunk(chunk: bytes) -> bool:
        body.extend(chunk)
        return len(body) >= max_bytes

    with suppress(GatewayError, TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            await response.consume(append_chunk)
    return bytes(body[:max_bytes])


async def read_error_response(
    response: UpstreamResponse, recorder: FrameRecorder | None = None
) -> GatewayError:
    """If the body cannot be read, the error is classified by its status."""
    body = await read_limited_body(response, _MAX_ERROR_BODY_BYTES, _ERROR_BODY_TIMEOUT_SECONDS)
    if recorder:
        recorder.error_body = body
    return error_classifier.classify_error_body(body, response.status, response.headers)
