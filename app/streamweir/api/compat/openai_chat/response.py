"""Encodes native events as Chat Completions chunks."""

import time
from collections.abc import Container
from typing import Final, assert_never

from streamweir.api.compat.openai_common import (
    build_document_citation,
    build_openai_error,
    build_url_citation,
    get_custom_input,
)
from streamweir.api.compat.provider_output import encode_file, get_file_url
from streamweir.api.compat.response_encoder import (
    DONE_FRAME,
    ResponseEncoder,
    build_cost_field,
    build_warnings_field,
    count_prompt_tokens,
    encode_data_frame,
    encode_json,
    format_call_arguments,
    split_text,
)
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall, Usage
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import AtomicBlock, File
from streamweir.stream.wire import JsonObject

_FINISH_REASONS: Final = {
    "stop": "stop",
    "length": "length",
    "toolUse": "tool_calls",
    "error": "content_filter",
}
_CHOICE_TEMPLATE: Final = b'"choices":[{"index":0,"delta":%b,"finish_reason":null}]}\n\n'
_TEXT_DELTA_TEMPLATES: Final = {
    "text_start": b'{"content":%b}',
    "thinking_start": b'{"reasoning_content":%b}',
}
_REFUSAL_DELTA_TEMPLATE: Final = b'{"refusal":%b}'
_ARGUMENTS_DELTA_TEMPLATE: Final = b'{"tool_calls":[{"index":%d,"function":{"arguments":%%b}}]}'


class ChatResponseEncoder(ResponseEncoder):
    def __init__(self, model: str, include_usage: bool, custom_tool_names: Container[str]) -> None:
        super().__init__(model)
        self._custom_tool_names = custom_tool_names
        self._include_usage = include_usage
        self._text_length = self._call_count = self._detail_count = 0
        self._is_call_signature_sent = False
        # The offset of each text block in `content`, by content index.
        self._text_offsets: dict[int | None, int] = {}
        # Whether the last block was text without a signature.
        self._follows_unsigned_text = False
        self._image_count = 0
        # A delta chunk is `_chunk_prefix + _delta_template % text`. The template is empty in a
        # custom tool call, whose input is sent only after its arguments are parsed.
        self._chunk_prefix = self._delta_template = b""

    def encode_start(self) -> bytes:
        self._chunk_prefix = (
            b"data: %b," % encode_json(self._build_common_fields("chat.completion.chunk"))[:-1]
        )
        return self._encode_chunk({"role": "assistant", "content": ""})

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        is_refusal = start.type == "text_start" and self.has_refusal_text
        self._delta_template = _CHOICE_TEMPLATE % (
            _REFUSAL_DELTA_TEMPLATE if is_refusal else _TEXT_DELTA_TEMPLATES[start.type]
        )
        return b""

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        is_custom = start.name in self._custom_tool_names
        self._delta_template = (
            b"" if is_custom else _CHOICE_TEMPLATE % (_ARGUMENTS_DELTA_TEMPLATE % self._call_count)
        )
        self._is_call_signature_sent = completed_call is not None
        call = self._build_tool_call(start.id, start.name, None) | self._build_signature_field(
            completed_call
        )
        return self._encode_chunk({"tool_calls": [{"index": self._call_count, **call}]})

    def encode_delta(self, text: str) -> bytes:
        return (
            self._chunk_prefix + self._delta_template % encode_json(text)
            if self._delta_template
            else b""
        )

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        match block.type:
            case "text" | "thinking":
                return self._encode_detail_chunks(block)
            case "toolCall":
                return self._encode_final_call_chunks(block)
            case _:
                assert_never(block)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        frames, image = self._encode_detail_chunks(block), self._build_image(block)
        return frames + self._encode_chunk({"images": [image]}) if image else frames

    def _encode_final_call_chunks(self, block: ToolCall) -> bytes:
        """Encodes a custom tool's input, and a signature that the call's first chunk lacked."""
        index, self._call_count = self._call_count, self._call_count + 1
        is_custom = block.name in self._custom_tool_names
        input_fragments = split_text(get_custom_input(block)) if is_custom else []
        deltas: list[JsonObject] = [{"custom": {"input": fragment}} for fragment in input_fragments]
        if block.signature and not self._is_call_signature_sent:
            empty_delta = (
                {"custom": {"input": ""}} if is_custom else {"function": {"arguments": ""}}
            )
            deltas.append(empty_delta | self._build_signature_field(block))
        return b"".join(
            self._encode_chunk({"tool_calls": [{"index": index, **delta}]}) for delta in deltas
        )

    def encode_done(self, message: AssistantMessage) -> bytes:
        choice = {"index": 0, "delta": {}, "finish_reason": _FINISH_REASONS[message.stop_reason]}
        chunks = [{"choices": [choice], **build_warnings_field(message)}]
        # The SDK's accumulator cannot extend a list whose entries have no `index`.
        if source_fields := self._build_source_fields(message):
            chunks.insert(
                0, {"choices": [choice | {"delta": source_fields, "finish_reason": None}]}
            )
        if self._include_usage:
            chunks.append({"choices": [], "usage": _encode_usage(message.usage)})
        frames = (b"%b%b\n\n" % (self._chunk_prefix, encode_json(chunk)[1:]) for chunk in chunks)
        return b"".join(frames) + DONE_FRAME

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        return encode_data_frame({"error": build_openai_error(error)})

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        calls: list[JsonObject] = []
        details: list[JsonObject] = []
        images: list[JsonObject] = []
        for block in self.iter_blocks(message):
            if block.type == "toolCall":
                call = self._build_tool_call(block.id, block.name, block)
                calls.append(call | self._build_signature_field(block))
                self._call_count += 1
                continue
            details += self._build_reasoning_details(block)
            if block.type == "file" and (image := self._build_image(block)):
                images.append(image)
        text = "".join(block.text for block in message.content if block.type == "text")
        thinking = "".join(block.thinking for block in message.content if block.type == "thinking")
        optional_fields = {
            "tool_calls": calls,
            "reasoning_content": thinking,
            "reasoning_details": details,
            "images": images,
            **self._build_source_fields(message),
        }
        assistant_message = {
            "role": "assistant",
            "content": text or (None if calls else ""),
            "refusal": None,
        }
        if text and self.has_refusal_text:
            assistant_message |= {"content": None, "refusal": text}
        choice = {
            "index": 0,
            "message": assistant_message
            | {name: value for name, value in optional_fields.items() if value},
            "logprobs": None,
            "finish_reason": _FINISH_REASONS[message.stop_reason],
        }
        final_fields = {
            "choices": [choice],
            "usage": _encode_usage(message.usage),
            **build_warnings_field(message),
        }
        return self._build_common_fields("chat.completion") | final_fields

    def _build_common_fields(self, object_type: str) -> JsonObject:
        created = int(time.time())
        return {
            "id": f"chatcmpl-{self.id}",
            "object": object_type,
            "created": created,
            "model": self.model,
        }

    def _encode_chunk(self, delta: JsonObject) -> bytes:
        return self._chunk_prefix + _CHOICE_TEMPLATE % encode_json(delta)

    def _build_tool_call(self, call_id: str, name: str, block: ToolCall | None) -> JsonObject:
        """`block` is None at the start of a streamed call."""
        if name in self._custom_tool_names:
            custom = {"name": name, "input": get_custom_input(block) if block else ""}
            return {"id": self.convert_call_id(call_id), "type": "custom", "custom": custom}
        function = {"name": name, "arguments": format_call_arguments(block) if block else ""}
        return {"id": self.convert_call_id(call_id), "type": "function", "function": function}

    def _build_signature_field(self, call: ToolCall | None) -> JsonObject:
        """Uses the field of Google's Chat Completions endpoint, which clients already send back."""
        if not (call and call.signature):
            return {}
        return {"extra_content": {"google": {"thought_signature": self.encode_envelope(call)}}}

    def _build_image(self, block: AtomicBlock) -> JsonObject | None:
        """Returns an entry of `images`, which is OpenRouter's field for generated images."""
        if block.type != "file" or not _is_image(block):
            return None
        url = get_file_url(block)
        self._image_count += 1
        return {"type": "image_url", "index": self._image_count - 1, "image_url": {"url": url}}

    def _build_source_fields(self, message: AssistantMessage) -> JsonObject:
        """Returns `annotations`, and the extra fields for what has no form in this protocol."""
        annotations, document_citations = [], []
        for citation in message.citations or ():
            offset = self._text_offsets.get(citation.content_index, self._text_length)
            if citation.url:
                fields = build_url_citation(citation, offset)
                annotations.append({"type": "url_citation", "url_citation": fields})
            else:
                document_citations.append(build_document_citation(citation, offset))
        files = [
            encode_file(block)
            for block in message.content
            if block.type == "file" and not _is_image(block)
        ]
        lists = {"annotations": annotations, "citations": document_citations, "files": files}
        return {name: entries for name, entries in lists.items() if entries}

    def _build_reasoning_details(self, block: Text | Thinking | AtomicBlock) -> list[JsonObject]:
        """Returns the `reasoning_details` entries that restore `block` at its position."""
        details = []
        if block.type == "text":
            if block.signature and self._follows_unsigned_text:
                # Otherwise the signature would cover the preceding text too.
                details.append(self._build_reasoning_detail(Text(text="")))
            self._text_offsets[self.content_index] = self._text_length
            self._text_length += len(block.text)
        self._follows_unsigned_text = block.type == "text" and not block.signature
        return [*details, self._build_reasoning_detail(block)] if block.signature else details

    def _build_reasoning_detail(self, block: Text | Thinking | AtomicBlock) -> JsonObject:
        """The entry repeats the thinking text, as a turn may have several such blocks."""
        index, self._detail_count = self._detail_count, self._detail_count + 1
        return {
            "type": "reasoning.text",
            "index": index,
            "text": block.thinking if block.type == "thinking" else "",
            "signature": self.encode_envelope(block, (self._text_length, self._call_count)),
        }

    def _encode_detail_chunks(self, block: Text | Thinking | AtomicBlock) -> bytes:
        return b"".join(
            self._encode_chunk(
                {
                    "reasoning_details": [
                        {"type": detail["type"], "index": detail["index"], field: part}
                    ]
                }
            )
            for detail in self._build_reasoning_details(block)
            for field in ("text", "signature")
            for part in split_text(detail[field])
        )


def _is_image(file: File) -> bool:
    return file.mime_type.startswith("image/") and bool(file.data or file.url)


def _encode_usage(usage: Usage) -> JsonObject:
    return {
        "prompt_tokens": count_prompt_tokens(usage),
        "completion_tokens": usage.output,
        "total_tokens": usage.total_tokens,
        "prompt_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
        },
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning or 0},
        **build_cost_field(usage),
    }
