"""Transactions on SQLite or PostgreSQL. They run in threads, so none blocks the event loop."""

import asyncio
import logging
import threading
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import Future
from contextlib import asynccontextmanager, closing
from functools import partial
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Final, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.settings import Settings
from streamweir.storage.database.drivers import (
    Driver,
    SQLite,
    create_driver,
    describe_driver_error,
    get_driver_error,
)
from streamweir.storage.database.preparation import prepare_database
from streamweir.storage.database.sql import SqlConnection

if TYPE_CHECKING:
    from sqlalchemy import Connection, Engine

T = TypeVar("T")

_MAX_CONNECTIONS: Final = 8
_TRANSACTION_TIMEOUT_SECONDS: Final = 30
# Idle threads exit at once. A thread that hangs on the server is left behind after this time.
_JOIN_TIMEOUT_SECONDS: Final = 0.25
_logger = logging.getLogger("streamweir")


class _DaemonThreadPool:
    """Unlike `ThreadPoolExecutor`, does not block process exit while a database server hangs."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Future[Any], Callable[[], Any]] | None] = SimpleQueue()
        self._threads: list[threading.Thread] = []
        self._is_closed = False

    async def run(self, job: Callable[[], T]) -> T:
        """Cancellation does not interrupt a job that has started."""
        if self._is_closed:
            raise _report_outage("the runtime is closed")
        future: Future[T] = Future()
        self._jobs.put((future, job))
        if len(self._threads) < _MAX_CONNECTIONS:
            self._threads.append(
                threading.Thread(target=self._run_jobs, name="database", daemon=True)
            )
            self._threads[-1].start()
        return await asyncio.wrap_future(future)

    def close(self) -> None:
        self._is_closed = True
        for _ in self._threads:
            self._jobs.put(None)
        deadline = time.monotonic() + _JOIN_TIMEOUT_SECONDS
        for thread in self._threads:
            thread.join(deadline - time.monotonic())

    def _run_jobs(self) -> None:
        while item := self._jobs.get():
            future, job = item
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(job())
                except BaseException as error:
                    future.set_exception(error)
            # An idle thread must not keep the last job's data alive.
            del item, future, job


class Database:
    """`work` is a plain function of a connection, and runs in a thread.

    An outage raises `GatewayError` with the code `unavailable`. After one, or a cancellation,
    the transaction may still have been committed. Whatever `work` raises rolls it back.
    """

    def __init__(self, driver: Driver) -> None:
        # True if the database is on this machine's disk, like the usage journal.
        self.is_local = isinstance(driver, SQLite)
        self.journal_directory = driver.journal_directory
        self._driver = driver
        self._thread_pool = _DaemonThreadPool()
        self._engine_lock = asyncio.Lock()
        self._engine: Engine | None = None

    async def write(self, work: "Callable[[Connection], T]") -> T:
        """SQLite serializes writers. On PostgreSQL, `work` must lock the rows that it relies on."""
        return await self._run_transaction(work, self._driver.begin_write_sql)

    async def read(self, work: "Callable[[Connection], T]") -> T:
        """`work` reads one snapshot and does not wait for writers."""
        return await self._run_transaction(work, self._driver.begin_read_sql)

    async def write_sql(self, work: Callable[[SqlConnection], T]) -> T:
        """Like `write`, but does not import SQLAlchemy for a SQLite file."""
        return await self._run_sql_transaction(work, self._driver.begin_write_sql)

    async def read_sql(self, work: Callable[[SqlConnection], T]) -> T:
        """Like `read`, but does not import SQLAlchemy for a SQLite file."""
        return await self._run_sql_transaction(work, self._driver.begin_read_sql)

    async def ensure_engine(self) -> "Engine":
        """The first call imports SQLAlchemy."""
        async with self._engine_lock:
            self._engine = self._engine or await self._thread_pool.run(self._create_engine)
        return self._engine

    async def close(self) -> None:
        async with self._engine_lock:
            if self._engine:
                self._engine.dispose()
            self._thread_pool.close()

    async def _run_transaction(self, work: "Callable[[Connection], T]", begin_sql: str | None) -> T:
        engine = await self.ensure_engine()
        return await self._run_job(partial(_execute_transaction, engine, work, begin_sql))

    async def _run_sql_transaction(
        self, work: Callable[[SqlConnection], T], begin_sql: str | None
    ) -> T:
        if isinstance(self._driver, SQLite) and begin_sql:
            job = partial(_execute_sqlite_transaction, self._driver, work, begin_sql)
            return await self._run_job(job)
        # A connection to a server is expensive, so it comes from SQLAlchemy's pool.
        return await self._run_transaction(
            lambda db: work(SqlConnection(db.connection.driver_connection)), begin_sql
        )

    async def _run_job(self, job: Callable[[], T]) -> T:
        def run_job() -> T:
            try:
                return job()
            except Exception as error:
                driver, cause = self._driver, get_driver_error(error)
                if isinstance(cause, driver.error_types) and not isinstance(
                    cause, driver.value_error_types
                ):
                    raise _report_outage(describe_driver_error(cause)) from None
                raise

        try:
            async with asyncio.timeout(_TRANSACTION_TIMEOUT_SECONDS):
                return await self._thread_pool.run(run_job)
        except TimeoutError:
            raise _report_outage(f"no response in {_TRANSACTION_TIMEOUT_SECONDS} s") from None

    def _create_engine(self) -> "Engine":
        from sqlalchemy import QueuePool, create_engine

        return create_engine(
            f"{self._driver.dialect}://",
            creator=self._driver.connect,
            poolclass=QueuePool,
            pool_size=_MAX_CONNECTIONS,
            max_overflow=0,
            pool_pre_ping=True,
            hide_parameters=True,
        )


def _execute_sqlite_transaction(
    driver: SQLite, work: Callable[[SqlConnection], T], begin_sql: str
) -> T:
    with closing(driver.connect()) as connection, connection:
        connection.execute(begin_sql)
        return work(SqlConnection(connection))


def _execute_transaction(
    engine: "Engine", work: "Callable[[Connection], T]", begin_sql: str | None
) -> T:
    with engine.begin() as connection:
        if begin_sql:
            connection.exec_driver_sql(begin_sql)
        return work(connection)


def _report_outage(cause: str) -> GatewayError:
    _logger.warning("The database is unavailable: %s", cause)
    return GatewayError(
        "unavailable", "The gateway's database is unavailable. Its log has the cause."
    )


@asynccontextmanager
async def open_database(settings: Settings) -> AsyncIterator[Database]:
    """Raises `ConfigError` for a database that cannot be used."""
    driver = create_driver(settings)
    await asyncio.to_thread(prepare_database, driver)
    database = Database(driver)
    try:
        if not database.is_local:
            # Otherwise the first response would wait for the import, to commit its usage.
            await database.ensure_engine()
        yield database
    finally:
        await database.close()
