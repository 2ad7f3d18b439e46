"""`BLOCK_KINDS` agrees with the wire unions."""

from typing import Annotated, get_args, get_origin

import pytest

from streamweir.stream import Accumulator, ChunkProjection, chunks, events
from streamweir.stream.block_kinds import (
    BLOCK_KINDS,
    CHUNK_BLOCK_TYPES,
    KIND_BY_BLOCK_TYPE,
    build_end_event,
    get_wire_type,
)
from streamweir.stream.messages import AssistantBlock, Text, Thinking, ToolCall
from tests.support.stream_strategies import ATOMIC_BLOCKS

SAMPLE_BLOCKS = {
    "text": Text(text="a", signature="s"),
    "thinking": Thinking(thinking="a", signature="s"),
    "toolCall": ToolCall(id="call_1", name="read", arguments={}, signature="s"),
    **{block.type: block for block in ATOMIC_BLOCKS},
}


def list_union_members(annotation):
    if get_origin(annotation) is Annotated:
        annotation = get_args(annotation)[0]
    return set(get_args(annotation)) or {annotation}


@pytest.mark.parametrize(
    ("column", "union"),
    [
        ("block", AssistantBlock),
        ("start", events.StartEvent),
        ("delta", events.DeltaEvent),
        ("end", events.EndEvent),
        ("chunk_type", chunks.BlockType),
        ("delta_chunk", chunks.DeltaChunk),
    ],
)
def test_table_column_equals_wire_union(column, union):
    assert {getattr(kind, column) for kind in BLOCK_KINDS} - {None} == list_union_members(union)


def test_every_event_with_content_index_is_in_table():
    members = list_union_members(events.Event)
    expected = {member for member in members if "content_index" in member.model_fields}
    actual = {event for kind in BLOCK_KINDS for event in (kind.start, kind.delta, kind.end)}
    assert actual - {None} == expected


def test_chunk_block_union_covers_table():
    members = list_union_members(chunks.ChunkBlock)
    types = {name for block in members for name in get_args(block.model_fields["type"].annotation)}
    assert types == CHUNK_BLOCK_TYPES


@pytest.mark.parametrize("kind", BLOCK_KINDS, ids=lambda kind: get_wire_type(kind.block))
def test_row_matches_projection_and_accumulator(kind):
    block = SAMPLE_BLOCKS[get_wire_type(kind.block)]
    values = {"content_index": 0, "id": "call_1", "name": "read", "block_type": block.type}
    start = kind.start(**{name: values[name] for name in values.keys() & kind.start.model_fields})
    deltas = [kind.delta(content_index=0, delta="a")] if kind.delta else []
    end = build_end_event(0, block)
    projection, accumulator = ChunkProjection(), Accumulator()

    projected = [chunk for event in (start, *deltas, end) for chunk in projection(event)]
    for event in (start, *deltas, end):
        accumulator.push(event)

    assert type(start) is kind.start
    assert KIND_BY_BLOCK_TYPE[block.type] is kind
    assert accumulator.content() == [block]
    if kind.chunk_type:
        assert projected[0].block_type == projected[-1].block.type == kind.chunk_type
        assert {type(chunk) for chunk in projected[1:-1]} == {kind.delta_chunk}
    else:
        assert projected == []
