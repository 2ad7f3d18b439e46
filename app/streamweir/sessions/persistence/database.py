"""Transactions on the session tables. On SQLite, concurrent writes share one commit."""

import asyncio
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Final, NamedTuple, TypeVar

from streamweir.storage.database.engine import Database

if TYPE_CHECKING:
    from sqlalchemy import Connection

    from streamweir.sessions.persistence.tables import SessionTables

T = TypeVar("T")
TransactionFunction = Callable[["SessionTables"], T]

_MAX_BATCH_SIZE: Final = 256
# After a shared commit more writes are likely, so the next batch waits for them.
_BATCH_INTERVAL_SECONDS: Final = 0.01


class SessionRow(NamedTuple):
    """A row of `sessions`. The timestamps are in microseconds."""

    id: str
    created_at: int
    updated_at: int
    entry_count: int
    # The index of the last checkpoint entry, or 0 if there is none.
    context_start_index: int
    last_queue_position: int
    run_id: str | None
    holder: str | None
    is_leased: bool | None
    state: bytes


class SessionSetup(NamedTuple):
    """A row of `session_setups`: the parts of a session that are large and rarely change."""

    options: bytes
    files: bytes


def get_time_microseconds() -> int:
    return time.time_ns() // 1000


class SessionDatabase:
    """Each `function` runs in a worker thread. An exception from it rolls back its writes."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._pending_writes: list[tuple[TransactionFunction[Any], asyncio.Future[Any]]] = []
        self._writer_task: asyncio.Task[None] | None = None

    async def read(self, function: TransactionFunction[T]) -> T:
        return await self._database.read(partial(_call_with_tables, function))

    async def write(self, function: TransactionFunction[T]) -> T:
        # PostgreSQL runs writers concurrently, and batches that lock many rows could deadlock.
        if (await self._database.ensure_engine()).dialect.name != "sqlite":
            return await self._database.write(partial(_call_with_tables, function))
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending_writes.append((function, future))
        if self._writer_task is None or self._writer_task.done():
            self._writer_task = asyncio.create_task(self._commit_pending_writes())
        return await future

    async def close(self) -> None:
        """Wait for the pending writes to be committed."""
        if self._writer_task:
            await self._writer_task

    async def _commit_pending_writes(self) -> None:
        while self._pending_writes:
            functions, futures = zip(*self._pending_writes[:_MAX_BATCH_SIZE], strict=True)
            del self._pending_writes[:_MAX_BATCH_SIZE]
            try:
                outcomes = await self._database.write(partial(_run_batch, functions))
            except Exception as error:
                outcomes = [error] * len(functions)
            for future, outcome in zip(futures, outcomes, strict=True):
                if not future.done():
                    is_error = isinstance(outcome, Exception)
                    (future.set_exception if is_error else future.set_result)(outcome)
            if 1 < len(functions) + len(self._pending_writes) < _MAX_BATCH_SIZE:
                await asyncio.sleep(_BATCH_INTERVAL_SECONDS)


def _call_with_tables(function: TransactionFunction[T], connection: "Connection") -> T:
    # Imported here, in the worker thread, because SQLAlchemy is slow to import.
    from streamweir.sessions.persistence.tables import SessionTables

    return function(SessionTables(connection))


def _run_batch(
    functions: Sequence[TransactionFunction[Any]], connection: "Connection"
) -> list[Any]:
    """Return each function's result or exception. A database error fails the whole batch."""
    from sqlalchemy.exc import DBAPIError

    if len(functions) == 1:
        return [_call_with_tables(functions[0], connection)]
    outcomes = []
    for function in functions:
        # `begin_nested` compiles its statements on every call. The commit releases all savepoints.
        connection.exec_driver_sql("SAVEPOINT batch_item")
        try:
            outcomes.append(_call_with_tables(function, connection))
        except DBAPIError:
            raise
        except Exception as error:
            connection.exec_driver_sql("ROLLBACK TO batch_item")
            outcomes.append(error)
    return outcomes
