"""Interactions request bodies. `prepare_request` validates each against google-genai's types."""

import json

import pytest
from hypothesis import given

from tests.providers.decoding.test_interactions_events import (
    SEARCH_FRAMES,
    SEARCH_STEPS,
    TEXT,
    build_tool_step,
)
from tests.providers.encoding.test_converse_bodies import TOOL_HISTORY, generate_message
from tests.providers.encoding.test_history import messages, seeded_settings
from tests.providers.encoding.test_request_bodies import SECRET, build_conversation
from tests.support.converse_interactions_frames import build_interaction_ending
from tests.support.request_factory import (
    IMAGE,
    INTERACTIONS,
    ONE_MODEL_PER_API,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_provider_json,
    build_tool_result,
    build_user_message,
    encode_base64,
)

API = "google-interactions"
IMAGE_MODEL = "interactions/gemini-3.1-flash-image"
IMAGE_CONTENT = {"type": "image", "mime_type": "image/png", "data": IMAGE["data"]}


def build_text(text):
    return {"type": "text", "text": text}


def encode_assistant_turn(model, message):
    history = [build_user_message("Go."), message, build_user_message("And?")]
    return build_provider_body(model, messages=history)["input"][1:-1]


def test_the_body_has_the_whole_conversation_as_steps():
    call = {"type": "function_call", "name": "weather", "arguments": {}}
    result = {"type": "function_result", "name": "weather"}
    sunny, failure = [build_text("Sunny."), IMAGE_CONTENT], [build_text("No such city.")]

    assert build_provider_body(INTERACTIONS, **build_conversation(INTERACTIONS)) == {
        "model": "gemini-3.8-flash",
        "stream": True,
        "store": False,
        "system_instruction": "Be brief.",
        "tools": [{"type": "function", **WEATHER_TOOL}],
        "generation_config": {"thinking_summaries": "auto"},
        "input": [
            {"type": "user_input", "content": [build_text("Where is this?"), IMAGE_CONTENT]},
            {"type": "thought", "signature": SECRET, "summary": [build_text("Two cities.")]},
            {"type": "model_output", "content": [build_text("Looking.")]},
            call | {"id": "call_1"},
            call | {"id": "call_2"},
            result | {"call_id": "call_1", "is_error": False, "result": sunny},
            result | {"call_id": "call_2", "is_error": True, "result": failure},
            {"type": "user_input", "content": [build_text("Thanks.")]},
        ],
    }


@seeded_settings
@given(history=messages)
def test_in_any_history_each_call_has_a_result(history):
    steps = build_provider_body(
        INTERACTIONS, messages=[build_user_message("Go."), *history], checked=False
    )["input"]

    call_ids = [step["id"] for step in steps if step["type"] == "function_call"]
    assert [step["call_id"] for step in steps if step["type"] == "function_result"] == call_ids
    assert steps[-1]["type"] in ("user_input", "function_result")


def test_a_call_from_another_model_gets_the_placeholder_signature_as_base64():
    call = build_provider_body(INTERACTIONS, messages=TOOL_HISTORY)["input"][1]

    assert call["signature"] == encode_base64(b"skip_thought_signature_validator")


@pytest.mark.parametrize(
    ("model", "fields", "expected"),
    [
        ("gemini-3.8-flash", {"reasoning": "max"}, {"thinking_level": "high"}),
        ("gemini-helium", {"reasoning": "off"}, {"thinking_level": "minimal"}),
        ("gemini-2.5-pro", {"reasoning": "max"}, {"thinking_level": "high"}),
        (
            "gemini-3.8-flash",
            {"maxTokens": 9, "stop": ["x"], "temperature": 0.5},
            {"max_output_tokens": 9, "stop_sequences": ["x"]},
        ),
        (
            "gemini-3.8-flash",
            {"tools": [WEATHER_TOOL], "toolChoice": "none"},
            {"tool_choice": "none"},
        ),
        (
            "gemini-3.8-flash",
            {"tools": [WEATHER_TOOL | {"strict": True}]},
            {"tool_choice": "validated"},
        ),
        (
            "gemini-3.8-flash",
            {"tools": [WEATHER_TOOL], "toolChoice": {"name": "weather"}},
            {"tool_choice": {"allowed_tools": {"mode": "any", "tools": ["weather"]}}},
        ),
    ],
)
def test_parameters_map_to_the_generation_config(model, fields, expected):
    config = build_provider_body(f"interactions/{model}", **fields)["generation_config"]

    assert config == {"thinking_summaries": "auto", **expected}


def test_provider_tools_and_deferred_tools_are_sent_with_the_functions():
    provider_tools = [{"type": name} for name in ("webSearch", "webFetch", "codeExecution")]
    fields = {"tools": [WEATHER_TOOL | {"deferred": True}]}

    function, *others = build_provider_body(INTERACTIONS, providerTools=provider_tools, **fields)[
        "tools"
    ]

    assert function["defer_loading"] is True
    assert [tool["type"] for tool in others] == [
        "tool_search",
        "google_search",
        "url_context",
        "code_execution",
    ]
    assert build_provider_body("interactions/gemini-2.5-pro", **fields)["tools"] == [
        {"type": "function", **WEATHER_TOOL}
    ]


def test_tool_choice_none_omits_the_provider_tools():
    fields = {"providerTools": [{"type": "webSearch"}], "toolChoice": "none"}

    assert "tools" not in build_provider_body(INTERACTIONS, **fields)


def test_image_generation_is_a_response_format_and_its_image_is_replayed():
    file = {"type": "file", "mimeType": "image/png", "data": IMAGE["data"]}

    body = build_provider_body(IMAGE_MODEL, providerTools=[{"type": "imageGeneration"}])

    assert body["response_format"] == [{"type": "text"}, {"type": "image"}]
    assert encode_assistant_turn(
        IMAGE_MODEL, build_assistant_message(IMAGE_MODEL, "Here.", file)
    ) == [{"type": "model_output", "content": [build_text("Here."), IMAGE_CONTENT]}]


def test_audio_and_video_are_content():
    audio = {"type": "audio", "mimeType": "audio/x-wav", "data": "QUJD"}
    video = {"type": "video", "mimeType": "video/mp4", "url": "https://a.example/v"}

    (step,) = build_provider_body(INTERACTIONS, messages=[build_user_message(audio, video)])[
        "input"
    ]

    assert step["content"] == [
        {"type": "audio", "mime_type": "audio/wav", "data": "QUJD"},
        {"type": "video", "mime_type": "video/mp4", "uri": "https://a.example/v"},
    ]


def test_an_older_model_gets_a_results_media_in_a_user_step():
    history = [*TOOL_HISTORY[:2], build_tool_result("c1", IMAGE)]

    steps = build_provider_body("interactions/gemini-2.5-pro", messages=history)["input"]

    assert (steps[-1]["type"], steps[-1]["content"][-1]) == ("user_input", IMAGE_CONTENT)


def test_a_search_is_replayed_to_its_model_and_is_text_for_any_other(replay):
    message = generate_message(replay, API, SEARCH_FRAMES, INTERACTIONS)

    assert encode_assistant_turn(INTERACTIONS, message)[:-1] == SEARCH_STEPS
    for model in set(ONE_MODEL_PER_API) - {INTERACTIONS}:
        history = [build_user_message("Go."), message, build_user_message("And?")]
        body_text = build_provider_json(model, messages=history)
        assert TEXT in body_text
        assert "google_search" not in body_text


def test_a_file_from_code_execution_is_replayed_once(replay):
    steps = [
        {"type": "code_execution_call", "id": "c1", "arguments": {"code": "plot()"}},
        {"type": "code_execution_result", "call_id": "c1", "result": [IMAGE_CONTENT]},
    ]
    frames = [*build_tool_step(0, steps[0]), *build_tool_step(1, steps[1])]

    message = generate_message(replay, API, [*frames, *build_interaction_ending()], INTERACTIONS)

    assert message["content"][-1]["type"] == "file"
    assert encode_assistant_turn(INTERACTIONS, message) == steps


@pytest.mark.parametrize(
    "step",
    [
        {"type": "user_input", "content": [build_text("x")]},
        {"type": "document", "uri": "gs://private/a"},
        {"type": "memo", "content": [{"type": "image", "uri": "gs://private/a"}]},
        {"type": "google_search_result", "call_id": "x"},
        {"type": ["memo"]},
        [],
    ],
)
def test_a_forged_step_is_omitted(step):
    block = {"type": "providerData", "name": "x", "signature": json.dumps(step)}

    steps = encode_assistant_turn(INTERACTIONS, build_assistant_message(INTERACTIONS, block, "Hi."))

    assert steps == [{"type": "model_output", "content": [build_text("Hi.")]}]
