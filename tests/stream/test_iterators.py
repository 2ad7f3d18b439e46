import asyncio
import io
import json
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from streamweir.stream import (
    Accumulator,
    EventTooLargeError,
    ServerSentEvent,
    TextDelta,
    gateway_items,
    map_event_stream,
    parse_event_stream,
    parse_item,
)
from tests.support.stream_strategies import generate_splits, generate_streams

CHUNKS = [b"data: a\n\nda", b"ta: b\n\ndata: c"]


async def iterate_async(chunks):
    for chunk in chunks:
        yield chunk


async def collect_async(items):
    return [item async for item in items]


def test_result_is_async_only_if_source_is_async():
    expected = [ServerSentEvent(data) for data in "abc"]
    assert list(parse_event_stream(CHUNKS)) == expected
    assert asyncio.run(collect_async(parse_event_stream(iterate_async(CHUNKS)))) == expected


def test_mapper_returns_zero_or_more_items_for_bytes_or_parsed_events():
    def mapper(event):
        return {"a": None, "b": [1, 2], "c": [3]}[event.data]

    assert list(map_event_stream(CHUNKS, mapper)) == [1, 2, 3]
    assert list(map_event_stream(parse_event_stream(CHUNKS), mapper)) == [1, 2, 3]


def test_early_close_closes_async_source_without_further_reads():
    log = []

    async def generate_source():
        try:
            for chunk in CHUNKS:
                log.append("read")
                yield chunk
        finally:
            await asyncio.sleep(0)
            log.append("closed")

    async def read_first_event():
        chunks = generate_source()
        events = parse_event_stream(chunks)
        assert await anext(events) == ServerSentEvent("a")
        await events.aclose()
        assert log == ["read", "closed"]

    asyncio.run(read_first_event())


def test_early_close_closes_generator_but_not_file():
    generator, file = (chunk for chunk in CHUNKS), io.BytesIO(b"".join(CHUNKS))
    for source in (generator, file):
        events = parse_event_stream(source)
        next(events)
        events.close()
    assert list(generator) == []
    assert not file.closed


def test_failing_source_does_not_yield_partial_frame():
    def generate_source():
        yield b"data: a\n\ndata: hal"
        raise ConnectionResetError

    events = parse_event_stream(generate_source())
    assert next(events).data == "a"
    with pytest.raises(ConnectionResetError):
        next(events)


def test_max_event_bytes_is_forwarded_to_parser():
    events = parse_event_stream([b"data: a\n\ndata: too long\n\n"], max_event_bytes=10)
    assert next(events).data == "a"
    with pytest.raises(EventTooLargeError):
        next(events)


@given(generate_streams(), st.data())
def test_events_round_trip_through_sse(stream, data):
    body = b"".join(b"data: %b\n\n" % event.to_json() for event in stream)
    assert list(map_event_stream(data.draw(generate_splits(body)), gateway_items)) == stream


def test_unknown_types_and_fields_are_ignored_but_invalid_item_raises():
    assert parse_item('{"type":"hologram"}') is None
    delta = parse_item('{"type":"text_delta","contentIndex":0,"delta":"a","new":1}')
    assert delta == TextDelta(content_index=0, delta="a")
    with pytest.raises(ValidationError, match="delta"):
        parse_item('{"type":"text_delta","contentIndex":0}')


def test_terminal_event_with_unknown_code_is_parsed():
    error = {"code": "eclipse", "message": "Dark.", "retryable": False}
    message = {"role": "assistant", "content": [], "stopReason": "paused", "usage": {}}
    message |= {"provider": "p", "api": "demo", "model": "m"}
    message["timing"] = {"totalMs": 1, "attempts": 1}

    for fields in ({"type": "finish"}, {"type": "error", "message": message}):
        terminal = {**fields, "reason": "paused", "error": error}
        accumulator = Accumulator()
        accumulator.push(terminal)
        assert parse_item(json.dumps(terminal)).error.code == "eclipse"
        assert accumulator.snapshot().finish_reason == "paused"


def test_importing_the_library_loads_no_web_framework_http_client_or_sdk():
    script = "import sys, streamweir.stream; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    forbidden = {"fastapi", "starlette", "uvicorn", "aiohttp", "httpx", "httpx2", "requests"}
    forbidden |= {"anthropic", "openai", "google.genai"}
    assert "streamweir.stream.sse" in loaded
    assert forbidden.isdisjoint(loaded)
