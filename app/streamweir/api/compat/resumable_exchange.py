"""Resumable responses on the compatible routes: `Idempotency-Key` and `Last-Event-ID`."""

import asyncio
from collections.abc import Iterable
from functools import partial

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.exchange import Exchange, has_content
from streamweir.api.compat.exchange_parser import ExchangeParser
from streamweir.api.compat.frame_sink import FrameSink
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.api.compat.response_encoder import encode_data_frame
from streamweir.api.dependencies import (
    REQUEST_STATE_KEY,
    get_gateway,
    get_header,
    get_resumable_streams,
    require_caller,
)
from streamweir.api.request_parser import parse_query, read_body
from streamweir.api.responses import PiecewiseJsonResponse
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.api.streaming.frame_encoder import parse_frame_id
from streamweir.api.streaming.frame_reader import StoredFrameEncoder
from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.common.errors import GatewayError
from streamweir.common.large_events import LARGE_EVENT_BYTES, slice_bytes
from streamweir.common.offload import encode_document
from streamweir.gateway.resumable import (
    DRAINED_ERROR,
    LogProducer,
    build_stream_not_found_error,
    compute_digest,
    wait_for_end,
)
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.frame_log import (
    ResponseHead,
    ResponseTrailer,
    encode_entry,
    escape_line_feeds,
    get_body_entries,
    join_frames,
    read_head,
    read_trailer,
    split_frames,
)
from streamweir.stream import ErrorInfo, Event, SSEParser
from streamweir.stream.events import TerminalEvent
from streamweir.stream.wire import JsonObject

_RESUME_HEADERS = frozenset({b"idempotency-key", b"last-event-id"})


def is_resumable_request(request: Request) -> bool:
    for name, value in request.scope["headers"]:  # noqa: SIM110 - `any` is slower
        if name in _RESUME_HEADERS and value:
            return True
    return False


async def serve_resumable_request(
    request: Request, protocol: InboundProtocol, route: ProtocolRoute
) -> Response:
    if last_event_id := get_header(request, b"last-event-id"):
        return await _resume_stream(request, protocol, last_event_id)
    streams, parser = get_resumable_streams(request), ExchangeParser(request, protocol, route)

    def parse_body(values: JsonObject) -> tuple[str, Exchange]:
        # In some protocols the path or the query names the model.
        path: str = request.scope[REQUEST_STATE_KEY].route_path
        query = parse_query(request)
        query.pop(protocol.key_parameter or "", None)
        fingerprint = compute_digest(encode_document({path: [query, values]}, order="sorted"))
        return fingerprint, parser.parse_body(values)

    fingerprint, exchange = await read_body(request, parse_body)
    sink = _ExchangeSink(exchange, protocol, _get_ping_seconds(request))
    log = await streams.start_idempotent(
        require_caller(request),
        exchange.request,
        get_header(request, b"idempotency-key") or "",
        fingerprint,
        LogProducer(sink.start_generation, _get_protocol_name(protocol)),
    )
    with CancelOnDisconnect(request.scope, request.receive):
        head = await _wait_for_head(log)
        if head and head.is_streamed:
            return _build_stream_response(request, protocol, log, 0)
        await wait_for_end(log)
        # A retry at another replica must see that the key was released.
        await streams.store.wait_until_shared(log)
    trailer = read_trailer(log)
    if trailer and trailer.interruption:
        raise GatewayError.from_info(ErrorInfo.model_validate(trailer.interruption))
    assert head is not None
    headers = head.headers | {"x-stream-id": log.record.id}
    entries = get_body_entries(log)
    if sum(map(len, entries)) <= LARGE_EVENT_BYTES:
        return Response(join_frames(entries), head.status, headers)
    pieces = (join_frames([piece]) for entry in entries for piece in slice_bytes(entry))
    return PiecewiseJsonResponse(pieces, head.status, headers)


async def _resume_stream(
    request: Request, protocol: InboundProtocol, last_event_id: str
) -> Response:
    """Never starts a generation, and so does not read the body."""
    streams, frame_id = get_resumable_streams(request), parse_frame_id(last_event_id)
    if frame_id is None:
        raise build_stream_not_found_error()
    stream_id, cursor = frame_id
    log = await streams.find(stream_id, require_caller(request), None)
    head = read_head(log) if log.record.protocol == _get_protocol_name(protocol) else None
    if log.record.protocol != _get_protocol_name(protocol) or (head and not head.is_streamed):
        message = "`Last-Event-ID` is not from a stream of this route. Resume it where it started."
        raise GatewayError("invalid_request", message)
    streams.readers.admit_reader(log)
    return _build_stream_response(request, protocol, log, cursor.event_index)


async def _wait_for_head(log: StreamLog) -> ResponseHead | None:
    reader = log.open_reader()
    try:
        if not (await reader.read_batch()).entries:
            raise GatewayError.from_info(DRAINED_ERROR)
    finally:
        reader.close()
    return read_head(log)


def _build_stream_response(
    request: Request, protocol: InboundProtocol, log: StreamLog, last_index: int
) -> Response:
    encoder = StoredFrameEncoder(
        log,
        partial(_encode_interruption, protocol),
        has_ids=protocol.accepts_frame_ids(request),
        last_index=last_index,
    )
    if last_index and log.is_finished:
        batch = log.get_batch(encoder.first_index)
        if batch.is_last and not encoder.encode_batch(batch):
            return Response(status_code=204)
    response = EventStreamResponse(
        log.open_reader(encoder.first_index),
        encoder.encode_batch,
        log.record.id,
        _get_ping_seconds(request),
        encoder.encode_ping,
    )
    response.headers.update((read_head(log) or ResponseHead()).headers)
    return response


def _encode_interruption(protocol: InboundProtocol, error: ErrorInfo, body: bytes) -> bytes:
    """Needs only the stored `body`, so that every replica sends the same frames."""
    if protocol.encode_interruption:
        return protocol.encode_interruption(error)
    if protocol.passthrough is None:
        return encode_data_frame(protocol.encode_error(error)[1])
    frames = SSEParser(max_event_bytes=len(body) + 1).feed(body)
    first_frame, last_frame = (frames[0], frames[-1]) if frames else (None, None)
    return protocol.passthrough.encode_failure(error, first_frame, last_frame, False)


def _get_protocol_name(protocol: InboundProtocol) -> str:
    return protocol.routes[0].operation_id


def _get_ping_seconds(request: Request) -> float:
    return get_gateway(request).snapshot.settings.timeouts.ping


class _ExchangeSink(FrameSink):
    """Defers the response until its first content or ping, so that a failure can set the status."""

    __slots__ = ("_has_content", "_ping_seconds", "_ping_timer", "_protocol")

    def __init__(self, exchange: Exchange, protocol: InboundProtocol, ping_seconds: float) -> None:
        super().__init__(exchange, b"")
        self._protocol = protocol
        self._ping_seconds = ping_seconds
        self._ping_timer: asyncio.TimerHandle | None = None
        self._has_content = False

    def _on_events_buffered(self, events: list[Event]) -> None:
        exchange = self._exchange
        self._has_content = self._has_content or has_content(events)
        terminal = events[-1] if isinstance(events[-1], TerminalEvent) else None
        if not exchange.is_streamed:
            self._buffered_events = []
            if terminal:
                self._store_whole_response(terminal)
            return
        if self._ping_timer is None:
            self._schedule_ping()
        if terminal and not self._has_content and exchange.is_failure(terminal):
            self._store_whole_response(terminal)
        elif terminal or self._has_content:
            self._start_response()

    def _start_response(self) -> None:
        head = ResponseHead(headers=self._exchange.get_response_headers())
        self._head_entry = encode_entry(head)
        super()._start_response()

    def _append_events(self, events: list[Event]) -> None:
        self._has_content = self._has_content or has_content(events)
        super()._append_events(events)

    def _build_trailer(self, terminal: TerminalEvent) -> ResponseTrailer:
        return ResponseTrailer(not self._has_content and self._exchange.is_failure(terminal))

    def _finish_log(self, entries: Iterable[bytes], trailer: ResponseTrailer) -> None:
        if self._ping_timer:
            self._ping_timer.cancel()
        super()._finish_log(entries, trailer)

    def _store_whole_response(self, terminal: TerminalEvent) -> None:
        try:
            response = self._exchange.build_response(terminal)
        except GatewayError as error:
            response = self._protocol.build_error_response(error.info)
        head = ResponseHead(False, response.status_code, dict(response.headers))
        self._writer.append([encode_entry(head)])
        entries: Iterable[bytes]
        if isinstance(response, PiecewiseJsonResponse):
            entries = map(escape_line_feeds, response.pieces)
        else:
            entries = [escape_line_feeds(bytes(response.body))]
        self._finish_log(entries, self._build_trailer(terminal))

    def _schedule_ping(self) -> None:
        loop = asyncio.get_running_loop()
        self._ping_timer = loop.call_later(self._ping_seconds, self._store_ping)

    def _store_ping(self) -> None:
        self._schedule_ping()
        try:
            if self._buffered_events is not None:
                self._exchange.commit_status()
                self._start_response()
            # A ping event may have a sequence number. Each reader sends its own comments.
            elif b"data:" in (frames := self._exchange.encode_ping()):
                self._writer.append(split_frames(frames))
        except Exception as exception:
            self._end_with_internal_error(exception)
