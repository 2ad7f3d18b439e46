"""The real server's bytes, read back with the shipped library and with an independent parser."""

import json
import random
from itertools import pairwise

import httpx
import pytest
from httpx_sse import EventSource

from streamweir.stream import Accumulator, gateway_items, map_event_stream, parse_event_stream
from tests.support.grammar import assert_event_grammar
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_frames
from tests.support.server import parse_events
from tests.support.upstream import APIS, DROP, Reply

TEXT = ("안녕 ", "😀\r\n", "data: no\n\n", "\u2028end")
BLOCKS = (
    ThinkingSpec("Let me ", "see.", signature="c2ln"),
    TextSpec(*TEXT),
    ToolCallSpec("find", '{"q": ', '"é"}'),
    ToolCallSpec("ring"),
)


def iterate_splits(body):
    for size in (1, 2, 3, 7, 64, 4096, len(body)):
        yield [body[start : start + size] for start in range(0, len(body), size)]
    for seed in range(10):
        split_indexes = sorted(random.Random(seed).sample(range(len(body)), 25))
        yield [body[start:end] for start, end in pairwise([0, *split_indexes, len(body)])]


def accumulate_chunks(chunks):
    accumulator = Accumulator()
    for item in map_event_stream(chunks, gateway_items):
        accumulator.push(item)
    return accumulator


@pytest.mark.parametrize("coalesce_ms", [0, 50])
@pytest.mark.parametrize("is_truncated", [False, True])
@pytest.mark.parametrize("api", APIS)
def test_both_formats_accumulate_to_the_terminal_message_for_any_split(
    gateway, upstream, api, is_truncated, coalesce_ms
):
    blocks = [
        *BLOCKS[:2],
        *(ToolCallSpec(spec.name, *spec.deltas, id=spec.name) for spec in BLOCKS[2:]),
    ]
    frames = build_frames(api, *blocks)
    script = upstream.add_script(
        Reply(*frames[:-4], DROP) if is_truncated else Reply(*frames), api=api
    )
    events_body = gateway.post(script.model, coalesceMs=coalesce_ms).content
    chunks_body = gateway.post(script.model, coalesceMs=coalesce_ms, format="chunks").content
    message = assert_event_grammar(parse_events(events_body))["message"]
    content_without_signatures = [
        {name: value for name, value in block.items() if name != "signature"}
        for block in message["content"]
    ]
    expected = accumulate_chunks([events_body]).snapshot()

    assert expected.finish_reason == ("error" if is_truncated else "tool-calls")
    assert expected.usage.total_tokens == message["usage"]["totalTokens"]
    for body, content in (
        (events_body, message["content"]),
        (chunks_body, content_without_signatures),
    ):
        for chunks in iterate_splits(body):
            accumulator = accumulate_chunks(chunks)
            assert accumulator.snapshot() == expected
            assert [json.loads(block.to_json()) for block in accumulator.content()] == content


@pytest.mark.parametrize("stream_format", ["events", "chunks"])
@pytest.mark.parametrize("api", APIS)
def test_an_independent_parser_reads_the_same_events(gateway, upstream, api, stream_format):
    script = upstream.add_script(Reply(*build_frames(api, *BLOCKS)), api=api)
    response = gateway.post(script.model, format=stream_format)
    httpx_response = httpx.Response(200, headers=dict(response.headers), content=response.content)

    expected_frames = [
        (frame.event, frame.id, frame.data) for frame in EventSource(httpx_response).iter_sse()
    ]
    actual_frames = [
        (frame.event, frame.id, frame.data) for frame in parse_event_stream([response.content])
    ]

    assert actual_frames == expected_frames
    assert {event for event, _, _ in actual_frames} == {"message"}
    assert len({frame_id for _, frame_id, _ in actual_frames}) == len(actual_frames) > 10
