"""Detects the events that hold a large file, which one call would take too long to serialize."""

from collections.abc import Iterable, Iterator
from typing import Final

from streamweir.stream import AssistantMessage, Done, Error, Event
from streamweir.stream.events import BlockEnd
from streamweir.stream.messages import AssistantBlock

# Serializing and copying this much takes about a millisecond.
LARGE_EVENT_BYTES: Final = 2**20


def has_large_event(events: Iterable[Event]) -> bool:
    for event in events:
        if type(event) is BlockEnd and _measure_block(event.block) > LARGE_EVENT_BYTES:
            return True
        if (type(event) is Done or type(event) is Error) and is_large_message(event.message):
            return True
    return False


def is_large_message(message: AssistantMessage) -> bool:
    return sum(map(_measure_block, message.content)) > LARGE_EVENT_BYTES


def slice_bytes(data: bytes) -> Iterator[bytes]:
    offsets = range(0, len(data), LARGE_EVENT_BYTES)
    return (data[offset : offset + LARGE_EVENT_BYTES] for offset in offsets)


def slice_if_large(frames: bytes) -> bytes | Iterator[bytes]:
    """`EventStreamResponse` lets other streams run between the pieces of an iterator."""
    return frames if len(frames) <= LARGE_EVENT_BYTES else slice_bytes(frames)


def _measure_block(block: AssistantBlock) -> int:
    data = block.data if block.type == "file" else None
    return len(data or block.signature or "")
