"""Encodes a repaired conversation as Chat Completions messages."""

from typing import Final, assert_never

import msgspec

from streamweir.common.offload import dump_json
from streamweir.providers.adapters.openai_chat.reasoning import merge_details
from streamweir.providers.encoding.normalized_messages import (
    ERROR_PREFIX,
    InputPart,
    NormalizedAssistantTurn,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    decode_signature,
    join_text_parts,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.settings.providers import ChatDialect
from streamweir.stream.wire import JsonObject

_REASONING_DETAILS_DECODER: Final = msgspec.json.Decoder(list[JsonObject])
# The media subtypes whose format has another name.
_AUDIO_FORMATS: Final = {"mpeg": "mp3", "wave": "wav", "vnd.wave": "wav", "mp4": "m4a"}


def build_chat_messages(plan: RequestPlan) -> list[JsonObject]:
    messages: list[JsonObject] = []
    dialect = plan.chat
    named_results, requires_alternating_roles = dialect.named_results, dialect.alternating_roles
    requires_reasoning = dialect.reasoning_required
    if system := plan.history.system_prompt:
        messages.append({"role": dialect.system_role, "content": system})
    # The parts of the next user message, including result media: a tool message holds only text.
    pending_parts: list[InputPart] = []
    for turn in plan.history.turns:
        assistant_message = (
            None
            if turn.role == "user"
            else _encode_assistant_turn(turn, dialect, requires_reasoning)
        )
        if pending_parts and (assistant_message or not requires_alternating_roles):
            messages.append(_encode_user_message(pending_parts, plan))
            pending_parts = []
        if turn.role == "user":
            pending_parts += turn.parts
        elif assistant_message:
            messages.append(assistant_message)
            for call in turn.calls:
                messages.append(_encode_tool_result(call, named_results))
                if call.result_parts:
                    pending_parts += [
                        TextPart(call.format_attachment_caption()),
                        *call.list_attachments(),
                    ]
    if pending_parts:
        messages.append(_encode_user_message(pending_parts, plan))
    return messages


def _encode_user_message(parts: list[InputPart], plan: RequestPlan) -> JsonObject:
    for candidate in parts:
        if candidate.type != "text" or (plan.keep_text_parts and len(parts) > 1):
            return {
                "role": "user",
                "content": [_encode_input_part(part, plan.chat) for part in parts],
            }
    # Every host accepts a string, but some reject a list.
    return {"role": "user", "content": join_text_parts(parts)}


def _encode_assistant_turn(
    turn: NormalizedAssistantTurn, dialect: ChatDialect, requires_reasoning: bool
) -> JsonObject | None:
    texts, calls, thinking_parts = [], [], []
    for block in turn.blocks:
        match block.type:
            case "text":
                texts.append(block.text)
            case "toolCall":
                calls.append(_encode_tool_call(block))
            case "thinking":
                thinking_parts.append(block)
            case "provider" | "file":
                # The history rules of this API produce neither.
                pass
            case _:
                assert_never(block)
    message: JsonObject = {"role": "assistant", "content": "\n\n".join(texts)}
    if calls:
        message["tool_calls"] = calls
    if thinking_parts or requires_reasoning:
        _add_reasoning(message, thinking_parts, dialect)
    return message if texts or calls or "reasoning_details" in message else None


def _add_reasoning(
    message: JsonObject, thinking_parts: list[ThinkingPart], dialect: ChatDialect
) -> None:
    details = [
        detail
        for part in thinking_parts
        for detail in decode_signature(part.signature, _REASONING_DETAILS_DECODER) or ()
    ]
    if details:
        message["reasoning_details"] = merge_details(details)
    text, field = "".join([part.text for part in thinking_parts]), dialect.reasoning_field
    if field == "content":
        if text:
            text_parts = (
                [{"type": "text", "text": message["content"]}] if message["content"] else []
            )
            thinking = {"type": "thinking", "thinking": [{"type": "text", "text": text}]}
            message["content"] = [thinking, *text_parts]
    elif field != "none" and (text or dialect.reasoning_required):
        message[field] = text


def _encode_tool_call(call: ToolCallPart) -> JsonObject:
    function = {"name": call.name, "arguments": dump_json(call.arguments)}
    tool_call: JsonObject = {"id": call.id, "type": "function", "function": function}
    if call.signature:
        tool_call["extra_content"] = {"google": {"thought_signature": call.signature}}
    return tool_call


def _encode_tool_result(call: ToolCallPart, includes_name: bool) -> JsonObject:
    content = ERROR_PREFIX + call.result if call.is_error else call.result
    message = {"role": "tool", "tool_call_id": call.id, "content": content}
    if includes_name:
        message["name"] = call.name
    return message


def _encode_input_part(part: InputPart, dialect: ChatDialect) -> JsonObject:
    match part.type:
        case "text":
            return {"type": "text", "text": part.text}
        case "image":
            detail = {"detail": part.detail} if part.detail else {}
            return {"type": "image_url", "image_url": {"url": part.to_url(), **detail}}
        case "document":
            if dialect.documents == "document_url":
                return {"type": "document_url", "document_url": part.to_url()}
            file = {"filename": part.get_filename(), "file_data": part.to_url()}
            return {"type": "file", "file": file}
        case "audio":
            subtype = part.mime_type.partition("/")[2].removeprefix("x-")
            audio = {"data": part.data, "format": _AUDIO_FORMATS.get(subtype, subtype)}
            return {"type": "input_audio", "input_audio": audio}
        case "video":
            return {"type": "video_url", "video_url": {"url": part.to_url()}}
        case _:
            assert_never(part.type)
