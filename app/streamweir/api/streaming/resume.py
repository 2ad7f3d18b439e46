"""Responses that read a resumable stream, from its start or after `Last-Event-ID`."""

import re
from typing import Any, Final, get_args
from urllib.parse import quote

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.dependencies import get_gateway, get_optional_caller, get_resumable_streams
from streamweir.api.responses import build_failover_response
from streamweir.api.streaming.frame_encoder import (
    StreamCursor,
    create_frame_encoder,
    parse_frame_id,
)
from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.common.errors import GatewayError
from streamweir.gateway.request_context import generate_id
from streamweir.gateway.resumable import build_stream_not_found_error
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.recovery import build_error_event
from streamweir.stream import ErrorInfo, Start, Usage
from streamweir.stream.request import StreamFormat
from streamweir.stream.wire import JsonObject

# Marks a rejected request's stream id, so that any replica can end its reconnect without state.
_REJECTED_ID_PREFIX: Final = "refused-"
# A quality of zero excludes the media type.
_EVENT_STREAM_RANGE: Final = re.compile(r"(?i)text/event-stream(?!\s*;\s*q=0(?!\.\d{0,2}[1-9]))")


def build_stream_url(request: Request, record: StreamRecord) -> str:
    """Returns an absolute path, which starts with the prefix that the gateway is mounted under."""
    prefix = quote(request.scope.get("root_path", "").rstrip("/"))
    return f"{prefix}/v1/stream?id={record.id}&token={record.token}"


def parse_stream_format(query: JsonObject) -> StreamFormat | None:
    value: Any = query.get("format")
    if value is not None and value not in get_args(StreamFormat):
        raise GatewayError("invalid_request", "`format` should be 'events' or 'chunks'.")
    return value or None


def is_event_source_request(request: Request) -> bool:
    """Whether it is a GET that accepts `text/event-stream`, as those of `EventSource` do."""
    return request.method == "GET" and any(
        map(_EVENT_STREAM_RANGE.search, request.headers.getlist("accept"))
    )


def reject_frame_log(log: StreamLog) -> None:
    if log.record.kind == "frames":
        message = "This stream is in another protocol's format. Resume it on its own route."
        raise GatewayError("invalid_request", message)


def build_log_response(
    request: Request,
    log: StreamLog,
    stream_format: StreamFormat | None = None,
    after: StreamCursor | None = None,
) -> Response:
    record, ping = log.record, get_gateway(request).snapshot.settings.timeouts.ping
    reject_frame_log(log)
    if record.kind == "run" and stream_format == "chunks":
        raise GatewayError("invalid_request", "A session's run has only the `events` format.")
    encoder = create_frame_encoder(
        stream_format or record.format,
        record.id,
        after,
        is_event_source=is_event_source_request(request),
    )
    get_resumable_streams(request).readers.admit_reader(log)
    return EventStreamResponse(
        log.open_reader(encoder.first_index), encoder.encode_batch, record.id, ping
    )


async def resume_stream(request: Request, query: JsonObject) -> Response:
    """Never starts a generation: a reconnect would otherwise be billed again."""
    stream_id, after = query.get("id"), None
    if last_event_id := request.headers.get("last-event-id"):
        parsed = parse_frame_id(last_event_id)
        if parsed is None or stream_id not in (None, parsed[0]):
            raise build_stream_not_found_error()
        stream_id, after = parsed
        if stream_id.startswith(_REJECTED_ID_PREFIX):
            return Response(status_code=204)
    caller = get_optional_caller(request)
    try:
        log = await get_resumable_streams(request).find(stream_id or "", caller, query.get("token"))
        if after and after.is_end:
            return Response(status_code=204)
        return build_log_response(request, log, parse_stream_format(query), after)
    except GatewayError as error:
        if not (error.info.retryable and is_event_source_request(request)):
            raise
        if failover_response := build_failover_response(request.scope, error):
            return failover_response
        # `EventSource` reconnects after an empty stream, but never after an HTTP error.
        return _build_buffered_stream_response(b": %b\n\n" % error.info.message.encode())


def build_error_stream_response(error: ErrorInfo, query: JsonObject) -> Response:
    """Sends `error` as events, because `EventSource` cannot read the body of an HTTP error."""
    stream_id, model = _REJECTED_ID_PREFIX + generate_id(), query.get("model", "")[:512]
    stream_format: StreamFormat = "chunks" if query.get("format") == "chunks" else "events"
    encoder = create_frame_encoder(stream_format, stream_id, is_event_source=True)
    start = Start(id=stream_id, model=model)
    frames = encoder.encode_events([start, build_error_event(error, model, [], Usage())])
    return _build_buffered_stream_response(
        frames if isinstance(frames, bytes) else b"".join(frames)
    )


def _build_buffered_stream_response(body: bytes) -> Response:
    return Response(body, media_type="text/event-stream", headers={"cache-control": "no-store"})
