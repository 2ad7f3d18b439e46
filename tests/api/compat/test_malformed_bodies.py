"""A value of the wrong type, anywhere in a body, is never an internal error."""

import pytest

from tests.support import mixed_turns
from tests.support.json_variants import iterate_variants
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.response_builders import TextSpec, build_stream_body

API = "google-generative-ai"
REPLACEMENTS = (None, 5, "sw1.x", [], {}, [[5]])
SCHEMA = {"type": "OBJECT", "properties": {"a": {"type": "ARRAY", "items": {}, "minItems": "1"}}}
IMAGE = {"mimeType": "image/png", "data": mixed_turns.IMAGE_DATA}
GEMINI_RESULT = {"name": "weather", "response": {"output": "a"}, "parts": [{"inlineData": IMAGE}]}
GEMINI_BODY = {
    "systemInstruction": {"parts": [{"text": "a"}]},
    "contents": [
        {"role": "user", "parts": [{"fileData": {"fileUri": "https://a.example/a.png"}}]},
        {"role": "model", "parts": mixed_turns.GEMINI_PARTS},
        {"role": "user", "parts": [{"functionResponse": GEMINI_RESULT}]},
    ],
    "tools": [{"functionDeclarations": [{"name": "f", "parameters": SCHEMA}]}, {"urlContext": {}}],
    "toolConfig": {"functionCallingConfig": {"mode": "ANY", "allowedFunctionNames": ["f"]}},
    "generationConfig": {"maxOutputTokens": 9, "thinkingConfig": {"thinkingLevel": "LOW"}},
}
AG_UI_CALL = {"id": "c", "function": {"name": "f", "arguments": "{}"}, "encryptedValue": "a"}
AG_UI_BODY = {
    "threadId": "t",
    "runId": "r",
    "messages": [
        {"role": "user", "content": [{"type": "binary", **IMAGE}]},
        {"role": "reasoning", "content": "a", "encryptedValue": "a"},
        {"role": "assistant", "content": "a", "toolCalls": [AG_UI_CALL], "metadata": {"file": {}}},
        {"role": "tool", "id": "a", "toolCallId": "c", "content": "a", "encryptedValue": "a"},
    ],
    "tools": [{"name": "f", "parameters": {}}],
    "context": [{"description": "a", "value": "b"}],
    "forwardedProps": {"model": "gemini/malformed", "fallbacks": ["demo/echo"]},
}
PI_CALL = {"type": "toolCall", "id": "c", "name": "f", "arguments": {}, "thoughtSignature": "a"}
PI_BODY = {
    "model": {"provider": "gemini", "id": "malformed", "cost": {"input": 1}},
    "context": {
        "messages": [
            {"role": "system", "sections": {"a": "b"}, "toolsAdded": [{"name": "f"}]},
            {"role": "user", "content": [{"type": "image", **IMAGE}]},
            {"role": "assistant", "content": [PI_CALL, {"type": "thinking", "thinking": "a"}]},
            {"role": "toolResult", "toolCallId": "c", "content": [{"type": "text", "text": "a"}]},
        ]
    },
    "options": {
        "reasoning": "low",
        "thinkingBudgets": {"low": 2000},
        "samplingParams": {"top_p": 1},
        "metadata": {"streamweir": {"maxTokens": 9}},
    },
}


@pytest.fixture(scope="module")
def server(start_module_gateway, upstream):
    upstream.add_script(build_stream_body(API, TextSpec("Hi.")), api=API, name="malformed")
    provider = f'[providers.gemini]\nbase_url = "{upstream.url}"\napi_key_env = "UPSTREAM_KEY"\n'
    prices = '[prices."*/malformed"]\ninput = 1\noutput = 1\n'
    key = build_key_toml("app", usd_per_day=1000, provider_tools=["webFetch"])
    return start_module_gateway(provider + prices + key)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (f"/v1/models/{API}/malformed:generateContent", GEMINI_BODY),
        ("/v1/models/gemini/malformed:streamGenerateContent", GEMINI_BODY),
        ("/v1/ag-ui", AG_UI_BODY),
        ("/api/stream", PI_BODY),
    ],
    ids=["gemini", "gemini-passthrough", "ag-ui", "pi"],
)
def test_wrong_type_is_served_or_rejected(server, path, body):
    def post_body(variant):
        return server.http.post(path, json=variant, headers=build_auth_headers("app"))

    assert post_body(body).status_code == 200
    for _, variant in iterate_variants(body, lambda: REPLACEMENTS):
        response = post_body(variant)
        assert response.status_code in (200, 400, 403, 404), variant
        assert "failed unexpectedly" not in response.text, variant
