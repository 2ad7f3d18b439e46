"""The layers in front of FastAPI, which serve streams, probes and metrics without it."""

from typing import Final

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from streamweir.api import compat
from streamweir.api.middleware.dispatcher import RequestDispatcher
from streamweir.api.routes import monitoring, streams
from streamweir.common.deferred_imports import import_in_thread
from streamweir.runtime import Runtime

_DIRECT_ROUTERS: Final = (streams.router, compat.router, monitoring.router)
_EXPOSED_HEADERS: Final = (
    "request-id",
    "retry-after",
    "x-request-id",
    "x-should-retry",
    "x-stream-id",
    "x-streamweir-request-id",
    "x-vercel-ai-ui-message-stream",
)


def add_outer_layers(app: ASGIApp, runtime: Runtime) -> ASGIApp:
    """From the outside in: CORS, `RequestDispatcher`, `app`."""
    app = RequestDispatcher(app, runtime, _DIRECT_ROUTERS)
    if origins := runtime.snapshot.settings.cors_origins:
        app = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=["GET", "POST", "PATCH", "DELETE"],
            allow_headers=["*"],
            expose_headers=_EXPOSED_HEADERS,
        )
    return app


def create_deferred_app(runtime: Runtime) -> ASGIApp:
    """Responds as `create_app` does, but imports FastAPI at the first request that needs it."""
    loaded: tuple[ASGIApp, ASGIApp] | None = None

    async def call_fastapi(scope: Scope, receive: Receive, send: Send) -> None:
        nonlocal loaded
        module = await import_in_thread("streamweir.api.app")
        if loaded is None:
            app = module.create_app(runtime)
            loaded = app, app.build_inner_layers()
        scope["app"], inner_layers = loaded
        await inner_layers(scope, receive, send)

    return add_outer_layers(call_fastapi, runtime)
