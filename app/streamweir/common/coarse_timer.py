"""A timer for timeouts, which nearly always are cancelled and need not be exact.

Callbacks with close deadlines share one event loop timer, which takes 500 bytes and several
microseconds.
"""

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Final
from weakref import WeakKeyDictionary

from streamweir.common.errors import report_internal_error

# The callbacks of one deadline, as an ordered set. To cancel a callback, remove it.
TimerGroup = dict[Callable[[], None], None]

_groups_by_loop: Final = WeakKeyDictionary[asyncio.AbstractEventLoop, dict[int, TimerGroup]]()


def call_after(
    loop: asyncio.AbstractEventLoop, seconds: float, callback: Callable[[], None]
) -> TimerGroup:
    """Calls `callback` after `seconds`, and at most 2% or 100 ms later."""
    resolution_ms = 100 if seconds >= 5 else 10 if seconds >= 0.5 else 1
    deadline_ms = (int((loop.time() + seconds) * 1000) // resolution_ms + 1) * resolution_ms
    groups = _groups_by_loop.setdefault(loop, {})
    if (group := groups.get(deadline_ms)) is None:
        group = groups[deadline_ms] = {}
        loop.call_at(deadline_ms / 1000, _run_group, groups, deadline_ms, context=Context())
    group[callback] = None
    return group


class CoarseTimeout:
    """Like `asyncio.timeout`, with the precision and the cost of `call_after`."""

    __slots__ = ("_group", "_is_expired", "_seconds", "_task")

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._is_expired = False

    def __enter__(self) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._task, self._group = task, call_after(task.get_loop(), self._seconds, self._expire)

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._group.pop(self._expire, None)
        if self._is_expired and not self._task.uncancel() and error_type is asyncio.CancelledError:
            raise TimeoutError

    def _expire(self) -> None:
        self._is_expired = True
        self._task.cancel()


def _run_group(groups: dict[int, TimerGroup], deadline_ms: int) -> None:
    group = groups.pop(deadline_ms)
    # A callback may cancel another one of the group.
    while group:
        callback, _ = group.popitem()
        try:
            callback()
        except Exception as exception:
            report_internal_error(exception)
