"""Schedules the coalescer's flushes, and writes the events that are due to the stream's sink.

On an idle worker, the event loop reads each delta as it arrives. On a busy one, each flush reads
all that has arrived since the last, which costs one system call and one parse for several deltas.
"""

import asyncio
import math
from collections.abc import Callable
from typing import Final, Protocol

from streamweir.common.errors import report_internal_error
from streamweir.gateway.flush_timer import FlushTimer
from streamweir.providers.transport.response import HttpResponse
from streamweir.stream import Coalescer, ErrorInfo, Event, StreamRequest
from streamweir.stream.partial_arguments import PartialArgumentsParser

# Backpressure: after this many provider bytes, reading pauses until the sink has been drained.
_WINDOW_BYTES: Final = 2**20
_MAX_RESOLUTION_MS: Final = 10
_IDLE_TOLERANCE_SECONDS: Final = 0.001


class EventSink(Protocol):
    def write(self, events: list[Event]) -> None: ...

    async def wait_for_capacity(self) -> None:
        """Return when the sink can accept more events."""


class EventDispatcher:
    __slots__ = (
        "_add_partial_arguments",
        "_busy_resolution_ms",
        "_interval",
        "_sink",
        "_timer",
        "coalescer",
        "is_eager",
        "is_scheduled",
        "on_failure",
        "response",
        "window_bytes",
    )  # fmt: skip

    def __init__(self, request: StreamRequest, sink: EventSink, timer: FlushTimer) -> None:
        self._interval = request.coalesce_ms / 1000
        # A busy worker flushes up to a fifth of the interval early, so that streams share a tick.
        self._busy_resolution_ms = min(request.coalesce_ms // 5 or 1, _MAX_RESOLUTION_MS)
        self.coalescer = Coalescer(self._interval)
        self._add_partial_arguments = (
            PartialArgumentsParser() if request.partial_arguments else None
        )
        self._sink = sink
        self._timer = timer
        self.is_scheduled = False
        # Whether first content in a response's last read is written before the terminal event.
        self.is_eager = False
        # The response that a flush may poll. An attempt sets it after its first content.
        self.response: HttpResponse | None = None
        # Ends the stream if a timer flush raises, since no task awaits that flush.
        self.on_failure: Callable[[ErrorInfo], None] | None = None
        self.window_bytes = _WINDOW_BYTES

    def dispatch_due_events(self, now: float, tolerance: float = 0.0) -> None:
        """Write the events that are due by `now + tolerance`, and schedule a flush for the rest."""
        if events := self.coalescer.take(now, tolerance):
            self._sink.write(
                list(map(self._add_partial_arguments, events))
                if self._add_partial_arguments
                else events
            )
        if not self.is_scheduled and (due_at := self.coalescer.due_at) is not None:
            self.is_scheduled, timer = True, self._timer
            timer.call_at(due_at, self._on_tick, self._busy_resolution_ms if timer.is_busy else 1)

    def schedule_flush(self) -> None:
        """Dispatches from a timer, since a sink may abort the generation that calls this."""
        self._timer.call_at(self._timer.loop.time(), self._on_tick)

    async def wait_for_window(self) -> None:
        """Wait until the reader has taken all decoded events, then reset `window_bytes`."""
        loop = self._timer.loop
        while (due_at := self.coalescer.due_at) is not None:
            await asyncio.sleep(max(due_at - loop.time(), 0.001))
            self.dispatch_due_events(loop.time())
        await self._sink.wait_for_capacity()
        self.window_bytes = _WINDOW_BYTES

    def _on_tick(self, now: float) -> None:
        timer, response = self._timer, self.response
        try:
            self.is_scheduled = is_polling = response is not None and response.poll(timer.is_busy)
            if is_polling:
                timer.call_at(now + self._interval, self._on_tick, self._busy_resolution_ms)
            # Polled deltas may have waited for the whole interval in the socket, so all are due.
            self.dispatch_due_events(now, math.inf if timer.is_busy else _IDLE_TOLERANCE_SECONDS)
        except Exception as exception:
            error = report_internal_error(exception).info
            # The partial arguments parser may have raised; the terminal event does not need it.
            self._add_partial_arguments = None
            if self.on_failure:
                self.on_failure(error)
