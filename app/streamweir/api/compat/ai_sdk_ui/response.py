"""Encodes native events as one step of a UI message."""

import re
from itertools import accumulate, pairwise
from typing import Final, assert_never

from streamweir.api.compat.ai_sdk_ui.chunks import encode_chunk, encode_error_frames
from streamweir.api.compat.provider_output import get_file_url
from streamweir.api.compat.response_encoder import (
    DONE_FRAME,
    ResponseEncoder,
    build_warnings_field,
    encode_json,
)
from streamweir.gateway.active_streams import CANCELLED_ERROR
from streamweir.providers.encoding.tool_identifiers import CallIdRule
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import (
    AssistantBlock,
    AtomicBlock,
    Citation,
    File,
    ProviderToolCall,
    ProviderToolResult,
)
from streamweir.stream.wire import JsonObject

# The gateway's key in a part's `providerMetadata`.
METADATA_NAMESPACE: Final = "streamweir"
_FINISH_REASONS: Final = {
    "stop": "stop",
    "length": "length",
    "toolUse": "tool-calls",
    "error": "content-filter",
}
_INCOMPLETE_CALL_TEXT: Final = "The tool was not run: its arguments were incomplete or not JSON."
_START_STEP_FRAME: Final = encode_chunk("start-step")
_FINISH_STEP_FRAME: Final = encode_chunk("finish-step")


class UiResponseEncoder(ResponseEncoder):
    call_id_rule = CallIdRule(re.compile(r".{1,512}"), 512)
    defers_text_end = True
    can_withdraw_calls = True

    def __init__(
        self,
        model: str,
        message_id: str | None,
        earlier_call_ids: set[str],
        documents: list[tuple[str, str | None]],
    ) -> None:
        """`message_id` is that of the assistant message that the response continues, if any."""
        super().__init__(model)
        # Maps the id of each provider tool call in the message to its `toolCallId`.
        self.provider_call_ids: dict[str, str] = {}
        self._message_id = message_id
        # The client finds a part by `toolCallId` in the whole chat, and some hosts repeat ids.
        self._used_call_ids = earlier_call_ids
        self._documents = documents
        self._call_id = ""
        self._delta_prefix = b""
        self._last_provider_call: tuple[int, str] | None = None
        self._sources: dict[str | int, JsonObject] = {}
        self._block_citations: list[tuple[Citation, JsonObject]] = []

    def convert_call_id(self, native_id: str) -> str:
        """Keeps a Responses item id, since the client treats `toolCallId` as opaque."""
        if not native_id or native_id in self._used_call_ids:
            native_id = self.call_id_rule.derive_id(native_id, self._used_call_ids)
        self._used_call_ids.add(native_id)
        return native_id

    def encode_start(self) -> bytes:
        return encode_chunk("start", messageId=self._message_id or self.id) + _START_STEP_FRAME

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        kind = b"text" if start.type == "text_start" else b"reasoning"
        part = (kind, start.content_index)
        self._block_citations = []
        self._delta_prefix = b'data: {"type":"%b-delta","id":"%d","delta":' % part
        return b'data: {"type":"%b-start","id":"%d"}\n\n' % part

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        self._call_id = self.convert_call_id(start.id)
        self._delta_prefix = (
            b'data: {"type":"tool-input-delta","toolCallId":%b,"inputTextDelta":'
            % encode_json(self._call_id)
        )
        return encode_chunk("tool-input-start", toolCallId=self._call_id, toolName=start.name)

    def encode_delta(self, text: str) -> bytes:
        return b"%b%b}\n\n" % (self._delta_prefix, encode_json(text))

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        has_envelope = block.signature or block.type == "thinking"
        metadata = self._build_part_metadata(block) if has_envelope else None
        part_id = str(self.content_index)
        match block.type:
            case "text":
                citations = _build_citations(block.text, self._block_citations) or None
                return encode_chunk(
                    "text-end", id=part_id, citations=citations, providerMetadata=metadata
                )
            case "thinking":
                return encode_chunk("reasoning-end", id=part_id, providerMetadata=metadata)
            case "toolCall":
                if block.arguments is None:
                    metadata = {METADATA_NAMESPACE: {"isIncomplete": True}}
                return self._encode_call_input(block, self._call_id, metadata)
            case _:
                assert_never(block)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        match block.type:
            case "providerToolCall":
                call_id = self.provider_call_ids[block.id] = self.convert_call_id(block.id)
                self._last_provider_call = self.content_index, block.id
                return self._encode_call_input(block, call_id, self._build_part_metadata(block))
            case "providerToolResult":
                return self._encode_provider_result(block)
            case "file":
                return self._encode_file(block)
            case "providerData":
                return self._encode_custom_part(block)
            case _:
                assert_never(block)

    def encode_citation(self, citation: Citation) -> bytes:
        source_key = citation.url or citation.document_index
        if source_key is None:
            source_key = -1 - len(self._sources)
        frame = self._encode_source(source_key, citation.title)
        if citation.content_index == self.content_index:
            self._block_citations.append((citation, self._sources[source_key]))
        return frame

    def encode_done(self, message: AssistantMessage) -> bytes:
        finish = encode_chunk(
            "finish",
            finishReason=_FINISH_REASONS[message.stop_reason],
            messageMetadata=_build_message_metadata(message),
        )
        return _FINISH_STEP_FRAME + finish + DONE_FRAME

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        """The client stops reading at `error`, so the metadata precedes it."""
        metadata = _build_message_metadata(message)
        frames = _FINISH_STEP_FRAME + encode_chunk("message-metadata", messageMetadata=metadata)
        # Any other abort, such as after `timeouts.resume_grace`, must not look like a user's stop.
        if error.message == CANCELLED_ERROR.message:
            return frames + encode_chunk("abort", reason=error.message) + DONE_FRAME
        return frames + encode_error_frames(error)

    def _build_part_metadata(self, block: AssistantBlock) -> JsonObject:
        signature = self.encode_envelope(block)
        return {METADATA_NAMESPACE: {"signature": signature}}

    def _encode_call_input(
        self, call: ToolCall | ProviderToolCall, call_id: str, metadata: JsonObject | None
    ) -> bytes:
        fields = {
            "toolCallId": call_id,
            "toolName": call.name,
            "providerExecuted": call.type == "providerToolCall" or None,
            "providerMetadata": metadata,
        }
        if call.arguments is not None:
            return encode_chunk("tool-input-available", **fields, input=call.arguments)
        raw_input = (call.raw_arguments if call.type == "toolCall" else None) or ""
        return encode_chunk(
            "tool-input-error", **fields, input=raw_input, errorText=_INCOMPLETE_CALL_TEXT
        )

    def _encode_provider_result(self, result: ProviderToolResult) -> bytes:
        """A result uses its call's part, and also a custom part if other blocks lie between."""
        follows_call = self._last_provider_call == (self.content_index - 1, result.tool_call_id)
        frames = [] if follows_call else [self._encode_custom_part(result)]
        if call_id := self.provider_call_ids.get(result.tool_call_id):
            fields = {
                "toolCallId": call_id,
                "providerExecuted": True,
                "providerMetadata": self._build_part_metadata(result) if follows_call else None,
            }
            if result.is_error:
                error_text = result.result or "The tool failed."
                frames.append(encode_chunk("tool-output-error", **fields, errorText=error_text))
            else:
                output = result.model_dump(include={"result", "sources"})
                frames.append(encode_chunk("tool-output-available", **fields, output=output))
        frames += (self._encode_source(item.url, item.title) for item in result.sources or ())
        return b"".join(frames)

    def _encode_file(self, file: File) -> bytes:
        url = get_file_url(file)
        if url is None:
            return self._encode_custom_part(file)
        return encode_chunk(
            "file",
            url=url,
            mediaType=file.mime_type,
            filename=file.name,
            providerMetadata=self._build_part_metadata(file),
        )

    def _encode_custom_part(self, block: AtomicBlock) -> bytes:
        metadata = self._build_part_metadata(block)
        if block.type == "file":
            metadata[METADATA_NAMESPACE] |= block.model_dump(exclude={"type", "signature"})
        kind = f"{METADATA_NAMESPACE}.{block.type}"
        return encode_chunk("custom", kind=kind, providerMetadata=metadata)

    def _encode_source(self, source_key: str | int, title: str | None) -> bytes:
        """`source_key` is a URL or a document index. Each source is sent once."""
        if source_key in self._sources:
            return b""
        fields: JsonObject
        if isinstance(source_key, str):
            kind, fields = "url", {"url": source_key, "title": title}
        else:
            is_known = 0 <= source_key < len(self._documents)
            media_type, name = self._documents[source_key] if is_known else ("text/plain", None)
            fields = {"mediaType": media_type, "title": title or name or "", "filename": name}
            kind = "document"
        fields = {name: value for name, value in fields.items() if value is not None}
        source_id = f"{self.id}-{len(self._sources)}"
        self._sources[source_key] = {"type": "source", "sourceType": kind, "id": source_id} | fields
        return encode_chunk(f"source-{kind}", sourceId=source_id, **fields)


def _build_message_metadata(message: AssistantMessage) -> JsonObject:
    return {
        "provider": message.provider,
        "model": message.model,
        "usage": message.usage.model_dump(),
        **build_warnings_field(message),
    }


def _build_citations(text: str, citations: list[tuple[Citation, JsonObject]]) -> list[JsonObject]:
    """Converts ranges from code points to UTF-16 code units, by which JavaScript indexes `text`."""
    bounds = (bound or 0 for citation, _ in citations for bound in (citation.start, citation.end))
    positions = sorted({0, *bounds})
    unit_counts = (
        len(text[start:end].encode("utf-16-le")) // 2 for start, end in pairwise(positions)
    )
    offsets = dict(zip(positions, accumulate(unit_counts, initial=0), strict=True))
    entries = []
    for citation, source in citations:
        entry: JsonObject = {"source": source}
        if citation.start is not None and citation.end is not None:
            entry |= {"startIndex": offsets[citation.start], "endIndex": offsets[citation.end]}
        if citation.cited_text is not None:
            entry["citedText"] = citation.cited_text
        entries.append(entry)
    return entries
