"""Extends uvicorn's HTTP protocol with the timeouts and size limits that ASGI cannot enforce."""

import asyncio
import re
import string
import weakref
from typing import Any, Final, cast
from urllib.parse import quote

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

from streamweir.api.dependencies import REQUEST_STATE_KEY, RequestState
from streamweir.api.streaming.disconnect import DISCONNECT_NOTIFIER_KEY, DisconnectNotifier
from streamweir.api.streaming.sse_response import CHUNK_WRITER_KEY
from streamweir.common.coarse_timer import call_after
from streamweir.server.batched_transport import BatchedTransport, WriteBatch
from streamweir.settings.limits import Timeouts

_MAX_HEAD_BYTES: Final = 2**20
# The maximum URL length that httptools can parse.
_MAX_URL_BYTES: Final = 65_535
_TYPICAL_HEAD_BYTES: Final = 4096
_H2C_UPGRADE_PATTERN: Final = re.compile(rb"(?i)\r\nupgrade: *h2c(?=\r\n)")
_CHECKS_PER_TIMEOUT: Final = 4
# While a body is discarded after an early response, only this many bytes count as progress.
_MIN_DISCARDED_BYTES: Final = 64 * 1024


class ServerHttpProtocol(HttpToolsProtocol):
    # With more attributes than uvicorn's own, `__dict__` would take 1.2 KB more.
    __slots__ = (
        "_discarded_bytes", "_disconnect_notifier", "_head_bytes", "_received_cycle",
        "_stall_timer", "_timeouts", "_timer_group", "_waiting_since", "_write_batch", "_writer",
    )  # fmt: skip

    def __init__(self, *, timeouts: Timeouts, write_batch: WriteBatch, **options: Any) -> None:
        super().__init__(**options)
        self._timeouts = timeouts
        self._write_batch = write_batch
        self._disconnect_notifier = DisconnectNotifier()
        # Received since the last body data: a request's head, or a chunked body's trailers.
        self._head_bytes = 0
        self._discarded_bytes = 0
        self._stall_timer: asyncio.TimerHandle | None = None
        # The last request that was received whole.
        self._received_cycle: RequestResponseCycle | None = None
        # The time of the first periodic check since the client last made progress.
        self._waiting_since: float | None = None
        self.pipeline = cast(Any, _SmallDeque())

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        _shrink_event(self.flow._is_writable_event)
        self._writer = BatchedTransport(transport, self._write_batch, self.loop)
        self.transport = cast(asyncio.Transport, self._writer)
        self._waiting_since = self.loop.time()
        self._schedule_timeout_check()

    def data_received(self, data: bytes) -> None:
        super().data_received(
            data if self.cycle is not self._received_cycle else _normalize_request_head(data)
        )
        cycle = self.cycle
        if cycle is not self._received_cycle:
            self._record_body_progress(cycle, len(data))
        elif cycle is not None and cycle.scope is self.scope:
            return
        self._head_bytes += len(data)
        # The parser would buffer a head of any size, before the request is authenticated.
        if self._head_bytes > _MAX_HEAD_BYTES and not self.transport.is_closing():
            self.send_400_response("The request's URL and headers are larger than 1 MiB.")

    def on_body(self, body: bytes) -> None:
        self._head_bytes, cycle = 0, cast(Any, self.cycle)
        # uvicorn copies `body` into a `bytearray` and out again. `b"" + body` is not a copy.
        if not cycle.body:
            cycle.body = b""
        elif type(cycle.body) is bytes:
            cycle.body = bytearray(cycle.body)
        super().on_body(body)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        cycle = self._received_cycle = self.cycle
        self._head_bytes, self._waiting_since = 0, None
        _shrink_event(cycle.message_event)
        # While reading is paused no disconnect is seen, and only `receive` resumes it.
        if not self.flow.read_paused:
            cast(Scope, cycle.scope)[DISCONNECT_NOTIFIER_KEY] = self._disconnect_notifier
        cast(Scope, cycle.scope)[CHUNK_WRITER_KEY] = self._writer
        if cycle.transport is not self.transport:
            cycle.transport = self.transport
            if cycle.response_complete:
                self.transport.close()

    def on_response_complete(self) -> None:
        self._writer.flush()
        super().on_response_complete()

    def _record_body_progress(self, cycle: RequestResponseCycle, byte_count: int) -> None:
        self._discarded_bytes += byte_count
        if not cycle.response_complete or self._discarded_bytes >= _MIN_DISCARDED_BYTES:
            self._discarded_bytes, self._waiting_since = 0, None
        if not cycle.keep_alive and cycle.transport is self.transport:
            cycle.transport = cast(asyncio.Transport, _LingeringTransport(self.transport, cycle))

    def _schedule_timeout_check(self) -> None:
        min_timeout = min(self._timeouts.request_header, self._timeouts.request_body)
        self._timer_group = call_after(
            self.loop, min_timeout / _CHECKS_PER_TIMEOUT, self._check_request_timeout
        )

    def _check_request_timeout(self) -> None:
        self._schedule_timeout_check()
        setting, now = self._get_running_timeout(), self.loop.time()
        if setting is None:
            self._waiting_since = None
        elif self._waiting_since is None:
            self._waiting_since = now
        elif now - self._waiting_since >= (seconds := getattr(self._timeouts, setting)):
            # Send a 408 only if a request has begun and its response has not.
            cycle = self.cycle
            if self.scope and not (cycle and cycle.scope is self.scope and cycle.response_started):
                self.transport.write(_build_timeout_response(setting, seconds))
            self.transport.close()

    def _get_running_timeout(self) -> str | None:
        """The name of the timeout that applies, if the gateway is waiting for the client."""
        cycle = self.cycle
        if self.transport.is_closing() or self.transport.get_write_buffer_size():
            return None
        if cycle is not self._received_cycle:
            state: RequestState | None = cast(Scope, cycle.scope).get(REQUEST_STATE_KEY)
            is_reading = cycle.response_complete or (state and state.is_awaiting_body)
            return "request_body" if is_reading else None
        if cycle is None:
            return "request_header"
        # Between requests, uvicorn's keep-alive timeout applies until any byte cancels it.
        is_idle = self.timeout_keep_alive_task and cycle.scope is self.scope
        return "request_header" if cycle.response_complete and not is_idle else None

    def send_400_response(self, msg: str) -> None:
        if len(getattr(self, "url", b"")) > _MAX_URL_BYTES:
            msg = "The URL is longer than 64 KiB. Send the request in the body of a POST."
        super().send_400_response(msg)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._writer.is_paused = True
        self._start_stall_timer()

    def resume_writing(self) -> None:
        super().resume_writing()
        self._writer.is_paused = False
        self._cancel_stall_timer()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._disconnect_notifier.notify_disconnect()
        self._timer_group.pop(self._check_request_timeout, None)
        self._cancel_stall_timer()

    def _start_stall_timer(self) -> None:
        """Aborts the connection if the client stops reading. `close` would wait for a flush."""
        seconds = self._timeouts.stalled_reader
        buffered_bytes = self.transport.get_write_buffer_size()
        self._stall_timer = self.loop.call_later(
            seconds, self._check_write_progress, buffered_bytes
        )

    def _check_write_progress(self, previous_buffered_bytes: int) -> None:
        if self.transport.get_write_buffer_size() < previous_buffered_bytes:
            self._start_stall_timer()
        else:
            self.transport.abort()

    def _cancel_stall_timer(self) -> None:
        if self._stall_timer:
            self._stall_timer.cancel()


class _SmallDeque(list[Any]):
    """For a queue that is nearly always empty. An empty `deque` takes 760 bytes."""

    __slots__ = ()

    def appendleft(self, item: Any) -> None:
        self.insert(0, item)


def _shrink_event(event: Any) -> None:
    """Replaces the `deque` of an `asyncio.Event` that lives as long as a stream."""
    event._waiters = _SmallDeque(event._waiters)


class _LingeringTransport:
    """Stays open after an early response to a `Connection: close` request, until its body ends.

    Closing with unread data resets the connection, and the client would not see the response.
    """

    def __init__(self, transport: asyncio.Transport, cycle: RequestResponseCycle) -> None:
        self.write, self.is_closing = transport.write, transport.is_closing
        self._transport, self._cycle = transport, weakref.proxy(cycle)

    def close(self) -> None:
        if not self._cycle.response_complete:
            self._transport.close()


def _build_timeout_response(setting: str, seconds: float) -> bytes:
    message = f"The request was not received within {seconds:g} s (timeouts.{setting})."
    return (
        "HTTP/1.1 408 Request Timeout\r\ncontent-type: text/plain; charset=utf-8\r\n"
        f"content-length: {len(message)}\r\nconnection: close\r\n\r\n{message}"
    ).encode()


def _normalize_request_head(data: bytes) -> bytes:
    """Percent-encodes a raw query and removes `Upgrade: h2c`. httptools handles neither."""
    if data.startswith(b"GET /v1/stream?"):
        # curl sends `?prompt=héllo` without percent-encoding.
        line, newline, rest = data.partition(b"\n")
        data = quote(line, string.punctuation + " \r").encode() + newline + rest
    if data.find(b"h2c\r\n", 0, _TYPICAL_HEAD_BYTES) >= 0:
        # Java's client offers HTTP/2 on every request, and the parser would then drop the body.
        head, separator, body = data.partition(b"\r\n\r\n")
        data = _H2C_UPGRADE_PATTERN.sub(b"", head + separator) + body
    return data
