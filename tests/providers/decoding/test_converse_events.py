"""Converse's blocks, citations, stop reasons, usage and HTTP errors."""

import json

import pytest

from streamweir.providers.block_signatures import read_unverified_block
from tests.providers.decoding.helpers import (
    decode_message,
    remove_signatures,
)
from tests.support.converse_interactions_frames import (
    build_converse_block,
    build_converse_ending,
    encode_converse_event,
)
from tests.support.grammar import assert_event_grammar
from tests.support.request_factory import encode_base64

API = "bedrock-converse"
SEARCH_CALL = {"toolUseId": "s1", "name": "nova_grounding", "type": "server_tool_use"}
SEARCH_RESULT = {"toolUseId": "s1", "status": "success", "type": "nova_grounding_result"}
SEARCH_FRAMES = [
    *build_converse_block(
        0,
        {"toolUse": {"input": '{"query":'}},
        {"toolUse": {"input": '"東京"}'}},
        start={"toolUse": SEARCH_CALL},
    ),
    *build_converse_block(
        1, {"toolResult": [{"text": "[HIDDEN]"}]}, start={"toolResult": SEARCH_RESULT}
    ),
    *build_converse_block(2, {"text": "東京は"}, {"text": "晴れ🌞"}),
    *build_converse_block(
        3, {"citation": {"location": {"web": {"url": "https://a.example/", "domain": "a.example"}}}}
    ),
    *build_converse_ending(),
]
DOCUMENT_CITATION = {
    "title": "Terms",
    "sourceContent": [{"text": "Thirty days."}],
    "location": {"documentChar": {"documentIndex": 0, "start": 5, "end": 17}},
}


def test_a_grounded_response_has_a_call_a_result_and_a_citation_of_the_text_before_it(replay):
    message = decode_message(replay, API, *SEARCH_FRAMES)

    assert remove_signatures(message["content"]) == [
        {
            "type": "providerToolCall",
            "id": "s1",
            "name": "webSearch",
            "arguments": {"query": "東京"},
        },
        {"type": "providerToolResult", "toolCallId": "s1", "name": "webSearch"},
        {"type": "text", "text": "東京は晴れ🌞"},
    ]
    assert message["citations"] == [
        {"url": "https://a.example/", "title": "a.example", "contentIndex": 2, "start": 0, "end": 6}
    ]
    assert (message["stopReason"], message["usage"]["providerToolCalls"]) == (
        "stop",
        {"webSearch": 1},
    )


@pytest.mark.parametrize("frame_count", range(1, len(SEARCH_FRAMES) - 1))
def test_a_truncated_grounded_response_has_only_complete_blocks_to_replay(replay, frame_count):
    message = decode_message(replay, API, *SEARCH_FRAMES[:frame_count])

    call, *other_blocks = message["content"]
    assert message["stopReason"] == "error"
    assert (call["arguments"] is None) == ("signature" not in call) == (frame_count < 4)
    assert all("signature" in block for block in other_blocks if block["type"] != "text")


def test_a_code_execution_result_has_its_output_and_error_flag(replay):
    output = {"stdOut": "1", "stdErr": "Traceback", "exitCode": 1, "isError": True}
    start = {"toolResult": {"toolUseId": "c1", "type": "nova_code_interpreter_result"}}
    frames = build_converse_block(0, {"toolResult": [{"json": output}]}, start=start)

    (block,) = decode_message(replay, API, *frames, *build_converse_ending())["content"]

    assert (block["name"], block["result"], block["isError"]) == (
        "codeExecution",
        "1\nTraceback",
        True,
    )


def test_a_document_citation_covers_its_own_block(replay):
    message = decode_message(
        replay,
        API,
        *build_converse_block(0, {"text": "It says: "}),
        *build_converse_block(1, {"citation": DOCUMENT_CITATION}, {"text": "30日😀"}),
        *build_converse_ending(),
    )

    position = {"contentIndex": 1, "start": 0, "end": 4}
    assert message["citations"] == [
        {"title": "Terms", "documentIndex": 0, "citedText": "Thirty days.", **position}
    ]


def test_binary_fragments_are_joined_as_bytes(replay):
    fragments = [encode_base64(b"a"), encode_base64(b"bc")]
    message = decode_message(
        replay,
        API,
        *build_converse_block(
            0, *({"reasoningContent": {"redactedContent": data}} for data in fragments)
        ),
        *build_converse_block(
            1,
            *({"image": {"source": {"bytes": data}}} for data in fragments),
            start={"image": {"format": "webp"}},
        ),
        *build_converse_ending(),
    )

    assert message["content"] == [
        {"type": "thinking", "thinking": "", "redacted": True, "signature": encode_base64(b"abc")},
        {"type": "file", "mimeType": "image/webp", "data": encode_base64(b"abc")},
    ]


def test_an_unknown_block_is_kept(replay):
    frames = build_converse_block(
        0, {"memo": {"text": "a"}}, {"memo": {"text": "b"}}, start={"memo": {"id": 1}}
    )

    (block,) = decode_message(replay, API, *frames, *build_converse_ending())["content"]

    assert (block["type"], block["name"]) == ("providerData", "memo")
    assert read_unverified_block(block["signature"])["value"] == {"id": 1, "text": "ab"}


@pytest.mark.parametrize(
    ("stop_reason", "expected"),
    [
        ("stop_sequence", "stop"),
        ("max_tokens", "length"),
        ("model_context_window_exceeded", "length"),
        ("guardrail_intervened", "content_filter"),
        ("content_filtered", "content_filter"),
        ("malformed_tool_use", "malformed_tool_call"),
        ("malformed_model_output", "upstream_error"),
        ("new_reason", "upstream_error"),
    ],
)
def test_stop_reason_maps_to_its_outcome(replay, stop_reason, expected):
    frames = [*build_converse_block(0, {"text": "Hi"}), *build_converse_ending(stop_reason)]

    terminal = assert_event_grammar(replay(API, *frames))

    assert terminal.get("error", {}).get("code", terminal["reason"]) == expected
    assert terminal["message"]["usage"]["output"] == 34


def test_claudes_stop_sequence_is_reported(replay):
    fields = {"delta": {"stop_sequence": "END"}}
    stop = encode_converse_event(
        "messageStop", stopReason="stop_sequence", additionalModelResponseFields=fields
    )

    events = replay(API, *build_converse_block(0, {"text": "Hi"}), stop, stop=["END", "FIN"])

    assert assert_event_grammar(events)["message"]["stopSequence"] == "END"


def test_an_unstreamed_response_equals_the_stream(replay):
    cited = {"content": [{"text": "30 days"}], "citations": [DOCUMENT_CITATION]}
    call = {"toolUseId": "t1", "name": "go"}
    content = [
        {"reasoningContent": {"reasoningText": {"text": "Hm", "signature": "c2ln"}}},
        {"citationsContent": cited},
        {"toolUse": call | {"input": {"a": 1}}},
    ]
    usage = {"inputTokens": 12, "outputTokens": 34}
    body = {"output": {"message": {"content": content}}, "stopReason": "tool_use", "usage": usage}
    expected = decode_message(
        replay,
        API,
        *build_converse_block(0, {"reasoningContent": {"text": "Hm", "signature": "c2ln"}}),
        *build_converse_block(1, {"citation": DOCUMENT_CITATION}, {"text": "30 days"}),
        *build_converse_block(2, {"toolUse": {"input": '{"a":1}'}}, start={"toolUse": call}),
        *build_converse_ending("tool_use"),
    )

    message = decode_message(replay, API, json.dumps(body).encode())

    assert len(message["content"]) == 3
    assert message | {"timing": None} == expected | {"timing": None}


@pytest.mark.parametrize(
    ("status", "message", "code"),
    [
        (400, "The provided model identifier is invalid.", "not_found"),
        (400, "Input Tokens Exceeded", "context_overflow"),
        (400, "The model returned: too many total text bytes: 9016 > 9000", "context_overflow"),
        (400, "The maximum tokens you requested exceeds the model limit of 10", "invalid_request"),
        (403, "The security token included in the request is expired", "authentication"),
        (403, "User is not authorized to perform: bedrock:InvokeModel", "permission"),
        (424, "The system encountered an unexpected error during processing.", "upstream_error"),
        (429, "Too many tokens, please wait before trying again.", "rate_limit"),
    ],
)
def test_http_error_maps_to_its_code(replay, status, message, code):
    events = replay(API, json.dumps({"message": message}).encode(), status=status)

    assert assert_event_grammar(events)["error"]["code"] == code


def test_a_model_that_needs_an_inference_profile_gets_a_hint(replay):
    message = "Invocation of model ID x with on-demand throughput isn\u2019t supported."

    events = replay(API, json.dumps({"message": message}).encode(), status=400)

    assert "Prefix the model id with `global.`" in assert_event_grammar(events)["error"]["message"]
