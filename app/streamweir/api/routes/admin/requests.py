"""The request log and its statistics."""

import time
from collections.abc import Callable
from types import ModuleType
from typing import TYPE_CHECKING, Annotated, TypeVar

from fastapi import Path, Query
from starlette.responses import Response

from streamweir.api.openapi import describe_errors
from streamweir.api.responses import build_json_response
from streamweir.api.routes.admin.access import create_admin_router
from streamweir.api.routes.parameters import STRICT_QUERY, CurrentRuntime, build_query_validator
from streamweir.common.errors import GatewayError
from streamweir.runtime import Runtime
from streamweir.stream.request_log import (
    LoggedRequest,
    RequestList,
    RequestLogQuery,
    StatsQuery,
    StatsReport,
)

if TYPE_CHECKING:
    from sqlalchemy import Connection

T = TypeVar("T")

router = create_admin_router()


@router.get(
    "/requests",
    operation_id="listRequests",
    summary="Search the request log",
    response_model=RequestList,
    response_description="Model calls and refusals, without their content.",
    responses=describe_errors(400, 503),
    dependencies=[STRICT_QUERY],
)
async def list_requests(
    query: Annotated[RequestLogQuery, Query(), build_query_validator(RequestLogQuery)],
    runtime: CurrentRuntime,
) -> Response:
    return build_json_response(
        await _read_log(runtime, lambda db: _import_queries().select_requests(db, query).to_json())
    )


@router.get(
    "/requests/{id}",
    operation_id="getRequest",
    summary="Look up a request by its id, stream id or sequence",
    response_model=LoggedRequest,
    response_description="The newest entry with this id.",
    responses=describe_errors(400, 404, 503),
)
async def get_request(
    entry_id: Annotated[str, Path(alias="id", min_length=1, max_length=1024)],
    runtime: CurrentRuntime,
) -> Response:
    entry = entry_id.isprintable() and await _read_log(
        runtime, lambda db: _import_queries().find_request(db, entry_id)
    )
    if not entry:
        message = "The request log has no such entry: the request is still running, or has expired."
        raise GatewayError("not_found", message)
    return build_json_response(entry)


@router.get(
    "/stats",
    operation_id="getStats",
    summary="Report requests, errors, spending and latency over time",
    response_model=StatsReport,
    response_description="A time series, and the highest keys, models or users.",
    responses=describe_errors(400, 503),
    dependencies=[STRICT_QUERY],
)
async def get_stats(
    query: Annotated[StatsQuery, Query(), build_query_validator(StatsQuery)],
    runtime: CurrentRuntime,
) -> Response:
    if sum(value is not None for value in (query.group_by, query.key, query.model, query.user)) > 1:
        message = "Give at most one of `groupBy`, `key`, `model` and `user`."
        raise GatewayError("invalid_request", message)
    return build_json_response(
        await _read_log(runtime, lambda db: _import_queries().select_stats(db, query, time.time()))
    )


async def _read_log(runtime: Runtime, read: "Callable[[Connection], T]") -> T:
    """Includes every request that this process has ended."""
    runtime.reporter.flush()
    request_log = runtime.reporter.request_log
    await request_log.flush()
    return await request_log.database.read(read)


def _import_queries() -> ModuleType:
    """Call it in the database's thread, where importing SQLAlchemy does not block the loop."""
    from streamweir.accounting.request_log import queries

    return queries
