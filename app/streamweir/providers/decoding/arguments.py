"""Reduces the ways in which hosts send a call's arguments to fragments of one JSON object."""

import json
import re
from enum import Enum, auto
from typing import Any, Final

from streamweir.providers.decoding.coercion import format_json
from streamweir.providers.decoding.framing import ObjectScanner
from streamweir.stream.json_codec import MAX_ARGUMENT_DEPTH, parse_arguments, repair_surrogates

EMPTY_ARGUMENTS: Final = "{}"

_PLACEHOLDER: Final = re.compile(r'\s*(?:\{\s*\}|null|""|"\{\}")\s*')
_LEADING_PLACEHOLDER: Final = re.compile(r'\s*\{\s*\}(?=\s*[{"])')
_INCOMPLETE_TOKEN: Final = re.compile(r"[\w.+\\-]{0,12}")
_WHITESPACE: Final = re.compile(r"\s*")
_MAX_ENCODING_DEPTH: Final = 3
_JSON_DECODER: Final = json.JSONDecoder()


class _State(Enum):
    # Nothing but whitespace and placeholders has arrived.
    EMPTY = auto()
    # Only `{` has been emitted, which may be the first half of a placeholder.
    OPENED = auto()
    # The first fragment was a complete object, which a later snapshot may replace.
    DEFERRED = auto()
    STREAMING = auto()
    # The buffered fragments are valid both as increments and as cumulative snapshots.
    AMBIGUOUS = auto()
    # The arguments are a JSON string, which is buffered and decoded at the end.
    ENCODED = auto()
    # The object is complete, and whatever follows it is buffered.
    TRAILING = auto()


class ArgumentsNormalizer:
    """Decides which text of one call is emitted. Emitted text can never be retracted.

    `emitted` is the block's own buffer: the caller appends to it what the methods return.
    While `is_streaming` is True, only a fragment with `{`, `null` or `""` needs a call to `feed`.
    """

    __slots__ = (
        "_buffer", "_buffered_count", "_default", "_emitted", "_has_unclosed_brace",
        "_last_offset", "_scanner", "_state", "_text_offset", "_text_prefix",
        "is_cumulative", "is_streaming",
    )  # fmt: skip

    def __init__(self, emitted: bytearray) -> None:
        self._emitted = emitted
        # The provider's text is `_text_prefix + _emitted[_text_offset:]`. That excludes leading
        # whitespace fragments and the start of a split placeholder, which a snapshot omits.
        self._text_prefix = b""
        self._text_offset = 0
        # Whether the `{` of a split placeholder was emitted, and must serve the real arguments.
        self._has_unclosed_brace = False
        self._scanner = ObjectScanner()
        # Emitted at the end, unless fragments arrive.
        self._default = ""
        self._buffer = bytearray()
        self._buffered_count = self._last_offset = 0
        self._state = _State.EMPTY
        self.is_streaming = self.is_cumulative = False

    @property
    def buffered_size(self) -> int:
        return len(self._buffer) + len(self._default)

    def get_complete_text(self) -> str | None:
        """Returns the arguments so far if they look complete, in amortized constant time if not."""
        if self._state is _State.EMPTY or self._state is _State.DEFERRED:
            return self._default or None
        if self._state is _State.ENCODED:
            # Inside a JSON string every quote follows a backslash, so `}"` is its end.
            return self._decode_buffer() if self._buffer.endswith(b'}"') else None
        return self._emitted.decode() if self._is_complete() else None

    def set_default(self, text: str) -> None:
        """Sets arguments that later fragments, or a later default, replace."""
        if self._state is _State.EMPTY and text.strip():
            is_placeholder = _PLACEHOLDER.fullmatch(text)
            self._default = (
                (self._default or EMPTY_ARGUMENTS) if is_placeholder else unwrap_arguments(text)
            )

    def feed(self, fragment: str) -> str:
        """Returns the text to emit for `fragment`, which may be empty."""
        return self._remove_emitted_brace(self._process_fragment(fragment))

    def reconcile_final_text(self, final_text: str) -> str:
        """Returns the text by which the provider's final copy extends what was emitted."""
        return self._remove_emitted_brace(self._reconcile_final_text(final_text))

    @property
    def is_deferred(self) -> bool:
        return self._state is _State.DEFERRED

    def flush(self, *, finished: bool) -> str:
        """Returns what remains to be emitted when no more fragments will arrive."""
        return self._remove_emitted_brace(self._flush(finished))

    def _remove_emitted_brace(self, text: str) -> str:
        if not (self._has_unclosed_brace and text.strip()):
            return text
        self._has_unclosed_brace = False
        if not text.lstrip().startswith("{"):
            return "}" + text
        end = text.index("{") + 1
        self._text_prefix, self._text_offset = _encode_utf8(text[:end]), len(self._emitted)
        return text[end:]

    def _get_emitted_text(self) -> str:
        return (self._text_prefix + self._emitted[self._text_offset :]).decode()

    def _process_fragment(self, fragment: str) -> str:
        state = self._state
        if state is _State.EMPTY:
            return self._feed_first(fragment)
        if state is _State.OPENED:
            return self._feed_after_brace(fragment)
        if state is _State.DEFERRED:
            if not self._replace_deferred(fragment):
                self._append_to_buffer(fragment)
            return ""
        if state is _State.AMBIGUOUS:
            if fragment.startswith(self._decode_last_fragment()):
                return self._feed_snapshot(fragment)
            if fragment.strip() == "null" and _is_object(self._decode_last_fragment()):
                return ""
            return self._take_buffer() + fragment
        if state is _State.STREAMING:
            if not self._is_complete():
                return self._feed_snapshot(fragment) if self._is_snapshot(fragment) else fragment
            self._set_state(_State.TRAILING)
        if not (self._is_snapshot(fragment) and fragment == self._get_emitted_text()):
            self._append_to_buffer(fragment)
        return ""

    def _reconcile_final_text(self, final_text: str) -> str:
        final_text = unwrap_arguments(final_text)
        if self._state is _State.EMPTY:
            self.set_default(final_text)
            return ""
        if self._state is _State.DEFERRED:
            self._replace_deferred(final_text)
            return ""
        emitted = "" if self._state is _State.ENCODED else self._get_emitted_text().lstrip()
        if not final_text.startswith(emitted) or (
            self._buffer and not parse_arguments_object(final_text)
        ):
            return ""
        self._take_buffer()
        return final_text[len(emitted) :]

    def _flush(self, finished: bool) -> str:
        if self._state is _State.DEFERRED:
            return self._flush_deferred()
        state, default, self._default = self._state, self._default, ""
        if not self._buffer:
            return default
        last_fragment = self._decode_last_fragment()
        decoded = self._decode_buffer() if state is _State.ENCODED else None
        buffered = self._take_buffer()
        if state is _State.TRAILING:
            return (
                ""
                if _is_repetition(self._get_emitted_text(), buffered, last_fragment)
                else buffered
            )
        if state is _State.AMBIGUOUS and finished and _is_object(last_fragment):
            emitted = self._get_emitted_text()
            return buffered if _is_object(emitted + buffered) else last_fragment[len(emitted) :]
        return decoded or buffered

    def _feed_first(self, fragment: str) -> str:
        self._text_prefix, self._text_offset = b"", len(self._emitted)
        if fragment.startswith('{"') and "}" not in fragment:
            self._default = ""
            self._set_state(_State.STREAMING)
            return fragment
        if not fragment.strip():
            return fragment
        if _PLACEHOLDER.fullmatch(fragment):
            self.set_default(fragment)
            return ""
        self._default, fragment = "", _remove_duplicates(fragment)
        if fragment.lstrip().startswith('"'):
            self._set_state(_State.ENCODED)
            self._append_to_buffer(fragment)
            return ""
        if fragment.rstrip().endswith("}") and _is_object(fragment):
            self._set_state(_State.DEFERRED)
            self._default = fragment
            return ""
        self._set_state(_State.OPENED if fragment.strip() == "{" else _State.STREAMING)
        return fragment

    def _feed_after_brace(self, fragment: str) -> str:
        if not fragment.strip():
            return fragment
        if fragment.lstrip().startswith("}"):
            self._has_unclosed_brace = True
            self._set_state(_State.EMPTY)
            return self._feed_first("{" + fragment)
        self._set_state(_State.STREAMING)
        return self._process_fragment(fragment)

    def _replace_deferred(self, text: str) -> bool:
        """Returns whether `text` is a snapshot that supersedes everything received so far."""
        # The length check keeps many small fragments from reparsing one large object.
        is_candidate = len(text) * 2 >= len(self._default) and text.rstrip().endswith(("}", '}"'))
        later = parse_arguments_object(text) if is_candidate else None
        earlier = parse_arguments_object(self._default) if later else None
        if later is None or earlier is None or not is_snapshot_of(earlier, later):
            return False
        self._buffer.clear()
        self._default = self._default if later == earlier else unwrap_arguments(text)
        return True

    def _flush_deferred(self) -> str:
        if self._buffer:
            self._replace_deferred(_decode_utf8(self._buffer))
        last_fragment, text, self._default = self._decode_last_fragment(), self._default, ""
        trailing = self._take_buffer()
        return text if _is_repetition(text, trailing, last_fragment) else text + trailing

    def _is_snapshot(self, fragment: str) -> bool:
        encoded = _encode_utf8(fragment)
        # The length check keeps many small fragments from copying one large text.
        is_long_enough = len(encoded) >= len(self._emitted) - self._text_offset
        return is_long_enough and encoded.startswith(_encode_utf8(self._get_emitted_text()))

    def _feed_snapshot(self, fragment: str) -> str:
        """`fragment` repeats all earlier text, as a nested object can too: `{"a":`, `{"a":1}}`."""
        emitted = self._get_emitted_text()
        if not self.is_cumulative:
            if not _is_json_prefix(fragment):
                return self._take_buffer() + fragment
            # Read as an increment, each such fragment nests one more object.
            can_nest = self._buffered_count < MAX_ARGUMENT_DEPTH
            if can_nest and _is_json_prefix(emitted + _decode_utf8(self._buffer) + fragment):
                self._set_state(_State.AMBIGUOUS)
                self._append_to_buffer(fragment)
                return ""
        self._take_buffer()
        self.is_cumulative = True
        return fragment[len(emitted) :]

    def _is_complete(self) -> bool:
        has_closing_brace = b"}" in self._emitted[-8:]
        return has_closing_brace and self._scanner.find_end(self._emitted) is not None

    def _decode_buffer(self) -> str | None:
        """Hosts encode the whole text, each increment, or each cumulative snapshot."""
        strings = [
            value for value in _parse_values(_decode_utf8(self._buffer)) if type(value) is str
        ]
        candidates = ("".join(strings), *strings[-1:], self._decode_last_fragment())
        if strings and not candidates[0].strip():
            return EMPTY_ARGUMENTS
        return next(filter(_is_object, map(unwrap_arguments, candidates)), None)

    def _set_state(self, state: _State) -> None:
        self._state, self.is_streaming = state, state is _State.STREAMING

    def _append_to_buffer(self, fragment: str) -> None:
        self._last_offset = len(self._buffer)
        self._buffered_count += 1
        self._buffer += _encode_utf8(fragment)

    def _decode_last_fragment(self) -> str:
        return _decode_utf8(self._buffer[self._last_offset :])

    def _take_buffer(self) -> str:
        text = _decode_utf8(self._buffer)
        self._buffer.clear()
        self._buffered_count = 0
        self._set_state(_State.STREAMING)
        return text


def unwrap_arguments(text: str) -> str:
    """Returns complete arguments without extra JSON encoding, a placeholder or a duplicate."""
    decoded = text = _remove_duplicates(text)
    for _ in range(_MAX_ENCODING_DEPTH):
        values = _parse_values(decoded) if decoded.lstrip().startswith('"') else []
        if len(values) != 1:
            break
        decoded = values[0]
    return decoded if decoded is not text and _is_object(decoded) else text


def parse_arguments_object(text: str) -> dict[str, Any] | None:
    """Returns the object in complete arguments, however often they were encoded."""
    return parse_arguments(repair_surrogates(unwrap_arguments(text)), finished=False)


def split_objects(text: str) -> list[str]:
    """Returns each object if `text` is a concatenation of distinct, non-empty objects."""
    values = _parse_values(text)
    texts = [format_json(value) for value in values if value and type(value) is dict]
    return texts if len(set(texts)) == len(values) > 1 else []


def is_snapshot_of(earlier: dict[str, Any], later: dict[str, Any]) -> bool:
    """Whether `later` equals `earlier`, adds members to it, or continues its last value."""
    if earlier.items() <= later.items():
        return True
    prefix = format_json(earlier).rstrip("]}").removesuffix('"')
    return format_json(later).startswith(prefix)


def _remove_duplicates(text: str) -> str:
    """A proxy that joins fragments turns these faults into `{}{"a":1}` and `{"a":1}{"a":1}`."""
    if placeholder := _LEADING_PLACEHOLDER.match(text):
        text = text[placeholder.end() :]
    half = text[: len(text) // 2]
    return half if half.endswith("}") and text == half * 2 and _is_object(half) else text


def _is_repetition(emitted: str, trailing: str, last_fragment: str) -> bool:
    if emitted.lstrip().startswith(trailing.strip()) or _PLACEHOLDER.fullmatch(trailing):
        return True
    expected = parse_arguments_object(emitted)
    if expected is not None and parse_arguments_object(last_fragment) == expected:
        return True
    values = _parse_values(trailing)
    return bool(values) and all(
        value is None
        or (parse_arguments_object(value) if type(value) is str else value) in (expected, {})
        for value in values
    )


def _is_object(text: str) -> bool:
    return parse_arguments(repair_surrogates(text), finished=False) is not None


def _is_json_prefix(text: str) -> bool:
    """Whether more text could make `text` valid JSON. It may err on the side of True."""
    try:
        json.loads(text, parse_int=str)
    except json.JSONDecodeError as error:
        is_in_string = error.msg.startswith("Unterminated string")
        is_in_token = error.msg != "Extra data" and _INCOMPLETE_TOKEN.fullmatch(text, error.pos)
        return is_in_string or bool(is_in_token)
    except RecursionError:
        return False
    return True


def _parse_values(text: str) -> list[Any]:
    """Returns the concatenated JSON values in `text`, or none if any is invalid."""
    values, offset = [], 0
    try:
        while (space := _WHITESPACE.match(text, offset)) and space.end() < len(text):
            value, offset = _JSON_DECODER.raw_decode(text, space.end())
            values.append(value)
    except (ValueError, RecursionError):
        return []
    return values


def _encode_utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _decode_utf8(data: bytearray) -> str:
    return data.decode(errors="surrogatepass")
