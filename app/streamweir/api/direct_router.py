"""Declares the routes that `RequestDispatcher` calls itself, without importing FastAPI."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response

# It reads its path parameters from the `Request`, as strings.
Endpoint = Callable[[Request], Awaitable[Response]]
_Decorator = Callable[[Endpoint], Endpoint]


class DirectRoute(NamedTuple):
    method: str
    path: str
    endpoint: Endpoint
    # Arguments of FastAPI's `add_api_route`, for the OpenAPI document.
    options: dict[str, Any]


class DirectRouter:
    """The decorators take FastAPI's arguments. `tags` and `responses` apply to every route."""

    def __init__(self, **defaults: Any) -> None:
        self.routes: list[DirectRoute] = []
        self._defaults = defaults

    def get(self, path: str, **options: Any) -> _Decorator:
        return partial(self.add_route, "GET", path, **options)

    def post(self, path: str, **options: Any) -> _Decorator:
        return partial(self.add_route, "POST", path, **options)

    def delete(self, path: str, **options: Any) -> _Decorator:
        return partial(self.add_route, "DELETE", path, **options)

    def add_route(self, method: str, path: str, endpoint: Endpoint, **options: Any) -> Endpoint:
        responses = self._defaults.get("responses", {}) | options.get("responses", {})
        options = self._defaults | options | {"responses": responses}
        self.routes.append(DirectRoute(method, path, endpoint, options))
        return endpoint
