"""A turn that the provider pauses is continued inside the same stream."""

import pytest

from tests.support.grammar import assert_event_grammar
from tests.support.key_helpers import PRICES_TOML, build_auth_headers, build_key_toml
from tests.support.response_builders import (
    TextSpec,
    build_frames,
    encode_gemini_chunk,
    encode_named_frame,
)
from tests.support.upstream import DROP, Reply, build_error_reply

SEARCH = [{"type": "webSearch"}]
TEXT = {"type": "text", "text": "Searching."}
CALL = {
    "type": "server_tool_use",
    "id": "srvtoolu_1",
    "name": "web_search",
    "input": {"query": "潮"},
}
PAGE = {"url": "https://example.com/tides", "title": "Tides"}
RESULT = {
    "type": "web_search_tool_result",
    "tool_use_id": "srvtoolu_1",
    "content": [{"type": "web_search_result", **PAGE, "encrypted_content": "page-data"}],
}
CITATION = {"type": "web_search_result_location", **PAGE, "cited_text": "…", "encrypted_index": "i"}
CITED_TEXT = {"type": "text", "text": "満潮 🌊 is at noon.", "citations": [CITATION]}
CONFIG = f"""
[retry]
max_attempts = 2
base_delay = 0
[limits]
turn_continuations = 2
[catalog."*"]
provider_tools = ["webSearch"]
{PRICES_TOML}
{build_key_toml("unlimited")}
{build_key_toml("low-budget", usd_per_day=0.001)}
"""


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    gateway = start_module_gateway(CONFIG)
    gateway.http.headers.update(build_auth_headers("unlimited"))
    return gateway


def build_anthropic_body(stop_reason, *blocks):
    frames = [encode_named_frame("message_start", message={"usage": {"input_tokens": 100}})]
    for index, block in enumerate(blocks):
        frames.append(encode_named_frame("content_block_start", index=index, content_block=block))
        frames.append(encode_named_frame("content_block_stop", index=index))
    usage = {"output_tokens": 10, "server_tool_use": {"web_search_requests": blocks.count(RESULT)}}
    frames.append(
        encode_named_frame("message_delta", delta={"stop_reason": stop_reason}, usage=usage)
    )
    return b"".join([*frames, encode_named_frame("message_stop")])


PAUSED_BODY = build_anthropic_body("pause_turn", TEXT, CALL)
FINAL_BODY = build_anthropic_body("end_turn", RESULT, CITED_TEXT)


def fetch_terminal(gateway, script, **fields):
    return assert_event_grammar(gateway.fetch_events(script.model, providerTools=SEARCH, **fields))


def test_paused_turn_is_resent_and_its_parts_are_merged(gateway, upstream):
    script = upstream.add_script(PAUSED_BODY, build_error_reply(529), FINAL_BODY)

    message = fetch_terminal(gateway, script)["message"]

    assert (message["stopReason"], message["rawStopReason"]) == ("stop", "end_turn")
    block_types = [block["type"] for block in message["content"]]
    assert block_types == ["text", "providerToolCall", "providerToolResult", "text"]
    (citation,) = message["citations"]
    assert (citation["contentIndex"], citation["end"]) == (3, len(CITED_TEXT["text"]))
    usage = message["usage"]
    assert (usage["input"], usage["output"], usage["providerToolCalls"]) == (
        200,
        20,
        {"webSearch": 1},
    )
    assert "joins" not in message
    first, _, resumed = (request.body for request in script.requests)
    assert resumed["messages"][1:] == [{"role": "assistant", "content": [TEXT, CALL]}]
    assert resumed["tools"] == first["tools"]

    gateway.fetch_events(
        script.model,
        providerTools=SEARCH,
        messages=[{"role": "user", "content": "Hello."}, message],
        prompt="Thanks.",
    )

    assert script.requests[-1].body["messages"][1]["content"] == [TEXT, CALL, RESULT, CITED_TEXT]


def test_turn_ends_as_length_at_the_limit(gateway, upstream):
    script = upstream.add_script(build_anthropic_body("pause_turn", CALL, RESULT))

    message = fetch_terminal(gateway, script)["message"]

    assert (message["stopReason"], message["rawStopReason"]) == ("length", "pause_turn")
    assert len(script.requests) == message["usage"]["providerToolCalls"]["webSearch"] == 3


def test_turn_ends_as_length_when_the_budget_is_exhausted(gateway, upstream):
    script = upstream.add_script(PAUSED_BODY, FINAL_BODY)

    message = fetch_terminal(gateway, script, headers=build_auth_headers("low-budget"))["message"]

    assert (message["stopReason"], len(script.requests)) == ("length", 1)
    assert "usd_per_day" in message["warnings"][-1]


def test_fallback_gets_a_paused_turn_only_with_recovery(gateway, upstream):
    fallback = upstream.add_script(
        build_anthropic_body("end_turn", {"type": "text", "text": "Noon."})
    )

    failed, recovered = (
        fetch_terminal(
            gateway,
            upstream.add_script(PAUSED_BODY, build_error_reply(529)),
            fallbacks=[fallback.model],
            recovery=recovery,
        )
        for recovery in ("none", "continue")
    )

    assert (failed["error"]["code"], len(failed["message"]["content"])) == ("overloaded", 2)
    assert (recovered["reason"], recovered["message"]["content"][-1]["text"]) == ("stop", "Noon.")
    (request,) = fallback.requests
    assert b"srvtoolu_1" not in request.raw_body


def test_pause_after_a_join_replays_the_earlier_text_once(gateway, upstream):
    truncated_frames = build_frames("anthropic-messages", TextSpec("First half. "))[:3]
    script = upstream.add_script(Reply(*truncated_frames, 0.02, DROP), PAUSED_BODY, FINAL_BODY)

    message = fetch_terminal(gateway, script, recovery="continue")["message"]

    assert message["content"][0]["text"] == "First half. Searching."
    assert script.requests[2].body["messages"][-1]["content"] == [TEXT, CALL]


def test_gemini_continuation_extends_the_same_text_block(gateway, upstream):
    usage = {"promptTokenCount": 5, "candidatesTokenCount": 2}
    paused = encode_gemini_chunk({"text": "ha ha ha "}, finish="CONTINUATION", usageMetadata=usage)
    script = upstream.add_script(
        paused.replace(b'"finishReason"', b'"continuationToken": "next", "finishReason"'),
        encode_gemini_chunk({"text": "ha ha ha"}, finish="STOP", usageMetadata=usage),
        api="google-generative-ai",
    )

    message = assert_event_grammar(gateway.fetch_events(script.model))["message"]

    assert message["content"] == [{"type": "text", "text": "ha ha ha ha ha ha"}]
    assert message["usage"]["totalTokens"] == 14
    assert script.requests[1].body == {**script.requests[0].body, "continuationToken": "next"}


def test_fallback_gets_no_request_once_a_pause_has_used_max_tokens(gateway, upstream):
    paused = upstream.add_script(PAUSED_BODY, build_error_reply(529))
    fallback = upstream.add_script(FINAL_BODY)

    terminal = fetch_terminal(
        gateway, paused, recovery="continue", fallbacks=[fallback.model], maxTokens=8
    )

    assert (terminal["error"]["code"], fallback.requests) == ("overloaded", [])
    assert "`maxTokens`" in terminal["message"]["warnings"][-1]
