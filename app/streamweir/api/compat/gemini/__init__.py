"""Gemini's generateContent API."""

from typing import Final

from starlette.requests import Request

from streamweir.api.compat.gemini.json_array import adapt_stream_response, is_sse_requested
from streamweir.api.compat.gemini.passthrough import STREAM_METHOD, GeminiPassthroughRules
from streamweir.api.compat.gemini.request import parse_generate_content_request, parse_model_path
from streamweir.api.compat.gemini.response import encode_gemini_error
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.providers.provider import UrlReplacement


def _build_routes(version: str, suffix: str) -> tuple[ProtocolRoute, ...]:
    """`suffix` makes the operation ids unique."""
    prefix = f"/{version}/models/{{model:path}}"
    return (
        ProtocolRoute(
            f"{prefix}:generateContent",
            f"generateContent{suffix}",
            "Gemini's generateContent",
            url_replacement=UrlReplacement(STREAM_METHOD, ":generateContent"),
        ),
        ProtocolRoute(
            f"{prefix}:streamGenerateContent",
            f"streamGenerateContent{suffix}",
            "Gemini's streamGenerateContent",
        ),
        ProtocolRoute(
            f"{prefix}:countTokens",
            f"countContentTokens{suffix}",
            "Gemini's token count",
            encode_token_count=lambda token_count: {"totalTokens": token_count},
            url_replacement=UrlReplacement(STREAM_METHOD, ":countTokens"),
        ),
    )


def _accepts_frame_ids(request: Request) -> bool:
    """Google's SDKs, which send this header, fail on an `id:` line or drop its frame."""
    return is_sse_requested(request) and "x-goog-api-client" not in request.headers


PROTOCOL: Final = InboundProtocol(
    vendor="Gemini",
    routes=(*_build_routes("v1beta", "Beta"), *_build_routes("v1", "")),
    path_prefixes=("/v1beta/", "/v1alpha/"),
    shared_path_prefixes=("/v1/models",),
    key_header="x-goog-api-key",
    key_parameter="key",
    parse_request=parse_generate_content_request,
    parse_request_head=parse_model_path,
    adapt_response=adapt_stream_response,
    accepts_frame_ids=_accepts_frame_ids,
    encode_error=encode_gemini_error,
    passthrough=GeminiPassthroughRules(),
)
