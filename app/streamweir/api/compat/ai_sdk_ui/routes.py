"""The routes of `useChat`: send, reconnect and stop."""

from typing import Final

import msgspec
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.ai_sdk_ui.chat_reader import ChatReader
from streamweir.api.compat.ai_sdk_ui.chat_streams import ChatStreams
from streamweir.api.compat.ai_sdk_ui.request import parse_chat_request
from streamweir.api.compat.exchange import Exchange
from streamweir.api.compat.frame_sink import FrameSink
from streamweir.api.compat.native_options import parse_query_options
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.dependencies import (
    get_gateway,
    get_header,
    get_resumable_streams,
    require_caller,
)
from streamweir.api.direct_router import DirectRouter
from streamweir.api.openapi import (
    ADMISSION_ERRORS,
    AUTHENTICATION_ERRORS,
    JSON_OBJECT_CONTENT,
    describe_errors,
    describe_parameter,
    describe_path_parameter,
)
from streamweir.api.request_parser import parse_query, read_body
from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.common.offload import encode_document
from streamweir.gateway.request_context import generate_id
from streamweir.gateway.resumable import LogProducer, compute_digest
from streamweir.stream.wire import JsonObject

_PROTOCOL_NAME: Final = "ai-sdk-ui"
_PROTOCOL_HEADER: Final = (b"x-vercel-ai-ui-message-stream", b"v1")
_USER_DESCRIPTION: Final = "The end user. A chat id is private to a key and a user."
_USER_PARAMETERS: Final = [
    describe_parameter("query", "user", _USER_DESCRIPTION),
    describe_parameter("header", "X-Streamweir-User", "Overrides `user`."),
]
_STREAM_RESPONSE: Final[JsonObject] = {
    "description": "The AI SDK's UI message stream.",
    "content": {"text/event-stream": {}},
}
_STREAM_PATH: Final = "/v1/ui/chat/{chatId:path}/stream"
_STREAM_PARAMETERS: Final = [
    describe_path_parameter("chatId", description="The `id` of the chat request."),
    *_USER_PARAMETERS,
]

router = DirectRouter(tags=["Compatible APIs"], responses=describe_errors(*AUTHENTICATION_ERRORS))


class _ParsedChat(msgspec.Struct):
    exchange: Exchange
    chat_id: str | None
    user: str | None
    fingerprint: str
    head_entry: bytes


@router.post(
    "/v1/ui/chat",
    operation_id="uiChat",
    summary="The AI SDK's useChat",
    response_class=Response,
    responses={200: _STREAM_RESPONSE, **describe_errors(*ADMISSION_ERRORS)},
    openapi_extra={
        "requestBody": {"required": True, "content": JSON_OBJECT_CONTENT},
        "parameters": _USER_PARAMETERS,
    },
)
async def send_chat_messages(request: Request) -> Response:
    """The body is that of `useChat`. `model` and the other options go in it or in the query."""
    chat = await read_body(request, lambda values: _parse_chat(request, values))
    streams = _get_chat_streams(request, chat.chat_id or generate_id(), chat.user)
    sink = FrameSink(chat.exchange, chat.head_entry)
    producer = LogProducer(sink.start_generation, _PROTOCOL_NAME)
    log = await streams.start(chat.exchange.request, chat.fingerprint, chat.head_entry, producer)
    return _build_chat_response(request, ChatReader(streams, log, is_replay=False))


@router.get(
    _STREAM_PATH,
    operation_id="reconnectUiChat",
    summary="Reconnect to a chat's stream",
    response_class=Response,
    responses={
        200: _STREAM_RESPONSE,
        204: {"description": "The chat has no stream that is running or was not read to its end."},
        **describe_errors(400, 503),
    },
    openapi_extra={"parameters": _STREAM_PARAMETERS},
)
async def reconnect_to_chat(request: Request) -> Response:
    """Replays the assistant message from its start. It never starts a generation."""
    streams = _get_chat_streams(request, request.path_params["chatId"])
    log = await streams.find_undelivered()
    # FastAPI routes HEAD to this function, which must not count as a delivery.
    if log is None or request.method == "HEAD":
        return Response(status_code=200 if log else 204, headers={"cache-control": "no-store"})
    get_resumable_streams(request).readers.admit_reader(log)
    return _build_chat_response(request, ChatReader(streams, log, is_replay=True))


@router.delete(
    _STREAM_PATH,
    operation_id="stopUiChat",
    summary="Stop a chat's stream",
    status_code=204,
    response_description="The chat has no running stream now. Readers get `abort`.",
    responses=describe_errors(400, 503),
    openapi_extra={"parameters": _STREAM_PARAMETERS},
)
async def stop_chat(request: Request) -> Response:
    """`useChat`'s `stop()` only closes the connection, which does not end the generation."""
    await _get_chat_streams(request, request.path_params["chatId"]).cancel()
    return Response(status_code=204)


def _parse_chat(request: Request, values: JsonObject) -> _ParsedChat:
    snapshot = get_gateway(request).snapshot
    builder = RequestBuilder(snapshot.router, snapshot.settings.limits)
    parse_query_options(request, values, builder)
    body, encoder = parse_chat_request(values, builder)
    messages, index = values["messages"], body.find_continued_index()
    # The fields of a `ResponseHead`. The continued message is often most of the request.
    head = encode_document({} if index is None else {"replay_context": messages.pop(index)})
    # Within one chat, ids and the body's size identify the earlier messages, which saves encoding
    # them. A regeneration asks for another answer to an identical request.
    summary = values | {
        "messages": [[message.id for message in body.messages], messages[-1:]],
        "request": [parse_query(request), get_header(request, b"content-length")],
    }
    fingerprint = (
        generate_id() if body.is_regeneration else compute_digest(encode_document(summary))
    )
    exchange = Exchange(builder.build(), encoder, is_streamed=True)
    return _ParsedChat(exchange, body.id, body.user, fingerprint, head)


def _get_chat_streams(request: Request, chat_id: str, body_user: str | None = None) -> ChatStreams:
    """The header and the query override the body, which a proxy route forwards from a browser."""
    caller = require_caller(request)
    user = caller.user or parse_query(request).get("user") or body_user or ""
    return ChatStreams(get_resumable_streams(request), caller, user, chat_id)


def _build_chat_response(request: Request, reader: ChatReader) -> Response:
    ping_seconds = get_gateway(request).snapshot.settings.timeouts.ping
    response = EventStreamResponse(
        reader, lambda frames: frames, reader.log.record.id, ping_seconds
    )
    response.raw_headers.append(_PROTOCOL_HEADER)
    return response
