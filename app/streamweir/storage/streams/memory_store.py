"""The default store of resumable streams: this process's memory, bounded in bytes."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Iterator
from typing import Final, Protocol

from streamweir.common.errors import GatewayError, ReplicaUnavailableError
from streamweir.settings import Settings
from streamweir.storage.streams.archive.archive import StreamArchive
from streamweir.storage.streams.archive.segments import SavedStream, StreamHeader
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.fair_shares import FairShares
from streamweir.storage.streams.recovery import build_recovery_entries
from streamweir.stream import ErrorInfo

STORE_FULL_MESSAGE: Final = "The store of resumable streams is full (limits.store_bytes)."
_STORE_FULL_ERROR: Final = GatewayError("unavailable", STORE_FULL_MESSAGE).info


class LocalAbortCallback(Protocol):
    def __call__(self, stream_id: str, owner: str, error: ErrorInfo = ...) -> bool:
        """Abort `owner`'s stream if this process produces it, and return whether it did."""


class MemoryStore:
    def __init__(self, settings: Settings, abort_local_stream: LocalAbortCallback) -> None:
        self._abort_local_stream = abort_local_stream
        self._capacity = settings.limits.store_bytes
        self._retention = settings.timeouts.retention
        self._loop = asyncio.get_running_loop()
        self._shares = FairShares(self._capacity)
        self._archive = StreamArchive(settings)
        self._logs: dict[str, StreamLog] = {}
        self._logs_by_idempotency_key: dict[str | None, StreamLog] = {}
        self._runs_by_session: dict[str, set[StreamLog]] = {}
        # Runs that were live when their session was erased.
        self._orphaned_runs: set[StreamLog] = set()
        # Finished streams, oldest first, with the time at which each expires.
        self._expiry_times: OrderedDict[StreamLog, float] = OrderedDict()
        self._expiry_timer: asyncio.TimerHandle | None = None
        self._abort_handle: asyncio.Handle | None = None

    async def start(self) -> None:
        self._restore_streams(await self._archive.load_streams())
        await self._archive.sweep()

    async def close(self) -> None:
        if self._archive.is_enabled:
            # After the drain, a stream is live only if its producer did not stop in time.
            for log in [log for log in self._logs.values() if not log.is_finished]:
                log.append(build_recovery_entries(log), last=True)
        self._evict_expired_logs()
        if self._expiry_timer:
            self._expiry_timer.cancel()
        await self._archive.close(self._export_streams())

    async def create(self, record: StreamRecord) -> StreamLog:
        existing_log = self._logs_by_idempotency_key.get(record.idempotency_key)
        if existing_log and existing_log.record.id != record.replaces:
            return existing_log
        return self._register_log(self._create_log(record))

    async def find(self, stream_id: str) -> StreamLog | None:
        return self._logs.get(stream_id)

    async def find_by_idempotency_key(self, idempotency_key: str) -> StreamLog | None:
        return self._logs_by_idempotency_key.get(idempotency_key)

    async def wait_until_shared(self, log: StreamLog) -> None:
        """This store has no replicas."""

    async def abort(self, stream_id: str, owner: str) -> bool:
        return self._abort_local_stream(stream_id, owner)

    async def erase_session(self, session: str) -> None:
        self._erase_local_runs(session)
        await self._archive.sweep(session)

    def _erase_local_runs(self, session: str) -> None:
        for log in list(self._runs_by_session.get(session, ())):
            if log.is_finished:
                self._erase_run(log)
            else:
                self._orphaned_runs.add(log)

    def _erase_run(self, log: StreamLog) -> None:
        self._evict_log(log)

    def _restore_streams(self, streams: list[SavedStream]) -> None:
        def get_expiry_time(stream: SavedStream) -> float:
            # `timeouts.retention` may have been lowered, or the clock set back.
            finished_at = min(stream.header.finished_at, wall_time)
            return min(stream.header.expires_at, finished_at + self._retention)

        wall_time, loop_time = time.time(), self._loop.time()
        for stream in sorted(streams, key=get_expiry_time):
            log = StreamLog(stream.header.record, self._on_append)
            log.restore_entries(stream.entries)
            self._expiry_times[self._register_log(log)] = (
                loop_time + get_expiry_time(stream) - wall_time
            )
        self._evict_expired_logs()
        while evicted_log := self._shares.select_log_to_evict(None):
            self._evict_log(evicted_log)

    def _export_streams(self) -> Iterator[SavedStream]:
        clock_offset = time.time() - self._loop.time()
        for log, deadline in self._expiry_times.items():
            expires_at = deadline + clock_offset
            header = StreamHeader(log.record, expires_at - self._retention, expires_at)
            yield SavedStream(header, log.entries)

    def _create_log(self, record: StreamRecord) -> StreamLog:
        if not self._shares.can_admit(record.owner):
            raise ReplicaUnavailableError(STORE_FULL_MESSAGE)
        return StreamLog(record, self._on_append)

    def _register_log(self, log: StreamLog) -> StreamLog:
        record = log.record
        self._logs[record.id] = log
        self._shares.add_log(log)
        if record.idempotency_key:
            self._logs_by_idempotency_key[record.idempotency_key] = log
        if record.session is not None:
            self._runs_by_session.setdefault(record.session, set()).add(log)
        replaced_log = self._logs.get(record.replaces or "")
        if replaced_log and replaced_log in self._expiry_times:
            self._evict_log(replaced_log)
        return log

    def _on_append(self, log: StreamLog, added_bytes: int) -> None:
        is_over_capacity = self._shares.record_growth(log, added_bytes)
        if log.is_finished:
            self._expiry_times[log] = self._loop.time() + self._retention
            self._expiry_timer = self._expiry_timer or self._loop.call_later(
                self._retention, self._evict_expired_logs
            )
            if log in self._orphaned_runs:
                self._orphaned_runs.remove(log)
                self._evict_log(log)
        if is_over_capacity:
            self._enforce_capacity(log)

    def _enforce_capacity(self, appended_log: StreamLog) -> None:
        # The stream that has just finished stays until the next append, so that it can be read.
        while log := self._shares.select_log_to_evict(exempt_log=appended_log):
            self._evict_log(log)
        if self._shares.is_over_capacity and not self._abort_handle:
            # Deferred, because the producer is in the middle of a write.
            self._abort_handle = self._loop.call_soon(self._abort_largest_streams)

    def _abort_largest_streams(self) -> None:
        self._abort_handle = None
        for log in self._shares.select_logs_to_abort():
            log.abort_producer(_STORE_FULL_ERROR)

    def _evict_expired_logs(self) -> None:
        if self._expiry_timer:
            self._expiry_timer.cancel()
        self._expiry_timer = None
        while self._expiry_times:
            oldest_log, expires_at = next(iter(self._expiry_times.items()))
            if (delay := expires_at - self._loop.time()) > 0:
                self._expiry_timer = self._loop.call_later(
                    max(delay, 0.05), self._evict_expired_logs
                )
                return
            self._evict_log(oldest_log)

    def _evict_log(self, log: StreamLog) -> None:
        record = log.record
        del self._expiry_times[log], self._logs[record.id]
        self._shares.remove_finished_log(log)
        self._archive.discard_stream(record.id)
        if self._logs_by_idempotency_key.get(record.idempotency_key) is log:
            del self._logs_by_idempotency_key[record.idempotency_key]
        if record.session is not None:
            self._runs_by_session[record.session].remove(log)
            if not self._runs_by_session[record.session]:
                del self._runs_by_session[record.session]
