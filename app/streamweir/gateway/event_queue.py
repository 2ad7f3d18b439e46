"""The queue between a generation and its only reader, for a stream that is not resumable."""

import asyncio
from collections.abc import Callable
from typing import Any, Final

from streamweir.common.errors import GatewayError
from streamweir.common.large_events import LARGE_EVENT_BYTES, has_large_event
from streamweir.gateway.generation import Generation
from streamweir.providers.decoding.frame_recorder import ForwardedFrames
from streamweir.stream import Event
from streamweir.stream.block_kinds import DELTA_EVENT_TYPES

_DISCONNECTED_ERROR: Final = GatewayError("aborted", "The client disconnected.").info
_TERMINAL_TYPES: Final = ("done", "error")


class EventQueue:
    """An `EventSink` that is read in batches. An event is not kept once it has been read."""

    __slots__ = (
        "_events", "_is_reader_waiting", "_loop", "_read_waiter", "_write_waiter", "generation",
        "is_finished", "on_batch",
    )  # fmt: skip

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.is_finished = False
        self.generation: Generation | None = None
        # While the reader waits, this is offered each batch without a terminal or a large event.
        # If it returns True, it has consumed the batch, and the reader is not woken.
        self.on_batch: Callable[[list[Event]], bool] | None = None
        self._loop = loop
        self._events: list[Event] = []
        self._is_reader_waiting = False
        self._read_waiter: asyncio.Future[None]
        self._write_waiter: asyncio.Future[None] | None = None

    @property
    def pending_count(self) -> int:
        return len(self._events)

    def write(self, events: list[Event]) -> None:
        if self._is_reader_waiting:
            last_type = events[-1].type
            is_offered = (len(events) == 1 and last_type in DELTA_EVENT_TYPES) or not (
                last_type in _TERMINAL_TYPES or _has_large_frames(events) or has_large_event(events)
            )
            if is_offered and self.on_batch and self.on_batch(events):
                return
            self._is_reader_waiting = False
            if not self._read_waiter.done():
                self._read_waiter.set_result(None)
        self._events += events

    async def wait_for_capacity(self) -> None:
        if self._events:
            self._write_waiter = self._loop.create_future()
            await self._write_waiter

    async def read_batch(self) -> list[Event]:
        if not self._events:
            self._read_waiter, self._is_reader_waiting = self._loop.create_future(), True
            await self._read_waiter
        events, self._events = self._events, []
        if self._write_waiter is not None and not self._write_waiter.done():
            self._write_waiter.set_result(None)
        self.is_finished = events[-1].type in _TERMINAL_TYPES
        return events

    def unread(self, events: list[Event]) -> None:
        """Returns `events` to the front of the queue."""
        self._events[:0], self.is_finished = events, False
        # A cancelled `read_batch` leaves this set, and `on_batch` would then overtake `events`.
        self._is_reader_waiting = False

    def close(self) -> None:
        """Called when the reader disconnects. Aborts the generation unless it has ended."""
        generation, self.generation, self.on_batch = self.generation, None, None
        if generation:
            generation.abort(_DISCONNECTED_ERROR)


def _has_large_frames(events: list[Any]) -> bool:
    """In passthrough, a large file is in the provider's frames instead of a block."""
    for event in events:
        if type(event) is ForwardedFrames and len(event.encoded) > LARGE_EVENT_BYTES:
            return True
    return False
