"""Valkey clients, and background tasks that survive an outage.

Import this module only when `valkey_url` is set, because `redis` is slow to import.
"""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any, Final

from redis import RedisError
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.connection import AbstractConnection

from streamweir.common.errors import report_internal_error
from streamweir.settings import Settings

# Raised when Valkey is unreachable, times out or rejects a command.
VALKEY_ERRORS: Final = (RedisError, OSError)
TIMEOUT_SECONDS: Final = 3
_MAX_CONNECTIONS: Final = 16
_RETRY_INTERVAL_SECONDS: Final = 0.25


def create_client(settings: Settings) -> Redis:
    """The client connects lazily and reconnects after an error. It never retries a command."""
    assert settings.valkey_url is not None
    pool = BlockingConnectionPool.from_url(
        settings.valkey_url.get_secret_value(),
        max_connections=_MAX_CONNECTIONS,
        timeout=TIMEOUT_SECONDS,
        socket_timeout=TIMEOUT_SECONDS,
        socket_connect_timeout=TIMEOUT_SECONDS,
        protocol=2,
    )
    return Redis.from_pool(pool)


def create_dedicated_connection(settings: Settings) -> AbstractConnection:
    """Create an unpooled connection that connects lazily. The caller must enforce timeouts."""
    pool = create_client(settings).connection_pool
    connection: AbstractConnection = pool.make_connection()  # type: ignore[no-untyped-call]
    connection.socket_timeout = None
    return connection


async def reset_connections(client: Redis, error: Exception) -> None:
    """After a failover, also close connections in use: they lead to the demoted primary."""
    is_demoted = "read only replica" in str(error)
    with suppress(*VALKEY_ERRORS):
        await client.connection_pool.disconnect(inuse_connections=is_demoted)


class TaskSupervisor:
    """Runs background tasks that use Valkey and must survive its outages."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()
        self.is_closed = False

    def run_forever(self, step: Callable[[], Awaitable[None]]) -> None:
        self._start_task(self._repeat_step(step))

    def run_once(self, work: Awaitable[object]) -> None:
        """Run `work` without retries. Use it only for work whose loss is harmless or detected."""
        self._start_task(_try_await(work))

    async def close(self) -> None:
        self.is_closed = True
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    def _start_task(self, work: Coroutine[Any, Any, object]) -> None:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    async def _repeat_step(self, step: Callable[[], Awaitable[None]]) -> None:
        # Not `while True`: on Python 3.11 the client library can swallow a cancellation.
        while not self.is_closed:
            if not await _try_await(step()):
                await asyncio.sleep(_RETRY_INTERVAL_SECONDS)


async def _try_await(work: Awaitable[object]) -> bool:
    try:
        await work
    except VALKEY_ERRORS:
        return False
    except Exception as error:
        report_internal_error(error)
        return False
    return True
