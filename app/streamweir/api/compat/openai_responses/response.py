"""Encodes native events as Responses events."""

import time
from typing import Final, assert_never

from msgspec import Raw

from streamweir.api.compat.openai_common import (
    build_error_event_fields,
    build_openai_error,
)
from streamweir.api.compat.openai_responses.call_items import close_call_item, open_call_item
from streamweir.api.compat.openai_responses.echoed_fields import build_echoed_fields
from streamweir.api.compat.openai_responses.item_writer import OutputItemWriter
from streamweir.api.compat.openai_responses.message_item import MessageAccumulator, build_part
from streamweir.api.compat.openai_responses.provider_items import (
    API,
    ProviderItemConverter,
    generate_item_id,
)
from streamweir.api.compat.openai_responses.tools import DeclaredTool
from streamweir.api.compat.response_encoder import (
    ResponseEncoder,
    build_cost_field,
    build_warnings_field,
    count_prompt_tokens,
    encode_json,
)
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall, Usage
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import AtomicBlock, Citation
from streamweir.stream.wire import JsonObject

_INCOMPLETE_REASONS: Final = {"length": "max_output_tokens", "error": "content_filter"}


class ResponsesResponseEncoder(ResponseEncoder):
    """Consecutive text blocks share one message, since Claude starts a block for each citation."""

    defers_text_end = True

    def __init__(self, model: str, request: JsonObject, tools: dict[str, DeclaredTool]) -> None:
        super().__init__(model)
        self._echoed_fields = build_echoed_fields(request)
        # An agent's tools and instructions are long, and each lifecycle event repeats them.
        for name in ("tools", "instructions"):
            self._echoed_fields[name] = Raw(encode_json(self._echoed_fields[name]))
        self._tools = tools
        self._created_at = int(time.time())
        self._writer = OutputItemWriter()
        self._is_call_signature_sent = False
        self._argument_fragments: list[str] = []
        self._provider_items = ProviderItemConverter()
        # The message of each text block, by content index.
        self._messages: dict[int, MessageAccumulator] = {}
        self._open_message: MessageAccumulator | None = None
        # The citations that wait for the end of their block, by content index.
        self._citations: dict[int | None, list[Citation]] = {}

    def encode_start(self) -> bytes:
        return (
            self._writer.encode_event(
                "response.created", response=self._build_response("in_progress")
            )
            + self.encode_ping()
        )

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        match start.type:
            case "text_start":
                return self._start_text()
            case "thinking_start":
                return self._start_reasoning()
            case _:
                assert_never(start)

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        self._is_call_signature_sent = completed_call is not None
        self._argument_fragments = []
        frames = self._close_message() + self._encode_signature_item(completed_call)
        tool = self._tools.get(start.name) or DeclaredTool(start.name)
        return frames + open_call_item(self._writer, tool, self.convert_call_id(start.id), start.id)

    def encode_delta(self, text: str) -> bytes:
        writer = self._writer
        kind = writer.item["type"]
        if kind == "function_call":
            self._argument_fragments.append(text)
        elif kind != "message" and kind != "reasoning":
            # These items need parsed arguments, so `encode_block_end` sends their content.
            return b""
        elif not writer.has_part:
            return writer.open_part() + writer.encode_delta(text)
        return writer.encode_delta(text)

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        match block.type:
            case "text":
                return self._end_text(block)
            case "thinking":
                return self._end_reasoning(block)
            case "toolCall":
                return self._end_call(block)
            case _:
                assert_never(block)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        origin = self.get_origin()
        items = self._provider_items.convert_block(block, origin)
        # Clients keep a compaction item whole, and drop the items before it.
        is_compaction = bool(items) and items[0]["type"] == "compaction"
        frames = b"" if is_compaction else self._encode_signature_item(block)
        return frames + b"".join(map(self._encode_whole_item, items))

    def encode_citation(self, citation: Citation) -> bytes:
        index = citation.content_index
        if index is None and self._messages and self._open_message is None:
            index = next(reversed(self._messages))
        if index is None or index not in self._messages:
            self._citations.setdefault(index, []).append(citation)
            return b""
        return self._encode_annotation(self._messages[index], citation)

    def encode_done(self, message: AssistantMessage) -> bytes:
        frames = self._finish_output()
        response = self._build_final_response(message)
        return frames + self._writer.encode_event(
            f"response.{response['status']}", response=response
        )

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        """The SDKs raise on `error`, and Codex waits for `response.failed`."""
        body = build_openai_error(error)
        frames = self._close_message()
        frames += self._writer.encode_event("error", **build_error_event_fields(body))
        final_fields = {
            "error": body,
            "output": self._writer.output,
            "usage": encode_usage(message.usage),
        }
        return frames + self._writer.encode_event(
            "response.failed", response=self._build_response("failed") | final_fields
        )

    def encode_ping(self) -> bytes:
        """Sends an event, since an SSE comment does not reset Codex's idle timer."""
        return self._writer.encode_event(
            "response.in_progress", response=self._build_response("in_progress")
        )

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        """Builds the output with the streaming methods, whose frames are not encoded."""
        self._writer.is_streamed = False
        citations = message.citations or ()
        for citation in citations:
            if citation.content_index is not None:
                self.encode_citation(citation)
        for block in self.iter_blocks(message):
            if block.type == "text":
                self._start_text()
            elif block.type == "thinking":
                self._start_reasoning()
            elif block.type == "toolCall":
                start = ToolCallStart(content_index=0, id=block.id, name=block.name)
                self.encode_call_start(start, block)
            else:
                self.encode_atomic_block(block)
                continue
            self.encode_block_end(block)
        for citation in citations:
            if citation.content_index is None:
                self.encode_citation(citation)
        self._finish_output()
        return self._build_final_response(message)

    def _build_response(self, status: str) -> JsonObject:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created_at,
            "completed_at": int(time.time()) if status == "completed" else None,
            "model": self.model,
            "status": status,
            "output": [],
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **self._echoed_fields,
        }

    def _build_final_response(self, message: AssistantMessage) -> JsonObject:
        final_fields = {
            "output": self._writer.output,
            "usage": encode_usage(message.usage),
            **build_warnings_field(message),
        }
        if self._provider_items.files:
            final_fields["files"] = self._provider_items.files
        if message.stop_reason not in _INCOMPLETE_REASONS:
            return self._build_response("completed") | final_fields
        details = {"incomplete_details": {"reason": _INCOMPLETE_REASONS[message.stop_reason]}}
        return self._build_response("incomplete") | final_fields | details

    def _finish_output(self) -> bytes:
        frames = self._close_message()
        return frames + b"".join(map(self._encode_whole_item, self._provider_items.flush_calls()))

    def _start_text(self) -> bytes:
        kind = "refusal" if self.has_refusal_text else "message"
        if self._open_message and self._open_message.kind == kind:
            return b""
        frames = self._close_message()
        message = MessageAccumulator(kind, len(self._writer.output))
        frames += self._writer.open_item(message.initial_item, kind) + self._writer.open_part()
        self._open_message = message
        return frames

    def _end_text(self, block: Text) -> bytes:
        message, origin = self._open_message, self.get_origin()
        assert message is not None
        message.add_block(self.content_index, block, origin)
        self._messages[self.content_index] = message
        frames = [
            self._encode_annotation(message, citation)
            for citation in self._citations.pop(self.content_index, ())
        ]
        # A Responses provider's blocks are separate messages, each with its own id and phase.
        return b"".join(frames) + (self._close_message() if origin.api == API else b"")

    def _encode_annotation(self, message: MessageAccumulator, citation: Citation) -> bytes:
        annotation = message.add_citation(citation)
        if annotation is None:
            return b""
        return self._writer.encode_event(
            "response.output_text.annotation.added",
            item_id=message.initial_item["id"],
            output_index=message.output_index,
            content_index=0,
            annotation_index=len(message.annotations) - 1,
            annotation=annotation,
        )

    def _close_message(self) -> bytes:
        message, self._open_message = self._open_message, None
        if message is None:
            return b""
        frames = b"".join(
            self._encode_annotation(message, citation) for citation in self._citations.pop(None, ())
        )
        item = message.build_completed_item()
        return frames + self._writer.close_part(item["content"][0]) + self._writer.close_item(item)

    def _start_reasoning(self) -> bytes:
        return self._close_message() + self._writer.open_item(_build_reasoning_item())

    def _end_reasoning(self, block: Thinking) -> bytes:
        writer = self._writer
        summary = [build_part("reasoning", block.thinking)] if block.thinking else []
        frames = writer.close_part(summary[0]) if writer.has_part else b""
        fields = {"summary": summary, "encrypted_content": self.encode_envelope(block)}
        return frames + writer.close_item(writer.item | fields)

    def _end_call(self, call: ToolCall) -> bytes:
        is_signature_pending = call.signature and not self._is_call_signature_sent
        signature = self.encode_envelope(call) if is_signature_pending else None
        return close_call_item(self._writer, call, "".join(self._argument_fragments), signature)

    def _encode_whole_item(self, item: JsonObject) -> bytes:
        return self._close_message() + self._writer.encode_whole_item(item)

    def _encode_signature_item(self, block: ToolCall | AtomicBlock | None) -> bytes:
        """Clients drop an item's unknown fields, so a preceding item carries its signature."""
        if not (block and block.signature):
            return b""
        signature = self.encode_envelope(block)
        return self._encode_whole_item(_build_reasoning_item() | {"encrypted_content": signature})


def _build_reasoning_item() -> JsonObject:
    return {"type": "reasoning", "id": generate_item_id("rs"), "summary": []}


def encode_usage(usage: Usage) -> JsonObject:
    return {
        "input_tokens": count_prompt_tokens(usage),
        "input_tokens_details": {
            "cached_tokens": usage.cache_read,
            "cache_write_tokens": usage.cache_write,
        },
        "output_tokens": usage.output,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning or 0},
        "total_tokens": usage.total_tokens,
        **build_cost_field(usage),
    }
