"""Answers a request that matches no route, in the client's protocol and with the nearest route."""

import asyncio
import re
from functools import cache
from typing import Final, NamedTuple
from urllib.parse import quote

from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat import PROTOCOLS, InboundProtocol, find_protocol
from streamweir.api.dependencies import REQUEST_STATE_KEY
from streamweir.api.responses import build_error_response
from streamweir.api.routes.registry import list_documented_routes
from streamweir.common.errors import GatewayError

_MAX_COMPARED_CHARS: Final = 256
# Below this similarity a path is not a variant of a route, so the protocol's main route is named.
_MIN_SIMILARITY: Final = 0.4
_EQUAL_DEPTH_BONUS: Final = 0.1
_NATIVE_ROUTE_PATH: Final = "/v1/stream"
_PARAMETER: Final = re.compile(r"\{[^}]*\}")
# OpenAI's resources that the gateway does not serve.
_OPENAI_PATH: Final = re.compile(
    r"/v1/(assistants|audio|batches|completions|containers|conversations|embeddings|files"
    r"|fine_tuning|images|moderations|realtime|threads|uploads|vector_stores|videos)(/|$)"
)


class _Route(NamedTuple):
    method: str
    path: str
    pattern: re.Pattern[str]
    trigrams: frozenset[str]
    protocol: InboundProtocol | None


async def handle_routing_error(request: Request, error: Exception) -> Response:
    """Handles the router's 404 and 405."""
    assert isinstance(error, HTTPException)
    if not _list_routes.cache_info().currsize:
        await asyncio.to_thread(_list_routes)
    path: str = request.scope[REQUEST_STATE_KEY].route_path
    prefix = quote(request.scope.get("root_path", "").rstrip("/"))
    protocol = find_protocol(path) or _detect_client_protocol(request, path)
    headers = {}
    # `POST models/MODEL:METHOD` with an unknown method matches only the route that gets a model.
    is_unknown_method = request.method == "POST" and ":" in path.rpartition("/")[2]
    status = 404 if is_unknown_method else error.status_code
    if status == 404:
        route = _find_nearest_route(request.method, path, protocol, is_unknown_method)
        protocol = protocol or route.protocol
        message = f"There is no such route. The nearest is {route.method} {prefix}{route.path}."
        info = GatewayError("not_found", message).info
    else:
        routes = [
            route
            for route in _list_routes()
            if route.pattern.match(path) and route.method != request.method
        ]
        message = f"This route does not allow {request.method}."
        headers = dict(error.headers or {})
        if not routes:
            message += f" Use {headers.get('allow', 'GET')}."
        else:
            # The router lists only the methods of the first route that matches.
            headers = {"allow": ", ".join(sorted({route.method for route in routes}))}
            choices = (f"{route.method} {prefix}{route.path}" for route in routes)
            message += f" Use {' or '.join(choices)}."
        info = GatewayError("invalid_request", message).info
    response = protocol.build_error_response(info) if protocol else build_error_response(info)
    response.status_code = status
    response.headers.update(headers)
    return response


def _detect_client_protocol(request: Request, path: str) -> InboundProtocol | None:
    """A vendor's SDK has its name in `User-Agent`, or in a header such as `anthropic-version`."""
    user_agent = request.headers.get("user-agent", "").lower().removeprefix("async")
    names = [user_agent, *request.headers.keys()]
    for protocol in PROTOCOLS:
        has_own_key_header = protocol.key_header not in ("authorization", "x-api-key")
        markers = (f"{protocol.vendor.lower()}/", f"{protocol.vendor.lower()}-")
        if any(name.startswith(markers) for name in names) or (
            has_own_key_header and protocol.key_header in names
        ):
            return protocol
    return find_protocol("/v1/chat/completions") if _OPENAI_PATH.match(path) else None


def _find_nearest_route(
    method: str, path: str, protocol: InboundProtocol | None, requires_same_method: bool
) -> _Route:
    """If the client's protocol is known, only its vendor's routes and the shared ones qualify."""
    # Gemini's `embedContent` has too little in common with the route that serves its purpose.
    path = "/v1/embeddings" if "embedcontent" in path.lower() else path
    trigrams = _build_trigrams(path[:_MAX_COMPARED_CHARS].lower())

    def rank_route(route: _Route) -> tuple[float, bool]:
        # An id in `path` lowers only the second ratio.
        shared_count = len(trigrams & route.trigrams)
        similarity = (shared_count / len(route.trigrams) + shared_count / len(trigrams)) / 2
        if route.path.count("/") == path.count("/"):
            similarity += _EQUAL_DEPTH_BONUS
        return similarity, route.method == method

    routes = [
        route for route in _list_routes() if route.method == method or not requires_same_method
    ]
    if protocol:
        routes = [
            route
            for route in routes
            if _is_shared(route) or (route.protocol and route.protocol.vendor == protocol.vendor)
        ]
    nearest = max(routes, key=rank_route)
    if rank_route(nearest)[0] >= _MIN_SIMILARITY:
        return nearest
    main_path = _normalize_path(protocol.routes[0].path) if protocol else _NATIVE_ROUTE_PATH
    return next(route for route in routes if (route.method, route.path) == ("POST", main_path))


def _is_shared(route: _Route) -> bool:
    return route.path in ("/v1/models", "/v1/models/{model}", "/v1/embeddings")


@cache
def _list_routes() -> list[_Route]:
    return [
        _Route(
            method,
            _normalize_path(route.path),
            route.path_regex,
            _build_trigrams(_PARAMETER.sub("\0", route.path).lower()),
            find_protocol(route.path),
        )
        for route in list_documented_routes()
        for method in sorted((route.methods or set()) - {"HEAD"})
    ]


def _normalize_path(path: str) -> str:
    return path.replace(":path}", "}")


def _build_trigrams(path: str) -> frozenset[str]:
    """Omits those that overlap a parameter, and the version, which nearly all routes share."""
    text = f"^{path.removeprefix('/v1/').removeprefix('/')}$"
    trigrams = (text[index : index + 3] for index in range(max(len(text) - 2, 1)))
    return frozenset(trigram for trigram in trigrams if "\0" not in trigram)
