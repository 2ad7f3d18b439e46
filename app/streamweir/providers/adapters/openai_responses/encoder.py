"""The request body for OpenAI's Responses API."""

from typing import Final, assert_never

import msgspec

from streamweir.common.errors import UnsupportedRequestError
from streamweir.common.offload import dump_json
from streamweir.providers.adapters.openai_responses.tools import add_tools
from streamweir.providers.encoding.cache_markers import (
    CacheSettings,
    add_breakpoints,
    iter_openai_slots,
    split_system_message,
)
from streamweir.providers.encoding.normalized_messages import (
    ERROR_PREFIX,
    InputPart,
    MediaPart,
    NormalizedAssistantTurn,
    TextPart,
    ThinkingPart,
    ToolCallPart,
    decode_signature,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

MIN_OUTPUT_TOKENS: Final = 16


class _UrlCitation(msgspec.Struct, tag="url_citation"):
    url: str
    title: str = ""
    start_index: int = 0
    end_index: int = 0


class _Signature(msgspec.Struct):
    id: str | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    namespace: str | None = None
    annotations: list[_UrlCitation] = []
    # Whether the message's response had no reasoning item, so that its `id` needs none.
    standalone: bool = False


_SIGNATURE_DECODER: Final = msgspec.json.Decoder(_Signature)


def build_body(plan: RequestPlan) -> JsonObject:
    body: JsonObject = {"model": plan.target.model, "stream": True, "store": False}
    if plan.request.tools or plan.provider_tools:
        add_tools(body, plan)
    if plan.forced_tool:
        body["tool_choice"] = {"type": "function", "name": plan.forced_tool}
    elif plan.tool_choice:
        body["tool_choice"] = plan.tool_choice
    _add_reasoning(body, plan)
    if plan.max_tokens:
        body["max_output_tokens"] = max(plan.max_tokens, MIN_OUTPUT_TOKENS)
        if plan.max_tokens < MIN_OUTPUT_TOKENS:
            plan.add_warning(
                f"`maxTokens` was raised to {MIN_OUTPUT_TOKENS}", "accepts no lower value"
            )
    if (schema := plan.build_output_schema()) is not None:
        body |= build_schema_format(build_named_schema(schema))
    body |= plan.build_sampling_fields()
    plan.select_native_stop_sequences(0)
    add_cache_options(body, plan, long_ttl="12h")
    body["input"] = _encode_input(plan)
    return body


def build_named_schema(schema: JsonObject) -> JsonObject:
    return {"name": "answer", "schema": schema, "strict": True}


def build_schema_format(named_schema: JsonObject) -> JsonObject:
    return {"text": {"format": {"type": "json_schema", **named_schema}}}


def add_cache_breakpoints(body: JsonObject, plan: RequestPlan, cache: CacheSettings) -> None:
    split_system_message(body["input"], plan, "input_text")
    slots = iter_openai_slots(body["input"], plan)
    add_breakpoints(body, plan, cache, slots, options=cache.options, text_type="input_text")


def add_cache_options(body: JsonObject, plan: RequestPlan, *, long_ttl: str | None) -> None:
    """`short` is OpenAI's default, so it needs no field."""
    cache_type = plan.rules.cache
    if cache_type == "options" and plan.cache == "none":
        body["prompt_cache_options"] = {"mode": "explicit"}
    elif cache_type == "options" and plan.cache == "long" and long_ttl:
        body["prompt_cache_options"] = {"ttl": long_ttl}
    elif cache_type == "retention" and plan.cache == "long":
        body["prompt_cache_retention"] = "24h"
    else:
        plan.warn_cache_unsupported()


def _add_reasoning(body: JsonObject, plan: RequestPlan) -> None:
    if plan.effort == "off":
        body["reasoning"] = {"effort": "none"}
    elif plan.rules.thinking != "none":
        # With `store` false, reasoning can be replayed only as encrypted content.
        body.setdefault("include", []).append("reasoning.encrypted_content")
        reasoning: JsonObject = {"effort": plan.effort} if plan.effort else {}
        if plan.is_thinking_enabled and plan.use_default_summary:
            reasoning["summary"] = "auto"
        if reasoning:
            body["reasoning"] = reasoning


def _encode_input(plan: RequestPlan) -> list[JsonObject]:
    items: list[JsonObject] = []
    if system := plan.history.system_prompt:
        # Not `instructions`, which newer models put after the input and never cache.
        items.append({"role": "developer", "content": system})
    item_ids: set[str] = set()
    for turn in plan.history.turns:
        if turn.role == "assistant":
            _add_assistant_turn(items, turn, item_ids)
        elif len(turn.parts) == 1 and turn.parts[0].type == "text":
            items.append({"role": "user", "content": turn.parts[0].text})
        else:
            items.append({"role": "user", "content": list(map(_encode_input_part, turn.parts))})
    return items


def _add_assistant_turn(
    items: list[JsonObject], turn: NormalizedAssistantTurn, item_ids: set[str]
) -> None:
    # An item with an `id` is rejected unless its reasoning item precedes it.
    has_reasoning = False
    for block in turn.blocks:
        match block.type:
            case "toolCall":
                item = {
                    "type": "function_call",
                    "call_id": block.id,
                    "name": block.name,
                    "arguments": dump_json(block.arguments),
                }
                if has_reasoning and _reserve_item_id(block.item_id, item_ids):
                    item["id"] = block.item_id
                if block.signature:
                    item |= _restore_namespace(block)
                items.append(item)
            case "thinking":
                if reasoning := _encode_reasoning(block, item_ids):
                    items.append(reasoning)
                    has_reasoning = True
            case "text":
                if not block.signature:
                    items.append(_build_assistant_message(block.text))
                elif has_reasoning or block.text:
                    items.append(_encode_signed_text(block, item_ids, has_reasoning))
            case "provider":
                item_id = block.value.get("id")
                if block.value and (not item_id or _reserve_item_id(str(item_id), item_ids)):
                    items.append(block.value)
                    continue
                # A reasoning item is rejected without the item that followed it.
                while items and items[-1].get("type") == "reasoning":
                    items.pop()
                has_reasoning = False
            case "file":
                raise AssertionError("`supports_assistant_files` is not set")
            case _:
                assert_never(block)
    for call in turn.calls:
        items.append(_encode_tool_result(call))


def _restore_namespace(call: ToolCallPart) -> JsonObject:
    signature = decode_signature(call.signature, _SIGNATURE_DECODER) or _Signature()
    return {"namespace": signature.namespace} if signature.namespace else {}


def _reserve_item_id(item_id: str | None, item_ids: set[str]) -> bool:
    """Adds `item_id` to `item_ids`. Returns False for a duplicate, which the API rejects."""
    if not item_id or item_id in item_ids:
        return False
    item_ids.add(item_id)
    return True


def _encode_reasoning(part: ThinkingPart, item_ids: set[str]) -> JsonObject | None:
    signature = decode_signature(part.signature, _SIGNATURE_DECODER)
    if signature is None or not signature.encrypted_content:
        return None
    item: JsonObject = {
        "type": "reasoning",
        "summary": [{"type": "summary_text", "text": part.text}] if part.text else [],
        "encrypted_content": signature.encrypted_content,
    }
    if _reserve_item_id(signature.id, item_ids):
        item["id"] = signature.id
    return item


def _build_assistant_message(text: str) -> JsonObject:
    # OpenAI infers the type, but llama.cpp does not.
    return {"type": "message", "role": "assistant", "content": text}


def _encode_signed_text(part: TextPart, item_ids: set[str], has_reasoning: bool) -> JsonObject:
    signature = decode_signature(part.signature, _SIGNATURE_DECODER) or _Signature()
    item = _build_assistant_message(part.text)
    if (has_reasoning or signature.standalone) and _reserve_item_id(signature.id, item_ids):
        annotations = msgspec.to_builtins(signature.annotations)
        content = [{"type": "output_text", "text": part.text, "annotations": annotations}]
        item |= {"id": signature.id, "status": "completed", "content": content}
    if signature.phase:
        item["phase"] = signature.phase
    return item


def _encode_tool_result(call: ToolCallPart) -> JsonObject:
    output: str | list[JsonObject] = ERROR_PREFIX + call.result if call.is_error else call.result
    if call.result_parts:
        prefix_parts = [TextPart(ERROR_PREFIX)] if call.is_error else []
        output = list(map(_encode_input_part, [*prefix_parts, *call.result_parts]))
    return {"type": "function_call_output", "call_id": call.id, "output": output}


def _encode_input_part(part: InputPart) -> JsonObject:
    match part.type:
        case "text":
            return {"type": "input_text", "text": part.text}
        case "image":
            detail = part.detail or "auto"
            return {"type": "input_image", "image_url": part.to_url(), "detail": detail}
        case "document":
            return _encode_document(part)
        case "audio":
            return {"type": "input_audio", "audio_url": part.to_url()}
        case "video":
            raise UnsupportedRequestError("The Responses API takes no video. Use another model.")
        case _:
            assert_never(part.type)


def _encode_document(part: MediaPart) -> JsonObject:
    file = {"type": "input_file"}
    if part.detail in ("low", "high"):
        file["detail"] = part.detail
    if part.url:
        return file | {"file_url": part.url}
    return file | {"filename": part.get_filename(), "file_data": part.to_url()}
