"""Translates a `streamProxy` request, of pi 0.7x or 1.x, to a native request."""

from functools import partial
from typing import Any, Final, Literal

from msgspec import field
from starlette.requests import Request

from streamweir.api.compat.native_options import parse_body_options
from streamweir.api.compat.pi.response import PiResponseEncoder, TokenRates
from streamweir.api.compat.request_builder import Content, RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    Effort,
    Name,
    RequestStruct,
    build_media_block,
    build_unsupported_type_error,
    require_field,
    validate_body,
)
from streamweir.api.compat.signature_envelope import (
    SignatureEnvelope,
    SignatureOrigin,
    find_signature_envelope,
    is_signature_envelope,
)
from streamweir.api.dependencies import get_gateway
from streamweir.stream.wire import JsonObject

# Used if the gateway has no provider of that name. `streamweir` selects an alias.
_MODEL_PREFIXES: Final = {"google": "gemini/", "streamweir": ""}


class _Model(RequestStruct):
    provider: Name
    id: Name
    reasoning: bool | None = None
    cost: TokenRates | None = None


class _Block(RequestStruct, rename="camel"):
    type: str
    text: str = ""
    text_signature: str | None = None
    thinking: str = ""
    thinking_signature: str | None = None
    redacted: bool | None = None
    id: str = ""
    name: str | None = None
    arguments: JsonObject | None = None
    thought_signature: str | None = None
    data: str | None = None
    mime_type: str = ""


class _Tool(RequestStruct, rename="camel"):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    constrained_sampling: JsonObject | bool | None = None


class _Message(RequestStruct, rename="camel"):
    role: Literal["system", "user", "assistant", "toolResult"]
    content: str | list[_Block] | None = None
    provider: str = ""
    api: str = ""
    model: str = ""
    stop_reason: str | None = None
    tool_call_id: str | None = None
    is_error: bool | None = None
    sections: dict[str, str | None] | None = None
    tools_added: list[_Tool] | None = None
    tools_removed: list[_Tool] | None = None


class _Context(RequestStruct, rename="camel"):
    messages: list[_Message]
    # pi 1.x sends these two in system messages instead.
    system_prompt: str | None = None
    tools: list[_Tool] | None = None


class _Metadata(RequestStruct):
    streamweir: JsonObject | None = None


class _Options(RequestStruct, rename="camel"):
    # Validated as native options.
    temperature: Any = None
    max_tokens: Any = None
    cache_retention: Any = None
    reasoning: Literal["off", Effort] | None = None
    thinking_budgets: dict[str, int | None] | None = None
    sampling_params: JsonObject | None = None
    metadata: _Metadata | None = None


class _ModelField(RequestStruct):
    model: _Model


class _RequestBody(_ModelField):
    context: _Context
    options: _Options = field(default_factory=_Options)


def parse_model_name(request: Request, values: JsonObject, builder: RequestBuilder) -> None:
    """The model's `baseUrl` and `headers` are never read: only the operator chooses a host."""
    model = validate_body(values, _ModelField, {}).model
    prefix = f"{model.provider}/"
    if model.provider not in get_gateway(request).snapshot.router.providers:
        prefix = _MODEL_PREFIXES.get(model.provider, prefix)
    builder.fields["model"] = prefix + model.id


def parse_pi_request(values: JsonObject, builder: RequestBuilder) -> tuple[PiResponseEncoder, bool]:
    body = validate_body(values, _RequestBody, {})
    context = body.context
    _parse_options(builder, body.options, body.model)
    if context.system_prompt:
        builder.add_system_message(context.system_prompt)
    _add_tools(builder, context.tools)
    parse_message = partial(_parse_message, builder, context.messages)
    parse_items("context.messages", context.messages, parse_message)
    # Only the two versions' handling of tool calls differs.
    is_version_0 = context.tools is not None
    return PiResponseEncoder(builder.fields["model"], body.model.cost, is_version_0), True


def _parse_options(builder: RequestBuilder, options: _Options, model: _Model) -> None:
    sampling_fields = dict(options.sampling_params or {})
    native_options = {
        "temperature": sampling_fields.pop("temperature", options.temperature),
        "topP": sampling_fields.pop("top_p", None),
        "maxTokens": options.max_tokens,
        "cache": options.cache_retention or "short",
    }
    if options.metadata and options.metadata.streamweir:
        native_options |= options.metadata.streamweir
    # pi omits `reasoning` to turn it off.
    builder.set_reasoning_effort(options.reasoning or ("off" if model.reasoning else None))
    if "reasoning" in native_options:
        builder.fields.pop("reasoning", None)
    elif budget := (options.thinking_budgets or {}).get(options.reasoning or ""):
        builder.set_reasoning_budget(budget)
        builder.set_reasoning_effort(options.reasoning)
    parse_body_options(native_options, builder, "`options.metadata.streamweir`")
    builder.compat_options.passthrough_apis = ("openai-chat", "openai-responses")
    builder.compat_options.passthrough_fields = sampling_fields


def _add_tools(builder: RequestBuilder, tools: list[_Tool] | None) -> None:
    for tool in tools or ():
        sampling = tool.constrained_sampling
        is_strict = isinstance(sampling, dict) and sampling.get("type") == "json_schema"
        builder.add_tool(tool.name, tool.description, tool.parameters, is_strict or None)


def _parse_message(builder: RequestBuilder, messages: list[_Message], message: _Message) -> None:
    content = message.content or ""
    if message.role == "toolResult":
        call_id = require_field(message.tool_call_id, "toolCallId")
        builder.add_tool_result(call_id, _parse_input_content(content), message.is_error)
    elif message.role == "user":
        builder.add_user_message(_parse_input_content(content))
    elif message.role == "system":
        _parse_system_message(builder, message, is_first=message is messages[0])
    elif isinstance(content, str):
        builder.add_assistant_text(content)
    # A failed response holds partly parsed calls. pi's own providers omit it too.
    elif message.stop_reason not in ("error", "aborted"):
        _parse_assistant_blocks(builder, message, content)


def _parse_system_message(builder: RequestBuilder, message: _Message, is_first: bool) -> None:
    content = message.content or ""
    texts = [content if isinstance(content, str) else "\n".join(block.text for block in content)]
    for name, text in (message.sections or {}).items():
        if is_first:
            texts.append(text or "")
        elif text is None:
            texts.append(f"The system prompt's section {name!r} no longer applies.")
        else:
            texts.append(f"The system prompt's section {name!r} is now:\n\n{text}")
    if text := "\n\n".join(filter(None, texts)):
        builder.add_system_message(text)
    for tool in message.tools_removed or ():
        builder.tools.pop(tool.name, None)
    _add_tools(builder, message.tools_added)


def _parse_assistant_blocks(
    builder: RequestBuilder, message: _Message, blocks: list[_Block]
) -> None:
    for index, block in enumerate(blocks):
        if block.type == "text":
            builder.add_assistant_text(block.text, find_signature_envelope(block.text_signature))
        elif block.type == "toolCall":
            envelope = find_signature_envelope(block.thought_signature)
            # For pi 0.7x, an empty thinking block after the call carries its signature.
            if index + 1 < len(blocks) and blocks[index + 1].thinking_signature:
                next_envelope = find_signature_envelope(blocks[index + 1].thinking_signature)
                if next_envelope and next_envelope.kind == "toolCall":
                    envelope = next_envelope
            name = require_field(block.name, "name")
            builder.add_tool_call(block.id, name, block.arguments or {}, envelope)
        else:
            envelope = _parse_thinking_signature(message, block)
            if envelope and envelope.kind != "toolCall":
                builder.add_thinking(block.thinking, envelope)


def _parse_thinking_signature(message: _Message, block: _Block) -> SignatureEnvelope | None:
    token = block.thinking_signature
    # In a history that pi made without the gateway, only this API's signatures are unwrapped.
    if token and message.api == "anthropic-messages" and not is_signature_envelope(token):
        origin = SignatureOrigin(message.provider, message.api, message.model)
        return SignatureEnvelope(
            origin, "redacted" if block.redacted else "thinking", (0, 0), token
        )
    return find_signature_envelope(token)


def _parse_input_content(content: str | list[_Block]) -> Content:
    if isinstance(content, str):
        return content
    if len(content) == 1 and content[0].type == "text":
        return content[0].text
    return list(map(_parse_input_block, content))


def _parse_input_block(block: _Block) -> JsonObject:
    if block.type == "text":
        return {"type": "text", "text": block.text}
    if block.type == "image":
        return build_media_block("image", require_field(block.data, "data"), None, block.mime_type)
    raise build_unsupported_type_error("A block", block.type, "Send text and images.")
