"""Keeps citations and joins pointing at their blocks when other blocks are removed."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import TypeVar

from streamweir.stream.messages import AssistantBlock, AssistantTurn, Citation, Join

PositionT = TypeVar("PositionT", Citation, Join)


def reindex_positions(
    positions: Sequence[PositionT], kept_indexes: Sequence[int]
) -> list[PositionT]:
    """`kept_indexes` is sorted. A position in a removed block moves to the next block."""
    return [
        position
        if (index := position.content_index) is None
        or (new_index := bisect_left(kept_indexes, index)) == index
        else position.model_copy(update={"content_index": new_index})
        for position in positions
    ]


def map_blocks(
    message: AssistantTurn, convert_block: Callable[[AssistantBlock], AssistantBlock | None]
) -> AssistantTurn:
    """Replaces each block with the result of `convert_block`, and removes it if that is None."""
    if isinstance(message.content, str):
        return message
    converted_blocks = enumerate(map(convert_block, message.content))
    blocks = {index: block for index, block in converted_blocks if block is not None}
    content, kept_indexes = list(blocks.values()), list(blocks)
    if content == message.content:
        return message
    return message.model_copy(
        update={
            "content": content,
            "citations": message.citations and reindex_positions(message.citations, kept_indexes),
            "joins": message.joins and reindex_positions(message.joins, kept_indexes),
        }
    )
