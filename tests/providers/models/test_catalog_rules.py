"""Model rules that differ from those of the closest catalog entry, or between hosts."""

import dataclasses

import pytest

from streamweir.providers.encoding.translator import Translator
from streamweir.providers.provider import Target
from streamweir.settings import Settings
from streamweir.stream import StreamRequest
from tests.providers.json_schema.test_conversion import find_nested_value
from tests.support.request_factory import (
    PROVIDERS,
    build_assistant_message,
    build_provider_body,
    build_user_message,
    prepare_request,
)

PENALTIES = {"presencePenalty": 0.5, "frequencyPenalty": 0.5}


@pytest.mark.parametrize(
    ("model", "requested", "expected"),
    [
        ("openai/gpt-5-pro", "low", "high"),
        ("openai/gpt-5-pro-2025-10-06", "xhigh", "high"),
        ("openai/gpt-5.2-chat-latest", "off", "medium"),
        ("openai/gpt-5.3-chat-latest", "high", "medium"),
        ("openrouter/openai/gpt-5.3-chat", "low", "medium"),
        ("openai/gpt-5.3-codex", "xhigh", "xhigh"),
        ("openai/gpt-5.2-pro", "medium", "medium"),
        ("gemini/gemma-4-31b-it", "low", "MINIMAL"),
        ("genai/gemma-4-26b-a4b-it", "off", "MINIMAL"),
        ("gemini/gemma-4-31b-it", "high", "HIGH"),
        ("openrouter/google/gemma-4-31b-it", "low", "low"),
        ("openrouter/anthropic/claude-sonnet-5.5", "off", "low"),
        ("openrouter/anthropic/claude-haiku-5.5", "off", "none"),
        ("openrouter/z-ai/glm-5.3", "off", "low"),
        ("mistral/zai-glm-5-3", "off", "low"),
        ("mistral/zai-glm-latest", "medium", "low"),
        ("mistral/glm-5-latest", "max", "max"),
    ],
)
def test_reasoning_becomes_a_level_that_the_model_accepts(model, requested, expected):
    body = build_provider_body(model, reasoning=requested)

    assert find_nested_value(body, {"effort", "reasoning_effort", "thinkingLevel"}) == expected


def test_sonnet_5_5_can_still_turn_reasoning_off_on_anthropics_api():
    body = build_provider_body("anthropic/claude-sonnet-5-5", reasoning="off")

    assert body["thinking"] == {"type": "between_tools"}


@pytest.mark.parametrize("model", ["gemini-2.5-pro", "gemini-2.5-flash", "gemini-2.5-flash-lite"])
def test_gemini_2_5_gets_no_prefill(model):
    body = build_provider_body(
        f"gemini/{model}",
        messages=[build_user_message("Count."), build_assistant_message(None, "1, 2,")],
    )

    assert body["contents"][-1] == {"role": "user", "parts": [{"text": "Continue."}]}


@pytest.mark.parametrize("model", ["gemini/gemini-2.5-pro", "genai/gemini-3.8-flash", "genai/x"])
def test_the_gemini_api_gets_no_penalties(model):
    options = {model.partition("/")[0]: {"generationConfig": PENALTIES | {"seed": 7}}}

    prepared = prepare_request(model, providerOptions=options)

    assert not prepared.body["generationConfig"].keys() & PENALTIES
    assert prepared.body["generationConfig"]["seed"] == 7
    assert all(name in " ".join(prepared.warnings) for name in PENALTIES)


@pytest.mark.parametrize(("model", "is_sent"), [("gemini-2.5-pro", True), ("gemini-4-neon", False)])
def test_vertex_gets_penalties_for_the_models_that_accept_them(model, is_sent):
    vertex = dataclasses.replace(PROVIDERS["gemini"], signer=object())
    options = {"gemini": {"generationConfig": PENALTIES}}
    request = StreamRequest(model=model, prompt="Hello.", provider_options=options)

    body = Translator(Settings()).prepare(request, Target(vertex, model)).body

    assert (PENALTIES.items() <= body["generationConfig"].items()) == is_sent
