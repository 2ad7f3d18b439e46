"""The SSE response: one write per batch, periodic pings, and no proxy buffering."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, Final, Generic, Protocol, TypeVar

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from streamweir.api.middleware.request_id import RequestIdSender
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.common.coarse_timer import call_after
from streamweir.gateway.event_queue import EventQueue
from streamweir.stream import Event

BatchT = TypeVar("BatchT")
BatchT_co = TypeVar("BatchT_co", covariant=True)

_HEADERS: Final = (
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
    (b"x-content-type-options", b"nosniff"),
)


# The scope key of a `ChunkWriter`. Only the gateway's own server provides one.
CHUNK_WRITER_KEY: Final = "streamweir.chunk_writer"


class ChunkWriter(Protocol):
    """Writes a part of the response body synchronously, which ASGI's `send` cannot."""

    is_paused: bool

    def write_chunk(self, body: bytes) -> None: ...

    def flush(self) -> None:
        """Sends what has been written now, instead of at the end of the event loop's iteration."""


class BatchSource(Protocol[BatchT_co]):
    # Whether the last batch has been returned.
    is_finished: bool

    async def read_batch(self) -> BatchT_co: ...

    def close(self) -> None: ...


class EventStreamResponse(Response, Generic[BatchT]):
    """Sends `encode(batch)` for each batch of `source`, and always closes it."""

    def __init__(
        self,
        source: BatchSource[BatchT],
        encode: Callable[[BatchT], bytes | Iterator[bytes]],
        stream_id: str,
        ping_seconds: float,
        ping: Callable[[], bytes] = lambda: b": ping\n\n",
        *,
        yields_first: bool = False,
    ) -> None:
        """With `yields_first`, a new generation sends its request before the head is written."""
        self.status_code, self.background = 200, None
        self.raw_headers = [*_HEADERS, (b"x-stream-id", stream_id.encode())]
        self._source = source
        self._yields_first = yields_first
        self._encode = encode
        self._encode_ping = ping
        self._ping_seconds = ping_seconds
        self._ping_task: asyncio.Future[None] | None = None
        self._is_sending = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        source, encode = self._source, self._encode
        self._send, self._loop = send, asyncio.get_running_loop()
        self._timer_group = call_after(self._loop, self._ping_seconds, self._start_ping)
        try:
            if self._yields_first:
                await asyncio.sleep(0)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            # Any other wrapper of `send` may change the body, so it cannot be bypassed.
            writer = scope.get(CHUNK_WRITER_KEY) if isinstance(send, RequestIdSender) else None
            if writer and isinstance(source, EventQueue):
                source.on_batch = partial(_write_batch, writer, encode)
            # A compatible route has waited for its first content, which must not wait any longer.
            needs_flush = isinstance(source, EventQueue) and source.pending_count > 1
            with CancelOnDisconnect(scope, receive):
                while not source.is_finished:
                    body = encode(await source.read_batch())
                    self._is_sending, has_more = True, not source.is_finished
                    if not isinstance(body, bytes):
                        await _send_pieces(send, body)
                        body = b""
                    await send({"type": "http.response.body", "body": body, "more_body": has_more})
                    self._is_sending = False
                    if needs_flush and writer:
                        needs_flush = False
                        writer.flush()
        finally:
            self._timer_group.pop(self._start_ping, None)
            if self._ping_task:
                self._ping_task.cancel()
            source.close()

    def _start_ping(self) -> None:
        self._timer_group = call_after(self._loop, self._ping_seconds, self._start_ping)
        if self._ping_task is None or self._ping_task.done():
            self._ping_task = self._loop.create_task(self._send_ping())

    async def _send_ping(self) -> None:
        if not self._is_sending:
            await self._send(
                {"type": "http.response.body", "body": self._encode_ping(), "more_body": True}
            )


def _write_batch(
    writer: ChunkWriter, encode: Callable[[Any], bytes | Iterator[bytes]], batch: list[Event]
) -> bool:
    """Returns False, without encoding `batch`, while `writer` is paused."""
    if writer.is_paused:
        return False
    body = encode(batch)
    writer.write_chunk(body if isinstance(body, bytes) else b"".join(body))
    if len(batch) > 1:
        # A block's first delta arrives with its start event, and must not wait for other work.
        writer.flush()
    return True


async def _send_pieces(send: Send, pieces: Iterator[bytes]) -> None:
    """Lets other streams run between the pieces of a large batch."""
    for piece in pieces:
        await send({"type": "http.response.body", "body": piece, "more_body": True})
        await asyncio.sleep(0)
