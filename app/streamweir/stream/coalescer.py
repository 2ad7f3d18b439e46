"""Merges consecutive deltas to limit the frame rate. It has no clock and does no I/O."""

from typing import Final

from streamweir.stream.block_kinds import DELTA_CLASS_BY_EVENT_TYPE, START_EVENT_TYPES
from streamweir.stream.events import DeltaEvent, Event, StartEvent

# Interleaved deltas cannot merge, so buffering more of them would only make one long flush.
_MAX_BUFFERED_EVENTS: Final = 512


class Coalescer:
    """`push` adds events, `take(now)` returns the due ones, and `due_at` is the next deadline.

    The first delta of a block is released immediately, and later deltas at most once per
    `interval`. Only consecutive deltas of one block merge, and any other event first releases
    the buffered deltas. An `interval` of 0 disables buffering and merging.
    """

    __slots__ = (
        "_buffered", "_current_class", "_current_index", "_current_parts", "_has_released_delta",
        "_interval", "_next_release_time", "_started_blocks", "ready",
    )  # fmt: skip

    def __init__(self, interval: float) -> None:
        self._interval = interval
        self._next_release_time = 0.0
        # Events that are due regardless of the time.
        self.ready: list[Event] = []
        self._buffered: list[tuple[type[DeltaEvent], int, list[str]]] = []
        self._started_blocks: dict[int, type[DeltaEvent]] = {}
        self._current_index = -1
        self._current_class: type[DeltaEvent] | None = None
        self._current_parts: list[str] = []
        self._has_released_delta = False

    @property
    def due_at(self) -> float | None:
        """The release time of the buffered deltas on the clock of `take`, or None without any."""
        return self._next_release_time if self._buffered else None

    def push(self, event: Event) -> None:
        if delta_class := DELTA_CLASS_BY_EVENT_TYPE.get(event.type):
            assert isinstance(event, DeltaEvent)
            self.push_delta(delta_class, event.content_index, event.delta)
        else:
            self._release_buffered()
            self.ready.append(event)
            if event.type in START_EVENT_TYPES:
                assert isinstance(event, StartEvent)
                self._started_blocks.pop(event.content_index, None)

    def push_delta(self, delta_class: type[DeltaEvent], index: int, text: str) -> None:
        """Like `push`, but does not allocate an event for a delta that will be merged."""
        if index == self._current_index and delta_class is self._current_class:
            self._current_parts.append(text)
        elif not text:
            return
        elif self._interval and self._started_blocks.get(index) is delta_class:
            if len(self._buffered) >= _MAX_BUFFERED_EVENTS:
                self._release_buffered()
            self._current_index, self._current_class = index, delta_class
            self._current_parts = parts = [text]
            self._buffered.append((delta_class, index, parts))
        else:
            self._release_buffered()
            self._started_blocks[index] = delta_class
            self.ready.append(delta_class(content_index=index, delta=text))
            self._has_released_delta = True

    def take(self, now: float, tolerance: float = 0.0) -> list[Event]:
        """Returns the events that are due by `now + tolerance`."""
        if now + tolerance >= self._next_release_time:
            self._release_buffered()
        if not self.ready:
            return []
        if self._has_released_delta:
            self._next_release_time, self._has_released_delta = now + self._interval, False
        ready, self.ready = self.ready, []
        return ready

    def flush(self) -> list[Event]:
        """Returns all events, due or not, without postponing the next release time."""
        self._release_buffered()
        ready, self.ready, self._has_released_delta = self.ready, [], False
        return ready

    def _release_buffered(self) -> None:
        if self._buffered:
            for delta_class, index, parts in self._buffered:
                self.ready.append(delta_class(content_index=index, delta="".join(parts)))
            self._buffered.clear()
            self._current_index, self._has_released_delta = -1, True
