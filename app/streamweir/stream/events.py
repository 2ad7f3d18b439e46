"""The event format: `start`, each block's start, deltas and end, then `done` or `error`."""

from typing import Annotated, Literal

from pydantic import Field

from streamweir.stream.errors import ErrorInfo
from streamweir.stream.messages import (
    AssistantMessage,
    AtomicBlock,
    AtomicBlockType,
    Citation,
    Text,
    Thinking,
    ToolCall,
)
from streamweir.stream.wire import JsonObject, Omittable, WireModel


class Start(WireModel):
    type: Literal["start"] = "start"
    id: str
    model: str


class TextStart(WireModel):
    type: Literal["text_start"] = "text_start"
    content_index: int


class TextDelta(WireModel):
    type: Literal["text_delta"] = "text_delta"
    content_index: int
    delta: str


class TextEnd(WireModel):
    type: Literal["text_end"] = "text_end"
    content_index: int
    block: Text


class ThinkingStart(WireModel):
    type: Literal["thinking_start"] = "thinking_start"
    content_index: int


class ThinkingDelta(WireModel):
    type: Literal["thinking_delta"] = "thinking_delta"
    content_index: int
    delta: str


class ThinkingEnd(WireModel):
    type: Literal["thinking_end"] = "thinking_end"
    content_index: int
    block: Thinking


class ToolCallStart(WireModel):
    type: Literal["toolcall_start"] = "toolcall_start"
    content_index: int
    id: str
    name: str


class ToolCallDelta(WireModel):
    """`delta` is raw JSON text. `arguments` is a preview, sent only with `partialArguments`."""

    type: Literal["toolcall_delta"] = "toolcall_delta"
    content_index: int
    delta: str
    arguments: Omittable[JsonObject] = None


class ToolCallEnd(WireModel):
    type: Literal["toolcall_end"] = "toolcall_end"
    content_index: int
    block: ToolCall


class BlockStart(WireModel):
    """Starts a block that has no deltas."""

    type: Literal["block_start"] = "block_start"
    content_index: int
    block_type: AtomicBlockType


class BlockEnd(WireModel):
    type: Literal["block_end"] = "block_end"
    content_index: int
    block: Annotated[AtomicBlock, Field(discriminator="type")]


class CitationEvent(WireModel):
    type: Literal["citation"] = "citation"
    citation: Citation


class Done(WireModel):
    type: Literal["done"] = "done"
    reason: Literal["stop", "length", "toolUse"]
    message: AssistantMessage


class Error(WireModel):
    """`message` holds the partial response."""

    type: Literal["error"] = "error"
    reason: Literal["error", "aborted"]
    error: ErrorInfo
    message: AssistantMessage


StartEvent = TextStart | ThinkingStart | ToolCallStart | BlockStart
DeltaEvent = TextDelta | ThinkingDelta | ToolCallDelta
EndEvent = TextEnd | ThinkingEnd | ToolCallEnd | BlockEnd
TerminalEvent = Done | Error
Event = Annotated[
    Start | StartEvent | DeltaEvent | EndEvent | CitationEvent | TerminalEvent,
    Field(discriminator="type"),
]
