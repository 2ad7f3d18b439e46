"""Finds and repairs the defects of a Messages conversation, without changing its valid parts."""

import re
from typing import Any, Final

from streamweir.api.compat.anthropic_messages.provider_blocks import is_converted_citation
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.api.compat.passthrough.rules import (
    MISSING_RESULT_WARNING,
    ORPHAN_RESULT_WARNING,
    contains_envelope,
    is_block_envelope,
)
from streamweir.api.compat.request_schema import add_system_tags
from streamweir.providers.encoding.history import (
    CONTINUE_TURN_TEXT,
    FIRST_USER_TURN_TEXT,
    MISSING_RESULT_TEXT,
)
from streamweir.providers.encoding.media import detect_media_type
from streamweir.providers.token_counts import parse_object, parse_objects
from streamweir.stream.wire import JsonObject

_CALL_ID: Final = re.compile(r"[A-Za-z0-9_-]+")
_SIGNATURE_FIELDS: Final = {"thinking": "signature", "redacted_thinking": "data"}
_MAX_CACHE_MARKERS: Final = 4
_EMPTY_TEXT_BLOCK: Final = {"type": "text", "text": ""}
_MEDIA_TYPES: Final = ("image", "document")
_PREFILL_TYPES: Final = ("text", *_SIGNATURE_FIELDS)


def inspect_messages(body: JsonObject) -> Inspection:
    messages, inspection = body.get("messages"), Inspection()
    if not (messages and type(messages) is list):
        # A resumed response has its conversation at the provider.
        inspection.requires_translation = not (body.get("resumption") and not messages)
        return inspection
    call_ids: set[str] = set()
    pending_ids: set[str] = set()
    previous_role, needs_repair, has_user_content = None, False, False
    system_blocks = parse_objects(body.get("system"))
    marked_parts = (body, *system_blocks, *parse_objects(body.get("tools")))
    marker_count = sum(bool(part.get("cache_control")) for part in marked_parts)
    inspection.prefers_translation = not all(block.get("text") for block in system_blocks)
    for message in messages:
        role = message.get("role") if type(message) is dict else None
        if type(role) is not str or type(content := message.get("content")) not in (str, list):
            return Inspection(requires_translation=True)
        if role == "assistant":
            has_user_content = False
            needs_repair |= previous_role is None or (previous_role != role and bool(pending_ids))
        elif previous_role is None and role == "system":
            inspection.prefers_translation = True
        inspection.prefers_translation |= "cache_control" in message or "files" in message
        previous_role = role
        if type(content) is str:
            needs_repair |= not content or content.isspace()
            has_user_content |= role == "user"
            continue
        needs_repair |= not content
        for block in content:
            block_type = block.get("type") if type(block) is dict else None
            if block_type and block.get("cache_control"):
                marker_count += 1
            if block_type == "text":
                text = block.get("text")
                if type(text) is not str:
                    return Inspection(requires_translation=True)
                needs_repair |= not text or text.isspace()
                has_user_content |= role == "user"
                if "citations" in block:
                    citations = parse_objects(block["citations"])
                    inspection.prefers_translation |= any(map(is_converted_citation, citations))
            elif block_type == "tool_use":
                call_id = block.get("id")
                if type(call_id) is not str or type(block.get("input")) is not dict:
                    return Inspection(requires_translation=True)
                if call_id in call_ids or not _CALL_ID.fullmatch(call_id):
                    inspection.prefers_translation = True
                call_ids.add(call_id)
                pending_ids.add(call_id)
            elif block_type == "tool_result":
                call_id = block.get("tool_use_id")
                if type(call_id) is not str:
                    return Inspection(requires_translation=True)
                if call_id not in pending_ids:
                    needs_repair = True
                elif has_user_content:
                    # The API requires the results before any other content.
                    inspection.prefers_translation = True
                pending_ids.discard(call_id)
                if type(parts := block.get("content")) is list:
                    for part in parts:
                        inspection.prefers_translation |= part == _EMPTY_TEXT_BLOCK
                        _inspect_media(part, inspection)
            elif type(block_type) is not str:
                return Inspection(requires_translation=True)
            elif block_type in _SIGNATURE_FIELDS:
                needs_repair = True
                token = block.get(_SIGNATURE_FIELDS[block_type])
                inspection.prefers_translation |= is_block_envelope(token)
            elif block_type in _MEDIA_TYPES:
                _inspect_media(block, inspection)
            else:
                inspection.prefers_translation |= contains_envelope(block)
    inspection.prefers_translation |= marker_count > _MAX_CACHE_MARKERS
    inspection.needs_history_repair = needs_repair or bool(pending_ids)
    return inspection


def _inspect_media(block: Any, inspection: Inspection) -> None:
    if type(block) is not dict or block.get("type") not in _MEDIA_TYPES:
        return
    inspection.has_media, source = True, parse_object(block.get("source"))
    if source.get("type") == "base64" and type(data := source.get("data")) is str:
        # The API rejects line breaks, and a declared type that contradicts the file's bytes.
        is_mislabeled = detect_media_type(data) not in (None, source.get("media_type"))
        inspection.prefers_translation |= is_mislabeled or "\n" in data[:128]


def repair_messages(outbound: OutboundRequest) -> None:
    messages: list[JsonObject] = []
    # A thread's earlier messages, and so its calls, are at the provider.
    is_threaded = bool(outbound.body.get("thread"))
    answered_ids = _find_answered_calls(outbound.body["messages"])
    # The calls that have no result, of the latest assistant turn.
    unanswered_ids: list[str] = []
    pending_ids: set[str] = set()
    for message in outbound.body["messages"]:
        content, role = message["content"], message["role"]
        if type(content) is str:
            content = content if content.strip() else []
        elif role == "assistant":
            content = _repair_assistant_blocks(outbound, content)
        else:
            content = _repair_input_blocks(outbound, content, None if is_threaded else pending_ids)
        # A system message may only change a setting.
        if not content and (role != "system" or len(message) == 2):
            continue
        if role != "assistant":
            _add_missing_results(outbound, messages, unanswered_ids)
        elif type(content) is list:
            for call_id in (block["id"] for block in content if block["type"] == "tool_use"):
                if call_id in answered_ids:
                    pending_ids.add(call_id)
                else:
                    unanswered_ids.append(call_id)
        is_equal = not content or content == message["content"]
        messages.append(message if is_equal else message | {"content": content})
    _add_missing_results(outbound, messages, unanswered_ids)
    if messages and messages[0]["role"] == "assistant" and not is_threaded:
        blocks = parse_objects(messages[0]["content"])
        if all(block["type"] != "compaction" for block in blocks):
            messages.insert(0, {"role": "user", "content": FIRST_USER_TURN_TEXT})
    outbound.body["messages"] = messages


def _find_answered_calls(messages: list[JsonObject]) -> set[str]:
    """Returns the ids of the calls whose result precedes the next assistant turn."""
    answered_ids: set[str] = set()
    turn_ids: set[str] = set()
    previous_role = None
    for message in messages:
        if message["role"] == "assistant" and previous_role != "assistant":
            turn_ids = set()
        previous_role = message["role"]
        for block in message["content"] if type(message["content"]) is list else ():
            if block["type"] == "tool_use":
                turn_ids.add(block["id"])
            elif block["type"] == "tool_result" and block["tool_use_id"] in turn_ids:
                answered_ids.add(block["tool_use_id"])
    return answered_ids


def _repair_assistant_blocks(
    outbound: OutboundRequest, blocks: list[JsonObject]
) -> list[JsonObject]:
    kept_blocks = []
    for block in blocks:
        if name := _SIGNATURE_FIELDS.get(block["type"]):
            if signature := outbound.resolve_signature(block.get(name)):
                kept_blocks.append(block if signature is block[name] else block | {name: signature})
        elif block["type"] != "text" or block["text"]:
            kept_blocks.append(block)
    # The API rejects a message that ends with thinking, as a truncated response may.
    while kept_blocks and kept_blocks[-1]["type"] in _SIGNATURE_FIELDS:
        kept_blocks.pop()
    # Whitespace beside thinking, citations or a provider tool is the provider's own output.
    if any(
        block["type"] not in ("text", "tool_use") or block.get("citations") for block in kept_blocks
    ):
        return kept_blocks
    return [block for block in kept_blocks if not _is_blank_text(block)]


def _repair_input_blocks(
    outbound: OutboundRequest, blocks: list[JsonObject], pending_ids: set[str] | None
) -> list[JsonObject]:
    kept_blocks = []
    for block in blocks:
        if block["type"] == "tool_result" and pending_ids is not None:
            if block["tool_use_id"] not in pending_ids:
                outbound.add_warning(ORPHAN_RESULT_WARNING)
                continue
            # A call that is still running gets another result later.
            if block.get("status") != "running":
                pending_ids.remove(block["tool_use_id"])
        if not _is_blank_text(block):
            kept_blocks.append(block)
    return kept_blocks


def _is_blank_text(block: JsonObject) -> bool:
    return block["type"] == "text" and (not block["text"] or block["text"].isspace())


def _add_missing_results(
    outbound: OutboundRequest, messages: list[JsonObject], call_ids: list[str]
) -> None:
    """Empties `call_ids`. The API joins the new user message to any that follows it."""
    if call_ids:
        result = {"type": "tool_result", "content": MISSING_RESULT_TEXT, "is_error": True}
        results = [result | {"tool_use_id": call_id} for call_id in call_ids]
        messages.append({"role": "user", "content": results})
        outbound.add_warning(MISSING_RESULT_WARNING)
        call_ids.clear()


def convert_system_messages(outbound: OutboundRequest) -> None:
    """Replaces each system message by its text in tags, as translation does."""
    messages = outbound.body.get("messages") or ()
    if all(message["role"] != "system" for message in messages):
        return
    outbound.body["messages"] = converted_messages = []
    for message in messages:
        if message["role"] != "system":
            converted_messages.append(message)
            continue
        content = message["content"]
        blocks = [{"type": "text", "text": content}] if type(content) is str else content
        if tagged_blocks := [
            block | {"text": add_system_tags(block["text"])}
            for block in blocks
            if block["type"] == "text" and block["text"]
        ]:
            converted_messages.append({"role": "user", "content": tagged_blocks})


def repair_ending(outbound: OutboundRequest) -> None:
    """Repairs a prefill. A paused turn, which has a provider tool's blocks, stays as it is."""
    messages = outbound.body.get("messages")
    if not (messages and _is_prefill(messages[-1])):
        return
    last_message = messages[-1]
    if not outbound.model_rules.prefill:
        outbound.body["messages"] = [*messages, {"role": "user", "content": CONTINUE_TURN_TEXT}]
        outbound.add_warning(
            f"{outbound.target} cannot continue an assistant turn, "
            f"so a user turn saying {CONTINUE_TURN_TEXT!r} was added."
        )
        return
    # A prefill must not contain thinking or end in whitespace.
    content = last_message["content"]
    if type(content) is str:
        content = content.rstrip()
    elif content := [
        block for block in content if block["type"] == "text" and block["text"].strip()
    ]:
        content[-1] = content[-1] | {"text": content[-1]["text"].rstrip()}
    outbound.body["messages"] = [*messages[:-1], last_message | {"content": content}]


def _is_prefill(message: JsonObject) -> bool:
    blocks = parse_objects(message["content"])
    return message["role"] == "assistant" and all(
        block["type"] in _PREFILL_TYPES for block in blocks
    )


def find_thinking_conflict(outbound: OutboundRequest) -> str | None:
    """Returns the reason why the API would reject a thinking budget, or None."""
    messages, first_block_type = outbound.body.get("messages") or (), None
    if messages and _is_prefill(messages[-1]):
        return "cannot reason when it continues an assistant turn"
    for message in reversed(messages):
        block_types = [block["type"] for block in parse_objects(message["content"])] or ["text"]
        if message["role"] == "assistant":
            first_block_type = block_types[0]
        elif message["role"] == "user" and "tool_result" not in block_types:
            break
    if first_block_type in ("text", "tool_use"):
        return "cannot start to reason in the middle of a tool loop"
    return None
