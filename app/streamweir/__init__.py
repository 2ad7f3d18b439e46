"""A gateway that streams any model's response in one event format."""

from typing import TYPE_CHECKING

__version__ = "0.2.0"
__all__ = ["Runtime", "open_runtime"]

if TYPE_CHECKING:
    from streamweir.runtime import Runtime, open_runtime
else:
    # Lazy, so that importing `streamweir.stream` or `streamweir.client` loads no server code.
    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from streamweir import runtime

        return getattr(runtime, name)
