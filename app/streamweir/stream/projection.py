"""Converts events to chunks."""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Mapping
from typing import Final, assert_never

from streamweir.stream import events
from streamweir.stream.chunks import (
    BlockEndChunk,
    BlockStartChunk,
    CallBlock,
    ChunkBlock,
    ChunkUsage,
    FinishChunk,
    FinishReason,
    ProseBlock,
    ReasoningDeltaChunk,
    StreamChunk,
    TextDeltaChunk,
    ToolCallDeltaChunk,
    UsageChunk,
)
from streamweir.stream.json_codec import dumps, parse_arguments
from streamweir.stream.messages import StopReason, Text, Thinking, ToolCall, Usage

_FINISH_REASONS: Final[Mapping[StopReason, FinishReason]] = {
    "stop": "stop",
    "length": "length",
    "toolUse": "tool-calls",
    "error": "error",
    "aborted": "aborted",
}


class ChunkProjection:
    """Returns the chunks for an event. Call it with every event of one stream, in order.

    A chunk's `index` counts only the blocks that have chunks, so that the indexes have no gaps.
    """

    def __init__(self) -> None:
        self._omitted_indexes: list[int] = []
        self._call_ids: dict[int, str] = {}
        self._argument_parts: defaultdict[int, list[str]] = defaultdict(list)

    def __call__(self, event: events.Event) -> list[StreamChunk]:
        # Comparing `type` is several times cheaper than matching pydantic classes.
        match event.type:
            case "text_delta":
                return [TextDeltaChunk(index=self._get_index(event), text=event.delta)]
            case "thinking_delta":
                return [ReasoningDeltaChunk(index=self._get_index(event), text=event.delta)]
            case "toolcall_delta":
                index = self._get_index(event)
                self._argument_parts[index].append(event.delta)
                call_id = self._call_ids.get(index, "")
                return [ToolCallDeltaChunk(index=index, id=call_id, arguments_delta=event.delta)]
            case "text_start":
                return [BlockStartChunk(index=self._get_index(event), block_type="text")]
            case "thinking_start":
                return [BlockStartChunk(index=self._get_index(event), block_type="reasoning")]
            case "toolcall_start":
                index = self._get_index(event)
                self._call_ids[index] = event.id
                return [
                    BlockStartChunk(index=index, block_type="tool-call"),
                    ToolCallDeltaChunk(
                        index=index, id=event.id, name=event.name, arguments_delta=""
                    ),
                ]
            case "text_end" | "thinking_end" | "toolcall_end":
                index = self._get_index(event)
                streamed = "".join(self._argument_parts.pop(index, ()))
                return [BlockEndChunk(index=index, block=to_chunk_block(event.block, streamed))]
            case "done" | "error":
                return [
                    UsageChunk(usage=_build_chunk_usage(event.message.usage)),
                    _build_finish_chunk(event),
                ]
            case "block_start":
                insort(self._omitted_indexes, event.content_index)
                return []
            case "start" | "block_end" | "citation":
                return []
            case _:
                assert_never(event)

    def _get_index(self, event: events.StartEvent | events.DeltaEvent | events.EndEvent) -> int:
        return event.content_index - bisect_left(self._omitted_indexes, event.content_index)


def to_chunk_block(block: Text | Thinking | ToolCall, streamed: str = "") -> ChunkBlock:
    """`streamed` is the concatenation of a tool call's deltas."""
    if block.type == "text":
        return ProseBlock(type="text", text=block.text)
    if block.type == "thinking":
        return ProseBlock(type="reasoning", text=block.thinking)
    if block.type == "toolCall":
        return CallBlock(id=block.id, name=block.name, arguments=_format_arguments(block, streamed))
    assert_never(block)


def _format_arguments(call: ToolCall, streamed: str) -> str:
    """Preserves the `streamed` text if it parses to the final arguments."""
    if call.arguments is None:
        return call.raw_arguments or ""
    if parse_arguments(streamed, finished=False) == call.arguments:
        return streamed
    return dumps(call.arguments)


def _build_chunk_usage(usage: Usage) -> ChunkUsage:
    return ChunkUsage(
        input_tokens=usage.input + usage.cache_read + usage.cache_write,
        output_tokens=usage.output,
        reasoning_tokens=usage.reasoning,
        cached_input_tokens=usage.cache_read,
        total_tokens=usage.total_tokens,
    )


def _build_finish_chunk(event: events.TerminalEvent) -> FinishChunk:
    error = None if isinstance(event, events.Done) else event.error
    if error and error.code == "content_filter":
        return FinishChunk(reason="content-filter", error=error)
    if event.reason in _FINISH_REASONS:
        return FinishChunk(reason=_FINISH_REASONS[event.reason], error=error)
    # Pass through a reason that a newer gateway added.
    return FinishChunk.model_construct(reason=event.reason, error=error)
