"""The columns of the request log's tables, and the statements that write and prune them."""

from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Final

import msgspec

from streamweir.accounting.request_log.records import REFUSED, REFUSED_WITHOUT_KEY
from streamweir.accounting.request_log.stats import (
    BUCKET_HOURS,
    SECONDS_PER_HOUR,
    STATS_FIELDS,
    StatsGroups,
    build_stats_rows,
)
from streamweir.accounting.usage_totals import SECONDS_PER_DAY
from streamweir.settings.accounting import RequestLogSettings
from streamweir.storage.database.sql import SqlConnection, format_placeholders

# An entry's `sequence` is its time in nanoseconds, with a counter in place of the last 3 digits.
SEQUENCE_UNITS_PER_SECOND: Final = 10**9
COLUMNS_BY_TABLE: Final = {
    "request_log": (
        *("sequence", "category", "status", "request_id", "stream_id", "key_name", "user_id"),
        *("model", "alias", "tags", "code", "details"),
    ),
    "request_stats": ("hour_count", "first_hour", "dimension", "name", *STATS_FIELDS),
}
_SQLITE_ROWS_PER_STATEMENT: Final = 64
_DELETE_BATCH_SIZE: Final = 1000
_REFUSAL_SHARE: Final = 10
_HOURLY_STATS_DAYS: Final = 2
_DAILY_STATS_DAYS: Final = 92
_IGNORE_DUPLICATES: Final = "ON CONFLICT DO NOTHING"
_ADD_TO_STATS: Final = (
    "ON CONFLICT (hour_count, first_hour, dimension, name) DO UPDATE SET "
    + ", ".join(f"{name} = request_stats.{name} + excluded.{name}" for name in STATS_FIELDS)
)


# The columns of `request_log`, in order.
EntryRow = tuple[int | str | None, ...]


def insert_batch(connection: SqlConnection, rows: list[EntryRow], groups: StatsGroups) -> None:
    """A batch whose entries exist was committed although its write failed, and is not recounted."""
    if not rows or _insert_rows(connection, "request_log", rows, _IGNORE_DUPLICATES):
        _insert_rows(connection, "request_stats", build_stats_rows(groups), _ADD_TO_STATS)


def _insert_rows(
    connection: SqlConnection, table: str, rows: Sequence[EntryRow], on_conflict: str
) -> int:
    """Returns the number of rows written. `executemany` costs several times as much CPU time."""
    names = COLUMNS_BY_TABLE[table]
    if connection.is_postgresql:
        document = msgspec.json.encode([dict(zip(names, row, strict=True)) for row in rows])
        source = f"SELECT * FROM json_populate_recordset(NULL::{table}, ?::json)"
        return connection.execute(
            f"INSERT INTO {table} {source} {on_conflict}", [document.decode()]
        )
    placeholders, row_count = format_placeholders(len(names)), 0
    # A statement that cannot abort needs no statement journal, which halves its cost.
    verb = "INSERT OR IGNORE" if on_conflict == _IGNORE_DUPLICATES else "INSERT"
    while rows:
        # Only powers of two, so that the driver's cache has every statement.
        size = min(_SQLITE_ROWS_PER_STATEMENT, 1 << len(rows).bit_length() - 1)
        values = ",".join([placeholders] * size)
        statement = f"{verb} INTO {table} VALUES {values} {on_conflict}"
        row_count += connection.execute(statement, (*chain(*rows[:size]),))
        rows = rows[size:]
    return row_count


def select_cutoffs(
    connection: SqlConnection, settings: RequestLogSettings, now: float
) -> dict[int, int]:
    """Returns the last sequence to delete, for each category that has old or excess entries."""
    expires_at, cutoffs = max(now - settings.retention_days * SECONDS_PER_DAY, 0), {}
    query = "SELECT sequence FROM request_log WHERE category = ? ORDER BY sequence"
    for category in range(REFUSED_WITHOUT_KEY + 1):
        max_count = settings.max_entries // (_REFUSAL_SHARE if category >= REFUSED else 1)
        excess_sequence = connection.fetch_value(
            f"{query} DESC LIMIT 1 OFFSET ?", (category, max_count)
        )
        cutoff = max(excess_sequence or 0, int(expires_at * SEQUENCE_UNITS_PER_SECOND))
        if (oldest := connection.fetch_value(f"{query} LIMIT 1", [category])) and oldest <= cutoff:
            cutoffs[category] = cutoff
    return cutoffs


def delete_entries(connection: SqlConnection, cutoffs: Mapping[int, int]) -> int:
    """Deletes one batch of each category, and returns the number of entries deleted."""
    statement = f"""
        DELETE FROM request_log WHERE sequence IN (
            SELECT sequence FROM request_log WHERE category = ? AND sequence <= ?
            ORDER BY sequence LIMIT {_DELETE_BATCH_SIZE}
            {"FOR UPDATE SKIP LOCKED" if connection.is_postgresql else ""}
        )"""
    return sum(connection.execute(statement, parameters) for parameters in cutoffs.items())


def delete_expired_stats(connection: SqlConnection, now: float) -> None:
    statement = "DELETE FROM request_stats WHERE hour_count = ? AND first_hour < ?"
    for length in BUCKET_HOURS:
        day_count = _HOURLY_STATS_DAYS if length == 1 else _DAILY_STATS_DAYS
        first_hour = int(now // SECONDS_PER_HOUR) - day_count * 24 - length
        connection.execute(statement, (length, first_hour))
