"""Usage across keys, from the ledger and its rollups. Importing this loads SQLAlchemy.

A rollup holds the sums of a segment of past days for one grouping. It is only a cache: a day
without one is read from the ledger, and a late write to the ledger deletes the day's rollups.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import date
from typing import Any, Final

import sqlalchemy as sa
from sqlalchemy.dialects.postgresql import JSON

from streamweir.accounting.ledger_statements import lock_rollups
from streamweir.accounting.ledger_table import ledger, usage_rollups, usage_segments
from streamweir.accounting.usage_segments import (
    GROUPINGS,
    SEGMENT_LENGTHS,
    Segment,
    UsageSelection,
    list_segments_within,
    partition_days,
)
from streamweir.accounting.usage_totals import (
    COUNTER_FIELDS,
    UsageCounters,
    date_to_epoch_day,
    epoch_day_to_date,
)
from streamweir.storage.database.drivers import configure_for_reports
from streamweir.storage.database.sql import SqlConnection

_COLUMN_NAMES: Final = {"key": "key_name", "user": "user_id", "model": "model", "tag": "tag"}
# A page consists of windows: ranges of its first dimension, each of about this many source rows.
_WINDOW_ROW_COUNT: Final = 10_000
_MIN_PAGE_ROW_COUNT: Final = 500
_MAX_ROLLUP_AGE_DAYS: Final = 400


def select_usage_page(
    connection: sa.Connection, selection: UsageSelection, cursor: str | None
) -> tuple[list[Sequence[Any]], str | None]:
    """Returns rows of the dimensions and then the counters, and the next page's cursor."""
    configure_for_reports(connection)
    source = _UsageSource(connection, selection)
    rows: list[Sequence[Any]] = []
    while True:
        end = source.find_window_end(cursor)
        query = source.build_query(cursor, end)
        order = [
            query.selected_columns[name].desc() if name == "day" else query.selected_columns[name]
            for name in selection.dimensions
        ]
        rows += connection.execute(query.order_by(*order)).all()
        if (cursor := end) is None or len(rows) >= _MIN_PAGE_ROW_COUNT:
            return rows, cursor


def select_usage_total(connection: sa.Connection, selection: UsageSelection) -> UsageCounters:
    query = _UsageSource(connection, replace(selection, dimensions=())).build_query()
    return UsageCounters(*connection.execute(query).one())


def list_missing_segments(connection: sa.Connection, first_open_day: int) -> list[Segment]:
    oldest_date = connection.scalar(sa.select(sa.func.min(ledger.c.day)))
    if oldest_date is None:
        return []
    first_day = max(date_to_epoch_day(oldest_date), first_open_day - _MAX_ROLLUP_AGE_DAYS)
    existing_ids = set(connection.scalars(sa.select(usage_segments.c.id)))
    segments = list_segments_within(range(first_day, first_open_day))
    return [segment for segment in segments if segment.id not in existing_ids]


def insert_rollups(connection: sa.Connection, segment: Segment) -> None:
    """Does nothing if another process has already stored `segment`."""
    lock_rollups(SqlConnection(connection.connection.driver_connection))
    if connection.scalar(sa.select(usage_segments.c.id).where(usage_segments.c.id == segment.id)):
        return
    for grouping_id, grouping in enumerate(GROUPINGS):
        selection = UsageSelection(sorted(grouping), {}, segment.days)
        sums = _UsageSource(connection, selection).build_query().subquery()
        values = sa.select(
            sa.literal(segment.id),
            sa.literal(grouping_id),
            *(sums.c[name] if name in grouping else sa.literal("") for name in _COLUMN_NAMES),
            *(sums.c[name] for name in COUNTER_FIELDS),
        )
        connection.execute(usage_rollups.insert().from_select(list(usage_rollups.c), values))
    connection.execute(usage_segments.insert().values(id=segment.id))


class _UsageSource:
    """The rollups and the ledger rows that together cover a selection's days."""

    def __init__(self, connection: sa.Connection, selection: UsageSelection) -> None:
        self._connection, self._selection = connection, selection
        self._grouping_id = selection.grouping_id
        dimensions = selection.dimensions
        self._first_dimension = dimensions[0] if dimensions else ""
        segment_ids: set[int] = set()
        if self._grouping_id is not None:
            segment_ids.update(connection.scalars(sa.select(usage_segments.c.id)))
        max_length = 1 if "day" in dimensions else SEGMENT_LENGTHS[-1]
        self._segments, self._ledger_days = partition_days(selection.days, segment_ids, max_length)

    def find_window_end(self, start: str | None) -> str | None:
        """Returns the first dimension's value at which the next window starts, if there is one."""
        name, selection = self._first_dimension, self._selection
        if {"key", "user"}.intersection(selection.dimensions) <= selection.filters.keys():
            return None
        row_count = _WINDOW_ROW_COUNT
        if self._segments and name != "day":
            if "day" in selection.dimensions:
                # Only one segment is counted, but each of them adds its own rows to the page.
                row_count = max(row_count // len(self._segments), 1)
            segment = max(self._segments, key=lambda segment: segment.day_count)
            column, conditions = usage_rollups.c[_COLUMN_NAMES[name]], self._match_rollups(segment)
        else:
            column = ledger.c[_COLUMN_NAMES.get(name, name)]
            conditions = [self._match_days(selection.days)] + [
                ledger.c[_COLUMN_NAMES[filter_name]] == value
                for filter_name, value in selection.filters.items()
                if filter_name in ("key", "user")
            ]
        query = sa.select(column).where(*conditions, *self._match_window(column, start, None))
        query = query.order_by(column.desc() if name == "day" else column).limit(1)
        end = self._connection.scalar(query.offset(row_count))
        if end is not None and end == self._connection.scalar(query):
            # A window has all rows of at least one value.
            end = self._connection.scalar(
                query.where(column < end if name == "day" else column > end)
            )
        return None if end is None else str(end)

    def build_query(self, start: str | None = None, end: str | None = None) -> sa.Select[Any]:
        parts = [self._select_rollups(segment, start, end) for segment in self._segments]
        if self._ledger_days:
            parts.append(self._select_ledger(start, end))
        rows, dimensions = sa.union_all(*parts).subquery(), self._selection.dimensions
        group_columns = [rows.c[name] for name in dimensions]
        sums = [
            sa.cast(sa.func.coalesce(sa.func.sum(rows.c[name]), 0), sa.BigInteger).label(name)
            for name in COUNTER_FIELDS
        ]
        query = sa.select(*group_columns, *sums).group_by(*group_columns)
        # An open attempt that the provider then refused leaves a row of zeros.
        return query.having(sa.func.sum(rows.c.requests) > 0) if dimensions else query

    def _select_rollups(
        self, segment: Segment, start: str | None, end: str | None
    ) -> sa.Select[Any]:
        columns: dict[str, sa.ColumnElement[Any]] = {
            name: usage_rollups.c[column_name] for name, column_name in _COLUMN_NAMES.items()
        }
        columns["day"] = sa.literal(epoch_day_to_date(segment.first_day), sa.Date)
        query = self._select_columns(usage_rollups, columns, start, end)
        return query.where(*self._match_rollups(segment))

    def _select_ledger(self, start: str | None, end: str | None) -> sa.Select[Any]:
        columns: dict[str, sa.ColumnElement[Any]] = {
            "day": ledger.c.day,
            "key": ledger.c.key_name,
            "user": ledger.c.user_id,
            "model": ledger.c.model,
        }
        source: sa.FromClause = ledger
        if "tag" in (*self._selection.dimensions, *self._selection.filters):
            if self._connection.dialect.name == "sqlite":
                tags = sa.func.json_each(ledger.c.tags).table_valued("value")
            else:
                elements = sa.func.json_array_elements_text(sa.cast(ledger.c.tags, JSON))
                tags = elements.table_valued("value")
            columns["tag"], source = tags.c.value, ledger.join(tags, sa.true())
        query = self._select_columns(ledger, columns, start, end).select_from(source)
        return query.where(self._match_days(self._ledger_days))

    def _select_columns(
        self,
        table: sa.Table,
        columns: Mapping[str, sa.ColumnElement[Any]],
        start: str | None,
        end: str | None,
    ) -> sa.Select[Any]:
        selection = self._selection
        query = sa.select(
            *(columns[name].label(name) for name in selection.dimensions),
            *(table.c[name] for name in COUNTER_FIELDS),
        ).where(*(columns[name] == value for name, value in selection.filters.items()))
        if not self._first_dimension:
            return query
        return query.where(*self._match_window(columns[self._first_dimension], start, end))

    def _match_rollups(self, segment: Segment) -> list[sa.ColumnElement[bool]]:
        columns = usage_rollups.c
        conditions = [columns.segment_id == segment.id, columns.grouping_id == self._grouping_id]
        if "key" not in GROUPINGS[self._grouping_id or 0]:
            # Lets the primary key serve a condition on `user_id`, which is its next column.
            conditions.append(columns.key_name == "")
        return conditions

    def _match_days(self, days: Sequence[int]) -> sa.ColumnElement[bool]:
        """`days` is sorted."""
        if days[-1] - days[0] >= len(days):
            return ledger.c.day.in_(map(epoch_day_to_date, days))
        return ledger.c.day.between(epoch_day_to_date(days[0]), epoch_day_to_date(days[-1]))

    def _match_window(
        self, column: sa.ColumnElement[Any], start: str | None, end: str | None
    ) -> list[sa.ColumnElement[bool]]:
        """`start` is included and `end` is excluded. Days descend."""
        is_day, conditions = self._first_dimension == "day", []
        if start is not None:
            conditions.append(column <= date.fromisoformat(start) if is_day else column >= start)
        if end is not None:
            conditions.append(column > date.fromisoformat(end) if is_day else column < end)
        return conditions
