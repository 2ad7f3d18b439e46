"""Usage by key, day, model, user and tags: counted in memory, journaled, and written once a second.

Each process writes its running totals to rows of its own. So a write can be repeated without
counting twice, an outage needs no queue, and replicas never wait for each other's rows.
"""

import asyncio
import json
import logging
import math
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from datetime import date
from typing import Final

from streamweir.accounting.attribution import (
    NO_ATTRIBUTION,
    OVERFLOW_NAME,
    Attribution,
    NameLimiter,
)
from streamweir.accounting.ledger_statements import select_spending, select_usage, upsert_rows
from streamweir.accounting.peer_spending import PeerSpending, Spending
from streamweir.accounting.usage_journal import UsageJournal, delete_files
from streamweir.accounting.usage_rollup_task import run_rollup_loop
from streamweir.accounting.usage_totals import (
    WRITER_ID_CHARS,
    LedgerRow,
    UsageCounters,
    get_month_start,
    to_epoch_day,
)
from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.common.tasks import cancel_tasks
from streamweir.storage.database.engine import Database

_WRITE_INTERVAL_SECONDS: Final = 1
_READ_INTERVAL_SECONDS: Final = 4
# The delay after a commit that several responses shared, so that a busy process commits less often.
_GROUP_COMMIT_DELAY_SECONDS: Final = 0.02
# How long usage may exist only in this process before the database counts as unwritable.
_MAX_UNSAVED_SECONDS: Final = 2
# A live process replaces its journal sooner than this, unless it cannot write the database.
_STALE_JOURNAL_SECONDS: Final = 2
_CLOSE_TIMEOUT_SECONDS: Final = 5
_LOCK_TIMEOUT_SECONDS: Final = 15
# The maximum number of combinations of a model, a user and tags, for one key on one day.
_MAX_ROWS: Final = 25_000
_OVERFLOW_ATTRIBUTION: Final = Attribution(OVERFLOW_NAME, (OVERFLOW_NAME,))
_log = logging.getLogger("streamweir")

# A row's day, key name, model and writer.
_RowKey = tuple[int, str, str, str]
# The rows of one key and day, by model and attribution.
_DailyRows = dict[tuple[str, Attribution], LedgerRow]


class Ledger:
    def __init__(self, database: Database, follows_spending: bool) -> None:
        self.writer_id = secrets.token_hex(WRITER_ID_CHARS // 2)
        # Whether `get_peer_spending` has been loaded from the database.
        self.is_loaded = False
        self.database = database
        self._journal = UsageJournal(database.journal_directory, self.writer_id)
        self._follows_spending = follows_spending
        self._rows: dict[tuple[int, str], tuple[_DailyRows, NameLimiter]] = {}
        # Nanodollars by key name and epoch day, for the current month.
        self._own_spending: dict[str, dict[int, int]] = {}
        self._pruned_day = 0
        self._version = 0
        self._unjournaled: dict[_RowKey, LedgerRow] = {}
        self._unwritten: dict[_RowKey, LedgerRow] = {}
        # The monotonic time of the oldest change that the database does not have.
        self._unwritten_since = math.inf
        self._has_write_failed = False
        # Futures that wait for the next write, and for the write in progress (None if there is
        # none).
        self._commit_waiters: list[asyncio.Future[None]] = []
        self._active_waiters: list[asyncio.Future[None]] | None = None
        self._peer_spending = PeerSpending(self._read_peer_spending)
        self._write_requested = asyncio.Event()
        self._sync_lock = asyncio.Lock()
        self._tasks = [
            asyncio.create_task(self._run_sync_loop()),
            asyncio.create_task(run_rollup_loop(database)),
        ]

    @property
    def needs_commit(self) -> bool:
        """Whether usage is safe only once the database has it.

        A journal beside a SQLite file is as durable as that file. With PostgreSQL, the replica's
        disk may be discarded with it, and other replicas cannot read it.
        """
        return self._journal.has_failed or not self.database.is_local

    @property
    def is_unwritable(self) -> bool:
        """Whether usage is accumulating that a restart could lose."""
        if self._has_write_failed and self._journal.has_failed:
            return True
        return self.needs_commit and time.monotonic() - self._unwritten_since > _MAX_UNSAVED_SECONDS

    def add(
        self,
        day: int,
        key_name: str,
        provider: str,
        model: str,
        change: UsageCounters,
        attribution: Attribution = NO_ATTRIBUTION,
    ) -> None:
        """`change` is negative where it corrects an estimate. Call `save` afterwards."""
        if (day, key_name) not in self._rows:
            self._rows[day, key_name] = {}, NameLimiter()
        rows, limiter = self._rows[day, key_name]
        name = f"{provider}/{model}"
        if (previous := rows.get((name, attribution))) is None:
            name, attribution = limiter.limit_model(name), limiter.limit_attribution(attribution)
            if len(rows) >= _MAX_ROWS and any(attribution) and (name, attribution) not in rows:
                attribution = _OVERFLOW_ATTRIBUTION
            previous = rows.get((name, attribution))
        self._version += 1
        if previous:
            writer, counters = previous.writer, previous.counters + change
        else:
            suffix = f"/{self._version}" if any(attribution) else ""
            writer, counters = self.writer_id + suffix, change
        row = LedgerRow(writer, day, key_name, name, self._version, counters, *attribution)
        rows[name, attribution] = self._unjournaled[day, key_name, name, writer] = row
        spending = self._own_spending.setdefault(key_name, {})
        spending[day] = spending.get(day, 0) + change.nanodollars

    def save(self) -> None:
        """Journal the changes since the last call, and queue them for the database."""
        if not (changed := self._unjournaled):
            return
        self._journal.append([*changed.values()])
        if not self._unwritten:
            self._unwritten_since = min(self._unwritten_since, time.monotonic())
        self._unwritten.update(changed)
        changed.clear()
        if self.needs_commit:
            self._write_requested.set()

    async def wait_for_commit(self) -> None:
        """Return once the database has all saved usage, or has failed to take it in time."""
        waiters = self._commit_waiters if self._unwritten else self._active_waiters
        if waiters is not None and not (self._has_write_failed or self.is_unwritable):
            waiters.append(waiter := asyncio.get_running_loop().create_future())
            await asyncio.wait([waiter], timeout=_MAX_UNSAVED_SECONDS)

    def get_peer_spending(self, day: int, key_name: str) -> Mapping[str, int]:
        """Return the last read spending of earlier processes and other replicas.

        The result maps each writer id to nanodollars.
        """
        return self._peer_spending.get_day(day, key_name)

    def get_month_spending(self, day: int, key_name: str) -> Mapping[str, int]:
        """Like `get_peer_spending`, for the UTC month of `day`."""
        return self._peer_spending.get_month(day, key_name)

    def get_own_spending(self, key_name: str) -> Mapping[int, int]:
        """Return this process's nanodollars by epoch day, for at least the current month."""
        return self._own_spending.get(key_name, {})

    def follow_spending(self) -> None:
        """Start to read what other processes spend, for a key that has gained a budget."""
        if not self._follows_spending:
            self._follows_spending, self.is_loaded = True, False

    async def load(self) -> None:
        """Raises `GatewayError` if what was spent today cannot be read."""
        async with self._lock_for_request():
            if not self.is_loaded:
                await self._sync_with_peers()

    async def flush(self) -> None:
        """Store this process's usage and any orphaned journals, or raise `GatewayError`."""
        async with self._lock_for_request():
            await self._write_rows()
            await self._replay_journals()

    async def query_usage(
        self, key_name: str, since: date, until: date
    ) -> list[tuple[date, str, UsageCounters]]:
        async with self._lock_for_request():
            await self._write_rows()
            await self._sync_with_peers()
        return await self.database.read_sql(lambda db: select_usage(db, key_name, since, until))

    async def close(self) -> None:
        await cancel_tasks(*self._tasks)
        with suppress(TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS), self._sync_lock:
                while self._unwritten:
                    try:
                        await self._write_rows()
                    except Exception:
                        await asyncio.sleep(_WRITE_INTERVAL_SECONDS)
        self._journal.close()
        for row in self._unwritten.values():
            columns = json.dumps(row.to_columns())
            _log.error("This ledger row could not be stored: %s", columns)

    async def _run_sync_loop(self) -> None:
        next_read_at = 0.0
        while True:
            self._write_requested.clear()
            is_shared_commit = len(self._commit_waiters) > 1
            try:
                async with self._sync_lock:
                    await self._write_rows()
                    if time.monotonic() >= next_read_at:
                        next_read_at = time.monotonic() + _READ_INTERVAL_SECONDS
                        self._drop_old_rows()
                        await self._sync_with_peers()
            except Exception as error:
                if not isinstance(error, GatewayError):
                    report_internal_error(error)
                await asyncio.sleep(_WRITE_INTERVAL_SECONDS)
                continue
            if is_shared_commit:
                await asyncio.sleep(_GROUP_COMMIT_DELAY_SECONDS)
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_INTERVAL_SECONDS):
                    await self._write_requested.wait()

    @asynccontextmanager
    async def _lock_for_request(self) -> AsyncIterator[None]:
        """Acquire `_sync_lock` with a timeout, since a database outage delays every holder."""
        try:
            async with asyncio.timeout(_LOCK_TIMEOUT_SECONDS), self._sync_lock:
                yield
        except TimeoutError:
            raise GatewayError("unavailable", "The gateway's database did not respond.") from None

    async def _write_rows(self) -> None:
        if not self._unwritten:
            return
        batch, self._unwritten = self._unwritten, {}
        waiters, self._commit_waiters = self._commit_waiters, []
        self._active_waiters = waiters
        rows, started_at = [*batch.values()], time.monotonic()
        try:
            await self.database.write_sql(lambda db: upsert_rows(db, rows))
        except BaseException:
            self._unwritten, self._has_write_failed = batch | self._unwritten, True
            raise
        else:
            self._has_write_failed = False
            self._unwritten_since = started_at if self._unwritten else math.inf
        finally:
            self._journal.rewrite([*self._unwritten.values()])
            self._active_waiters = None
            for waiter in waiters:
                waiter.set_result(None)

    def _drop_old_rows(self) -> None:
        """Yesterday's rows are kept, for open streams whose checkpoint has yet to move to today."""
        today = to_epoch_day(time.time())
        if today == self._pruned_day:
            return
        self._pruned_day, first_day = today, min(get_month_start(today), today - 1)
        self._rows = {key: rows for key, rows in self._rows.items() if key[0] >= today - 1}
        self._own_spending = {
            key_name: {day: amount for day, amount in by_day.items() if day >= first_day}
            for key_name, by_day in self._own_spending.items()
            if max(by_day) >= first_day
        }

    async def _sync_with_peers(self) -> None:
        """Store the journals that other processes left, then read what the others have spent."""
        await self._replay_journals()
        if self._follows_spending:
            await self._peer_spending.refresh(to_epoch_day(time.time()))
        self.is_loaded = True

    async def _replay_journals(self) -> None:
        min_age_seconds = _STALE_JOURNAL_SECONDS if self.is_loaded else 0
        rows, orphans = await asyncio.to_thread(self._journal.read_foreign_rows, min_age_seconds)
        if rows:
            await self.database.write_sql(lambda db: upsert_rows(db, rows))
            if min(row.day for row in rows) < to_epoch_day(time.time()) - 1:
                self._peer_spending.expire_history()
        delete_files(orphans)

    async def _read_peer_spending(self, days: range) -> Spending:
        return await self.database.read_sql(lambda db: select_spending(db, days, self.writer_id))
