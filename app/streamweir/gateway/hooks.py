"""The operator's hook functions: imports and calls them. A hook that fails rejects its input."""

import asyncio
import importlib
import importlib.util
import inspect
import logging
import queue
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, Final, NamedTuple, TypeVar

from anyio import CapacityLimiter, to_thread

from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.settings.sessions import Hooks

T = TypeVar("T")

_MAX_THREADS: Final = 32
_MAX_QUEUED_EVENTS: Final = 10_000
_log = logging.getLogger("streamweir")


class Refusal(Exception):
    """Raised by a hook to reject its input. The text is shown to the caller, or to the model."""


class HookContext(NamedTuple):
    """`key` is the key's name, and empty on a gateway without keys."""

    key: str
    session_id: str | None = None


def import_function(reference: str) -> Callable[..., Any]:
    """Import `module:name` or `path/to/file.py:name`. Any import error propagates."""
    location, _, name = reference.rpartition(":")
    if not location:
        raise ValueError("write it as module:name or path/to/file.py:name")
    function: Callable[..., Any] = getattr(_import_module(location), name)
    if not callable(function):
        raise TypeError(f"{name} is not a function")
    return function


@cache
def _import_module(location: str) -> ModuleType:
    if not location.endswith(".py"):
        # Only during the import, since a runtime must not change the host program's `sys.path`.
        sys.path.append(directory := str(Path.cwd()))
        try:
            return importlib.import_module(location)
        finally:
            del sys.path[-1 - sys.path[::-1].index(directory)]
    # A unique module name, so that a file called hooks.py or json.py shadows no other module.
    name = f"streamweir_hooks_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, Path(location).expanduser())
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


class Hook:
    """A function that may replace or reject a value. A synchronous one runs in a thread."""

    def __init__(self, name: str, function: Callable[..., Any], timeout: float) -> None:
        self._name = name
        self._function = function
        self._timeout = timeout
        self._thread_limiter = CapacityLimiter(_MAX_THREADS)

    @classmethod
    def from_settings(cls, name: str, settings: Hooks) -> "Hook | None":
        reference = getattr(settings, name)
        return cls(name, import_function(reference), settings.timeout) if reference else None

    async def invoke(self, result_type: type[T], *arguments: Any) -> T | None:
        """Return the replacement, or None for no change. Other outcomes raise `GatewayError`."""
        try:
            async with asyncio.timeout(self._timeout):
                result = await self._call_function(arguments)
            if result is None or isinstance(result, result_type):
                return result
            cause = f"returned neither None nor a {result_type.__name__}"
        except Refusal as refusal:
            raise GatewayError("permission", str(refusal) or "The operator refused it.") from None
        except TimeoutError:
            cause = f"timed out after {self._timeout:g} s (hooks.timeout)"
        except Exception as exception:
            report_internal_error(exception)
            cause = "failed"
        _log.warning("The %s hook %s.", self._name, cause)
        message = f"The gateway's `{self._name}` hook {cause}."
        raise GatewayError("unavailable", message, retryable=False)

    async def _call_function(self, arguments: tuple[Any, ...]) -> Any:
        if inspect.iscoroutinefunction(self._function):
            return await self._function(*arguments)
        result = await to_thread.run_sync(
            self._function, *arguments, abandon_on_cancel=True, limiter=self._thread_limiter
        )
        return await result if inspect.isawaitable(result) else result


class EventHookWorker:
    """Calls `on_event` in order on its own thread. Events are dropped while the queue is full."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._queue: queue.Queue[tuple[Any, ...] | None] = queue.Queue(_MAX_QUEUED_EVENTS)
        self._has_dropped = self._is_closed = False
        self._thread = threading.Thread(target=self._run_worker, name="on_event", daemon=True)
        self._thread.start()

    def close(self) -> None:
        """Stop the thread once it has handled the queued events. Does not wait for it."""
        self._is_closed = True
        with suppress(queue.Full):
            self._queue.put_nowait(None)

    def join(self, timeout: float) -> None:
        """Block until the thread has stopped after `close`, for at most `timeout` seconds."""
        self._thread.join(timeout)

    def submit(self, *arguments: Any) -> None:
        try:
            self._queue.put_nowait(arguments)
        except queue.Full:
            if not self._has_dropped:
                _log.warning("The on_event hook is too slow, so events are dropped.")
            self._has_dropped = True

    def _run_worker(self) -> None:
        loop, has_failed = asyncio.new_event_loop(), False
        while not (self._is_closed and self._queue.empty()) and (arguments := self._queue.get()):
            try:
                if inspect.isawaitable(result := self._function(*arguments)):
                    loop.run_until_complete(result)
            except Exception as exception:
                # Logged only once, since a broken hook would fail for every delta.
                if not has_failed:
                    report_internal_error(exception)
                has_failed = True
        loop.close()
