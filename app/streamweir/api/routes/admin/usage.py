"""Usage across keys, as JSON or CSV."""

import csv
import io
import re
import time
from collections.abc import AsyncIterator, Sequence
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any, Final, get_args

import msgspec
from fastapi import Query
from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

from streamweir.accounting.usage_segments import UsageSelection
from streamweir.accounting.usage_totals import UsageCounters, date_to_epoch_day, to_epoch_day
from streamweir.api.openapi import describe_errors
from streamweir.api.responses import build_json_response
from streamweir.api.routes.account import resolve_period
from streamweir.api.routes.admin.access import create_admin_router
from streamweir.api.routes.parameters import STRICT_QUERY, CurrentRuntime, build_query_validator
from streamweir.common.errors import GatewayError
from streamweir.storage.database.engine import Database
from streamweir.stream.usage_report import GroupedUsageQuery, GroupedUsageReport, UsageDimension

if TYPE_CHECKING:
    from sqlalchemy import Connection

_DIMENSIONS: Final[tuple[str, ...]] = get_args(UsageDimension)
_CSV_HEADERS: Final = {
    "cache-control": "no-store",
    "content-disposition": 'attachment; filename="usage.csv"',
    "x-content-type-options": "nosniff",
}
# Where a spreadsheet would start a formula. With a semicolon as its separator, it splits cells too.
_FORMULA_START: Final = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+\-@\uff1d\uff0b\uff0d\uff20])""")

router = create_admin_router()


@router.get(
    "/usage",
    operation_id="getGroupedUsage",
    summary="Report usage across keys",
    response_model=GroupedUsageReport,
    response_description="Tokens and cost for each group.",
    responses={200: {"content": {"text/csv": {}}}} | describe_errors(400, 503),
    dependencies=[STRICT_QUERY],
)
async def get_grouped_usage(
    query: Annotated[GroupedUsageQuery, Query(), build_query_validator(GroupedUsageQuery)],
    request: Request,
    runtime: CurrentRuntime,
) -> Response:
    since, until = resolve_period(query, to_epoch_day(time.time()))
    filters = query.model_dump(include=set(_DIMENSIONS))
    days = range(date_to_epoch_day(since), date_to_epoch_day(until) + 1)
    selection = UsageSelection(_parse_dimensions(query), filters, days)
    await runtime.ledger.flush()
    database = runtime.ledger.database
    accepts_csv = "text/csv" in request.headers.get("accept", "")
    if query.format == "csv" or (query.format is None and accepts_csv):
        pages = _iterate_csv_pages(database, selection)
        return StreamingResponse(pages, headers=_CSV_HEADERS, media_type="text/csv")
    period = {"since": since, "until": until}
    return build_json_response(
        await database.read(lambda db: _encode_json_page(db, selection, query.cursor, period))
    )


def _parse_dimensions(query: GroupedUsageQuery) -> list[str]:
    names = set(filter(None, map(str.strip, query.group_by.split(","))))
    if not names.issubset(_DIMENSIONS):
        message = "`groupBy` takes `key`, `model`, `user`, `tag` and `day`, separated by commas."
        raise GatewayError("invalid_request", message)
    if "day" in names and query.cursor is not None:
        try:
            date.fromisoformat(query.cursor)
        except ValueError:
            message = "`cursor` is not the `nextCursor` of a page with this `groupBy`."
            raise GatewayError("invalid_request", message) from None
    return [name for name in _DIMENSIONS if name in names]


def _encode_json_page(
    connection: "Connection", selection: UsageSelection, cursor: str | None, period: dict[str, date]
) -> bytes:
    """Encodes a `GroupedUsageReport` from plain values, since a model for each row is slow."""
    # Imported in the database's thread, where loading SQLAlchemy does not block the event loop.
    from streamweir.accounting.usage_queries import select_usage_page, select_usage_total

    rows, next_cursor = select_usage_page(connection, selection, cursor)
    dimensions, count, data = selection.dimensions, len(selection.dimensions), []
    for row in rows:
        fields = {name: value or None for name, value in zip(dimensions, row, strict=False)}
        data.append(fields | UsageCounters(*row[count:]).to_wire_fields())
    total = select_usage_total(connection, selection).to_wire_fields()
    paging = {} if next_cursor is None else {"nextCursor": next_cursor}
    return msgspec.json.encode({**period, "data": data, "total": total, **paging})


async def _iterate_csv_pages(database: Database, selection: UsageSelection) -> AsyncIterator[str]:
    text, cursor = await database.read(lambda db: _encode_csv_page(db, selection, None))
    yield text
    while cursor is not None:
        text, cursor = await database.read(
            partial(_encode_csv_page, selection=selection, cursor=cursor)
        )
        yield text


def _encode_csv_page(
    connection: "Connection", selection: UsageSelection, cursor: str | None
) -> tuple[str, str | None]:
    from streamweir.accounting.usage_queries import select_usage_page

    rows, next_cursor = select_usage_page(connection, selection, cursor)
    output, count = io.StringIO(), len(selection.dimensions)
    writer, counter_names = csv.writer(output), list(UsageCounters().to_wire_fields())
    if cursor is None:
        writer.writerow([*selection.dimensions, *counter_names])
    for row in rows:
        fields = UsageCounters(*row[count:]).to_wire_fields()
        # Without an exponent, which `str` gives a small cost.
        fields["cost"] = f"{fields['cost']:.9f}" if "cost" in fields else ""
        writer.writerow([*_escape_formulas(row[:count]), *map(fields.get, counter_names)])
    return output.getvalue(), next_cursor


def _escape_formulas(cells: Sequence[Any]) -> list[str]:
    return [_FORMULA_START.sub("'", str(cell)) for cell in cells]
