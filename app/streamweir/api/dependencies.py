"""Gives routes access to the runtime and to the authenticated caller."""

from typing import Final

from msgspec import Struct
from starlette.requests import Request

from streamweir.common.errors import GatewayError
from streamweir.common.request_memory import MemoryReservation
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.request_context import Caller
from streamweir.gateway.resumable import ResumableStreams
from streamweir.runtime import Runtime

MISSING_KEY_MESSAGE: Final = "Send a key, as `Authorization: Bearer KEY` or `x-api-key: KEY`."
ADMIN_PREFIX: Final = "/admin"
# A key of the ASGI scope itself. `scope["state"]` belongs to the application that mounts this one.
REQUEST_STATE_KEY: Final = "streamweir.request_state"


class RequestState(Struct):
    """The gateway's only entry in the scope of an HTTP request. `RequestDispatcher` creates it."""

    runtime: Runtime
    # The path relative to the scope's `root_path`.
    route_path: str
    caller: Caller | None = None
    reservation: MemoryReservation | None = None
    # The server applies `timeouts.request_body` only while this is true.
    is_awaiting_body: bool = False
    has_admin_access: bool = False
    # For the request log: the name of a known key that was refused, such as an expired one.
    refused_key_name: str = ""


def get_header(request: Request, name: bytes) -> str | None:
    """Like `request.headers.get`, which raises internally and is slow for an absent header."""
    for header_name, value in request.scope["headers"]:
        if header_name == name:
            return str(value, "latin-1")
    return None


def get_runtime(request: Request) -> Runtime:
    state: RequestState = request.scope[REQUEST_STATE_KEY]
    return state.runtime


def get_gateway(request: Request) -> Gateway:
    state: RequestState = request.scope[REQUEST_STATE_KEY]
    return state.runtime.gateway


def get_resumable_streams(request: Request) -> ResumableStreams:
    return get_runtime(request).resumable_streams


def get_optional_caller(request: Request) -> Caller | None:
    """Returns None for a request that has a stream token instead of an API key."""
    state: RequestState = request.scope[REQUEST_STATE_KEY]
    return state.caller


def require_caller(request: Request) -> Caller:
    state: RequestState = request.scope[REQUEST_STATE_KEY]
    if state.caller is None:
        raise GatewayError("authentication", MISSING_KEY_MESSAGE)
    return state.caller
