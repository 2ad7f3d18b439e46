"""Assembles the blocks of an Anthropic stream that are not text, thinking or a client's call."""

from dataclasses import dataclass, field
from typing import Any, Final

from streamweir.providers.adapters.anthropic_messages import blocks as conversion
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import (
    encode_signature,
    format_arguments,
    parse_text,
)
from streamweir.providers.provider import Provider, ProviderToolHistory
from streamweir.providers.token_counts import TokenCounts
from streamweir.stream import ProviderData
from streamweir.stream.block_kinds import TEXT
from streamweir.stream.json_codec import parse_arguments, repair_surrogates
from streamweir.stream.messages import AtomicBlock
from streamweir.stream.wire import JsonObject

# Charged against the response limit for each fragment, besides its length.
_FRAGMENT_BYTES: Final = 8


@dataclass(slots=True)
class _OpenBlock:
    value: JsonObject
    # The deltas so far, by the name of the field that they extend.
    fragments: dict[str, list[str]] = field(default_factory=dict)


class ServerBlockAssembler:
    """Blocks are identified by the provider's `index`."""

    def __init__(
        self, blocks: BlockBuilder, counts: TokenCounts, provider: Provider | None
    ) -> None:
        self._blocks, self._counts = blocks, counts
        self._signer = conversion.create_signer(provider)
        self.open_blocks: dict[int, _OpenBlock] = {}
        self._citations: dict[int, list[JsonObject]] = {}
        self._history = ProviderToolHistory({}, {})
        # The ids of unknown blocks, which may be calls.
        self._unknown_ids: set[str] = set()

    def load_history(self, history: ProviderToolHistory) -> None:
        """Copies `history`, which other attempts share."""
        self._history = ProviderToolHistory(dict(history.call_names), dict(history.page_urls))

    def start_block(self, index: int, value: JsonObject) -> None:
        self.open_blocks[index] = _OpenBlock(value)
        if value.get("type") in conversion.CALL_TYPES:
            call = conversion.build_call(value)
            value["id"] = call.id
            self._history.record_block(call)
            self._blocks.set_atomic_block(index, call)
        elif "tool_use_id" in value or value.get("type") == "image":
            # These arrive whole.
            self.stop_block(index)
        else:
            # If the response is truncated, the block ends with a signature that is not replayed.
            name = parse_text(value.get("type")) or "unknown"
            if block_id := parse_text(value.get("id")):
                self._unknown_ids.add(block_id)
            self._blocks.set_atomic_block(index, ProviderData(name=name, signature="{}"))

    def append_delta(self, index: int, fields: dict[str, Any]) -> None:
        """`fields` has the text to append to each field of the block, or None."""
        for name, value in fields.items():
            if text := format_arguments(value):
                self._blocks.charge_bytes(len(text) + _FRAGMENT_BYTES)
                self.open_blocks[index].fragments.setdefault(name, []).append(text)

    def add_citation(self, index: int, citation: JsonObject) -> None:
        """A citation covers its whole text block, and may arrive before the text."""
        self._blocks.open_block(index, TEXT)
        self._blocks.charge_bytes(len(encode_signature(citation)))
        self._citations.setdefault(index, []).append(citation)
        content_index = self._blocks.get_content_index(index)
        self._blocks.add_citation(
            conversion.convert_citation(citation, content_index, self._history.page_urls)
        )

    def add_container(self, container: JsonObject) -> None:
        value = {name: container.get(name) for name in ("id", "expires_at")}
        value["type"] = conversion.CONTAINER_TYPE
        signature = self._signer.encode(value)
        self._blocks.add_atomic_block(
            ProviderData(name=conversion.CONTAINER_TYPE, signature=signature)
        )

    def stop_open_blocks(self) -> None:
        """For a host that omits `content_block_stop`."""
        for index in [*self.open_blocks, *self._citations]:
            self.stop_block(index)

    def stop_block(self, index: int) -> None:
        if citations := self._citations.pop(index, None):
            self._blocks.append_signature(index, TEXT, encode_signature({"citations": citations}))
        block = self.open_blocks.pop(index, None)
        if block is None or not self._apply_fragments(block):
            return
        content, *files = self._convert_block(block.value)
        self._blocks.set_atomic_block(index, content)
        self._blocks.close_block(index)
        for file in files:
            self._blocks.add_atomic_block(file)
        if content.type != "providerToolResult" or content.is_error:
            return
        if content.name == "webSearch":
            self._counts.add_tool_call(content.name)
        self._history.record_block(content)

    def _convert_block(self, value: JsonObject) -> list[AtomicBlock]:
        # History drops a `providerToolResult` without a `providerToolCall`, but replays the call.
        if parse_text(value.get("tool_use_id")) in self._unknown_ids:
            name = parse_text(value["type"]) or "unknown"
            return [ProviderData(name=name, signature=self._signer.encode(value))]
        return conversion.convert_block(value, self._signer, self._history.call_names)

    def _apply_fragments(self, block: _OpenBlock) -> bool:
        """Returns False if the block's `input` is incomplete."""
        value = block.value
        for name, fragments in block.fragments.items():
            text = repair_surrogates("".join(fragments))
            # The finished block is charged again when it ends.
            self._blocks.charge_bytes(-len(text))
            if name != "input":
                value[name] = (parse_text(value.get(name)) or "") + text
            elif (arguments := parse_arguments(text)) is None:
                return False
            else:
                value[name] = arguments
        return True
