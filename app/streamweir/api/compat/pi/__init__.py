"""The protocol of `streamProxy`, with which the pi agent calls models through a server."""

from typing import Final

from streamweir.api.compat.pi.request import parse_model_name, parse_pi_request
from streamweir.api.compat.pi.response import encode_pi_error, encode_pi_interruption
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute

PROTOCOL: Final = InboundProtocol(
    vendor="pi",
    routes=(ProtocolRoute("/api/stream", "piStream", "pi's streamProxy"),),
    path_prefixes=("/api/stream",),
    key_header="authorization",
    parse_request=parse_pi_request,
    parse_request_head=parse_model_name,
    encode_error=encode_pi_error,
    encode_interruption=encode_pi_interruption,
)
