"""The list of all routers. FastAPI gets each one at the first request that may need it."""

import asyncio
from functools import cache
from importlib import import_module
from typing import Final

from fastapi import APIRouter, FastAPI
from fastapi.routing import APIRoute
from starlette.datastructures import URLPath
from starlette.routing import BaseRoute, Match, NoMatchFound
from starlette.types import Receive, Scope, Send

from streamweir.api.direct_router import DirectRouter

# Each module has a `router`. The OpenAPI document has this order.
_MODULE_NAMES: Final = (
    "routes.streams",
    "routes.sessions",
    "routes.account",
    "compat",
    "routes.embeddings",
    "routes.monitoring",
    "routes.admin",
    "routes.static_files",
    "routes.openapi_document",
)
# The fastest to import and the most used come first. A direct router is needed only for HEAD.
_LOAD_ORDER: Final = (
    "routes.static_files",
    "routes.account",
    "routes.monitoring",
    "routes.embeddings",
    "routes.admin",
    "routes.sessions",
    "routes.openapi_document",
    "routes.streams",
    "compat",
)


def list_documented_routes() -> list[APIRoute]:
    """Blocking, because it imports every router."""
    routes = [route for name in _MODULE_NAMES for route in _import_router(name).routes]
    return [route for route in routes if isinstance(route, APIRoute) and route.include_in_schema]


def include_routers(app: FastAPI) -> None:
    app.router.routes.append(_RouterLoader(app))


@cache
def _import_router(name: str) -> APIRouter:
    """Blocking."""
    router: APIRouter | DirectRouter = import_module(f"streamweir.api.{name}").router
    if isinstance(router, APIRouter):
        return router
    api_router = APIRouter()
    for method, path, endpoint, options in router.routes:
        api_router.add_api_route(path, endpoint, methods=[method], **options)
    return api_router


class _RouterLoader(BaseRoute):
    """Matches a request that no earlier route matches, adds the next router, and routes again."""

    def __init__(self, app: FastAPI) -> None:
        self._app = app
        self._pending_names = list(_LOAD_ORDER)
        # It precedes the routes that the owner of `app` adds later.
        self._loaded_routers = APIRouter()
        app.include_router(self._loaded_routers)

    def matches(self, scope: Scope) -> tuple[Match, Scope]:
        is_match = self._pending_names and scope["type"] == "http"
        return Match.FULL if is_match else Match.NONE, {}

    def url_path_for(self, name: str, /, **path_params: object) -> URLPath:
        raise NoMatchFound(name, path_params)

    async def handle(self, scope: Scope, receive: Receive, send: Send) -> None:
        name = self._pending_names[0]
        router = await asyncio.to_thread(_import_router, name)
        # A concurrent request may have added it.
        if name in self._pending_names:
            self._pending_names.remove(name)
            self._loaded_routers.include_router(router)
        await self._app.router(scope, receive, send)
