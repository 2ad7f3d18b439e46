"""An admitted request, and the interfaces of the components that account for it."""

import os
from base64 import urlsafe_b64encode
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Final, Literal, Protocol

from msgspec import Struct

from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.transport import UpstreamResponse
from streamweir.settings.accounting import format_owner
from streamweir.stream import StreamRequest, Usage
from streamweir.stream.events import TerminalEvent

_ID_CHARS: Final = 22
_ID_BATCH_BYTES: Final = 4224
_unused_ids: Final[list[str]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unused_ids.clear)


def generate_id() -> str:
    """Like `secrets.token_urlsafe(16)`, with one system call for each 256 ids."""
    try:
        return _unused_ids.pop()
    except IndexError:
        text = urlsafe_b64encode(os.urandom(_ID_BATCH_BYTES)).decode()
    first_id, *other_ids = (text[i : i + _ID_CHARS] for i in range(0, len(text), _ID_CHARS))
    _unused_ids.extend(other_ids)
    return first_id


# Created for each request, and a struct is much cheaper to create than a dataclass.
class Caller(Struct, gc=False):
    """The authenticated client. `name` is its key's name, or empty if there is no key."""

    name: str = ""
    request_id: str = ""
    # The W3C `traceparent` header, which makes the request's span part of the caller's trace.
    traceparent: str = ""
    # Distinguishes a key from a deleted key of the same name. Empty for a key in the settings.
    key_id: str = ""
    # From the request's headers.
    user: str = ""
    tags: tuple[str, ...] = ()
    # From the protocol's own field in the request's body.
    body_user: str = ""
    # The HTTP request's method and path, and its response's status once that is sent.
    method: str = ""
    path: str = ""
    status: int | None = None
    # Whether the request log has an entry for this request, or will have one when it ends.
    is_logged: bool = False

    @property
    def owner(self) -> str:
        """The identity that streams and sessions belong to."""
        return format_owner(self.name, self.key_id)


class RequestObserver(Protocol):
    """Notified of attempts and of the end, never of deltas. It must not block or raise."""

    def on_attempt_end(self, target: Target, outcome: TerminalEvent, seconds: float) -> None:
        """`outcome` is the request's terminal event if no further attempt follows."""

    def on_request_end(self, terminal: TerminalEvent | None) -> None:
        """Called exactly once. `terminal` is None if the request was admitted but not started."""


class Account(RequestObserver, Protocol):
    """A request's access to its key's budget and to the ledger."""

    @property
    def needs_commit(self) -> bool:
        """Whether an ended attempt's usage survives a crash only after `wait_for_commit`."""

    async def wait_for_commit(self) -> None: ...

    async def reserve(
        self, request: StreamRequest, target: Target, prepared: PreparedRequest
    ) -> None:
        """Reserve budget for an attempt after the admitted one, or raise `GatewayError`."""

    def track_attempt(self, target: Target, estimate_usage: Callable[[], Usage]) -> None:
        """`estimate_usage` is polled until the attempt ends."""

    def record_response(self, response: UpstreamResponse | None) -> None:
        """Notes the provider's status and request id, just before `on_attempt_end`."""

    def fork(self) -> "Account":
        """Returns an account for concurrent attempts of the same request. It ends with this one."""


@dataclass(slots=True)
class RequestContext:
    snapshot: ConfigSnapshot
    caller: Caller
    request: StreamRequest
    targets: list[Target]
    # The request for `targets[0]`. A fallback's is prepared only when it is needed.
    prepared: PreparedRequest
    # True for one attempt of a session's run, which iterates over the attempts itself. The other
    # targets then serve only to hedge and to continue the response.
    is_single_attempt: bool = False
    id: str = field(default_factory=generate_id)
    observers: list[RequestObserver] = field(default_factory=list)
    account: Account | None = None
    # The value of OpenTelemetry's `gen_ai.operation.name`.
    operation: Literal["chat", "embeddings"] = "chat"

    def end(self, terminal: TerminalEvent | None) -> None:
        observers, self.observers, self.account = self.observers, [], None
        for observer in observers:
            observer.on_request_end(terminal)
