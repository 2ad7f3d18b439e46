"""Counts requests by hour and by key, model and user, for `GET /admin/stats`."""

import operator
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Final

from streamweir.accounting.attribution import NameLimiter
from streamweir.accounting.request_log.records import ERROR, RequestRecord

SECONDS_PER_HOUR: Final = 3600
# A request is counted in one bucket of each length, so that a long period needs few rows.
BUCKET_HOURS: Final = (1, 24, 96, 384)
STATS_FIELDS: Final = (
    *("requests", "errors", "refusals", "tokens", "nanodollars"),
    *("first_content_count", "first_content_ms"),
)
# The dimension whose only name is empty, and counts every request.
TOTAL_DIMENSION: Final = "total"
_REFUSALS_INDEX: Final = STATS_FIELDS.index("refusals")
# While the database is down, further combinations are counted without their model and user.
_MAX_PENDING_GROUPS: Final = 100_000

# By epoch hour, key name, model and user: the values of `STATS_FIELDS`.
StatsGroups = dict[tuple[int, str, str, str], list[int]]


class StatsCounter:
    def __init__(self) -> None:
        self._groups: StatsGroups = {}
        # By key name and whether it is for refusals, so that a flood displaces no admitted user.
        self._limiters: dict[tuple[str, bool], NameLimiter] = defaultdict(NameLimiter)
        self._limiter_day = 0

    def count_requests(self, records: Sequence[RequestRecord]) -> None:
        groups: dict[tuple[float, str, str, str, str], list[RequestRecord]] = defaultdict(list)
        for record in records:
            hour, user = record.started_at // SECONDS_PER_HOUR, record.attribution.user
            groups[hour, record.caller.name, record.provider, record.model, user].append(record)
        for (hour, key_name, provider, model, user), group in groups.items():
            totals = [record.total for record in group]
            durations = [
                record.first_content_ms for record in group if record.first_content_ms is not None
            ]
            values = (
                len(group),
                [record.category for record in group].count(ERROR),
                0,
                sum([total.token_count for total in totals]),
                sum([total.nanodollars for total in totals]),
                len(durations),
                sum(durations),
            )
            sums = self._get_sums(int(hour), key_name, f"{provider}/{model}", user)
            sums[:] = map(operator.add, sums, values)

    def count_refusal(self, timestamp: float, key_name: str, user: str) -> None:
        """It has no model, because the client may have sent any name."""
        self._get_sums(int(timestamp // SECONDS_PER_HOUR), key_name, "", user)[_REFUSALS_INDEX] += 1

    def pop_groups(self) -> StatsGroups:
        groups, self._groups = self._groups, {}
        return groups

    def _get_sums(self, hour: int, key_name: str, model: str, user: str) -> list[int]:
        if hour // 24 > self._limiter_day:
            self._limiter_day = hour // 24
            self._limiters.clear()
        limiter = self._limiters[key_name, not model]
        if len(self._groups) >= _MAX_PENDING_GROUPS:
            model = user = ""
        group = hour, key_name, model and limiter.limit_model(model), limiter.limit_user(user)
        return self._groups.setdefault(group, [0] * len(STATS_FIELDS))


def build_stats_rows(groups: StatsGroups) -> list[tuple[int | str, ...]]:
    """Returns rows of `request_stats`, sorted so that two writers cannot deadlock."""
    rows: dict[tuple[int, int, str, str], Sequence[int]] = {}
    for (hour, key_name, model, user), values in groups.items():
        names = (TOTAL_DIMENSION, ""), ("key", key_name), ("model", model), ("user", user)
        for length in BUCKET_HOURS:
            for dimension, name in names:
                key = length, hour - hour % length, dimension, name
                rows[key] = [*map(operator.add, rows[key], values)] if key in rows else values
    return [(*key, *rows[key]) for key in sorted(rows)]


def iterate_buckets(hours: range) -> Iterator[tuple[int, int]]:
    """Yields the length and first hour of the fewest buckets for `hours`, which end now."""
    hour = hours.start
    while hour in hours:
        length = max(length for length in BUCKET_HOURS if hour % length == 0)
        yield length, hour
        hour += length
