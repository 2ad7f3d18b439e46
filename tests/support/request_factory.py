"""Builds targets and conversations, and prepares requests whose bodies the SDKs' types accept."""

import base64

import msgspec
import pytest

from streamweir.common.errors import GatewayError
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.models.hosts import HOSTS, Host
from streamweir.providers.provider import Provider, Target
from streamweir.settings import Settings
from streamweir.stream import StreamRequest
from tests.support.sdk_types import check_body

CLAUDE = "anthropic/claude-sonnet-5-6"
GPT = "openai/gpt-6-sol"
GEMINI = "gemini/gemini-3.8-flash"
CHAT = "openrouter/qwen/qwen3.8-27b"
ONE_MODEL_PER_API = (CLAUDE, GPT, GEMINI, CHAT)

PROVIDERS = {
    **{name: Provider(name, host.api, "http://127.0.0.1", host) for name, host in HOSTS.items()},
    **{
        name: Provider(name, api, "http://127.0.0.1", host or Host(api))
        for name, api, host in [
            ("messages", "anthropic-messages", None),
            ("responses", "openai-responses", None),
            ("chat", "openai-chat", None),
            ("genai", "google-generative-ai", None),
            ("demo", "anthropic-messages", None),
            ("openai-on-chat", "openai-chat", HOSTS["openai"]),
        ]
    },
}
_TRANSLATOR = Translator(Settings())


def encode_base64(data):
    return base64.b64encode(data).decode()


IMAGE = {"type": "image", "mimeType": "image/png", "data": encode_base64(b"png bytes")}
PDF = {"type": "document", "mimeType": "application/pdf", "data": encode_base64(b"%PDF-1.7")}
WEATHER_TOOL = {
    "name": "weather",
    "description": "Today's weather.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def build_target(model):
    provider, _, name = model.partition("/")
    return Target(PROVIDERS[provider], name)


def prepare_request(model, *, settings=None, without_thinking=False, checked=True, **fields):
    if "messages" not in fields:
        fields.setdefault("prompt", "Hello.")
    request = StreamRequest.model_validate({"model": model, **fields})
    translator = Translator(Settings.model_validate(settings)) if settings else _TRANSLATOR
    prepared = translator.prepare(request, build_target(model), without_thinking=without_thinking)
    if checked:
        check_body(build_target(model), prepared.body)
    return prepared


def build_provider_body(model, **fields):
    return prepare_request(model, **fields).body


def build_provider_json(model, **fields):
    return msgspec.json.encode(build_provider_body(model, **fields)).decode()


def get_rejection_message(model, *, code="invalid_request", **fields):
    with pytest.raises(GatewayError) as raised:
        prepare_request(model, **fields)
    assert raised.value.info.code == code
    return raised.value.info.message


def build_user_message(*content):
    return {"role": "user", "content": [_block(one) for one in content]}


def build_assistant_message(model, *content, **fields):
    """An assistant message as `model` gave it, or with None, as a caller wrote it."""
    if model:
        provider, name = build_target(model)
        fields |= {"provider": provider.name, "api": provider.api, "model": name}
    return {"role": "assistant", "content": [_block(one) for one in content], **fields}


def build_thinking_block(text, signature=None, **fields):
    return {"type": "thinking", "thinking": text, "signature": signature, **fields}


def build_tool_call(call_id, name="weather", **fields):
    return {"type": "toolCall", "id": call_id, "name": name, "arguments": {}, **fields}


def build_tool_result(call_id, *content, **fields):
    return {**build_user_message(*content), "role": "toolResult", "toolCallId": call_id, **fields}


def _block(content):
    return {"type": "text", "text": content} if isinstance(content, str) else content
