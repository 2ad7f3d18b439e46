"""Encodes native events and errors as the events of pi's `streamProxy`."""

from typing import Annotated, Final

from msgspec import Meta

from streamweir.api.compat.request_schema import RequestStruct
from streamweir.api.compat.response_encoder import (
    TRUNCATED_CALL_MESSAGE,
    ResponseEncoder,
    add_overflow_phrase,
    build_warnings_field,
    count_prompt_tokens,
    encode_json,
    encode_typed_frame,
)
from streamweir.common.errors import get_error_status
from streamweir.providers.models.price_list import Rates
from streamweir.stream import AssistantMessage, ErrorInfo, Text, Thinking, ToolCall, Usage
from streamweir.stream.events import TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.messages import AssistantBlock, AtomicBlock
from streamweir.stream.wire import JsonObject

_DELTA_TEMPLATE: Final = b'data: {"type":"%b_delta","contentIndex":%d,"delta":%%b}\n\n'

# pi's catalog has negative rates for routers, whose price varies.
_Rate = Annotated[float, Meta(ge=-1e9, le=1e9)]


class TokenRates(RequestStruct, rename="camel"):
    """US dollars per million tokens."""

    input: _Rate = 0
    output: _Rate = 0
    cache_read: _Rate = 0
    cache_write: _Rate = 0


def encode_pi_error(error: ErrorInfo) -> tuple[int, JsonObject]:
    return get_error_status(error), {"error": _format_error(error), "code": error.code}


def encode_pi_interruption(error: ErrorInfo) -> bytes:
    usage = _build_usage(Usage(), TokenRates())
    return encode_typed_frame(
        "error", reason="error", errorMessage=_format_error(error), usage=usage
    )


def _format_error(error: ErrorInfo) -> str:
    """pi matches the text against patterns to decide whether to retry or compact."""
    if error.code == "context_overflow":
        return add_overflow_phrase(error.message)
    return f"{error.message} ({get_error_status(error)} {error.code})"


class PiResponseEncoder(ResponseEncoder):
    """An empty thinking block carries each block or signature that pi has no field for."""

    def __init__(self, model: str, client_rates: TokenRates | None, is_version_0: bool) -> None:
        super().__init__(model)
        self._client_rates = client_rates or TokenRates()
        self._is_version_0 = is_version_0
        # pi's content has no gaps, so its indexes can differ from the native ones.
        self._block_index = -1
        self._call_id = ""
        self._delta_template = b""
        self._has_truncated_call = False

    def encode_start(self) -> bytes:
        return encode_typed_frame("start")

    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes:
        return self._open_block(start.type.removesuffix("_start"))

    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        self._call_id = self.convert_call_id(start.id)
        return self._open_block("toolcall", id=self._call_id, toolName=start.name)

    def encode_delta(self, text: str) -> bytes:
        return self._delta_template % encode_json(text)

    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes:
        if block.type == "toolCall":
            return self._encode_tool_call_end(block)
        if block.type == "thinking" or block.signature:
            return self._encode_signed_end(block.type, block)
        return encode_typed_frame("text_end", contentIndex=self._block_index)

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        # An envelope omits a file's data, and pi's assistant messages have no files.
        return b"" if block.type == "file" and block.data else self._encode_signature_block(block)

    def encode_done(self, message: AssistantMessage) -> bytes:
        if message.stop_reason == "error":
            return self._encode_failure(f"{message.error_message} (content_filter)", message)
        # pi 0.7x would run the call with the arguments that it has parsed so far.
        if self._has_truncated_call and self._is_version_0:
            return self._encode_failure(TRUNCATED_CALL_MESSAGE, message)
        return self._encode_terminal("done", message)

    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes:
        return self._encode_failure(_format_error(error), message)

    def _open_block(self, kind: str, **fields: str) -> bytes:
        self._block_index += 1
        self._delta_template = _DELTA_TEMPLATE % (kind.encode(), self._block_index)
        return encode_typed_frame(f"{kind}_start", contentIndex=self._block_index, **fields)

    def _encode_signed_end(self, kind: str, block: AssistantBlock) -> bytes:
        token = self.encode_envelope(block)
        return encode_typed_frame(
            f"{kind}_end", contentIndex=self._block_index, contentSignature=token
        )

    def _encode_signature_block(self, block: AssistantBlock) -> bytes:
        return self._open_block("thinking") + self._encode_signed_end("thinking", block)

    def _encode_tool_call_end(self, call: ToolCall) -> bytes:
        fields: JsonObject = {
            "type": "toolCall",
            "id": self._call_id,
            "name": call.name,
            "arguments": call.arguments or {},
        }
        if call.arguments is None:
            self._has_truncated_call, fields["argumentsError"] = True, TRUNCATED_CALL_MESSAGE
        if call.signature and not self._is_version_0:
            fields["thoughtSignature"] = self.encode_envelope(call)
        frames = encode_typed_frame("toolcall_end", contentIndex=self._block_index, toolCall=fields)
        # pi 0.7x ignores `toolCall`.
        if call.signature and self._is_version_0:
            frames += self._encode_signature_block(call)
        return frames

    def _encode_failure(self, text: str, message: AssistantMessage) -> bytes:
        reason = "aborted" if message.stop_reason == "aborted" else "error"
        return self._encode_terminal("error", message, reason=reason, errorMessage=text)

    def _encode_terminal(self, event_type: str, message: AssistantMessage, **fields: str) -> bytes:
        defaults = {"reason": message.stop_reason, "usage": self._encode_usage(message.usage)}
        return encode_typed_frame(event_type, **defaults | fields, **build_warnings_field(message))

    def _encode_usage(self, usage: Usage) -> JsonObject:
        """`total` is what the gateway bills. If it has no price, the client's own rates apply."""
        prices, prompt_tokens = self.generation.context.snapshot.prices, count_prompt_tokens(usage)
        rates = prices.get_rates(self.generation.target, prompt_tokens) or self._client_rates
        return _build_usage(usage, rates)


def _build_usage(usage: Usage, rates: Rates | TokenRates) -> JsonObject:
    counts_and_rates = {
        "input": (usage.input, rates.input),
        "output": (usage.output, rates.output),
        "cacheRead": (usage.cache_read, rates.cache_read),
        "cacheWrite": (usage.cache_write, rates.cache_write),
    }
    fields: JsonObject = {name: count for name, (count, _) in counts_and_rates.items()}
    cost = {
        name: round(count * max(rate, 0) / 1e6, 12)
        for name, (count, rate) in counts_and_rates.items()
    }
    cost["total"] = round(sum(cost.values()), 12) if usage.cost is None else usage.cost
    if usage.reasoning is not None:
        fields["reasoning"] = usage.reasoning
    return fields | {"totalTokens": usage.total_tokens, "cost": cost}
