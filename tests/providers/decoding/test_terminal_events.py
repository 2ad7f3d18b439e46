import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.replay import Replayer
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_chat_chunk,
    encode_frame,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.upstream import APIS

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
DONE = b"data: [DONE]\n\n"


def build_body_with_stop_reason(api, reason, *blocks):
    body = build_stream_body(api, *blocks)
    if api == RESPONSES:
        details = f'"status": "incomplete", "incomplete_details": {{"reason": "{reason}"}}'
        return body.replace(b'"status": "completed"', details.encode())
    for default_reason in (b'"end_turn"', b'"stop"', b'"STOP"'):
        body = body.replace(default_reason, f'"{reason}"'.encode())
    for default_reason in (b'_reason": "tool_use"', b'_reason": "tool_calls"'):
        body = body.replace(default_reason, f'_reason": "{reason}"'.encode())
    return body


def get_outcome(events):
    terminal = assert_event_grammar(events)
    return terminal.get("error", {}).get("code") or terminal["reason"]


def get_content(events):
    return assert_event_grammar(events)["message"]["content"]


@pytest.mark.parametrize(
    ("api", "reason", "expected"),
    [
        (ANTHROPIC, "model_context_window_exceeded", "length"),
        (ANTHROPIC, "schema_enforcement_failed", "upstream_error"),
        (ANTHROPIC, "invented", "upstream_error"),
        (RESPONSES, "max_output_tokens", "length"),
        (RESPONSES, "content_filter", "content_filter"),
        (RESPONSES, "invented", "upstream_error"),
        (CHAT, "eos", "stop"),
        (CHAT, "model_length", "length"),
        (CHAT, "content_filter", "content_filter"),
        (CHAT, "error", "upstream_error"),
        (CHAT, "MAX_TOKENS", "length"),
        (CHAT, "content_filter: PROHIBITED_CONTENT", "content_filter"),
        (CHAT, "guardrail_intervened", "content_filter"),
        (GEMINI, "CONTINUATION", "length"),
        (GEMINI, "RECITATION", "content_filter"),
        (GEMINI, "INVENTED", "upstream_error"),
    ],
)
def test_stop_reason_determines_the_terminal_event_and_is_preserved(replay, api, reason, expected):
    events = replay(api, build_body_with_stop_reason(api, reason, TextSpec("So far")))

    assert get_outcome(events) == expected
    assert events[-1]["message"]["rawStopReason"] == reason
    assert get_message_text(events[-1]["message"]) == "So far"


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize("text", ['{"a": "b', "[1]", '{"a": NaN}', '{"a":1}{"a":2}', "[" * 5000])
def test_completed_call_with_non_object_arguments_is_an_error(replay, api, text):
    events = replay(api, build_stream_body(api, ToolCallSpec("go", text)))

    assert get_outcome(events) == "malformed_tool_call"
    assert (get_content(events)[0]["arguments"], get_content(events)[0]["rawArguments"]) == (
        None,
        text,
    )


@pytest.mark.parametrize("api", APIS[:3])
@pytest.mark.parametrize("text", ["", " "])
def test_empty_arguments_are_an_empty_object_only_if_the_call_completed(replay, api, text):
    limit = {ANTHROPIC: "max_tokens", RESPONSES: "max_output_tokens", CHAT: "length"}[api]

    completed = replay(api, build_stream_body(api, ToolCallSpec("go", text)))
    truncated = replay(api, build_body_with_stop_reason(api, limit, ToolCallSpec("go", text)))

    assert (get_outcome(completed), get_content(completed)[0]["arguments"]) == ("toolUse", {})
    assert (get_outcome(truncated), get_content(truncated)[0]["arguments"]) == ("length", None)


@pytest.mark.parametrize("api", APIS)
def test_calls_get_distinct_ids_when_the_provider_repeats_one(replay, api):
    body = build_stream_body(
        api, ToolCallSpec("a", "{}", id="same"), ToolCallSpec("b", "{}", id="same")
    )

    assert [call["name"] for call in get_content(replay(api, body))] == ["a", "b"]


def test_interleaved_calls_keep_their_own_arguments(replay):
    def encode_call_delta(index, text, **call):
        function = {"arguments": text, "name": call.pop("name", None)}
        return encode_chat_chunk({"tool_calls": [{"index": index, "function": function, **call}]})

    events = replay(
        CHAT,
        encode_call_delta(0, '{"x"', id="one", name="first"),
        encode_call_delta(1, '{"y"', id="two", name="second"),
        encode_call_delta(0, ":1}", id=""),
        encode_call_delta(1, ":2}", id="rotated"),
        DONE,
    )

    assert [(block["id"], block["arguments"]) for block in get_content(events)] == [
        ("one", {"x": 1}),
        ("two", {"y": 2}),
    ]


def test_a_call_that_never_gets_a_name_is_an_error(replay):
    nameless_call = encode_chat_chunk(
        {"tool_calls": [{"index": 0, "function": {"arguments": "{}"}}]}
    )

    assert get_outcome(replay(CHAT, nameless_call, DONE)) == "malformed_tool_call"


@pytest.mark.parametrize("api", APIS)
def test_an_emoji_split_between_deltas_is_joined_and_a_lone_half_replaced(replay, api):
    events = replay(api, build_stream_body(api, TextSpec("a\ud83d", "\ude00b\ude00", "c\ud83d")))

    assert get_message_text(assert_event_grammar(events)["message"]) == "a😀b\ufffdc\ufffd"


def test_a_signature_that_comes_after_the_text_began_does_not_split_the_text(replay):
    late_signature = {"reasoning_details": [{"type": "reasoning.encrypted", "data": "c2ln"}]}

    events = replay(
        CHAT,
        encode_chat_chunk({"content": "a"}),
        encode_chat_chunk(late_signature),
        encode_chat_chunk({"content": "b"}),
        DONE,
    )

    assert [(block["type"], "signature" in block) for block in get_content(events)] == [
        ("text", False),
        ("thinking", True),
    ]


def test_signed_gemini_parts_are_not_merged(replay):
    parts = (
        {"text": "a", "thoughtSignature": "one"},
        {"text": "b", "thoughtSignature": "two"},
        {"inlineData": {"mimeType": "image/png", "data": "AAAA"}, "thoughtSignature": "three"},
    )

    assert get_content(replay(GEMINI, encode_gemini_chunk(*parts, finish="STOP"))) == [
        {"type": "text", "text": "a", "signature": "one"},
        {"type": "text", "text": "b", "signature": "two"},
        {"type": "file", "mimeType": "image/png", "data": "AAAA", "signature": "three"},
    ]


def test_gemini_content_after_its_stop_reason_is_kept(replay):
    events = replay(
        GEMINI,
        encode_gemini_chunk({"text": "a"}, finish="STOP"),
        encode_gemini_chunk({"text": "b"}),
    )

    assert (get_outcome(events), get_message_text(events[-1]["message"])) == ("stop", "ab")


@pytest.mark.parametrize(("final", "expected"), [("Hello there", "Hello there"), ("Bye", "Hello")])
def test_a_final_copy_may_extend_the_streamed_text_but_not_replace_it(replay, final, expected):
    body = build_stream_body(RESPONSES, TextSpec("Hello")).replace(
        b'"text": "Hello"', f'"text": "{final}"'.encode()
    )

    assert get_message_text(assert_event_grammar(replay(RESPONSES, body))["message"]) == expected


def test_content_that_comes_only_in_the_final_response_is_sent(replay):
    frames = build_frames(
        RESPONSES, ThinkingSpec("Hm.", signature="c2ln"), TextSpec("Hi."), ToolCallSpec("go", "{}")
    )

    events = replay(RESPONSES, frames[0], frames[-1])

    assert get_content(events) == get_content(replay(RESPONSES, *frames))


@pytest.mark.parametrize("api", [ANTHROPIC, RESPONSES])
def test_unknown_event_is_skipped_regardless_of_its_field_types(replay, api):
    first, *rest = build_frames(api, TextSpec("Hi"))
    unknown_event = encode_named_frame(
        "novel", index="first", delta=[1], output_index={}, message="text"
    )

    assert get_outcome(replay(api, first, unknown_event, *rest)) == "stop"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("body", [b"<html><body>Sign in</body></html>", b'{"id": "1"}'])
def test_unrecognized_body_error_names_the_configuration(replay, api, body):
    error = assert_event_grammar(replay(api, body))["error"]

    assert (error["code"], error["retryable"]) == ("upstream_malformed", False)
    assert "base_url" in error["message"]


@pytest.mark.parametrize("api", APIS)
def test_missing_token_counts_are_estimated_and_flagged(replay, api):
    frames = build_frames(api, TextSpec("word " * 400, "more"))
    partial_frames = frames[
        : 1 + next(index for index, frame in enumerate(frames) if b"more" in frame)
    ]

    truncated = assert_event_grammar(replay(api, *partial_frames))["message"]["usage"]
    complete = assert_event_grammar(replay(api, *frames))["message"]["usage"]

    assert (truncated["estimated"], truncated["output"]) == (True, 501)
    assert truncated["input"] > 0
    assert (complete["input"], complete["output"], "estimated" in complete) == (12, 34, False)


_LETTERS = st.text("ab\n", min_size=1, max_size=4)


@given(st.lists(_LETTERS, min_size=1, max_size=8), st.lists(_LETTERS, min_size=1, max_size=3))
def test_stop_sequences_on_responses_match_across_any_delta_boundary(replay, deltas, stops):
    complete = "".join(deltas)
    matches = [
        (complete.find(stop) + len(stop), complete.find(stop)) for stop in stops if stop in complete
    ]

    events = replay(RESPONSES, build_stream_body(RESPONSES, TextSpec(*deltas)), stop=stops)

    assert get_outcome(events) == "stop"
    assert (
        get_message_text(events[-1]["message"]) == complete[: min(matches)[1] if matches else None]
    )


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("limit", ["response_bytes", "upstream_event_bytes"])
def test_response_above_a_limit_names_the_limit_and_keeps_partial_text(api, limit):
    replay = Replayer(limits={limit: 1000})

    terminal = assert_event_grammar(replay(api, *build_frames(api, TextSpec("fits", "é" * 600))))
    replay.close()

    assert (terminal["error"]["code"], get_message_text(terminal["message"])) == (
        "too_large",
        "fits",
    )
    assert limit in terminal["error"]["message"]


@pytest.mark.parametrize(("later_text", "output"), [("", 1), ("abcd" * 200, 201)])
def test_usage_followed_by_content_is_not_final(replay, later_text, output):
    usage = {"prompt_tokens": 10, "completion_tokens": 1}
    usage_chunk = encode_frame({"choices": [{"delta": {"content": "a"}}], "usage": usage})

    usage = replay(CHAT, usage_chunk, encode_chat_chunk({"content": later_text}, "stop"), DONE)[-1][
        "message"
    ]["usage"]

    assert (usage["output"], "estimated" in usage) == (output, bool(later_text))


@pytest.mark.parametrize("reason", ["length", "content_filter"])
def test_final_stop_chunk_does_not_override_an_earlier_stop_reason(replay, reason):
    events = replay(
        CHAT, encode_chat_chunk({"content": "a"}, reason), encode_chat_chunk({}, "stop"), DONE
    )

    assert get_outcome(events) == reason


@pytest.mark.parametrize(
    "error",
    [
        b'error: {"code": 503, "message": "Busy."}\n\n',
        b'{\n  "error": {"code": 503, "message": "Busy."}\n}\n\n',
        encode_frame({"object": "error", "message": "Busy.", "type": "Unavailable", "code": 503}),
    ],
)
def test_done_marker_does_not_hide_an_error(replay, error):
    assert (
        get_outcome(replay(CHAT, encode_chat_chunk({"content": "a"}), error, DONE)) == "overloaded"
    )


@pytest.mark.parametrize("api", APIS)
def test_ping_without_json_is_ignored(replay, api):
    assert (
        get_outcome(
            replay(api, b"event: ping\ndata: 12:00\n\n", build_stream_body(api, TextSpec("Hi")))
        )
        == "stop"
    )


@pytest.mark.parametrize(
    "empty",
    [
        {"tool_calls": [{"index": 0, "id": "", "function": {"name": "", "arguments": ""}}]},
        {"content": [{"type": "thinking", "thinking": []}]},
    ],
)
def test_an_empty_delta_of_another_kind_does_not_split_the_text(replay, empty):
    deltas = ({"content": "a"}, empty, {"content": "b"})

    assert get_content(replay(CHAT, *map(encode_chat_chunk, deltas), DONE)) == [
        {"type": "text", "text": "ab"}
    ]


@pytest.mark.parametrize("block", [TextSpec("Hi"), ToolCallSpec("pay", "{}")])
def test_duplicate_item_done_event_is_ignored(replay, block):
    *leading_frames, done, completed = build_frames(RESPONSES, block)

    assert len(get_content(replay(RESPONSES, *leading_frames, done, done, completed))) == 1


def test_reasoning_tokens_above_output_tokens_are_added_to_them(replay):
    details = {"completion_tokens_details": {"reasoning_tokens": 90}}
    usage = encode_frame({"usage": {"prompt_tokens": 5, "completion_tokens": 10, **details}})

    assert assert_event_grammar(replay(CHAT, usage, DONE))["message"]["usage"]["output"] == 100


def test_missing_gemini_output_count_is_estimated(replay):
    body = encode_gemini_chunk(
        {"text": "a" * 40}, finish="STOP", usageMetadata={"promptTokenCount": 3}
    )

    usage = assert_event_grammar(replay(GEMINI, body))["message"]["usage"]

    assert (usage["input"], usage["output"], usage["estimated"]) == (3, 10, True)


@pytest.mark.parametrize(
    ("api", "template"),
    [
        (
            ANTHROPIC,
            encode_named_frame(
                "content_block_start", content_block={"type": "tool_use", "input": 0}
            ),
        ),
        (
            CHAT,
            encode_chat_chunk({"reasoning_details": [{"data": 0}]}).replace(b'"index": 0, ', b""),
        ),
        (GEMINI, encode_gemini_chunk({"functionCall": {"name": "go", "args": 0}})),
        (CHAT, encode_frame({"error": {"code": 0}})),
        (CHAT, b'{"error": {"message": 0}}'),
    ],
)
def test_deep_nesting_is_not_an_internal_error(replay, api, template):
    for depth in range(880, 1010):
        body = template.replace(b" 0", b"[" * depth + b"]" * depth)

        assert get_outcome(replay(api, body)) != "internal"
