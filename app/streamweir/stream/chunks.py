"""The chunk format: the event stream reduced to what a UI needs for rendering."""

from typing import Annotated, Literal

from pydantic import Field

from streamweir.stream.errors import ErrorInfo
from streamweir.stream.wire import Omittable, WireModel

BlockType = Literal["text", "reasoning", "tool-call"]
FinishReason = Literal["stop", "length", "tool-calls", "content-filter", "error", "aborted"]


class ProseBlock(WireModel):
    type: Literal["text", "reasoning"]
    text: str


class CallBlock(WireModel):
    """`arguments` is raw JSON text."""

    type: Literal["tool-call"] = "tool-call"
    id: str
    name: str
    arguments: str


ChunkBlock = Annotated[ProseBlock | CallBlock, Field(discriminator="type")]


class ChunkUsage(WireModel):
    """`inputTokens` includes `cachedInputTokens`."""

    input_tokens: int
    output_tokens: int
    reasoning_tokens: Omittable[int] = None
    cached_input_tokens: int = 0
    total_tokens: int


class BlockStartChunk(WireModel):
    type: Literal["block-start"] = "block-start"
    index: int
    block_type: BlockType


class TextDeltaChunk(WireModel):
    type: Literal["text-delta"] = "text-delta"
    index: int
    text: str


class ReasoningDeltaChunk(WireModel):
    type: Literal["reasoning-delta"] = "reasoning-delta"
    index: int
    text: str


class ToolCallDeltaChunk(WireModel):
    """The first delta of a tool call has its `name` and an empty `argumentsDelta`."""

    type: Literal["tool-call-delta"] = "tool-call-delta"
    index: int
    id: str
    name: Omittable[str] = None
    arguments_delta: str


class BlockEndChunk(WireModel):
    type: Literal["block-end"] = "block-end"
    index: int
    block: ChunkBlock


class UsageChunk(WireModel):
    type: Literal["usage"] = "usage"
    usage: ChunkUsage


class FinishChunk(WireModel):
    type: Literal["finish"] = "finish"
    reason: FinishReason
    error: Omittable[ErrorInfo] = None


DeltaChunk = TextDeltaChunk | ReasoningDeltaChunk | ToolCallDeltaChunk
StreamChunk = Annotated[
    BlockStartChunk | DeltaChunk | BlockEndChunk | UsageChunk | FinishChunk,
    Field(discriminator="type"),
]
