"""Translates a Chat Completions request to a native request."""

from collections.abc import Iterator
from functools import partial
from itertools import groupby
from typing import Any, Final, Literal

from streamweir.api.compat.openai_chat.response import ChatResponseEncoder
from streamweir.api.compat.openai_common import (
    Grammar,
    InputAudio,
    OpenAIBody,
    ReasoningOptions,
    ResponseFormat,
    ToolMode,
    add_custom_tool,
    build_audio_block,
    parse_openai_options,
    restrict_tools,
)
from streamweir.api.compat.request_builder import Content, RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    NO_LOGPROBS_MESSAGE,
    NO_MODERATION_MESSAGE,
    CacheableStruct,
    Effort,
    Name,
    RequestStruct,
    TokenLimit,
    UnsupportedField,
    build_media_block,
    build_unsupported_error,
    build_unsupported_type_error,
    normalize_stop_sequences,
    parse_call_arguments,
    require_field,
)
from streamweir.api.compat.signature_envelope import SignatureEnvelope, is_signature_envelope
from streamweir.providers.adapters.openai_chat.reasoning import get_detail_text
from streamweir.settings.catalog import ModelRules
from streamweir.stream.json_codec import dumps
from streamweir.stream.wire import JsonObject

_NO_AUDIO_MESSAGE: Final = "The gateway does not generate audio."
_SEARCH_OPTIONS: Final = ("search_context_size", "user_location")
_SEARCH_TOOL_TYPES: Final = ("web_search", "openrouter:web_search")
_USE_TOOLS_MESSAGE: Final = "Use `tools`, `tool_choice` and `tool_calls`."
_UNSUPPORTED_FIELDS: Final = {
    "n": UnsupportedField("Request one choice at a time.", (1,)),
    "audio": UnsupportedField(_NO_AUDIO_MESSAGE),
    "functions": UnsupportedField(_USE_TOOLS_MESSAGE, ([],)),
    "function_call": UnsupportedField(_USE_TOOLS_MESSAGE, ("auto", "none")),
    "logprobs": UnsupportedField(NO_LOGPROBS_MESSAGE, (False,)),
    "moderation": UnsupportedField(NO_MODERATION_MESSAGE),
}


class _ImageUrl(RequestStruct):
    url: str
    detail: str | None = None


class _File(RequestStruct):
    file_data: str | None = None
    filename: str | None = None


class _Part(CacheableStruct, kw_only=True):
    type: str
    text: str | None = None
    refusal: str | None = None
    image_url: _ImageUrl | str | None = None
    video_url: _ImageUrl | str | None = None
    input_audio: InputAudio | None = None
    file: _File | None = None


class _FunctionCall(RequestStruct):
    name: str
    arguments: str | JsonObject | None = None


class _GoogleContent(RequestStruct):
    thought_signature: str | None = None


class _ExtraContent(RequestStruct):
    google: _GoogleContent | None = None


class _CustomCall(RequestStruct):
    name: str
    input: str | None = None


class _ToolCall(CacheableStruct):
    function: _FunctionCall | None = None
    custom: _CustomCall | None = None
    id: str | None = None
    extra_content: _ExtraContent | None = None


class _Message(CacheableStruct, kw_only=True):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    refusal: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    reasoning_details: list[JsonObject] | None = None
    images: list[_Part] | None = None
    audio: Any = None
    function_call: Any = None


class _Function(CacheableStruct, kw_only=True):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool | None = None


class _CustomFormat(Grammar):
    # Clients that also call the Responses API put the grammar's fields one level up.
    grammar: Grammar | None = None


class _CustomTool(CacheableStruct, kw_only=True):
    name: Name
    description: str | None = None
    format: _CustomFormat | None = None


class _Tool(CacheableStruct):
    type: str = "function"
    function: _Function | None = None
    custom: _CustomTool | None = None


class _AllowedTools(RequestStruct):
    mode: ToolMode
    tools: list[_Tool]


class _ToolChoice(_Tool):
    allowed_tools: _AllowedTools | None = None


class _StreamOptions(RequestStruct):
    include_usage: bool | None = None


class _RequestBody(OpenAIBody, kw_only=True):
    messages: list[_Message]
    tools: list[_Tool] | None = None
    tool_choice: ToolMode | _ToolChoice | None = None
    max_tokens: TokenLimit | None = None
    max_completion_tokens: TokenLimit | None = None
    stop: str | list[str] | None = None
    reasoning_effort: Effort | None = None
    response_format: ResponseFormat | None = None
    stream_options: _StreamOptions | None = None
    modalities: list[str] | None = None
    web_search_options: JsonObject | None = None


def parse_chat_request(
    values: JsonObject, builder: RequestBuilder
) -> tuple[ChatResponseEncoder, bool]:
    body = builder.parse_common_fields(
        values, _RequestBody, _UNSUPPORTED_FIELDS, ("openai-chat", "openai-responses")
    )
    parse_openai_options(builder, values, body, body.response_format, body.reasoning_effort)
    builder.forward_unknown_fields(values, "reasoning", *ReasoningOptions.__struct_fields__)
    builder.fields["maxTokens"] = body.max_completion_tokens or body.max_tokens
    builder.fields["stop"] = normalize_stop_sequences(body.stop)
    custom_tool_names: set[str] = set()
    parse_items("tools", body.tools or (), partial(_parse_tool, builder, custom_tool_names))
    _parse_provider_tools(builder, body)
    _parse_tool_choice(builder, body.tool_choice)
    parse_items("messages", body.messages, partial(_parse_message, builder))
    include_usage = bool(body.stream_options and body.stream_options.include_usage)
    return ChatResponseEncoder(body.model, include_usage, custom_tool_names), bool(body.stream)


def _parse_provider_tools(builder: RequestBuilder, body: _RequestBody) -> None:
    if not set(body.modalities or ()) <= {"text", "image"}:
        raise build_unsupported_error("This value of `modalities`", "Request text and images.")
    if "image" in (body.modalities or ()):
        builder.add_provider_tool("imageGeneration")
    if body.web_search_options is None:
        return
    builder.add_provider_tool("webSearch")
    if options := {
        name: value for name in _SEARCH_OPTIONS if (value := body.web_search_options.get(name))
    }:
        builder.warn_vendor_fields(options, "`web_search_options`")
        builder.compat_options.restore_vendor_form = partial(_restore_search_options, options)


def _restore_search_options(options: JsonObject, body: JsonObject, _: ModelRules) -> None:
    if "web_search_options" in body:
        body["web_search_options"] = body["web_search_options"] | options


def _get_definition(tool: _Tool) -> _Function | _CustomTool:
    if tool.type == "custom":
        return require_field(tool.custom, "custom")
    if tool.type != "function":
        raise build_unsupported_type_error(
            "A tool", tool.type, "This route serves function and custom tools."
        )
    return require_field(tool.function, "function")


def _parse_tool(builder: RequestBuilder, custom_tool_names: set[str], tool: _Tool) -> None:
    if tool.type in _SEARCH_TOOL_TYPES:
        builder.add_provider_tool("webSearch")
        return
    definition = _get_definition(tool)
    name = definition.name
    if isinstance(definition, _Function):
        builder.add_tool(name, definition.description, definition.parameters, definition.strict)
        custom_tool_names.discard(name)
    else:
        grammar = definition.format and (definition.format.grammar or definition.format)
        add_custom_tool(builder, name, definition.description, grammar)
        custom_tool_names.add(name)
    builder.add_cache_marker(definition, ("tool", name))
    builder.add_cache_marker(tool, ("tool", name))


def _parse_tool_choice(builder: RequestBuilder, choice: ToolMode | _ToolChoice | None) -> None:
    if not isinstance(choice, _ToolChoice):
        builder.fields["toolChoice"] = choice
    elif allowed := choice.allowed_tools:
        restrict_tools(
            builder, {_get_definition(tool).name for tool in allowed.tools}, allowed.mode
        )
    else:
        builder.fields["toolChoice"] = {"name": _get_definition(choice).name}


def _parse_message(builder: RequestBuilder, message: _Message) -> None:
    raw_content, role = message.content or message.refusal or "", message.role
    content: Content = (
        raw_content
        if isinstance(raw_content, str)
        else [_parse_part(builder, part) for part in raw_content]
    )
    if message.name and role != "tool":
        builder.warn_field_dropped("name", "a message")
    if role == "tool":
        builder.add_tool_result(require_field(message.tool_call_id, "tool_call_id"), content)
    elif role == "assistant":
        text = content if isinstance(content, str) else builder.join_text(content)
        _parse_assistant_message(builder, message, text)
    elif role == "user":
        builder.add_user_message(content)
    else:
        builder.add_system_message(content)
    if message.cache_control or message.prompt_cache_breakpoint:
        builder.add_last_block_cache_marker(message)


def _get_media_url(part: _Part) -> _ImageUrl:
    media = require_field(part.image_url or part.video_url, part.type[:64])
    return media if isinstance(media, _ImageUrl) else _ImageUrl(media)


def _parse_part(builder: RequestBuilder, part: _Part) -> JsonObject:
    if part.type in ("text", "refusal"):
        source = require_field(part.refusal or part.text, "text")
        block: JsonObject = {"type": "text", "text": source}
    elif part.type in ("image_url", "video_url"):
        media, kind = _get_media_url(part), part.type.removesuffix("_url")
        source, block = media.url, build_media_block(kind, media.url) | {"detail": media.detail}
    elif part.type == "input_audio":
        audio = require_field(part.input_audio, "input_audio")
        source, block = audio.data, build_audio_block(audio)
    elif part.type == "file":
        file = require_field(part.file, "file")
        if not file.file_data:
            raise build_unsupported_error("A file without `file_data`", NO_FILES_MESSAGE)
        source, block = file.file_data, build_media_block("document", file.file_data, file.filename)
    else:
        raise build_unsupported_type_error("A part", part.type, "Send text, media and files.")
    builder.add_content_cache_marker(part, source)
    return block


def _parse_assistant_message(builder: RequestBuilder, message: _Message, text: str) -> None:
    if message.audio:
        raise build_unsupported_error("`audio`", _NO_AUDIO_MESSAGE)
    if message.function_call:
        raise build_unsupported_error("`function_call`", _USE_TOOLS_MESSAGE)
    calls = message.tool_calls or []
    image_urls = (_get_media_url(image).url for image in message.images or ())
    if message.reasoning_details or message.reasoning_content or message.reasoning:
        text, calls = _restore_signed_blocks(builder, message, text, calls, image_urls)
    if text:
        builder.add_assistant_text(text)
    for url in image_urls:
        builder.add_assistant_file(url)
    for call in calls:
        _parse_tool_call(builder, call)


def _restore_signed_blocks(
    builder: RequestBuilder,
    message: _Message,
    text: str,
    calls: list[_ToolCall],
    image_urls: Iterator[str],
) -> tuple[str, list[_ToolCall]]:
    """Inserts each signed block at its recorded position. Returns the remaining text and calls."""
    text_offset = call_offset = 0
    for thinking, envelope in _parse_signed_blocks(builder, message):
        text_end, call_end = (
            max(envelope.position[0], text_offset),
            max(envelope.position[1], call_offset),
        )
        if envelope.kind != "text" and text[text_offset:text_end]:
            builder.add_assistant_text(text[text_offset:text_end])
        for call in calls[call_offset:call_end]:
            _parse_tool_call(builder, call)
        if envelope.kind == "text":
            builder.add_assistant_text(text[text_offset:text_end], envelope)
            builder.mark_text_cited()
        elif envelope.kind == "file" and (url := next(image_urls, None)):
            builder.add_assistant_file(url, envelope=envelope)
        else:
            builder.add_thinking(thinking, envelope)
        text_offset, call_offset = text_end, call_end
    return text[text_offset:], calls[call_offset:]


def _parse_signed_blocks(
    builder: RequestBuilder, message: _Message
) -> list[tuple[str, SignatureEnvelope]]:
    thinking, details = message.reasoning_content or message.reasoning, message.reasoning_details
    signed_texts: list[tuple[str, str | None]] = []
    # Some clients join a detail's fragments, and others send them back unchanged.
    for _, group in groupby(details or (), lambda detail: detail.get("index")):
        fragments = list(group)
        token = "".join(str(fragment.get("signature") or "") for fragment in fragments)
        if is_signature_envelope(token):
            signed_texts.append(("".join(map(get_detail_text, fragments)), token))
    signed_texts = signed_texts or [(thinking or "", dumps(details) if details else None)]
    envelopes = (
        (text, builder.parse_signature(token, "openai-chat")) for text, token in signed_texts
    )
    return [(text, envelope) for text, envelope in envelopes if envelope]


def _parse_tool_call(builder: RequestBuilder, call: _ToolCall) -> None:
    envelope = None
    google = call.extra_content and call.extra_content.google
    if google and google.thought_signature:
        envelope = builder.parse_signature(
            google.thought_signature, "google-generative-ai", "openai-chat"
        )
    if call.custom:
        builder.add_tool_call(
            call.id or "", call.custom.name, {"input": call.custom.input or ""}, envelope
        )
    else:
        function = require_field(call.function, "function")
        builder.add_tool_call(
            call.id or "", function.name, parse_call_arguments(function.arguments), envelope
        )
    if call.cache_control:
        builder.add_last_block_cache_marker(call)
