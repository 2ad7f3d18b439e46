"""Routes of the inbound protocols: parse the request, stream as /v1/stream does, encode."""

from collections.abc import Iterable
from contextlib import closing

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.exchange import Exchange, has_content
from streamweir.api.compat.exchange_parser import parse_exchange
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.api.compat.resumable_exchange import is_resumable_request, serve_resumable_request
from streamweir.api.compat.token_count import count_tokens
from streamweir.api.dependencies import get_gateway, require_caller
from streamweir.api.direct_router import DirectRouter, Endpoint
from streamweir.api.openapi import describe_vendor_operation
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.common.coarse_timer import CoarseTimeout
from streamweir.gateway.event_queue import EventQueue
from streamweir.stream import Event
from streamweir.stream.events import TerminalEvent


def build_router(protocols: Iterable[InboundProtocol]) -> DirectRouter:
    router = DirectRouter()
    for protocol in protocols:
        for route in protocol.routes:
            router.post(
                route.path,
                name=route.operation_id,
                operation_id=route.operation_id,
                summary=route.summary,
                **describe_vendor_operation(
                    protocol.vendor, route.path, can_stream=route.is_generation
                ),
            )(_build_endpoint(protocol, route))
    return router


def _build_endpoint(protocol: InboundProtocol, route: ProtocolRoute) -> Endpoint:
    respond = _generate_response if route.encode_token_count is None else count_tokens

    async def handle_request(request: Request) -> Response:
        response = await respond(request, protocol, route)
        return protocol.adapt_response(request, response) if protocol.adapt_response else response

    return handle_request


async def _generate_response(
    request: Request, protocol: InboundProtocol, route: ProtocolRoute
) -> Response:
    gateway, caller = get_gateway(request), require_caller(request)
    if is_resumable_request(request):
        return await serve_resumable_request(request, protocol, route)
    exchange = await parse_exchange(request, protocol, route)
    context = await gateway.admit(caller, exchange.request)
    queue = gateway.stream(context)
    assert queue.generation is not None
    exchange.bind(context, queue.generation)
    if exchange.is_streamed:
        ping_interval = gateway.snapshot.settings.timeouts.ping
        return await _start_stream_response(request, queue, exchange, context.id, ping_interval)
    return exchange.build_response(await _wait_for_terminal_event(request, queue))


async def _wait_for_terminal_event(request: Request, queue: EventQueue) -> TerminalEvent:
    with closing(queue), CancelOnDisconnect(request.scope, request.receive):
        while True:
            last_event = (await queue.read_batch())[-1]
            if isinstance(last_event, TerminalEvent):
                return last_event


async def _start_stream_response(
    request: Request, queue: EventQueue, exchange: Exchange, stream_id: str, ping_interval: float
) -> Response:
    """Waits for the first content, so that an early failure can still set the HTTP status."""
    buffered: list[Event] = []
    try:
        with CancelOnDisconnect(request.scope, request.receive), CoarseTimeout(ping_interval):
            terminal = await _read_until_content(queue, buffered)
    except TimeoutError:
        exchange.commit_status()
    except BaseException:
        queue.close()
        raise
    else:
        if terminal and exchange.is_failure(terminal):
            return exchange.build_response(terminal)
    queue.unread(buffered)
    response = EventStreamResponse(
        queue, exchange.encode_frame_pieces, stream_id, ping_interval, exchange.encode_ping
    )
    for name, value in exchange.get_response_headers().items():
        response.raw_headers.append((name.encode(), value.encode()))
    return response


async def _read_until_content(queue: EventQueue, buffered: list[Event]) -> TerminalEvent | None:
    """Appends the events to `buffered`. Returns the terminal event if there was no content."""
    while True:
        events = await queue.read_batch()
        buffered += events
        if has_content(events):
            return None
        if isinstance(last_event := events[-1], TerminalEvent):
            return last_event
