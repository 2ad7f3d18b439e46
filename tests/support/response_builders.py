"""Builds the SSE frames of a response, in the format of any provider API."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.converse_interactions_frames import (
    build_converse_frames,
    build_interactions_frames,
)

FIXTURES_DIRECTORY = Path(__file__).parent.parent / "fixtures"


class TextSpec:
    def __init__(self, *deltas):
        self.deltas = deltas


class ThinkingSpec:
    def __init__(self, *deltas, signature=None):
        self.deltas, self.signature = deltas, signature


class ToolCallSpec:
    def __init__(self, name, *deltas, id=None):
        self.name, self.deltas, self.id = name, deltas, id


@dataclass
class UsageSpec:
    input: int = 12
    output: int = 34


def encode_frame(payload, name=None):
    return ((f"event: {name}\n" if name else "") + f"data: {json.dumps(payload)}\n\n").encode()


def encode_named_frame(event_type, **fields):
    return encode_frame({"type": event_type, **fields}, event_type)


def build_frames(api, *blocks, counts=None):
    return list(_FRAME_BUILDERS[api](blocks, counts or UsageSpec()))


def build_stream_body(api, *blocks, counts=None):
    return b"".join(build_frames(api, *blocks, counts=counts))


def load_fixture_cases():
    """Returns each fixture by name, as (api, body, description with the expected result)."""
    return {
        f"{path.parent.name}/{path.stem}": (
            path.parent.name,
            path.with_suffix(".sse").read_bytes(),
            json.loads(path.read_text(encoding="utf-8")),
        )
        for path in sorted(FIXTURES_DIRECTORY.glob("*/*.json"))
    }


def _has_call(blocks):
    return any(isinstance(block, ToolCallSpec) for block in blocks)


def _build_anthropic_frames(blocks, counts):
    usage = {"input_tokens": counts.input, "output_tokens": 1}
    yield encode_named_frame(
        "message_start", message={"id": "msg_1", "model": "served", "usage": usage}
    )
    for index, block in enumerate(blocks):
        if isinstance(block, ToolCallSpec):
            call_id = block.id or f"toolu_{index}"
            start = {"type": "tool_use", "id": call_id, "name": block.name, "input": {}}
            event_type, field = "input_json_delta", "partial_json"
        else:
            field = "text" if isinstance(block, TextSpec) else "thinking"
            start, event_type = {"type": field, field: ""}, f"{field}_delta"
        yield encode_named_frame("content_block_start", index=index, content_block=start)
        for delta in block.deltas:
            yield encode_named_frame(
                "content_block_delta", index=index, delta={"type": event_type, field: delta}
            )
        if getattr(block, "signature", None):
            delta = {"type": "signature_delta", "signature": block.signature}
            yield encode_named_frame("content_block_delta", index=index, delta=delta)
        yield encode_named_frame("content_block_stop", index=index)
    stop = {"stop_reason": "tool_use" if _has_call(blocks) else "end_turn"}
    yield encode_named_frame("message_delta", delta=stop, usage={"output_tokens": counts.output})
    yield encode_named_frame("message_stop")


def _build_responses_frames(blocks, counts):
    response, output = {"id": "resp_1", "model": "served"}, []
    yield encode_named_frame("response.created", response=response)
    for index, block in enumerate(blocks):
        full_text = "".join(block.deltas)
        if isinstance(block, ToolCallSpec):
            call_id, event_type = block.id or f"call_{index}", "function_call_arguments"
            item = {"type": "function_call", "id": f"fc_{index}", "call_id": call_id}
            item["name"] = block.name
            done = {**item, "arguments": full_text}
        elif isinstance(block, ThinkingSpec):
            item, event_type = {"type": "reasoning", "id": f"rs_{index}"}, "reasoning_summary_text"
            summary = [{"type": "summary_text", "text": full_text}]
            done = {**item, "summary": summary, "encrypted_content": block.signature}
        else:
            item, event_type = {"type": "message", "id": f"msg_{index}"}, "output_text"
            done = {**item, "content": [{"type": "output_text", "text": full_text}]}
        yield encode_named_frame("response.output_item.added", output_index=index, item=item)
        for delta in block.deltas:
            yield encode_named_frame(
                f"response.{event_type}.delta", output_index=index, delta=delta
            )
        yield encode_named_frame("response.output_item.done", output_index=index, item=done)
        output.append(done)
    usage = {"input_tokens": counts.input, "output_tokens": counts.output}
    final = {**response, "status": "completed", "output": output, "usage": usage}
    yield encode_named_frame("response.completed", response=final)


def encode_chat_chunk(delta, finish=None):
    choice = {"index": 0, "delta": delta, "finish_reason": finish}
    return encode_frame({"id": "chatcmpl-1", "model": "served", "choices": [choice]})


def _build_chat_frames(blocks, counts):
    yield encode_chat_chunk({"role": "assistant", "content": ""})
    for index, block in enumerate(blocks):
        if isinstance(block, ToolCallSpec):
            start = {"id": block.id or f"call_{index}", "function": {"name": block.name}}
            for call in (
                start,
                *({"function": {"arguments": fragment}} for fragment in block.deltas),
            ):
                yield encode_chat_chunk({"tool_calls": [{"index": index, **call}]})
            continue
        for delta in block.deltas:
            if isinstance(block, TextSpec):
                yield encode_chat_chunk({"content": delta})
            else:
                detail = {"type": "reasoning.text", "index": index, "text": delta}
                details = {"reasoning_details": [detail]} if block.signature else {}
                yield encode_chat_chunk({"reasoning": delta, **details})
        if getattr(block, "signature", None):
            detail = {"type": "reasoning.text", "index": index, "signature": block.signature}
            yield encode_chat_chunk({"reasoning_details": [detail]})
    yield encode_chat_chunk({}, "tool_calls" if _has_call(blocks) else "stop")
    usage = {"prompt_tokens": counts.input, "completion_tokens": counts.output}
    yield encode_frame({"choices": [], "usage": usage})
    yield b"data: [DONE]\n\n"


def encode_gemini_chunk(*parts, finish=None, **fields):
    candidate = {"content": {"role": "model", "parts": parts}, "finishReason": finish}
    return encode_frame({"candidates": [candidate], "modelVersion": "served", **fields})


def _build_gemini_frames(blocks, counts):
    for block in blocks:
        if isinstance(block, ToolCallSpec):
            arguments = json.loads("".join(block.deltas) or "{}")
            yield encode_gemini_chunk(
                {"functionCall": {"id": block.id, "name": block.name, "args": arguments}}
            )
            continue
        is_thought = isinstance(block, ThinkingSpec)
        for delta in block.deltas:
            yield encode_gemini_chunk({"text": delta, "thought": is_thought})
        if is_thought and block.signature:
            yield encode_gemini_chunk(
                {"text": "", "thought": True, "thoughtSignature": block.signature}
            )
    usage = {"promptTokenCount": counts.input, "candidatesTokenCount": counts.output}
    yield encode_gemini_chunk(finish="STOP", usageMetadata=usage)


_FRAME_BUILDERS = {
    "anthropic-messages": _build_anthropic_frames,
    "openai-responses": _build_responses_frames,
    "openai-chat": _build_chat_frames,
    "google-generative-ai": _build_gemini_frames,
    "google-interactions": build_interactions_frames,
    "bedrock-converse": build_converse_frames,
}
