"""The request body for Anthropic's Messages API."""

from collections.abc import Iterator
from typing import Final, assert_never

import msgspec

from streamweir.providers.adapters.anthropic_messages.blocks import CITATION_FIELDS
from streamweir.providers.adapters.anthropic_messages.references import resolve_references
from streamweir.providers.adapters.anthropic_messages.thinking import build_thinking_fields
from streamweir.providers.adapters.anthropic_messages.tools import build_tools, find_container_id
from streamweir.providers.block_signatures import select_fields
from streamweir.providers.encoding.cache_markers import (
    END_ANCHOR,
    CacheSettings,
    Markers,
    Slot,
    add_cache_controls,
    get_content_anchor,
    get_part_source,
    iter_part_slots,
    select_cache_controls,
)
from streamweir.providers.encoding.compat_options import CompatOptions
from streamweir.providers.encoding.normalized_messages import (
    AssistantPart,
    InputPart,
    MediaPart,
    NormalizedTurn,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    decode_signature,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

_MAX_STOP_SEQUENCES: Final = 64
_CONTENT_TYPES: Final = ("text", "image", "document")
_TOOL_CHOICES: Final = {"auto": "auto", "none": "none", "required": "any"}


class _Caller(msgspec.Struct, omit_defaults=True):
    type: str
    tool_id: str | None = None


class _Signature(msgspec.Struct):
    """The signature of a text block or of a client's tool call."""

    citations: list[JsonObject] = []
    caller: _Caller | None = None


_SIGNATURE_DECODER: Final = msgspec.json.Decoder(_Signature)


def build_body(plan: RequestPlan, options: CompatOptions | None = None) -> JsonObject:
    body: JsonObject = {"model": plan.target.model, "stream": True}
    if system := plan.history.system_prompt:
        body["system"] = system
    if (plan.request.tools or plan.provider_tools) and (tools := build_tools(plan)):
        body["tools"] = tools
    if plan.forced_tool:
        body["tool_choice"] = {"type": "tool", "name": plan.forced_tool}
    elif plan.tool_choice and "tools" in body:
        body["tool_choice"] = {"type": _TOOL_CHOICES[plan.tool_choice]}
    body |= build_thinking_fields(plan, options)
    if (schema := plan.build_output_schema()) is not None:
        body.setdefault("output_config", {})["format"] = {"type": "json_schema", "schema": schema}
    body |= plan.build_sampling_fields()
    if body.get("temperature", 0) > 1:
        body["temperature"] = 1
        plan.add_warning("`temperature` was lowered to 1", "accepts no higher value")
    if stop := plan.select_native_stop_sequences(_MAX_STOP_SEQUENCES):
        body["stop_sequences"] = stop
    if plan.rules.cache != "markers":
        plan.warn_cache_unsupported()
    elif plan.cache in ("short", "long"):
        body["cache_control"] = build_cache_marker(plan)
    body["messages"] = _encode_messages(plan.history.turns)
    if plan.history.get_trailing_assistant_turn():
        _trim_prefill(body["messages"][-1])
    if plan.history.has_references or plan.provider_tools:
        resolve_references(body, plan)
    if "codeExecution" in plan.provider_tools and (container_id := find_container_id(plan)):
        body["container"] = container_id
    return body


def build_cache_marker(plan: RequestPlan) -> JsonObject:
    return {"type": "ephemeral", "ttl": "1h" if plan.cache == "long" else "5m"}


def add_cache_markers(body: JsonObject, plan: RequestPlan, cache: CacheSettings) -> None:
    markers = select_cache_controls(plan, cache)
    slots = _iter_cache_slots(body, plan, markers)
    # A top-level `cache_control` marks the end of the prompt.
    add_cache_controls(plan, cache, markers, slots, end_slot=Slot(END_ANCHOR, body))


def _iter_cache_slots(body: JsonObject, plan: RequestPlan, markers: Markers) -> Iterator[Slot]:
    """In reverse order. Splits `system` into blocks if one of its instructions has a marker."""
    for message in reversed(body["messages"]):
        for block in reversed(message["content"]):
            if block["type"] == "tool_result":
                yield Slot(("result", block["tool_use_id"]), block)
            elif block["type"] == "tool_use":
                yield Slot(("call", block["id"]), block)
            elif block["type"] in _CONTENT_TYPES and (source := get_part_source(block)):
                yield Slot(get_content_anchor(source), block)
    instructions = plan.history.instructions
    if any(get_content_anchor(text) in markers for text in instructions):
        body["system"] = [{"type": "text", "text": text} for text in instructions]
        yield from iter_part_slots(body["system"], text_only=True)
    for tool in reversed(body.get("tools", ())):
        # The API rejects a marker on a deferred tool.
        if not tool.get("defer_loading"):
            yield Slot(("tool", tool["name"]), tool)


def _encode_messages(turns: list[NormalizedTurn]) -> list[JsonObject]:
    messages: list[JsonObject] = []
    # The content of the current user message: tool results first, then the user's parts.
    user_content: list[JsonObject] | None = None
    for turn in turns:
        if turn.role == "assistant":
            messages.append({"role": "assistant", "content": _encode_assistant_blocks(turn.blocks)})
            user_content = None
            if turn.calls:
                user_content = _encode_tool_results(turn.calls)
                messages.append({"role": "user", "content": user_content})
        elif user_content is None:
            user_content = list(map(_encode_input_part, turn.parts))
            messages.append({"role": "user", "content": user_content})
        else:
            user_content += map(_encode_input_part, turn.parts)
    return messages


def _trim_prefill(message: JsonObject) -> None:
    """A prefill must not contain thinking or end in whitespace."""
    content = message["content"] = [
        block
        for block in message["content"]
        if block["type"] not in ("thinking", "redacted_thinking")
    ]
    if content[-1]["type"] == "text" and content[-1]["text"].isspace():
        content.pop()
    if content[-1]["type"] == "text":
        content[-1]["text"] = content[-1]["text"].rstrip()


def _encode_assistant_blocks(blocks: list[AssistantPart]) -> list[JsonObject]:
    content: list[JsonObject] = []
    for block in blocks:
        match block.type:
            case "text":
                content.append({"type": "text", "text": block.text})
                if block.signature:
                    content[-1]["citations"] = _restore_citations(block)
            case "toolCall":
                content.append(
                    {
                        "type": "tool_use",
                        "id": block.id,
                        "name": block.name,
                        "input": block.arguments,
                    }
                )
                if block.signature:
                    content[-1] |= _restore_caller(block)
            case "thinking":
                content.append(_encode_thinking(block))
            case "provider":
                content.append(block.value)
            case "file":
                raise AssertionError("`supports_assistant_files` is not set")
            case _:
                assert_never(block)
    return content


def _restore_citations(part: TextPart) -> list[JsonObject]:
    signature = decode_signature(part.signature, _SIGNATURE_DECODER) or _Signature()
    citations = (select_fields(citation, CITATION_FIELDS) for citation in signature.citations)
    return [citation for citation in citations if citation and _has_only_scalars(citation)]


def _has_only_scalars(fields: JsonObject) -> bool:
    return all(isinstance(value, str | int | None) for value in fields.values())


def _restore_caller(call: ToolCallPart) -> JsonObject:
    signature = decode_signature(call.signature, _SIGNATURE_DECODER) or _Signature()
    return {"caller": msgspec.to_builtins(signature.caller)} if signature.caller else {}


def _encode_thinking(block: ThinkingPart) -> JsonObject:
    if block.redacted:
        return {"type": "redacted_thinking", "data": block.signature}
    return {"type": "thinking", "thinking": block.text, "signature": block.signature}


def _encode_tool_results(calls: list[ToolCallPart]) -> list[JsonObject]:
    results: list[JsonObject] = []
    for call in calls:
        content = (
            list(map(_encode_input_part, call.result_parts)) if call.result_parts else call.result
        )
        results.append({"type": "tool_result", "tool_use_id": call.id, "content": content})
        if call.is_error:
            results[-1]["is_error"] = True
    return results


def _encode_input_part(part: InputPart) -> JsonObject:
    match part.type:
        case "text":
            return {"type": "text", "text": part.text}
        case "image" | "document" | "audio" | "video":
            return _encode_media(part)
        case _:
            assert_never(part.type)


def _encode_media(part: MediaPart) -> JsonObject:
    if part.url:
        source = {"type": "url", "url": part.url}
    else:
        source_type = "text" if part.text else "base64"
        source = {"type": source_type, "media_type": part.mime_type, "data": part.text or part.data}
    block: JsonObject = {"type": part.type, "source": source}
    if part.type == "document" and part.name:
        block["title"] = part.name
    if part.type == "document" and part.citations:
        block["citations"] = {"enabled": True}
    return block
