"""Responses whose final copy has content that the deltas lack, or repeats it under another id."""

import json

import pytest

from tests.support.grammar import assert_event_grammar, get_calls, get_message_text
from tests.support.response_builders import (
    encode_chat_chunk,
    encode_frame,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.upstream import APIS

_, RESPONSES, CHAT, GEMINI = APIS
DONE = b"data: [DONE]\n\n"
A, B = '{"n":1}', '{"n":2}'
CALL_A, CALL_B = ("f", {"n": 1}), ("f", {"n": 2})


def build_chat_call(index, call_id, name, arguments):
    return {"index": index, "id": call_id, "function": {"name": name, "arguments": arguments}}


def build_call_chunk(*fields):
    return encode_chat_chunk({"tool_calls": [build_chat_call(*fields)]})


def build_item(item_id, arguments=""):
    ids = {"id": item_id, "call_id": f"call_{item_id}"}
    return {"type": "function_call", "name": "f", "arguments": arguments, **ids}


@pytest.mark.parametrize(
    "streamed",
    [
        encode_chat_chunk({"content": "Hi"}),
        encode_chat_chunk({"reasoning": "Hmm"}),
        encode_chat_chunk({"content": "Hi"}) + build_call_chunk(0, "x", "f", ""),
        encode_chat_chunk({"content": "Hi"}) + build_call_chunk(0, None, "f", A[:3]),
        encode_chat_chunk({"content": "Hi"}) + build_call_chunk(0, "x", "f", A),
    ],
)
def test_final_chat_message_supplies_what_was_not_streamed(replay, streamed):
    calls = [build_chat_call(0, "x", "f", A), build_chat_call(0, "y", "f", B)]
    choice = {"message": {"content": "Hi", "tool_calls": calls}, "finish_reason": "tool_calls"}

    events = replay(CHAT, streamed, encode_frame({"choices": [choice]}), DONE)

    assert get_calls(events) == [CALL_A, CALL_B]
    assert get_message_text(assert_event_grammar(events)["message"]) == "Hi"


def test_chat_call_resent_on_another_index_runs_once(replay):
    deltas = [(0, "x", "f", A[:3]), (0, None, None, A[3:]), (1, "x", "f", A)]

    events = replay(CHAT, *(build_call_chunk(*delta) for delta in deltas), DONE)

    assert get_calls(events) == [CALL_A]


def test_complete_arguments_are_emitted_before_the_next_call_starts(replay):
    events = replay(CHAT, build_call_chunk(0, "x", "f", A), build_call_chunk(1, "y", "f", B), DONE)

    event_types = [event["type"] for event in events[1:4]]
    assert event_types == ["toolcall_start", "toolcall_delta", "toolcall_start"]


@pytest.mark.parametrize("first_arguments", [{}, {"n": 1}])
@pytest.mark.parametrize("second_id", ["x", "y"])
def test_gemini_parts_with_one_id_are_one_call(replay, first_arguments, second_id):
    first = {"functionCall": {"id": "x", "name": "f", "args": first_arguments}}
    second = {"functionCall": {"id": second_id, "name": "f", "args": {"n": 1}}}

    events = replay(GEMINI, encode_gemini_chunk(first), encode_gemini_chunk(second, finish="STOP"))

    assert get_calls(events) == [("f", first_arguments)] * (second_id == "y") + [CALL_A]


@pytest.mark.parametrize("has_done_events", [False, True])
def test_responses_calls_with_rotating_ids_and_no_index_are_joined(replay, has_done_events):
    items, body = [build_item("a", A), build_item("b", B)], b""
    for item in items:
        for fragment in (item["arguments"][:3], "", item["arguments"][3:]):
            item_id = f"id_{len(body)}"
            body += encode_named_frame(
                "response.function_call_arguments.delta", item_id=item_id, delta=fragment
            )
        body += encode_named_frame("response.output_item.done", item=item) * has_done_events

    events = replay(
        RESPONSES, body, encode_named_frame("response.completed", response={"output": items})
    )

    assert (assert_event_grammar(events)["reason"], get_calls(events)) == (
        "toolUse",
        [CALL_A, CALL_B],
    )


def test_responses_deltas_are_assigned_by_call_id(replay):
    events = replay(
        RESPONSES,
        *(
            encode_named_frame("response.output_item.added", item=build_item(item_id))
            for item_id in "ab"
        ),
        encode_named_frame("response.function_call_arguments.delta", call_id="call_a", delta=A),
        encode_named_frame("response.function_call_arguments.delta", call_id="call_b", delta=B),
        encode_named_frame("response.completed", response={}),
    )

    assert get_calls(events) == [CALL_A, CALL_B]


@pytest.mark.parametrize(("arguments", "expected"), [(A, CALL_A), ("", ("f", {}))])
def test_responses_arguments_only_in_the_final_output_are_used(replay, arguments, expected):
    events = replay(
        RESPONSES,
        *[encode_named_frame("response.output_item.done", output_index=0, item=build_item("a"))]
        * 2,
        encode_named_frame("response.completed", response={"output": [build_item("a", arguments)]}),
    )

    assert get_calls(events) == [expected]


GEMINI_BODY = json.dumps({"candidates": [{"content": {"parts": [{"text": "Hi"}]}}]})


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        (CHAT, '{"choices":[{"delta":{},"message":{"content":"Hi"}}]}', "stop"),
        (CHAT, '{"choices":[{"delta":{"role":"assistant"},"message":{"content":"Hi"}}]}', "stop"),
        (CHAT, '{"choices":[{"text":"Hi","finish_reason":"length"}]}', "length"),
        (GEMINI, GEMINI_BODY, "stop"),
        (GEMINI, f"[{GEMINI_BODY}", "upstream_disconnected"),
        (GEMINI, GEMINI_BODY + '\n{"candidates"', "upstream_disconnected"),
    ],
)
def test_irregular_json_body_keeps_its_text(replay, api, body, expected):
    terminal = assert_event_grammar(replay(api, body.encode()))

    assert terminal.get("error", {}).get("code", terminal["reason"]) == expected
    assert get_message_text(terminal["message"]) == "Hi"


@pytest.mark.parametrize("part_type", ["reasoning.text", "reasoning.summary", "reasoning_content"])
def test_reasoning_part_becomes_thinking(replay, part_type):
    events = replay(
        CHAT, encode_chat_chunk({"content": [{"type": part_type, "text": "Hmm"}]}), DONE
    )

    assert assert_event_grammar(events)["message"]["content"] == [
        {"type": "thinking", "thinking": "Hmm"}
    ]
