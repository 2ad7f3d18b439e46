"""The HTTP API, as an ASGI application."""

from typing import TYPE_CHECKING

__all__ = ["create_app"]

if TYPE_CHECKING:
    from streamweir.api.app import create_app
else:
    # The server imports FastAPI only for the first request that needs it.
    def __getattr__(name: str) -> object:
        if name != "create_app":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from streamweir.api.app import create_app

        return create_app
