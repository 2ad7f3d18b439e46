"""The translation of `useChat`'s requests, and the chunks of unusual responses."""

import pytest

from streamweir.api.compat.ai_sdk_ui.request import parse_chat_request
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.common.message_structs import restore_message_models
from streamweir.settings.limits import Limits
from tests.support.response_builders import TextSpec, ToolCallSpec, build_stream_body
from tests.support.ui_chat import (
    CHAT_PATH,
    build_chat_body,
    build_ui_message,
    get_chunk_text,
    parse_chunks,
)
from tests.support.upstream import build_error_reply

API = "anthropic-messages"
QUESTION = build_ui_message("user", "Hello.")
CALL = {"type": "toolCall", "id": "c1", "name": "weather", "arguments": {"city": "Oslo"}}
DENIED = {"content": "The user denied this tool call. No.", "isError": True}
INCOMPLETE_CALL_PART = {
    "type": "tool-weather",
    "toolCallId": "c0",
    "state": "output-error",
    "input": '{"ci',
    "errorText": "Truncated.",
    "resultProviderMetadata": {"streamweir": {"isIncomplete": True}},
}


def _translate_messages(*messages):
    builder = RequestBuilder(None, Limits())
    parse_chat_request(build_chat_body("demo/echo", *messages), builder)
    return restore_message_models(builder.build()).model_dump()["messages"]


def _build_tool_part(state, **fields):
    call = {"type": "tool-weather", "toolCallId": "c1", "input": CALL["arguments"]}
    return call | {"state": state} | fields


def _post_chat(gateway, body, **options):
    return parse_chunks(gateway.http.post(CHAT_PATH, json=body, **options))


@pytest.mark.parametrize(
    ("part", "expected_result"),
    [
        (_build_tool_part("input-available"), None),
        (_build_tool_part("approval-requested", approval={"id": "a"}), None),
        (_build_tool_part("approval-responded", approval={"id": "a", "approved": True}), None),
        (
            _build_tool_part("approval-responded", approval={"approved": False, "reason": "No."}),
            DENIED,
        ),
        (_build_tool_part("output-denied", approval={"approved": False, "reason": "No."}), DENIED),
        (_build_tool_part("output-available", output="Sunny."), {"content": "Sunny."}),
        (_build_tool_part("output-available", output={"t": 1}), {"content": '{"t":1}'}),
        (
            _build_tool_part("output-error", errorText="Down."),
            {"content": "Down.", "isError": True},
        ),
        (
            _build_tool_part("output-available", type="dynamic-tool", toolName="weather", output=0),
            {"content": "0"},
        ),
    ],
)
def test_each_tool_state_gives_its_call_and_result(part, expected_result):
    _, turn, *results = _translate_messages(QUESTION, build_ui_message("assistant", part))

    assert turn["content"] == [CALL]
    result = {"role": "toolResult", "toolCallId": "c1", **(expected_result or {})}
    assert results == ([result] if expected_result else [])


def test_parts_that_are_unfinished_or_only_for_display_are_omitted():
    parts = [
        {"type": "step-start"},
        {"type": "reasoning", "text": "Unsigned.", "state": "streaming"},
        {"type": "source-url", "sourceId": "s", "url": "https://example.com"},
        {"type": "data-progress", "data": 1},
        {"type": "custom", "kind": "a.b", "providerMetadata": {"streamweir": {"signature": "x"}}},
        "Text.",
        _build_tool_part("input-streaming"),
    ]

    messages = _translate_messages(QUESTION, build_ui_message("assistant", *parts))

    assert messages[1:] == [{"role": "assistant", "content": [{"type": "text", "text": "Text."}]}]


def test_a_truncated_call_is_replayed_only_if_it_was_not_generated_again():
    retried = build_ui_message(
        "assistant", INCOMPLETE_CALL_PART, _build_tool_part("input-available")
    )

    _, turn, result = _translate_messages(
        QUESTION, build_ui_message("assistant", INCOMPLETE_CALL_PART)
    )

    assert (turn["content"][0]["arguments"], result["content"]) == ({}, "Truncated.")
    assert _translate_messages(QUESTION, retried)[1]["content"] == [CALL]


@pytest.mark.parametrize(
    ("media_type", "url", "expected_type", "expected_mime_type"),
    [
        ("image/png", "data:image/png;base64,AAAA", "image", "image/png"),
        ("image/*", "https://example.com/a.webp", "image", "image/webp"),
        ("application/pdf", "https://example.com/a", "document", "application/pdf"),
        ("audio/mpeg", "data:audio/mpeg;base64,AAAA", "audio", "audio/mpeg"),
    ],
)
def test_a_file_part_becomes_a_media_block(media_type, url, expected_type, expected_mime_type):
    part = {"type": "file", "mediaType": media_type, "url": url}

    [message] = _translate_messages(build_ui_message("user", part, "Describe it."))

    block = message["content"][0]
    assert (block["type"], block["mimeType"]) == (expected_type, expected_mime_type)
    assert block.get("url", block.get("data")) == url


def test_options_come_from_the_body_and_the_query_overrides_them(gateway, upstream):
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    tools = {"weather": {"inputSchema": {"type": "object", "required": []}}}
    body = build_chat_body("demo/echo", maxTokens=9, temperature=0.5, system="Be brief.")

    _post_chat(
        gateway,
        body | {"tools": tools, "applicationField": 1},
        params={"model": script.model, "maxTokens": "77"},
    )

    sent = script.requests[0].body
    assert (sent["max_tokens"], sent["temperature"]) == (77, 0.5)
    assert "Be brief." in str(sent["system"])
    assert sent["tools"][0]["name"] == "weather"


@pytest.mark.parametrize(
    ("fields", "query", "expected_text"),
    [
        ({"model": None}, "", "?model=demo/echo"),
        ({"model": 5}, "", "model"),
        ({}, "?modle=x", "'modle'"),
        ({"messages": []}, "", "send a message"),
        ({"messages": [{"role": "user", "content": "Hi"}]}, "", "`parts`"),
        ({"messages": [build_ui_message("user", {"type": "file"})]}, "", "`parts[0]`: `url`"),
        ({"messages": [build_ui_message("user", {"type": "image"})]}, "", "'image'"),
        ({"messages": [build_ui_message("assistant", {"type": "tool-a"})]}, "", "`toolCallId`"),
        ({"tools": [{"description": "Unnamed."}]}, "", "`name`"),
        ({"tools": {"weather": 1}}, "", "tools[0]"),
        ({"user": 1}, "", "user"),
    ],
)
def test_an_invalid_request_is_a_400_that_names_the_cause(gateway, fields, query, expected_text):
    response = gateway.http.post(CHAT_PATH + query, json=build_chat_body("demo/echo") | fields)

    assert response.status_code == 400
    assert expected_text in response.json()["error"]["message"]


def test_a_call_id_that_the_chat_already_has_is_replaced(gateway, upstream):
    script = upstream.add_script(build_stream_body(API, ToolCallSpec("weather", "{}", id="c1")))
    answered = build_ui_message("assistant", _build_tool_part("output-available"), message_id="a")

    chunks = _post_chat(gateway, build_chat_body(script.model, QUESTION, answered))

    [call_id] = {chunk["toolCallId"] for chunk in chunks if "toolCallId" in chunk}
    assert call_id != "c1"
    assert (chunks[0]["messageId"], chunks[-1]["finishReason"]) == ("a", "tool-calls")


def test_a_provider_error_is_an_error_chunk(gateway, upstream):
    script = upstream.add_script(build_error_reply(500))

    *_, error, finish = _post_chat(gateway, build_chat_body(script.model))

    assert "failed with 500" in error["errorText"]
    assert finish == {"type": "finish", "finishReason": "error"}


def test_a_continuation_withdraws_the_truncated_call(retrying_gateway):
    body = build_chat_body("demo/cut-call", recovery="continue", tools=[{"name": "lookup"}])

    chunks = _post_chat(retrying_gateway, body)

    ends = [
        chunk for chunk in chunks if chunk["type"] in ("tool-input-error", "tool-input-available")
    ]
    assert [chunk["type"] for chunk in ends] == ["tool-input-error", "tool-input-available"]
    assert ends[0]["toolCallId"] != ends[1]["toolCallId"]
    assert get_chunk_text(chunks).count("The connection") == 1
    assert chunks[-1]["finishReason"] == "tool-calls"
