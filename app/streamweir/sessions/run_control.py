"""Delivers stop and `steer` requests to a run."""

import asyncio
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.stream import ErrorInfo

T = TypeVar("T")


class RunControl:
    """A request interrupts a model call, a tool call or a backoff delay, but never a commit."""

    def __init__(self) -> None:
        self.stop_error: ErrorInfo | None = None
        # The queue position of the newest known `steer` prompt.
        self.steer_position = 0
        self._listener: Callable[[], object] | None = None

    def stop(self, error: ErrorInfo) -> None:
        if self.stop_error is None:
            self.stop_error = error
            self._notify_listener()

    def steer(self, position: int) -> None:
        if position > self.steer_position:
            self.steer_position = position
            self._notify_listener()

    def raise_if_stopped(self) -> None:
        if self.stop_error:
            raise GatewayError.from_info(self.stop_error)

    @contextmanager
    def register_listener(self, listener: Callable[[], object]) -> Iterator[None]:
        self._listener = listener
        try:
            listener()
            yield
        finally:
            self._listener = None

    async def run_cancellable(self, coroutine: Coroutine[Any, Any, T]) -> T:
        """Await `coroutine`. If the run is stopped, cancel it and raise `GatewayError`."""
        task = asyncio.create_task(coroutine)
        try:
            with self.register_listener(partial(self._cancel_if_stopped, task)):
                return await task
        except asyncio.CancelledError:
            self.raise_if_stopped()
            raise
        finally:
            # Break the cycle from the task to its exception's traceback, and so to this frame.
            del task

    async def sleep(self, seconds: float) -> None:
        await self.run_cancellable(asyncio.sleep(seconds))

    def _cancel_if_stopped(self, task: asyncio.Task[Any]) -> None:
        if self.stop_error:
            task.cancel()

    def _notify_listener(self) -> None:
        if self._listener:
            self._listener()
