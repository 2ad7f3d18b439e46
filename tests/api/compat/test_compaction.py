"""Compaction with a target that has no compaction of the client's kind."""

import pytest

from tests.support.compat_translation import translate_request
from tests.support.request_factory import CLAUDE, GPT
from tests.support.response_builders import TextSpec, build_stream_body, encode_chat_chunk
from tests.support.sdk_clients import SCHEMA, USER_MESSAGE, collect_strings, parse_frame_payloads

SUMMARY = "The launch is on Tuesday 🚀."
ANSWER = {"role": "assistant", "content": "An early answer."}
TOOLS = [{"type": "function", "name": "weather", "parameters": SCHEMA}, {"type": "web_search"}]
TRIGGER_INPUT = [USER_MESSAGE, ANSWER, {"type": "compaction_trigger"}]


def _add_summary_script(upstream, api):
    return upstream.add_script(build_stream_body(api, TextSpec(SUMMARY[:9], SUMMARY[9:])), api=api)


def _has_summary(body):
    return any(SUMMARY in text for text in collect_strings(body))


@pytest.mark.parametrize("stream", [True, False])
def test_trigger_yields_one_item_that_any_model_reads(clients, upstream, stream):
    script = _add_summary_script(upstream, "anthropic-messages")
    other_script = _add_summary_script(upstream, "google-generative-ai")
    client = clients["responses"]

    result = client.send_request(script.model, TRIGGER_INPUT, stream=stream, tools=TOOLS)
    client.send_request(other_script.model, [USER_MESSAGE, *result.assistant_items, USER_MESSAGE])

    assert [item["type"] for item in result.assistant_items] == ["compaction"]
    body = script.requests[0].body
    assert [tool["name"] for tool in body["tools"]] == ["weather"]
    assert body["tool_choice"] == {"type": "none"}
    assert _has_summary(other_script.requests[0].body)


def test_compact_route_returns_the_next_input(clients, upstream):
    script = _add_summary_script(upstream, "anthropic-messages")
    client = clients["responses"]

    compacted = client.sdk.responses.compact(model=script.model, input=[USER_MESSAGE, ANSWER])
    items = [item.to_dict(warnings=False) for item in compacted.output]
    client.send_request(script.model, items)

    assert compacted.object == "response.compaction"
    assert [item.get("role", item["type"]) for item in items] == ["user", "compaction"]
    assert _has_summary(script.requests[-1].body)
    assert ANSWER["content"] not in collect_strings(script.requests[-1].body)


def test_compact_route_requires_a_model(gateway):
    response = gateway.http.post("/v1/responses/compact", json={"input": [USER_MESSAGE]})

    assert response.status_code == 400
    assert "`model`" in response.json()["error"]["message"]


def test_truncated_summary_is_an_error(gateway, upstream):
    frames = encode_chat_chunk({"content": "The"}, finish="length") + b"data: [DONE]\n\n"
    script = upstream.add_script(frames, api="openai-chat")
    request = {"model": script.model, "input": TRIGGER_INPUT}

    streamed = gateway.http.post("/v1/responses", json=request | {"stream": True})
    unstreamed = gateway.http.post("/v1/responses/compact", json=request)

    response = parse_frame_payloads(streamed)[-1]["response"]
    assert (response["status"], response["output"]) == ("failed", [])
    assert unstreamed.status_code == 502
    assert "no complete summary" in unstreamed.json()["error"]["message"]


@pytest.mark.parametrize("stream", [True, False])
def test_messages_compaction_block_replaces_the_history(clients, upstream, stream):
    script = _add_summary_script(upstream, "openai-responses")
    client, history = clients["messages"], [USER_MESSAGE, ANSWER]
    fields = {"model": script.model, "max_tokens": 1000, "compaction": {"type": "summarize"}}

    if stream:
        with client.sdk.beta.messages.stream(messages=history, **fields) as events:
            message = events.get_final_message()
    else:
        message = client.sdk.beta.messages.create(messages=history, **fields)
    turn = {"role": "assistant", "content": [block.to_dict() for block in message.content]}
    client.send_request(script.model, [*history, turn, USER_MESSAGE])

    assert message.stop_reason == "compaction"
    assert [block.content for block in message.content] == [SUMMARY]
    assert _has_summary(script.requests[-1].body)
    assert ANSWER["content"] not in collect_strings(script.requests[-1].body)


def test_vendor_compaction_is_replayed_to_its_vendor():
    item = {"type": "compaction", "id": "cmp_1", "encrypted_content": "b3BhcXVl"}
    block = {"type": "compaction", "content": SUMMARY, "signature": "c2ln"}
    messages = [{"role": "assistant", "content": [block]}, USER_MESSAGE]

    own, other = (
        translate_request("responses", m, input=[item, USER_MESSAGE]) for m in (GPT, CLAUDE)
    )

    assert own.body["input"][0] == item
    assert "only OpenAI can read it" in other.warnings[0]
    assert (
        translate_request("messages", CLAUDE, messages=messages).body["messages"][0] == messages[0]
    )
    assert _has_summary(translate_request("messages", GPT, messages=messages).body)
