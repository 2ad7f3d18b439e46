"""Encodes a generation's events in an inbound protocol, and appends them to a resumable log."""

import asyncio
from collections.abc import Iterable, Iterator
from itertools import chain

from streamweir.api.compat.exchange import Exchange
from streamweir.common.errors import report_internal_error
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.generation import Generation
from streamweir.gateway.request_context import RequestContext
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.frame_log import (
    ResponseTrailer,
    encode_entry,
    iter_frame_entries,
    split_frames,
)
from streamweir.storage.streams.log_writer import LogWriter
from streamweir.stream import Event
from streamweir.stream.events import TerminalEvent


def convert_to_entries(frames: bytes | Iterator[bytes]) -> Iterable[bytes]:
    """The pieces of a large batch stay lazy, so that `LogWriter` consumes them in a thread."""
    return split_frames(frames) if isinstance(frames, bytes) else iter_frame_entries(frames)


def _append_entry(entries: Iterable[bytes], entry: bytes) -> Iterable[bytes]:
    return [*entries, entry] if isinstance(entries, list) else chain(entries, [entry])


class FrameSink:
    """An `EventSink` whose response starts at once. A subclass may defer it."""

    __slots__ = (
        "_buffered_events",
        "_exchange",
        "_generation",
        "_head_entry",
        "_is_ended",
        "_writer",
    )

    def __init__(self, exchange: Exchange, head_entry: bytes) -> None:
        """`head_entry` is the JSON of a `ResponseHead`."""
        self._exchange = exchange
        self._head_entry = head_entry
        # None once the response has started.
        self._buffered_events: list[Event] | None = []
        self._generation: Generation | None = None
        self._is_ended = False

    def start_generation(
        self, gateway: Gateway, context: RequestContext, log: StreamLog
    ) -> Generation:
        self._writer = LogWriter(log)
        generation = self._generation = gateway.start_generation(context, self)
        self._exchange.bind(context, generation)
        start_events, self._buffered_events = self._buffered_events, []
        self.write(start_events or [])
        return generation

    def write(self, events: list[Event]) -> None:
        if self._is_ended or self._writer.log.is_finished:
            return
        try:
            if self._buffered_events is None:
                self._append_events(events)
            else:
                self._buffered_events += events
                # `exchange` is not bound yet when `start` is written.
                if self._generation:
                    self._on_events_buffered(events)
        except Exception as exception:
            self._end_with_internal_error(exception)

    async def wait_for_capacity(self) -> None:
        """A log applies no backpressure from its readers."""

    def _on_events_buffered(self, events: list[Event]) -> None:
        self._start_response()

    def _start_response(self) -> None:
        events, self._buffered_events = self._buffered_events or [], None
        self._writer.append([self._head_entry])
        self._append_events(events)

    def _append_events(self, events: list[Event]) -> None:
        entries = convert_to_entries(self._exchange.encode_frame_pieces(events))
        last_event = events[-1]
        if last_event.type == "done" or last_event.type == "error":
            self._finish_log(entries, self._build_trailer(last_event))
        elif entries:
            self._writer.append(entries)

    def _build_trailer(self, terminal: TerminalEvent) -> ResponseTrailer:
        return ResponseTrailer()

    def _finish_log(self, entries: Iterable[bytes], trailer: ResponseTrailer) -> None:
        # The generation refers to this sink, so these references would form a cycle.
        self._generation = self._buffered_events = None
        del self._exchange
        self._is_ended = True
        self._writer.append(_append_entry(entries, encode_entry(trailer)), last=True)

    def _end_with_internal_error(self, exception: Exception) -> None:
        """The log must end even if the encoder fails, or its readers would wait forever."""
        error = report_internal_error(exception).info
        if self._generation:
            # Deferred, because the generation is in the middle of a write.
            asyncio.get_running_loop().call_soon(self._generation.abort, error)
            self._finish_log([], ResponseTrailer(interruption=error.model_dump()))
