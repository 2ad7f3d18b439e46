"""Encodes a conversation from each API for each API, and checks each API's exact body."""

import itertools
import json

import pytest

from streamweir.providers.encoding.history import PLACEHOLDER_CALL_SIGNATURE
from tests.support.request_factory import (
    CHAT,
    CLAUDE,
    CONVERSE,
    GEMINI,
    GPT,
    IMAGE,
    INTERACTIONS,
    ONE_MODEL_PER_API,
    PDF,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_provider_json,
    build_target,
    build_thinking_block,
    build_tool_call,
    build_tool_result,
    build_user_message,
    encode_base64,
    get_rejection_message,
    prepare_request,
)
from tests.support.sdk_types import check_body

SECRET = encode_base64(b"opaque state")
IMAGE_URL = f"data:image/png;base64,{IMAGE['data']}"
DETAIL = {"type": "reasoning.text", "index": 0}
ASSISTANT_BLOCKS = {
    CLAUDE: [
        build_thinking_block("Two cities.", SECRET),
        "Looking.",
        build_tool_call("toolu_1"),
        build_tool_call("toolu_2"),
    ],
    GPT: [
        build_thinking_block(
            "Two cities.", json.dumps({"id": "rs_1", "encrypted_content": SECRET})
        ),
        {"type": "text", "text": "Looking.", "signature": '{"id":"msg_1","phase":"commentary"}'},
        build_tool_call("call_1|fc_1"),
        build_tool_call("call_2|fc_2"),
    ],
    GEMINI: [
        build_thinking_block("Two cities."),
        "Looking.",
        build_tool_call("g1", signature=SECRET),
        build_tool_call("g2"),
    ],
    INTERACTIONS: [
        build_thinking_block("Two cities.", SECRET),
        "Looking.",
        build_tool_call("call_1"),
        build_tool_call("call_2"),
    ],
    CONVERSE: [
        build_thinking_block("Two cities.", SECRET),
        "Looking.",
        build_tool_call("tooluse_1"),
        build_tool_call("tooluse_2"),
    ],
    CHAT: [
        build_thinking_block("Two cities.", json.dumps([DETAIL | {"text": "Two cities."}])),
        "Looking.",
        build_thinking_block("", json.dumps([DETAIL | {"signature": SECRET}])),
        build_tool_call("functions.weather:0"),
        build_tool_call("functions.weather:1"),
    ],
}


def build_conversation(source):
    first, second = (block["id"] for block in ASSISTANT_BLOCKS[source][-2:])
    return {
        "systemPrompt": "Be brief.",
        "tools": [WEATHER_TOOL],
        "messages": [
            build_user_message("Where is this?", IMAGE),
            build_assistant_message(source, *ASSISTANT_BLOCKS[source], stopReason="toolUse"),
            build_tool_result(second, "No such city.", isError=True),
            build_tool_result(first, "Sunny.", IMAGE),
            build_user_message("Thanks."),
        ],
    }


@pytest.mark.parametrize(
    ("source", "model"), list(itertools.product(ONE_MODEL_PER_API, ONE_MODEL_PER_API))
)
def test_a_conversation_from_any_api_is_encoded_for_any_other(source, model):
    body = build_provider_json(model, **build_conversation(source))

    assert prepare_request(model, **build_conversation(source)).warnings == ()
    assert body.index("Looking.") < body.index("Sunny.") < body.index("No such city.")
    assert body.count(IMAGE["data"]) == 2
    for private_text in (SECRET, "Two cities."):
        assert (private_text in body) == (source == model)
    assert (PLACEHOLDER_CALL_SIGNATURE in body) == (model == GEMINI != source)
    assert ("fc_1" in body) == (model == GPT == source)


def test_the_anthropic_body():
    image = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": IMAGE["data"]},
    }
    tool_call = {"type": "tool_use", "name": "weather", "input": {}}

    assert build_provider_body(CLAUDE, **build_conversation(CLAUDE)) == {
        "model": "claude-sonnet-5-6",
        "stream": True,
        "max_tokens": 128_000,
        "system": "Be brief.",
        "tools": [
            {
                "name": "weather",
                "description": "Today's weather.",
                "input_schema": WEATHER_TOOL["parameters"],
            }
        ],
        "thinking": {"type": "adaptive", "display": "summarized"},
        "cache_control": {"type": "ephemeral", "ttl": "5m"},
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "Where is this?"}, image]},
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Two cities.", "signature": SECRET},
                    {"type": "text", "text": "Looking."},
                    tool_call | {"id": "toolu_1"},
                    tool_call | {"id": "toolu_2"},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "type": "tool_result",
                        "tool_use_id": "toolu_1",
                        "content": [{"type": "text", "text": "Sunny."}, image],
                    },
                    {
                        "type": "tool_result",
                        "tool_use_id": "toolu_2",
                        "content": "No such city.",
                        "is_error": True,
                    },
                    {"type": "text", "text": "Thanks."},
                ],
            },
        ],
    }


def test_the_responses_body():
    image = {"type": "input_image", "image_url": IMAGE_URL, "detail": "auto"}
    tool_call = {"type": "function_call", "name": "weather", "arguments": "{}"}
    output = {"type": "function_call_output"}

    assert build_provider_body(GPT, **build_conversation(GPT)) == {
        "model": "gpt-6-sol",
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"summary": "auto"},
        "tools": [{"type": "function", "strict": False, **WEATHER_TOOL}],
        "input": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "input_text", "text": "Where is this?"}, image]},
            {
                "type": "reasoning",
                "id": "rs_1",
                "encrypted_content": SECRET,
                "summary": [{"type": "summary_text", "text": "Two cities."}],
            },
            {
                "type": "message",
                "role": "assistant",
                "id": "msg_1",
                "status": "completed",
                "phase": "commentary",
                "content": [{"type": "output_text", "text": "Looking.", "annotations": []}],
            },
            tool_call | {"call_id": "call_1", "id": "fc_1"},
            tool_call | {"call_id": "call_2", "id": "fc_2"},
            output
            | {"call_id": "call_1", "output": [{"type": "input_text", "text": "Sunny."}, image]},
            output | {"call_id": "call_2", "output": "Error: No such city."},
            {"role": "user", "content": "Thanks."},
        ],
    }


def test_the_gemini_body():
    image = {"inlineData": {"mimeType": "image/png", "data": IMAGE["data"]}}
    first, second = {"id": "g1", "name": "weather"}, {"id": "g2", "name": "weather"}
    declaration = {
        "name": "weather",
        "description": "Today's weather.",
        "parametersJsonSchema": WEATHER_TOOL["parameters"],
    }

    assert build_provider_body(GEMINI, **build_conversation(GEMINI)) == {
        "systemInstruction": {"parts": [{"text": "Be brief."}]},
        "tools": [{"functionDeclarations": [declaration]}],
        "generationConfig": {"thinkingConfig": {"includeThoughts": True}},
        "contents": [
            {"role": "user", "parts": [{"text": "Where is this?"}, image]},
            {
                "role": "model",
                "parts": [
                    {"text": "Two cities.", "thought": True},
                    {"text": "Looking."},
                    {"functionCall": first | {"args": {}}, "thoughtSignature": SECRET},
                    {"functionCall": second | {"args": {}}},
                ],
            },
            {
                "role": "user",
                "parts": [
                    {
                        "functionResponse": first
                        | {"response": {"output": "Sunny."}, "parts": [image]}
                    },
                    {"functionResponse": second | {"response": {"error": "No such city."}}},
                ],
            },
            {"role": "user", "parts": [{"text": "Thanks."}]},
        ],
    }


def test_the_chat_body():
    image = {"type": "image_url", "image_url": {"url": IMAGE_URL}}
    tool_call = {"type": "function", "function": {"name": "weather", "arguments": "{}"}}
    first, second = "functions.weather:0", "functions.weather:1"
    caption = {"type": "text", "text": f"Attached to the result of {first}:"}

    assert build_provider_body(CHAT, **build_conversation(CHAT)) == {
        "model": "qwen/qwen3.8-27b",
        "stream": True,
        "stream_options": {"include_usage": True},
        "tools": [{"type": "function", "function": WEATHER_TOOL}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Where is this?"}, image]},
            {
                "role": "assistant",
                "content": "Looking.",
                "tool_calls": [tool_call | {"id": first}, tool_call | {"id": second}],
                "reasoning_details": [DETAIL | {"text": "Two cities.", "signature": SECRET}],
            },
            {"role": "tool", "tool_call_id": first, "content": "Sunny."},
            {"role": "tool", "tool_call_id": second, "content": "Error: No such city."},
            {"role": "user", "content": [caption, image]},
            {"role": "user", "content": "Thanks."},
        ],
    }


@pytest.mark.parametrize("model", ONE_MODEL_PER_API)
def test_the_sdk_check_rejects_a_nested_unknown_key(model):
    invalid_body = json.loads(
        build_provider_json(model, **build_conversation(model)).replace(
            '"text":"Where', '"x":1,"text":"'
        )
    )

    with pytest.raises((AssertionError, ValueError)):
        check_body(build_target(model), invalid_body)


# Converse takes no file by URL.
@pytest.mark.parametrize(
    "model", [CLAUDE, GPT, GEMINI, CHAT, INTERACTIONS, "openai-on-chat/gpt-5.5"]
)
def test_documents_and_media_urls_are_encoded_for_each_api(model):
    linked_image = {"type": "image", "mimeType": "image/png", "url": "https://example.com/a.png"}
    notes = {"type": "document", "mimeType": "text/markdown; charset=utf-8", "name": "notes.md"}

    body = build_provider_json(
        model,
        messages=[
            build_user_message(
                PDF, linked_image, notes | {"data": encode_base64("# Café".encode())}
            )
        ],
    )

    for expected_text in (PDF["data"], linked_image["url"], "# Café", "notes.md"):
        assert expected_text in body


@pytest.mark.parametrize(
    "media_fields",
    [
        {"mimeType": "IMAGE/JPG", "data": "QUJD\r\nREVG\n"},
        {"data": "data:image/jpeg;base64,QUJDREVG"},
        {"url": "data:image/jpeg;base64,QUJDREVG"},
        {"type": "document", "data": "QUJDREVG"},
    ],
)
def test_image_input_variants_are_normalized(media_fields):
    body = build_provider_body(
        CLAUDE,
        messages=[build_user_message({"type": "image", "mimeType": "image/jpeg"} | media_fields)],
    )

    source = {"type": "base64", "media_type": "image/jpeg", "data": "QUJDREVG"}
    assert body["messages"][0]["content"] == [{"type": "image", "source": source}]


@pytest.mark.parametrize(
    ("model", "media", "cause"),
    [
        ("deepseek/deepseek-v4-pro", IMAGE, "takes no images"),
        ("ollama/qwen3", PDF, "takes no documents"),
        ("xai/grok-4.7", IMAGE | {"mimeType": "image/gif"}, "image/jpeg, image/png"),
        ("chat/any", PDF | {"data": None, "url": "https://example.com/a.pdf"}, "base64 `data`"),
        (GEMINI, PDF | {"data": None, "url": "gs://bucket/a.pdf"}, "must start with https://"),
        (CLAUDE, PDF | {"mimeType": "text/plain", "data": "not base64"}, "base64"),
        (CLAUDE, IMAGE | {"data": "data:image/png,raw"}, "data URL"),
    ],
)
def test_unsupported_media_is_rejected_in_a_user_message_and_omitted_from_a_result(
    model, media, cause
):
    message = get_rejection_message(model, messages=[build_user_message("Look.", media)])
    prepared = prepare_request(
        model,
        messages=[
            build_user_message("Go."),
            build_assistant_message(None, build_tool_call("c")),
            build_tool_result("c", media),
        ],
    )

    assert "`messages[0].content[1]`" in message
    assert cause in message
    assert "cannot be shown" in str(prepared.body)
    assert "was left out" in prepared.warnings[0]


def test_gemini_2_gets_a_result_image_in_a_separate_turn():
    *_, responses, media, _ = build_provider_body(
        "gemini/gemini-2.5-flash", **build_conversation(CLAUDE)
    )["contents"]

    assert [list(part) for part in responses["parts"]] == [["functionResponse"]] * 2
    assert "parts" not in responses["parts"][0]["functionResponse"]
    assert media["parts"][1]["inlineData"]["data"] == IMAGE["data"]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        ("deepseek/deepseek-flash", {"reasoning_content": "Hm."}),
        ("xai/grok-4.7", {"reasoning_content": "Hm."}),
        ("groq/openai/gpt-oss-20b", {"reasoning": "Hm."}),
        ("ollama/qwen3", {"reasoning": "Hm."}),
        ("chat/any", {}),
        ("openai-on-chat/gpt-5.5", {}),
    ],
)
def test_thinking_is_replayed_in_the_reasoning_field_of_the_chat_host(model, fields):
    body = build_provider_body(
        model,
        messages=[
            build_user_message("Go."),
            build_assistant_message(model, build_thinking_block("Hm."), "Yes."),
            build_user_message("On."),
        ],
    )

    assert body["messages"][1] == {"role": "assistant", "content": "Yes.", **fields}


def test_deepseek_gets_the_reasoning_field_on_a_turn_from_another_model():
    body = build_provider_body("deepseek/deepseek-flash", **build_conversation(CLAUDE))

    assert body["messages"][2]["reasoning_content"] == ""


def test_mistral_gets_its_own_dialect():
    model = "mistral/mistral-small-latest"
    turn = build_assistant_message(
        model, build_thinking_block("Hm."), "Yes.", build_tool_call("call_too_long")
    )

    body = build_provider_body(
        model,
        messages=[build_user_message(PDF), turn, build_tool_result("call_too_long", "ok")],
        checked=False,
    )

    user_message, assistant_message, tool_message = body["messages"]
    assert "stream_options" not in body
    assert user_message["content"][0]["document_url"].startswith("data:application/pdf;base64,")
    assert [part["type"] for part in assistant_message["content"]] == ["thinking", "text"]
    assert tool_message["tool_call_id"] == assistant_message["tool_calls"][0]["id"]
    assert (len(tool_message["tool_call_id"]), tool_message["name"]) == (9, "weather")


def test_alternating_roles_merges_consecutive_user_messages():
    body = build_provider_body("llamacpp/any", **build_conversation(CLAUDE), prompt="And?")

    roles = [message["role"] for message in body["messages"]]
    assert roles == ["system", "user", "assistant", "tool", "tool", "user"]


def test_gemini_behind_chat_completions_gets_a_signature_on_each_steps_first_call():
    model = "chat/gemini-3.8-flash"
    steps = [
        build_assistant_message(model, build_tool_call("a", signature=SECRET)),
        build_tool_result("a"),
        build_assistant_message(None, build_tool_call("b")),
    ]

    body = build_provider_body(model, messages=[build_user_message("Go."), *steps])["messages"]

    extras = [body[index]["tool_calls"][0]["extra_content"] for index in (1, 3)]
    assert extras == [
        {"google": {"thought_signature": signature}}
        for signature in (SECRET, PLACEHOLDER_CALL_SIGNATURE)
    ]


def test_the_chat_dialect_is_configurable():
    dialect = {"reasoning_field": "reasoning_content", "stream_options": False}
    messages = [
        build_user_message("Go."),
        build_assistant_message("chat/kimi", build_thinking_block("Hm."), "Yes."),
        build_user_message("On."),
    ]

    body = build_provider_body(
        "chat/kimi", messages=messages, settings={"providers": {"chat": {"chat": dialect}}}
    )

    assert body["messages"][1]["reasoning_content"] == "Hm."
    assert "stream_options" not in body
