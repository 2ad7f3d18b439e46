"""Liveness and readiness probes, and Prometheus metrics."""

import asyncio

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.dependencies import get_runtime, require_caller
from streamweir.api.direct_router import DirectRouter
from streamweir.api.openapi import (
    AUTHENTICATION_ERRORS,
    JSON_OBJECT_CONTENT,
    KEY_UNUSED,
    describe_errors,
)
from streamweir.api.responses import build_json_response
from streamweir.common.errors import GatewayError

router = DirectRouter(tags=["Operating"], response_class=Response)


@router.get(
    "/healthz",
    operation_id="liveness",
    summary="Liveness",
    response_description="The process is serving requests.",
    responses={200: {"content": JSON_OBJECT_CONTENT}},
    openapi_extra=KEY_UNUSED,
)
async def check_liveness(_: Request) -> Response:
    return build_json_response(b'{"status":"ok"}')


@router.get(
    "/readyz",
    operation_id="readiness",
    summary="Readiness",
    response_description="The gateway accepts new streams.",
    responses={200: {"content": JSON_OBJECT_CONTENT}, **describe_errors(503)},
    openapi_extra=KEY_UNUSED,
)
async def check_readiness(request: Request) -> Response:
    """Fails during shutdown, and while a key has a budget and usage cannot be recorded."""
    runtime = get_runtime(request)
    if runtime.gateway.active_streams.is_draining:
        raise GatewayError("unavailable", "The gateway is shutting down.")
    if runtime.ledger.is_unwritable and any(
        quota.has_budget for quota in runtime.admission.quotas.values()
    ):
        raise GatewayError("unavailable", "The gateway cannot write usage to its database.")
    return build_json_response(b'{"status":"ok"}')


@router.get(
    "/metrics",
    operation_id="metrics",
    summary="Metrics",
    response_description="Counters and histograms in Prometheus's text format.",
    responses={200: {"content": {"text/plain": {}}}, **describe_errors(*AUTHENTICATION_ERRORS)},
)
async def get_metrics(request: Request) -> Response:
    runtime, caller = get_runtime(request), require_caller(request)
    key = runtime.snapshot.keys.by_name.get(caller.name)
    can_read_all_keys = key.metrics_by_key if key else not caller.name
    runtime.reporter.flush()
    key_filter = None if can_read_all_keys else caller.name
    text = await asyncio.to_thread(runtime.metrics.render_exposition, key_filter)
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
