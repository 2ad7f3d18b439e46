"""Splits styled text into terminal rows."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import Final

from rich.cells import get_character_cell_size
from rich.segment import Segment

Row = list[Segment]

_JOINER: Final = "\u200d"
_JOINED_CHARACTER: Final = re.compile(f"{_JOINER}.")
_EMOJI_SELECTOR: Final = "\ufe0f"
_SPACES: Final = re.compile(" *")


def wrap_segments(segments: Iterable[Segment], width: int) -> list[Row]:
    """Breaks at line feeds, and at the last space that fits in `width` cells, if there is one."""
    lines: list[Row] = [[]]
    for segment in segments:
        if "\n" in segment.text:
            first, *others = segment.text.split("\n")
            lines[-1].append(Segment(first, segment.style))
            lines += ([Segment(text, segment.style)] for text in others)
        else:
            lines[-1].append(segment)
    return [row for line in lines for row in _wrap_line(line, width)]


def measure_width(row: Row) -> int:
    return _compute_columns(_get_text(row))[-1]


def _get_text(row: Row) -> str:
    return "".join([segment.text for segment in row])


def _wrap_line(line: Row, width: int) -> list[Row]:
    text = _get_text(line).rstrip(" ")
    columns = _compute_columns(text)
    # The offset in `text` at which each segment starts.
    offsets = [0, *accumulate([len(segment.text) for segment in line])]
    rows, start = [], 0
    while columns[-1] - columns[start] > width:
        end = max(bisect_right(columns, columns[start] + width) - 1, start + 1)
        words = text[start : max(text.rfind(" ", start, end + 1), start)].rstrip(" ")
        end = start + len(words) if words else end
        rows.append(_slice_line(line, offsets, start, end))
        start = spaces.end() if (spaces := _SPACES.match(text, end)) else end
    if start < len(text) or not rows:
        rows.append(_slice_line(line, offsets, start, len(text)))
    return rows


def _slice_line(line: Row, offsets: list[int], start: int, end: int) -> Row:
    row, index = [], bisect_right(offsets, start) - 1
    while offsets[index] < end:
        segment, offset = line[index], offsets[index]
        index += 1
        if offset < start or offsets[index] > end:
            segment = Segment(segment.text[max(start - offset, 0) : end - offset], segment.style)
        row.append(segment)
    return row


def _compute_columns(text: str) -> Sequence[int]:
    """Returns the column at each offset of `text`, including its end."""
    if text.isascii():
        return range(len(text) + 1)
    # The character after a joiner shares the cells of the one before it.
    return [0, *accumulate(map(_get_cell_count, _JOINED_CHARACTER.sub(_JOINER * 2, text)))]


@lru_cache(maxsize=16_384)
def _get_cell_count(character: str) -> int:
    # The selector widens a symbol such as U+2764 from one cell to two.
    return 1 if character == _EMOJI_SELECTOR else get_character_cell_size(character)
