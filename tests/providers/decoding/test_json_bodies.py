"""Hosts that ignore `stream: true`."""

import json
from codecs import BOM_UTF8

import pytest

from tests.providers.decoding.helpers import (
    split_chunks,
)
from tests.support.grammar import assert_event_grammar, get_calls, get_text_blocks
from tests.support.replay import Replayer
from tests.support.response_builders import TextSpec, ToolCallSpec, build_frames
from tests.support.upstream import APIS

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
TEXT = 'A "quoted" } brace, a \\ and 😀\n\ndata: x'
ARGUMENTS = {"n": 1}
FORMATS = {
    "one line": lambda body: json.dumps(body).encode(),
    "indented": lambda body: json.dumps(body, indent=2, ensure_ascii=False).encode() + b"\n",
    "bom and crlf": lambda body: (
        BOM_UTF8 + json.dumps(body, indent=1).replace("\n", "\r\n").encode()
    ),
    "keep-alives": lambda body: b"\n \n: wait {\n\n" + json.dumps(body).encode(),
    "array": lambda body: json.dumps([body], indent=1).encode(),
}


def build_body(api, text=TEXT):
    """Returns thinking, `text` and two identical calls, as the API's non-streaming response."""
    usage = {"input_tokens": 12, "output_tokens": 34}
    function = {"name": "f", "arguments": json.dumps(ARGUMENTS)}
    if api == ANTHROPIC:
        call = {"type": "tool_use", "name": "f", "input": ARGUMENTS}
        content = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": text}]
        return {
            "type": "message",
            "content": [*content, call, call],
            "stop_reason": "tool_use",
            "usage": usage,
        }
    if api == RESPONSES:
        call = {"type": "function_call", **function}
        reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}
        message = {"type": "message", "content": [{"type": "output_text", "text": text}]}
        return {"status": "completed", "output": [reasoning, message, call, call], "usage": usage}
    if api == CHAT:
        calls = [{"id": "same", "index": 0, "function": function}] * 2
        message = {"reasoning_content": "Hm.", "content": text, "tool_calls": calls}
        return {"choices": [{"message": message, "finish_reason": "tool_calls"}], "usage": usage}
    call = {"functionCall": {"name": "f", "args": ARGUMENTS}}
    parts = [{"text": "Hm.", "thought": True}, {"text": text}, call, call]
    return {
        "candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}],
        "usageMetadata": {"promptTokenCount": 12, "candidatesTokenCount": 34},
    }


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("chunk_size", [1, 7, 1 << 20])
def test_json_body_is_decoded_and_counted(replay, api, format_name, chunk_size):
    events = replay(api, *split_chunks(FORMATS[format_name](build_body(api)), chunk_size))

    terminal = assert_event_grammar(events)
    assert terminal["reason"] == "toolUse"
    assert get_text_blocks(events) == [("thinking", "Hm."), ("text", TEXT)]
    assert get_calls(events) == [("f", ARGUMENTS)] * 2
    usage = terminal["message"]["usage"]
    assert (usage["input"], usage["output"], usage.get("estimated")) == (12, 34, None)


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("template", ["[{}]", "{}"])
def test_stream_events_are_decoded_from_a_json_array_or_json_lines(replay, api, template):
    texts = [
        e.partition(b"data: ")[2].decode()
        for e in build_frames(api, TextSpec("a", "b"), ToolCallSpec("f"))
    ]
    objects = ("," if "[" in template else "").join(t for t in texts if "[DONE]" not in t)

    events = replay(api, template.format(objects).encode())

    assert (get_text_blocks(events), get_calls(events)) == ([("text", "ab")], [("f", {})])
    assert events[-1]["message"]["usage"]["output"] == 34


@pytest.mark.parametrize("api", APIS)
def test_truncated_json_body_is_a_disconnect(replay, api):
    data = json.dumps(build_body(api)).encode()

    codes = {
        assert_event_grammar(replay(api, data[:end]))["error"]["code"]
        for end in range(0, len(data), 9)
    }

    assert codes == {"upstream_disconnected"}


@pytest.mark.parametrize(
    ("api", "body", "expected"),
    [
        (ANTHROPIC, {"content": [], "stop_reason": "max_tokens"}, "length"),
        (ANTHROPIC, {"content": "Hi", "stop_reason": None}, "stop"),
        (ANTHROPIC, {"type": "error", "error": {"type": "overloaded_error"}}, "overloaded"),
        (CHAT, {"choices": [{"message": {"content": "Hi"}}]}, "stop"),
        (CHAT, {"choices": [{"message": {"content": "Hi"}, "finish_reason": "length"}]}, "length"),
        (CHAT, build_body(ANTHROPIC), "upstream_malformed"),
        (
            RESPONSES,
            {
                "output": [],
                "status": "incomplete",
                "incomplete_details": {"reason": "max_output_tokens"},
            },
            "length",
        ),
        (RESPONSES, {"output": [], "status": "queued"}, "upstream_error"),
        (RESPONSES, {"output": [], "error": {"code": "rate_limit_exceeded"}}, "rate_limit"),
        (GEMINI, {"promptFeedback": {"blockReason": "SAFETY"}}, "content_filter"),
        (GEMINI, [{"error": {"code": 429, "message": "Slow."}}], "rate_limit"),
    ],
)
def test_json_body_determines_the_terminal_event(replay, api, body, expected):
    terminal = assert_event_grammar(replay(api, json.dumps(body).encode()))

    assert terminal.get("error", {}).get("code", terminal["reason"]) == expected


@pytest.mark.parametrize("limit", ["response_bytes", "upstream_event_bytes"])
def test_json_body_is_bounded_by_the_limits(limit):
    replay = Replayer(limits={limit: 1000})

    terminal = assert_event_grammar(
        replay(CHAT, *split_chunks(json.dumps(build_body(CHAT, "x" * 2000)).encode(), 99))
    )
    replay.close()

    assert terminal["error"]["code"] == "too_large"
    assert limit in terminal["error"]["message"]
