"""Accumulates a stream of events or chunks into the partial response."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, assert_never

from streamweir.stream import chunks
from streamweir.stream.block_kinds import CHUNK_BLOCK_TYPES
from streamweir.stream.chunks import BlockType, CallBlock, ChunkBlock, ProseBlock
from streamweir.stream.events import EndEvent, Event
from streamweir.stream.iterators import StreamItem, parse_item
from streamweir.stream.json_codec import parse_arguments
from streamweir.stream.messages import (
    AssistantBlock,
    AssistantTurn,
    Citation,
    Text,
    Thinking,
    ToolCall,
)
from streamweir.stream.positions import reindex_positions
from streamweir.stream.projection import ChunkProjection
from streamweir.stream.wire import WireModel


@dataclass(frozen=True, slots=True)
class Snapshot:
    """An immutable view of the partial response, in the chunk format."""

    blocks: tuple[ChunkBlock, ...] = ()
    usage: chunks.ChunkUsage | None = None
    finish_reason: chunks.FinishReason | None = None


@dataclass(slots=True)
class _BlockBuffer:
    type: BlockType
    parts: list[str] = field(default_factory=list)
    id: str = ""
    name: str = ""
    # Valid until the next delta, so that snapshots share unchanged blocks.
    cached_block: ChunkBlock | None = None

    def append(self, text: str) -> None:
        self.parts.append(text)
        self.cached_block = None

    def join_parts(self) -> str:
        if len(self.parts) != 1:
            self.parts = ["".join(self.parts)]
        return self.parts[0]

    def build_block(self) -> ChunkBlock:
        if self.cached_block is None:
            text = self.join_parts()
            if self.type == "tool-call":
                self.cached_block = CallBlock(id=self.id, name=self.name, arguments=text)
            else:
                self.cached_block = ProseBlock(type=self.type, text=text)
        return self.cached_block


class Accumulator:
    """The events and the chunks of one stream produce equal snapshots."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # In the order of their indexes.
        self._buffers: dict[int, _BlockBuffer] = {}
        # Only end events carry signatures, and the block kinds that have no chunk type.
        self._final_blocks: dict[int, AssistantBlock] = {}
        self._citations: list[Citation] = []
        self._projection = ChunkProjection()
        self._usage: chunks.ChunkUsage | None = None
        self._finish_reason: chunks.FinishReason | None = None

    def push(self, item: StreamItem | Mapping[str, Any]) -> None:
        """Adds an event or a chunk, typed or as parsed JSON. Unknown types are ignored."""
        # Comparing `type` is several times cheaper than matching pydantic classes.
        typed = item if isinstance(item, WireModel) else parse_item(item)
        if typed is None:
            return
        if typed.type == "text_delta":
            self._get_buffer(typed.content_index, "text").append(typed.delta)
        elif typed.type == "thinking_delta":
            self._get_buffer(typed.content_index, "reasoning").append(typed.delta)
        elif typed.type == "text-delta":
            self._get_buffer(typed.index, "text").append(typed.text)
        elif typed.type == "reasoning-delta":
            self._get_buffer(typed.index, "reasoning").append(typed.text)
        elif typed.type == "tool-call-delta":
            buffer = self._get_buffer(typed.index, "tool-call")
            buffer.id, buffer.name = typed.id or buffer.id, typed.name or buffer.name
            buffer.append(typed.arguments_delta)
        elif typed.type == "block-start":
            if typed.block_type in CHUNK_BLOCK_TYPES:
                self._get_buffer(typed.index, typed.block_type)
        elif typed.type == "block-end":
            self._set_buffer(typed.index, _build_buffer(typed.block))
        elif typed.type == "usage":
            self._usage = typed.usage
        elif typed.type == "finish":
            self._finish_reason = typed.reason
        elif typed.type == "citation":
            self._citations.append(typed.citation)
        # The projection would renumber the later blocks, whose buffers are keyed by content index.
        elif typed.type != "block_start":
            self._push_event(typed)

    def snapshot(self) -> Snapshot:
        blocks = [buffer.cached_block or buffer.build_block() for buffer in self._buffers.values()]
        return Snapshot(tuple(blocks), self._usage, self._finish_reason)

    def text(self) -> str:
        return self._join_text("text")

    def reasoning(self) -> str:
        return self._join_text("reasoning")

    def tool_calls(self) -> list[CallBlock]:
        """Returns the tool calls so far, with their arguments as raw JSON text."""
        return [block for block in self.snapshot().blocks if block.type == "tool-call"]

    def content(self) -> list[AssistantBlock]:
        """Returns the blocks as message content. An unfinished tool call is marked truncated.

        A block without deltas is included once it has ended.
        """
        is_finished = self._finish_reason == "tool-calls"
        return [
            self._final_blocks.get(index)
            or _build_message_block(self._buffers[index].build_block(), is_finished)
            for index in self._list_content_indexes()
        ]

    def citations(self) -> list[Citation]:
        """Returns the citations so far. Each `content_index` is an index into `content()`."""
        return reindex_positions(self._citations, self._list_content_indexes())

    def message(self) -> AssistantTurn:
        """Returns the partial response as a message."""
        return AssistantTurn(content=self.content(), citations=self.citations() or None)

    def _list_content_indexes(self) -> list[int]:
        return sorted(self._buffers.keys() | self._final_blocks.keys())

    def _push_event(self, event: Event) -> None:
        for chunk in self._projection(event):
            self.push(chunk)
        if event.type != "toolcall_delta" and isinstance(event, EndEvent):
            self._final_blocks[event.content_index] = event.block

    def _get_buffer(self, index: int, block_type: BlockType) -> _BlockBuffer:
        buffer = self._buffers.get(index)
        if buffer is None:
            self._set_buffer(index, buffer := _BlockBuffer(block_type))
        return buffer

    def _set_buffer(self, index: int, buffer: _BlockBuffer) -> None:
        is_ordered = index in self._buffers or index > next(reversed(self._buffers), -1)
        self._buffers[index] = buffer
        if not is_ordered:
            self._buffers = dict(sorted(self._buffers.items()))

    def _join_text(self, block_type: BlockType) -> str:
        buffers = self._buffers.values()
        return "".join([buffer.join_parts() for buffer in buffers if buffer.type == block_type])


def _build_buffer(block: ChunkBlock) -> _BlockBuffer:
    if isinstance(block, CallBlock):
        return _BlockBuffer(block.type, [block.arguments], block.id, block.name, block)
    return _BlockBuffer(block.type, [block.text], cached_block=block)


def _build_message_block(block: ChunkBlock, is_finished: bool) -> AssistantBlock:
    if block.type == "tool-call":
        arguments = parse_arguments(block.arguments, finished=is_finished)
        raw = block.arguments if arguments is None else None
        return ToolCall(id=block.id, name=block.name, arguments=arguments, raw_arguments=raw)
    if block.type == "text":
        return Text(text=block.text)
    if block.type == "reasoning":
        return Thinking(thinking=block.text)
    assert_never(block.type)
