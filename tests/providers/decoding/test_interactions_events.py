"""The steps, citations, final statuses, usage and errors of Gemini's Interactions API."""

import json

import pytest

from streamweir.providers.block_signatures import read_unverified_block
from tests.providers.decoding.helpers import (
    decode_message,
    remove_signatures,
    split_chunks,
)
from tests.support.converse_interactions_frames import (
    build_interaction_ending,
    build_interaction_step,
    encode_interaction_event,
)
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.request_factory import encode_base64

API = "google-interactions"
OUTPUT = {"type": "model_output"}
TEXT = "東京は晴れ🌞 today."
SOURCE = {"url": "https://a.example/", "title": "a.example"}
ANNOTATION = {"type": "url_citation", **SOURCE, "start_index": 9, "end_index": 19}
SEARCH_STEPS = [
    {
        "type": "google_search_call",
        "id": "s1",
        "arguments": {"queries": ["東京", "天気", "東京"]},
        "signature": "c2lnMQ==",
    },
    {
        "type": "google_search_result",
        "call_id": "s1",
        "result": [{"search_suggestions": "<style>"}],
        "signature": "c2lnMg==",
    },
]


def build_tool_step(index, step):
    """The start event has the identity and an empty signature, and one delta has the rest."""
    start = {name: step[name] for name in ("type", "id", "call_id") if name in step}
    delta = {name: step[name] for name in step.keys() - {"id", "call_id"}}
    return build_interaction_step(index, start | {"signature": ""}, delta)


SEARCH_FRAMES = [
    *build_tool_step(0, SEARCH_STEPS[0]),
    *build_tool_step(1, SEARCH_STEPS[1]),
    *build_interaction_step(2, OUTPUT, {"type": "text", "text": "Étape"}),
    *build_interaction_step(
        3,
        OUTPUT,
        {"type": "text", "text": TEXT[:2]},
        {"type": "text_annotation_delta", "annotations": [ANNOTATION]},
        {"type": "text", "text": TEXT[2:]},
    ),
    *build_interaction_ending(),
]


@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 20])
def test_a_search_keeps_its_steps_and_cites_code_points_of_its_own_step(replay, chunk_size):
    body = b"".join(SEARCH_FRAMES)

    message = decode_message(replay, API, *split_chunks(body, chunk_size))

    call, result, *_ = message["content"]
    assert [json.loads(block["signature"]) for block in (call, result)] == SEARCH_STEPS
    assert (call["name"], call["arguments"]) == ("webSearch", SEARCH_STEPS[0]["arguments"])
    assert (result["name"], result["toolCallId"]) == ("webSearch", call["id"])
    assert message["citations"] == [SOURCE | {"contentIndex": 3, "start": 3, "end": 6}]
    assert (message["stopReason"], message["usage"]["providerToolCalls"]) == (
        "stop",
        {"webSearch": 2},
    )


def test_truncation_at_any_byte_before_the_last_event_is_an_error(replay):
    body = b"".join([*SEARCH_FRAMES[:3], *SEARCH_FRAMES[9:-1]]).rstrip()

    for offset in range(len(body)):
        terminal = assert_event_grammar(replay(API, body[:offset]))

        assert terminal["error"]["code"] == "upstream_disconnected", offset


def test_a_fetched_page_is_a_source_unless_its_retrieval_failed(replay):
    pages = [{"url": "https://a.example/", "status": "success"}, {"url": "b", "status": "paywall"}]
    step = {"type": "url_context_result", "call_id": "u1", "result": pages}

    message = decode_message(replay, API, *build_tool_step(0, step), *build_interaction_ending())

    assert message["content"][0]["name"] == "webFetch"
    assert message["content"][0]["sources"] == message["citations"] == [{"url": pages[0]["url"]}]


def test_output_media_become_files_in_order(replay):
    image = {"type": "image", "mime_type": "image/jpeg", "data": "QUJD"}
    chunks = [
        {
            "type": "audio",
            "mime_type": "audio/l16",
            "sample_rate": 24000,
            "data": encode_base64(data),
        }
        for data in (b"a", b"bc")
    ]
    result = {"type": "code_execution_result", "call_id": "c1"}
    message = decode_message(
        replay,
        API,
        *build_tool_step(0, result | {"result": [{"type": "text", "text": "391"}, image]}),
        *build_interaction_step(
            1, OUTPUT, {"type": "text", "text": "A"}, image, {"type": "text", "text": "B"}
        ),
        *build_interaction_step(2, OUTPUT, *chunks),
        *build_interaction_ending(),
    )

    file = {"type": "file", "mimeType": "image/jpeg", "data": "QUJD"}
    assert remove_signatures(message["content"]) == [
        {
            "type": "providerToolResult",
            "toolCallId": "c1",
            "name": "codeExecution",
            "result": "391",
        },
        file,
        {"type": "text", "text": "A"},
        file,
        {"type": "text", "text": "B"},
        {"type": "file", "mimeType": "audio/l16;rate=24000", "data": encode_base64(b"abc")},
    ]


def test_an_unknown_step_is_kept_and_an_unknown_event_is_skipped(replay):
    frames = build_interaction_step(0, {"type": "memo", "id": "m"}, {"type": "x", "text": "a"})
    unknown_event = encode_interaction_event("step.progress", index="?", delta=[1])

    (block,) = decode_message(replay, API, unknown_event, *frames, *build_interaction_ending())[
        "content"
    ]

    assert (block["type"], block["name"]) == ("providerData", "memo")
    assert read_unverified_block(block["signature"]) == {"type": "memo", "id": "m", "text": "a"}


@pytest.mark.parametrize(
    ("arguments", "status", "expected"),
    [
        ({}, "requires_action", {}),
        ({"a": 1}, "requires_action", {"a": 1}),
        ({}, "incomplete", None),
    ],
)
def test_a_call_without_deltas_has_its_initial_arguments(replay, arguments, status, expected):
    step = {"type": "function_call", "id": "c1", "name": "go", "arguments": arguments}

    message = decode_message(
        replay, API, *build_interaction_step(0, step), *build_interaction_ending(status)
    )

    assert message["content"][0]["arguments"] == expected


@pytest.mark.parametrize(
    ("status", "fields", "expected"),
    [
        ("incomplete", {}, "length"),
        ("budget_exceeded", {}, "length"),
        ("requires_continuation", {}, "length"),
        ("cancelled", {}, "upstream_error"),
        ("failed", {}, "upstream_error"),
        ("failed", {"errors": [{"code": "safety", "message": "Blocked."}]}, "content_filter"),
    ],
)
def test_final_status_maps_to_its_outcome(replay, status, fields, expected):
    frames = build_interaction_step(0, OUTPUT, {"type": "text", "text": "Hi"})

    terminal = assert_event_grammar(
        replay(API, *frames, *build_interaction_ending(status, **fields))
    )

    assert terminal.get("error", {}).get("code", terminal["reason"]) == expected
    assert terminal["message"]["usage"]["output"] == 34


@pytest.mark.parametrize("is_status_update", [False, True])
def test_a_paused_turn_is_continued_with_its_token_and_the_same_input(replay, is_status_update):
    status, token = "requires_continuation", {"continuation_token": "t1"}
    last_frames = build_interaction_ending(status, **({} if is_status_update else token))
    if is_status_update:
        update = encode_interaction_event("interaction.status_update", status=status, **token)
        last_frames.insert(0, update)
    first = [*build_interaction_step(0, OUTPUT, {"type": "text", "text": "Long "}), *last_frames]

    events = replay.replay_attempts(API, [first, SEARCH_FRAMES])

    message = assert_event_grammar(events)["message"]
    first_body, second_body = replay.request_bodies
    (citation,) = message["citations"]
    cited_text = message["content"][citation["contentIndex"]]["text"]
    assert get_message_text(message) == f"Long Étape{TEXT}"
    assert cited_text[citation["start"] : citation["end"]] == "晴れ🌞"
    assert (message["stopReason"], message["usage"]["output"]) == ("stop", 68)
    assert second_body["continuation_token"] == "t1"
    assert "continuation_token" not in first_body


def test_thought_and_tool_tokens_are_counted_and_the_search_total_replaces_the_count(replay):
    usage = {
        "total_input_tokens": 100,
        "total_cached_tokens": 60,
        "total_tool_use_tokens": 7,
        "total_thought_tokens": 6,
        "grounding_tool_count": [{"type": "google_search", "count": 5}],
    }

    message = decode_message(
        replay, API, *SEARCH_FRAMES[:-2], *build_interaction_ending(usage=usage)
    )

    assert message["usage"] == {
        "input": 47,
        "output": 40,
        "cacheRead": 60,
        "cacheWrite": 0,
        "reasoning": 6,
        "totalTokens": 147,
        "providerToolCalls": {"webSearch": 5},
    }


def test_an_unstreamed_response_equals_the_stream(replay):
    steps = [
        *SEARCH_STEPS,
        OUTPUT | {"content": [{"type": "text", "text": "Étape"}]},
        OUTPUT | {"content": [{"type": "text", "text": TEXT, "annotations": [ANNOTATION]}]},
    ]
    usage = {"total_input_tokens": 12, "total_output_tokens": 34}
    body = {"status": "completed", "model": "served", "steps": steps, "usage": usage}
    expected = decode_message(replay, API, *SEARCH_FRAMES)

    message = decode_message(replay, API, json.dumps(body).encode())

    assert remove_signatures(message["content"]) == remove_signatures(expected["content"])
    assert (message["citations"], message["usage"]) == (expected["citations"], expected["usage"])


@pytest.mark.parametrize(
    ("provider_code", "code"),
    [
        ("rate_limit_exceeded", "rate_limit"),
        ("quota_exceeded", "quota"),
        ("service_unavailable", "overloaded"),
        ("recitation", "content_filter"),
        ("malformed_function_call", "malformed_tool_call"),
        ("parameter_unknown", "invalid_request"),
        ("api_error", "upstream_error"),
    ],
)
def test_error_event_maps_to_its_code(replay, provider_code, code):
    frame = encode_interaction_event("error", error={"code": provider_code, "message": "No."})

    assert assert_event_grammar(replay(API, frame))["error"]["code"] == code


def test_a_model_that_requires_interactions_gets_an_error_that_names_the_setting(replay):
    error = {"code": 400, "message": "This model only supports Interactions API."}

    events = replay("google-generative-ai", json.dumps({"error": error}).encode(), status=400)

    expected_hint = 'Set api = "google-interactions" under [providers.google-generative-ai]'
    assert expected_hint in assert_event_grammar(events)["error"]["message"]
