"""The statements that write the ledger, and that read a key's spending and usage."""

import time
from collections import defaultdict
from datetime import date
from operator import attrgetter, itemgetter
from typing import Final

from streamweir.accounting.usage_segments import list_segments_with_day
from streamweir.accounting.usage_totals import (
    COUNTER_FIELDS,
    WRITER_ID_CHARS,
    LedgerRow,
    UsageCounters,
    epoch_day_to_date,
    to_epoch_day,
)
from streamweir.storage.database.sql import SqlConnection, format_placeholders

_PRIMARY_KEY: Final = ("day", "key_name", "model", "writer")
_UPDATED_COLUMNS: Final = (*COUNTER_FIELDS, "version")
_COLUMNS: Final = (*_PRIMARY_KEY, *_UPDATED_COLUMNS, "user_id", "tags")
_UPSERT_SQL: Final = f"""
    INSERT INTO ledger ({", ".join(_COLUMNS)}) VALUES {format_placeholders(len(_COLUMNS))}
    ON CONFLICT ({", ".join(_PRIMARY_KEY)})
    DO UPDATE SET {", ".join(f"{name} = excluded.{name}" for name in _UPDATED_COLUMNS)}
    WHERE excluded.version > ledger.version"""
_WRITER_ID_SQL: Final = f"substr(writer, 1, {WRITER_ID_CHARS})"
_SELECT_SPENDING_SQL: Final = f"""
    SELECT key_name, {_WRITER_ID_SQL}, sum(nanodollars) FROM ledger
    WHERE day BETWEEN ? AND ? AND {_WRITER_ID_SQL} <> ?
    GROUP BY key_name, {_WRITER_ID_SQL}"""
# An open attempt that the provider then refused leaves a row of zeros, which `HAVING` omits.
_SELECT_USAGE_SQL: Final = f"""
    SELECT day, model, {", ".join(f"sum({name})" for name in COUNTER_FIELDS)} FROM ledger
    WHERE key_name = ? AND day BETWEEN ? AND ?
    GROUP BY day, model HAVING sum(requests) > 0 ORDER BY day DESC, model"""


def upsert_rows(connection: SqlConnection, rows: list[LedgerRow]) -> None:
    today = to_epoch_day(time.time())
    if past_days := {row.day for row in rows if row.day < today}:
        _delete_rollups(connection, past_days)
    # Sorted, so that two processes that store the same rows cannot deadlock.
    rows = sorted(rows, key=attrgetter("writer", "day", "key_name", "model"))
    connection.execute_many(
        _UPSERT_SQL, map(itemgetter(*_COLUMNS), map(LedgerRow.to_columns, rows))
    )


def lock_rollups(connection: SqlConnection) -> None:
    """Keeps a rollup from being built while its days are written. SQLite has only one writer."""
    if connection.is_postgresql:
        connection.execute("SELECT pg_advisory_xact_lock(hashtext('streamweir rollups'))")


def _delete_rollups(connection: SqlConnection, days: set[int]) -> None:
    lock_rollups(connection)
    segment_ids = list({segment.id for day in days for segment in list_segments_with_day(day)})
    placeholders = format_placeholders(len(segment_ids))
    connection.execute(f"DELETE FROM usage_segments WHERE id IN {placeholders}", segment_ids)
    connection.execute(f"DELETE FROM usage_rollups WHERE segment_id IN {placeholders}", segment_ids)


def has_more_rows_than(connection: SqlConnection, row_count: int) -> bool:
    return connection.fetch_value("SELECT 1 FROM ledger LIMIT 1 OFFSET ?", [row_count]) is not None


def select_spending(
    connection: SqlConnection, days: range, excluded_writer: str
) -> dict[str, dict[str, int]]:
    """Return the spending in nanodollars on the epoch `days`, by key name and writer id."""
    since, until = epoch_day_to_date(days[0]), epoch_day_to_date(days[-1])
    parameters = since.isoformat(), until.isoformat(), excluded_writer
    spending: dict[str, dict[str, int]] = defaultdict(dict)
    for key_name, writer, spent in connection.fetch_rows(_SELECT_SPENDING_SQL, parameters):
        spending[key_name][writer] = int(spent)
    return dict(spending)


def select_usage(
    connection: SqlConnection, key_name: str, since: date, until: date
) -> list[tuple[date, str, UsageCounters]]:
    parameters = key_name, since.isoformat(), until.isoformat()
    # SQLite returns `day` as text.
    return [
        (date.fromisoformat(str(day)), model, UsageCounters(*map(int, sums)))
        for day, model, *sums in connection.fetch_rows(_SELECT_USAGE_SQL, parameters)
    ]
