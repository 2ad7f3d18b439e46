"""Assembles a block that arrives in fragments, but that the gateway emits whole."""

import base64
from collections.abc import Sequence
from typing import Any

from streamweir.common.errors import GatewayError
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import encode_signature


class FragmentBuffer:
    """Counts its fragments against `limits.response_bytes` until they are taken."""

    __slots__ = ("_blocks", "_fragments", "_size")

    def __init__(self, blocks: BlockBuilder) -> None:
        self._blocks = blocks
        self._fragments: list[Any] = []
        self._size = 0

    def append(self, fragment: Any) -> None:
        size = 8 + len(fragment if isinstance(fragment, str) else encode_signature(fragment))
        self._size += size
        self._blocks.charge_bytes(size)
        self._fragments.append(fragment)

    def take_fragments(self) -> list[Any]:
        self._blocks.remaining_bytes += self._size
        fragments, self._fragments, self._size = self._fragments, [], 0
        return fragments


class FragmentBuffers(dict[int, FragmentBuffer]):
    """A buffer for each of the provider's block indexes, created on first access."""

    __slots__ = ("_blocks",)

    def __init__(self, blocks: BlockBuilder) -> None:
        self._blocks = blocks

    def __missing__(self, index: int) -> FragmentBuffer:
        buffer = self[index] = FragmentBuffer(self._blocks)
        return buffer


def join_base64(fragments: Sequence[str]) -> str:
    """Joins fragments that were encoded separately, so that any of them may end in padding."""
    if not any(fragment.endswith("=") for fragment in fragments[:-1]):
        return "".join(fragments)
    try:
        return base64.b64encode(b"".join(map(base64.b64decode, fragments))).decode()
    except ValueError:
        raise GatewayError("upstream_malformed", "The provider sent invalid base64.") from None
