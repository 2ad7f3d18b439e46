"""Joins a very long string without holding the GIL throughout.

`str.join` is one call, which takes 150 ms for 60 million characters if one of them is an emoji.
Python has no other way to build a string, but CPython's C API fills a new one part by part.
"""

import re
from ctypes import PYFUNCTYPE, c_ssize_t, c_uint32, c_void_p, cast, py_object, pythonapi
from typing import Final

_MIN_LENGTH: Final = 2**21
_allocate_string: Final = PYFUNCTYPE(c_void_p, c_ssize_t, c_uint32)(("PyUnicode_New", pythonapi))
_copy_characters: Final = PYFUNCTYPE(
    c_ssize_t, c_void_p, c_ssize_t, py_object, c_ssize_t, c_ssize_t
)(("PyUnicode_CopyCharacters", pythonapi))
_release_reference: Final = PYFUNCTYPE(None, c_void_p)(("Py_DecRef", pythonapi))
# For each string representation wider than Latin-1: its largest code point, and a pattern for the
# characters that require it.
_WIDE_KINDS: Final = (
    (0x10FFFF, re.compile("[\U00010000-\U0010ffff]")),
    (0xFFFF, re.compile("[^\x00-\xff]")),
)


def join_incrementally(parts: list[str]) -> str:
    """Equal to `"".join(parts)`. Other threads can run between the parts."""
    length = sum(map(len, parts))
    if length < _MIN_LENGTH:
        return "".join(parts)
    # A bare pointer, since a string can be written only while it has a single reference.
    pointer, index = _allocate_string(length, _find_max_code_point(parts)), 0
    try:
        for part in parts:
            index += _copy_characters(pointer, index, part, 0, len(part))
        text: str = cast(pointer, py_object).value
        return text
    finally:
        _release_reference(pointer)


def _find_max_code_point(parts: list[str]) -> int:
    """Returns the largest code point of the narrowest representation that can hold `parts`.

    CPython requires equal strings to have the same representation.
    """
    non_ascii_parts = [part for part in parts if not part.isascii()]
    for max_code_point, pattern in _WIDE_KINDS:
        if any(pattern.search(part) for part in non_ascii_parts):
            return max_code_point
    return 0xFF if non_ascii_parts else 0x7F
