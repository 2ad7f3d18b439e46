"""Counts a prompt's tokens: at the provider if the request is forwarded, else by estimate."""

import asyncio
from contextlib import closing, suppress
from typing import Final

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.exchange_parser import parse_exchange
from streamweir.api.compat.passthrough.rules import parse_json_object
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.api.compat.response_encoder import encode_json
from streamweir.api.dependencies import get_gateway, require_caller
from streamweir.api.responses import build_json_response
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.common.errors import GatewayError
from streamweir.common.offload import offload_if_large
from streamweir.gateway.gateway import Gateway
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.token_estimator import estimate_prompt_tokens
from streamweir.providers.transport import read_limited_body

_MAX_RESPONSE_BYTES: Final = 64 * 1024
_TIMEOUT_SECONDS: Final = 30


async def count_tokens(
    request: Request, protocol: InboundProtocol, route: ProtocolRoute
) -> Response:
    assert route.encode_token_count is not None
    gateway, caller = get_gateway(request), require_caller(request)
    body = (await parse_exchange(request, protocol, route)).request
    if protocol.passthrough and get_request_source(body):
        counted_request, target, prepared = await gateway.prepare_token_count(caller, body)
        if prepared:
            with CancelOnDisconnect(request.scope, request.receive):
                response = await _fetch_count(gateway, target, prepared, protocol, route)
            if response:
                return response
    else:
        gateway.snapshot.router.resolve_targets(body.model)
        counted_request = body
    token_count = await offload_if_large(estimate_prompt_tokens, counted_request)
    return build_json_response(encode_json(route.encode_token_count(token_count)))


async def _fetch_count(
    gateway: Gateway,
    target: Target,
    prepared: PreparedRequest,
    protocol: InboundProtocol,
    route: ProtocolRoute,
) -> Response | None:
    """Returns None if the provider returns no count, since an estimate suffices for an agent."""
    assert protocol.passthrough is not None
    assert route.encode_token_count is not None
    timeout_seconds = min(gateway.snapshot.settings.timeouts.first_content, _TIMEOUT_SECONDS)
    with suppress(GatewayError, TimeoutError):
        async with asyncio.timeout(timeout_seconds):
            upstream = await gateway.services.transport.open(target, prepared, lambda: None)
            with closing(upstream):
                content = await read_limited_body(upstream, _MAX_RESPONSE_BYTES, timeout_seconds)
        fields = parse_json_object(target.provider.redact(content.decode(errors="replace")))
        if upstream.status == 200 and route.encode_token_count(0).keys() <= fields.keys():
            headers = protocol.passthrough.select_response_headers(upstream.headers, target)
            warnings = {"warnings": prepared.warnings} if prepared.warnings else {}
            return build_json_response(encode_json(fields | warnings), 200, headers)
    return None
