"""Reads a compatible route's body, and translates it only if a target or a hook needs that."""

from functools import partial

from starlette.requests import Request

from streamweir.api.compat.exchange import Exchange
from streamweir.api.compat.passthrough.exchange import PassthroughExchange
from streamweir.api.compat.passthrough.rules import PassthroughRules
from streamweir.api.compat.passthrough.source import (
    ClientRequest,
    accepts_passthrough,
)
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.response_encoder import ResponseEncoder
from streamweir.api.dependencies import get_gateway, get_header, require_caller
from streamweir.api.request_parser import read_body
from streamweir.common.errors import GatewayError
from streamweir.gateway.state_grant import has_state_grant
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.passthrough_request import PassthroughRequest
from streamweir.providers.provider import Target
from streamweir.stream.wire import JsonObject


async def parse_exchange(
    request: Request, protocol: InboundProtocol, route: ProtocolRoute
) -> Exchange:
    return await read_body(request, ExchangeParser(request, protocol, route).parse_body)


class ExchangeParser:
    __slots__ = ("_gateway", "_protocol", "_request", "_route", "_snapshot")

    def __init__(self, request: Request, protocol: InboundProtocol, route: ProtocolRoute) -> None:
        self._request, self._protocol, self._route = request, protocol, route
        self._gateway = get_gateway(request)
        self._snapshot = self._gateway.snapshot

    def parse_body(self, body: JsonObject) -> Exchange:
        rules = self._protocol.passthrough
        return (rules and self._parse_for_passthrough(rules, body)) or self._translate_body(body)

    def _translate_body(self, body: JsonObject) -> Exchange:
        protocol, snapshot = self._protocol, self._snapshot
        builder = RequestBuilder(snapshot.router, snapshot.settings.limits)
        builder.signature_origins = self._gateway.signature_origins
        if protocol.parse_request_head:
            protocol.parse_request_head(self._request, body, builder)
        encoder, is_streamed = (self._route.parse_request or protocol.parse_request)(body, builder)
        return Exchange(builder.build(), encoder, is_streamed)

    def _translate_request(self, body: JsonObject) -> CompatRequest:
        return self._translate_body(body).request

    def _parse_for_passthrough(self, rules: PassthroughRules, body: JsonObject) -> Exchange | None:
        """Returns None if the body is translated for every target."""
        model, is_streamed = rules.read_target(self._request, body)
        snapshot = self._snapshot
        accepted = [accepts_passthrough(target, rules) for target in self._find_targets(model)]
        # A hook may select any model.
        if not any(accepted) and not (snapshot.before_request_hook and isinstance(model, str)):
            return None
        source = self._create_source(rules, body, model, is_streamed)
        if source.inspection.requires_translation or not isinstance(
            body.get("stream"), bool | None
        ):
            return None
        needs_messages = (
            source.inspection.prefers_translation
            or snapshot.before_request_hook
            or not all(accepted)
            or self._route.encode_token_count
            or (len(accepted) > 1 and snapshot.settings.models[model.strip()].weights)
        )
        translation = None
        try:
            translation = self._translate_body(body) if needs_messages else None
        except GatewayError as error:
            if error.info.code != "invalid_request" or not any(accepted):
                raise
            source.translation_error = str(error)
        if translation is None:
            request = source.build_untranslated_request(with_text=bool(needs_messages))
        elif source.inspection.prefers_translation:
            return translation
        else:
            request = PassthroughRequest.model_construct(**vars(translation.request), source=source)
        return PassthroughExchange(
            request,
            translation.encoder if translation else None,
            source.is_streamed,
            rules,
            source.signature_origins,
            partial(self._create_encoder, source),
            self._protocol.build_error_response,
        )

    def _find_targets(self, model: object) -> list[Target]:
        """Returns none for an invalid `model`, which translation or admission reports."""
        try:
            return self._snapshot.router.resolve_model(model) if isinstance(model, str) else []
        except GatewayError:
            return []

    def _create_source(
        self, rules: PassthroughRules, body: JsonObject, model: str, is_streamed: bool
    ) -> ClientRequest:
        request, route, key_name = self._request, self._route, require_caller(self._request).name
        return ClientRequest(
            rules=rules,
            body=body,
            headers=rules.select_headers(request),
            uses_alternate_key_header=get_header(request, rules.alternate_key_header.encode())
            is not None,
            model=model,
            is_streamed=is_streamed and route.is_generation,
            is_generation=route.is_generation,
            route_path=route.path,
            url_replacement=route.url_replacement,
            direct_url_replacement=rules.add_query(request, route.url_replacement),
            inspection=rules.inspect_body(body, has_state_grant(self._snapshot, key_name)),
            snapshot=self._snapshot,
            key_name=key_name,
            signature_origins=self._gateway.signature_origins,
            translate_body=self._translate_request,
        )

    def _create_encoder(self, source: ClientRequest) -> ResponseEncoder:
        """For a response that the gateway has to encode, although the request was forwarded."""
        rules = source.rules
        body = {rules.conversation_field: rules.placeholder_conversation}
        if rules.model_field:
            body[rules.model_field] = source.model
        try:
            exchange = self._translate_body(source.body | body)
        except GatewayError:
            exchange = self._translate_body(body)
        assert exchange.encoder is not None
        return exchange.encoder
