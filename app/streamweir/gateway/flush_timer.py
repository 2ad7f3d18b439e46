"""The timer that all of a worker's streams share for their flushes."""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Final

from streamweir.common.errors import report_internal_error

# The number of scheduled flushes from which a worker counts as busy.
BUSY_FLUSH_COUNT: Final = 32


class FlushTimer:
    """Runs the callbacks of one tick from a single event loop timer."""

    __slots__ = ("_callback_count", "_callbacks_by_tick", "_context", "is_busy", "loop")

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        # Updated at the start of each tick.
        self.is_busy = False
        self._callback_count = 0
        # A tick would otherwise keep the context variables of the request that scheduled it.
        self._context = Context()
        self._callbacks_by_tick: dict[int, list[Callable[[float], None]]] = {}

    def call_at(
        self, deadline: float, callback: Callable[[float], None], resolution_ms: int = 1
    ) -> None:
        """Calls `callback(now)` at `deadline`, rounded down to a multiple of `resolution_ms`."""
        tick = int(deadline * 1000 + 0.5) // resolution_ms * resolution_ms
        callbacks = self._callbacks_by_tick.get(tick)
        if callbacks is None:
            callbacks = self._callbacks_by_tick[tick] = []
            self.loop.call_at(tick / 1000, self._run_callbacks, tick, context=self._context)
        callbacks.append(callback)
        self._callback_count += 1

    def _run_callbacks(self, tick: int) -> None:
        # An event loop timer may fire slightly early.
        now = max(self.loop.time(), tick / 1000)
        callbacks = self._callbacks_by_tick.pop(tick)
        self.is_busy = self._callback_count >= BUSY_FLUSH_COUNT
        self._callback_count -= len(callbacks)
        for callback in callbacks:
            try:
                callback(now)
            except Exception as exception:
                # The remaining callbacks belong to other streams.
                report_internal_error(exception)
