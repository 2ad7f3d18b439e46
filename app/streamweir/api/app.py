"""Builds the ASGI application that serves a `Runtime`."""

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.types import ASGIApp

from streamweir import __version__
from streamweir.api.middleware.error_handler import ErrorHandlerMiddleware
from streamweir.api.outer_layers import add_outer_layers
from streamweir.api.routes.parameters import handle_validation_error
from streamweir.api.routes.registry import include_routers
from streamweir.api.routes.unknown_routes import handle_routing_error
from streamweir.runtime import Runtime


def create_app(runtime: Runtime) -> FastAPI:
    """Returns an application to serve, or to mount under a prefix, on the event loop of `runtime`.

    It has no lifespan: the caller closes `runtime`. Middleware from `add_middleware` wraps every
    route and runs before authentication.
    """
    app = _GatewayApp(
        title="streamweir",
        version=__version__,
        openapi_url=None,
        # A redirect would make a client send its body again, or drop it.
        redirect_slashes=False,
        # FastAPI's spans and logs would contain query strings and exception messages.
        telemetry={"tracing": False, "metrics": False, "logs": False},
        exception_handlers={
            HTTPException: handle_routing_error,
            RequestValidationError: handle_validation_error,
        },
    )
    app.runtime = runtime
    include_routers(app)
    return app


class _GatewayApp(FastAPI):
    runtime: Runtime

    def build_inner_layers(self) -> ASGIApp:
        """FastAPI's own layers and the routes."""
        user_middleware = self.user_middleware
        # Inside `ServerErrorMiddleware`, which would respond to any exception with a plain 500.
        self.user_middleware = [Middleware(ErrorHandlerMiddleware)]
        try:
            return super().build_middleware_stack()
        finally:
            self.user_middleware = user_middleware

    def build_middleware_stack(self) -> ASGIApp:
        app = add_outer_layers(self.build_inner_layers(), self.runtime)
        for middleware in reversed(self.user_middleware):
            app = middleware.cls(app, *middleware.args, **middleware.kwargs)
        return app
