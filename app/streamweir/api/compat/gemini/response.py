"""Encodes native events and errors in the format of Gemini's generateContent."""

from typing import Final, assert_never

from streamweir.api.compat.gemini.grounding import build_source_metadata
from streamweir.api.compat.gemini.signatures import PackedBlock, pack_thought_signature
from streamweir.api.compat.provider_output import get_executed_code
from streamweir.api.compat.response_encoder import (
    ResponseEncoder,
    build_cost_field,
    build_warnings_field,
    count_prompt_tokens,
    encode_data_frame,
    encode_json,
)
from streamweir.common.errors import get_error_status
from streamweir.providers.encoding.tool_identifiers import DEFAULT_CALL_ID_RULE
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall, Usage
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import AssistantBlock, AtomicBlock
from streamweir.stream.wire import JsonObject

# The Python SDK fails on an SSE comment.
PING: Final = b"\n"
_FINISH_REASONS: Final = {
    "stop": "STOP",
    "toolUse": "STOP",
    "length": "MAX_TOKENS",
    "error": "SAFETY",
}
# Gemini's own reasons for a filtered response, which are more specific than SAFETY.
_FILTER_REASONS: Final = frozenset(
    {
        "BLOCKLIST", "IMAGE_PROHIBITED_CONTENT", "IMAGE_RECITATION", "IMAGE_SAFETY", "LANGUAGE",
        "PROHIBITED_CONTENT", "RECITATION", "SPII",
    }
)  # fmt: skip
_STATUS_NAMES: Final = {
    400: "INVALID_ARGUMENT",
    401: "UNAUTHENTICATED",
    403: "PERMISSION_DENIED",
    404: "NOT_FOUND",
    409: "ABORTED",
    413: "INVALID_ARGUMENT",
    429: "RESOURCE_EXHAUSTED",
    499: "CANCELLED",
    500: "INTERNAL",
    504: "DEADLINE_EXCEEDED",
}
_DETAIL_TYPE_PREFIX: Final = "type.googleapis.com/google.rpc."
_CHUNK_TEMPLATE: Final = (
    b'data: {"candidates":[{"content":{"role":"model","parts":[{%b"text":%%b}]},"index":0}],%b\n\n'
)


def encode_gemini_error(error: ErrorInfo) -> tuple[int, JsonObject]:
    status = get_error_status(error)
    reason = {"reason": error.code.upper(), "domain": "streamweir"}
    details = [{"@type": f"{_DETAIL_TYPE_PREFIX}ErrorInfo", **reason}]
    if error.retry_after_ms is not None:
        delay = f"{error.retry_after_ms / 1000:.3f}s"
        details.append({"@type": f"{_DETAIL_TYPE_PREFIX}RetryInfo", "retryDelay": delay})
    status_name = _STATUS_NAMES.get(status, "UNAVAILABLE")
    fields = {"code": status, "message": error.message, "status": status_name, "details": details}
    return status, {"error": fields}


def encode_error_frame(error: ErrorInfo) -> bytes:
    return encode_data_frame(encode_gemini_error(error)[1])


class GeminiResponseEncoder(ResponseEncoder):
    """Sends calls whole, and only in the last chunk or before the next part of another kind.

    So a client receives parallel calls together, and none from a response that fails after them.
    """

    call_id_rule = DEFAULT_CALL_ID_RULE
    can_withdraw_calls = True

    def __init__(self, model: str, includes_thoughts: bool) -> None:
        super().__init__(model)
        self._includes_thoughts = includes_thoughts
        self._unsent_parts: list[JsonObject] = []
        # For the `thoughtSignature` of the next part that is not a thought.
        self._unsent_envelopes: list[PackedBlock] = []
        # Empty while the open block's deltas are not sent.
        self._delta_template = b""
        self._is_thought = self._has_unsent_content = False

    def encode_start(self) -> bytes:
        return b""

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        self._is_thought = start.type == "thinking_start"
        self._delta_template, self._has_unsent_content = b"", False
        if self._includes_thoughts or not self._is_thought:
            common_fields = encode_json(self._build_common_fields())[1:].replace(b"%", b"%%")
            flag = b'"thought":true,' if self._is_thought else b""
            self._delta_template = _CHUNK_TEMPLATE % (flag, common_fields)
            self._has_unsent_content = bool(self._unsent_parts or self._unsent_envelopes)
        return b""

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        self._delta_template, self._has_unsent_content = b"", False
        return b""

    def encode_delta(self, text: str) -> bytes:
        if self._has_unsent_content:
            self._has_unsent_content = False
            self._add_text_part(text, self._is_thought)
            return encode_data_frame(self._build_chunk())
        return self._delta_template and self._delta_template % encode_json(text)

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        self._end_block(block)
        return b""

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        return encode_data_frame(self._build_chunk()) if self._add_atomic_block(block) else b""

    def encode_done(self, message: AssistantMessage) -> bytes:
        return encode_data_frame(self._build_last_chunk(message))

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        return encode_error_frame(error)

    def encode_ping(self) -> bytes:
        return PING

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        for block in self.iter_blocks(message):
            match block.type:
                case "text":
                    if block.text:
                        self._add_text_part(block.text, is_thought=False)
                    self._end_block(block)
                case "thinking":
                    if block.thinking and self._includes_thoughts:
                        self._add_text_part(block.thinking, is_thought=True)
                    self._end_block(block)
                case "toolCall":
                    self._end_block(block)
                case _:
                    self._add_atomic_block(block)
        return self._build_last_chunk(message)

    def _add_text_part(self, text: str, is_thought: bool) -> None:
        if is_thought:
            self._unsent_parts.append({"text": text, "thought": True})
        else:
            self._add_part({"text": text})

    def _add_part(self, part: JsonObject) -> None:
        if self._unsent_envelopes:
            part["thoughtSignature"] = pack_thought_signature(self._unsent_envelopes)
            self._unsent_envelopes = []
        self._unsent_parts.append(part)

    def _queue_envelope(self, block: AssistantBlock) -> None:
        """A text block's `position` is its length, since a client may join it to earlier text."""
        position = len(block.text) if block.type == "text" else 0, 0
        token = self.encode_envelope(block, position)
        thinking = block.thinking if block.type == "thinking" else ""
        self._unsent_envelopes.append(PackedBlock(token, thinking))

    def _end_block(self, block: Text | Thinking | ToolCall) -> None:
        if block.type == "toolCall" and block.arguments is None:
            return
        if block.signature or block.type == "thinking":
            self._queue_envelope(block)
        if block.type == "toolCall":
            call_id = self.convert_call_id(block.id)
            call = {"id": call_id, "name": block.name, "args": block.arguments}
            self._add_part({"functionCall": call})

    def _add_atomic_block(self, block: AtomicBlock) -> bool:
        """Returns whether the block has a part. Searches and fetches are in the last chunk."""
        self._queue_envelope(block)
        if part := _build_atomic_part(block):
            self._add_part(part)
        return part is not None

    def _build_common_fields(self) -> JsonObject:
        return {"modelVersion": self.model, "responseId": self.id}

    def _build_chunk(self, **candidate_fields: object) -> JsonObject:
        parts, self._unsent_parts = self._unsent_parts, []
        candidate = {"content": {"role": "model", "parts": parts}, **candidate_fields, "index": 0}
        return {"candidates": [candidate], **self._build_common_fields()}

    def _build_last_chunk(self, message: AssistantMessage) -> JsonObject:
        # The SDKs' chats discard a turn in which any chunk has no part.
        if self._unsent_envelopes or not self._unsent_parts:
            self._add_part({"text": ""})
        fields = {"finishReason": _FINISH_REASONS[message.stop_reason]}
        if message.stop_reason == "error" and message.raw_stop_reason in _FILTER_REASONS:
            fields["finishReason"] = message.raw_stop_reason
        if message.error_message:
            fields["finishMessage"] = message.error_message
        chunk = self._build_chunk(**fields, **build_source_metadata(message))
        return chunk | {
            "usageMetadata": _encode_usage(message.usage),
            **build_warnings_field(message),
        }


def _build_atomic_part(block: AtomicBlock) -> JsonObject | None:
    match block.type:
        case "file":
            if block.data:
                return {"inlineData": {"mimeType": block.mime_type, "data": block.data}}
            location = {"mimeType": block.mime_type, "fileUri": block.url or block.file_id}
            return {"fileData": location}
        case "providerToolCall" if block.name == "codeExecution":
            code = get_executed_code(block)
            is_python = code == (block.arguments or {}).get("code")
            language = "PYTHON" if is_python else "LANGUAGE_UNSPECIFIED"
            return {"executableCode": {"language": language, "code": code}}
        case "providerToolResult" if block.name == "codeExecution":
            outcome = "OUTCOME_FAILED" if block.is_error else "OUTCOME_OK"
            return {"codeExecutionResult": {"outcome": outcome, "output": block.result or ""}}
        case "providerToolCall" | "providerToolResult" | "providerData":
            return None
        case _:
            assert_never(block)


def _encode_usage(usage: Usage) -> JsonObject:
    """The prompt count includes cached tokens, and the candidate count excludes thoughts."""
    thought_count = min(usage.reasoning or 0, usage.output)
    fields: JsonObject = {
        "promptTokenCount": count_prompt_tokens(usage),
        "candidatesTokenCount": usage.output - thought_count,
        "totalTokenCount": usage.total_tokens,
    }
    if usage.cache_read:
        fields["cachedContentTokenCount"] = usage.cache_read
    if thought_count:
        fields["thoughtsTokenCount"] = thought_count
    return fields | build_cost_field(usage)
