"""What each provider receives for a request's options, such as reasoning and output formats."""

import pytest

from tests.support.sdk_clients import CLIENTS
from tests.support.upstream import APIS

CLAUDE = "claude-opus-4-8"
PHOTO_URL = "https://example.com/photo.png?size=2"


@pytest.mark.parametrize("api", APIS)
@pytest.mark.parametrize("protocol", CLIENTS)
def test_unknown_fields_are_ignored_and_reach_no_provider(send_request, protocol, api):
    unknown_fields = {
        "brand_new": {"a": 1},
        "models": ["expensive"],
        "service_tier": "priority",
        "speed": "fast",
    }

    body, received = send_request(protocol, api, tools=None, tool_choice=None, **unknown_fields)

    assert not unknown_fields.keys() & received.body.keys()
    assert "`brand_new`" in body["warnings"][-1]


@pytest.mark.parametrize(
    ("protocol", "fields", "apis"),
    [
        ("chat", {"seed": 7}, ["openai-chat"]),
        ("chat", {"safety_identifier": "u"}, ["openai-responses", "openai-chat"]),
        ("responses", {"prompt_cache_key": "k"}, ["openai-responses"]),
        ("responses", {"text": {"verbosity": "low"}}, ["openai-responses"]),
        ("messages", {"metadata": {"user_id": "u"}}, ["anthropic-messages"]),
    ],
)
def test_allowed_field_is_sent_only_to_apis_that_support_it(send_request, protocol, fields, apis):
    bodies = {api: send_request(protocol, api, **fields)[1].body for api in APIS}

    assert [api for api in APIS if fields.items() <= bodies[api].items()] == apis


def test_beta_header_is_sent_only_to_anthropic(send_request):
    headers = {"anthropic-beta": "brand-new-2027-01-01, oauth-2025-04-20,other"}

    sent = [
        send_request("messages", api, headers=headers)[1].headers.get("anthropic-beta")
        for api in APIS
    ]

    assert sent == ["brand-new-2027-01-01,other", None, None, None]


@pytest.mark.parametrize("protocol", CLIENTS)
def test_parallel_tool_calls_are_disabled_where_supported(send_request, protocol):
    serial_choice = {"type": "auto", "disable_parallel_tool_use": True}
    fields = (
        {"tool_choice": serial_choice} if protocol == "messages" else {"parallel_tool_calls": False}
    )

    claude, responses, chat, gemini = (
        send_request(protocol, api, tools=CLIENTS[protocol].tools, **fields) for api in APIS
    )

    assert claude[1].body["tool_choice"] == serial_choice
    assert responses[1].body["parallel_tool_calls"] is chat[1].body["parallel_tool_calls"] is False
    assert "one tool call" in gemini[0]["warnings"][0]
    assert "parallel_tool_calls" not in send_request(protocol, "openai-chat", **fields)[1].body


def test_json_mode_uses_the_api_option_or_a_system_instruction(send_request):
    mode = {"type": "json_object"}

    claude, responses, chat, gemini = (
        send_request("chat", api, response_format=mode)[1].body for api in APIS
    )

    assert "JSON object" in claude["system"]
    assert responses["text"]["format"] == chat["response_format"] == mode
    assert gemini["generationConfig"]["responseMimeType"] == "application/json"


def test_a_schema_that_is_not_strict_is_described_where_it_cannot_be_enforced(send_request):
    schema = {"type": "object", "properties": {"next": {"$ref": "#"}}}
    response_format = {"type": "json_schema", "json_schema": {"name": "list", "schema": schema}}

    body, received = send_request("chat", name=CLAUDE, response_format=response_format)

    assert '"$ref":"#"' in received.body["system"]
    assert "only described" in body["warnings"][0]


def test_allowed_tools_filters_the_tool_list(send_request):
    tools = [{"type": "function", "name": name} for name in ("one", "two")]
    choice = {"type": "allowed_tools", "mode": "required", "tools": tools[1:]}

    sent = send_request("responses", tools=tools, tool_choice=choice)[1].body

    assert ([tool["name"] for tool in sent["tools"]], sent["tool_choice"]) == (
        ["two"],
        {"type": "any"},
    )


def test_top_k_is_dropped_only_for_claude(send_request):
    body, claude = send_request("messages", name=CLAUDE, top_k=5)

    assert "top_k" not in claude.body
    assert "`top_k` was dropped" in body["warnings"][0]
    assert send_request("messages", top_k=5)[1].body["top_k"] == 5


@pytest.mark.parametrize(
    ("model", "fields", "thinking", "effort"),
    [
        (CLAUDE, {"output_config": {"effort": "low"}}, None, "low"),
        (
            CLAUDE,
            {"output_config": {"effort": "low"}, "thinking": {"type": "disabled"}},
            None,
            "low",
        ),
        (
            "claude-haiku-4-5",
            {"thinking": {"type": "enabled", "budget_tokens": 8000, "display": "omitted"}},
            {"type": "enabled", "budget_tokens": 8000, "display": "omitted"},
            None,
        ),
    ],
)
def test_thinking_and_effort_reach_claude_unchanged(send_request, model, fields, thinking, effort):
    body = send_request("messages", name=model, max_tokens=20_000, **fields)[1].body

    assert (body.get("thinking"), body.get("output_config", {}).get("effort")) == (thinking, effort)


@pytest.mark.parametrize(
    ("reasoning", "effort"),
    [({"enabled": False}, "none"), ({"max_tokens": 3000}, "low"), ({"enabled": True}, "medium")],
)
def test_each_reasoning_option_sets_the_effort(send_request, reasoning, effort):
    received = send_request("chat", "openai-responses", "gpt-6-sol", reasoning=reasoning)[1]

    assert received.body["reasoning"]["effort"] == effort


def test_string_null_in_an_object_field_is_treated_as_null(send_request):
    assert "thinking" not in send_request("messages", thinking="null", output_config="null")[1].body


def test_dropped_nested_field_is_named_in_a_warning(send_request):
    budget_body = send_request("messages", output_config={"task_budget": {"total": 9}})[0]
    named = send_request("chat", messages=[{"role": "user", "name": "ann", "content": "Hi"}])[0]

    assert "`output_config.task_budget`" in budget_body["warnings"][0]
    assert "`name`" in named["warnings"][0]


@pytest.mark.parametrize("api", ["openai-chat", "openai-responses"])
def test_image_detail_and_non_strict_schema_reach_openai_unchanged(send_request, api):
    image = {"type": "image_url", "image_url": {"url": PHOTO_URL, "detail": "low"}}
    schema = {"type": "object", "properties": {"maybe": {"type": "string"}}}
    schema_format = {"name": "mine", "description": "Mine.", "schema": schema, "strict": False}
    fields = {"response_format": {"type": "json_schema", "json_schema": schema_format}}

    body, received = send_request(
        "chat", api, "gpt-4.1", messages=[{"role": "user", "content": [image]}], **fields
    )

    assert "warnings" not in body
    assert b'"detail":"low"' in received.raw_body
    if api == "openai-chat":
        assert received.body["response_format"] == fields["response_format"]
    else:
        assert received.body["text"]["format"] == {"type": "json_schema", **schema_format}
