"""Responses of any length in each provider API's wire format, with one chunk per delta."""

import json
from collections.abc import Iterator
from typing import Any

from tests.support import converse_interactions_frames as frames

# One marker in each delta lets a client count them without parsing.
DELTA_MARKER = "§"
WORDS = [f"{word}{DELTA_MARKER} " for word in ("the", "quick", "fox", "ran", "far")]


def encode_data_frame(payload: Any, end: str = "\n\n") -> bytes:
    return f"data: {json.dumps(payload, separators=(',', ':'), ensure_ascii=False)}{end}".encode()


def encode_named_frame(kind: str, **fields: Any) -> bytes:
    return f"event: {kind}\n".encode() + encode_data_frame({"type": kind, **fields})


def build_fragments(delta_count: int, is_tool_call: bool) -> list[str]:
    words = [WORDS[index % len(WORDS)] for index in range(delta_count)]
    return ['{"text":"', *words, '"}'] if is_tool_call else words


def generate_anthropic_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    message = {
        "id": "msg_1",
        "type": "message",
        "role": "assistant",
        "model": "bench",
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": {"input_tokens": 12, "output_tokens": 1},
    }
    block = (
        {"type": "tool_use", "id": "toolu_1", "name": "write", "input": {}}
        if is_tool_call
        else {"type": "text", "text": ""}
    )
    head = encode_named_frame("message_start", message=message) + encode_named_frame(
        "content_block_start", index=0, content_block=block
    )
    for fragment in build_fragments(delta_count, is_tool_call):
        delta = (
            {"type": "input_json_delta", "partial_json": fragment}
            if is_tool_call
            else {"type": "text_delta", "text": fragment}
        )
        yield head + encode_named_frame("content_block_delta", index=0, delta=delta)
        head = b""
    stop = {"stop_reason": "tool_use" if is_tool_call else "end_turn", "stop_sequence": None}
    yield (
        encode_named_frame("content_block_stop", index=0)
        + encode_named_frame("message_delta", delta=stop, usage={"output_tokens": delta_count})
        + encode_named_frame("message_stop")
    )


def generate_chat_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    base = {"id": "chatcmpl-1", "object": "chat.completion.chunk", "created": 1, "model": "bench"}

    def encode_chunk(delta: dict[str, Any], finish: str | None = None) -> bytes:
        return encode_data_frame(
            {**base, "choices": [{"index": 0, "delta": delta, "finish_reason": finish}]}
        )

    call = {
        "index": 0,
        "id": "call_1",
        "type": "function",
        "function": {"name": "write", "arguments": ""},
    }
    head = encode_chunk(
        {"role": "assistant", **({"tool_calls": [call]} if is_tool_call else {"content": ""})}
    )
    for fragment in build_fragments(delta_count, is_tool_call):
        yield head + encode_chunk(
            {"tool_calls": [{"index": 0, "function": {"arguments": fragment}}]}
            if is_tool_call
            else {"content": fragment}
        )
        head = b""
    usage = {
        "prompt_tokens": 12,
        "completion_tokens": delta_count,
        "total_tokens": 12 + delta_count,
    }
    yield (
        encode_chunk({}, "tool_calls" if is_tool_call else "stop")
        + encode_data_frame({**base, "choices": [], "usage": usage})
        + b"data: [DONE]\n\n"
    )


def generate_responses_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    response = {
        "id": "resp_1",
        "object": "response",
        "created_at": 1,
        "model": "bench",
        "status": "in_progress",
        "output": [],
        "parallel_tool_calls": True,
        "tool_choice": "auto",
        "tools": [],
    }
    fragments = build_fragments(delta_count, is_tool_call)
    full_text, item_fields = "".join(fragments), {"item_id": "item_1", "output_index": 0}
    if is_tool_call:
        item = {
            "type": "function_call",
            "id": "item_1",
            "call_id": "call_1",
            "name": "write",
            "arguments": "",
        }
        done, part = {**item, "arguments": full_text}, b""
    else:
        item = {
            "type": "message",
            "id": "item_1",
            "role": "assistant",
            "status": "in_progress",
            "content": [],
        }
        text = {"type": "output_text", "text": "", "annotations": []}
        done = {**item, "status": "completed", "content": [{**text, "text": full_text}]}
        part = encode_named_frame(
            "response.content_part.added",
            **item_fields,
            content_index=0,
            part=text,
            sequence_number=2,
        )
    head = (
        encode_named_frame("response.created", response=response, sequence_number=0)
        + encode_named_frame(
            "response.output_item.added", output_index=0, item=item, sequence_number=1
        )
        + part
    )
    for index, fragment in enumerate(fragments, 3):
        if is_tool_call:
            yield head + encode_named_frame(
                "response.function_call_arguments.delta",
                **item_fields,
                delta=fragment,
                sequence_number=index,
            )
        else:
            yield head + encode_named_frame(
                "response.output_text.delta",
                **item_fields,
                content_index=0,
                delta=fragment,
                logprobs=[],
                sequence_number=index,
            )
        head = b""
    usage = {
        "input_tokens": 12,
        "output_tokens": delta_count,
        "total_tokens": 12 + delta_count,
        "input_tokens_details": {"cached_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }
    final = {**response, "status": "completed", "output": [done], "usage": usage}
    yield (
        encode_named_frame(
            "response.output_item.done", output_index=0, item=done, sequence_number=delta_count + 5
        )
        + encode_named_frame("response.completed", response=final, sequence_number=delta_count + 6)
    )


def generate_gemini_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    def encode_chunk(part: dict[str, Any], **candidate: Any) -> bytes:
        usage = {
            "promptTokenCount": 12,
            "candidatesTokenCount": delta_count,
            "totalTokenCount": 12 + delta_count,
        }
        content = {"parts": [part], "role": "model"}
        return encode_data_frame(
            {
                "candidates": [{"content": content, "index": 0, **candidate}],
                "usageMetadata": usage,
                "modelVersion": "bench",
                "responseId": "r1",
            },
            "\r\n\r\n",
        )

    if is_tool_call:
        yield encode_chunk(
            {
                "functionCall": {
                    "name": "write",
                    "args": {"text": "".join(build_fragments(delta_count, False))},
                }
            }
        )
    else:
        yield from (encode_chunk({"text": word}) for word in build_fragments(delta_count, False))
    yield encode_chunk({"text": ""}, finishReason="STOP")


def generate_converse_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    start = {"toolUse": {"toolUseId": "tooluse_1", "name": "write"}} if is_tool_call else None
    deltas = (
        {"toolUse": {"input": fragment}} if is_tool_call else {"text": fragment}
        for fragment in build_fragments(delta_count, is_tool_call)
    )
    first, *middle, last = frames.build_converse_block(0, *deltas, start=start)
    yield frames.encode_converse_event("messageStart", role="assistant") + first
    yield from middle
    stop_reason = "tool_use" if is_tool_call else "end_turn"
    yield b"".join([last, *frames.build_converse_ending(stop_reason, outputTokens=delta_count)])


def generate_interactions_frames(delta_count: int, is_tool_call: bool) -> Iterator[bytes]:
    call = {"type": "function_call", "id": "call_1", "name": "write", "arguments": {}}
    delta_type, field = ("arguments_delta", "arguments") if is_tool_call else ("text", "text")
    start, first, *middle, last = frames.build_interaction_step(
        0,
        call if is_tool_call else {"type": "model_output"},
        *({"type": delta_type, field: text} for text in build_fragments(delta_count, is_tool_call)),
    )
    interaction = {"status": "in_progress", "object": "interaction", "model": "bench"}
    created = frames.encode_interaction_event("interaction.created", interaction=interaction)
    yield created + start + first
    yield from middle
    status = "requires_action" if is_tool_call else "completed"
    ending = frames.build_interaction_ending(status, {"total_output_tokens": delta_count})
    yield b"".join([last, *ending])


def _encode_chat_delta(delta: dict[str, Any]) -> bytes:
    return encode_data_frame({"choices": [{"delta": delta}]})


def generate_cjk_chat_frames(delta_count: int) -> Iterator[bytes]:
    words = [
        f"{word}{DELTA_MARKER}" for word in ("你好", "世界🌏", "안녕하세요", "👩‍🔬", "こんにちは")
    ]
    yield from (
        _encode_chat_delta({"content": words[index % len(words)]}) for index in range(delta_count)
    )
    yield b"data: [DONE]\n\n"


def generate_interleaved_call_frames(delta_count: int) -> Iterator[bytes]:
    """Consecutive deltas belong to different tool calls, so none can be coalesced."""
    for fragment_index, fragment in enumerate(
        build_fragments(delta_count // 30, is_tool_call=True)
    ):
        for index in range(30):
            function = {"arguments": fragment} | ({} if fragment_index else {"name": "write"})
            yield _encode_chat_delta({"tool_calls": [{"index": index, "function": function}]})
    yield b"data: [DONE]\n\n"


def generate_image_frames(endpoint: str, image_bytes: int) -> Iterator[bytes]:
    """Responses repeats the image in its last event."""
    data = "AAAA" * (image_bytes // 3)
    if endpoint == "/responses":
        item = {"type": "image_generation_call", "id": "ig_1", "status": "in_progress"}
        yield encode_named_frame("response.output_item.added", output_index=0, item=item)
        item |= {"status": "completed", "output_format": "png", "result": data}
        yield encode_named_frame("response.output_item.done", output_index=0, item=item)
        response = {"id": "resp_1", "status": "completed", "output": [item]}
        yield encode_named_frame("response.completed", response=response)
    elif endpoint == "/chat/completions":
        image = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
        yield encode_data_frame({"choices": [{"delta": {"images": [image]}}]})
        yield encode_data_frame({"choices": [{"delta": {}, "finish_reason": "stop"}]})
        yield b"data: [DONE]\n\n"
    else:
        content = {"parts": [{"inlineData": {"mimeType": "image/png", "data": data}}]}
        candidate = {"content": content, "finishReason": "STOP"}
        yield encode_data_frame({"candidates": [candidate]}, "\r\n\r\n")


CHAT_ONLY_GENERATORS = {"cjk": generate_cjk_chat_frames, "calls": generate_interleaved_call_frames}
GENERATORS_BY_ENDPOINT = {
    ":streamGenerateContent": generate_gemini_frames,
    "/chat/completions": generate_chat_frames,
    "/responses": generate_responses_frames,
    "/converse-stream": generate_converse_frames,
    "/interactions": generate_interactions_frames,
    "/messages": generate_anthropic_frames,
}
