"""The native stream routes."""

import asyncio
from typing import Final

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.dependencies import (
    get_gateway,
    get_header,
    get_optional_caller,
    get_resumable_streams,
    require_caller,
)
from streamweir.api.direct_router import DirectRouter
from streamweir.api.openapi import (
    ADMISSION_ERRORS,
    ALREADY_DELIVERED_RESPONSE,
    AUTHENTICATION_ERRORS,
    FORMAT_PARAMETER,
    GENERATION_ERRORS,
    IDEMPOTENCY_KEY_PARAMETER,
    KEY_OPTIONAL,
    LAST_EVENT_ID_PARAMETER,
    Responses,
    describe_errors,
    describe_event_stream,
    describe_parameter,
    describe_path_parameter,
    describe_query_fields,
    describe_request,
)
from streamweir.api.request_parser import parse_query, read_body
from streamweir.api.responses import (
    build_error_response,
    build_failover_response,
    build_json_response,
)
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.api.streaming.frame_encoder import create_frame_encoder
from streamweir.api.streaming.resume import (
    build_error_stream_response,
    build_log_response,
    build_stream_url,
    is_event_source_request,
    parse_stream_format,
    reject_frame_log,
    resume_stream,
)
from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.common.errors import GatewayError, get_error_status
from streamweir.common.large_events import is_large_message
from streamweir.common.message_structs import validate_request
from streamweir.common.offload import encode_model
from streamweir.common.validation_messages import validate_model
from streamweir.gateway.resumable import build_stream_status, wait_for_terminal_event
from streamweir.storage.streams.event_log import StreamLog
from streamweir.stream import AssistantMessage, Error, Event, StreamChunk, StreamRequest
from streamweir.stream.agent_events import AgentEvent
from streamweir.stream.responses import StreamCreated, StreamStatus

_STREAM_RESPONSES: Final[Responses] = {
    200: describe_event_stream(
        "The response as `Event`s or, with `format=chunks`, as `StreamChunk`s. Reading or "
        "resuming a session's run returns `AgentEvent`s.",
        Event,
        StreamChunk,
        AgentEvent,
    ),
    204: ALREADY_DELIVERED_RESPONSE,
    **describe_errors(*ADMISSION_ERRORS),
}
_MAX_IDLE_STREAMS: Final = 4
_QUERY_FIELDS: Final = (
    "model",
    "prompt",
    "systemPrompt",
    "reasoning",
    "maxTokens",
    "temperature",
    "topP",
    "stop",
    "cache",
    "fallbacks",
    "coalesceMs",
)
_TOKEN_PARAMETER: Final = describe_parameter(
    "query", "token", "From the stream's `url`. It authorizes the request without a key."
)
_STREAM_BY_ID_OPTIONS: Final = {
    "parameters": [describe_path_parameter("id"), _TOKEN_PARAMETER],
    **KEY_OPTIONAL,
}

router = DirectRouter(tags=["Streams"], responses=describe_errors(*AUTHENTICATION_ERRORS))


@router.post(
    "/v1/stream",
    operation_id="stream",
    summary="Stream a response",
    response_class=Response,
    responses=_STREAM_RESPONSES,
    openapi_extra=describe_request(
        StreamRequest, FORMAT_PARAMETER, IDEMPOTENCY_KEY_PARAMETER, LAST_EVENT_ID_PARAMETER
    ),
)
async def stream_response(request: Request) -> Response:
    """Send a `prompt`, `messages` or both.

    An admitted request gets status 200, one `start`, and exactly one `done` or `error`: a
    provider failure is an event, not a status.
    """
    if get_header(request, b"last-event-id"):
        return await resume_stream(request, parse_query(request))
    gateway, caller = get_gateway(request), require_caller(request)
    body = await _read_stream_request(request)
    if _is_resumable(request, body):
        return build_log_response(request, await _start_resumable(request, body), body.format)
    # Admit first: once the headers are sent, a rejection can no longer be a 4xx.
    context = await gateway.admit(caller, body)
    encoder = create_frame_encoder(body.format, context.id)
    ping = gateway.snapshot.settings.timeouts.ping
    # An idle worker spends a little CPU time for an earlier first token.
    is_idle = len(gateway.active_streams) < _MAX_IDLE_STREAMS
    queue = gateway.stream(context)
    if is_idle and queue.generation:
        queue.generation.minimize_latency()
    return EventStreamResponse(queue, encoder.encode_events, context.id, ping, yields_first=is_idle)


@router.get(
    "/v1/stream",
    operation_id="readStream",
    summary="Start a stream from a URL, or read one",
    response_class=Response,
    responses=_STREAM_RESPONSES,
    openapi_extra={
        "parameters": [
            *describe_query_fields(StreamRequest, _QUERY_FIELDS),
            FORMAT_PARAMETER,
            describe_parameter("query", "id", "Read this stream instead of starting one."),
            _TOKEN_PARAMETER,
            IDEMPOTENCY_KEY_PARAMETER,
            LAST_EVENT_ID_PARAMETER,
        ],
        **KEY_OPTIONAL,
    },
)
async def stream_by_query(request: Request) -> Response:
    """`model` and `prompt` start a resumable stream. `id` reads one, or a session's run.

    `EventSource` cannot read an HTTP error, so a start request that accepts `text/event-stream`
    gets every rejection except 401 and 403 as `start` and `error` events.
    """
    if request.method == "HEAD":
        # FastAPI routes HEAD to this function, and a link checker must not start a generation.
        raise HTTPException(405, headers={"allow": "GET, POST"})
    query = {}
    try:
        query = parse_query(request)
        if "id" not in query and not get_header(request, b"last-event-id"):
            require_caller(request)
            body = validate_model(StreamRequest, query)
            return build_log_response(request, await _start_resumable(request, body), body.format)
    except GatewayError as error:
        if not is_event_source_request(request) or get_error_status(error.info) in (401, 403):
            raise
        failover_response = build_failover_response(request.scope, error)
        return failover_response or build_error_stream_response(error.info, query)
    return await resume_stream(request, query)


@router.post(
    "/v1/complete",
    operation_id="complete",
    summary="Wait for a response",
    response_model=AssistantMessage,
    response_description="The final message.",
    responses=describe_errors(*GENERATION_ERRORS),
    openapi_extra=describe_request(StreamRequest, IDEMPOTENCY_KEY_PARAMETER),
)
async def complete_response(request: Request) -> Response:
    """After a failure, the error body also contains the partial `message`."""
    gateway, caller = get_gateway(request), require_caller(request)
    body = await _read_stream_request(request)
    if _is_resumable(request, body):
        pending_terminal = wait_for_terminal_event(await _start_resumable(request, body))
    else:
        pending_terminal = gateway.complete(await gateway.admit(caller, body))
    with CancelOnDisconnect(request.scope, request.receive):
        terminal = await pending_terminal
    if isinstance(terminal, Error):
        return build_error_response(terminal.error, terminal.message)
    if is_large_message(terminal.message):
        return build_json_response(await asyncio.to_thread(encode_model, terminal.message))
    return build_json_response(terminal.message)


@router.post(
    "/v1/streams",
    operation_id="createStream",
    summary="Start a resumable stream",
    status_code=202,
    response_model=StreamCreated,
    response_description="Started. Read it from `url`.",
    responses=describe_errors(*ADMISSION_ERRORS),
    openapi_extra=describe_request(StreamRequest, FORMAT_PARAMETER, IDEMPOTENCY_KEY_PARAMETER),
)
async def create_stream(request: Request) -> Response:
    """The returned `url` needs no key, so a browser's `EventSource` can read it."""
    require_caller(request)
    record = (await _start_resumable(request, await _read_stream_request(request))).record
    return build_json_response(
        StreamCreated(id=record.id, url=build_stream_url(request, record)), 202
    )


@router.get(
    "/v1/streams/{id}",
    operation_id="getStream",
    summary="Get the status of a resumable stream",
    response_model=StreamStatus,
    response_description="The partial message, or the final one.",
    responses=describe_errors(400, 404, 503),
    openapi_extra=_STREAM_BY_ID_OPTIONS,
)
async def get_stream(request: Request) -> Response:
    """This request counts as a read, so it keeps the stream running."""
    stream_id, token = request.path_params["id"], parse_query(request).get("token")
    log = await get_resumable_streams(request).find(stream_id, get_optional_caller(request), token)
    reject_frame_log(log)
    if log.record.kind == "run":
        raise GatewayError("invalid_request", "This is a session's run: ask for the session.")
    return build_json_response(build_stream_status(log))


@router.delete(
    "/v1/streams/{id}",
    operation_id="cancelStream",
    summary="Abort a stream",
    status_code=204,
    response_description="Readers get `error` with the reason `aborted`.",
    responses=describe_errors(400, 404, 503),
    openapi_extra=_STREAM_BY_ID_OPTIONS,
)
async def cancel_stream(request: Request) -> Response:
    """Aborts an active stream, resumable or not. A finished resumable stream is also a 204.

    After a 503 the stream may still be running, because Valkey or the replica that owns it did
    not respond: retry the request.
    """
    stream_id, token = request.path_params["id"], parse_query(request).get("token")
    await get_resumable_streams(request).cancel(stream_id, get_optional_caller(request), token)
    return Response(status_code=204)


async def _read_stream_request(request: Request) -> StreamRequest:
    query = parse_query(request)
    if unexpected_names := query.keys() - {"format"}:
        message = f"On POST, only `format` goes in the query. Move {min(unexpected_names)[:64]!r}"
        raise GatewayError("invalid_request", f"{message} to the body.")
    overrides = {"format": parse_stream_format(query)} if query else {}
    return await read_body(
        request, lambda values: validate_request(StreamRequest, values | overrides)
    )


def _is_resumable(request: Request, body: StreamRequest) -> bool:
    return body.resumable or bool(get_header(request, b"idempotency-key"))


async def _start_resumable(request: Request, body: StreamRequest) -> StreamLog:
    idempotency_key = get_header(request, b"idempotency-key")
    return await get_resumable_streams(request).start(
        require_caller(request), body, idempotency_key
    )
