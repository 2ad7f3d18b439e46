"""Stream rules: compiles the rules, and matches them against text that arrives in chunks."""

import time
from collections.abc import Sequence
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.common.regex import (
    PatternError,
    PatternSet,
    compile_pattern,
    compile_pattern_set,
)
from streamweir.stream.sessions import Rule

# RE2 cannot resume a search, and a match may begin anywhere, so each search reads the whole text.
# These budgets space the searches of a long text out, which keeps their total cost linear.
SEARCH_BYTES_PER_CHUNK: Final = 4096
_SEARCH_BYTES_PER_NEW_BYTE: Final = 16
_SEARCH_BYTES_PER_SECOND: Final = 2**19
# A search blocks the event loop. Ordinary patterns take about 1% of this limit.
_MAX_SECONDS_PER_BYTE: Final = 1e-6
_MAX_EXCESS_SECONDS: Final = 0.1


class RuleSet:
    """Raises `PatternError` with a message for the rules' author."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = rules
        self._patterns = _compile_rules(rules) if rules else None

    def create_matcher(self, active_indexes: set[int], *scopes: str) -> "RuleMatcher | None":
        """None if no rule covers `scopes`. The matcher removes matches from `active_indexes`."""
        block_scopes = set(scopes)
        indexes = {
            index
            for index in active_indexes
            if not block_scopes.isdisjoint(self.rules[index].scope)
        }
        if not (indexes and self._patterns):
            return None
        return RuleMatcher(self._patterns, indexes, active_indexes)


def _compile_rules(rules: Sequence[Rule]) -> PatternSet:
    try:
        return compile_pattern_set(tuple(rule.pattern for rule in rules))
    except PatternError as set_error:
        for rule in rules:
            try:
                compile_pattern(rule.pattern)
            except PatternError as error:
                hint = r"RE2 has no lookaround or backreferences, and writes \u2014 as \x{2014}."
                message = f"The pattern of the rule {rule.name!r} does not compile: {error}."
                raise PatternError(f"{message} {hint}") from None
        raise PatternError(f"The rules' patterns cannot be used: {set_error}.") from None


class RuleMatcher:
    """Searches a growing text. A chunk may be sent once `cleared_byte_count` covers it."""

    def __init__(
        self, patterns: PatternSet, scope_indexes: set[int], active_indexes: set[int]
    ) -> None:
        # Both byte counts are cumulative over all texts, so `finish` does not reset them.
        self.fed_byte_count = self.cleared_byte_count = 0
        self.is_search_pending = False
        self._patterns = patterns
        self._scope_indexes = scope_indexes
        self._active_indexes = active_indexes
        self._text = bytearray()
        self._last_chunk_size = 0
        self._search_budget = 0
        self._excess_seconds = 0.0

    @property
    def search_delay(self) -> float:
        """Seconds after which the caller should run a pending `search`."""
        return len(self._text) / _SEARCH_BYTES_PER_SECOND

    def feed(self, chunk: str) -> Sequence[int]:
        """Append `chunk`, and return the result of `search` if the budget allows one."""
        if not chunk:
            return ()
        self._append(chunk)
        self._search_budget += (
            SEARCH_BYTES_PER_CHUNK + self._last_chunk_size * _SEARCH_BYTES_PER_NEW_BYTE
        )
        self.is_search_pending = True
        return self.search() if self._search_budget >= len(self._text) else ()

    def search(self) -> Sequence[int]:
        """Return the indexes of the rules that match regardless of any later chunk."""
        text, matched = bytes(self._text), []
        self.is_search_pending, self._search_budget = False, 0
        cleared_byte_count = self.fed_byte_count
        for index in self._filter_applicable(self._find_matches(text) or []):
            search = self._patterns.patterns[index].search
            if all(search(text + suffix, 0, len(text)) for suffix in (b"a", b" ")):
                matched.append(index)
            else:
                # As with `$` or `\b`, the match depends on what follows: the next chunk decides.
                cleared_byte_count = self.fed_byte_count - self._last_chunk_size
        self.cleared_byte_count = cleared_byte_count
        return self._deactivate_rules(matched)

    def finish(self, chunk: str = "") -> Sequence[int]:
        """Return the indexes of the rules that match the complete text, and start a new text."""
        self._append(chunk)
        text, self._text = bytes(self._text), bytearray()
        matched = self._find_matches(text) if text else None
        self.is_search_pending, self._search_budget = False, 0
        self.cleared_byte_count = self.fed_byte_count
        return self._deactivate_rules(self._filter_applicable(matched or []))

    def _append(self, chunk: str) -> None:
        encoded = chunk.encode()
        self._text += encoded
        self._last_chunk_size = len(encoded)
        self.fed_byte_count += len(encoded)

    def _find_matches(self, text: bytes) -> list[int] | None:
        allowed_seconds = max(len(text), SEARCH_BYTES_PER_CHUNK) * _MAX_SECONDS_PER_BYTE
        started = time.thread_time()
        indexes = self._patterns.find_matching_indexes(text)
        excess = time.thread_time() - started - allowed_seconds
        self._excess_seconds = max(self._excess_seconds + excess, 0)
        if self._excess_seconds > _MAX_EXCESS_SECONDS:
            message = "The rules' patterns take too long to match. Shorten repeats such as {1000}."
            raise GatewayError("invalid_request", message)
        return indexes

    def _filter_applicable(self, indexes: list[int]) -> list[int]:
        return sorted(self._scope_indexes.intersection(indexes, self._active_indexes))

    def _deactivate_rules(self, indexes: list[int]) -> list[int]:
        self._active_indexes.difference_update(indexes)
        return indexes
