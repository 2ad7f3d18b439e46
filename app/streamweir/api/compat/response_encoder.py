"""The base class of the protocols' response encoders, which encode one block at a time."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Final, Literal, assert_never

import msgspec

from streamweir.api.compat.event_order import BlockSequencer, move_citations_into_blocks
from streamweir.api.compat.large_files import LargeFileSplicer
from streamweir.api.compat.signature_envelope import SignatureOrigin, encode_signature_envelope
from streamweir.api.responses import build_error_headers
from streamweir.common.large_events import has_large_event
from streamweir.gateway.generation import Generation
from streamweir.providers.encoding.tool_identifiers import CallIdRule
from streamweir.stream import AssistantMessage, Error, ErrorInfo, Event, ToolCall, Usage
from streamweir.stream.block_kinds import DELTA_EVENT_TYPES
from streamweir.stream.events import BlockStart, TextStart, ThinkingStart, ToolCallStart
from streamweir.stream.json_codec import dumps
from streamweir.stream.messages import AssistantBlock, AtomicBlock, Citation, Text, Thinking
from streamweir.stream.wire import JsonObject

# Even if every character is escaped, a line stays below the 64 KiB at which some readers fail.
_MAX_DELTA_CHARS: Final = 8192
_LIFECYCLE_EVENT_TYPES: Final = frozenset({"start", "done", "error"})
# The values of `raw_stop_reason` after an HTTP error or an error event.
_ERROR_STOP_REASONS: Final = (None, "error", "failed")

DONE_FRAME: Final = b"data: [DONE]\n\n"
COMMENT_PING: Final = b": ping\n\n"
TRUNCATED_CALL_MESSAGE: Final = "The output limit truncated the arguments of a tool call."
# Agents compact their history when an error message contains this phrase.
_CONTEXT_OVERFLOW_PHRASE: Final = "prompt is too long"

encode_json: Final = msgspec.json.encode


def split_text(text: str) -> list[str]:
    return [
        text[start : start + _MAX_DELTA_CHARS] for start in range(0, len(text), _MAX_DELTA_CHARS)
    ]


def encode_data_frame(payload: JsonObject) -> bytes:
    return b"data: %b\n\n" % encode_json(payload)


def encode_typed_frame(event_type: str, **fields: Any) -> bytes:
    """Like `encode_named_frame`, without the `event:` line."""
    return encode_data_frame({"type": event_type, **fields})


def encode_named_frame(event_type: str, **fields: Any) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (
        event_type.encode(),
        encode_json({"type": event_type, **fields}),
    )


def format_call_arguments(call: ToolCall) -> str:
    return (call.raw_arguments or "") if call.arguments is None else dumps(call.arguments)


def build_warnings_field(message: AssistantMessage) -> JsonObject:
    """No protocol defines a field for warnings, but clients ignore unknown fields."""
    return {"warnings": message.warnings} if message.warnings else {}


def build_cost_field(usage: Usage) -> JsonObject:
    """The cost in US dollars, which is absent for a model without a price."""
    return {} if usage.cost is None else {"cost": usage.cost}


def count_prompt_tokens(usage: Usage) -> int:
    """Includes the tokens that were read from or written to the cache."""
    return usage.total_tokens - usage.output


def add_overflow_phrase(message: str) -> str:
    if _CONTEXT_OVERFLOW_PHRASE in message:
        return message
    return f"{_CONTEXT_OVERFLOW_PHRASE}: {message}"


def build_sdk_error_headers(error: ErrorInfo) -> dict[str, str]:
    """Without `x-should-retry`, the SDKs retry by status, even after an exhausted quota."""
    return build_error_headers(error) | {"x-should-retry": str(error.retryable).lower()}


def is_failure(terminal: Error) -> bool:
    """Returns False for a refusal or filter stop, which the vendors send with status 200."""
    raw_stop_reason = terminal.message.raw_stop_reason
    return terminal.error.code != "content_filter" or raw_stop_reason in _ERROR_STOP_REASONS


def _is_invalid_call_end(event: Event) -> bool:
    return event.type == "toolcall_end" and event.block.arguments is None


def _count_complete_blocks(content: list[AssistantBlock]) -> int:
    """Returns the number of blocks before the first call that a filter may have truncated."""
    for index, block in enumerate(content):
        if block.type == "toolCall" and (block.arguments is None or index == len(content) - 1):
            return index
    return len(content)


class ResponseEncoder(ABC):
    """Encodes one response: `encode_frames` per batch if streamed, else `encode_full_response`.

    If `encode_done` or `encode_full_response` receives a message with the stop reason `error`,
    a content filter stopped it.
    """

    call_id_rule: ClassVar[CallIdRule] = CallIdRule(re.compile(r".{1,64}"), 64)
    prewarm_stop_reason: ClassVar[Literal["stop", "length"]] = "stop"
    # Whether a text block's end waits for the next event, since Gemini cites a block after its end.
    defers_text_end: ClassVar[bool] = False
    # Whether `encode_block_end` can retract a call with null arguments while the stream continues.
    can_withdraw_calls: ClassVar[bool] = False

    def __init__(self, model: str) -> None:
        self.model = model
        self.id = ""
        self.is_prewarm = False
        self.generation: Generation
        # The content index of the block that is being encoded, or that was encoded last.
        self.content_index = 0
        self._sequence_blocks = BlockSequencer()
        self._used_call_ids: set[str] = set()
        # The first character of the open call's arguments, and None in any other block.
        self._first_argument_char: str | None = None
        self._deferred_events: list[Event] = []
        self._file_splicer: LargeFileSplicer | None = None

    @property
    def has_refusal_text(self) -> bool:
        """Whether the provider sent the response text in OpenAI's `refusal` field."""
        return self.generation.decoder.has_refusal_text

    def get_origin(self) -> SignatureOrigin:
        """Returns the target that produced the block at `content_index`."""
        return SignatureOrigin.from_target(self.generation.get_block_target(self.content_index))

    def encode_envelope(self, block: AssistantBlock, position: tuple[int, int] = (0, 0)) -> str:
        """Returns the signature envelope of `block`, which is the block at `content_index`."""
        return encode_signature_envelope(block, self.get_origin(), position)

    def iter_blocks(self, message: AssistantMessage) -> Iterator[AssistantBlock]:
        """Yields the content of an unstreamed response, and keeps `content_index` current."""
        for index, block in enumerate(message.content):
            self.content_index = index
            yield block

    def trim_message(self, message: AssistantMessage) -> AssistantMessage:
        """Removes a pre-warm's output, and any call that a content filter truncated."""
        if message.stop_reason == "error":
            block_count = 0 if self.is_prewarm else _count_complete_blocks(message.content)
            return message.model_copy(update={"content": message.content[:block_count]})
        if self.is_prewarm:
            stop_fields = {"stop_reason": self.prewarm_stop_reason, "raw_stop_reason": None}
            return message.model_copy(update={"content": [], "stop_sequence": None, **stop_fields})
        return message

    def encode_prewarm_frames(self, events: list[Event]) -> bytes:
        """Like `encode_frames`, but omits content: some targets generate a token to pre-warm."""
        return self._encode_events(
            [event for event in events if event.type in _LIFECYCLE_EVENT_TYPES]
        )

    def encode_frames(self, events: list[Event]) -> bytes:
        first_event = events[0]
        if len(events) == 1 and first_event.type in DELTA_EVENT_TYPES and not self._deferred_events:
            delta: Any = first_event
            if delta.content_index == self._sequence_blocks.current_index:
                return self._encode_block_delta(delta.delta)
        return self._encode_events(self._defer_block_end(self._sequence_blocks(events)))

    def encode_frame_pieces(self, events: list[Event]) -> bytes | Iterator[bytes]:
        """Like `encode_frames`, but returns an iterator of small pieces after a large file."""
        if self._file_splicer is None:
            is_delta = len(events) == 1 and events[0].type in DELTA_EVENT_TYPES
            if is_delta or not has_large_event(events):
                return self.encode_frames(events)
            self._file_splicer = LargeFileSplicer()
        splicer = self._file_splicer
        return splicer.iter_pieces(self.encode_frames(list(map(splicer.replace_files, events))))

    def convert_call_id(self, native_id: str) -> str:
        """Returns a unique id that matches `call_id_rule`, without any Responses item id."""
        call_id = native_id.partition("|")[0]
        if call_id in self._used_call_ids or not self.call_id_rule.pattern.fullmatch(call_id):
            call_id = self.call_id_rule.derive_id(native_id, self._used_call_ids)
        self._used_call_ids.add(call_id)
        return call_id

    def _defer_block_end(self, events: list[Event]) -> list[Event]:
        """Defers a call's end event until the next event shows that no filter truncated the call.

        After a call with invalid arguments, all events are deferred until the terminal event.
        """
        is_terminal = bool(events) and events[-1].type in ("done", "error")
        if (
            self._deferred_events
            and not (is_terminal or self.can_withdraw_calls)
            and _is_invalid_call_end(self._deferred_events[0])
        ):
            self._deferred_events += events
            return []
        events, self._deferred_events = self._deferred_events + events, []
        if any(event.type == "citation" for event in events):
            events = move_citations_into_blocks(events)
        for index, event in enumerate(() if is_terminal else events):
            if event is events[-1]:
                is_deferred = event.type == "toolcall_end" or (
                    event.type == "text_end" and self.defers_text_end
                )
            else:
                is_deferred = _is_invalid_call_end(event) and not self.can_withdraw_calls
            if is_deferred:
                self._deferred_events = events[index:]
                return events[:index]
        return events

    def _encode_events(self, events: list[Event]) -> bytes:
        lookahead = events + self._deferred_events[:1]
        completed_calls = {
            end.content_index: end.block for end in lookahead if end.type == "toolcall_end"
        }
        failure = events[-1] if events and events[-1].type == "error" else None
        if failure and not is_failure(failure):
            message = self.trim_message(failure.message)
            block_count = len(message.content)
            # A truncated call gets no end event, and no start event if that is still unsent.
            kept_events = [
                event for event in events[:-1] if getattr(event, "content_index", -1) < block_count
            ]
            return self._encode_events(kept_events) + self.encode_done(message)
        frames = []
        for event in events:
            match event.type:
                case "text_delta" | "thinking_delta" | "toolcall_delta":
                    frames.append(self._encode_block_delta(event.delta))
                case "start":
                    frames.append(self.encode_start())
                case "text_start" | "thinking_start":
                    self.content_index = event.content_index
                    frames.append(self.encode_text_block_start(event))
                case "toolcall_start":
                    self.content_index, self._first_argument_char = event.content_index, ""
                    frames.append(
                        self.encode_call_start(event, completed_calls.get(event.content_index))
                    )
                case "text_end" | "thinking_end":
                    frames.append(self.encode_block_end(event.block))
                case "toolcall_end":
                    # Agents execute a tool call on its end event, so a failed stream omits that
                    # event.
                    if failure:
                        break
                    frames.append(self._encode_call_end(event.block))
                case "block_start":
                    self.content_index = event.content_index
                    frames.append(self.encode_atomic_block_start(event))
                case "block_end":
                    frames.append(self.encode_atomic_block(event.block))
                case "citation":
                    frames.append(self.encode_citation(event.citation))
                case "done":
                    frames.append(self.encode_done(self.trim_message(event.message)))
                case "error":
                    # Encoded after the loop, which the `break` above can end early.
                    pass
                case _:
                    assert_never(event)
        if failure:
            frames.append(self.encode_error(failure.error, failure.message))
        return b"".join(frames)

    def _encode_block_delta(self, text: str) -> bytes:
        if self._first_argument_char is not None:
            # Clients require an object, but some models emit `null` for a call without arguments.
            self._first_argument_char = self._first_argument_char or text.lstrip()[:1]
            if self._first_argument_char != "{":
                return b""
        if len(text) <= _MAX_DELTA_CHARS:
            return self.encode_delta(text)
        return b"".join(map(self.encode_delta, split_text(text)))

    def _encode_call_end(self, call: ToolCall) -> bytes:
        is_missing_object = self._first_argument_char != "{" and call.arguments is not None
        self._first_argument_char = None
        frames = self.encode_delta("{}") if is_missing_object else b""
        return frames + self.encode_block_end(call)

    @abstractmethod
    def encode_start(self) -> bytes: ...

    @abstractmethod
    def encode_text_block_start(self, start: TextStart | ThinkingStart) -> bytes: ...

    @abstractmethod
    def encode_call_start(self, start: ToolCallStart, completed_call: ToolCall | None) -> bytes:
        """`completed_call` is set if the call has already ended, as Gemini's signed calls have."""

    @abstractmethod
    def encode_delta(self, text: str) -> bytes: ...

    @abstractmethod
    def encode_block_end(self, block: Text | Thinking | ToolCall) -> bytes: ...

    def encode_atomic_block_start(self, start: BlockStart) -> bytes:
        return b""

    def encode_atomic_block(self, block: AtomicBlock) -> bytes:
        """Encodes a whole block. No other block is open."""
        return b""

    def encode_citation(self, citation: Citation) -> bytes:
        """Follows its text block's deltas. A late or unanchored one may come inside any block."""
        return b""

    @abstractmethod
    def encode_done(self, message: AssistantMessage) -> bytes: ...

    @abstractmethod
    def encode_error(self, error: ErrorInfo, message: AssistantMessage) -> bytes: ...

    def encode_ping(self) -> bytes:
        return COMMENT_PING

    def encode_full_response(self, message: AssistantMessage) -> JsonObject:
        """Only a protocol that has unstreamed responses overrides this."""
        raise NotImplementedError(f"{type(self).__name__} encodes only streamed responses.")
