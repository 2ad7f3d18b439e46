"""Limits how many refusals are logged, so that a flood cannot fill the memory, disk or log."""

from collections import Counter
from typing import Final

WINDOW_SECONDS: Final = 60
# For one key and error code, so that a flood does not exhaust the quota of other refusals.
MAX_REFUSALS_PER_SOURCE: Final = 1000
_MAX_REFUSALS_OF_ALL_KEYS: Final = 10_000


class RefusalLimiter:
    def __init__(self) -> None:
        self._counts = Counter[tuple[str, str]]()
        self._keyed_count = 0
        self._window_ends_at = 0.0

    def acquire(self, key_name: str, code: str, now: float) -> bool:
        """Returns whether to log this refusal. `now` is a monotonic time."""
        if now >= self._window_ends_at:
            self._counts.clear()
            self._keyed_count, self._window_ends_at = 0, now + WINDOW_SECONDS
        if self._counts[key_name, code] >= MAX_REFUSALS_PER_SOURCE or (
            key_name and self._keyed_count >= _MAX_REFUSALS_OF_ALL_KEYS
        ):
            return False
        self._counts[key_name, code] += 1
        self._keyed_count += bool(key_name)
        return True
