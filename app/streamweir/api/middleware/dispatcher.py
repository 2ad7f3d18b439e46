"""The entry point of every HTTP request: request id, authentication, routing and cleanup."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import compile_path
from starlette.types import ASGIApp, Receive, Scope, Send

from streamweir.api.attribution import TAGS_HEADER, USER_HEADER, apply_attribution_headers
from streamweir.api.dependencies import ADMIN_PREFIX, REQUEST_STATE_KEY, RequestState
from streamweir.api.direct_router import DirectRouter, Endpoint
from streamweir.api.middleware.authentication import Authenticator, UnknownKeyError
from streamweir.api.middleware.error_handler import get_sent_error, send_error_response
from streamweir.api.middleware.request_id import (
    REQUEST_ID_HEADER,
    RequestIdSender,
    resolve_request_id,
)
from streamweir.gateway.request_context import Caller
from streamweir.runtime import Runtime

# nginx's status for a client that disconnected before the response.
_CLIENT_CLOSED_STATUS: Final = 499
_MAX_LOGGED_PATH_CHARS: Final = 256


class RequestDispatcher:
    """Calls the endpoints of `direct_routers` itself, and passes all other requests to `app`.

    Each write of a stream resumes every coroutine above it. So these steps share one coroutine,
    and the streaming routes bypass FastAPI's layers, which they do not use.
    """

    def __init__(
        self, app: ASGIApp, runtime: Runtime, direct_routers: Iterable[DirectRouter]
    ) -> None:
        self._app = app
        self._runtime = runtime
        self._authenticator = Authenticator(runtime.snapshot)
        routes = [route for router in direct_routers for route in router.routes]
        self._endpoints = {
            (route.method, route.path): route.endpoint for route in routes if "{" not in route.path
        }
        self._parameterized_routes = [
            (compile_path(route.path)[0], route) for route in routes if "{" in route.path
        ]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        path, headers = get_route_path(scope), dict(scope["headers"])
        request_id = resolve_request_id(headers.get(REQUEST_ID_HEADER))
        sender = RequestIdSender(send, request_id, self._runtime.metrics)
        state = scope[REQUEST_STATE_KEY] = RequestState(self._runtime, path)
        try:
            try:
                key_name = self._get_authenticator().authenticate_request(scope, path, headers)
            except UnknownKeyError:
                # Causes no query, so a flood of invalid keys does not reach the database.
                await self._runtime.key_follower.wait_for_poll()
                key_name = self._get_authenticator().authenticate_request(scope, path, headers)
            if key_name is not None:
                traceparent = headers.get(b"traceparent", b"").decode("latin-1")
                key_id = self._authenticator.snapshot.keys.ids_by_name.get(key_name, "")
                state.caller = Caller(key_name, request_id.decode(), traceparent, key_id)
                sender.caller = caller = state.caller
                caller.method, caller.path = scope["method"], path[:_MAX_LOGGED_PATH_CHARS]
                if USER_HEADER in headers or TAGS_HEADER in headers:
                    apply_attribution_headers(caller, scope["headers"])
            del headers
            endpoint = self._endpoints.get((scope["method"], path))
            if endpoint is None:
                endpoint = self._match_parameterized_route(scope, path)
            app = await endpoint(Request(scope, receive)) if endpoint else self._app
            await app(scope, receive, sender)
        except Exception as error:
            await send_error_response(error, scope, receive, sender)
        finally:
            if state.reservation:
                state.reservation.release()
        if sender.status is None:
            if state.caller:
                state.caller.status = _CLIENT_CLOSED_STATUS
            # The client disconnected. A host's `BaseHTTPMiddleware` raises if there is no response.
            with suppress(OSError):
                await Response(status_code=_CLIENT_CLOSED_STATUS)(scope, receive, send)
        elif sender.status >= 400 and not _is_probe(scope, path, sender.status):
            caller = state.caller or Caller(
                state.refused_key_name,
                request_id=request_id.decode(),
                method=scope["method"],
                path=path[:_MAX_LOGGED_PATH_CHARS],
                status=sender.status,
            )
            if not caller.is_logged:
                self._runtime.reporter.record_refusal(caller, get_sent_error(scope, sender.status))

    def _get_authenticator(self) -> Authenticator:
        if (snapshot := self._runtime.gateway.snapshot) is not self._authenticator.snapshot:
            self._authenticator = Authenticator(snapshot)
        return self._authenticator

    def _match_parameterized_route(self, scope: Scope, path: str) -> Endpoint | None:
        for pattern, route in self._parameterized_routes:
            if route.method == scope["method"] and (match := pattern.match(path)):
                scope["path_params"] = scope.get("path_params", {}) | match.groupdict()
                return route.endpoint
        return None


def _is_probe(scope: Scope, path: str, status: int) -> bool:
    """These errors are answers, not refusals. The console asks whether it needs the admin key."""
    if status == 401 and path.startswith(f"{ADMIN_PREFIX}/"):
        return dict(scope["headers"]).keys().isdisjoint((b"authorization", b"x-api-key"))
    return status == 503 and path == "/readyz"


def get_route_path(scope: Scope) -> str:
    """Returns the path relative to `root_path`.

    It must equal the path that Starlette's router matches, because the access rules use it.
    """
    path: str = scope["path"]
    root_path = scope.get("root_path")
    if root_path and f"{path}/".startswith(f"{root_path}/"):
        return path[len(root_path) :]
    return path
