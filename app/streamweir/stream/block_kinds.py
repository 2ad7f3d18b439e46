"""The table of content block kinds, with the wire types that carry each kind.

To add a kind, add its wire types to their unions and one row to `BLOCK_KINDS`. Code that handles
kinds differently ends its dispatch in `assert_never`, so mypy reports every remaining site.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from streamweir.stream import chunks, events
from streamweir.stream.messages import (
    AssistantBlock,
    File,
    ProviderData,
    ProviderToolCall,
    ProviderToolResult,
    Text,
    Thinking,
    ToolCall,
)
from streamweir.stream.wire import WireModel


@dataclass(frozen=True, slots=True, eq=False)
class BlockKind:
    """One row of `BLOCK_KINDS`. Kinds without deltas may share their start and end classes."""

    block: type[AssistantBlock]
    start: type[events.StartEvent]
    end: type[events.EndEvent]
    # None if the whole block arrives in its end event.
    delta: type[events.DeltaEvent] | None = None
    # None if `format=chunks` omits the block.
    chunk_type: chunks.BlockType | None = None
    delta_chunk: type[chunks.DeltaChunk] | None = None


TEXT: Final = BlockKind(
    block=Text,
    start=events.TextStart,
    delta=events.TextDelta,
    end=events.TextEnd,
    chunk_type="text",
    delta_chunk=chunks.TextDeltaChunk,
)
THINKING: Final = BlockKind(
    block=Thinking,
    start=events.ThinkingStart,
    delta=events.ThinkingDelta,
    end=events.ThinkingEnd,
    chunk_type="reasoning",
    delta_chunk=chunks.ReasoningDeltaChunk,
)
TOOL_CALL: Final = BlockKind(
    block=ToolCall,
    start=events.ToolCallStart,
    delta=events.ToolCallDelta,
    end=events.ToolCallEnd,
    chunk_type="tool-call",
    delta_chunk=chunks.ToolCallDeltaChunk,
)
BLOCK_KINDS: Final = (
    TEXT,
    THINKING,
    TOOL_CALL,
    BlockKind(block=ProviderToolCall, start=events.BlockStart, end=events.BlockEnd),
    BlockKind(block=ProviderToolResult, start=events.BlockStart, end=events.BlockEnd),
    BlockKind(block=File, start=events.BlockStart, end=events.BlockEnd),
    BlockKind(block=ProviderData, start=events.BlockStart, end=events.BlockEnd),
)


def get_wire_type(model: type[WireModel]) -> str:
    """Returns the value of the `type` field of `model`'s instances."""
    return str(model.model_fields["type"].default)


# For per-event code: looking up `event.type` is several times cheaper than `isinstance` on a
# pydantic class.
KIND_BY_BLOCK_TYPE: Final[Mapping[str, BlockKind]] = {
    get_wire_type(kind.block): kind for kind in BLOCK_KINDS
}
DELTA_CLASS_BY_EVENT_TYPE: Final[Mapping[str, type[events.DeltaEvent]]] = {
    get_wire_type(kind.delta): kind.delta for kind in BLOCK_KINDS if kind.delta
}
START_EVENT_TYPES: Final = frozenset(get_wire_type(kind.start) for kind in BLOCK_KINDS)
DELTA_EVENT_TYPES: Final = frozenset(DELTA_CLASS_BY_EVENT_TYPE)
END_EVENT_TYPES: Final = frozenset(get_wire_type(kind.end) for kind in BLOCK_KINDS)
CHUNK_BLOCK_TYPES: Final = frozenset(kind.chunk_type for kind in BLOCK_KINDS if kind.chunk_type)


def build_end_event(content_index: int, block: AssistantBlock) -> events.EndEvent:
    end_class = KIND_BY_BLOCK_TYPE[block.type].end
    # mypy cannot correlate a row's `end` with its `block`; pydantic validates the pair.
    return end_class(content_index=content_index, block=block)  # type: ignore[arg-type]
