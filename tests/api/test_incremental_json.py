"""Parsing and encoding in pieces give the results of one library call."""

import json

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from streamweir.common import offload
from streamweir.common.errors import GatewayError
from streamweir.common.json_fragments import parse_fragments, split_document
from streamweir.common.json_size import JsonSize
from streamweir.settings.limits import Limits
from streamweir.stream.json_codec import loads

TEXT = st.text('ab"\\,:[]{} \nué한😀', max_size=70)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | TEXT,
    lambda items: st.lists(items, max_size=5) | st.dictionaries(TEXT, items, max_size=5),
    max_leaves=20,
)
FRAGMENT_SIZES = st.integers(1, 60)


def parse_in_fragments(text, fragment_bytes, size=None):
    return parse_fragments(split_document([text], size or JsonSize(Limits()), fragment_bytes))


def get_outcome(parse, *arguments):
    """The encoded value, which shows the order of keys too, or None for invalid JSON."""
    try:
        return msgspec.json.encode(parse(*arguments))
    except ValueError:
        return None


@settings(max_examples=300)
@given(VALUES, FRAGMENT_SIZES, st.booleans(), st.sampled_from([None, 0, 30]))
def test_fragments_give_the_value_and_counts_of_the_document(value, length, is_ascii, indent):
    text = json.dumps({"value": value}, ensure_ascii=is_ascii, indent=indent).encode()
    split_size, parsed_size = JsonSize(Limits()), JsonSize(Limits())
    parsed_size.add_parsed({"value": value})

    assert parse_in_fragments(text, length, split_size) == {"value": value}
    assert split_size.value_count == parsed_size.value_count
    assert split_size.object_count == parsed_size.object_count


@settings(max_examples=300)
@given(
    VALUES, FRAGMENT_SIZES, st.integers(0), st.integers(0, 2), st.text('",:[]{}\\ 1', max_size=2)
)
def test_fragments_reject_what_the_library_rejects(value, length, index, removed_count, inserted):
    text = json.dumps([value], ensure_ascii=False).encode()
    index %= len(text)
    text = text[:index] + inserted.encode() + text[index + removed_count :]

    assert get_outcome(parse_in_fragments, text, length) == get_outcome(loads, text)


@pytest.mark.parametrize(
    "text",
    [
        b'{"a":1,"b":[2],"a":[3,4,{"c":5,"d":6,"c":"' + b"x" * 50 + b'"}],"":7,"b":8}',
        b'["' + rb"\ud83d\ude00\ud83d\\ud83d\ude00\ud83d\ud83d\ude00\\\"" * 4 + b'"]',
        *(b"[,1]", b"[1,]", b"[1,,2]", b'{,"a":1}', b'{"a":1,}', b'{"a",1}', b"[1],[2]", b"[1,2}"),
        b'{"a":1,"b" "' + b"x" * 50 + b'"}',
        b'{"' + b"x" * 50 + b'":1}',
        b'["' + b"x" * 50 + b'" "' + b"x" * 50 + b'"]',
        b"[1" + b" " * 50 + b"2]",
    ],
)
def test_each_split_of_an_unusual_document_agrees_with_the_library(text):
    for length in range(1, len(text) + 1):
        assert get_outcome(parse_in_fragments, text, length) == get_outcome(loads, text), length


def test_an_error_has_the_byte_index_in_the_document():
    text = b'{"a":["' + b"x" * 200 + b'",' + b" " * 200 + b"1,2,?]}"

    with pytest.raises(ValueError, match=rf"\(byte {text.index(b'?')}\)"):
        parse_in_fragments(text, 32)


@pytest.mark.parametrize(
    ("setting", "limit", "build_value"),
    [
        ("json_values", 50, lambda count: [[0] * (count - 2)]),
        ("json_objects", 50, lambda count: [{}] * count),
        ("json_items", 50, lambda count: [[[0] * count]]),
        ("json_items", 50, lambda count: dict.fromkeys(map(str, range(count)))),
        ("messages", 50_001, lambda count: {"list": [0] * count}),
    ],
)
def test_both_measurements_accept_a_limit_and_refuse_one_more(setting, limit, build_value):
    def count_by_splitting(value):
        split_document([json.dumps(value).encode()], JsonSize(Limits(**{setting: limit})), 64)

    def count_parsed(value):
        JsonSize(Limits(**{setting: limit})).add_parsed(value)

    for check in (count_by_splitting, count_parsed):
        check(build_value(limit))
        with pytest.raises(GatewayError, match=f"limits.{setting}"):
            check(build_value(limit + 1))


@given(VALUES, st.integers(1, 300), st.sampled_from([None, "sorted"]))
def test_encoding_in_pieces_gives_the_bytes_of_the_library(value, piece_cost, order):
    body = {"z": value, "a": [value, value]}

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(offload, "_PIECE_COST", piece_cost)
        assert offload.encode_incrementally(body, order=order) == msgspec.json.encode(
            body, order=order
        )
