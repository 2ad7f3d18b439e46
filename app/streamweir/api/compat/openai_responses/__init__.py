"""OpenAI's Responses API."""

from typing import Final

from streamweir.api.compat.openai_common import encode_openai_error
from streamweir.api.compat.openai_responses.passthrough import ResponsesPassthroughRules
from streamweir.api.compat.openai_responses.request import (
    parse_compact_request,
    parse_responses_request,
)
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.providers.provider import UrlReplacement

PROTOCOL: Final = InboundProtocol(
    vendor="OpenAI",
    routes=(
        ProtocolRoute("/v1/responses", "responses", "OpenAI's Responses"),
        ProtocolRoute(
            "/v1/responses/compact",
            "compactResponse",
            "OpenAI's compaction",
            parse_request=parse_compact_request,
            url_replacement=UrlReplacement("/responses", "/responses/compact"),
        ),
        ProtocolRoute(
            "/v1/responses/input_tokens",
            "countInputTokens",
            "OpenAI's token count",
            encode_token_count=lambda token_count: {
                "object": "response.input_tokens",
                "input_tokens": token_count,
            },
            url_replacement=UrlReplacement("/responses", "/responses/input_tokens"),
        ),
    ),
    path_prefixes=("/v1/responses",),
    key_header="authorization",
    parse_request=parse_responses_request,
    encode_error=encode_openai_error,
    passthrough=ResponsesPassthroughRules(),
)
