"""Polls the database for key changes on a thread, so that no request queries it."""

import asyncio
import logging
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from streamweir.common.errors import report_internal_error
from streamweir.storage.keys.records import KeyChangeReader, KeyChanges

_POLL_INTERVAL_SECONDS: Final = 0.25
_WAIT_TIMEOUT_SECONDS: Final = 1
# A thread that blocks on the database server is not joined after this timeout.
_JOIN_TIMEOUT_SECONDS: Final = 0.25
_logger = logging.getLogger("streamweir")


class KeyFollower:
    """Calls `on_changes` on the event loop. While the database is unavailable, nothing changes."""

    def __init__(self, reader: KeyChangeReader, on_changes: Callable[[KeyChanges], None]) -> None:
        self._reader = reader
        self._on_changes = on_changes
        self._loop = asyncio.get_running_loop()
        self._is_closed = self._is_failing = False
        self._wakeup = threading.Event()
        self._lock = threading.Lock()
        # Set after the next poll that starts. None if nothing waits for it.
        self._next_poll_event: asyncio.Event | None = None
        self._thread = threading.Thread(target=self._run_polls, name="keys", daemon=True)
        self._thread.start()

    async def wait_for_poll(self, *, is_urgent: bool = False) -> None:
        """Returns when all earlier commits are applied, or after `_WAIT_TIMEOUT_SECONDS`."""
        with self._lock:
            event = self._next_poll_event = self._next_poll_event or asyncio.Event()
        if is_urgent:
            self._wakeup.set()
        with suppress(TimeoutError):
            async with asyncio.timeout(_WAIT_TIMEOUT_SECONDS):
                await event.wait()

    def close(self) -> None:
        self._is_closed = True
        self._wakeup.set()
        self._thread.join(_JOIN_TIMEOUT_SECONDS)

    def _run_polls(self) -> None:
        while True:
            self._wakeup.wait(_POLL_INTERVAL_SECONDS)
            self._wakeup.clear()
            if self._is_closed:
                break
            with self._lock:
                event, self._next_poll_event = self._next_poll_event, None
            if (changes := self._read_changes()) or event:
                # `RuntimeError` means that the loop was closed during the read.
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._finish_poll, changes, event)
        self._reader.close()

    def _read_changes(self) -> KeyChanges | None:
        was_failing, self._is_failing = self._is_failing, True
        try:
            changes = self._reader.read_changes()
        except Exception as error:
            if was_failing:
                return None
            if not isinstance(error, self._reader.error_types):
                report_internal_error(error)
            _logger.warning("Key changes cannot be read from the database. The known keys stay.")
            return None
        self._is_failing = False
        return changes

    def _finish_poll(self, changes: KeyChanges | None, event: asyncio.Event | None) -> None:
        if changes and not self._is_closed:
            self._on_changes(changes)
        if event:
            event.set()
