"""The session routes."""

import asyncio
from functools import partial
from typing import Annotated, Final

from fastapi import APIRouter, Depends, Query
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.dependencies import get_runtime, require_caller
from streamweir.api.openapi import (
    ADMISSION_ERRORS,
    ALREADY_DELIVERED_RESPONSE,
    AUTHENTICATION_ERRORS,
    BODY_ERRORS,
    GENERATION_ERRORS,
    IDEMPOTENCY_KEY_PARAMETER,
    LAST_EVENT_ID_PARAMETER,
    describe_errors,
    describe_event_stream,
    describe_request,
)
from streamweir.api.request_parser import parse_query, read_body
from streamweir.api.responses import build_json_response
from streamweir.api.routes.parameters import (
    STRICT_QUERY,
    CurrentCaller,
    CurrentRuntime,
    ResourceId,
    build_query_validator,
)
from streamweir.api.streaming.resume import (
    build_log_response,
    build_stream_url,
    parse_stream_format,
    resume_stream,
)
from streamweir.common.errors import GatewayError
from streamweir.common.offload import encode_model
from streamweir.common.validation_messages import ModelT, validate_model
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.sessions.run_input import PromptInput, ToolResultsInput
from streamweir.sessions.service import SessionService
from streamweir.stream.agent_events import AgentEvent
from streamweir.stream.sessions import (
    Compacted,
    CompactRequest,
    CreateSession,
    PatchSession,
    PromptQueued,
    PromptRequest,
    SessionCreated,
    SessionList,
    SessionOptions,
    SessionQuery,
    SessionView,
    ToolResultsRequest,
)

_RUN_RESPONSE: Final = describe_event_stream("The events of the run.", AgentEvent)

router = APIRouter(tags=["Sessions"], responses=describe_errors(*AUTHENTICATION_ERRORS, 503))


async def _load_sessions(request: Request) -> SessionService:
    return await get_runtime(request).sessions.load_service()


CurrentSessions = Annotated[SessionService, Depends(_load_sessions)]


@router.post(
    "/v1/sessions",
    operation_id="createSession",
    summary="Create a session",
    status_code=201,
    response_model=SessionCreated,
    response_description="Stored. No run has started.",
    responses=describe_errors(*BODY_ERRORS, 404),
    openapi_extra=describe_request(CreateSession),
)
async def create_session(
    request: Request, runtime: CurrentRuntime, sessions: CurrentSessions, caller: CurrentCaller
) -> Response:
    body = await _read_body_as(request, CreateSession)
    _check_model_access(runtime.snapshot, caller.name, body)
    return build_json_response(SessionCreated(id=await sessions.create(caller, body)), 201)


@router.get(
    "/v1/sessions",
    operation_id="listSessions",
    summary="List this key's sessions",
    response_model=SessionList,
    response_description="One page, newest first.",
    responses=describe_errors(400),
    dependencies=[STRICT_QUERY],
)
async def list_sessions(
    query: Annotated[SessionQuery, Query(), build_query_validator(SessionQuery)],
    sessions: CurrentSessions,
    caller: CurrentCaller,
) -> Response:
    return build_json_response(await sessions.list_sessions(caller, query))


@router.get(
    "/v1/sessions/{id}",
    operation_id="getSession",
    summary="Read a session",
    response_model=SessionView,
    response_description="The session's status, options and full history.",
    responses=describe_errors(404),
)
async def get_session(
    session_id: ResourceId, sessions: CurrentSessions, caller: CurrentCaller
) -> Response:
    return await _build_view_response(await sessions.get_view(caller, session_id))


@router.patch(
    "/v1/sessions/{id}",
    operation_id="updateSession",
    summary="Change a session's options between runs",
    response_model=SessionView,
    response_description="The updated session.",
    responses=describe_errors(*BODY_ERRORS, 404, 409),
    openapi_extra=describe_request(PatchSession),
)
async def patch_session(
    request: Request,
    session_id: ResourceId,
    runtime: CurrentRuntime,
    sessions: CurrentSessions,
    caller: CurrentCaller,
) -> Response:
    body = await _read_body_as(request, PatchSession)
    _check_model_access(runtime.snapshot, caller.name, body)
    return await _build_view_response(await sessions.patch(caller, session_id, body))


@router.delete(
    "/v1/sessions/{id}",
    operation_id="deleteSession",
    summary="Delete a session",
    status_code=204,
    response_description="Any run was aborted, and the session was deleted.",
    responses=describe_errors(404, 409),
)
async def delete_session(
    session_id: ResourceId, sessions: CurrentSessions, caller: CurrentCaller
) -> Response:
    await sessions.delete(caller, session_id)
    return Response(status_code=204)


@router.post(
    "/v1/sessions/{id}/prompt",
    operation_id="promptSession",
    summary="Start a run, or queue a message",
    response_class=Response,
    responses={
        200: _RUN_RESPONSE,
        202: {"model": PromptQueued, "description": "Queued for the active run."},
        204: ALREADY_DELIVERED_RESPONSE,
        **describe_errors(*ADMISSION_ERRORS),
    },
    openapi_extra=describe_request(
        PromptRequest, IDEMPOTENCY_KEY_PARAMETER, LAST_EVENT_ID_PARAMETER
    ),
)
async def prompt_session(request: Request, session_id: ResourceId) -> Response:
    if request.headers.get("last-event-id"):
        return await resume_stream(request, parse_query(request))
    body = await _read_body_as(request, PromptRequest)
    runtime = get_runtime(request)
    check_limits = runtime.admission.build_limit_precheck(runtime.snapshot, require_caller(request))
    run_input = PromptInput(body, request.headers.get("idempotency-key"), check_limits)
    return await _start_run(request, session_id, run_input)


@router.post(
    "/v1/sessions/{id}/tool-results",
    operation_id="sendToolResults",
    summary="Send the results of the pending tool calls",
    response_class=Response,
    responses={
        200: _RUN_RESPONSE,
        204: {"description": "A repeated request, whose run was delivered or has expired."},
        **describe_errors(*ADMISSION_ERRORS),
    },
    openapi_extra=describe_request(ToolResultsRequest, LAST_EVENT_ID_PARAMETER),
)
async def post_tool_results(request: Request, session_id: ResourceId) -> Response:
    if request.headers.get("last-event-id"):
        return await resume_stream(request, parse_query(request))
    body = await _read_body_as(request, ToolResultsRequest)
    run_input = ToolResultsInput(body, request.headers.get("idempotency-key"))
    return await _start_run(request, session_id, run_input)


@router.post(
    "/v1/sessions/{id}/abort",
    operation_id="abortSession",
    summary="Abort the active run",
    status_code=204,
    response_description="The session has no active run any more.",
    responses=describe_errors(404),
)
async def abort_session(
    session_id: ResourceId, sessions: CurrentSessions, caller: CurrentCaller
) -> Response:
    await sessions.abort_run(caller, session_id)
    return Response(status_code=204)


@router.post(
    "/v1/sessions/{id}/compact",
    operation_id="compactSession",
    summary="Summarize the older turns now",
    response_model=Compacted,
    response_description="The context's size before and after.",
    responses=describe_errors(*GENERATION_ERRORS),
    openapi_extra=describe_request(CompactRequest, is_body_required=False),
)
async def compact_session(
    request: Request, session_id: ResourceId, sessions: CurrentSessions, caller: CurrentCaller
) -> Response:
    headers = request.headers
    has_body = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    body = await _read_body_as(request, CompactRequest) if has_body else CompactRequest()
    compacted = await sessions.compact(caller, session_id, body.instructions)
    return build_json_response(compacted)


async def _read_body_as(request: Request, model: type[ModelT]) -> ModelT:
    return await read_body(request, partial(validate_model, model))


async def _build_view_response(view: SessionView) -> Response:
    """The history is unbounded, so a thread encodes it, one message at a time."""

    def encode_view() -> bytes:
        without_messages = view.model_copy(update={"messages": []}).to_json()
        prefix, array_start, suffix = without_messages.partition(b'"messages":[')
        messages = b",".join([encode_model(message) for message in view.messages])
        return b"".join((prefix, array_start, messages, suffix))

    return build_json_response(await asyncio.to_thread(encode_view))


def _check_model_access(snapshot: ConfigSnapshot, key_name: str, options: SessionOptions) -> None:
    """Reports a forbidden model early. Admission checks each model request of a run again."""
    snapshot.keys.check_tool_names(key_name, [tool.type for tool in options.provider_tools or ()])
    summarizer = options.compaction.model if options.compaction else None
    for model in filter(None, [options.model, *(options.fallbacks or ()), summarizer]):
        if not snapshot.keys.can_use_model(key_name, model, snapshot.router.resolve_model(model)):
            message = f"This key may not use {model[:128]!r}. GET /v1/models lists what it may."
            raise GatewayError("permission", message)


async def _start_run(
    request: Request, session_id: str, run_input: PromptInput | ToolResultsInput
) -> Response:
    if parse_stream_format(parse_query(request)) == "chunks":
        raise GatewayError("invalid_request", "A session's run has only the `events` format.")
    sessions = await _load_sessions(request)
    result = await sessions.start_run(
        require_caller(request), session_id, run_input, partial(build_stream_url, request)
    )
    if result is None:
        return Response(status_code=204)
    if isinstance(result, PromptQueued):
        return build_json_response(result, 202)
    return build_log_response(request, result)
