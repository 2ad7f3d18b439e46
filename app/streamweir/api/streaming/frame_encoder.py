"""Encodes events as SSE frames, in either format, with the ids that a client resumes from.

`STREAM:N` means that events 0 to N have been delivered. One event can make several chunks, so
`STREAM:N.K` adds the first K chunks of the next. A resumable stream ends with `STREAM:N.end`,
so that even a replica without the terminal event knows that the reader has received it.
"""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple, cast

from streamweir.common.large_events import LARGE_EVENT_BYTES, has_large_event, slice_bytes
from streamweir.common.offload import iterate_model_pieces
from streamweir.storage.streams.event_log import LogBatch
from streamweir.stream import ChunkProjection, Event, parse_item
from streamweir.stream.events import TextDelta
from streamweir.stream.request import StreamFormat

_FRAME_ID_PATTERN = re.compile(r"([\w-]{1,64}):([0-9]{1,12})(?:\.([0-9])|(\.end))?", re.ASCII)


class StreamCursor(NamedTuple):
    event_index: int = -1
    chunk_count: int = 0
    is_end: bool = False


def parse_frame_id(frame_id: str) -> tuple[str, StreamCursor] | None:
    match = _FRAME_ID_PATTERN.fullmatch(frame_id)
    if match is None:
        return None
    return match[1], StreamCursor(int(match[2]), int(match[3] or 0), bool(match[4]))


def _mark_last_frame(frames: bytes) -> bytes:
    head, separator, data = frames.rpartition(b"\ndata: ")
    return b"".join((head, b".end", separator, data))


class EventFrameEncoder:
    __slots__ = ("_frame_template", "_next_index", "first_index")

    def __init__(self, stream_id: str, after: StreamCursor) -> None:
        # The first event to read from a log.
        self.first_index = self._next_index = after.event_index + 1
        self._frame_template = b"id: " + stream_id.encode() + b":%d\ndata: %b\n\n"

    def encode_events(self, events: list[Event]) -> bytes | Iterator[bytes]:
        """With a large event, the result is an iterator of small pieces."""
        event_index, self._next_index = self._next_index, self._next_index + len(events)
        if len(events) == 1 and type(events[0]) is TextDelta:
            return self._frame_template % (event_index, events[0].to_json())
        if has_large_event(events):
            return self._iterate_frames(event_index, list(map(iterate_model_pieces, events)))
        template, entries = self._frame_template, enumerate(events, event_index)
        return b"".join([template % (index, event.to_json()) for index, event in entries])

    def encode_batch(self, batch: LogBatch) -> bytes | Iterator[bytes]:
        first_index, entries, is_last = batch
        # A log ends a batch with the entry that exceeds its size limit.
        if entries and len(entries[-1]) > LARGE_EVENT_BYTES:
            return self._iterate_frames(first_index, list(map(slice_bytes, entries)), is_last)
        template = self._frame_template
        frames = b"".join([template % entry for entry in enumerate(entries, first_index)])
        return _mark_last_frame(frames) if is_last else frames

    def _iterate_frames(
        self, first_index: int, entries: list[Iterable[bytes]], is_last: bool = False
    ) -> Iterator[bytes]:
        last_index = first_index + len(entries) - 1
        for index, pieces in enumerate(entries, first_index):
            head = (self._frame_template % (index, b"")).removesuffix(b"\n\n")
            yield _mark_last_frame(head) if is_last and index == last_index else head
            yield from pieces
            yield b"\n\n"


class ChunkFrameEncoder:
    # The projection needs the stream from its start, even if only its end is sent.
    first_index = 0

    def __init__(self, stream_id: str, after: StreamCursor, sends_initial_id: bool) -> None:
        self._prefix = b"id: " + stream_id.encode()
        self._after = after
        self._sends_initial_id = sends_initial_id
        self._projection = ChunkProjection()
        self._next_index = 0

    def encode_events(self, events: Iterable[Event]) -> bytes:
        frames = []
        for event in events:
            event_index, self._next_index = self._next_index, self._next_index + 1
            chunks = self._projection(event)
            if event.type == "start" and self._sends_initial_id and self._after.event_index < 0:
                frames.append(b"%b:0\n\n" % self._prefix)
            for count, chunk in enumerate(chunks, 1):
                is_last = count == len(chunks)
                cursor = (
                    StreamCursor(event_index) if is_last else StreamCursor(event_index - 1, count)
                )
                if cursor > self._after or chunk.type == "finish":
                    position = (
                        b"%d" % event_index if is_last else b"%d.%d" % (event_index - 1, count)
                    )
                    frames.append(
                        b"%b:%b\ndata: %b\n\n" % (self._prefix, position, chunk.to_json())
                    )
        return b"".join(frames)

    def encode_batch(self, batch: LogBatch) -> bytes:
        self._next_index = batch.first_index
        frames = self.encode_events(cast(Event, parse_item(entry)) for entry in batch.entries)
        return _mark_last_frame(frames) if batch.is_last else frames


def create_frame_encoder(
    stream_format: StreamFormat,
    stream_id: str,
    after: StreamCursor | None = None,
    *,
    is_event_source: bool = False,
) -> EventFrameEncoder | ChunkFrameEncoder:
    if stream_format == "events":
        return EventFrameEncoder(stream_id, after or StreamCursor())
    # `EventSource` must have an id before the first chunk, or an early reconnect would restart.
    # Other parsers may pass a frame without data to `JSON.parse`.
    return ChunkFrameEncoder(stream_id, after or StreamCursor(), sends_initial_id=is_event_source)
