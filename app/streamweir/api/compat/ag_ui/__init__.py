"""AG-UI 1.0, the protocol between an agent and a front end."""

from typing import Final

from streamweir.api.compat.ag_ui.request import parse_run_input
from streamweir.api.compat.ag_ui.response import encode_ag_ui_error
from streamweir.api.compat.native_options import parse_query_options
from streamweir.api.compat.protocol import InboundProtocol, ProtocolRoute

PROTOCOL: Final = InboundProtocol(
    vendor="AG-UI",
    routes=(ProtocolRoute("/v1/ag-ui", "agUiRun", "An AG-UI run"),),
    path_prefixes=("/v1/ag-ui",),
    key_header="authorization",
    parse_request=parse_run_input,
    parse_request_head=parse_query_options,
    encode_error=encode_ag_ui_error,
)
