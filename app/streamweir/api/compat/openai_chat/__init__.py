"""OpenAI's Chat Completions API."""

from typing import Final

from streamweir.api.compat.openai_chat.request import parse_chat_request
from streamweir.api.compat.openai_common import encode_openai_error
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute

PROTOCOL: Final = InboundProtocol(
    vendor="OpenAI",
    routes=(ProtocolRoute("/v1/chat/completions", "chatCompletions", "OpenAI's Chat Completions"),),
    path_prefixes=("/v1/chat/", "/v1/embeddings"),
    key_header="authorization",
    parse_request=parse_chat_request,
    encode_error=encode_openai_error,
)
