import json
from copy import deepcopy

import pytest
from hypothesis import given
from pydantic import ValidationError

from streamweir.stream import Accumulator, ChunkProjection, Snapshot, ToolCall, parse_item
from tests.support.stream_strategies import generate_streams, parametrize_vectors


def accumulate(items):
    accumulator = Accumulator()
    for item in items:
        accumulator.push(item)
    return accumulator


def project_events(events):
    project = ChunkProjection()
    return [chunk for event in events for chunk in project(event)]


def to_json_values(values):
    return [json.loads(value.to_json()) for value in values]


def assert_result(items, expected):
    accumulator = accumulate(items)
    snapshot = accumulator.snapshot()
    assert to_json_values(snapshot.blocks) == expected["blocks"]
    assert (snapshot.usage and json.loads(snapshot.usage.to_json())) == expected.get("usage")
    assert snapshot.finish_reason == expected.get("finishReason")
    assert accumulator.text() == expected["text"]
    assert accumulator.reasoning() == expected["reasoning"]
    calls = [block for block in expected["blocks"] if block["type"] == "tool-call"]
    assert to_json_values(accumulator.tool_calls()) == calls


@parametrize_vectors("accumulator")
def test_items_accumulate_to_expected_result(vector):
    assert_result(vector["items"], vector["result"])


@parametrize_vectors("streams")
def test_events_project_to_expected_chunks_and_both_accumulate_equally(vector):
    assert to_json_values(project_events(map(parse_item, vector["events"]))) == vector["chunks"]
    assert_result(vector["events"], vector["result"])
    assert_result(vector["chunks"], vector["result"])


@given(generate_streams())
def test_event_and_chunk_snapshots_are_equal_and_immutable_at_every_step(stream):
    event_accumulator, chunk_accumulator, project, snapshots = (
        Accumulator(),
        Accumulator(),
        ChunkProjection(),
        [],
    )
    for event in stream:
        event_accumulator.push(event)
        for chunk in to_json_values(project(event)):
            chunk_accumulator.push(chunk)
        snapshot = event_accumulator.snapshot()
        assert snapshot == chunk_accumulator.snapshot()
        snapshots.append((snapshot, deepcopy(snapshot)))
    event_accumulator.reset()
    assert event_accumulator.snapshot() == Snapshot()
    assert all(snapshot == copy for snapshot, copy in snapshots)


@given(generate_streams())
def test_content_equals_final_message_and_chunks_omit_signatures_and_atomic_blocks(stream):
    content = stream[-1].message.content
    assert accumulate(stream).content() == content
    assert accumulate(event for event in stream if not hasattr(event, "delta")).content() == content
    unsigned = [
        block.model_copy(update={"signature": None})
        for block in content
        if block.type in ("text", "thinking", "toolCall")
    ]
    assert accumulate(project_events(stream)).content() == unsigned


@given(generate_streams())
def test_chunk_indexes_have_no_gaps(stream):
    indexes = [chunk.index for chunk in project_events(stream) if chunk.type == "block-start"]
    assert indexes == list(range(len(indexes)))


@given(generate_streams())
def test_citations_index_the_cited_text_at_every_step(stream):
    accumulator, final_message = Accumulator(), stream[-1].message
    for event in stream:
        accumulator.push(event)
        message = accumulator.message()
        for citation, final in zip(
            message.citations or (), final_message.citations or (), strict=False
        ):
            expected_text = final_message.content[final.content_index].text
            assert message.content[citation.content_index].text == expected_text
    assert accumulator.message().citations == final_message.citations


@parametrize_vectors("messages")
def test_events_accumulate_to_expected_message(vector):
    assert json.loads(accumulate(vector["events"]).message().to_json()) == vector["message"]


def test_removing_an_unknown_block_keeps_citations_and_joins_on_their_text():
    text, target = {"type": "text", "text": "a"}, {"provider": "p", "model": "m"}
    message = {
        **target,
        "role": "assistant",
        "content": [text, {"type": "hologram"}, text],
        "citations": [{"contentIndex": 2, "start": 0, "end": 1}, {"url": "https://example.com/"}],
        "joins": [{"contentIndex": 2, "offset": 0, **target}],
        "api": "openai-chat",
        "stopReason": "stop",
        "usage": {},
        "timing": {"totalMs": 1, "attempts": 1},
    }
    parsed = parse_item({"type": "done", "reason": "stop", "message": message}).message
    assert [item.content_index for item in (*parsed.citations, *parsed.joins)] == [1, None, 1]
    assert message["citations"][0]["contentIndex"] == 2


@given(generate_streams())
def test_chunk_deltas_concatenate_to_blocks_and_usage_precedes_finish(stream):
    *body, usage, finish = project_events(stream)
    assert (usage.type, finish.type) == ("usage", "finish")
    without_ends = [chunk for chunk in body if chunk.type != "block-end"]
    assert accumulate(without_ends).snapshot() == accumulate(body).snapshot()


def test_snapshot_is_frozen_and_shares_unchanged_blocks():
    accumulator = accumulate(
        {"type": "text-delta", "index": index, "text": "a"} for index in (0, 1)
    )
    before = accumulator.snapshot()
    accumulator.push({"type": "text-delta", "index": 1, "text": "b"})
    assert accumulator.snapshot().blocks[0] is before.blocks[0]
    with pytest.raises(ValidationError, match="frozen"):
        before.blocks[0].text = "edited"
    with pytest.raises(AttributeError):
        before.blocks = ()


@pytest.mark.parametrize(
    ("text", "arguments", "raw"),
    [("", None, ""), ('{"a', None, '{"a'), ('{"a":1}', {"a": 1}, None)],
)
def test_unfinished_call_is_truncated_unless_text_is_complete_object(text, arguments, raw):
    delta = {"type": "tool-call-delta", "index": 0, "id": "c", "name": "f", "argumentsDelta": text}
    expected = ToolCall(id="c", name="f", arguments=arguments, raw_arguments=raw)
    assert accumulate([delta]).content() == [expected]


def test_blocks_are_ordered_by_index_whatever_the_order_of_arrival():
    accumulator = Accumulator()
    for index, text in [(5, "e"), (1, "a"), (7, "g"), (3, "c"), (1, "b")]:
        accumulator.push({"type": "text-delta", "index": index, "text": text})
        accumulator.snapshot()
    accumulator.push({"type": "block-end", "index": 4, "block": {"type": "text", "text": "d"}})
    assert [block.text for block in accumulator.snapshot().blocks] == ["ab", "c", "d", "e", "g"]
    assert accumulator.text() == "abcdeg"
