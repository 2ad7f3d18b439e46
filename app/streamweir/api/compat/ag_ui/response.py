"""Encodes native events and errors as AG-UI events."""

from typing import Final, assert_never

from streamweir.api.compat.response_encoder import (
    TRUNCATED_CALL_MESSAGE,
    ResponseEncoder,
    build_cost_field,
    build_warnings_field,
    count_prompt_tokens,
    encode_json,
    encode_typed_frame,
)
from streamweir.common.errors import get_error_status
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import (
    AssistantBlock,
    AtomicBlock,
    Citation,
    File,
    ProviderToolCall,
    ProviderToolResult,
)
from streamweir.stream.wire import JsonObject

_DELTA_TEMPLATE: Final = b'data: {"type":"%b","%b":"%b","delta":%%b}\n\n'


def encode_ag_ui_error(error: ErrorInfo) -> tuple[int, JsonObject]:
    """AG-UI defines no body for an HTTP error, so it is the event that would end a run."""
    body = {"type": "RUN_ERROR", "message": error.message, "code": error.code}
    return get_error_status(error), body


def _encode_encrypted_value(subtype: str, entity_id: str, token: str) -> bytes:
    return encode_typed_frame(
        "REASONING_ENCRYPTED_VALUE", subtype=subtype, entityId=entity_id, encryptedValue=token
    )


class _TextMessage:
    """Consecutive text blocks, which a front end should show as one message."""

    def __init__(self, message_id: str) -> None:
        self.id = message_id
        # In code points.
        self.length = 0
        # One envelope for each signed block, whose `position` is the block's range.
        self.tokens: list[str] = []
        self.citations: list[JsonObject] = []


class AgUiResponseEncoder(ResponseEncoder):
    def __init__(
        self,
        model: str,
        thread_id: str,
        run_id: str,
        parent_run_id: str | None,
        earlier_call_ids: set[str],
    ) -> None:
        super().__init__(model)
        # A client merges the calls of a thread that have the same id, and some hosts reuse ids.
        self._used_call_ids = earlier_call_ids
        self._run_fields = {"threadId": thread_id, "runId": run_id}
        self._parent_run_id = parent_run_id
        self._open_text: _TextMessage | None = None
        # By content index: a text block's message, and the block's offset in it.
        self._text_positions: dict[int | None, tuple[_TextMessage, int]] = {}
        # The assistant message that takes the next call, if nothing else has followed it.
        self._parent_id: str | None = None
        self._call_id = ""
        self._pending_call_ids: list[str] = []
        self._provider_call_ids: dict[str, str] = {}
        self._has_truncated_call = False
        self._delta_template = b""

    def encode_start(self) -> bytes:
        parent = {"parentRunId": self._parent_run_id} if self._parent_run_id else {}
        return encode_typed_frame(
            "RUN_STARTED", **self._run_fields, **parent, protocolVersion="1.0"
        )

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        if start.type == "thinking_start":
            return self._open_reasoning()
        frames = b"" if self._open_text else self._open_text_message()
        assert self._open_text is not None
        self._text_positions[start.content_index] = self._open_text, self._open_text.length
        return frames

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        return self._open_call(start.id, start.name)

    def encode_delta(self, text: str) -> bytes:
        return self._delta_template % encode_json(text)

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        if block.type == "thinking":
            return self._close_reasoning(block)
        if block.type == "text":
            message, start = self._text_positions[self.content_index]
            message.length += len(block.text)
            if block.signature:
                position = start, message.length
                message.tokens.append(self.encode_envelope(block, position))
            return b""
        # A front end runs a call at its end event, so a truncated call has none.
        if block.arguments is None:
            self._has_truncated_call = True
            return b""
        self._pending_call_ids.append(self._call_id)
        return self._close_call(block)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        match block.type:
            case "providerToolCall":
                frames = self._open_call(block.id, block.name, metadata={"providerExecuted": True})
                self._provider_call_ids[block.id] = self._call_id
                arguments = self.encode_delta(dumps(block.arguments or {}))
                return frames + arguments + self._close_call(block)
            case "providerToolResult" if block.tool_call_id in self._provider_call_ids:
                return self._close_text_message() + self._encode_tool_result(block)
            case "file":
                return self._close_text_message() + self._encode_file(block)
            case "providerToolResult" | "providerData":
                return self._open_reasoning() + self._close_reasoning(block)
            case _:
                assert_never(block)

    def encode_citation(self, citation: Citation) -> bytes:
        """The offsets are those in the message, which may hold several blocks."""
        fields = citation.model_dump(by_alias=True, exclude={"content_index"})
        message, offset = self._text_positions.get(citation.content_index, (self._open_text, 0))
        fields |= {name: fields[name] + offset for name in ("start", "end") if name in fields}
        if message:
            message.citations.append(fields)
            fields = {"messageId": message.id, **fields}
        return encode_typed_frame("CUSTOM", name="citation", value=fields)

    def encode_done(self, message: AssistantMessage) -> bytes:
        if message.stop_reason == "error":
            return self._encode_failure("content_filter", message.error_message or "", message)
        if self._has_truncated_call:
            return self._encode_failure("length", TRUNCATED_CALL_MESSAGE, message)
        outcome: JsonObject = {"type": "success"}
        if self._pending_call_ids:
            outcome["pendingToolCallIds"] = self._pending_call_ids
        return self._close_text_message() + encode_typed_frame(
            "RUN_FINISHED", **self._run_fields, outcome=outcome, **_build_summary_fields(message)
        )

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        return self._encode_failure(error.code, error.message, message)

    def _build_message_id(self) -> str:
        return f"msg_{self.id}_{self.content_index}"

    def _set_delta_template(self, event_type: bytes, id_field: bytes, entity_id: str) -> None:
        escaped_id = encode_json(entity_id)[1:-1].replace(b"%", b"%%")
        self._delta_template = _DELTA_TEMPLATE % (event_type, id_field, escaped_id)

    def _open_text_message(self, **fields: JsonObject) -> bytes:
        self._parent_id = message_id = self._build_message_id()
        self._open_text = _TextMessage(message_id)
        self._set_delta_template(b"TEXT_MESSAGE_CONTENT", b"messageId", message_id)
        return encode_typed_frame(
            "TEXT_MESSAGE_START", messageId=message_id, role="assistant", **fields
        )

    def _close_text_message(self) -> bytes:
        message, self._open_text = self._open_text, None
        if message is None:
            return b""
        fields = {"metadata": {"citations": message.citations}} if message.citations else {}
        frames = encode_typed_frame("TEXT_MESSAGE_END", messageId=message.id, **fields)
        if message.tokens:
            frames += _encode_encrypted_value("message", message.id, "\n".join(message.tokens))
        return frames

    def _open_reasoning(self) -> bytes:
        frames, message_id = self._close_text_message(), self._build_message_id()
        self._parent_id = None
        self._set_delta_template(b"REASONING_MESSAGE_CONTENT", b"messageId", message_id)
        return (
            frames
            + encode_typed_frame("REASONING_START", messageId=message_id)
            + encode_typed_frame("REASONING_MESSAGE_START", messageId=message_id, role="reasoning")
        )

    def _close_reasoning(self, block: AssistantBlock) -> bytes:
        message_id = self._build_message_id()
        return (
            encode_typed_frame("REASONING_MESSAGE_END", messageId=message_id)
            + self._encode_signature("message", message_id, block)
            + encode_typed_frame("REASONING_END", messageId=message_id)
        )

    def _open_call(self, native_id: str, name: str, **fields: JsonObject) -> bytes:
        self._call_id = self.convert_call_id(native_id)
        self._parent_id = self._parent_id or self._build_message_id()
        self._set_delta_template(b"TOOL_CALL_ARGS", b"toolCallId", self._call_id)
        return self._close_text_message() + encode_typed_frame(
            "TOOL_CALL_START",
            toolCallId=self._call_id,
            toolCallName=name,
            parentMessageId=self._parent_id,
            **fields,
        )

    def _close_call(self, call: ToolCall | ProviderToolCall) -> bytes:
        frames = encode_typed_frame("TOOL_CALL_END", toolCallId=self._call_id)
        if call.signature or call.type == "providerToolCall":
            frames += self._encode_signature("tool-call", self._call_id, call)
        return frames

    def _encode_tool_result(self, result: ProviderToolResult) -> bytes:
        message_id, self._parent_id = self._build_message_id(), None
        content = result.model_dump(by_alias=True, include={"result", "sources", "is_error"})
        return encode_typed_frame(
            "TOOL_CALL_RESULT",
            messageId=message_id,
            toolCallId=self._provider_call_ids[result.tool_call_id],
            content=dumps(content),
            role="tool",
        ) + self._encode_signature("message", message_id, result)

    def _encode_file(self, file: File) -> bytes:
        """An assistant message has only text, but clients keep its `metadata` and send it back."""
        fields = file.model_dump(by_alias=True, exclude={"type", "signature"})
        frames = self._open_text_message(metadata={"file": fields}) + self._close_text_message()
        return frames + self._encode_signature("message", self._build_message_id(), file)

    def _encode_signature(self, subtype: str, entity_id: str, block: AssistantBlock) -> bytes:
        token = self.encode_envelope(block)
        return _encode_encrypted_value(subtype, entity_id, token)

    def _encode_failure(self, code: str, text: str, message: AssistantMessage) -> bytes:
        return self._close_text_message() + encode_typed_frame(
            "RUN_ERROR", message=text, code=code, **_build_summary_fields(message)
        )


def _build_summary_fields(message: AssistantMessage) -> JsonObject:
    usage = message.usage
    token_counts = {
        "provider": message.provider,
        "model": message.model,
        "inputTokens": count_prompt_tokens(usage),
        "outputTokens": usage.output,
        "totalTokens": usage.total_tokens,
        "reasoningTokens": usage.reasoning or 0,
        "cachedInputTokens": usage.cache_read,
        "cacheWriteInputTokens": usage.cache_write,
    }
    metadata = {
        "stopReason": message.stop_reason,
        **build_warnings_field(message),
        **build_cost_field(usage),
    }
    return {"usage": [token_counts], "metadata": metadata}
