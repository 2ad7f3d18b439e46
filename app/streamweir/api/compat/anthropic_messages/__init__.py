"""Anthropic's Messages API."""

from typing import Final

from streamweir.api.compat.anthropic_messages.errors import encode_anthropic_error
from streamweir.api.compat.anthropic_messages.passthrough import MessagesPassthroughRules
from streamweir.api.compat.anthropic_messages.request import (
    parse_beta_header,
    parse_messages_request,
)
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute
from streamweir.providers.provider import UrlReplacement

PROTOCOL: Final = InboundProtocol(
    vendor="Anthropic",
    routes=(
        ProtocolRoute("/v1/messages", "messages", "Anthropic's Messages"),
        ProtocolRoute(
            "/v1/messages/count_tokens",
            "countTokens",
            "Anthropic's token count",
            encode_token_count=lambda token_count: {"input_tokens": token_count},
            url_replacement=UrlReplacement("/messages", "/messages/count_tokens"),
        ),
    ),
    path_prefixes=("/v1/messages",),
    key_header="x-api-key",
    parse_request=parse_messages_request,
    parse_request_head=parse_beta_header,
    encode_error=encode_anthropic_error,
    passthrough=MessagesPassthroughRules(),
)
