"""Tokenizes a tool call's streaming JSON arguments into fragments of unescaped values."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Final, NamedTuple

from streamweir.stream.json_codec import repair_surrogates

# The part of a string before any incomplete escape or surrogate pair, which awaits the next delta.
_DECODABLE_PREFIX: Final = re.compile(
    r"""(?: [^"\\]++ | \\[^u] | \\u(?![dD][89abAB]).{4}
        | \\u.{4} (?: \\u[dD][c-fC-F].. | (?= [^\\] | \\[^u] | \\u[^dD] | \\u[dD][^c-fC-F] ) )
    )*+""",
    re.VERBOSE | re.DOTALL,
)
_LITERAL: Final = re.compile(r'[^\s"{}\[\],:]*+')
_WHITESPACE: Final = re.compile(r"\s*+")
_DECODER: Final = json.JSONDecoder(strict=False)


@dataclass(eq=False, slots=True)
class JsonContainer:
    """An object or an array. `field` is an object's current key, or the key of an array."""

    parent: "JsonContainer | None" = None
    is_object: bool = False
    field: str = ""
    is_expecting_key: bool = False


class ValueFragment(NamedTuple):
    container: JsonContainer
    field: str
    text: str
    # Whether the value ends here.
    is_last: bool


class JsonTokenizer:
    """Runs in linear time and never raises. The JSON is validated when the call ends."""

    def __init__(self) -> None:
        self._container = JsonContainer()
        self._in_string = self._in_literal = False
        self._undecoded = ""
        self._key_parts: list[str] = []

    def feed(self, delta: str) -> Iterator[ValueFragment]:
        text, offset, self._undecoded = self._undecoded + delta, 0, ""
        while offset < len(text):
            container = self._container
            if self._in_string:
                value, offset = self._read_string(text, offset)
                if container.is_expecting_key:
                    self._append_key_part(value)
                else:
                    yield ValueFragment(container, container.field, value, not self._in_string)
            elif self._in_literal:
                start, offset = offset, _find_match_end(_LITERAL, text, offset)
                self._in_literal = offset == len(text)
                yield ValueFragment(
                    container, container.field, text[start:offset], not self._in_literal
                )
            else:
                offset = self._read_punctuation(text, _find_match_end(_WHITESPACE, text, offset))

    def _read_string(self, text: str, start: int) -> tuple[str, int]:
        end = _find_match_end(_DECODABLE_PREFIX, text, start)
        if text.startswith('"', end):
            self._in_string = False
            return _unescape_string(text[start:end]), end + 1
        self._undecoded = text[end:]
        return _unescape_string(text[start:end]), len(text)

    def _append_key_part(self, part: str) -> None:
        self._key_parts.append(part)
        if not self._in_string:
            self._container.field, self._key_parts = "".join(self._key_parts), []

    def _read_punctuation(self, text: str, offset: int) -> int:
        container = self._container
        match text[offset : offset + 1]:
            case '"':
                self._in_string = True
            case "{":
                self._container = JsonContainer(container, is_object=True, is_expecting_key=True)
            case "[":
                self._container = JsonContainer(container, field=container.field)
            case "}" | "]":
                self._container = container.parent or container
            case ":":
                container.is_expecting_key = False
            case ",":
                container.is_expecting_key = container.is_object
            case other:
                self._in_literal = bool(other)
                return offset
        return offset + 1


def _find_match_end(pattern: re.Pattern[str], text: str, start: int) -> int:
    result = pattern.match(text, start)
    assert result is not None, "every pattern matches the empty string"
    return result.end()


def _unescape_string(text: str) -> str:
    if "\\" not in text:
        return text
    try:
        return repair_surrogates(_DECODER.decode(f'"{text}"'))
    except ValueError:
        return text
