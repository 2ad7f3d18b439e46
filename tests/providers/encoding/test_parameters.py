import pytest

from streamweir.common.errors import ConfigError
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.models.catalog import Catalog, find_model_vendor
from streamweir.providers.models.hosts import HOSTS
from streamweir.settings import Settings
from tests.support.request_factory import (
    CHAT,
    CLAUDE,
    GEMINI,
    GPT,
    IMAGE,
    ONE_MODEL_PER_API,
    WEATHER_TOOL,
    build_provider_body,
    build_target,
    build_user_message,
    get_rejection_message,
    prepare_request,
)

CATALOG = Catalog(Settings(), ADAPTERS)
HAIKU = "anthropic/claude-haiku-4-5"
LISTED_MODELS = [
    f"{name}/{model}" for name, host in HOSTS.items() for model in CATALOG.list_models(host)
]
ADAPTIVE = {"type": "adaptive", "display": "summarized"}
TOOLS = {"tools": [WEATHER_TOOL]}
OMITTED_DISPLAY = {"providerOptions": {"anthropic": {"thinking": {"display": "omitted"}}}}
FORCED_TOOL = {**TOOLS, "toolChoice": {"name": "weather"}}


def build_thinking_budget(tokens):
    return {"type": "enabled", "budget_tokens": tokens, "display": "summarized"}


def build_gemini_thinking(**fields):
    return {"generationConfig": {"thinkingConfig": fields}}


def build_calling_config(**fields):
    return {"toolConfig": {"functionCallingConfig": fields}}


# Model, request fields, expected body fields (None for absent), and the fields named in warnings.
CASES = [
    (CLAUDE, {"reasoning": "max"}, {"thinking": ADAPTIVE, "output_config": {"effort": "max"}}, []),
    (CLAUDE, {"reasoning": "off"}, {"output_config": {"effort": "low"}}, ["reasoning"]),
    (
        "anthropic/claude-sonnet-5-5",
        {"reasoning": "off"},
        {"thinking": {"type": "between_tools"}},
        [],
    ),
    ("anthropic/claude-haiku-5-5", {"reasoning": "off"}, {"thinking": {"type": "disabled"}}, []),
    ("anthropic/claude-opus-4-8", {}, {"thinking": None}, []),
    (
        "anthropic/claude-opus-4-6",
        {"reasoning": "xhigh"},
        {"output_config": {"effort": "high"}},
        ["reasoning"],
    ),
    (
        HAIKU,
        {"reasoning": "medium"},
        {"thinking": build_thinking_budget(8192), "max_tokens": 64_000},
        [],
    ),
    (
        HAIKU,
        {"reasoning": "high", "maxTokens": 4000},
        {"thinking": build_thinking_budget(3000), "max_tokens": 4000},
        ["reasoning"],
    ),
    (HAIKU, {"reasoning": "high", "maxTokens": 1024}, {"thinking": None}, ["reasoning"]),
    (
        "messages/any",
        {"reasoning": "high"},
        {"thinking": build_thinking_budget(16_384), "max_tokens": 24_576},
        [],
    ),
    (
        GPT,
        {"reasoning": "minimal"},
        {"reasoning": {"effort": "low", "summary": "auto"}},
        ["reasoning"],
    ),
    ("openai/gpt-4.1", {"reasoning": "high"}, {"reasoning": None, "include": None}, ["reasoning"]),
    (
        GEMINI,
        {"reasoning": "max"},
        build_gemini_thinking(includeThoughts=True, thinkingLevel="HIGH"),
        ["reasoning"],
    ),
    ("gemini/gemini-helium", {"reasoning": "off"}, build_gemini_thinking(thinkingBudget=0), []),
    (
        "gemini/gemini-2.5-pro",
        {"reasoning": "off"},
        build_gemini_thinking(includeThoughts=True, thinkingBudget=1024),
        ["reasoning"],
    ),
    (CHAT, {"reasoning": "off"}, {"reasoning": {"effort": "none"}, "reasoning_effort": None}, []),
    (
        "deepseek/deepseek-flash",
        {"reasoning": "max"},
        {"thinking": {"type": "enabled"}, "reasoning_effort": "max"},
        [],
    ),
    (
        "mistral/mistral-small-latest",
        {"reasoning": "low"},
        {"reasoning_effort": "high"},
        ["reasoning"],
    ),
    (
        "llamacpp/any",
        {"reasoning": "off"},
        {"chat_template_kwargs": {"enable_thinking": False}},
        [],
    ),
    (
        "openai-on-chat/gpt-6-sol",
        {"reasoning": "max"},
        {"reasoning_effort": "xhigh"},
        ["reasoning"],
    ),
    ("openai-on-chat/gpt-6-sol", TOOLS, {"reasoning_effort": "none"}, ["reasoning"]),
    (
        CLAUDE,
        {"temperature": 0, "topP": 1},
        {"temperature": None, "top_p": None},
        ["temperature", "topP"],
    ),
    ("anthropic/any", {"temperature": 1}, {"temperature": None}, ["temperature"]),
    (
        CLAUDE,
        {
            "tools": [{"name": "t"}],
            "toolChoice": "none",
            "providerOptions": {"anthropic": {"tool_choice": {"disable_parallel_tool_use": True}}},
        },
        {"tool_choice": {"type": "none"}},
        [],
    ),
    (CLAUDE, {"providerOptions": {"anthropic": {"top_k": 5}}}, {"top_k": None}, ["top_k"]),
    (CLAUDE, OMITTED_DISPLAY, {"thinking": ADAPTIVE | {"display": "omitted"}}, []),
    ("anthropic/claude-opus-4-8", OMITTED_DISPLAY, {"thinking": None}, ["thinking.display"]),
    (
        "anthropic/claude-haiku-5-5",
        {**OMITTED_DISPLAY, "reasoning": "off"},
        {"thinking": {"type": "disabled"}},
        ["thinking.display"],
    ),
    (GPT, {"temperature": 0}, {"temperature": None}, ["temperature"]),
    (
        GPT,
        {"temperature": 0, "reasoning": "off"},
        {"temperature": 0, "reasoning": {"effort": "none"}},
        [],
    ),
    (
        "genai/any",
        {"topP": 0.5, "maxTokens": 9},
        {"generationConfig": {"topP": 0.5, "maxOutputTokens": 9}},
        [],
    ),
    (CLAUDE, {"maxTokens": 10**6}, {"max_tokens": 128_000}, ["maxTokens"]),
    (GPT, {"maxTokens": 1}, {"max_output_tokens": 16}, ["maxTokens"]),
    ("chat/any", {"maxTokens": 10**6}, {"max_tokens": 10**6}, []),
    ("chat/gpt-6-sol", {"maxTokens": 9}, {"max_completion_tokens": 9, "max_tokens": None}, []),
    ("chat/gpt-oss:20b", {"maxTokens": 9}, {"max_tokens": 9}, []),
    ("openrouter/openai/gpt-6-sol", {"maxTokens": 9}, {"max_tokens": 9}, []),
    (CLAUDE, FORCED_TOOL, {"tool_choice": {"type": "auto"}}, ["toolChoice"]),
    (CLAUDE, {"toolChoice": "none"}, {"tool_choice": None}, []),
    (HAIKU, {**TOOLS, "toolChoice": "required"}, {"tool_choice": {"type": "any"}}, []),
    (
        HAIKU,
        {**FORCED_TOOL, "reasoning": "low"},
        {"tool_choice": {"type": "tool", "name": "weather"}, "thinking": None},
        ["reasoning"],
    ),
    (GPT, FORCED_TOOL, {"tool_choice": {"type": "function", "name": "weather"}}, []),
    (GEMINI, FORCED_TOOL, build_calling_config(mode="ANY", allowedFunctionNames=["weather"]), []),
    (
        GEMINI,
        {"tools": [WEATHER_TOOL | {"strict": True}]},
        build_calling_config(mode="VALIDATED"),
        [],
    ),
    (CHAT, FORCED_TOOL, {"tool_choice": {"type": "function", "function": {"name": "weather"}}}, []),
    ("deepseek/deepseek-flash", FORCED_TOOL, {"thinking": {"type": "disabled"}}, ["reasoning"]),
    (
        "llamacpp/any",
        {**FORCED_TOOL, "tools": [WEATHER_TOOL, {"name": "other"}]},
        {"tool_choice": "required", "tools": [{"type": "function", "function": WEATHER_TOOL}]},
        [],
    ),
    ("ollama/any", {**TOOLS, "toolChoice": "none"}, {"tools": None, "tool_choice": None}, []),
    (CLAUDE, {}, {"cache_control": None}, []),
    (CLAUDE, {**TOOLS, "cache": "none"}, {"cache_control": None}, []),
    (CLAUDE, {"cache": "long"}, {"cache_control": {"type": "ephemeral", "ttl": "1h"}}, []),
    (GPT, {"cache": "long"}, {"prompt_cache_options": {"ttl": "12h"}}, []),
    (GPT, {"cache": "none"}, {"prompt_cache_options": {"mode": "explicit"}}, []),
    ("openai/gpt-5.5", {"cache": "long"}, {"prompt_cache_retention": "24h"}, []),
    ("openai-on-chat/gpt-6-sol", {"cache": "long"}, {"prompt_cache_options": None}, ["cache"]),
    (GEMINI, {"cache": "none"}, {"cacheControl": {"mode": "OFF"}}, []),
    (GEMINI, {"cache": "long"}, {"cacheControl": None}, ["cache"]),
]


@pytest.mark.parametrize(("model", "request_fields", "fields", "warned_fields"), CASES)
def test_a_parameter_is_encoded_for_the_model_or_named_in_a_warning(
    model, request_fields, fields, warned_fields
):
    prepared = prepare_request(model, **request_fields)

    assert {name: prepared.body.get(name) for name in fields} == fields
    assert [warning.split("`")[1] for warning in prepared.warnings] == warned_fields


@pytest.mark.parametrize("model", LISTED_MODELS)
def test_every_listed_model_gets_a_valid_body_at_every_level(model):
    for level in (None, "off", "minimal", "low", "medium", "high", "xhigh", "max"):
        prepared = prepare_request(model, reasoning=level, temperature=1, stop="END", **FORCED_TOOL)

        assert ("END" in str(prepared.body)) != (prepared.stop_sequences == ("END",))


@pytest.mark.parametrize(
    ("model", "stop", "expected"),
    [
        (GPT, ["a", "b", "a"], ("a", "b")),
        (CLAUDE, ["a", "\n\n"], ("\n\n",)),
        (CHAT, list("abcdef"), ("e", "f")),
        (GEMINI, list("abcdef"), ("f",)),
        ("xai/grok-4.7", ["a"], ("a",)),
        ("xai/grok-code-fast-1", ["a"], ("a",)),
    ],
)
def test_the_gateway_applies_the_stop_sequences_that_the_provider_cannot(model, stop, expected):
    assert prepare_request(model, stop=stop).stop_sequences == expected


def test_another_server_of_anthropics_api_still_gets_a_temperature():
    prepared = prepare_request("messages/any", temperature=1.5, checked=False)

    assert prepared.body["temperature"] == 1
    assert "lowered to 1" in prepared.warnings[0]


def test_claude_on_openrouter_gets_cache_markers_on_text_parts():
    body = build_provider_body(
        "openrouter/anthropic/claude-sonnet-5.6", systemPrompt="Be brief.", **TOOLS
    )

    markers = [message["content"][-1]["cache_control"] for message in body["messages"]]
    assert markers == [{"type": "ephemeral", "ttl": "5m"}] * 2


def test_the_error_for_unsupported_chat_tools_names_the_responses_api():
    assert "openai-responses" in get_rejection_message("openai-on-chat/gpt-6.3-astra", **TOOLS)


@pytest.mark.parametrize(
    ("model", "closest_model"),
    [
        ("anthropic/claude-haiku-4-5-20251001", HAIKU),
        ("messages/us.anthropic.claude-haiku-4-5-20251001-v1:0", HAIKU),
        ("messages/claude-haiku-4-5@20251001", HAIKU),
        ("anthropic/claude-sonnet-6", CLAUDE),
        ("anthropic/claude-sonnet-5-7", CLAUDE),
        ("anthropic/claude-sonnet-5-20260601", "anthropic/claude-sonnet-5"),
        ("anthropic/claude-haiku-6-1", "anthropic/claude-haiku-5-5"),
        ("anthropic/claude-unheard-of", CLAUDE),
        ("openai/gpt-7", "openai/gpt-6.3-astra"),
        ("openai/gpt-7-mini", "openai/gpt-6.3-astra"),
        ("openai/gpt-6.4-sol", "openai/gpt-6.2-sol"),
        ("openai/gpt-5.3-codex", "openai/gpt-5.2"),
        ("openai/gpt-5.4-mini-2026-03-17", "openai/gpt-5.4"),
        ("openai/ft:gpt-4o-mini-2024-07-18:acme::x1", "openai/gpt-4o"),
        ("responses/openai.gpt-5.6-luna", "openai/gpt-5.6-luna"),
        ("gemini/gemini-flash-latest", GEMINI),
        ("gemini/models/gemini-2.5-flash-preview-09-2025", "gemini/gemini-2.5-flash"),
        ("gemini/gemini-5-neon", "gemini/gemini-4-neon"),
        ("xai/grok-5", "xai/grok-4.7"),
        ("deepseek/deepseek-v5", "deepseek/deepseek-flash"),
        ("chat/gpt-2", "chat/any"),
        ("chat/deepseek-v4-pro", "chat/any"),
        ("vllm/gpt-6-sol", "vllm/any"),
    ],
)
def test_a_model_gets_the_rules_of_the_closest_catalog_entry(model, closest_model):
    assert CATALOG.get_rules(build_target(model)) == CATALOG.get_rules(build_target(closest_model))


@pytest.mark.parametrize("name", ["-", "gpt-", "claude-" + "9" * 400, "gpt-²", "a." * 200, ":"])
def test_any_model_name_is_sent_unchanged(name):
    assert build_provider_body(f"chat/{name}")["model"] == name


def test_an_unqualified_model_id_resolves_to_its_vendor():
    hosts = {
        "claude-sonnet-9": "anthropic",
        "gpt-6-sol": "openai",
        "o3": "openai",
        "gemini-helium": "gemini",
        "grok-4.7": "xai",
        "openai/gpt-oss-20b": "groq",
        "gpt-oss:20b": None,
        "llama3": None,
    }

    assert {model: find_model_vendor(model) for model in hosts} == hosts


def test_the_most_specific_catalog_override_takes_precedence():
    catalog = {
        "chat/small": {"output_limit": 100},
        "Chat/*": {"output_limit": 200, "inputs": []},
        "prod-*": {"like": "claude-sonnet-5-6"},
    }
    request_fields = {"settings": {"catalog": catalog}, "maxTokens": 999}

    assert build_provider_body("chat/small", **request_fields)["max_tokens"] == 100
    assert build_provider_body("chat/large", **request_fields)["max_tokens"] == 200
    assert "takes no images" in get_rejection_message(
        "chat/small", messages=[build_user_message(IMAGE)], **request_fields
    )
    assert build_provider_body("messages/prod-1", **request_fields)["thinking"] == ADAPTIVE


def test_an_entry_like_an_unknown_model_is_a_configuration_error():
    with pytest.raises(ConfigError, match="Did you mean `claude-sonnet-5-6`"):
        Catalog(Settings(catalog={"a/b": {"like": "cluade-sonnet-5-6"}}), ADAPTERS)


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
def test_options_for_another_provider_are_ignored(model):
    assert build_provider_body(model, providerOptions={"groq": {"n": 9}}) == build_provider_body(
        model
    )


def test_options_are_merged_into_nested_fields():
    def build_body_with_options(model, options, **fields):
        return build_provider_body(
            model, providerOptions={model.partition("/")[0]: options}, **fields
        )

    gemini = build_body_with_options("genai/any", {"generationConfig": {"seed": 7}}, maxTokens=9)
    claude = build_body_with_options(
        CLAUDE, {"tool_choice": {"disable_parallel_tool_use": True}}, **TOOLS
    )

    assert gemini["generationConfig"] == {"maxOutputTokens": 9, "seed": 7}
    assert claude["tool_choice"] == {"type": "auto", "disable_parallel_tool_use": True}
    assert build_body_with_options(GPT, {"service_tier": "flex"})["service_tier"] == "flex"


@pytest.mark.parametrize(
    ("model", "options", "expected_text"),
    [
        (GPT, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (GPT, {"store": True}, "store"),
        (GPT, {"service_tier": "priority"}, "Allowed: service_tier=auto"),
        (GPT, {"service_tier=flex": "x"}, "service_tier=flex"),
        (GPT, {"reasoning": None}, "Allowed: reasoning.summary"),
        (CLAUDE, {"mcp_servers": []}, "mcp_servers"),
        (CLAUDE, {"model": "claude-opus-5-6"}, "anthropic.model"),
        (GEMINI, {"cachedContent": "c"}, "cachedContent"),
        (GEMINI, {"generationConfig": {"candidateCount": 8}}, "generationConfig.candidateCount"),
        (GEMINI, {"generationConfig.seed": 1}, "nested object"),
        (CHAT, {"models": ["other"]}, "openrouter.models"),
        (CHAT, {"sead": 1}, "Did you mean `seed`?"),
    ],
)
def test_a_disallowed_option_is_rejected_by_name(model, options, expected_text):
    message = get_rejection_message(model, providerOptions={model.partition("/")[0]: options})

    assert expected_text in message
    assert "allow_options" in message


def test_options_for_an_unknown_provider_are_rejected():
    assert "Did you mean `openai`?" in get_rejection_message(
        GPT, providerOptions={"opnai": {"user": "u"}}
    )


def test_the_operator_extends_the_allowlist_of_one_provider():
    settings = {"providers": {"openai": {"allow_options": ["service_tier"]}, "responses": {}}}
    options = {name: {"service_tier": "priority"} for name in settings["providers"]}

    assert (
        build_provider_body(GPT, settings=settings, providerOptions=options)["service_tier"]
        == "priority"
    )
    assert "not allowed" in get_rejection_message(
        "responses/any", settings=settings, providerOptions=options
    )
