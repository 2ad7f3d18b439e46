"""Cache pre-warming, which must never generate an answer."""

import json

import pytest

from tests.support.compat_translation import translate_request
from tests.support.response_builders import TextSpec, UsageSpec, build_stream_body
from tests.support.sdk_clients import SCHEMA, MessagesSdkClient
from tests.support.upstream import Reply, build_error_reply

CLAUDE = "claude-opus-4-8"
PREWARM_FIELDS = {
    "messages": {"max_tokens": 0, "cache_control": {"type": "ephemeral"}},
    "responses": {"prompt_cache_options": {"prewarm": True}},
}


def build_anthropic_prewarm_reply(received):
    if received.body["stream"]:
        return build_error_reply(400, {"error": {"message": "max_tokens: 0 cannot be streamed"}})
    usage = {"input_tokens": 3, "cache_creation_input_tokens": 5000, "output_tokens": 0}
    message = {"type": "message", "content": [], "stop_reason": "max_tokens", "usage": usage}
    return Reply(json.dumps(message).encode(), headers={"content-type": "application/json"})


def assert_empty_result(client, result):
    assert (result.text, result.thinking, result.calls) == ("", "", [])
    assert result.finish_reason == ("length" if isinstance(client, MessagesSdkClient) else "stop")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PREWARM_FIELDS)
def test_anthropic_gets_zero_max_tokens(clients, upstream, protocol, stream):
    script = upstream.add_script(build_anthropic_prewarm_reply, name=CLAUDE)

    result = clients[protocol].send_request(script.model, stream=stream, **PREWARM_FIELDS[protocol])

    assert_empty_result(clients[protocol], result)
    assert result.usage == {"input": 3, "output": 0, "cacheRead": 0, "cacheWrite": 5000}
    (received,) = script.requests
    assert (received.body["max_tokens"], received.body["cache_control"]["ttl"]) == (0, "5m")


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("protocol", PREWARM_FIELDS)
def test_openai_gets_prewarm(clients, upstream, protocol, stream):
    api = "openai-responses"
    script = upstream.add_script(
        build_stream_body(api, counts=UsageSpec(5000, 0)), api=api, name="gpt-6-sol"
    )

    result = clients[protocol].send_request(script.model, stream=stream, **PREWARM_FIELDS[protocol])

    assert_empty_result(clients[protocol], result)
    assert (result.usage["input"], result.usage["output"]) == (5000, 0)
    assert script.requests[0].body["prompt_cache_options"] == {"prewarm": True}
    assert script.requests[0].body["max_output_tokens"] == 16


@pytest.mark.parametrize("stream", [True, False])
def test_one_token_fallback_is_discarded_and_counted(clients, upstream, stream):
    client = clients["responses"]
    script = upstream.add_script(
        build_stream_body("anthropic-messages", TextSpec("{"), counts=UsageSpec(12, 1)), name=CLAUDE
    )
    answer_format = {"type": "json_schema", "name": "answer", "schema": SCHEMA, "strict": True}

    result = client.send_request(
        script.model, stream=stream, text={"format": answer_format}, **PREWARM_FIELDS["responses"]
    )

    assert_empty_result(client, result)
    assert (script.requests[0].body["max_tokens"], result.usage["output"]) == (1, 1)


@pytest.mark.parametrize("protocol", PREWARM_FIELDS)
def test_claude_on_chat_completions_gets_one_token_and_a_marker(protocol):
    model = "openrouter/anthropic/claude-sonnet-5.6"

    prepared = translate_request(protocol, model, **PREWARM_FIELDS[protocol])

    assert prepared.body["max_tokens"] == 1
    assert "cache_control" in prepared.body["messages"][0]["content"][0]
    assert "one output token" in prepared.warnings[0]


@pytest.mark.parametrize("api", ["openai-chat", "google-generative-ai"])
@pytest.mark.parametrize("protocol", PREWARM_FIELDS)
def test_target_without_cache_control_rejects_prewarm(clients, upstream, protocol, api):
    client, script = (
        clients[protocol],
        upstream.add_script(build_stream_body(api, TextSpec("Billed.")), api=api),
    )

    with pytest.raises(client.errors.BadRequestError, match="no cache that a request can pre-warm"):
        client.send_request(script.model, **PREWARM_FIELDS[protocol])

    assert script.requests == []


def test_prewarm_false_generates_an_answer(clients):
    result = clients["responses"].send_request("demo/echo", prompt_cache_options={"prewarm": False})

    assert result.text == "Hello."
