"""A request field that affects the answer is sent, reported in `warnings`, or rejected."""

import json

import pytest

from streamweir.common.errors import GatewayError
from tests.support.compat_translation import translate_request
from tests.support.request_factory import CLAUDE, CONVERSE, GEMINI, GPT, ONE_MODEL_PER_API
from tests.support.sdk_clients import SCHEMA, USER_MESSAGE, collect_strings

GPT_ON_CHAT = "openai-on-chat/gpt-6-sol"
TEXT = {"type": "text", "text": "Hi."}
PDF_URL = "https://example.com/a.pdf"
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "Hi."}}
SEARCH_RESULT = {"type": "search_result", "title": "T", "source": "s", "content": [TEXT]}
IMAGE = {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}}
FUNCTION = {"type": "function", "name": "weather", "parameters": SCHEMA}
TOOL = {"name": "weather", "input_schema": SCHEMA}
TOOL_USE = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {}}
TOOL_RESULT = {"type": "tool_result", "tool_use_id": "call_1", "content": "Sunny."}


def create_user_message(*blocks):
    return {"role": "user", "content": list(blocks)}


def create_history(assistant_block, user_block=TEXT):
    return [
        USER_MESSAGE,
        {"role": "assistant", "content": [assistant_block]},
        create_user_message(user_block),
    ]


@pytest.mark.parametrize(
    ("protocol", "tool", "expected"),
    [
        ("responses", FUNCTION, "omitted"),
        ("responses", FUNCTION | {"strict": None}, "omitted"),
        ("responses", FUNCTION | {"strict": False}, False),
        ("responses", FUNCTION | {"strict": True}, True),
        ("responses", {"type": "custom", "name": "patch"}, False),
        ("chat", {"type": "function", "function": {"name": "weather"}}, False),
        ("messages", TOOL, False),
    ],
)
def test_strict_keeps_the_default_of_the_client_api(protocol, tool, expected):
    (sent,) = translate_request(protocol, GPT, tools=[tool]).body["tools"]

    assert sent.get("strict", "omitted") == expected


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("block", [DOCUMENT, SEARCH_RESULT])
def test_enabled_citations_are_sent_or_reported(model, block):
    enabled, disabled = (
        translate_request(
            "messages",
            model,
            messages=[create_user_message(block | {"citations": {"enabled": value}})],
        )
        for value in (True, False)
    )

    if model == CLAUDE:
        assert enabled.body["messages"][0]["content"][0]["citations"] == {"enabled": True}
    elif model == CONVERSE:
        document = enabled.body["messages"][0]["content"][0]["document"]
        assert document["citations"] == {"enabled": True}
    else:
        assert "`citations`" in enabled.warnings[0]
    assert disabled.warnings == ()


@pytest.mark.parametrize(
    ("protocol", "fields", "expected"),
    [
        ("messages", {"tools": [TOOL | {"input_examples": [{}]}]}, "`input_examples`"),
        ("messages", {"tools": [TOOL | {"eager_input_streaming": True}]}, "`eager_input"),
        ("messages", {"tools": [TOOL | {"allowed_callers": ["code"]}]}, "`allowed_callers`"),
        (
            "messages",
            {
                "messages": [
                    create_user_message(IMAGE | {"transformations": {"oversized_image": "error"}})
                ]
            },
            "`transformations`",
        ),
        ("messages", {"messages": create_history({"type": "server_tool_use"})}, "provider runs"),
        (
            "messages",
            {
                "messages": [
                    USER_MESSAGE,
                    {"role": "system", "content": "Hi.", "clear_at": "next_user_message"},
                ]
            },
            "`clear_at`",
        ),
        ("responses", {"tools": [FUNCTION | {"async": True}]}, "`async`"),
        ("responses", {"tools": [FUNCTION | {"output_schema": SCHEMA}]}, "`output_schema`"),
        ("responses", {"tools": [FUNCTION | {"allowed_callers": ["programmatic"]}]}, "`allowed_"),
        ("responses", {"include": ["message.output_text.logprobs"]}, "logprobs"),
        ("responses", {"input": [USER_MESSAGE, {"type": "web_search_call"}]}, "provider runs"),
        (
            "responses",
            {"prompt_cache_options": {"comparison_response_id": "resp_1"}},
            "`prompt_cache_options.comparison_response_id`",
        ),
    ],
)
def test_unsent_field_is_reported(protocol, fields, expected):
    (warning,) = translate_request(protocol, GEMINI, **fields).warnings

    assert expected in warning


@pytest.mark.parametrize(
    ("protocol", "fields", "expected"),
    [
        (
            "chat",
            {"messages": [USER_MESSAGE, {"role": "assistant", "function_call": {"name": "f"}}]},
            "`function_call`",
        ),
        (
            "responses",
            {
                "input": [
                    USER_MESSAGE,
                    {"type": "configuration_update", "reasoning": {}, "tools": {"add": [FUNCTION]}},
                ]
            },
            "configuration_update",
        ),
        (
            "messages",
            {"messages": create_history(TOOL_USE, TOOL_RESULT | {"status": "running"})},
            "`status` running",
        ),
    ],
)
def test_unsupported_field_is_rejected(protocol, fields, expected):
    with pytest.raises(GatewayError, match=expected):
        translate_request(protocol, CLAUDE, **fields)


def test_failed_status_marks_a_result_as_an_error():
    history = create_history(TOOL_USE, TOOL_RESULT | {"status": "failed"})

    body = translate_request("messages", CLAUDE, messages=history).body

    assert body["messages"][2]["content"][0]["is_error"] is True


def test_strict_schema_keeps_its_name_and_description():
    labels = {"name": "forecast", "description": "Tomorrow's weather."}
    answer_format = {
        "type": "json_schema",
        "json_schema": {**labels, "schema": SCHEMA, "strict": True},
    }

    responses, chat, claude = (
        translate_request("chat", model, response_format=answer_format)
        for model in (GPT, GPT_ON_CHAT, CLAUDE)
    )

    assert labels.items() <= responses.body["text"]["format"].items()
    assert labels.items() <= chat.body["response_format"]["json_schema"].items()
    assert "`description`" in claude.warnings[-1]


def test_non_strict_schema_drops_only_keywords_that_openai_rejects():
    schema = {"type": "object", "properties": {"name": {"pattern": r"\p{L}+"}}, "required": None}

    body = translate_request(
        "responses", GPT, text={"format": {"type": "json_schema", "schema": schema}}
    ).body

    sent = body["text"]["format"]["schema"]
    assert sent.get("required", []) == []
    assert "pattern" not in sent["properties"]["name"]


def test_file_detail_reaches_openai():
    file = {"type": "input_file", "file_url": PDF_URL, "detail": "low"}

    body = translate_request("responses", GPT, input=[create_user_message(file)]).body

    assert body["input"][0]["content"] == [file]


def test_thinking_budget_is_kept_beside_an_effort():
    thinking = {"type": "enabled", "budget_tokens": 5000}

    prepared = translate_request(
        "messages", "anthropic/claude-opus-4-5", thinking=thinking, output_config={"effort": "low"}
    )

    assert prepared.body["thinking"]["budget_tokens"] == 5000


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
@pytest.mark.parametrize("protocol", ["chat", "responses", "messages"])
@pytest.mark.parametrize("city", ["Oslo", "Oslo" * 100_000], ids=["short", "long"])
def test_arguments_encoded_twice_are_decoded(protocol, model, city):
    arguments = json.dumps({"city": city}, separators=(",", ":"))
    function = {"name": "weather", "arguments": json.dumps(arguments)}
    histories = {
        "chat": [
            USER_MESSAGE,
            {"role": "assistant", "tool_calls": [{"id": "call_1", "function": function}]},
            {"role": "tool", "tool_call_id": "call_1", "content": "Sunny."},
        ],
        "responses": [
            USER_MESSAGE,
            {"type": "function_call", "call_id": "call_1", **function},
            {"type": "function_call_output", "call_id": "call_1", "output": "Sunny."},
        ],
        "messages": create_history(TOOL_USE | {"input": arguments}, TOOL_RESULT),
    }
    history_field = "input" if protocol == "responses" else "messages"

    prepared = translate_request(protocol, model, **{history_field: histories[protocol]})

    sent = collect_strings(prepared.body)
    assert "Sunny." in sent
    assert sent & {city, arguments}
