"""The registry of inbound protocols: vendor APIs translated to and from the native event stream."""

import re
from typing import Final

from starlette.routing import compile_path

from streamweir.api.compat import (
    ag_ui,
    anthropic_messages,
    gemini,
    openai_chat,
    openai_responses,
    pi,
)
from streamweir.api.compat.ai_sdk_ui.routes import router as ui_chat_router
from streamweir.api.compat.protocol import InboundProtocol
from streamweir.api.compat.routes import build_router

__all__ = [
    "PROTOCOLS",
    "InboundProtocol",
    "find_key_protocol",
    "find_protocol",
    "find_route_protocol",
    "router",
]

PROTOCOLS: Final = (
    openai_chat.PROTOCOL,
    openai_responses.PROTOCOL,
    anthropic_messages.PROTOCOL,
    gemini.PROTOCOL,
    ag_ui.PROTOCOL,
    pi.PROTOCOL,
)

router: Final = build_router(PROTOCOLS)
# `useChat` has routes of its own, because it finds a stream by chat id. Its errors are native.
router.routes += ui_chat_router.routes

_PROTOCOLS_BY_PATH: Final = {
    route.path: protocol for protocol in PROTOCOLS for route in protocol.routes
}
_PATH_PATTERNS: Final[list[tuple[re.Pattern[str], InboundProtocol]]] = [
    (compile_path(path)[0], protocol)
    for path, protocol in _PROTOCOLS_BY_PATH.items()
    if "{" in path
]


def find_route_protocol(path: str) -> InboundProtocol | None:
    """Returns the protocol that has a route at `path` (relative to the mount point), or None."""
    if protocol := _PROTOCOLS_BY_PATH.get(path):
        return protocol
    for pattern, protocol in _PATH_PATTERNS:
        if pattern.match(path):
            return protocol
    return None


def find_protocol(path: str) -> InboundProtocol | None:
    """Like `find_route_protocol`, but a protocol also owns the paths with its prefixes."""
    if protocol := find_route_protocol(path):
        return protocol
    for protocol in PROTOCOLS:
        if path.startswith(protocol.path_prefixes):
            return protocol
    return None


def find_key_protocol(path: str) -> InboundProtocol | None:
    """Returns the protocol whose way of sending a key is also accepted at `path`, or None."""
    sharing = (entry for entry in PROTOCOLS if path.startswith(entry.shared_path_prefixes))
    return find_protocol(path) or next(sharing, None)
