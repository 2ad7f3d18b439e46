"""Cancels a route's work when its client disconnects, even while there is nothing to write."""

import asyncio
from collections.abc import Callable
from types import TracebackType
from typing import Final

from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope

# The scope key of a `DisconnectNotifier`. Only the gateway's own server provides one.
DISCONNECT_NOTIFIER_KEY: Final = "streamweir.disconnect_notifier"


class DisconnectNotifier:
    """Reports the end of a connection by callback, which saves a task per request."""

    __slots__ = ("callback", "is_connected")

    def __init__(self) -> None:
        self.callback: Callable[[], None] | None = None
        self.is_connected = True

    def notify_disconnect(self) -> None:
        self.is_connected = False
        if self.callback:
            self.callback()


class CancelOnDisconnect:
    """Interrupts its block with `ClientDisconnect`. Enter it after the body has been read."""

    def __init__(self, scope: Scope, receive: Receive) -> None:
        self._receive = receive
        self._notifier: DisconnectNotifier | None = scope.get(DISCONNECT_NOTIFIER_KEY)
        self._receive_task: asyncio.Task[None] | None = None
        self._is_disconnected = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task = task
        if self._notifier and self._notifier.is_connected:
            self._notifier.callback = self._cancel_task
        else:
            self._receive_task = task.get_loop().create_task(self._wait_for_disconnect())

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if self._receive_task:
            self._receive_task.cancel()
            # The cancelled task's traceback will refer to `self`, which would form a cycle.
            self._receive_task = None
        elif self._notifier:
            self._notifier.callback = None
        is_only_cancellation = self._is_disconnected and not self._task.uncancel()
        if is_only_cancellation and error_type is asyncio.CancelledError:
            raise ClientDisconnect

    async def _wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._cancel_task()

    def _cancel_task(self) -> None:
        self._is_disconnected = True
        self._task.cancel()
