"""Bounds the memory that a worker's requests hold, and shares it among the keys.

A request is admitted while its key then holds at most a multiple of the memory that is still free.
So one key can use most of an idle gateway, busy keys converge on equal shares, and some memory is
always left for another key. Smaller requests have a higher multiple, so they pass when large ones
no longer do.
"""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any, Final

from streamweir.common.errors import ReplicaUnavailableError
from streamweir.common.offload import LARGE_BODY_BYTES, current_key_name, mark_large_body

_SMALL_BYTES: Final = 64 * 1024
_MEDIUM_BYTES: Final = 2 * 2**20
_HUGE_BYTES: Final = 32 * 2**20
# No reservation exceeds this part of the capacity, so an idle gateway admits any request.
_MAX_RESERVATION_FRACTION: Final = 0.6
_BYTES_PER_MESSAGE: Final = 1200
_MIN_RELEASED_BYTES: Final = 4096
_WAIT_SECONDS: Final = 5
# The server buffers up to 320 KB for each waiter, which is not counted.
_MAX_WAITERS: Final = 512
_WAKE_DELAY_SECONDS: Final = 0.01

_current_reservation: Final = ContextVar["MemoryReservation | None"]("reservation", default=None)


class RequestMemory:
    def __init__(self, capacity: int) -> None:
        self._free_bytes = capacity
        self._max_size = int(capacity * _MAX_RESERVATION_FRACTION)
        self._bytes_by_key = defaultdict[str, int](int)
        self._waiter_counts = Counter[str]()
        # The requested size of each waiting reservation, in order of arrival.
        self._waiters: dict[MemoryReservation, tuple[int, asyncio.Future[None]]] = {}
        self._is_wake_scheduled = False
        self._huge_count = 0
        self._huge_observers: list[Callable[[bool], None]] = []

    def observe_huge_requests(self, observer: Callable[[bool], None]) -> None:
        """`observer` is told whether any reservation exceeds 32 MiB, when one crosses that size."""
        self._huge_observers.append(observer)

    def create_reservation(self, key_name: str) -> "MemoryReservation":
        """Returns an empty reservation for the current request. The caller must release it."""
        reservation = MemoryReservation(self, key_name)
        _current_reservation.set(reservation)
        current_key_name.set(key_name)
        return reservation

    def try_resize(self, reservation: "MemoryReservation", size: int) -> bool:
        if size > self._max_size:
            size = self._max_size
        growth, key_name = size - reservation.size, reservation.key_name
        key_bytes = self._bytes_by_key[key_name] + growth
        if growth > 0:
            multiple = 16 if size <= _SMALL_BYTES else 4 if size <= _MEDIUM_BYTES else 2
            # An admitted request gets headroom, since its parsed size can exceed the estimate.
            multiple += reservation.is_admitted
            if key_bytes > multiple * (self._free_bytes - growth):
                return False
        elif self._waiters and growth and not self._is_wake_scheduled:
            self._is_wake_scheduled = True
            asyncio.get_running_loop().call_later(_WAKE_DELAY_SECONDS, self._wake_waiters)
        self._bytes_by_key[key_name] = key_bytes
        self._free_bytes -= growth
        if (size > _HUGE_BYTES) != (reservation.size > _HUGE_BYTES):
            self._update_huge_count(1 if growth > 0 else -1)
        reservation.size = size
        return True

    async def wait_for_memory(self, reservation: "MemoryReservation", size: int) -> None:
        """Returns once `reservation` has `size`, or at the timeout."""
        key_name = reservation.key_name
        if self._waiter_counts[key_name] >= _MAX_WAITERS - len(self._waiters):
            return
        granted = asyncio.get_running_loop().create_future()
        self._waiters[reservation] = size, granted
        self._waiter_counts[key_name] += 1
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(granted, _WAIT_SECONDS)
        finally:
            del self._waiters[reservation]
            self._waiter_counts[key_name] -= 1

    def _update_huge_count(self, change: int) -> None:
        self._huge_count += change
        for observer in self._huge_observers:
            observer(self._huge_count > 0)

    def _wake_waiters(self) -> None:
        self._is_wake_scheduled = False
        for reservation, (size, granted) in self._waiters.items():
            if not granted.done() and self.try_resize(reservation, size):
                granted.set_result(None)


class MemoryReservation:
    """The memory of one request."""

    __slots__ = ("_holder_count", "_memory", "encoded_bytes", "is_admitted", "key_name", "size")

    def __init__(self, memory: RequestMemory, key_name: str) -> None:
        self.key_name = key_name
        self.size = 0
        self.is_admitted = False
        # The part of `size` that is freed once the provider has received the request.
        self.encoded_bytes = 0
        self._memory = memory
        self._holder_count = 1

    async def acquire(self, size: int) -> None:
        """Sets the first size. Only a request that holds nothing waits, so none can deadlock."""
        if not self._memory.try_resize(self, size):
            await self._memory.wait_for_memory(self, size)
            self.resize(size)
        self.is_admitted = True

    def resize(self, size: int) -> None:
        if not self._memory.try_resize(self, size):
            raise ReplicaUnavailableError(
                "The gateway has no memory free for this request (limits.request_memory_bytes). "
                "Try again shortly."
            )

    def shrink(self, freed_bytes: int) -> None:
        """`freed_bytes` is an estimate, so a part of the size always remains."""
        self.resize(max(self.size - freed_bytes, self.size // 4))

    def retain(self, task: "asyncio.Task[Any]") -> None:
        self._holder_count += 1
        task.add_done_callback(self.release)

    def release(self, _: object = None) -> None:
        self._holder_count -= 1
        if not self._holder_count:
            self.encoded_bytes = 0
            self._memory.try_resize(self, 0)


def estimate_body_memory(length: int) -> int:
    """The strings and the provider's encoded body. A large body is encoded through a copy."""
    return length * (2 if length < LARGE_BODY_BYTES else 3)


def retain_request_memory(task: "asyncio.Task[Any]") -> MemoryReservation | None:
    """Keeps the current request's memory reserved until `task`, which holds its objects, ends."""
    if reservation := _current_reservation.get():
        reservation.retain(task)
    return reservation


def reserve_stored_history(byte_count: int, message_count: int) -> None:
    """Counts the history that the current request has loaded as part of it, or raises a 503."""
    if byte_count >= LARGE_BODY_BYTES:
        mark_large_body(byte_count)
    # An empty reservation is an earlier request's, inherited through the connection's context.
    if (reservation := _current_reservation.get()) and reservation.size:
        history_memory = estimate_body_memory(byte_count) + message_count * _BYTES_PER_MESSAGE
        reservation.resize(reservation.size + history_memory)


def release_encoded_body() -> None:
    """Tells the current request's reservation that the provider's encoded body has been freed."""
    reservation = _current_reservation.get()
    if reservation and reservation.encoded_bytes >= _MIN_RELEASED_BYTES:
        reservation.shrink(reservation.encoded_bytes)
        reservation.encoded_bytes = 0
