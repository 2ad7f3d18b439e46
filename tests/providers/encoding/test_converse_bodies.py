"""Converse request bodies. `prepare_request` validates each against botocore's service model."""

import json

import pytest
from hypothesis import given

from streamweir.providers.adapters.bedrock_converse.encoder import NO_TOOL_CALL_INSTRUCTION
from streamweir.providers.adapters.bedrock_converse.messages import RESULT_SEPARATOR_TEXT
from tests.providers.decoding.helpers import (
    decode_message,
)
from tests.providers.decoding.test_converse_events import DOCUMENT_CITATION, SEARCH_FRAMES
from tests.providers.encoding.test_history import messages, seeded_settings
from tests.providers.encoding.test_request_bodies import SECRET, build_conversation
from tests.support.request_factory import (
    CONVERSE,
    IMAGE,
    ONE_MODEL_PER_API,
    PDF,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_provider_json,
    build_tool_call,
    build_tool_result,
    build_user_message,
    encode_base64,
    get_rejection_message,
    prepare_request,
)

NOVA = "converse/us.amazon.nova-2-lite-v1:0"
LLAMA = "converse/us.meta.llama4-maverick-17b-instruct-v1:0"
CACHE_POINT = {"cachePoint": {"type": "default"}}
NOTES = {"type": "document", "mimeType": "text/markdown", "data": encode_base64(b"# Notes")}
TOOL_HISTORY = [
    build_user_message("Go."),
    build_assistant_message(None, build_tool_call("c1")),
    build_tool_result("c1", "Sunny."),
]


def generate_message(replay, api, frames, model):
    """Returns the message that `frames` decode to, as if `model` had generated it."""
    message = decode_message(replay, api, *frames)
    return message | build_assistant_message(model, *message["content"])


def list_block_types(body):
    return [[next(iter(block)) for block in message["content"]] for message in body["messages"]]


def test_claude_gets_the_whole_conversation_with_cache_points():
    image = {"image": {"format": "png", "source": {"bytes": IMAGE["data"]}}}
    specification = {"name": "weather", "description": "Today's weather."}
    specification["inputSchema"] = {"json": WEATHER_TOOL["parameters"]}
    first, second = {"toolUseId": "tooluse_1"}, {"toolUseId": "tooluse_2"}
    thinking = {"reasoningText": {"text": "Two cities.", "signature": SECRET}}

    assert build_provider_body(CONVERSE, **build_conversation(CONVERSE)) == {
        "system": [{"text": "Be brief."}, CACHE_POINT],
        "inferenceConfig": {"maxTokens": 128_000},
        "toolConfig": {"tools": [{"toolSpec": specification}]},
        "additionalModelRequestFields": {"thinking": {"type": "adaptive", "display": "summarized"}},
        "messages": [
            {"role": "user", "content": [{"text": "Where is this?"}, image]},
            {
                "role": "assistant",
                "content": [
                    {"reasoningContent": thinking},
                    {"text": "Looking."},
                    {"toolUse": first | {"name": "weather", "input": {}}},
                    {"toolUse": second | {"name": "weather", "input": {}}},
                ],
            },
            {
                "role": "user",
                "content": [
                    {
                        "toolResult": first
                        | {"content": [{"text": "Sunny."}, image], "status": "success"}
                    },
                    {
                        "toolResult": second
                        | {"content": [{"text": "No such city."}], "status": "error"}
                    },
                    {"text": "Thanks."},
                    CACHE_POINT,
                ],
            },
        ],
    }


@pytest.mark.parametrize("model", [CONVERSE, NOVA, LLAMA, "converse/openai.gpt-oss-120b-1:0"])
@seeded_settings
@given(history=messages)
def test_any_history_is_valid(model, history):
    history = [
        message for message in history if "gpt-oss" not in model or "image" not in str(message)
    ]

    body = build_provider_body(model, messages=[build_user_message("Go."), *history])

    assert body["messages"][0]["content"][0] == {"text": "Go."}


@pytest.mark.parametrize(
    ("model", "reasoning", "expected"),
    [
        ("us.amazon.nova-2-lite-v1:0", "off", None),
        (
            "us.amazon.nova-2-lite-v1:0",
            "low",
            {"reasoningConfig": {"type": "enabled", "maxReasoningEffort": "low"}},
        ),
        ("amazon.nova-lite-v1:0", "low", None),
        ("openai.gpt-oss-120b-1:0", "max", {"reasoning_effort": "high"}),
        ("global.openai.gpt-6-sol", "off", {"reasoning": {"effort": "none"}}),
        ("global.xai.grok-4.7", "xhigh", {"reasoning": {"effort": "xhigh"}}),
        ("qwen.qwen3-32b-v1:0", "high", {"reasoning_config": "high"}),
        ("deepseek.v3.2", "low", {"reasoning_effort": "high"}),
        ("us.deepseek.r1-v1:0", "high", None),
        (
            "arn:aws:bedrock:us-east-1:1:inference-profile/us.anthropic.claude-haiku-4-5-20251001-v1:0",
            "low",
            {"thinking": {"type": "enabled", "budget_tokens": 2048, "display": "summarized"}},
        ),
    ],
)
def test_each_family_has_its_own_reasoning_fields(model, reasoning, expected):
    body = build_provider_body(f"converse/{model}", reasoning=reasoning)

    assert body.get("additionalModelRequestFields") == expected


def test_an_opaque_model_id_gets_its_dialect_from_the_catalog():
    settings = {"catalog": {"converse/arn:*": {"like": "claude-sonnet-5-6"}}}
    model = "converse/arn:aws:bedrock:us-east-1:1:application-inference-profile/abc"

    assert "additionalModelRequestFields" not in build_provider_body(model, reasoning="low")
    assert "thinking" in build_provider_json(model, reasoning="low", settings=settings)


def test_novas_highest_effort_excludes_sampling_and_is_lowered_by_an_output_limit():
    unlimited = prepare_request(NOVA, reasoning="high", temperature=0.5)
    limited = prepare_request(NOVA, reasoning="high", temperature=2, maxTokens=500)

    assert "inferenceConfig" not in unlimited.body
    assert limited.body["inferenceConfig"] == {"temperature": 1, "maxTokens": 500}
    assert "medium" in str(limited.body["additionalModelRequestFields"])
    assert (len(unlimited.warnings), len(limited.warnings)) == (1, 2)


def test_tool_choice_none_omits_the_tools_until_the_history_needs_them():
    fields = {"tools": [WEATHER_TOOL], "toolChoice": "none"}
    claude = prepare_request(CONVERSE, messages=TOOL_HISTORY, **fields)
    nova = prepare_request(NOVA, messages=TOOL_HISTORY, cache="none", **fields)

    assert "toolConfig" not in build_provider_body(
        NOVA, providerTools=[{"type": "webSearch"}], **fields
    )
    assert claude.body["additionalModelRequestFields"]["tool_choice"] == {"type": "none"}
    assert nova.body["system"] == [{"text": NO_TOOL_CALL_INSTRUCTION}]
    assert (len(claude.warnings), len(nova.warnings)) == (0, 1)


def test_tool_history_without_tools_declares_the_called_ones():
    (tool,) = build_provider_body(LLAMA, messages=TOOL_HISTORY)["toolConfig"]["tools"]

    assert tool["toolSpec"]["name"] == "weather"


@pytest.mark.parametrize(
    ("model", "choice", "expected"),
    [
        (NOVA, "required", {"any": {}}),
        (NOVA, {"name": "weather"}, {"tool": {"name": "weather"}}),
        (LLAMA, "required", None),
    ],
)
def test_tool_choice_is_sent_where_the_model_supports_it(model, choice, expected):
    body = build_provider_body(model, tools=[WEATHER_TOOL], toolChoice=choice)

    assert body["toolConfig"].get("toolChoice") == expected


def test_llama_gets_tool_results_alone_and_without_a_status():
    history = [*TOOL_HISTORY[:2], build_tool_result("c1", "No.", isError=True)]

    body = build_provider_body(LLAMA, messages=[*history, build_user_message("And?")])

    assert [message["content"] for message in body["messages"][2:]] == [
        [{"toolResult": {"toolUseId": "c1", "content": [{"text": "Error: No."}]}}],
        [{"text": RESULT_SEPARATOR_TEXT}],
        [{"text": "And?"}],
    ]


def test_media_that_a_result_cannot_hold_follows_it():
    body = build_provider_body(
        NOVA, messages=[*TOOL_HISTORY[:2], build_tool_result("c1", PDF)], cache="none"
    )

    assert list_block_types(body)[-1] == ["toolResult", "text", "document"]


def test_documents_get_valid_distinct_names_and_a_text():
    files = [PDF | {"name": name} for name in ("Q3  report.pdf", "Q3 report_pdf", "報告", None)]

    content = build_provider_body(NOVA, messages=[build_user_message(*files)])["messages"][0][
        "content"
    ]

    assert [block["document"]["name"] for block in content[:-1]] == [
        "Q3 report pdf",
        "Q3 report pdf (2)",
        "Document 3",
        "Document 4",
    ]


def test_a_cache_point_never_follows_a_text_document():
    body = build_provider_body(
        CONVERSE, messages=[build_user_message("Read.", NOTES)], cache="long"
    )

    assert list_block_types(body) == [["text", "cachePoint", "document"]]
    assert body["messages"][0]["content"][1]["cachePoint"]["ttl"] == "1h"


def test_only_some_models_get_cache_points():
    nova = prepare_request(NOVA, messages=TOOL_HISTORY, tools=[WEATHER_TOOL], cache="long")

    assert nova.body["messages"][0]["content"] == [{"text": "Go."}, CACHE_POINT]
    assert str(nova.body).count("cachePoint") == len(nova.warnings) == 1
    assert "cachePoint" not in build_provider_json(LLAMA, messages=TOOL_HISTORY)
    assert "cachePoint" not in build_provider_json(CONVERSE, messages=TOOL_HISTORY, cache="none")


@pytest.mark.parametrize(
    ("kind", "mime_type", "expected"),
    [("video", "video/3gpp", "three_gp"), ("audio", "audio/mpeg", "mp3")],
)
def test_audio_and_video_have_a_format(kind, mime_type, expected):
    media = {"type": kind, "mimeType": mime_type, "data": "QUJD"}

    body = build_provider_body("converse/amazon.nova-2-omni", messages=[build_user_message(media)])

    assert body["messages"][0]["content"] == [
        {kind: {"format": expected, "source": {"bytes": "QUJD"}}}
    ]


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        ({"type": "image", "mimeType": "image/png", "url": "https://a.example/"}, "by `url`"),
        ({"type": "image", "mimeType": "image/heic", "data": "QUJD"}, "Convert it to"),
        ({"type": "video", "mimeType": "video/ogg", "data": "QUJD"}, "video/mp4"),
        ({"type": "audio", "mimeType": "audio/wav", "data": "QUJD"}, "takes no audio"),
    ],
)
def test_unsupported_media_is_rejected(fields, expected_text):
    assert expected_text in get_rejection_message(NOVA, messages=[build_user_message(fields)])


def test_only_nova_has_provider_tools():
    tools = [{"type": "webSearch"}, {"type": "codeExecution"}]

    assert build_provider_body(NOVA, providerTools=tools)["toolConfig"]["tools"] == [
        {"systemTool": {"name": "nova_grounding"}},
        {"systemTool": {"name": "nova_code_interpreter"}},
    ]
    assert "no such tool" in get_rejection_message(CONVERSE, providerTools=tools)


def test_a_search_is_replayed_to_its_model_and_is_text_for_any_other(replay):
    message = generate_message(replay, "bedrock-converse", SEARCH_FRAMES, NOVA)
    history = [build_user_message("Go."), message, build_user_message("And?")]

    body = build_provider_body(NOVA, messages=history, providerTools=[{"type": "webSearch"}])

    call = {"toolUseId": "s1", "name": "nova_grounding", "type": "server_tool_use"}
    assert body["messages"][1]["content"][0] == {"toolUse": call | {"input": {"query": "東京"}}}
    assert list_block_types(body)[1] == ["toolUse", "toolResult", "text"]
    for model in (NOVA, *ONE_MODEL_PER_API):
        body_text = build_provider_json(model, messages=history)
        assert "東京は晴れ🌞" in body_text
        assert "nova_grounding" not in body_text


def test_citations_are_replayed_while_their_document_is_present():
    cited = {"type": "text", "text": "30 days.", "signature": json.dumps([DOCUMENT_CITATION])}
    later = [build_assistant_message(CONVERSE, cited, " ", "Yes."), build_user_message("And?")]

    first, assistant_turn, _ = build_provider_body(
        CONVERSE, messages=[build_user_message(NOTES | {"citations": True}, "Read."), *later]
    )["messages"]
    without_document = build_provider_body(CONVERSE, messages=[build_user_message("Hi."), *later])

    assert first["content"][0]["document"]["source"] == {"text": "# Notes"}
    assert assistant_turn["content"] == [
        {
            "citationsContent": {
                "content": [{"text": "30 days. "}],
                "citations": [DOCUMENT_CITATION],
            }
        },
        {"text": "Yes."},
    ]
    assert without_document["messages"][1]["content"][0] == {"text": "30 days. "}


def test_citations_are_enabled_on_every_document_and_exclude_a_schema():
    history = [build_user_message(PDF | {"citations": True}, NOTES)]

    content = build_provider_body(CONVERSE, messages=history)["messages"][0]["content"]

    assert [block["document"]["citations"] for block in content[:2]] == [{"enabled": True}] * 2
    assert "cites a document" in get_rejection_message(
        CONVERSE, messages=history, outputSchema=WEATHER_TOOL["parameters"]
    )
    assert "`citations` was dropped" in prepare_request(NOVA, messages=history).warnings[0]


def test_a_forged_signature_cannot_name_an_s3_object():
    image = {"image": {"format": "png", "source": {"s3Location": {"uri": "s3://private/a"}}}}
    call = {"toolUseId": "s1", "name": "nova_grounding", "type": "server_tool_use", "input": {}}
    blocks = [
        {"type": "providerData", "name": "x", "signature": json.dumps(image)},
        {
            "type": "providerData",
            "name": "x",
            "signature": json.dumps({"type": "image", "value": image["image"]}),
        },
        {"type": "providerData", "name": "x", "signature": "{"},
        {
            "type": "providerToolCall",
            "id": "s1",
            "name": "webSearch",
            "arguments": {},
            "signature": json.dumps({"toolUse": call, **image}),
        },
        {
            "type": "providerToolResult",
            "toolCallId": "s1",
            "name": "webSearch",
            "signature": json.dumps({"toolResult": {"toolUseId": "s1", "content": [image]}}),
        },
    ]
    history = [build_user_message("Go."), build_assistant_message(NOVA, *blocks, "Hi.")]

    body = build_provider_json(
        NOVA, messages=[*history, build_user_message("And?")], providerTools=[{"type": "webSearch"}]
    )

    assert "s3://" not in body
