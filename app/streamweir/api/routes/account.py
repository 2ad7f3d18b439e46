"""The models that a key may use, and its usage report."""

import time
from datetime import date, timedelta
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Path, Query
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from streamweir.accounting.usage_totals import (
    NANODOLLARS_PER_DOLLAR,
    epoch_day_to_date,
    sum_counters,
    to_epoch_day,
)
from streamweir.api.compat import find_route_protocol, gemini
from streamweir.api.compat.gemini.models import encode_gemini_model, is_gemini_client
from streamweir.api.compat.response_encoder import encode_json
from streamweir.api.dependencies import REQUEST_STATE_KEY
from streamweir.api.openapi import AUTHENTICATION_ERRORS, describe_errors
from streamweir.api.responses import build_json_response
from streamweir.api.routes.parameters import (
    STRICT_QUERY,
    CurrentCaller,
    CurrentRuntime,
    build_query_validator,
)
from streamweir.common.errors import GatewayError
from streamweir.runtime import Runtime
from streamweir.stream.models import ModelInfo, ModelList
from streamweir.stream.usage_report import Budget, DailyUsage, UsageQuery, UsageReport, UsageTotal

_DEFAULT_PERIOD_DAYS: Final = 30
_MAX_PERIOD_DAYS: Final = 366

router = APIRouter(tags=["Models and usage"], responses=describe_errors(*AUTHENTICATION_ERRORS))


@router.get(
    "/v1/models",
    operation_id="listModels",
    summary="List the models that this key may use",
    response_model=ModelList,
    response_description="With limits, capabilities and prices where known.",
)
async def list_models(request: Request, runtime: CurrentRuntime, caller: CurrentCaller) -> Response:
    if is_gemini_client(request):
        return await list_gemini_models(runtime, caller)
    return build_json_response(ModelList(data=await _list_allowed_models(runtime, caller.name)))


async def _reject_generation_path(request: Request) -> None:
    """`{model:path}` also matches `MODEL:generateContent`, which is a POST route."""
    if find_route_protocol(request.scope[REQUEST_STATE_KEY].route_path):
        raise HTTPException(405)


@router.get(
    "/v1/models/{model:path}",
    dependencies=[Depends(_reject_generation_path)],
    operation_id="getModel",
    summary="Look up a model",
    response_model=ModelInfo,
    response_description="The model's entry in the list.",
    responses=describe_errors(404),
)
async def get_model(
    # `minLength` is documented but not validated, so that an empty name is a 404.
    model: Annotated[str, Path(json_schema_extra={"minLength": 1})],
    request: Request,
    runtime: CurrentRuntime,
    caller: CurrentCaller,
) -> Response:
    if is_gemini_client(request):
        return await get_gemini_model(model, runtime, caller)
    return build_json_response(await _find_allowed_model(runtime, caller.name, model))


@router.get("/v1beta/models", include_in_schema=False)
async def list_gemini_models(runtime: CurrentRuntime, caller: CurrentCaller) -> Response:
    models = list(map(encode_gemini_model, await _list_allowed_models(runtime, caller.name)))
    return build_json_response(encode_json({"models": models}))


@router.get(
    "/v1beta/models/{model:path}",
    include_in_schema=False,
    dependencies=[Depends(_reject_generation_path)],
)
async def get_gemini_model(model: str, runtime: CurrentRuntime, caller: CurrentCaller) -> Response:
    try:
        info = await _find_allowed_model(runtime, caller.name, model)
    except GatewayError as error:
        return gemini.PROTOCOL.build_error_response(error.info)
    return build_json_response(encode_json(encode_gemini_model(info)))


@router.get(
    "/v1/usage",
    operation_id="getUsage",
    summary="Report this key's usage",
    response_model=UsageReport,
    response_description="Tokens and cost by day and model.",
    responses=describe_errors(400, 503),
    dependencies=[STRICT_QUERY],
)
async def get_usage(
    query: Annotated[UsageQuery, Query(), build_query_validator(UsageQuery)],
    runtime: CurrentRuntime,
    caller: CurrentCaller,
) -> Response:
    today = to_epoch_day(time.time())
    since, until = resolve_period(query, today)
    rows = await runtime.ledger.query_usage(caller.name, since, until)
    total = sum_counters([counters for _, _, counters in rows])
    report = UsageReport(
        key=caller.name or None,
        since=since,
        until=until,
        data=[
            DailyUsage(day=day, model=model, **counters.to_wire_fields())
            for day, model, counters in rows
        ],
        total=UsageTotal(**total.to_wire_fields()),
        budget=_build_budget(runtime, caller.name, today),
    )
    return build_json_response(report)


def _build_budget(runtime: Runtime, key_name: str, today: int) -> Budget | None:
    key, quota = runtime.snapshot.keys.by_name.get(key_name), runtime.admission.quotas.get(key_name)
    if not (key and quota and key.has_budget):
        return None
    month_spending = quota.get_month_spending(today) / NANODOLLARS_PER_DOLLAR
    return Budget(
        usd_per_day=key.usd_per_day,
        spent_today=quota.get_spending(today) / NANODOLLARS_PER_DOLLAR,
        usd_per_month=key.usd_per_month,
        spent_this_month=None if key.usd_per_month is None else month_spending,
    )


async def _list_allowed_models(runtime: Runtime, key_name: str) -> list[ModelInfo]:
    snapshot = runtime.snapshot
    entries = await runtime.model_list.list_entries(snapshot)
    can_use_model = snapshot.keys.can_use_model
    return [info for info, targets in entries if can_use_model(key_name, info.id, targets)]


async def _find_allowed_model(runtime: Runtime, key_name: str, model: str) -> ModelInfo:
    """A full id takes precedence, since `openai/gpt-6` is also OpenRouter's own id for a model."""
    entries = await _list_allowed_models(runtime, key_name)
    matches = [info for info in entries if info.id == model] or [
        info for info in entries if model and info.id.partition("/")[2] == model
    ]
    if not matches:
        raise GatewayError("not_found", "No such model is listed. GET /v1/models has the list.")
    return matches[0]


def resolve_period(query: UsageQuery, today: int) -> tuple[date, date]:
    until = query.until or epoch_day_to_date(today)
    since = query.since or until - timedelta(min(_DEFAULT_PERIOD_DAYS, until.toordinal()) - 1)
    if not 0 <= (until - since).days < _MAX_PERIOD_DAYS:
        raise GatewayError(
            "invalid_request",
            f"`since` must be `until` ({until}) or one of the {_MAX_PERIOD_DAYS - 1} days before.",
        )
    return since, until
