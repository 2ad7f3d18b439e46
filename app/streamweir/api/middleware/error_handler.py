"""Converts exceptions to HTTP error responses, in the error format of the request's path."""

from collections.abc import Mapping
from http.client import responses
from typing import Final

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from streamweir.api.compat import find_protocol
from streamweir.api.dependencies import REQUEST_STATE_KEY, RequestState
from streamweir.api.responses import build_error_response, build_failover_response
from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.stream import ErrorCode, ErrorInfo

_SENT_ERROR_KEY: Final = "streamweir.sent_error"
_CODE_BY_STATUS: Final[Mapping[int, ErrorCode]] = {404: "not_found", 429: "rate_limit"}


class ErrorHandlerMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            await send_error_response(error, scope, receive, send)


async def send_error_response(error: Exception, scope: Scope, receive: Receive, send: Send) -> None:
    if isinstance(error, ClientDisconnect):
        return
    if isinstance(error, GatewayError):
        # A frame of the traceback may refer to `error`, which would put the request in a cycle.
        error.__traceback__ = None
    else:
        error = report_internal_error(error)
    scope[_SENT_ERROR_KEY] = error.info
    response = build_failover_response(scope, error) or _format_error(scope, error.info)
    await response(scope, receive, send)


def get_sent_error(scope: Scope, status: int) -> ErrorInfo:
    """Returns the error of a response with `status`, also if a route built that response itself."""
    error: ErrorInfo | None = scope.get(_SENT_ERROR_KEY)
    if error is None:
        code = _CODE_BY_STATUS.get(status, "invalid_request" if status < 500 else "unavailable")
        error = GatewayError(code, f"{responses.get(status, 'Error')}.").info
    return error


def _format_error(scope: Scope, error: ErrorInfo) -> Response:
    state: RequestState = scope[REQUEST_STATE_KEY]
    protocol = find_protocol(state.route_path)
    return protocol.build_error_response(error) if protocol else build_error_response(error)
