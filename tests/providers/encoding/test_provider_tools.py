"""`providerTools`, deferred tools and cited or audio input on the Messages and Responses APIs."""

from dataclasses import replace

import pytest

from streamweir.providers.encoding.compat_options import CompatOptions, CompatRequest
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.provider import Target
from streamweir.settings import Settings
from tests.support.request_factory import (
    CLAUDE,
    GEMINI,
    GPT,
    PDF,
    PROVIDERS,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_target,
    build_tool_call,
    build_tool_result,
    build_user_message,
    get_rejection_message,
    prepare_request,
)

SEARCH, FETCH = {"type": "webSearch"}, {"type": "webFetch"}
CODE, IMAGES = {"type": "codeExecution"}, {"type": "imageGeneration"}
DOMAINS = ["example.com"]
DEFERRED_TOOL = WEATHER_TOOL | {"deferred": True}
AUDIO = {"type": "audio", "mimeType": "audio/wav", "data": "UklGRg=="}


def prepare_optional_search(target, search=SEARCH, **fields):
    extras = CompatOptions(optional_provider_tools={"webSearch"})
    request = CompatRequest.model_validate(
        {"model": "a", "prompt": "Hi.", "providerTools": [search], "extras": extras, **fields}
    )
    return Translator(Settings()).prepare(request, target)


def test_claude_gets_its_own_tools_with_direct_calls_before_the_functions():
    search = SEARCH | {"maxUses": 3, "blockedDomains": DOMAINS}

    body = build_provider_body(CLAUDE, tools=[WEATHER_TOOL], providerTools=[search, FETCH, CODE])

    search, fetch, code, function = body["tools"]
    assert (search["max_uses"], search["blocked_domains"]) == (3, DOMAINS)
    assert search["allowed_callers"] == fetch["allowed_callers"] == ["direct"]
    assert fetch["citations"] == {"enabled": True}
    assert (code["name"], function["name"]) == ("code_execution", "weather")


def test_gpt_gets_its_own_tools_and_includes_their_outputs():
    search = SEARCH | {"allowedDomains": DOMAINS}

    body = build_provider_body(GPT, providerTools=[search, FETCH, CODE, IMAGES])

    assert body["tools"] == [
        {"type": "web_search", "filters": {"allowed_domains": DOMAINS}},
        {"type": "code_interpreter", "container": {"type": "auto"}},
        {"type": "image_generation"},
    ]
    assert body["include"] == [
        "web_search_call.action.sources",
        "code_interpreter_call.outputs",
        "reasoning.encrypted_content",
    ]


@pytest.mark.parametrize(("other_tools", "warning_count"), [([], 0), ([CODE], 1)])
def test_max_uses_limits_all_of_gpts_tools_with_a_warning(other_tools, warning_count):
    prepared = prepare_request(GPT, providerTools=[SEARCH | {"maxUses": 2}, *other_tools])

    assert (prepared.body["max_tool_calls"], len(prepared.warnings)) == (2, warning_count)


@pytest.mark.parametrize(
    ("model", "tools", "reason"),
    [
        (CLAUDE, [IMAGES], "has no such tool"),
        (
            CLAUDE,
            [SEARCH | {"allowedDomains": DOMAINS, "blockedDomains": ["a.example.com"]}],
            "both",
        ),
        (GPT, [SEARCH | {"blockedDomains": DOMAINS}], "cannot enforce `blockedDomains`"),
        (GPT, [FETCH], "only as a part of `webSearch`"),
        (GPT, [SEARCH, FETCH | {"allowedDomains": DOMAINS}], "the same `allowedDomains`"),
        ("responses/gpt-oss-20b", [SEARCH], "has no such tool"),
        ("messages/deepseek-flash", [SEARCH], "has no such tool"),
    ],
)
def test_tool_or_domain_list_that_the_target_lacks_is_an_error(model, tools, reason):
    assert reason in get_rejection_message(model, providerTools=tools)


@pytest.mark.parametrize(
    ("model", "search"),
    [
        ("responses/gpt-oss-20b", SEARCH),
        (GPT, SEARCH | {"blockedDomains": DOMAINS}),
        (CLAUDE, SEARCH | {"allowedDomains": DOMAINS, "blockedDomains": DOMAINS}),
    ],
)
def test_optional_search_is_dropped_together_with_its_tool_choice(model, search):
    prepared = prepare_optional_search(build_target(model), search, toolChoice="required")

    assert not prepared.body.keys() & {"tools", "tool_choice"}
    assert any("`webSearch` was dropped" in warning for warning in prepared.warnings)


@pytest.mark.parametrize(
    ("price_provider_id", "expected"), [("google", ["web_search_20250305"]), ("aws", [])]
)
def test_clouds_serve_only_their_own_search_version(price_provider_id, expected):
    host = replace(HOSTS["anthropic"], price_provider_id=price_provider_id, key_variables=())
    provider = replace(PROVIDERS["anthropic"], host=host, signer=object())

    body = prepare_optional_search(Target(provider, "claude-sonnet-5-6")).body

    assert [tool["type"] for tool in body.get("tools", ())] == expected


def test_other_vendors_host_has_no_tools_even_for_an_unknown_model():
    provider = replace(PROVIDERS["ollama"], api="anthropic-messages")

    assert "tools" not in prepare_optional_search(Target(provider, "qwen3")).body


def test_function_with_the_name_of_a_provider_tool_is_renamed():
    prepared = prepare_request(CLAUDE, tools=[{"name": "web_search"}], providerTools=[SEARCH])

    search, function = prepared.body["tools"]
    assert search["name"] == "web_search"
    assert prepared.tool_names == {function["name"]: "web_search"}


@pytest.mark.parametrize("model", [CLAUDE, GPT])
def test_deferred_tool_is_sent_with_the_providers_tool_search(model):
    tools = build_provider_body(model, tools=[DEFERRED_TOOL])["tools"]

    assert sum(tool.get("type", "").startswith("tool_search") for tool in tools) == 1
    assert [tool["name"] for tool in tools if tool.get("defer_loading")] == ["weather"]


OTHER_MODELS_CALL = [
    build_user_message("Weather?"),
    build_assistant_message(GEMINI, build_tool_call("call_1")),
    build_tool_result("call_1", "Sunny."),
]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("openai/gpt-4.1", {}),
        ("anthropic/claude-3-haiku", {}),
        (GEMINI, {}),
        (GPT, {"toolChoice": {"name": "weather"}}),
        (GPT, {"messages": OTHER_MODELS_CALL}),
    ],
)
def test_deferred_tool_is_not_deferred_where_no_search_can_load_it(model, fields):
    body = build_provider_body(model, tools=[DEFERRED_TOOL], **fields)

    assert body == build_provider_body(model, tools=[WEATHER_TOOL], **fields)


def test_citations_are_enabled_on_all_documents_or_none():
    def list_citation_fields(*documents):
        messages = [build_user_message(*documents)]
        body = build_provider_body(CLAUDE, messages=messages, providerTools=[FETCH])
        return [item.get("citations") for item in body["messages"][0]["content"] + body["tools"]]

    assert list_citation_fields(PDF | {"citations": True}, PDF) == [{"enabled": True}] * 3
    assert list_citation_fields(PDF, PDF) == [None] * 3


def test_document_citations_conflict_with_a_schema_and_are_dropped_elsewhere():
    messages = [build_user_message(PDF | {"citations": True})]

    error = get_rejection_message(
        CLAUDE, messages=messages, outputSchema=WEATHER_TOOL["parameters"]
    )

    assert "Remove `citations` or `outputSchema`" in error
    assert "`citations` was dropped" in prepare_request(GPT, messages=messages).warnings[0]


def test_audio_is_sent_only_to_a_model_that_reads_it():
    messages = [build_user_message(AUDIO)]

    body = build_provider_body("openai/gpt-6.3-astra", messages=messages)

    expected = {"type": "input_audio", "audio_url": "data:audio/wav;base64,UklGRg=="}
    assert body["input"][0]["content"] == [expected]
    for model in (CLAUDE, "openai/gpt-6.1-terra"):
        assert "takes no audio" in get_rejection_message(model, messages=messages)


def test_provider_options_extend_the_lists_that_the_gateway_built():
    settings = {"providers": {"openai": {"allow_options": ["tools", "include"]}}}
    file_search = {"type": "file_search", "vector_store_ids": ["vs_1"]}
    includes = ["reasoning.encrypted_content", "file_search_call.results"]
    fields = {"settings": settings, "tools": [WEATHER_TOOL]}

    body = build_provider_body(
        GPT, providerOptions={"openai": {"tools": [file_search], "include": includes}}, **fields
    )
    error = get_rejection_message(GPT, providerOptions={"openai": {"tools": None}}, **fields)

    assert [tool["type"] for tool in body["tools"]] == ["function", "file_search"]
    assert body["include"] == includes
    assert "`providerOptions.openai.tools` must be a list" in error
