import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.stream import TextDelta, ToolCallDelta, parse_streaming_json
from streamweir.stream.json_codec import (
    MAX_ARGUMENT_DEPTH,
    loads,
    parse_arguments,
    repair_surrogates,
)
from streamweir.stream.partial_arguments import PartialArgumentsParser
from tests.support.stream_strategies import generate_splits, json_objects, split_by_size

TOKENS = [*'{}[]",:\\ -.e1\n\0\ud83d\ude00', "\\u", "\\ud83d", "\\ude00", "tru", "null", '{"a":']


def add_previews(chunks):
    preview = PartialArgumentsParser()
    return [preview(ToolCallDelta(content_index=0, delta=chunk)) for chunk in chunks]


def build_nested_json(depth):
    return '{"a":' * depth + "1" + "}" * depth


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (None, {}),
        ("", {}),
        ("not JSON", {}),
        ("[1, 2]", [1, 2]),
        ('{"a": "unfini', {"a": "unfini"}),
        ('{"a": [1, {"b": 2', {"a": [1, {"b": 2}]}),
        ('{"a": 1, "b', {"a": 1}),
        ('{"a": 1, "b": tr', {"a": 1}),
        ('{"a": "x\\', {"a": "x"}),
        ('{"a": "x\\ud83d', {"a": "x"}),
        ('{"a": "x\\ud83d\\ude', {"a": "x"}),
        ('{"a": "x\\\\ud83d', {"a": "x\\ud83d"}),
        ('{"a": "x\\ud83d y', {"a": "x\ufffd y"}),
        pytest.param("[" * 100_000, {}, id="very deep"),
        pytest.param('{"a":' + "9" * 5000 + "}", {}, id="a very long number"),
    ],
)
def test_incomplete_json_parses_to_partial_value(text, value):
    assert parse_streaming_json(text) == value


@settings(max_examples=300)
@given(st.lists(st.sampled_from(TOKENS)).map("".join))
def test_arbitrary_text_never_raises_or_yields_invalid_unicode(text):
    for value in (parse_streaming_json(text), parse_arguments(text)):
        assert json.dumps(value, ensure_ascii=False).encode()


@given(json_objects, st.booleans())
def test_growing_object_keeps_keys_and_is_complete_only_at_end(value, escaped):
    text, keys = json.dumps(value, ensure_ascii=escaped), set()
    for end in range(len(text)):
        assert parse_arguments(text[:end], finished=False) is None
        assert parse_streaming_json(text[:end]).keys() <= value.keys()
        if text[:end].endswith(", "):
            assert keys <= (keys := set(parse_streaming_json(text[:end])))
    assert parse_streaming_json(text) == parse_arguments(text) == value


@pytest.mark.parametrize("text", ["[]", "1", '"a"', "{} {}", '{"a":NaN}', '{"a":1e999}', "{,}"])
def test_only_objects_are_valid_arguments(text):
    assert parse_arguments(text) is None


@pytest.mark.parametrize("text", ["", " \n", "null"])
def test_blank_arguments_are_valid_only_for_finished_call(text):
    assert (parse_arguments(text), parse_arguments(text, finished=False)) == ({}, None)


def test_argument_depth_is_limited_to_serializable_depth():
    (deepest,) = add_previews([build_nested_json(MAX_ARGUMENT_DEPTH)])
    assert json.loads(deepest.to_json())["arguments"] == parse_arguments(deepest.delta) != {}
    for depth in (MAX_ARGUMENT_DEPTH + 1, 20_000):
        assert parse_arguments(build_nested_json(depth)) is None
        assert add_previews([build_nested_json(depth)])[0].arguments == {}


def test_lone_surrogates_are_replaced_and_pairs_are_combined():
    assert repair_surrogates("\ud83dx\ud83d\ude00\ude00") == "\ufffdx😀\ufffd"
    assert loads(rb'"\ud83dx\uD83D\uDE00\ude00\\ud83d"') == "\ufffdx😀\ufffd\\ud83d"


@given(json_objects, st.data())
def test_short_call_previews_preserve_deltas_and_end_with_final_arguments(value, data):
    chunks = data.draw(generate_splits(json.dumps(value)))
    events = add_previews(chunks)
    assert [event.delta for event in events] == chunks
    assert all(isinstance(event.arguments, dict) for event in events)
    assert events[-1].arguments == value


def test_previews_are_per_call_and_other_events_are_unchanged():
    preview, text = PartialArgumentsParser(), TextDelta(content_index=2, delta="{")
    preview(ToolCallDelta(content_index=0, delta='{"a":"x'))
    assert preview(ToolCallDelta(content_index=1, delta="[1")).arguments == {}
    assert preview(text) is text
    assert preview(ToolCallDelta(content_index=0, delta="y")).arguments == {"a": "xy"}


def test_long_call_previews_have_linear_total_size_and_stop_at_256_kib():
    events = add_previews(split_by_size('{"a":"' + "x" * 600_000, 100))
    sizes = [len(event.arguments["a"]) for event in events if event.arguments]
    assert 200_000 < max(sizes) <= 256 * 1024
    assert sum(sizes) < 10 * max(sizes)
