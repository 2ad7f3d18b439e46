"""Reads the request log and its statistics. Importing this loads SQLAlchemy."""

from collections.abc import Sequence
from datetime import UTC, datetime
from itertools import chain
from typing import Any, Final, get_args

import msgspec
import sqlalchemy as sa

from streamweir.accounting.request_log.records import (
    REFUSED,
    REFUSED_WITHOUT_KEY,
    AttemptRecord,
    StoredDetails,
)
from streamweir.accounting.request_log.stats import (
    SECONDS_PER_HOUR,
    STATS_FIELDS,
    TOTAL_DIMENSION,
    iterate_buckets,
)
from streamweir.accounting.request_log.tables import COLUMNS_BY_TABLE, SEQUENCE_UNITS_PER_SECOND
from streamweir.accounting.usage_totals import NANODOLLARS_PER_DOLLAR, sum_counters
from streamweir.storage.database.drivers import configure_for_reports
from streamweir.stream import ErrorCode
from streamweir.stream.request_log import (
    LoggedAttempt,
    LoggedError,
    LoggedRequest,
    RequestList,
    RequestLogQuery,
    RequestOutcome,
    StatsGroup,
    StatsPoint,
    StatsQuery,
    StatsReport,
    StatsTotal,
)
from streamweir.stream.usage_report import UsageTotal

# By category.
_OUTCOMES: Final[Sequence[RequestOutcome]] = (*get_args(RequestOutcome), "refused")
_MAX_SEQUENCE: Final = 2**63 - 1
# By period: the hours of one point, and the number of points.
_SERIES_SHAPES: Final = {"24h": (1, 24), "7d": (24, 7), "30d": (24, 30), "90d": (24, 90)}
_decode_details: Final = msgspec.json.Decoder(StoredDetails).decode
request_log: Final = sa.table(
    "request_log",
    sa.column("sequence", sa.BigInteger),
    *map(sa.column, COLUMNS_BY_TABLE["request_log"][1:]),
)
request_stats: Final = sa.table("request_stats", *map(sa.column, COLUMNS_BY_TABLE["request_stats"]))
_entries: Final = request_log.c
_stats: Final = request_stats.c

_Condition = sa.ColumnElement[bool]


def select_requests(connection: sa.Connection, query: RequestLogQuery) -> RequestList:
    configure_for_reports(connection)
    # Only the sequence, so that an index alone can answer.
    search = sa.select(_entries.sequence).where(*_list_conditions(connection, query))
    search = search.order_by(_entries.sequence.desc()).limit(query.limit + 1)
    matches = (
        connection.scalars(search.where(*conditions)) for conditions in _list_alternatives(query)
    )
    sequences = sorted(set(chain.from_iterable(matches)), reverse=True)
    page = sa.select(request_log).where(_entries.sequence.in_(sequences[: query.limit]))
    rows = connection.execute(page.order_by(_entries.sequence.desc()))
    return RequestList(
        data=list(map(_build_request, rows)),
        next_cursor=str(sequences[query.limit - 1]) if len(sequences) > query.limit else None,
    )


def find_request(connection: sa.Connection, entry_id: str) -> LoggedRequest | None:
    """A client chooses its request id, so a refusal that reuses one must not hide a model call."""
    has_id = _entries.request_id == entry_id
    conditions = [
        _entries.stream_id == entry_id,
        has_id & (_entries.category < REFUSED),
        has_id & (_entries.category == REFUSED),
        has_id,
    ]
    if entry_id.isascii() and entry_id.isdigit() and int(entry_id) <= _MAX_SEQUENCE:
        conditions.insert(0, _entries.sequence == int(entry_id))
    for condition in conditions:
        statement = sa.select(request_log).where(condition).order_by(_entries.sequence.desc())
        if row := connection.execute(statement.limit(1)).first():
            return _build_request(row)
    return None


def _list_conditions(connection: sa.Connection, query: RequestLogQuery) -> list[_Condition]:
    values = {"key_name": query.key, "user_id": query.user, "code": query.code}
    conditions = [
        _entries[name] == (value or None) for name, value in values.items() if value is not None
    ]
    if query.status:
        conditions.append(_entries.status == query.status)
        if query.status != 200:
            # The condition of the partial index, which SQLite cannot infer.
            conditions.append(_entries.status != sa.literal_column("200"))
    if query.tag:
        find_text = sa.func.instr if connection.dialect.name == "sqlite" else sa.func.strpos
        conditions += _entries.tags.is_not(None), find_text(_entries.tags, f"\n{query.tag}\n") > 0
    elif query.tag is not None:
        conditions.append(_entries.tags.is_(None))
    if query.since:
        conditions.append(_entries.sequence >= _to_sequence(query.since))
    if query.until:
        conditions.append(_entries.sequence < _to_sequence(query.until))
    if query.cursor is not None:
        conditions.append(_entries.sequence < query.cursor)
    return conditions


def _list_alternatives(query: RequestLogQuery) -> list[list[_Condition]]:
    """Each is a separate query: with OR, no index would give the entries in order."""
    choices: list[list[_Condition]] = []
    if query.id is not None:
        choices.append([_entries.request_id == query.id, _entries.stream_id == query.id])
    if query.model is not None:
        choices.append([_entries.model == (query.model or None), _entries.alias == query.model])
    if query.outcome:
        categories = [
            category
            for category in range(REFUSED_WITHOUT_KEY + 1)
            if _OUTCOMES[category] == query.outcome
            or (query.outcome == "admitted" and category < REFUSED)
        ]
        is_selective = choices or query.key or query.user or query.tag or query.code
        # The expression keeps SQLite from choosing the category's index over a better one.
        choices.append(
            [(_entries.category + 0).in_(categories)]
            if is_selective
            else [_entries.category == category for category in categories]
        )
    alternatives: list[list[_Condition]] = [[]]
    for conditions in choices:
        alternatives = [[*prefix, condition] for prefix in alternatives for condition in conditions]
    return alternatives


def _to_sequence(moment: datetime) -> int:
    microseconds = round(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() * 10**6)
    return min(max(microseconds * 1000, 0), _MAX_SEQUENCE)


def _build_request(row: sa.Row[Any]) -> LoggedRequest:
    details = _decode_details(row.details)
    total = sum_counters([attempt.billed for attempt in details.attempts])
    return LoggedRequest(
        id=row.request_id,
        sequence=str(row.sequence),
        stream_id=row.stream_id,
        time=datetime.fromtimestamp(row.sequence // 1000 * 1000 / SEQUENCE_UNITS_PER_SECOND, UTC),
        route=details.route or None,
        status=row.status,
        key=row.key_name,
        user=row.user_id,
        tags=row.tags[1:-1].split("\n") if row.tags else [],
        model=row.model,
        requested_model=row.alias or row.model,
        outcome=_OUTCOMES[row.category],
        stop_reason=details.reason or None,
        error=_build_error(row.code, details.message),
        first_content_ms=details.first_content_ms,
        total_ms=details.total_ms,
        cost=total.cost,
        usage=UsageTotal(**total.to_wire_fields()),
        warnings=list(details.warnings),
        attempts=[
            _build_attempt(attempt)
            for attempt in sorted(details.attempts, key=lambda attempt: attempt.start_ms)
        ],
    )


def _build_attempt(attempt: AttemptRecord) -> LoggedAttempt:
    return LoggedAttempt(
        model=f"{attempt.provider}/{attempt.model}",
        start_ms=attempt.start_ms,
        first_content_ms=attempt.first_content_ms,
        duration_ms=attempt.duration_ms,
        provider_status=attempt.provider_status,
        provider_request_id=attempt.provider_request_id,
        error=_build_error(attempt.code, attempt.message),
        total_tokens=attempt.billed.token_count,
        cost=attempt.billed.cost,
    )


def _build_error(code: ErrorCode | None, message: str | None) -> LoggedError | None:
    return LoggedError(code=code, message=message or "") if code else None


def select_stats(connection: sa.Connection, query: StatsQuery, now: float) -> StatsReport:
    length, point_count = _SERIES_SHAPES[query.period]
    stop_hour = (int(now // SECONDS_PER_HOUR) // length + 1) * length
    hours = range(stop_hour - point_count * length, stop_hour, length)
    filters = {"key": query.key, "model": query.model, "user": query.user, TOTAL_DIMENSION: ""}
    dimension, name = next(item for item in filters.items() if item[1] is not None)
    statement = sa.select(_stats.first_hour, *(_stats[field] for field in STATS_FIELDS)).where(
        _stats.hour_count == length,
        _stats.first_hour.in_(hours),
        _stats.dimension == dimension,
        _stats.name == name,
    )
    values_by_hour = {hour: [0] * len(STATS_FIELDS) for hour in hours}
    values_by_hour |= {hour: values for hour, *values in connection.execute(statement)}
    totals = map(sum, zip(*values_by_hour.values(), strict=True))
    return StatsReport(
        interval="hour" if length == 1 else "day",
        total=StatsTotal(**_build_stats_fields(*totals)),
        series=[
            StatsPoint(
                time=datetime.fromtimestamp(hour * SECONDS_PER_HOUR, UTC),
                **_build_stats_fields(*values),
            )
            for hour, values in values_by_hour.items()
        ],
        groups=_select_groups(connection, query, range(hours.start, stop_hour)),
    )


def _select_groups(connection: sa.Connection, query: StatsQuery, hours: range) -> list[StatsGroup]:
    """Ranks all names by one sum, and then reads the other sums of only the highest."""
    if query.group_by is None:
        return []
    configure_for_reports(connection)
    buckets = [
        sa.select(request_stats).where(
            _stats.hour_count == length,
            _stats.first_hour == first_hour,
            _stats.dimension == query.group_by,
        )
        for length, first_hour in iterate_buckets(hours)
    ]
    field = {"cost": "nanodollars", "firstContentMs": "first_content_ms"}.get(
        query.order_by, query.order_by
    )
    second_field = "first_content_count" if field == "first_content_ms" else "requests"
    columns = _stats.name, _stats[field].label("value"), _stats[second_field].label("weight")
    rows = sa.union_all(*(bucket.with_only_columns(*columns) for bucket in buckets)).subquery()
    rank: sa.ColumnElement[Any] = sa.func.sum(rows.c.value)
    if field == "first_content_ms":
        rank = sa.func.coalesce(rank * 1.0 / sa.func.nullif(sa.func.sum(rows.c.weight), 0), -1)
    ranking = sa.select(rows.c.name).group_by(rows.c.name).limit(query.limit)
    ranking = ranking.order_by(rank.desc(), sa.func.sum(rows.c.weight).desc(), rows.c.name)
    names = connection.scalars(ranking).all()
    rows = sa.union_all(*(bucket.where(_stats.name.in_(names)) for bucket in buckets)).subquery()
    sums = sa.select(rows.c.name, *(sa.func.sum(rows.c[field]) for field in STATS_FIELDS))
    values_by_name = {
        name: values for name, *values in connection.execute(sums.group_by(rows.c.name))
    }
    return [
        StatsGroup(name=name, **_build_stats_fields(*map(int, values_by_name[name])))
        for name in names
    ]


def _build_stats_fields(*values: int) -> dict[str, Any]:
    requests, errors, refusals, tokens, nanodollars, first_content_count, first_content_ms = values
    return {
        "requests": requests,
        "errors": errors,
        "refusals": refusals,
        "total_tokens": tokens,
        "cost": nanodollars / NANODOLLARS_PER_DOLLAR,
        "first_content_ms": round(first_content_ms / first_content_count, 1)
        if first_content_count
        else None,
    }
