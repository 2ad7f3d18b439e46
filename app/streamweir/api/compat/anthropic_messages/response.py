"""Encodes native events and errors in the Anthropic Messages format."""

import re
from typing import Final, assert_never

from streamweir.api.compat.anthropic_messages.block_writer import ContentBlockWriter
from streamweir.api.compat.anthropic_messages.errors import encode_error_frame
from streamweir.api.compat.anthropic_messages.provider_blocks import (
    API,
    DIRECT_CALLER,
    ServerToolConverter,
    convert_citation,
    get_vendor_block,
    get_vendor_citations,
)
from streamweir.api.compat.provider_output import encode_file
from streamweir.api.compat.response_encoder import (
    ResponseEncoder,
    build_cost_field,
    build_warnings_field,
    encode_json,
    encode_named_frame,
)
from streamweir.providers.adapters.anthropic_messages.blocks import CONTAINER_TYPE
from streamweir.providers.block_signatures import read_unverified_block
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.stream import AssistantMessage, ErrorInfo, Thinking, ToolCall, Usage
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import AssistantBlock, AtomicBlock, Citation, Source, Text
from streamweir.stream.wire import JsonObject

_STOP_REASONS: Final = {
    "stop": "end_turn",
    "length": "max_tokens",
    "toolUse": "tool_use",
    "error": "refusal",
}
_REFUSAL_CATEGORY: Final = re.compile(r"[a-z_]{1,64}")
# (native, raw) stop reasons for which the raw one is valid in this protocol and more specific.
_SPECIFIC_STOP_REASONS: Final = {
    ("stop", "stop_sequence"),
    ("length", "model_context_window_exceeded"),
    ("length", "pause_turn"),
}
_FILES_WARNING: Final = "Messages has no block for a generated file, so it is in the field `files`."
_EMPTY_BLOCKS: Final[dict[str, JsonObject]] = {
    "text_start": {"type": "text", "text": "", "citations": None},
    "thinking_start": {"type": "thinking", "thinking": "", "signature": ""},
}


def _encode_usage(usage: Usage) -> JsonObject:
    tool_calls = usage.provider_tool_calls or {}
    server_tool_use = {
        "web_search_requests": tool_calls.get("webSearch", 0),
        "web_fetch_requests": tool_calls.get("webFetch", 0),
    }
    return {
        "input_tokens": usage.input,
        "cache_read_input_tokens": usage.cache_read,
        "cache_creation_input_tokens": usage.cache_write,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": usage.reasoning or 0},
        "server_tool_use": server_tool_use if tool_calls else None,
        **build_cost_field(usage),
    }


_UNREPORTED_USAGE_FIELDS: Final = dict.fromkeys(
    ("cache_creation", "inference_geo", "service_tier", "speed")
)
_EMPTY_FIELDS: Final = {
    **dict.fromkeys(("container", "diagnostics", "stop_reason", "stop_sequence", "stop_details")),
    "usage": _encode_usage(Usage()) | _UNREPORTED_USAGE_FIELDS,
}


class MessagesResponseEncoder(ResponseEncoder):
    """Starts a text or thinking block at its first delta, to detect signature-only blocks.

    A signature-only thinking block is deferred until the next block starts, because clients
    treat the last block as the response text.
    """

    call_id_rule = DEFAULT_CALL_ID_RULE
    prewarm_stop_reason = "length"
    defers_text_end = True

    def __init__(
        self, model: str, *, has_search_tool: bool = False, accepts_compaction: bool = False
    ) -> None:
        super().__init__(model)
        self._has_search_tool, self._accepts_compaction = has_search_tool, accepts_compaction
        self._writer = ContentBlockWriter()
        self._unstarted_block: JsonObject | None = None
        self._server_tools = ServerToolConverter()
        # The unsent citations, by content index.
        self._citations: dict[int | None, list[Citation]] = {}
        self._listed_urls: set[str] = set()
        self._files: list[JsonObject] = []
        self._container: JsonObject | None = None

    def encode_start(self) -> bytes:
        return encode_named_frame("message_start", message=self._build_message([]))

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        self._unstarted_block = _EMPTY_BLOCKS[start.type]
        return b""

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        self._writer.deferred_blocks += self._build_signature_blocks(completed_call)
        return self._writer.open_block(self._build_tool_use_block(start.id, start.name, {}))

    def encode_delta(self, text: str) -> bytes:
        if self._unstarted_block is None:
            return self._writer.delta_template % encode_json(text)
        block, self._unstarted_block = self._unstarted_block, None
        return self._writer.open_block(block) + self._writer.delta_template % encode_json(text)

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        is_started, self._unstarted_block = self._unstarted_block is None, None
        match block.type:
            case "text":
                if not is_started:
                    return b""
                frames = [
                    self._writer.encode_field_delta("citations_delta", "citation", citation)
                    for citation in self._take_citations(block)
                ]
                return b"".join(frames) + self._writer.close_block()
            case "toolCall":
                return self._writer.close_block()
            case "thinking":
                if is_started:
                    return self._writer.close_block(self.encode_envelope(block))
                if block.signature:
                    self._writer.deferred_blocks.append(self._build_thinking_block(block))
                return b""
            case _:
                assert_never(block)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        signature_blocks, visible_block = self._convert_atomic_block(block)
        self._writer.deferred_blocks += [*signature_blocks, *filter(None, [visible_block])]
        return self._writer.flush_deferred_blocks() if visible_block else b""

    def encode_citation(self, citation: Citation) -> bytes:
        self._citations.setdefault(citation.content_index, []).append(citation)
        return b""

    def encode_done(self, message: AssistantMessage) -> bytes:
        source_blocks = self._build_source_blocks(message)
        self._writer.deferred_blocks += source_blocks
        has_content = source_blocks or self._writer.block_index < 0
        frames = self._writer.flush_deferred_blocks() if has_content else b""
        stop_fields = {
            "delta": self._build_stop_fields(message),
            "usage": _encode_usage(message.usage),
            **self._build_extra_fields(message),
        }
        return (
            frames
            + encode_named_frame("message_delta", **stop_fields)
            + encode_named_frame("message_stop")
        )

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        return encode_error_frame(error)

    def encode_ping(self) -> bytes:
        return encode_named_frame("ping")

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        content: list[JsonObject] = []
        # The length of `content` without its trailing signature-only thinking blocks.
        trimmed_length = 0
        for citation in message.citations or ():
            self.encode_citation(citation)
        if unanchored := self._citations.pop(None, None):
            indexes = (
                i for i, block in enumerate(message.content) if block.type == "text" and block.text
            )
            self._citations.setdefault(max(indexes, default=None), []).extend(unanchored)
        for block in self.iter_blocks(message):
            signature_blocks, visible_block = self._convert_block(block)
            content += signature_blocks
            if visible_block:
                content.append(visible_block)
                trimmed_length = len(content)
        if source_blocks := self._build_source_blocks(message):
            content += source_blocks
            trimmed_length = len(content)
        return self._build_final_message(content[:trimmed_length] or content, message)

    def _convert_block(self, block: AssistantBlock) -> tuple[list[JsonObject], JsonObject | None]:
        """Returns the blocks that only carry a signature, and the block that the user sees."""
        match block.type:
            case "text":
                if not block.text:
                    return [], None
                citations = self._take_citations(block) or None
                return [], {"type": "text", "text": block.text, "citations": citations}
            case "thinking":
                if block.thinking:
                    return [], self._build_thinking_block(block)
                return [self._build_thinking_block(block)] if block.signature else [], None
            case "toolCall":
                tool_use = self._build_tool_use_block(block.id, block.name, block.arguments or {})
                return self._build_signature_blocks(block), tool_use
            case _:
                return self._convert_atomic_block(block)

    def _convert_atomic_block(
        self, block: AtomicBlock
    ) -> tuple[list[JsonObject], JsonObject | None]:
        if block.type == "providerData" and block.name == CONTAINER_TYPE:
            fields = read_unverified_block(block.signature) or {}
            envelope = self.encode_envelope(block)
            self._container = {
                "id": envelope,
                "expires_at": fields.get("expires_at"),
                "skills": None,
            }
            return [], None
        is_from_vendor = self.get_origin().api == API
        is_compaction = block.type == "providerData" and block.name == "compaction"
        if is_compaction and is_from_vendor and self._accepts_compaction:
            # It has no envelope, because other models need its summary too.
            return [], read_unverified_block(block.signature)
        if block.type == "file":
            signature = self.encode_envelope(block)
            self._files.append(encode_file(block) | {"signature": signature})
        visible_block = get_vendor_block(block) if is_from_vendor else None
        if visible_block is None and block.type == "providerToolCall":
            visible_block = self._server_tools.convert_call(block)
        elif visible_block is None and block.type == "providerToolResult":
            visible_block = self._server_tools.convert_result(block)
        if block.type == "providerToolResult" and visible_block:
            self._listed_urls.update(source.url for source in block.sources or ())
        is_in_files = block.type == "file" and visible_block is None
        return [] if is_in_files else self._build_signature_blocks(block), visible_block

    def _take_citations(self, block: Text) -> list[JsonObject]:
        """Returns the citations of the current block, and the pending ones that have no block."""
        if not (self._citations or block.signature):
            return []
        citations = [
            *self._citations.pop(self.content_index, ()),
            *self._citations.pop(None, ()),
        ]
        if self.get_origin().api == API and (vendor_citations := get_vendor_citations(block)):
            return vendor_citations
        return [convert_citation(citation, block.text) for citation in citations]

    def _build_source_blocks(self, message: AssistantMessage) -> list[JsonObject]:
        """Lists the cited pages that are in no search result, where Claude Code reads its links."""
        if self._has_search_tool and self.get_origin().api != API:
            citations = message.citations or []
        else:
            citations = [citation for late in self._citations.values() for citation in late]
        sources = {
            citation.url: Source(url=citation.url, title=citation.title)
            for citation in citations
            if citation.url and citation.url not in self._listed_urls
        }
        return self._server_tools.convert_sources(sources.values()) if sources else []

    def _build_message(self, content: list[JsonObject]) -> JsonObject:
        """Token counts are not known at the start; `message_delta` carries all of them."""
        return {
            "id": f"msg_{self.id}",
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": content,
            **_EMPTY_FIELDS,
        }

    def _build_final_message(
        self, content: list[JsonObject], message: AssistantMessage
    ) -> JsonObject:
        return {
            **self._build_message(content),
            **self._build_stop_fields(message),
            "usage": _encode_usage(message.usage) | _UNREPORTED_USAGE_FIELDS,
            **self._build_extra_fields(message),
        }

    def _build_extra_fields(self, message: AssistantMessage) -> JsonObject:
        if not self._files:
            return build_warnings_field(message)
        return {"files": self._files, "warnings": [*(message.warnings or ()), _FILES_WARNING]}

    def _build_stop_fields(self, message: AssistantMessage) -> JsonObject:
        reason, raw_reason = _STOP_REASONS[message.stop_reason], message.raw_stop_reason
        if raw_reason and (message.stop_reason, raw_reason) in _SPECIFIC_STOP_REASONS:
            reason = raw_reason
        elif message.stop_reason == "stop" and self.has_refusal_text:
            reason = "refusal"
        details = self._build_refusal_details(message) if reason == "refusal" else None
        return {
            "stop_reason": reason,
            "stop_sequence": message.stop_sequence,
            "stop_details": details,
            "container": self._container,
        }

    def _build_refusal_details(self, message: AssistantMessage) -> JsonObject:
        decoder = self.generation.decoder
        category, explanation = decoder.stop_category, decoder.stop_detail
        if not (isinstance(category, str) and _REFUSAL_CATEGORY.fullmatch(category)):
            category = None
        # `error_message` quotes the explanation, with secrets redacted and its length limited.
        if explanation and explanation not in (message.error_message or ""):
            explanation = message.error_message
        return {"type": "refusal", "category": category, "explanation": explanation}

    def _build_tool_use_block(self, call_id: str, name: str, arguments: JsonObject) -> JsonObject:
        return {
            "type": "tool_use",
            "id": self.convert_call_id(call_id),
            "name": name,
            "input": arguments,
            "caller": DIRECT_CALLER,
        }

    def _build_thinking_block(self, block: Thinking) -> JsonObject:
        signature = self.encode_envelope(block)
        if block.redacted:
            return {"type": "redacted_thinking", "data": signature}
        return {"type": "thinking", "thinking": block.thinking, "signature": signature}

    def _build_signature_blocks(self, block: ToolCall | AtomicBlock | None) -> list[JsonObject]:
        """Only thinking has a signature field, so a preceding block carries any other signature."""
        if not (block and block.signature):
            return []
        signature = self.encode_envelope(block)
        return [{"type": "redacted_thinking", "data": signature}]
