"""Removes the text that a model repeats when it continues a response."""

from itertools import pairwise, takewhile
from operator import eq
from typing import Final

# Apart from a restart of the whole text, a longer repetition is not detected.
_WINDOW_CHARS: Final = 8192
# A shorter overlap may be a coincidence, as in "had had". After a prefill it usually is.
_MIN_OVERLAP_BYTES: Final = 8
_MIN_OVERLAP_BYTES_AFTER_PREFILL: Final = 16
_MIN_RESTARTED_WORD_CHARS: Final = 3
# Doubling one of these is never intended, unlike doubling a line break or an indentation.
_SEPARATORS: Final = (" ", "\n\n")


class OverlapRemover:
    """Buffers the start of a continuation only while it could still repeat `previous_text`.

    `anchor` is the suffix that the model must repeat. With `is_prefill`, the model did not
    see the trailing whitespace of `previous_text`, and generates it again.
    """

    def __init__(self, previous_text: str, *, anchor: str = "", is_prefill: bool = False) -> None:
        self.removed_char_count = 0
        self._text = previous_text.rstrip()
        self._trailing_whitespace = previous_text[len(self._text) :]
        self._anchor = anchor
        self._is_prefill = is_prefill
        # None once the overlap has been determined.
        self._buffered_deltas: list[str] | None = []
        # The head is the buffered text without its leading whitespace.
        self._head_length = 0
        # The offset in `_text` of an occurrence of the head, which may grow into a repetition.
        self._match_offset = 0
        self._whitespace_to_skip = ""

    def feed(self, delta: str) -> str:
        """Returns the text that is now known to be new."""
        if self._buffered_deltas is None:
            return self._skip_whitespace(delta)
        self._buffered_deltas.append(delta)
        if self._extend_match(delta if self._head_length else delta.lstrip()):
            return ""
        return self._release_buffer()

    def flush(self, *, is_truncated: bool) -> str:
        """Ends the continuation's text. If truncated, the buffer may be a partial repetition."""
        if self._buffered_deltas is None or is_truncated:
            self._buffered_deltas = None
            return ""
        return self._release_buffer()

    def _extend_match(self, delta: str) -> bool:
        """Returns whether the head, now ending with `delta`, could begin a longer repetition."""
        text, previous_length = self._text, self._head_length
        self._head_length += len(delta)
        has_anchor_length = previous_length < len(self._anchor) <= self._head_length
        if has_anchor_length and self._join_buffer().lstrip().startswith(self._anchor):
            return False
        # Comparing only `delta` keeps a restart of a long text linear.
        if not text.startswith(delta, self._match_offset + previous_length, -1):
            start = max(self._match_offset + 1, len(text) - _WINDOW_CHARS)
            self._match_offset = text.find(self._join_buffer().lstrip(), start, -1)
        return self._match_offset >= 0

    def _join_buffer(self) -> str:
        return "".join(self._buffered_deltas or ())

    def _release_buffer(self) -> str:
        buffer, self._buffered_deltas = self._join_buffer(), None
        head = buffer.lstrip()
        leading_whitespace = buffer[: len(buffer) - len(head)]
        overlap_length = self._find_overlap_length(head, leading_whitespace)
        if overlap_length:
            self.removed_char_count = len(leading_whitespace) + overlap_length
        is_separator_doubled = (
            leading_whitespace == self._trailing_whitespace and leading_whitespace in _SEPARATORS
        )
        if overlap_length or self._is_prefill or is_separator_doubled:
            self._whitespace_to_skip = self._trailing_whitespace
        return self._skip_whitespace(buffer[self.removed_char_count :])

    def _skip_whitespace(self, text: str) -> str:
        count = sum(takewhile(bool, map(eq, text, self._whitespace_to_skip)))
        self._whitespace_to_skip = self._whitespace_to_skip[count:] if count == len(text) else ""
        self.removed_char_count += count
        return text[count:]

    def _find_overlap_length(self, head: str, leading_whitespace: str) -> int:
        text = self._text
        if self._anchor and head.startswith(self._anchor):
            return len(self._anchor)
        lengths = [
            length
            for length in (len(text), *range(min(len(text) - 1, len(head), _WINDOW_CHARS), 0, -1))
            if text[-length] == head[:1] and head.startswith(text[-length:])
        ]
        # Each overlap begins and ends with the next shorter one, which gives its shortest period.
        for length, shorter_length in pairwise([*lengths, 0]):
            is_periodic = _ends_with_run(text, period=length - shorter_length)
            if not is_periodic and self._is_repetition(text[-length:], leading_whitespace):
                return length
        return 0

    def _is_repetition(self, overlap: str, leading_whitespace: str) -> bool:
        """Whether the model repeated `overlap`, rather than intended it to occur twice."""
        text_before = self._text[: -len(overlap)]
        if text_before.rstrip().endswith(overlap):
            return False
        minimum = _MIN_OVERLAP_BYTES_AFTER_PREFILL if self._is_prefill else _MIN_OVERLAP_BYTES
        if len(overlap.encode()) >= minimum:
            return any(map(str.isalnum, overlap))
        # As in "bro" and "brown", which would otherwise become one word.
        return (
            len(overlap) >= _MIN_RESTARTED_WORD_CHARS
            and overlap[0].isalpha()
            and overlap[-1].isalpha()
            and not (leading_whitespace or self._trailing_whitespace or text_before[-1:].isalnum())
        )


def _ends_with_run(text: str, period: int) -> bool:
    """Whether `text` ends with a run such as "0, 0, 0", which overlaps its own continuation."""
    return text[-2 * period : -period] == text[-period:]
