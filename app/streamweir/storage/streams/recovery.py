"""Accumulates a log's content, and builds the final events of a stream whose producer is lost."""

from collections.abc import Mapping
from typing import Final, assert_never

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.frame_log import ResponseTrailer, encode_entry
from streamweir.stream import (
    Accumulator,
    AssistantMessage,
    AssistantTurn,
    Error,
    ErrorInfo,
    Start,
    Timing,
    Usage,
    events,
    parse_item,
)
from streamweir.stream.block_kinds import build_end_event
from streamweir.stream.messages import (
    AssistantBlock,
    AtomicBlock,
    AtomicBlockType,
    Citation,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
)

OWNER_LOST_ERROR: Final = GatewayError(
    "unavailable", "The replica that ran this stream was lost before the stream ended."
).info
_BYTES_PER_TOKEN: Final = 4
# The content of a block without deltas is unknown until its end event.
_EMPTY_ATOMIC_BLOCKS: Final[Mapping[AtomicBlockType, AtomicBlock]] = {
    "providerToolCall": ProviderToolCall(id="", name="", arguments=None),
    "providerToolResult": ProviderToolResult(tool_call_id="", name="", is_error=True),
    "file": File(mime_type="application/octet-stream"),
    "providerData": ProviderData(name="", signature=""),
}


class LogAccumulator:
    """Accumulates a response's log incrementally: each call parses only the new entries."""

    def __init__(self) -> None:
        self.content_bytes = 0
        self._open_blocks: dict[int, events.StartEvent] = {}
        self._accumulator = Accumulator()
        self._accumulated_count = 0

    def accumulate_message(self, entries: list[bytes]) -> AssistantTurn:
        for event in filter(None, map(parse_item, entries[self._accumulated_count :])):
            self._accumulator.push(event)
            if isinstance(event, events.DeltaEvent):
                self.content_bytes += len(event.delta.encode())
            elif isinstance(event, events.StartEvent):
                self._open_blocks[event.content_index] = event
            elif isinstance(event, events.EndEvent):
                self._open_blocks.pop(event.content_index, None)
        self._accumulated_count = len(entries)
        return self._accumulator.message()

    def end_open_blocks(self) -> list[events.EndEvent]:
        """Returns the missing end events. The message then has a block for every content index."""
        for index, start in self._open_blocks.items():
            if start.type == "block_start":
                block = _EMPTY_ATOMIC_BLOCKS[start.block_type]
                self._accumulator.push(build_end_event(index, block))
        content = self._accumulator.content()
        return [build_end_event(index, content[index]) for index in self._open_blocks]


def build_error_event(
    error: ErrorInfo,
    model: str,
    content: list[AssistantBlock],
    usage: Usage,
    citations: list[Citation] | None = None,
) -> Error:
    """Build a terminal event for which the provider and the timing are unknown."""
    message = AssistantMessage(
        content=content,
        citations=citations,
        provider="",
        api="",
        model=model,
        stop_reason="error",
        error_message=error.message,
        usage=usage,
        timing=Timing(total_ms=0, attempts=0),
    )
    return Error(reason="error", error=error, message=message)


def terminate_orphaned_log(log: StreamLog) -> None:
    """The recovery events depend only on `log`, so every replica builds the same ones."""
    log.append_recovery_entries(build_recovery_entries(log))


def build_recovery_entries(log: StreamLog) -> list[bytes]:
    """Build the events that finish a stream whose producer is lost."""
    match log.record.kind:
        case "response":
            return _build_response_recovery_entries(log)
        case "run":
            return _build_run_recovery_entries()
        case "frames":
            trailer = ResponseTrailer(not log.entries, OWNER_LOST_ERROR.model_dump())
            return [encode_entry(trailer)]
        case _:
            assert_never(log.record.kind)


def _build_run_recovery_entries() -> list[bytes]:
    event = {
        "type": "agent_end",
        "status": "failed",
        "pendingToolCalls": [],
        "usage": Usage().model_dump(),
        "error": OWNER_LOST_ERROR.model_dump(),
    }
    return [msgspec.json.encode(event)]


def _build_response_recovery_entries(log: StreamLog) -> list[bytes]:
    record, accumulator = log.record, LogAccumulator()
    if not log.entries:
        # Appended at index 0, because a reader may have received `start` from the lost owner.
        log.append([Start(id=record.id, model=record.model).to_json()])
    accumulator.accumulate_message(log.entries)
    end_events = accumulator.end_open_blocks()
    message = accumulator.accumulate_message(log.entries)
    assert isinstance(message.content, list)
    input_tokens, output_tokens = (
        record.prompt_tokens,
        -(-accumulator.content_bytes // _BYTES_PER_TOKEN),
    )
    usage = Usage(
        input=input_tokens,
        output=output_tokens,
        total_tokens=input_tokens + output_tokens,
        estimated=True,
    )
    terminal = build_error_event(
        OWNER_LOST_ERROR, record.model, message.content, usage, message.citations
    )
    return [event.to_json() for event in (*end_events, terminal)]
