"""`providerTools`, audio, video and replayed parts on Gemini and Chat Completions."""

import dataclasses
import json

import pytest

from streamweir.providers.encoding.translator import Translator
from streamweir.settings import Settings
from streamweir.stream import StreamRequest
from tests.providers.encoding.test_provider_tools import CODE, FETCH, IMAGES, SEARCH
from tests.support import cited_responses
from tests.support.request_factory import (
    CHAT,
    GEMINI,
    WEATHER_TOOL,
    build_assistant_message,
    build_provider_body,
    build_target,
    build_user_message,
    encode_base64,
    get_rejection_message,
    prepare_request,
)

ALLOWED, BLOCKED = {"allowedDomains": ["a.example"]}, {"blockedDomains": ["b.example"]}
AUDIO = {"type": "audio", "mimeType": "audio/mpeg", "data": encode_base64(b"some sound")}
VIDEO = {"type": "video", "mimeType": "video/mp4", "url": "https://a.example/a.mp4"}


def build_unchecked_body(model, **fields):
    """For the extensions of a host, which OpenAI's SDK types lack."""
    return prepare_request(model, checked=False, **fields).body


def test_gemini_declares_its_built_in_tools():
    body = build_provider_body(GEMINI, providerTools=[SEARCH, FETCH, CODE])

    assert body["tools"] == [{"googleSearch": {}}, {"urlContext": {}}, {"codeExecution": {}}]
    assert "toolConfig" not in body


def test_gemini_combines_functions_with_built_in_tools_and_defers_none():
    tools = [WEATHER_TOOL | {"deferred": True}]

    body = build_provider_body(GEMINI, providerTools=[SEARCH], tools=tools)

    assert body["tools"] == [
        *build_provider_body(GEMINI, tools=[WEATHER_TOOL])["tools"],
        {"googleSearch": {}},
    ]
    assert body["toolConfig"] == {
        "functionCallingConfig": {"mode": "VALIDATED"},
        "includeServerSideToolInvocations": True,
    }


def test_vertex_excludes_domains_and_takes_no_visible_calls():
    target = build_target(GEMINI)
    target = target._replace(provider=dataclasses.replace(target.provider, signer=object()))
    fields = {"providerTools": [SEARCH | BLOCKED], "tools": [WEATHER_TOOL]}
    request = StreamRequest.model_validate({"model": GEMINI, "prompt": "Hello.", **fields})

    body = Translator(Settings()).prepare(request, target).body

    assert body["tools"][1] == {"googleSearch": {"excludeDomains": ["b.example"]}}
    assert "toolConfig" not in body


def test_gemini_image_model_is_asked_for_images():
    body = build_provider_body("gemini/gemini-3.1-flash-image", providerTools=[IMAGES])

    assert body["generationConfig"]["responseModalities"] == ["TEXT", "IMAGE"]
    assert "tools" not in body


@pytest.mark.parametrize("model", [GEMINI, CHAT, "openai-on-chat/gpt-5-search-api"])
def test_tool_choice_none_omits_provider_tools(model):
    body = build_provider_body(model, providerTools=[SEARCH], toolChoice="none")

    assert body == build_provider_body(model)


@pytest.mark.parametrize(
    ("model", "tool", "expected"),
    [
        ("openai-on-chat/gpt-5-search-api", SEARCH, {"web_search_options": {}}),
        ("perplexity/sonar", SEARCH, {}),
        ("perplexity/sonar", SEARCH | ALLOWED, {"search_domain_filter": ["a.example"]}),
        ("perplexity/sonar", SEARCH | BLOCKED, {"search_domain_filter": ["-b.example"]}),
        ("groq/groq/compound", CODE, {}),
        (
            "groq/groq/compound",
            SEARCH | BLOCKED,
            {"search_settings": {"exclude_domains": ["b.example"]}},
        ),
        ("openrouter/google/gemini-3.1-flash-image", IMAGES, {"modalities": ["image", "text"]}),
        (
            "openrouter/openai/gpt-6-sol",
            IMAGES,
            {"tools": [{"type": "openrouter:image_generation"}]},
        ),
    ],
)
def test_chat_host_gets_its_own_form_of_a_tool(model, tool, expected):
    assert (
        build_unchecked_body(model, providerTools=[tool]) == build_unchecked_body(model) | expected
    )


def test_openrouter_server_tools_follow_the_functions():
    provider_tools = [SEARCH | BLOCKED | {"maxUses": 2}, FETCH | BLOCKED]

    body = build_unchecked_body(CHAT, providerTools=provider_tools, tools=[WEATHER_TOOL])

    assert body["tools"] == [
        *build_provider_body(CHAT, tools=[WEATHER_TOOL])["tools"],
        {
            "type": "openrouter:web_search",
            "parameters": {"max_uses": 2, "excluded_domains": ["b.example"]},
        },
        {"type": "openrouter:web_fetch", "parameters": {"blocked_domains": ["b.example"]}},
    ]


@pytest.mark.parametrize(
    ("model", "fields"),
    [
        (GEMINI, {"providerTools": [SEARCH | ALLOWED]}),
        (GEMINI, {"providerTools": [SEARCH | BLOCKED]}),
        (GEMINI, {"providerTools": [IMAGES]}),
        ("gemini/gemini-2.5-flash", {"providerTools": [SEARCH], "tools": [WEATHER_TOOL]}),
        ("openai-on-chat/gpt-6-sol", {"providerTools": [SEARCH]}),
        ("openai-on-chat/gpt-5-search-api", {"providerTools": [SEARCH | ALLOWED]}),
        ("chat/some-model", {"providerTools": [SEARCH]}),
        (CHAT, {"providerTools": [CODE]}),
        ("groq/openai/gpt-oss-20b", {"providerTools": [SEARCH]}),
        ("groq/groq/compound", {"providerTools": [FETCH | ALLOWED]}),
        ("perplexity/sonar", {"providerTools": [SEARCH | ALLOWED | BLOCKED]}),
    ],
)
def test_tool_that_the_target_cannot_enforce_is_rejected_by_name(model, fields):
    assert fields["providerTools"][0]["type"] in get_rejection_message(model, **fields)


def test_audio_and_video_use_each_apis_parts():
    messages = [build_user_message(AUDIO, VIDEO)]

    assert build_provider_body(GEMINI, messages=messages)["contents"][0]["parts"] == [
        {"inlineData": {"mimeType": "audio/mpeg", "data": AUDIO["data"]}},
        {"fileData": {"mimeType": "video/mp4", "fileUri": VIDEO["url"]}},
    ]
    assert build_unchecked_body(CHAT, messages=messages)["messages"][0]["content"] == [
        {"type": "input_audio", "input_audio": {"data": AUDIO["data"], "format": "mp3"}},
        {"type": "video_url", "video_url": {"url": VIDEO["url"]}},
    ]
    assert build_provider_body("openai-on-chat/gpt-audio", messages=[build_user_message(AUDIO)])
    assert "video" in get_rejection_message("chat/some-model", messages=messages)


def build_next_gemini_parts(blocks):
    messages = [build_user_message("Hello."), build_assistant_message(GEMINI, *blocks)]
    body = build_unchecked_body(GEMINI, messages=messages, prompt="Go on.")
    return body["contents"][1]["parts"]


def test_gemini_parts_are_replayed_exactly_without_grounding_or_media_processing(gateway, upstream):
    parts = [
        {"text": "Plan.", "thought": True},
        cited_responses.SEARCH_CALL_PART,
        cited_responses.SEARCH_RESULT_PART,
        cited_responses.CODE_PART,
        cited_responses.CODE_RESULT_PART,
        {"hologram": {"a": 1}, "thoughtSignature": "aG9sbw=="},
        cited_responses.IMAGE_PART | {"thought": True},
        cited_responses.IMAGE_PART,
        {"fileData": {"mimeType": "video/mp4", "fileUri": "gs://a/b"}, "thoughtSignature": "Zg=="},
        {"text": "晴れ", "thoughtSignature": "dGV4dA=="},
    ]
    video_parts = [
        {field: {"toolType": "MEDIA_PROCESSING", "id": "m1"}, "thoughtSignature": "bQ=="}
        for field in ("toolCall", "toolResponse")
    ]
    url_context = {"urlMetadata": [{"retrievedUrl": "https://a.example/"}]}
    body = cited_responses.encode_gemini_ending(
        *video_parts, *parts, urlContextMetadata=url_context
    )
    script = upstream.add_script(body, api=cited_responses.GEMINI)
    message = gateway.fetch_events(script.model)[-1]["message"]

    gateway.fetch_events(script.model, messages=[build_user_message("Hi."), message], prompt="Go.")

    assert script.requests[1].body["contents"][1] == {"role": "model", "parts": parts}


@pytest.mark.parametrize(
    "signature",
    [
        "not JSON",
        "[1]",
        "{}",
        '{"a":' * 5000,
        json.dumps({"type": "part", "part": {"file_data": {"fileUri": "files/1"}}}) + "0" * 32,
        json.dumps({"part": {"functionResponse": {"name": "weather"}}, "type": "part"}),
    ],
    ids=lambda signature: signature[:20],
)
def test_forged_gemini_signature_is_omitted(signature):
    blocks = ["Hi.", {"type": "providerData", "name": "part", "signature": signature}]

    assert build_next_gemini_parts(blocks) == [{"text": "Hi."}]


def test_forged_gemini_part_keeps_only_the_fields_that_any_client_may_send():
    file = {"fileData": {"fileUri": "gs://a/b"}}
    part = {"toolResponse": {"id": "a", "parts": [file]}, **file}
    signature = json.dumps({"type": "part", "part": part})

    parts = build_next_gemini_parts([{"type": "providerData", "name": "a", "signature": signature}])

    assert parts == [{"toolResponse": {"id": "a"}}]
