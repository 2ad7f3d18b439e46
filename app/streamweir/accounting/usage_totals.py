"""The counters of the ledger and the limits. Money is in nanodollars, so that sums are exact."""

import json
import operator
from collections.abc import Sequence
from datetime import date, timedelta
from typing import Any, Final, NamedTuple

from msgspec import Struct, structs

from streamweir.stream import Usage

NANODOLLARS_PER_DOLLAR: Final = 10**9
WRITER_ID_CHARS: Final = 16
SECONDS_PER_DAY: Final = 86_400
RATE_WINDOW_SECONDS: Final = 60
# Far above any real total, and the sum of a thousand rows still fits a 64-bit column.
MAX_COUNTER_VALUE: Final = 2**53


def to_epoch_day(timestamp: float) -> int:
    """Days since 1970, in UTC."""
    return int(timestamp // SECONDS_PER_DAY)


def epoch_day_to_date(day: int) -> date:
    return date(1970, 1, 1) + timedelta(day)


def date_to_epoch_day(value: date) -> int:
    return (value - date(1970, 1, 1)).days


def get_month_start(day: int) -> int:
    """Returns the epoch day on which the UTC month of the epoch `day` starts."""
    return day - epoch_day_to_date(day).day + 1


def to_nanodollars(dollars: float | None) -> int:
    return round(min(dollars * NANODOLLARS_PER_DOLLAR, MAX_COUNTER_VALUE)) if dollars else 0


class QuotaClaim(NamedTuple):
    """One process's use of a key's limits. It holds totals, so a lost claim needs no resend."""

    streams: int
    # The number of requests within the last `RATE_WINDOW_SECONDS`.
    requests: int
    # `reserved` and `spent` are in nanodollars. `spent` is the total for `day`.
    reserved: int
    day: int
    spent: int


class UsageCounters(Struct, frozen=True, gc=False, array_like=True):
    requests: int = 0
    estimated: int = 0
    unpriced: int = 0
    nanodollars: int = 0
    input: int = 0
    output: int = 0
    cache_read: int = 0
    cache_write: int = 0
    reasoning: int = 0

    def __add__(self, other: "UsageCounters") -> "UsageCounters":
        return UsageCounters(*map(operator.add, structs.astuple(self), structs.astuple(other)))

    def __sub__(self, other: "UsageCounters") -> "UsageCounters":
        return UsageCounters(*map(operator.sub, structs.astuple(self), structs.astuple(other)))

    @property
    def tokens(self) -> dict[str, int]:
        """The counts that are disjoint, and add up to the total."""
        kinds = ("input", "output", "cache_read", "cache_write")
        return {kind: getattr(self, kind) for kind in kinds}

    @property
    def token_count(self) -> int:
        return self.input + self.output + self.cache_read + self.cache_write

    @property
    def cost(self) -> float | None:
        """US dollars for the priced requests, or None if no request was priced."""
        return (
            None
            if 0 < self.requests == self.unpriced
            else self.nanodollars / NANODOLLARS_PER_DOLLAR
        )

    def to_wire_fields(self) -> dict[str, Any]:
        """Returns the JSON object of a `UsageTotal`."""
        fields = {
            "requests": self.requests,
            "input": self.input,
            "output": self.output,
            "cacheRead": self.cache_read,
            "cacheWrite": self.cache_write,
            "reasoning": self.reasoning,
            "totalTokens": self.token_count,
            "cost": self.cost,
            "unpricedRequests": self.unpriced,
            "estimatedRequests": self.estimated,
        }
        if fields["cost"] is None:
            del fields["cost"]
        return fields


class LedgerRow(Struct, frozen=True, gc=False, array_like=True):
    """One process's running totals. The usage journal stores the fields in this order."""

    # The process's id. A row with a user or tags has a suffix, which keeps the primary key unique.
    writer: str
    day: int
    key_name: str
    model: str
    # Increases with every change, so that a delayed or replayed write cannot undo a later one.
    version: int
    counters: UsageCounters
    user_id: str = ""
    tags: tuple[str, ...] = ()

    def to_columns(self) -> dict[str, Any]:
        """The row as the `ledger` table holds it."""
        # A row without tags has an empty one, so that grouping by tag does not omit it.
        columns = structs.asdict(self)
        columns["tags"] = json.dumps(self.tags or [""], ensure_ascii=False)
        columns["day"] = epoch_day_to_date(self.day).isoformat()
        totals = structs.asdict(columns.pop("counters"))
        return columns | {name: min(total, MAX_COUNTER_VALUE) for name, total in totals.items()}


COUNTER_FIELDS: Final = UsageCounters.__struct_fields__
ZERO_COUNTERS: Final = UsageCounters()


def build_usage_counters(usage: Usage) -> UsageCounters:
    cost = usage.cost
    return UsageCounters(
        1,
        1 if usage.estimated else 0,
        1 if cost is None else 0,
        to_nanodollars(cost),
        usage.input,
        usage.output,
        usage.cache_read,
        usage.cache_write,
        usage.reasoning or 0,
    )


def sum_counters(counters: Sequence[UsageCounters]) -> UsageCounters:
    return UsageCounters(*map(sum, zip(*map(structs.astuple, counters), strict=True)))
