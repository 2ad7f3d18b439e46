"""The description of an inbound protocol: a vendor API that the gateway serves for any model."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.passthrough.rules import PassthroughRules
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.response_encoder import (
    ResponseEncoder,
    build_sdk_error_headers,
    encode_json,
)
from streamweir.api.responses import build_json_response
from streamweir.providers.provider import UrlReplacement
from streamweir.stream import ErrorInfo
from streamweir.stream.wire import JsonObject

# Fills the builder from the body. Returns the response encoder and whether to stream.
RequestParser = Callable[[JsonObject, RequestBuilder], tuple[ResponseEncoder, bool]]


class ProtocolRoute(NamedTuple):
    """A POST route and its OpenAPI entry."""

    # Relative to the mount point. It may contain `{parameters}`.
    path: str
    operation_id: str
    summary: str
    # If set, the route counts the prompt's tokens. This encodes the gateway's estimate.
    encode_token_count: Callable[[int], JsonObject] | None = None
    # Replaces the protocol's `parse_request`.
    parse_request: RequestParser | None = None
    # For passthrough: the provider's endpoint, if it is not the streaming one.
    url_replacement: UrlReplacement | None = None

    @property
    def is_generation(self) -> bool:
        """Whether the body is the protocol's ordinary request for a response."""
        return self.encode_token_count is None and self.parse_request is None


@dataclass(frozen=True, kw_only=True)
class InboundProtocol:
    vendor: str
    routes: tuple[ProtocolRoute, ...]
    # Unrouted paths with these prefixes also belong to the protocol, so a 404 is in its format.
    path_prefixes: tuple[str, ...] = ()
    # The lowercase name of the header in which the vendor's SDKs send the API key.
    key_header: str
    # A query parameter that may carry the key instead.
    key_parameter: str | None = None
    # Native routes that the vendor's SDKs also call, with `key_header` or `key_parameter`.
    shared_path_prefixes: tuple[str, ...] = ()
    parse_request: RequestParser
    # Reads headers and path parameters into the body or the builder, before `parse_request`.
    parse_request_head: Callable[[Request, JsonObject, RequestBuilder], None] | None = None
    # Changes the framing of a successful response, whether translated, forwarded or replayed.
    adapt_response: Callable[[Request, Response], Response] | None = None
    # Returns the HTTP status and the response body.
    encode_error: Callable[[ErrorInfo], tuple[int, JsonObject]]
    # If set, a provider of this protocol's own API gets the request without translation.
    passthrough: PassthroughRules | None = None
    # Ends a resumable stream whose owner is lost. By default `passthrough` or `encode_error` does.
    encode_interruption: Callable[[ErrorInfo], bytes] | None = None
    # Whether the client of a resumable stream tolerates `id:` lines and comments.
    accepts_frame_ids: Callable[[Request], bool] = lambda _: True

    def build_error_response(self, error: ErrorInfo) -> Response:
        status, body = self.encode_error(error)
        return build_json_response(encode_json(body), status, build_sdk_error_headers(error))
