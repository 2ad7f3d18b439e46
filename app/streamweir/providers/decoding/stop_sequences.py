"""Matches stop sequences across delta boundaries, for providers that do not support them."""

from collections.abc import Sequence


class StopSequenceScanner:
    def __init__(self, sequences: Sequence[str]) -> None:
        self._sequences = sequences
        self._first_characters = frozenset(sequence[0] for sequence in sequences)
        self._max_length = max(map(len, sequences))
        # The suffix of the text so far that is a prefix of a stop sequence.
        self.buffered_text = ""
        self.matched_sequence = ""

    def scan(self, delta: str) -> str:
        """Returns the text that is now known to precede any stop sequence."""
        text, self.buffered_text = self.buffered_text + delta, ""
        # The match that ends first is used, so the result does not depend on delta boundaries.
        matches = [
            (offset + len(sequence), offset)
            for sequence in self._sequences
            if (offset := text.find(sequence)) >= 0
        ]
        if matches:
            end, start = min(matches)
            self.matched_sequence = text[start:end]
            return text[:start]
        for offset in range(max(len(text) - self._max_length + 1, 0), len(text)):
            if text[offset] in self._first_characters:
                tail = text[offset:]
                if any(sequence.startswith(tail) for sequence in self._sequences):
                    self.buffered_text = tail
                    return text[:offset]
        return text
