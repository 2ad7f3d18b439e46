"""Assigns Responses events to output items. Hosts omit or reuse `output_index`, or rotate ids."""

from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from operator import attrgetter
from typing import Any, Final

import msgspec

from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.stream.block_kinds import THINKING, TOOL_CALL, BlockKind

# Charged against the response limit for each item, besides the length of its ids.
_ENTRY_BYTES: Final = 32
_get_final_value: Final = attrgetter("final_value")


class ItemReference(msgspec.Struct, gc=False):
    """The fields by which one event identifies its item."""

    kind: BlockKind
    output_index: int | None
    id: str = ""
    call_id: str = ""
    # The argument text in the event, if the item is a call.
    arguments: str = ""


class OutputItem(msgspec.Struct, eq=False):
    """The state of one output item. The instance is also the key of the item's block."""

    kind: BlockKind
    output_index: int | None
    id: str
    call_id: str = ""
    # Whether `response.output_item.added` was sent, so that `done` can be expected.
    is_announced: bool = False
    # Whether its block was ended without `done`, because another item began.
    is_closed: bool = False
    # The item in its `done` event, to recognize a duplicate of that event.
    final_value: Any = None
    summary_index: int = 0
    # The annotations of a message that arrived as events.
    annotations: list[Any] | None = None

    @property
    def is_open(self) -> bool:
        return self.final_value is None and not self.is_closed


class ItemTracker:
    def __init__(self, blocks: BlockBuilder) -> None:
        self._blocks = blocks
        self._items: list[OutputItem] = []
        self._by_id: dict[tuple[BlockKind, str], OutputItem] = {}
        self._by_index: dict[tuple[BlockKind, int | None], OutputItem] = {}
        # Oldest first, with finished items removed lazily.
        self._pending: defaultdict[BlockKind, deque[OutputItem]] = defaultdict(deque)

    def resolve_added(self, reference: ItemReference) -> OutputItem:
        item = self._find_item(reference) if self._items else None
        if item is None or not item.is_open or self._is_other_call(item, reference, is_added=True):
            item = self._create_item(reference)
        item.is_announced = True
        return self._register_call_id(item, reference)

    def resolve_delta(self, reference: ItemReference) -> OutputItem:
        item = self.find_open(reference)
        if item and not reference.call_id:
            return item
        return self._register_call_id(item or self._create_item(reference), reference)

    def find_open(self, reference: ItemReference) -> OutputItem | None:
        item = self._find_item(reference) or self._by_index.get((reference.kind, None))
        if item is None and reference.output_index is None and self._pending[reference.kind]:
            item = self._pending[reference.kind][-1]
        if item is None or not item.is_open or self._is_other_call(item, reference):
            return None
        return item

    def resolve_done(self, reference: ItemReference, value: Any) -> OutputItem | None:
        """Returns None for a duplicate event, which must not make a tool run twice."""
        item = self._find_item(reference)
        if item is None or not (
            reference.id or reference.call_id or reference.output_index is not None
        ):
            item = self._find_oldest_pending(reference) or item
        if item and item.final_value is not None:
            is_anonymous_call = item.kind is TOOL_CALL and not (reference.id or reference.call_id)
            if item.final_value == value and not is_anonymous_call:
                return None
            item = self._find_oldest_pending(reference)
        if item is None or self._is_other_call(item, reference):
            item = self._create_item(reference)
        return self._register_call_id(item, reference)

    def has_finished(self, item_count: int) -> bool:
        """Whether at least `item_count` items were streamed, and each had its `done` event."""
        return len(self._items) >= item_count and all(map(_get_final_value, self._items))

    def resolve_final(self, references: Sequence[ItemReference]) -> Iterator[OutputItem]:
        """Matches the final `output` list, which may omit items: by id, or else by order."""
        matches = [self._find_by_id(reference) for reference in references]
        matched = set(matches)
        unmatched: defaultdict[BlockKind, deque[OutputItem]] = defaultdict(deque)
        for item in self._items:
            if item not in matched:
                unmatched[item.kind].append(item)
        for reference, match in zip(references, matches, strict=True):
            remaining = unmatched[reference.kind]
            yield match or (remaining.popleft() if remaining else self._create_item(reference))

    def _find_item(self, reference: ItemReference) -> OutputItem | None:
        by_id, index = self._find_by_id(reference), reference.output_index
        if by_id and (index is None or by_id.output_index in (None, index)):
            return by_id
        return None if index is None else self._by_index.get((reference.kind, index))

    def _find_by_id(self, reference: ItemReference) -> OutputItem | None:
        kind, call_id = reference.kind, reference.call_id
        if not call_id:
            return self._by_id.get((kind, reference.id))
        item = self._by_id.get((kind, call_id)) or self._by_id.get((kind, reference.id))
        return None if item and item.call_id not in ("", call_id) else item

    def _find_oldest_pending(self, reference: ItemReference) -> OutputItem | None:
        pending = self._pending[reference.kind]
        while pending and pending[0].final_value is not None:
            pending.popleft()
        if pending and (
            reference.output_index is None
            or pending[0].output_index in (None, reference.output_index)
        ):
            return pending[0]
        return None

    def _is_other_call(
        self, item: OutputItem, reference: ItemReference, *, is_added: bool = False
    ) -> bool:
        if item.kind is not TOOL_CALL:
            return False
        if item.call_id and reference.call_id:
            return item.call_id != reference.call_id and (
                is_added or reference.output_index is None
            )
        if is_added:
            return item.is_announced and not (reference.id and reference.id == item.id)
        is_identified_by_id = reference.output_index is None and not item.is_announced
        if not (is_identified_by_id and item.id and reference.id) or item.id == reference.id:
            return False
        # The host may rotate ids, so the text decides: does it continue or repeat the call?
        complete_text = self._blocks.get_complete_arguments(item)
        if complete_text is None:
            return reference.arguments.startswith("{") or not reference.arguments
        return reference.arguments != complete_text

    def _create_item(self, reference: ItemReference) -> OutputItem:
        self._blocks.charge_bytes(_ENTRY_BYTES)
        previous = self._items[-1] if self._items else None
        # Without `added` there may be no `done`, and the thinking would stay open to the end.
        is_implicit = previous and previous.kind is THINKING and not previous.is_announced
        if previous and is_implicit and previous.output_index == reference.output_index:
            previous.is_closed = True
            self._blocks.close_block(previous)
        item = OutputItem(reference.kind, reference.output_index, reference.id)
        self._items.append(item)
        self._pending[item.kind].append(item)
        self._by_index[item.kind, item.output_index] = item
        if item.id:
            self._index_by_id(item, item.id)
        return item

    def _register_call_id(self, item: OutputItem, reference: ItemReference) -> OutputItem:
        if call_id := reference.call_id:
            item.call_id = item.call_id or call_id
            self._index_by_id(item, call_id)
        return item

    def _index_by_id(self, item: OutputItem, item_id: str) -> None:
        if self._by_id.get((item.kind, item_id)) is not item:
            self._blocks.charge_bytes(len(item_id))
            self._by_id[item.kind, item_id] = item
