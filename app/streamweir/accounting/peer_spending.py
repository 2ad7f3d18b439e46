"""What earlier processes and other replicas have spent this month, as last read from the ledger."""

import time
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Final

from streamweir.accounting.usage_totals import get_month_start

# Days before yesterday change only when a journal is replayed, so they are read this seldom.
_HISTORY_INTERVAL_SECONDS: Final = 600

# Nanodollars by key name and writer id.
Spending = Mapping[str, Mapping[str, int]]


class PeerSpending:
    def __init__(self, read_spending: Callable[[range], Awaitable[Spending]]) -> None:
        self._read_spending = read_spending
        self._day = 0
        self._today: Spending = {}
        self._yesterday: Spending = {}
        self._history: Spending = {}
        self._history_expires_at = 0.0
        self._month_totals: dict[str, Mapping[str, int]] = {}

    def get_day(self, day: int, key_name: str) -> Mapping[str, int]:
        return self._today.get(key_name, {}) if day == self._day else {}

    def get_month(self, day: int, key_name: str) -> Mapping[str, int]:
        if day != self._day and get_month_start(day) != get_month_start(self._day):
            return {}
        if key_name not in self._month_totals:
            self._month_totals[key_name] = totals = Counter[str]()
            for spending in (self._history, self._yesterday, self._today):
                totals.update(spending.get(key_name, {}))
        return self._month_totals[key_name]

    def expire_history(self) -> None:
        self._history_expires_at = 0.0

    async def refresh(self, day: int) -> None:
        """Changes nothing if a read fails."""
        month_start, history, expires_at = get_month_start(day), self._history, None
        if day != self._day or time.monotonic() >= self._history_expires_at:
            history = await self._read_days(range(month_start, day - 1))
            expires_at = time.monotonic() + _HISTORY_INTERVAL_SECONDS
        yesterday = await self._read_days(range(max(month_start, day - 1), day))
        self._today = await self._read_days(range(day, day + 1))
        self._day, self._yesterday, self._history, self._month_totals = day, yesterday, history, {}
        self._history_expires_at = expires_at or self._history_expires_at

    async def _read_days(self, days: range) -> Spending:
        return await self._read_spending(days) if days else {}
