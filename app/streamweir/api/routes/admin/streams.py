"""Lists and cancels the live streams of all replicas."""

from typing import Annotated

from fastapi import Query
from starlette.responses import Response

from streamweir.api.openapi import describe_errors
from streamweir.api.responses import build_json_response
from streamweir.api.routes.admin.access import create_admin_router
from streamweir.api.routes.parameters import (
    STRICT_QUERY,
    CurrentRuntime,
    ResourceId,
    build_query_validator,
)
from streamweir.stream.admin import LiveStreamList, LiveStreamQuery

router = create_admin_router()


@router.get(
    "/streams",
    operation_id="listLiveStreams",
    summary="List the live streams",
    response_model=LiveStreamList,
    response_description="The streams of all replicas, without content.",
    responses=describe_errors(400),
    dependencies=[STRICT_QUERY],
)
async def list_live_streams(
    query: Annotated[LiveStreamQuery, Query(), build_query_validator(LiveStreamQuery)],
    runtime: CurrentRuntime,
) -> Response:
    return build_json_response(await runtime.cluster_status.list_streams(query.key))


@router.delete(
    "/streams/{id}",
    operation_id="cancelLiveStream",
    summary="Cancel any key's stream",
    status_code=204,
    response_description="The stream ends with the error `aborted`.",
    responses=describe_errors(404, 503),
)
async def cancel_live_stream(stream_id: ResourceId, runtime: CurrentRuntime) -> Response:
    await runtime.cluster_status.cancel_stream(stream_id)
    return Response(status_code=204)
