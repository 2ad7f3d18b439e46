"""Checks the `contents` of a forwarded generateContent request, and repairs their signatures."""

from typing import Any

from streamweir.api.compat.gemini.proto_json import normalize_value
from streamweir.api.compat.gemini.signatures import (
    PACKED_SIGNATURE_PREFIX,
    convert_to_standard_base64,
)
from streamweir.api.compat.passthrough.outbound_request import Inspection, OutboundRequest
from streamweir.providers.encoding.history import PLACEHOLDER_CALL_SIGNATURE
from streamweir.providers.token_counts import parse_objects
from streamweir.stream.wire import JsonObject


def inspect_contents(contents: Any) -> Inspection:
    """`contents` has been normalized."""
    inspection = Inspection()
    try:
        inspection.requires_translation = not contents
        _inspect_turns(contents or [], inspection)
    except (TypeError, AttributeError):
        inspection.requires_translation = True
    return inspection


def _inspect_turns(contents: list[JsonObject], inspection: Inspection) -> None:
    """Gemini requires each model turn's calls to have as many responses in the next turn."""
    unanswered_count, was_model, has_defect = 0, False, False
    for content in contents:
        role, parts = content.get("role"), content.get("parts")
        has_defect |= not parts or role not in ("user", "model", "function", None, "")
        is_model = role == "model"
        has_defect |= is_model and not was_model and unanswered_count != 0
        was_model = is_model
        for part in parts or ():
            if signature := part.get("thoughtSignature"):
                inspection.needs_history_repair = True
                has_defect |= signature.startswith(PACKED_SIGNATURE_PREFIX)
            if part.get("functionCall"):
                inspection.needs_history_repair = True
                unanswered_count += 1
            elif response := part.get("functionResponse"):
                unanswered_count -= 1
                inspection.has_media |= "parts" in response
            elif "text" not in part:
                inspection.has_media = True
    inspection.prefers_translation = has_defect or unanswered_count != 0


def repair_signatures(request: JsonObject, outbound: OutboundRequest) -> None:
    """Replaces `request["contents"]` only if a signature is invalid at the target, or missing."""
    contents = request.get("contents")
    if type(contents) is list and _find_replacements(contents, outbound):
        request["contents"] = contents = normalize_value(contents)
        for part, signature in _find_replacements(contents, outbound):
            part.pop("thoughtSignature", None)
            if signature:
                part["thoughtSignature"] = signature


def _find_replacements(
    contents: list[Any], outbound: OutboundRequest
) -> list[tuple[JsonObject, str | None]]:
    """Returns each part that needs another signature, with that signature."""
    replacements: list[tuple[JsonObject, str | None]] = []
    # Gemini checks only the steps since the user last wrote.
    unsigned_calls: list[JsonObject] = []
    is_first_call = True
    for content in parse_objects(contents):
        if content.get("role") != "model":
            is_first_call = True
            parts = parse_objects(content.get("parts"))
            if not any("functionResponse" in part or "function_response" in part for part in parts):
                unsigned_calls.clear()
            continue
        for part in parse_objects(content.get("parts")):
            signature = part.get("thoughtSignature") or part.get("thought_signature")
            if signature and not _is_valid_signature(signature, outbound):
                signature = None
                replacements.append((part, None))
            if is_first_call and (part.get("functionCall") or part.get("function_call")):
                is_first_call = False
                if not signature and outbound.model_rules.signed_calls:
                    unsigned_calls.append(part)
    return replacements + [(part, PLACEHOLDER_CALL_SIGNATURE) for part in unsigned_calls]


def _is_valid_signature(signature: Any, outbound: OutboundRequest) -> bool:
    if signature == PLACEHOLDER_CALL_SIGNATURE:
        return True
    if not isinstance(signature, str) or signature.startswith(PACKED_SIGNATURE_PREFIX):
        return False
    return outbound.resolve_signature(convert_to_standard_base64(signature)) is not None
