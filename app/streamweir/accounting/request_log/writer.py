"""Queues the request log's entries, writes them in batches, and deletes the expired ones."""

import asyncio
import itertools
import logging
import random
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

import msgspec

from streamweir.accounting.request_log import tables
from streamweir.accounting.request_log.records import RequestRecord, StoredDetails
from streamweir.accounting.request_log.stats import StatsCounter, StatsGroups
from streamweir.accounting.request_log.tables import EntryRow
from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.common.tasks import cancel_tasks
from streamweir.settings.accounting import RequestLogSettings
from streamweir.storage.database.engine import Database
from streamweir.telemetry.redaction import redact_route

_WRITE_INTERVAL_SECONDS: Final = 1
_PRUNE_INTERVAL_SECONDS: Final = 60
_PRUNE_PAUSE_SECONDS: Final = 0.02
_CLOSE_TIMEOUT_SECONDS: Final = 2
_MAX_BATCH_SIZE: Final = 5000
# These limits are reached only while the database is down. Refusals have a separate one.
_MAX_QUEUED_REQUESTS: Final = 50_000
_MAX_QUEUED_REFUSALS: Final = 10_000
_encode_json: Final = msgspec.json.Encoder().encode
_log = logging.getLogger("streamweir")


class RequestLog:
    """Unlike the ledger it has no journal, so a crash loses about the last second."""

    def __init__(self, database: Database, settings: RequestLogSettings) -> None:
        self.database = database
        self.settings = settings
        self.stats = StatsCounter()
        self._requests: list[RequestRecord] = []
        self._refusals: list[RequestRecord] = []
        self._dropped_count = 0
        # Kept unchanged until it is stored, so that a repeated write can be recognized.
        self._batch: tuple[list[EntryRow], StatsGroups] | None = None
        self._counter = itertools.cycle(random.sample(range(1000), 1000))
        self._write_lock = asyncio.Lock()
        self._tasks = [
            asyncio.create_task(self._run_write_loop()),
            asyncio.create_task(self._run_prune_loop()),
        ]

    def add_requests(self, records: Sequence[RequestRecord]) -> None:
        self.stats.count_requests(records)
        self._enqueue(self._requests, records, _MAX_QUEUED_REQUESTS)

    def add_refusals(self, records: Sequence[RequestRecord]) -> None:
        """The caller counts them in `stats`, together with those that it omits."""
        self._enqueue(self._refusals, records, _MAX_QUEUED_REFUSALS)

    async def flush(self) -> None:
        """Writes what is queued now, or raises `GatewayError`."""
        async with self._write_lock:
            batch_count = (len(self._requests) + len(self._refusals)) // _MAX_BATCH_SIZE + 1
            for _ in range(batch_count + bool(self._batch)):
                self._batch = self._batch or (self._pop_rows(), self.stats.pop_groups())
                try:
                    await self._write_batch(*self._batch)
                except GatewayError:
                    raise
                except Exception as error:
                    # Repeating a batch that the database rejects would block all later ones.
                    report_internal_error(error)
                self._batch = None
        if self._dropped_count:
            _log.warning("The request log's queue was full: %d entries lost.", self._dropped_count)
            self._dropped_count = 0

    async def prune(self) -> None:
        """Deletes in short transactions, so that SQLite's other writers are not delayed."""
        settings, now = self.settings, time.time()
        cutoffs = await self.database.read_sql(lambda db: tables.select_cutoffs(db, settings, now))
        while cutoffs:
            if not await self.database.write_sql(lambda db: tables.delete_entries(db, cutoffs)):
                break
            await asyncio.sleep(_PRUNE_PAUSE_SECONDS)
        await self.database.write_sql(lambda db: tables.delete_expired_stats(db, now))

    async def close(self) -> None:
        await cancel_tasks(*self._tasks)
        with suppress(GatewayError, TimeoutError):
            async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                await self.flush()

    def _enqueue(
        self, queue: list[RequestRecord], records: Sequence[RequestRecord], max_length: int
    ) -> None:
        if self.settings.retention_days:
            accepted = records[: max(max_length - len(queue), 0)]
            self._dropped_count += len(records) - len(accepted)
            queue += accepted

    def _pop_rows(self) -> list[EntryRow]:
        rows, recent = [], time.time() - _WRITE_INTERVAL_SECONDS
        for queue in (self._requests, self._refusals):
            records, queue[:] = queue[:_MAX_BATCH_SIZE], queue[_MAX_BATCH_SIZE:]
            for record in records:
                caller = record.caller
                is_status_pending = caller.status is None and caller.method
                if is_status_pending and record.started_at + record.total_ms / 1000 > recent:
                    queue.append(record)
                else:
                    rows.append(build_entry_row(record, next(self._counter)))
        return rows

    async def _write_batch(self, rows: list[EntryRow], groups: StatsGroups) -> None:
        if rows or groups:
            await self.database.write_sql(lambda db: tables.insert_batch(db, rows, groups))

    async def _run_write_loop(self) -> None:
        while True:
            await asyncio.sleep(_WRITE_INTERVAL_SECONDS)
            with suppress(GatewayError):
                await self.flush()

    async def _run_prune_loop(self) -> None:
        # The first pass is early, for a process that is restarted with a shorter retention.
        await asyncio.sleep(5 * _WRITE_INTERVAL_SECONDS)
        while True:
            with suppress(GatewayError):
                await self.prune()
            await asyncio.sleep(_PRUNE_INTERVAL_SECONDS)


def build_entry_row(record: RequestRecord, counter: int) -> EntryRow:
    caller, (user, tags), target_name = record.caller, record.attribution, record.target_name
    details = StoredDetails(
        caller.method and redact_route(caller.method, caller.path),
        record.reason,
        record.message,
        record.first_content_ms,
        record.total_ms,
        record.warnings,
        record.attempts,
    )
    return (
        int(record.started_at * 10**6) * 1000 + counter,
        record.category,
        caller.status,
        caller.request_id,
        record.stream_id or None,
        caller.name or None,
        user or None,
        target_name or None,
        None if record.requested_model == target_name else record.requested_model,
        # No tag has a line break, so a search for a tag between two finds only that tag.
        "\n".join(["", *tags, ""]) if tags else None,
        record.code,
        _encode_json(details).decode(),
    )
