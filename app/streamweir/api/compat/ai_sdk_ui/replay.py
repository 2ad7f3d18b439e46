"""Encodes the earlier steps of an assistant message as chunks, for a reconnecting client.

The client rebuilds the whole message from a replay, so it would lose the steps that preceded the
resumed one.
"""

from collections.abc import Iterator

from streamweir.api.compat.ai_sdk_ui.chunks import encode_chunk
from streamweir.api.compat.response_encoder import encode_data_frame, encode_json
from streamweir.stream.wire import JsonObject


def encode_earlier_steps(message: JsonObject) -> bytes:
    """`message` is a UI message that `ChatRequestBody` has validated."""
    frames = []
    if message.get("metadata") is not None:
        frames.append(encode_chunk("message-metadata", messageMetadata=message["metadata"]))
    is_step_open = False
    for index, part in enumerate(message["parts"]):
        if part["type"] == "step-start":
            frames += [encode_chunk("finish-step")] * is_step_open + [encode_chunk("start-step")]
            is_step_open = True
        else:
            frames += _encode_part(part, f"earlier-{index}")
    return b"".join(frames + [encode_chunk("finish-step")] * is_step_open)


def _encode_part(part: JsonObject, default_id: str) -> Iterator[bytes]:
    kind = part["type"]
    if kind in ("text", "reasoning"):
        part_id = part.get("id") or default_id
        yield encode_chunk(f"{kind}-start", id=part_id)
        yield encode_chunk(f"{kind}-delta", id=part_id, delta=part.get("text") or "")
        yield encode_chunk(
            f"{kind}-end", id=part_id, **_select_fields(part, "citations", "providerMetadata")
        )
    elif kind == "dynamic-tool" or kind.startswith("tool-"):
        yield from _encode_tool_part(part)
    else:
        # The remaining part types have the same fields as their chunks.
        yield encode_data_frame(part)


def _encode_tool_part(part: JsonObject) -> Iterator[bytes]:
    is_dynamic, state = part["type"] == "dynamic-tool", part.get("state")
    call_id = part["toolCallId"]
    fields = {
        "toolCallId": call_id,
        "toolName": part.get("toolName") if is_dynamic else part["type"].removeprefix("tool-"),
        "dynamic": is_dynamic or None,
        "providerMetadata": part.get("callProviderMetadata"),
        **_select_fields(part, "providerExecuted", "title", "toolMetadata"),
    }
    yield encode_chunk("tool-input-start", **fields)
    if state == "input-available":
        yield encode_chunk("tool-input-available", **fields, input=part.get("input") or {})
        return
    # A delta sets the input too. `tool-input-available` would make the client run the tool again.
    input_text = encode_json(part.get("input")).decode()
    yield encode_chunk("tool-input-delta", toolCallId=call_id, inputTextDelta=input_text)
    if approval := part.get("approval"):
        approval_id = approval.get("id", "")
        yield encode_chunk("tool-approval-request", approvalId=approval_id, toolCallId=call_id)
        if approval.get("approved") is not None:
            decision = _select_fields(approval, "approved", "reason")
            yield encode_chunk("tool-approval-response", approvalId=approval_id, **decision)
    if state in ("output-available", "output-error", "output-denied"):
        result = {"type": f"tool-{state}", "toolCallId": call_id}
        result |= _select_fields(part, "output", "errorText", "preliminary")
        if state == "output-available":
            result.setdefault("output", None)
        if metadata := part.get("resultProviderMetadata"):
            result["providerMetadata"] = metadata
        yield encode_data_frame(result)


def _select_fields(values: JsonObject, *names: str) -> JsonObject:
    return {name: values[name] for name in names if values.get(name) is not None}
