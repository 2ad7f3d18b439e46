"""Reorders native events for protocols whose clients track one block at a time."""

from collections import defaultdict
from typing import Final

from streamweir.stream import Event
from streamweir.stream.block_kinds import END_EVENT_TYPES

_UNINDEXED_TYPES: Final = ("start", "citation", "done", "error")


def move_citations_into_blocks(events: list[Event]) -> list[Event]:
    """Moves each citation before its block's end event, if that is in `events`.

    A citation without a block belongs to the last text block.
    """
    ended_indexes = {event.content_index for event in events if event.type == "text_end"}
    citations: defaultdict[int | None, list[Event]] = defaultdict(list)
    other_events: list[Event] = []
    last_text_index = None
    for event in events:
        if event.type == "citation":
            index = event.citation.content_index
            index = last_text_index if index is None else index
            if index in ended_indexes:
                citations[index].append(event)
                continue
        elif event.type == "text_start" or event.type == "text_end":
            last_text_index = event.content_index
        other_events.append(event)
    ordered: list[Event] = []
    for event in other_events:
        if event.type == "text_end":
            ordered += citations[event.content_index]
        ordered.append(event)
    return ordered


class BlockSequencer:
    """Reorders interleaved blocks, because these protocols' clients track one block at a time.

    Events of the earliest open block pass through; those of later blocks are buffered. Every
    block ends before the terminal event, so no event stays buffered.
    """

    def __init__(self) -> None:
        self.current_index = 0
        self._buffered_events: defaultdict[int, list[Event]] = defaultdict(list)

    def __call__(self, events: list[Event]) -> list[Event]:
        ordered: list[Event] = []
        for event in events:
            # `getattr` with a default is slow for an attribute that a pydantic model lacks.
            index = self.current_index if event.type in _UNINDEXED_TYPES else event.content_index
            if event.type == "citation" and (event.citation.content_index or 0) > index:
                buffered = self._buffered_events[event.citation.content_index or 0]
                has_ended = bool(buffered) and buffered[-1].type in END_EVENT_TYPES
                buffered.insert(len(buffered) - has_ended, event)
                continue
            if index != self.current_index:
                self._buffered_events[index].append(event)
                continue
            ordered.append(event)
            has_ended = event.type in END_EVENT_TYPES
            while has_ended:
                self.current_index += 1
                buffered = self._buffered_events.pop(self.current_index, [])
                ordered += buffered
                has_ended = bool(buffered) and buffered[-1].type in END_EVENT_TYPES
        return ordered
