"""Parses a large JSON document in fragments, after counting its values.

One call into a JSON library holds the GIL until it returns, and builds every object before any
can be counted. So the text is first split, at commas and within long strings, and each fragment is
made a document of its own by reopening and closing the values that span the split:

    {"a":[1,2,3]}   becomes   {"a":[1,2,END],END:0}   and   {START:[0,3]}

The library still validates every byte. The fragments' values are then merged.
"""

import re
import secrets
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any, Final, NamedTuple

from streamweir.common.incremental_strings import join_incrementally
from streamweir.common.json_size import NO_LIMITS, JsonSize
from streamweir.stream.json_codec import loads

FRAGMENT_BYTES: Final = 128 * 1024
# Only an object key or a number cannot be split.
_MAX_UNSPLIT_BYTES: Final = 2**20
# The start and end markers are random, so that no document contains them.
_START: Final = secrets.token_hex(16)
_END: Final = secrets.token_hex(16)
_ARRAY, _OBJECT, _COMMA = b"[{,"
_PREFIXES: Final = {_ARRAY: b"[", _OBJECT: f'{{"{_START}":'.encode()}
_SUFFIXES: Final = {_ARRAY: f',"{_END}"]'.encode(), _OBJECT: f',"{_END}":0}}'.encode()}
_STRING_SUFFIX: Final = f'{_END}"'.encode()
_WHITESPACE: Final = b" \t\r\n"
_NOT_PUNCTUATION: Final = bytes(set(range(256)) - set(b"[]{},"))
_HIGH_SURROGATE: Final = re.compile(rb"\\u[dD][89abAB]..")
_ESCAPE_BYTES: Final = len(rb"\u0000")


class Fragment(NamedTuple):
    text: bytes
    # `offset` plus an index in `text` is the corresponding index in the document.
    offset: int
    # The number of containers that continue in the next fragment.
    open_depth: int
    ends_in_string: bool


def split_document(
    chunks: Iterable[bytes], size: JsonSize, fragment_bytes: int = FRAGMENT_BYTES
) -> deque[Fragment]:
    """Adds the document's counts to `size`, which raises at a limit. No value is built."""
    splitter, fragments = _Splitter(size), deque[Fragment]()
    for block in _iterate_blocks(chunks, fragment_bytes):
        if fragment := splitter.feed(block):
            fragments.append(fragment)
    fragments.append(splitter.finish())
    return fragments


def parse_fragments(fragments: deque[Fragment]) -> Any:
    """Like `loads` of the whole document. Empties `fragments`, to free the text as it goes."""
    root: Any = None
    open_containers: list[Any] = []
    string_parts: list[str] = []
    string_key: Any = None
    while fragments:
        fragment = fragments.popleft()
        value = _parse_fragment(fragment)
        if not open_containers:
            root = value
        additions = []
        for _ in open_containers:
            additions.append(value)
            value = value.pop(_START if type(value) is dict else 0)
        if string_parts:
            string_parts.append(value.removesuffix(_END))
            if not value.endswith(_END):
                open_containers[-1][string_key] = join_incrementally(string_parts)
                string_parts = []
        for container, addition in zip(open_containers, additions, strict=True):
            (container.update if type(container) is dict else container.extend)(addition)
        open_containers = _remove_end_markers(root, fragment.open_depth)
        if fragment.ends_in_string and not string_parts:
            string_key = _find_open_key(open_containers[-1])
            string_parts = [open_containers[-1][string_key].removesuffix(_END)]
    return root


def parse_json_incrementally(text: bytes) -> Any:
    """Like `loads`, for an array or object that the gateway has stored. No limit applies."""
    starts = range(0, len(text), FRAGMENT_BYTES)
    chunks = (text[start : start + FRAGMENT_BYTES] for start in starts)
    try:
        return parse_fragments(split_document(chunks, JsonSize(NO_LIMITS)))
    except ValueError:
        # It may have a key that is too long for a fragment.
        return loads(text)


class _Splitter:
    def __init__(self, size: JsonSize) -> None:
        self._size = size
        # The text after the last split. Within a string, it starts with an added quote.
        self._pending = b""
        self._prefix = b""
        self._offset = 0
        # For each open container, its opening bracket and the number of its items so far.
        self._brackets: list[int] = []
        self._item_counts: list[int] = []
        size.add(values=1)

    def feed(self, block: bytes) -> Fragment | None:
        text = self._pending = self._pending + block
        masked = _mask_escapes(text)
        # The parts at even indexes are outside JSON strings.
        parts = masked.split(b'"')
        if comma := _find_last_comma(parts, len(text)):
            return self._split(comma, _remove_strings(masked[:comma].split(b'"')), False)
        if len(parts) % 2:
            self._pending = text.rstrip(_WHITESPACE) + b" " if text[-1] in _WHITESPACE else text
            self._offset += len(text) - len(self._pending)
        elif len(parts[-1]) > 3 * _ESCAPE_BYTES:
            structure = _remove_strings(parts)
            if self._is_before_value(structure):
                return self._split(_find_character_boundary(masked), structure, True)
        if len(self._pending) > _MAX_UNSPLIT_BYTES:
            self._count(_remove_strings(parts))
            raise ValueError(f"a key or number at byte {self._offset} is longer than 1 MiB")
        return None

    def finish(self) -> Fragment:
        self._count(_remove_strings(_mask_escapes(self._pending).split(b'"')))
        return Fragment(self._prefix + self._pending, self._offset - len(self._prefix), 0, False)

    def _is_before_value(self, structure: bytes) -> bool:
        """Whether the string that follows `structure` is a value in a container, and not a key."""
        if structure in (b"", b","):
            return bool(self._brackets) and (not structure or self._brackets[-1] == _ARRAY)
        return structure.endswith((b":", b"["))

    def _split(self, index: int, structure: bytes, is_in_string: bool) -> Fragment:
        self._count(structure)
        if not self._brackets:
            raise ValueError(f"trailing characters before byte {self._offset + index + 1}")
        suffix = b"".join([_SUFFIXES[bracket] for bracket in reversed(self._brackets)])
        string_suffix, quote = (_STRING_SUFFIX, b'"') if is_in_string else (b"", b"")
        text = b"".join((self._prefix, self._pending[:index], string_suffix, suffix))
        offset = self._offset - len(self._prefix)
        self._pending = quote + self._pending[index:]
        self._offset += index - len(quote)
        prefix = b"".join([_PREFIXES[bracket] for bracket in self._brackets])
        self._prefix = prefix if is_in_string else prefix + b"0"
        return Fragment(text, offset, len(self._brackets), is_in_string)

    def _count(self, structure: bytes) -> None:
        size, brackets, item_counts = self._size, self._brackets, self._item_counts
        punctuation = structure.translate(None, _NOT_PUNCTUATION)
        max_depth, max_items = size.limits.json_depth, size.limits.json_items
        for character in punctuation:
            if character in _PREFIXES:
                brackets.append(character)
                item_counts.append(1)
                if len(brackets) > max_depth:
                    raise RecursionError
            elif not brackets:
                break
            elif character == _COMMA:
                item_counts[-1] += 1
                if item_counts[-1] > max_items:
                    size.check_length(item_counts[-1], len(brackets), brackets[-1] == _ARRAY)
            else:
                del brackets[-1], item_counts[-1]
        object_count = punctuation.count(b"{")
        empty_count = structure.count(b"[]") + structure.count(b"{}")
        first_item_count = object_count + punctuation.count(b"[") - empty_count
        size.add(values=punctuation.count(b",") + first_item_count, objects=object_count)


def _iterate_blocks(chunks: Iterable[bytes], block_bytes: int) -> Iterator[bytes]:
    buffer = bytearray()
    for chunk in chunks:
        buffer += chunk
        while len(buffer) >= block_bytes:
            yield bytes(buffer[:block_bytes])
            del buffer[:block_bytes]
    if buffer:
        yield bytes(buffer)


def _mask_escapes(text: bytes) -> bytes:
    """Text of the same length in which each quote is a delimiter and each backslash an escape."""
    return text.replace(rb"\\", rb"\_").replace(rb"\"", rb"\_") if b"\\" in text else text


def _remove_strings(parts: list[bytes]) -> bytes:
    """Leaves one quote for each whole string, and no whitespace."""
    return b'"'.join(parts[::2]).translate(None, _WHITESPACE)


def _find_last_comma(parts: list[bytes], text_length: int) -> int:
    """The index in the text of the last comma outside strings, or 0."""
    start = text_length + 1
    for index in reversed(range(len(parts))):
        start -= len(parts[index]) + 1
        if index % 2 == 0 and (comma := parts[index].rfind(b",")) >= 0:
            return start + comma
    return 0


def _find_character_boundary(masked: bytes) -> int:
    """An index near the end that is within no escape, surrogate pair or UTF-8 sequence."""
    index = masked.rfind(b"\\", -_ESCAPE_BYTES)
    if index < 0:
        index = len(masked) - 1
        while index > len(masked) - 4 and masked[index] & 0xC0 == 0x80:
            index -= 1
    elif _HIGH_SURROGATE.fullmatch(masked, index - _ESCAPE_BYTES, index):
        index -= _ESCAPE_BYTES
    return index


def _parse_fragment(fragment: Fragment) -> Any:
    try:
        return loads(fragment.text)
    except ValueError as error:
        message = re.sub(
            r"(?<=\(byte )\d+", lambda index: str(int(index[0]) + fragment.offset), str(error)
        )
        raise ValueError(message) from None


def _remove_end_markers(root: Any, depth: int) -> list[Any]:
    """Removes the `_END` markers, and returns the containers that had one, outermost first."""
    containers: list[Any] = []
    for _ in range(depth):
        container = containers[-1][_find_open_key(containers[-1])] if containers else root
        container.pop(_END if type(container) is dict else -1)
        containers.append(container)
    return containers


def _find_open_key(container: Any) -> Any:
    """Returns the key or index of the item that continues in the next fragment.

    That is the last item, unless its key is a duplicate.
    """
    if type(container) is list:
        return len(container) - 1
    return next(key for key, value in reversed(container.items()) if _has_end_marker(value))


def _has_end_marker(value: Any) -> bool:
    if type(value) is str:
        return value.endswith(_END)
    return value[-1:] == [_END] if type(value) is list else type(value) is dict and _END in value
