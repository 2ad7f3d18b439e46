"""Finds and repairs the defects of a Responses `input`, without changing its valid items."""

from typing import Any, Final

from streamweir.api.compat.openai_responses.input_items import CALL_ITEM_TYPES, OUTPUT_ITEM_TYPES
from streamweir.api.compat.passthrough.access import is_private_url
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.rules import (
    MISSING_RESULT_WARNING,
    ORPHAN_RESULT_WARNING,
    contains_envelope,
    is_block_envelope,
    parse_json_object,
)
from streamweir.api.compat.provider_output import GENERATED_ID_MARKER
from streamweir.api.compat.signature_envelope import is_signature_envelope
from streamweir.common.data_urls import is_data_url
from streamweir.gateway.state_grant import build_grant_error
from streamweir.providers.encoding.history import MISSING_RESULT_TEXT
from streamweir.providers.encoding.normalized_messages import ERROR_PREFIX
from streamweir.stream.wire import JsonObject

# The other calls that a client answers. Translation gives an unanswered one its result.
_VENDOR_CALL_TYPES: Final = ("apply_patch_call", "local_shell_call", "tool_search_call")
_MAX_CALL_ID_LENGTH: Final = 64
# With these, earlier items are at the provider.
_STATE_FIELDS: Final = ("previous_response_id", "conversation", "prompt")


def inspect_input(body: JsonObject, has_state_grant: bool) -> Inspection:
    items, inspection = body.get("input"), Inspection()
    if not items or type(items) is not list:
        is_valid = type(items) is str if items else any(map(body.get, _STATE_FIELDS))
        return Inspection(requires_translation=not is_valid)
    pending_ids: set[str] = set()
    pending_vendor_ids: set[str] = set()
    needs_repair = False
    for item in items:
        if type(item) is not dict:
            return Inspection(requires_translation=True)
        item_type, item_id, call_id = item.get("type"), item.get("id"), item.get("call_id")
        is_generated = type(item_id) is str and GENERATED_ID_MARKER in item_id
        needs_repair |= is_generated or "signature" in item
        inspection.prefers_translation |= "cache_control" in item
        if item_type in OUTPUT_ITEM_TYPES and call_id is None:
            # An output with a `name` needs no call.
            inspection.requires_translation |= not item.get("name")
        elif item_type in CALL_ITEM_TYPES or item_type in OUTPUT_ITEM_TYPES:
            if type(call_id) is not str:
                return Inspection(requires_translation=True)
            if item_type in CALL_ITEM_TYPES:
                is_invalid = call_id in pending_ids or not 0 < len(call_id) <= _MAX_CALL_ID_LENGTH
                inspection.prefers_translation |= is_invalid
                pending_ids.add(call_id)
            else:
                needs_repair |= call_id not in pending_ids
                pending_ids.discard(call_id)
                _inspect_parts(item.get("output"), "output_text", inspection)
        elif item_type == "message" or (item_type is None and "role" in item):
            invalid_type = "input_text" if item.get("role") == "assistant" else "output_text"
            _inspect_parts(item.get("content"), invalid_type, inspection)
        elif item_type == "reasoning":
            needs_repair = True
            inspection.prefers_translation |= is_block_envelope(item.get("encrypted_content"))
        elif item_type is None or item_type == "item_reference":
            # Translation omits a reference to reasoning, so that a tool loop still runs.
            inspection.prefers_translation |= is_generated or not has_state_grant
            needs_repair = True
        else:
            inspection.prefers_translation |= is_generated or contains_envelope(item)
            if item_type in _VENDOR_CALL_TYPES and type(call_id) is str:
                pending_vendor_ids.add(call_id)
            else:
                pending_vendor_ids.discard(str(call_id or item_id))
    # Codex answers a `local_shell_call` with a `function_call_output`.
    pending_vendor_ids.difference_update(_list_output_ids(items) if pending_vendor_ids else ())
    inspection.prefers_translation |= bool(pending_vendor_ids)
    inspection.needs_history_repair = needs_repair or bool(pending_ids)
    return inspection


def _inspect_parts(parts: Any, invalid_text_type: str, inspection: Inspection) -> None:
    for part in parts if type(parts) is list else ():
        if type(part) is not dict:
            inspection.requires_translation = True
        elif (part_type := part.get("type")) in ("text", invalid_text_type) or (
            "cache_control" in part or "citations" in part
        ):
            inspection.prefers_translation = True
        elif part_type == "input_image":
            # Translation turns bare base64 into a data URL.
            inspection.prefers_translation |= is_private_url(part.get("image_url"))
        elif part_type == "input_file":
            inspection.has_media = True
            # The API requires a data URL and a file name, which translation supplies.
            if type(data := part.get("file_data")) is str:
                is_complete = is_data_url(data) and part.get("filename")
                inspection.prefers_translation |= not is_complete


def _list_output_ids(items: list[JsonObject]) -> list[str]:
    return [str(item.get("call_id")) for item in items if item.get("type") in OUTPUT_ITEM_TYPES]


def repair_input(outbound: OutboundRequest) -> None:
    body, items = outbound.body, []
    answered_ids, call_ids = set(_list_output_ids(body["input"])), set()
    has_stored_calls = any(map(body.get, _STATE_FIELDS))
    # An output item with an `id` is rejected unless the reasoning item of its turn precedes it.
    is_reasoning_dropped = False
    for item in body["input"]:
        item_type = item.get("type")
        if item_type == "reasoning":
            reasoning = _repair_reasoning(outbound, item)
            is_reasoning_dropped = reasoning is None
            items += [reasoning] if reasoning else []
            continue
        if item_type == "item_reference" or (item_type is None and "role" not in item):
            # The access table cannot classify a reference that has no `type`.
            if not outbound.has_state_grant:
                raise build_grant_error("`item_reference` in `input`")
            has_stored_calls = True
        if item_type in OUTPUT_ITEM_TYPES or item.get("role") == "user":
            is_reasoning_dropped = False
        if item_type in OUTPUT_ITEM_TYPES:
            if (
                item.get("call_id") not in (None, "")
                and item["call_id"] not in call_ids
                and not has_stored_calls
            ):
                outbound.add_warning(ORPHAN_RESULT_WARNING)
                continue
        elif type(call_id := item.get("call_id")) is str:
            call_ids.add(call_id)
        items.append(_repair_item_id(outbound, item, is_reasoning_dropped))
        if item_type in CALL_ITEM_TYPES and not (
            item["call_id"] in answered_ids or item.get("async")
        ):
            output = ERROR_PREFIX + MISSING_RESULT_TEXT
            items.append(
                {"type": f"{item_type}_output", "call_id": item["call_id"], "output": output}
            )
            outbound.add_warning(MISSING_RESULT_WARNING)
    body["input"] = _drop_unfollowed_reasoning(items)


def _repair_reasoning(outbound: OutboundRequest, item: JsonObject) -> JsonObject | None:
    token, item_id = item.get("encrypted_content"), item.get("id")
    if not token:
        # The provider reads such an item from its storage.
        is_stored = outbound.has_state_grant and outbound.body.get("store") is not False
        is_own = GENERATED_ID_MARKER not in str(item_id) and outbound.resolve_signature(item_id)
        return item if is_stored and is_own else None
    if (signature := outbound.resolve_signature(token)) is None:
        return None
    if not is_signature_envelope(token):
        return item
    fields = parse_json_object(signature)
    if not fields.get("encrypted_content"):
        return None
    decoded_item = item | {"encrypted_content": fields["encrypted_content"]}
    return _replace_id(decoded_item, fields.get("id"))


def _repair_item_id(
    outbound: OutboundRequest, item: JsonObject, is_reasoning_dropped: bool
) -> JsonObject:
    """Restores or removes an id that the gateway generated, and removes its `signature` field."""
    item_id = item.get("id")
    if type(item_id) is str and GENERATED_ID_MARKER in item_id:
        item_id = None
    if contains_envelope(token := item.get("signature")):
        item = {name: value for name, value in item.items() if name != "signature"}
        item_id = parse_json_object(outbound.resolve_signature(token) or "").get("id") or item_id
    if is_reasoning_dropped and item.get("type") in ("message", *CALL_ITEM_TYPES):
        item_id = None
    return item if item_id == item.get("id") else _replace_id(item, item_id)


def _replace_id(item: JsonObject, item_id: Any) -> JsonObject:
    fields = {name: value for name, value in item.items() if name != "id"}
    return fields | {"id": item_id} if item_id else fields


def _drop_unfollowed_reasoning(items: list[JsonObject]) -> list[JsonObject]:
    """The API rejects a turn that has only reasoning, as a truncated response may."""
    kept_items: list[JsonObject] = []
    # The index in `kept_items` after the last item that is not reasoning.
    turn_start, has_turn_output = 0, False
    for item in [*items, {"role": "user"}]:
        if item.get("type") != "reasoning":
            is_input = item.get("role", "assistant") != "assistant"
            if is_input and not has_turn_output:
                del kept_items[turn_start:]
            has_turn_output = not is_input and item.get("type") not in OUTPUT_ITEM_TYPES
            turn_start = len(kept_items) + 1
        kept_items.append(item)
    return kept_items[:-1]
