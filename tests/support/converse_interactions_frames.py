"""Builds the frames of Bedrock Converse and Gemini Interactions responses.

`response_builders.build_frames` calls these builders. Omit its last frames for a cut stream.
"""

import json
import struct
from zlib import crc32

# Bedrock pads each event with up to 62 characters.
_PADDING = "abcdefghijklmnopqrstuvwxyzABCDEF"


def _encode_json(value):
    """A lone surrogate becomes a JSON escape."""
    text = json.dumps(value, separators=(",", ":"), ensure_ascii=False)
    return text.encode(errors="backslashreplace")


def encode_binary_frame(headers, payload):
    """A frame of AWS's event stream. `headers` has string values, or is the encoded section."""
    section = headers
    if isinstance(headers, dict):
        section = b"".join(
            struct.pack(f"!B{len(name)}sBH", len(name), name.encode(), 7, len(value.encode()))
            + value.encode()
            for name, value in headers.items()
        )
    prelude = struct.pack("!II", len(section) + len(payload) + 16, len(section))
    frame = prelude + struct.pack("!I", crc32(prelude)) + section + payload
    return frame + struct.pack("!I", crc32(frame))


def encode_converse_event(event_type, **fields):
    headers = {
        ":event-type": event_type,
        ":content-type": "application/json",
        ":message-type": "event",
    }
    return encode_binary_frame(headers, _encode_json({**fields, "p": _PADDING}))


def encode_converse_exception(exception_type, message, **fields):
    headers = {":exception-type": exception_type, ":message-type": "exception"}
    return encode_binary_frame(headers, _encode_json({"message": message, **fields}))


def build_converse_block(index, *deltas, start=None):
    frames = [("contentBlockStart", {"start": start})] if start else []
    frames += [("contentBlockDelta", {"delta": delta}) for delta in deltas]
    return [
        encode_converse_event(event_type, contentBlockIndex=index, **fields)
        for event_type, fields in (*frames, ("contentBlockStop", {}))
    ]


def build_converse_ending(stop_reason="end_turn", **usage):
    usage = {"inputTokens": 12, "outputTokens": 34, **usage}
    return [
        encode_converse_event("messageStop", stopReason=stop_reason),
        encode_converse_event("metadata", usage=usage, metrics={"latencyMs": 1}),
    ]


def build_converse_frames(blocks, counts):
    yield encode_converse_event("messageStart", role="assistant")
    for index, block in enumerate(blocks):
        start, deltas = None, [{"text": delta} for delta in block.deltas]
        if hasattr(block, "name"):
            start = {"toolUse": {"toolUseId": block.id or f"tooluse_{index}", "name": block.name}}
            deltas = [{"toolUse": {"input": delta}} for delta in block.deltas]
        elif hasattr(block, "signature"):
            deltas += [{"signature": block.signature}] if block.signature else []
            deltas = [{"reasoningContent": delta} for delta in deltas]
        yield from build_converse_block(index, *deltas, start=start)
    stop_reason = "tool_use" if any(hasattr(block, "name") for block in blocks) else "end_turn"
    yield from build_converse_ending(
        stop_reason, inputTokens=counts.input, outputTokens=counts.output
    )


def encode_interaction_event(event_type, **fields):
    payload = _encode_json({**fields, "event_type": event_type})
    return b"event: %b\ndata: %b\n\n" % (event_type.encode(), payload)


def build_interaction_step(index, step, *deltas):
    return [
        encode_interaction_event("step.start", index=index, step=step),
        *(encode_interaction_event("step.delta", index=index, delta=delta) for delta in deltas),
        encode_interaction_event("step.stop", index=index),
    ]


def build_interaction_ending(status="completed", usage=None, **fields):
    usage = {"total_input_tokens": 12, "total_output_tokens": 34, **(usage or {})}
    interaction = {"status": status, "model": "served", "usage": usage, **fields}
    return [
        encode_interaction_event("interaction.completed", interaction=interaction),
        b"event: done\ndata: [DONE]\n\n",
    ]


def build_interactions_frames(blocks, counts):
    interaction = {"status": "in_progress", "model": "served"}
    yield encode_interaction_event("interaction.created", interaction=interaction)
    for index, block in enumerate(blocks):
        step = {"type": "model_output"}
        deltas = [{"type": "text", "text": delta} for delta in block.deltas]
        if hasattr(block, "name"):
            call_id = block.id or f"call_{index}"
            step = {"type": "function_call", "id": call_id, "name": block.name, "arguments": {}}
            deltas = [{"type": "arguments_delta", "arguments": delta} for delta in block.deltas]
        elif hasattr(block, "signature"):
            step = {"type": "thought"}
            deltas = [{"type": "thought_summary", "content": delta} for delta in deltas]
            if block.signature:
                deltas.append({"type": "thought_signature", "signature": block.signature})
        yield from build_interaction_step(index, step, *deltas)
    has_call = any(hasattr(block, "name") for block in blocks)
    usage = {"total_input_tokens": counts.input, "total_output_tokens": counts.output}
    yield from build_interaction_ending("requires_action" if has_call else "completed", usage)
