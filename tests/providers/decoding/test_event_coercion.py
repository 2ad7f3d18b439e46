import json
import re
from itertools import product

import pytest

from tests.support.grammar import assert_event_grammar, get_calls, get_text_blocks
from tests.support.replay import Replayer
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_chat_chunk,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.upstream import APIS

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
DONE = b"data: [DONE]\n\n"
BLOCKS = (
    ThinkingSpec("Hm", "."),
    TextSpec("One", " two"),
    ToolCallSpec("f", '{"n"', ":1}"),
    ToolCallSpec("g", '{"n"', ":2}"),
)
TEXT_BLOCKS = [("thinking", "Hm."), ("text", "One two")]
CALLS = [("f", {"n": 1}), ("g", {"n": 2})]


def parse_payloads(api):
    texts = (event.partition(b"data: ")[2] for event in build_frames(api, *BLOCKS))
    return [json.loads(text) for text in texts if b"[DONE]" not in text]


def replay_payloads(replay, api, payloads):
    events = replay(api, *(f"data: {json.dumps(payload)}\n\n".encode() for payload in payloads))
    return assert_event_grammar(events)["reason"], get_text_blocks(events), get_calls(events)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("token", ["0", "40", "-1", "2.5", "true", "false"])
def test_number_or_boolean_in_place_of_text_is_text(replay, api, token):
    body = build_stream_body(api, TextSpec("a", "TOKEN", "b")).replace(b'"TOKEN"', token.encode())

    assert get_text_blocks(replay(api, body.replace(b"TOKEN", b""))) == [("text", f"a{token}b")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("token", ["0", "40", "true"])
def test_number_or_boolean_in_place_of_thinking_is_thinking(replay, api, token):
    body = build_stream_body(api, ThinkingSpec("a", "TOKEN", "b")).replace(
        b'"TOKEN"', token.encode()
    )

    assert get_text_blocks(replay(api, body.replace(b"TOKEN", b""))) == [("thinking", f"a{token}b")]


def test_float_in_place_of_text_keeps_its_spelling(replay):
    body = build_stream_body(CHAT, TextSpec("TOKEN")).replace(b'"TOKEN"', b"2.50")

    assert get_text_blocks(replay(CHAT, body)) == [("text", "2.50")]


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("data", [b"null", b"{}", b"[]", b'""', b"[null]"])
def test_empty_event_is_skipped(replay, api, data):
    events = replay(api, (b"data: " + data + b"\n\n").join([b"", *build_frames(api, *BLOCKS)]))

    assert (assert_event_grammar(events)["reason"], get_text_blocks(events), get_calls(events)) == (
        "toolUse",
        TEXT_BLOCKS,
        CALLS,
    )


@pytest.mark.parametrize("api", APIS)
def test_null_members_and_null_items_are_ignored(replay, api):
    names = """type index output_index summary_index delta text thinking content item response usage
        message choices tool_calls function name functionCall thoughtSignature error refusal"""

    def add_nulls(value):
        if isinstance(value, list):
            return [None, *map(add_nulls, value)]
        if not isinstance(value, dict):
            return value
        members = {name: v if name == "args" else add_nulls(v) for name, v in value.items()}
        return dict.fromkeys(names.split()) | members

    payloads = map(add_nulls, parse_payloads(api))

    assert replay_payloads(replay, api, payloads) == ("toolUse", TEXT_BLOCKS, CALLS)


@pytest.mark.parametrize("index", ["absent", None, 0])
@pytest.mark.parametrize(
    ("ids", "omitted"),
    [
        *product(["stable", "absent"], ["nothing", "added", "done"]),
        # Without `added`, a rotated id is indistinguishable from the id of another call.
        *product(["rotating"], ["nothing", "done"]),
    ],
)
def test_responses_items_are_distinguished_without_a_usable_index(replay, ids, index, omitted):
    payloads, item_id = [], None
    for number, payload in enumerate(parse_payloads(RESPONSES)):
        if "output_index" in payload:
            item_id = payload.get("item", {}).get("id", item_id)
            reference = {"stable": item_id, "absent": None, "rotating": f"id_{number}"}[ids]
            payload["output_index"] = index
            payload.get("item", payload)["id" if "item" in payload else "item_id"] = reference
            if index == "absent":
                del payload["output_index"]
        if not payload["type"].endswith(omitted):
            payloads.append(payload)

    assert replay_payloads(replay, RESPONSES, payloads) == ("toolUse", TEXT_BLOCKS, CALLS)


@pytest.mark.parametrize("index", [None, 0])
def test_interleaved_responses_calls_are_distinguished_by_item_id(replay, index):
    items = [
        {"type": "function_call", "id": name, "call_id": name * 2, "name": name} for name in "fg"
    ]
    deltas = [("f", '{"n"'), ("g", '{"n"'), ("f", ":1}"), ("g", ":2}")]
    payloads = [
        *({"type": "response.output_item.added", "item": item} for item in items),
        *(
            {"type": "response.function_call_arguments.delta", "item_id": name, "delta": text}
            for name, text in deltas
        ),
        *({"type": "response.output_item.done", "item": item} for item in [*items, *items]),
        {"type": "response.completed", "response": None},
    ]

    result = replay_payloads(replay, RESPONSES, ({**p, "output_index": index} for p in payloads))

    assert result == ("toolUse", [], CALLS)


@pytest.mark.parametrize(
    "pattern",
    [
        rb', "index": \d(?=, "delta")',
        rb', "index": \d',
        rb'"type": "(text|thinking|input_json)_delta", ',
    ],
)
def test_anthropic_events_need_no_index_or_delta_type(replay, pattern):
    body, removed_count = re.subn(pattern, b"", build_stream_body(ANTHROPIC, *BLOCKS))

    events = replay(ANTHROPIC, body)

    assert removed_count
    assert (get_text_blocks(events), get_calls(events)) == (TEXT_BLOCKS, CALLS)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
        {"type": "reasoning", "reasoning": "Hm."},
        {"type": "reasoning", "summary": [], "content": [{"text": "Hm."}]},
        {"type": "reasoning_text", "text": "Hm."},
    ],
)
def test_reasoning_content_part_is_thinking(replay, part):
    parts = [part, {"type": "output_text", "text": "One two"}]
    completed = encode_named_frame(
        "response.completed", response={"output": [{"type": "message", "content": parts}]}
    )

    assert get_text_blocks(replay(CHAT, encode_chat_chunk({"content": parts}), DONE)) == TEXT_BLOCKS
    assert get_text_blocks(replay(RESPONSES, completed)) == TEXT_BLOCKS


@pytest.mark.parametrize(
    "delta",
    [
        {"content": {"type": "text", "text": "b"}},
        {"content": ["b"]},
        {
            "content": "b",
            "refusal": False,
            "reasoning": False,
            "tool_calls": {},
            "function_call": "",
        },
    ],
)
def test_loosely_typed_chat_delta_keeps_its_text(replay, delta):
    events = replay(CHAT, encode_chat_chunk({"content": "a"}), encode_chat_chunk(delta), DONE)

    assert get_text_blocks(events) == [("text", "ab")]


def test_gemini_part_with_only_nulls_does_not_split_the_text(replay):
    body = encode_gemini_chunk({"text": "a"}, {"text": None}, {"text": "b"}, finish="STOP")

    assert get_text_blocks(replay(GEMINI, body)) == [("text", "ab")]


def test_final_chat_message_does_not_repeat_streamed_text(replay):
    final = b'data: {"choices":[{"message":{"content":"ab"},"finish_reason":"stop"}]}\n\n'

    assert get_text_blocks(replay(CHAT, encode_chat_chunk({"content": "ab"}), final)) == [
        ("text", "ab")
    ]
    assert get_text_blocks(replay(CHAT, final)) == [("text", "ab")]


@pytest.fixture(scope="module")
def replay_with_think_tags():
    replayer = Replayer(provider_settings={CHAT: {"chat": {"think_tags": True}}})
    yield replayer
    replayer.close()


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("<think>Hm.</think>One two", TEXT_BLOCKS),
        (" \n<think>\nHm.</think>\n\nOne two", TEXT_BLOCKS),
        ("<think>\n\n</think>\n\nHi", [("text", "Hi")]),
        ("<think></think>", []),
        ("<think>a < b </thin", [("thinking", "a < b </thin")]),
        ("<think>a</think><think>b</think>", [("thinking", "a"), ("text", "<think>b</think>")]),
        ("Use <think>a</think>", [("text", "Use <think>a</think>")]),
        (" <thinker>", [("text", " <thinker>")]),
        ("\n<thin", [("text", "\n<thin")]),
    ],
)
def test_leading_think_element_is_thinking_at_any_split(replay_with_think_tags, text, expected):
    splits = [list(text), *((text[:offset], text[offset:]) for offset in range(len(text)))]

    for deltas in splits:
        assert (
            get_text_blocks(
                replay_with_think_tags(CHAT, build_stream_body(CHAT, TextSpec(*deltas)))
            )
            == expected
        )


@pytest.mark.parametrize(
    ("deltas", "expected_thinking"),
    [
        ([("Hm", "<think>Hm"), (".", ".</think>"), ("", "Hi")], "Hm."),
        ([("Hm", ""), (".", ""), ("", "<think>\nHm.\n</think>\n\nHi")], "Hm."),
        ([("", "<think>H"), ("Hm.", "m."), ("", "</think>Hi")], "Hm."),
        ([("", "<think>Hm.</think>H"), ("Hm.", "i")], "Hm."),
        ([("Hm.", "<think>Hm. Yes.</think>Hi")], "Hm. Yes."),
        ([("One.", "<think>Other.</think>Hi")], "One.Other."),
        ([("\n", "<think>Hm.</think>Hi")], "\nHm."),
    ],
)
def test_thinking_in_both_a_field_and_think_tags_appears_once(
    replay_with_think_tags, deltas, expected_thinking
):
    chunks = (
        encode_chat_chunk({"reasoning_content": thinking, "content": content})
        for thinking, content in deltas
    )

    events = replay_with_think_tags(CHAT, *chunks, DONE)

    assert get_text_blocks(events) == [("thinking", expected_thinking), ("text", "Hi")]


def test_think_element_ends_before_a_call(replay_with_think_tags):
    events = replay_with_think_tags(
        CHAT, build_stream_body(CHAT, TextSpec("<think>a<"), ToolCallSpec("f", "{}"))
    )

    assert (get_text_blocks(events), get_calls(events)) == ([("thinking", "a<")], [("f", {})])


def test_think_element_is_text_without_the_setting(replay):
    text = "<think>Hm.</think>Hi"

    assert get_text_blocks(replay(CHAT, build_stream_body(CHAT, TextSpec(text)))) == [
        ("text", text)
    ]


@pytest.mark.parametrize("usage", [{"total_tokens": "\ud83d"}, {"\ud83d": 1}])
@pytest.mark.parametrize("api", [RESPONSES, CHAT])
def test_a_lone_surrogate_in_usage_is_ignored(replay, api, usage):
    usage = {"input_tokens": 7, "output_tokens": 3, **usage}
    chunk = {"choices": [{"delta": {"content": "Hi"}, "finish_reason": "stop"}], "usage": usage}
    completed = {"type": "response.completed", "response": {"usage": usage}}

    events = replay(api, f"data: {json.dumps(chunk if api == CHAT else completed)}\n\n".encode())

    assert assert_event_grammar(events)["message"]["usage"]["totalTokens"] == 10
