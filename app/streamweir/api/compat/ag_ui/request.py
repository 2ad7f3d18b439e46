"""Translates AG-UI's `RunAgentInput` to a native request."""

import re
from itertools import groupby
from typing import Any, Final, Literal

from streamweir.api.compat.ag_ui.response import AgUiResponseEncoder
from streamweir.api.compat.native_options import parse_body_options
from streamweir.api.compat.request_builder import Content, RequestBuilder, parse_items
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    Name,
    RequestStruct,
    UnsupportedField,
    build_media_block,
    build_unsupported_type_error,
    get_media_kind,
    parse_call_arguments,
    require_field,
    validate_body,
)
from streamweir.api.compat.signature_envelope import (
    ATOMIC_BLOCK_TYPES,
    find_signature_envelope,
)
from streamweir.stream.wire import JsonObject

_UNSUPPORTED_FIELDS: Final = {
    "resume": UnsupportedField("A run here never ends in an interrupt.", ([],)),
}
# The ids that `AgUiResponseEncoder` gives to messages: the response's id and a content index.
_MESSAGE_ID: Final = re.compile(r"msg_([\w-]{22})_(\d{1,9})", re.ASCII)


class _Source(RequestStruct, rename="camel"):
    type: str
    value: str
    mime_type: str | None = None


class _Part(RequestStruct, rename="camel"):
    type: str
    text: str | None = None
    source: _Source | None = None
    # The fields of `binary`, which AG-UI 1.0 replaced with a part type for each kind of media.
    mime_type: str | None = None
    data: str | None = None
    url: str | None = None
    filename: str | None = None


class _Function(RequestStruct):
    name: str
    arguments: str | JsonObject | None = None


class _ToolCall(RequestStruct, rename="camel"):
    id: str
    function: _Function
    encrypted_value: str | None = None


class _Message(RequestStruct, rename="camel"):
    role: Literal["developer", "system", "user", "assistant", "tool", "reasoning", "activity"]
    id: str = ""
    # An object only in an activity message, which is not for the model.
    content: str | list[_Part] | JsonObject | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    error: str | None = None
    encrypted_value: str | None = None
    metadata: JsonObject | None = None


class _Tool(RequestStruct):
    name: Name
    description: str | None = None
    parameters: JsonObject | str | None = None


class _ContextEntry(RequestStruct):
    description: str
    value: str


class _RunInput(RequestStruct, rename="camel"):
    thread_id: str
    run_id: str
    messages: list[_Message]
    parent_run_id: str | None = None
    tools: list[_Tool] | None = None
    context: list[_ContextEntry] | None = None
    forwarded_props: Any = None


def parse_run_input(
    values: JsonObject, builder: RequestBuilder
) -> tuple[AgUiResponseEncoder, bool]:
    body = validate_body(values, _RunInput, _UNSUPPORTED_FIELDS)
    options = body.forwarded_props if isinstance(body.forwarded_props, dict) else {}
    parse_body_options(options, builder, "`forwardedProps`")
    for tool in body.tools or ():
        schema = parse_call_arguments(tool.parameters) or None
        builder.add_tool(tool.name, tool.description, schema, None)
    context_texts = [f"{entry.description}:\n{entry.value}" for entry in body.context or ()]

    def parse_message(message: _Message) -> None:
        # The context changes more often than the instructions, so it follows them.
        if context_texts and message.role not in ("system", "developer"):
            builder.add_system_message("\n\n".join(context_texts))
            context_texts.clear()
        _parse_message(builder, message)

    parse_items("messages", _restore_order(body.messages), parse_message)
    call_ids = {call.id for message in body.messages for call in message.tool_calls or ()}
    encoder = AgUiResponseEncoder(
        str(builder.fields["model"]), body.thread_id, body.run_id, body.parent_run_id, call_ids
    )
    return encoder, True


def _restore_order(messages: list[_Message]) -> list[_Message]:
    """A client moves a provider tool's result next to its call, but providers check the order."""
    if not any(message.encrypted_value and message.role == "tool" for message in messages):
        return messages
    matches = [(_MESSAGE_ID.fullmatch(message.id), message) for message in messages]
    ordered: list[_Message] = []
    for _, group in groupby(matches, key=lambda pair: pair[0] and pair[0][1]):
        pairs = sorted(group, key=lambda pair: int(pair[0][2]) if pair[0] else 0)
        ordered += (message for _, message in pairs)
    return ordered


def _parse_message(builder: RequestBuilder, message: _Message) -> None:
    if message.role == "activity":
        return
    content = _parse_content(message.content)
    if message.role == "user":
        builder.add_user_message(content)
    elif message.role == "tool":
        _parse_tool_message(builder, message, content)
    elif message.role in ("system", "developer"):
        builder.add_system_message(content)
    else:
        text = content if isinstance(content, str) else builder.join_text(content)
        if message.role == "reasoning":
            builder.add_thinking(text, find_signature_envelope(message.encrypted_value))
        else:
            _parse_assistant_message(builder, message, text)


def _parse_tool_message(builder: RequestBuilder, message: _Message, content: Content) -> None:
    envelope = find_signature_envelope(message.encrypted_value)
    if envelope and envelope.kind == "providerToolResult":
        builder.add_envelope_block(envelope)
    else:
        call_id = require_field(message.tool_call_id, "toolCallId")
        builder.add_tool_result(call_id, content or message.error or "", bool(message.error))


def _parse_assistant_message(builder: RequestBuilder, message: _Message, text: str) -> None:
    offset = 0
    for token in (message.encrypted_value or "").splitlines():
        if (envelope := find_signature_envelope(token)) is None:
            continue
        start, end = envelope.position
        if envelope.kind == "file":
            file = (message.metadata or {}).get("file")
            builder.add_envelope_block(
                envelope, file.get("data") if isinstance(file, dict) else None
            )
        elif envelope.kind == "text" and offset <= start <= end <= len(text):
            if offset < start:
                builder.add_assistant_text(text[offset:start])
            builder.add_assistant_text(text[start:end], envelope)
            offset = end
    if offset < len(text):
        builder.add_assistant_text(text[offset:])
    for call in message.tool_calls or ():
        envelope = find_signature_envelope(call.encrypted_value)
        if envelope and envelope.kind in ATOMIC_BLOCK_TYPES:
            builder.add_envelope_block(envelope)
        else:
            arguments = parse_call_arguments(call.function.arguments)
            builder.add_tool_call(call.id, call.function.name, arguments, envelope)


def _parse_content(content: str | list[_Part] | JsonObject | None) -> Content:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, dict):
        raise build_unsupported_type_error("`content`", "object", "Send text or a list of parts.")
    return list(map(_parse_part, content))


def _parse_part(part: _Part) -> JsonObject:
    if part.type == "text":
        return {"type": "text", "text": require_field(part.text, "text")}
    if part.type == "binary":
        mime_type = require_field(part.mime_type, "mimeType")
        value = require_field(part.data or part.url, "data")
        return build_media_block(get_media_kind(mime_type), value, part.filename, mime_type)
    if part.type not in ("image", "audio", "video", "document"):
        raise build_unsupported_type_error("A part", part.type, "Send text or media.")
    source = require_field(part.source, "source")
    if source.type not in ("data", "url"):
        raise build_unsupported_type_error("A source", source.type, NO_FILES_MESSAGE)
    return build_media_block(part.type, source.value, None, source.mime_type or "")
