"""The shared test vectors, and Hypothesis strategies for chunk splits and valid streams."""

import json
from itertools import pairwise
from pathlib import Path

import pytest
from hypothesis import strategies as st

from streamweir.stream import events, messages
from streamweir.stream.errors import ErrorInfo
from streamweir.stream.messages import AssistantMessage, Text, Thinking, Timing, ToolCall, Usage

VECTORS = json.loads((Path(__file__).parent.parent / "vectors.json").read_bytes())


def parametrize_vectors(group):
    return pytest.mark.parametrize("vector", VECTORS[group], ids=lambda vector: vector["name"])


def split_at_offsets(data, offsets):
    return [data[start:end] for start, end in pairwise([0, *sorted(offsets), len(data)])]


def split_by_size(data, size):
    return split_at_offsets(data, range(size, len(data), size))


def generate_splits(data):
    """Splits `data` at arbitrary offsets. Chunks may be empty."""
    return st.lists(st.integers(0, len(data)), max_size=12).map(
        lambda offsets: split_at_offsets(data, offsets)
    )


texts = st.text('ab "\\\n\u2028é😀', max_size=8)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e30, 1e30) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)
json_objects = st.dictionaries(texts, json_values, max_size=3)


ATOMIC_BLOCKS = (
    messages.ProviderToolCall(id="s1", name="webSearch", arguments={"query": "堰"}, signature="s"),
    messages.ProviderToolResult(
        tool_call_id="s1", name="webSearch", sources=[messages.Source(url="https://example.com/")]
    ),
    messages.File(mime_type="image/png", data="AAAA"),
    messages.ProviderData(name="compaction", signature="s"),
)


@st.composite
def generate_citation_events(draw, index, text):
    offsets = st.integers(0, len(text))
    ranges = draw(
        st.lists(st.tuples(offsets, offsets).map(sorted).map(tuple), max_size=2, unique=True)
    )
    return [
        events.CitationEvent(
            citation=messages.Citation(
                url="https://example.com/", content_index=index, start=start, end=end
            )
        )
        for start, end in ranges
    ]


@st.composite
def generate_block_events(draw, index):
    index_field, citation_events = {"content_index": index}, []
    kind = draw(st.sampled_from(["text", "thinking", "call", "truncated call", "atomic"]))
    if kind == "atomic":
        block = draw(st.sampled_from(ATOMIC_BLOCKS))
        start = events.BlockStart(**index_field, block_type=block.type)
        return [start, events.BlockEnd(**index_field, block=block)]
    signature = draw(st.sampled_from([None, "signature"]))
    if kind == "text":
        text = draw(texts)
        citation_events = draw(generate_citation_events(index, text))
        start, delta = events.TextStart(**index_field), events.TextDelta
        end = events.TextEnd(**index_field, block=Text(text=text, signature=signature))
    elif kind == "thinking":
        text = draw(texts)
        start, delta = events.ThinkingStart(**index_field), events.ThinkingDelta
        end = events.ThinkingEnd(**index_field, block=Thinking(thinking=text, signature=signature))
    else:
        call, arguments = {"id": f"call_{index}", "name": "read"}, draw(json_objects)
        text, raw = json.dumps(arguments), None
        if kind == "truncated call":
            arguments, text = None, (raw := text[: draw(st.integers(0, len(text) - 1))])
        start, delta = events.ToolCallStart(**index_field, **call), events.ToolCallDelta
        block = ToolCall(**call, arguments=arguments, raw_arguments=raw, signature=signature)
        end = events.ToolCallEnd(**index_field, block=block)
    return [
        start,
        *(delta(**index_field, delta=chunk) for chunk in draw(generate_splits(text)) if chunk),
        *citation_events,
        end,
    ]


@st.composite
def generate_streams(draw):
    """A stream whose blocks open in order and then interleave."""
    blocks = [draw(generate_block_events(index)) for index in range(draw(st.integers(0, 5)))]
    content = [block[-1].block for block in blocks]
    arguments = [block.arguments for block in content if block.type == "toolCall"]
    completed = [] if None in arguments else ["toolUse" if arguments else "stop"]
    reason = draw(st.sampled_from([*completed, "length", "error", "aborted"]))
    stream, opened_count = [events.Start(id="s", model="p/m")], 0
    while candidates := [index for index, block in enumerate(blocks[: opened_count + 1]) if block]:
        index = draw(st.sampled_from(candidates))
        opened_count, count = max(opened_count, index + 1), draw(st.integers(1, 4))
        stream += blocks[index][:count]
        del blocks[index][:count]
    message = AssistantMessage(
        content=content,
        citations=[event.citation for event in stream if event.type == "citation"] or None,
        provider="p",
        api="openai-chat",
        model="m",
        stop_reason=reason,
        usage=Usage(input=1, output=2, total_tokens=3),
        timing=Timing(total_ms=1, attempts=1),
    )
    if reason in ("error", "aborted"):
        error = ErrorInfo(code="timeout", message="Too slow.", retryable=True)
        return [*stream, events.Error(reason=reason, error=error, message=message)]
    return [*stream, events.Done(reason=reason, message=message)]
