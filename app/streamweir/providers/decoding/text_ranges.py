"""Converts a provider's ranges in a response's joined text to code point ranges in its blocks."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from itertools import accumulate
from typing import Final, NamedTuple

from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.stream import Citation

# A conversion decodes at most this many bytes, so its time does not depend on the text's length.
_CHECKPOINT_BYTES: Final = 1024
# Quoted text is first searched for within this distance of its reported offset.
_NEARBY_BYTES: Final = 256
# Searches of the whole text are limited, since a response can have any number of wrong offsets.
_MAX_SEARCHED_BYTES: Final = 32 * 2**20
_CONTINUATION_BYTES: Final = bytes(range(0x80, 0xC0))


class TextRange(NamedTuple):
    """`start` and `end` (exclusive) count code points in the block at `content_index`."""

    content_index: int
    start: int
    end: int


class Utf8TextIndex:
    """The joined text of `texts`, which are from `BlockBuilder.list_texts`.

    Building it is linear in the text, so build one for all the citations of an event or a response.
    """

    def __init__(self, texts: Iterable[tuple[int, str]]) -> None:
        blocks = [(index, text) for index, text in texts if text]
        self._content_indexes = [index for index, _ in blocks]
        # The code point offset of each block in the joined text, and then the total.
        self._block_offsets = [0, *accumulate(len(text) for _, text in blocks)]
        encoded_texts = [text.encode(errors="replace") for _, text in blocks]
        self._byte_offsets = [0, *accumulate(map(len, encoded_texts))]
        self._data = data = b"".join(encoded_texts)
        chunk_lengths = (
            _count_code_points(data[offset : offset + _CHECKPOINT_BYTES])
            for offset in range(0, len(data), _CHECKPOINT_BYTES)
        )
        self._checkpoints = [0, *accumulate(chunk_lengths)]
        self._remaining_search_bytes = _MAX_SEARCHED_BYTES

    def find_ranges(self, start: int, end: int, quoted_text: str = "") -> list[TextRange]:
        """Returns one range for each block that the bytes from `start` to `end` overlap.

        With `quoted_text`, the result is the nearest occurrence of that text, if there is one.
        """
        if quoted_text:
            quoted = quoted_text.encode(errors="replace")
            if (position := self._find_nearest(quoted, start)) is not None:
                start, end = position, position + len(quoted)
        return self.split_range(self._convert_offset(start), self._convert_offset(end))

    def has_range(self, start: int, end: int, quoted_text: str) -> bool:
        """Whether the text has the bytes up to `end`, with `quoted_text` at `start`."""
        quoted = quoted_text.encode(errors="replace")
        return end <= len(self._data) and self._data.startswith(quoted, start)

    def get_byte_offset(self, content_index: int) -> int:
        """Returns the size of the text that precedes the block at `content_index`."""
        return self._byte_offsets[bisect_left(self._content_indexes, content_index)]

    def split_range(self, start: int, end: int) -> list[TextRange]:
        """Like `find_ranges`, for offsets that already count code points."""
        offsets, ranges = self._block_offsets, []
        block, end = bisect_right(offsets, start) - 1, min(end, offsets[-1])
        while start < end:
            block_end = min(end, offsets[block + 1])
            index = self._content_indexes[block]
            ranges.append(TextRange(index, start - offsets[block], block_end - offsets[block]))
            start, block = block_end, block + 1
        return ranges

    def _find_nearest(self, quoted: bytes, start: int) -> int | None:
        data, start = self._data, min(max(start, 0), len(self._data))
        if data.startswith(quoted, start):
            return start
        for distance in (_NEARBY_BYTES, len(data)):
            if distance > _NEARBY_BYTES:
                if self._remaining_search_bytes <= 0:
                    break
                self._remaining_search_bytes -= distance
            before = data.rfind(quoted, max(start - distance, 0), start + len(quoted))
            after = data.find(quoted, start, start + distance + len(quoted))
            if positions := [position for position in (before, after) if position >= 0]:
                return min(positions, key=lambda position: abs(position - start))
        return None

    def _convert_offset(self, offset: int) -> int:
        """An offset inside a character moves to the end of that character."""
        offset = min(max(offset, 0), len(self._data))
        checkpoint = offset // _CHECKPOINT_BYTES
        remainder = self._data[checkpoint * _CHECKPOINT_BYTES : offset]
        return self._checkpoints[checkpoint] + _count_code_points(remainder)


def add_citations(
    blocks: BlockBuilder, source: Citation, ranges: Sequence[tuple[int, int, int]]
) -> None:
    """Cites `source` in each of `ranges`, or without a position if there is none."""
    if not ranges:
        blocks.add_citation(source)
    for text_range in ranges:
        position = dict(zip(TextRange._fields, text_range, strict=True))
        blocks.add_citation(source.model_copy(update=position))


def _count_code_points(data: bytes) -> int:
    return len(data.translate(None, _CONTINUATION_BYTES))
