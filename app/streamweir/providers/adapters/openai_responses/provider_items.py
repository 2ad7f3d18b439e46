"""Emits the blocks of provider tool items, and the citations and files of message items."""

from collections import Counter, defaultdict
from typing import Any

from streamweir.providers.adapters.openai_responses import blocks as conversion
from streamweir.providers.adapters.openai_responses.tool_usage import record_tool_item
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import coerce_text, extract_text
from streamweir.providers.provider import Provider
from streamweir.providers.token_counts import TokenCounts, parse_objects
from streamweir.stream.wire import JsonObject


class ProviderItemAssembler:
    """Hosts omit `output_index` or rotate ids, so an item is matched by id, or else by order."""

    def __init__(
        self, blocks: BlockBuilder, counts: TokenCounts, provider: Provider | None
    ) -> None:
        self._blocks, self._counts = blocks, counts
        self._signer = conversion.create_signer(provider)
        # For each item type, the ids of the items whose block is open, oldest first.
        self._open_ids: defaultdict[str, dict[str, None]] = defaultdict(dict)
        self._finished_keys: set[tuple[str, str]] = set()
        self._finished_counts: Counter[str] = Counter()
        self._last_anonymous_item: JsonObject | None = None
        self._search_ids: list[str] = []
        self._file_ids: set[str | None] = set()

    def start_item(self, item: JsonObject) -> None:
        if (block := conversion.start_item(item)) is None:
            return
        item_id = block.id if block.type == "providerToolCall" else coerce_text(item.get("id"))
        if (key := (item["type"], item_id)) not in self._finished_keys:
            self._blocks.charge_bytes(len(item_id))
            self._open_ids[item["type"]][item_id] = None
            self._blocks.set_atomic_block(key, block)

    def finish_item(self, item: JsonObject) -> None:
        item_type, item_id = coerce_text(item.get("type")), coerce_text(item.get("id"))
        if (item_type, item_id) in self._finished_keys or item == self._last_anonymous_item:
            return
        if item_id:
            self._finished_keys.add((item_type, item_id))
        else:
            self._last_anonymous_item = item
        self._finished_counts[item_type] += 1
        record_tool_item(self._counts, item_type, item.get("status"), item.get("action"))
        open_ids = self._open_ids[item_type]
        block_id = item_id if item_id in open_ids else next(iter(open_ids), None)
        open_ids.pop(block_id or "", None)
        is_search_output = item_type == "tool_search_output" and self._search_ids
        call_id = self._search_ids.pop(0) if is_search_output else block_id
        first_block, *other_blocks = conversion.convert_item(item, self._signer, call_id)
        if item_type == "tool_search_call" and first_block.type == "providerToolCall":
            self._search_ids.append(first_block.id)
        self._blocks.set_atomic_block((item_type, block_id), first_block)
        self._blocks.close_block((item_type, block_id))
        for block in other_blocks:
            self._blocks.add_atomic_block(block)

    def select_unstreamed_indexes(self, output: list[JsonObject]) -> set[int]:
        """The indexes in the final `output` of the items that `finish_item` has not seen."""
        keys = [(coerce_text(item.get("type")), coerce_text(item.get("id"))) for item in output]
        unmatched_counts = self._finished_counts - Counter(
            key[0] for key in keys if key in self._finished_keys
        )
        indexes = set()
        for index, key in enumerate(keys):
            if key not in self._finished_keys:
                unmatched_counts[key[0]] -= 1
                if unmatched_counts[key[0]] < 0:
                    indexes.add(index)
        return indexes

    def add_annotation(self, annotation: JsonObject, content_index: int | None) -> None:
        if citation := conversion.convert_annotation(annotation, content_index):
            self._blocks.add_citation(citation)

    def add_files(self, annotations: list[JsonObject]) -> None:
        for file in map(conversion.convert_file_annotation, annotations):
            if file and file.file_id not in self._file_ids:
                self._file_ids.add(file.file_id)
                self._blocks.add_atomic_block(file)


def list_annotations(text_parts: list[Any]) -> list[JsonObject]:
    """The annotations of a message's parts, with positions in the joined text."""
    annotations, offset = [], 0
    for part in text_parts:
        for annotation in parse_objects(part.get("annotations") if type(part) is dict else None):
            positions = {
                name: annotation[name] + offset
                for name in ("start_index", "end_index", "index")
                if type(annotation.get(name)) is int
            }
            has_range = annotation.get("end_index") or annotation.get("index")
            annotations.append(annotation | positions if has_range else annotation)
        offset += len(extract_text(part))
    return annotations
