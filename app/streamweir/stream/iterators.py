"""Iterators that parse bytes into server-sent events, and those into typed events or chunks."""

from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
)
from functools import cache
from typing import Annotated, Any, TypeVar, overload

from pydantic import Field

from streamweir.stream.chunks import StreamChunk
from streamweir.stream.events import Event
from streamweir.stream.sse import DEFAULT_MAX_EVENT_BYTES, ServerSentEvent, SSEParser
from streamweir.stream.tolerant_parser import TolerantParser

InputT = TypeVar("InputT")
OutputT = TypeVar("OutputT")

StreamItem = Annotated[Event | StreamChunk, Field(discriminator="type")]
Mapper = Callable[[ServerSentEvent], Iterable[OutputT] | None]


@cache
def _get_item_parser() -> TolerantParser[StreamItem]:
    return TolerantParser(StreamItem)


def parse_item(data: str | bytes | Mapping[str, Any]) -> StreamItem | None:
    """Parses an event or a chunk. Returns None for a type that this version does not know."""
    return _get_item_parser().parse(data)


def gateway_items(event: ServerSentEvent) -> list[StreamItem]:
    """The mapper for a streamweir response, in either format."""
    item = parse_item(event.data)
    return [] if item is None else [item]


@overload
def map_event_stream(
    source: AsyncIterable[bytes] | AsyncIterable[ServerSentEvent],
    mapper: Mapper[OutputT],
    *,
    max_event_bytes: int = ...,
) -> AsyncGenerator[OutputT]: ...
@overload
def map_event_stream(
    source: Iterable[bytes] | Iterable[ServerSentEvent],
    mapper: Mapper[OutputT],
    *,
    max_event_bytes: int = ...,
) -> Generator[OutputT]: ...
def map_event_stream(
    source: AsyncIterable[bytes | ServerSentEvent] | Iterable[bytes | ServerSentEvent],
    mapper: Mapper[OutputT],
    *,
    max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES,
) -> AsyncGenerator[OutputT] | Generator[OutputT]:
    """Yields the items that `mapper` returns for each event in `source` (bytes or parsed events).

    If `source` is a generator, closing the result closes it, and with it its connection.
    """
    parser = SSEParser(max_event_bytes=max_event_bytes)

    def map_chunk(chunk: bytes | ServerSentEvent | None) -> Iterator[OutputT]:
        if isinstance(chunk, ServerSentEvent):
            events = [chunk]
        else:
            events = parser.close() if chunk is None else parser.feed(chunk)
        for event in events:
            yield from mapper(event) or ()

    if isinstance(source, AsyncIterable):
        return _flat_map_async(source, map_chunk)
    return _flat_map(source, map_chunk)


@overload
def parse_event_stream(
    source: AsyncIterable[bytes], *, max_event_bytes: int = ...
) -> AsyncGenerator[ServerSentEvent]: ...
@overload
def parse_event_stream(
    source: Iterable[bytes], *, max_event_bytes: int = ...
) -> Generator[ServerSentEvent]: ...
def parse_event_stream(
    source: AsyncIterable[bytes] | Iterable[bytes],
    *,
    max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES,
) -> AsyncGenerator[ServerSentEvent] | Generator[ServerSentEvent]:
    """Yields the events in `source`. The result is async if `source` is async."""
    return map_event_stream(source, lambda event: (event,), max_event_bytes=max_event_bytes)


def _flat_map(
    source: Iterable[InputT], transform: Callable[[InputT | None], Iterable[OutputT]]
) -> Generator[OutputT]:
    chunks = iter(source)
    try:
        for chunk in chunks:
            yield from transform(chunk)
    finally:
        if isinstance(chunks, Generator):
            chunks.close()
    yield from transform(None)


async def _flat_map_async(
    source: AsyncIterable[InputT], transform: Callable[[InputT | None], Iterable[OutputT]]
) -> AsyncGenerator[OutputT]:
    chunks = aiter(source)
    try:
        async for chunk in chunks:
            for item in transform(chunk):
                yield item
    finally:
        if isinstance(chunks, AsyncGenerator):
            await chunks.aclose()
    for item in transform(None):
        yield item
