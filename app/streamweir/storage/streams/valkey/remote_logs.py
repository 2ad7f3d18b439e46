"""Local copies of the streams that other replicas produce, updated by one shared blocking read."""

import asyncio
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Final

from streamweir.common.errors import ReplicaUnavailableError
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.memory_store import STORE_FULL_MESSAGE
from streamweir.storage.streams.recovery import terminate_orphaned_log
from streamweir.storage.streams.valkey.connection import VALKEY_ERRORS
from streamweir.storage.streams.valkey.keyspace import (
    ITEMS_PER_PAGE,
    Keyspace,
    ReplicatedStreamHeader,
    ValkeyStreamItem,
)

# A new log joins the shared read only when the current one returns, so this must be short.
_BLOCK_MS: Final = 50
# A read lists every live stream, so the delay between reads grows with their number.
_POLL_DELAY_PER_STREAM_SECONDS: Final = 0.0001
_MAX_POLL_DELAY_SECONDS: Final = 0.1
_CHECK_INTERVAL_SECONDS: Final = 1
# A stream's owner is considered lost after this many consecutive checks without its lease. Only
# checks that Valkey answered count, so an owner can recover after a Valkey outage.
_MAX_MISSED_CHECKS: Final = 5
# Exceeds `_MAX_MISSED_CHECKS`, so that a client that only polls also sees a lost owner.
_MAX_IDLE_CHECKS: Final = 8


class RemoteLog(StreamLog):
    def __init__(
        self,
        header: ReplicatedStreamHeader,
        on_append: Callable[[StreamLog, int], None],
        on_access: Callable[[str], None],
    ) -> None:
        super().__init__(header.record, on_append)
        self.replica = header.replica
        self.byte_offset = 0
        self.is_loaded = False
        self.lookup_count = self.missed_check_count = self.idle_check_count = 0
        self._on_access = on_access
        self._partial_line = bytearray()

    def reset_grace_timer(self) -> None:
        self.idle_check_count = 0
        if self.reader_count <= 1 and not self.is_finished:
            self._on_access(self.record.id)

    def apply_items(self, items: list[ValkeyStreamItem]) -> None:
        """Skip bytes already applied: reads may overlap, and a restored stream is split anew."""
        for end_offset, kind, body in items:
            if self.is_finished:
                return
            if kind == b"cut":
                terminate_orphaned_log(self)
            elif (new_byte_count := end_offset - self.byte_offset) > 0:
                self.byte_offset = end_offset
                self._append_lines(body[-new_byte_count:], last=kind == b"last")

    def _append_lines(self, data: bytes, *, last: bool) -> None:
        *lines, remainder = data.split(b"\n")
        if lines:
            lines[0] = b"".join((self._partial_line, lines[0]))
            self._partial_line.clear()
            self.append(lines, last=last)
        self._partial_line += remainder


class RemoteLogCache:
    def __init__(self, keyspace: Keyspace, capacity: int, on_access: Callable[[str], None]) -> None:
        """`on_access` receives the id of a live stream that a local client reads or polls."""
        self._keyspace = keyspace
        self._capacity = capacity
        self._on_access = on_access
        self._logs: dict[str, RemoteLog] = {}
        self._bytes_by_key: Counter[str] = Counter()
        self._log_added_event = asyncio.Event()

    def list_streams_with_readers(self) -> list[str]:
        return [stream_id for stream_id, log in self._get_live_logs().items() if log.reader_count]

    async def find(self, stream_id: str) -> StreamLog | None:
        """Return the log, synchronized with Valkey, or its cached state during an outage."""
        log = self._logs.get(stream_id) or await self._open_log(stream_id)
        if log is None:
            return None
        log.lookup_count += 1
        try:
            while not log.is_finished and await self._read_updates({stream_id: log}):
                pass
        except VALKEY_ERRORS:
            if not log.is_loaded:
                raise
        finally:
            log.lookup_count -= 1
        log.is_loaded, log.idle_check_count = True, 0
        self._log_added_event.set()
        return log

    def erase_session(self, session: str) -> None:
        for log in list(self._logs.values()):
            # A live log still serves its readers, and is evicted after it finishes.
            if log.record.session == session and log.is_finished:
                self._evict_log(log)

    async def poll_updates(self) -> None:
        self._log_added_event.clear()
        if not (live_logs := self._get_live_logs()):
            await self._log_added_event.wait()
            return
        await self._read_updates(live_logs, _BLOCK_MS)
        await asyncio.sleep(
            min(len(live_logs) * _POLL_DELAY_PER_STREAM_SECONDS, _MAX_POLL_DELAY_SECONDS)
        )

    async def check_liveness(self, is_writable: Callable[[], bool]) -> None:
        await asyncio.sleep(_CHECK_INTERVAL_SECONDS)
        for log in self._logs.values():
            log.idle_check_count += 1
        self._evict_idle_logs(_MAX_IDLE_CHECKS)
        live_logs = self._get_live_logs()
        # A full or demoted Valkey still serves reads, but no owner can renew its lease there.
        if is_writable():
            with suppress(*VALKEY_ERRORS):
                await self._check_owners(live_logs)
                return
        for log in live_logs.values():
            log.missed_check_count = 0

    def _get_live_logs(self) -> dict[str, RemoteLog]:
        return {stream_id: log for stream_id, log in self._logs.items() if not log.is_finished}

    async def _open_log(self, stream_id: str) -> RemoteLog | None:
        header = await self._keyspace.read_header(stream_id)
        if header and stream_id not in self._logs:
            if self._bytes_by_key.total() > self._capacity:
                self._evict_idle_logs(0)
            if not self._can_admit(header.record.owner):
                raise ReplicaUnavailableError(STORE_FULL_MESSAGE)
            log = self._logs[stream_id] = RemoteLog(header, self._on_append, self._on_access)
            self._on_append(log, log.size)
        return self._logs.get(stream_id)

    def _can_admit(self, owner: str) -> bool:
        """A key within its fair share is admitted even when other keys have filled the capacity."""
        if self._bytes_by_key.total() <= self._capacity:
            return True
        return self._bytes_by_key[owner] <= self._capacity / len(self._bytes_by_key)

    async def _read_updates(self, logs: dict[str, RemoteLog], block_ms: int | None = None) -> bool:
        """Apply one page of items to each log, and return whether more may be available."""
        offsets = {stream_id: log.byte_offset for stream_id, log in logs.items()}
        pages = await self._keyspace.read(offsets, block_ms)
        for stream_id, items in pages.items():
            logs[stream_id].apply_items(items)
        return any(len(items) == ITEMS_PER_PAGE for items in pages.values())

    async def _check_owners(self, live_logs: dict[str, RemoteLog]) -> None:
        missing_names = await self._keyspace.find_missing(
            set(live_logs), {log.replica for log in live_logs.values()}
        )
        for stream_id, log in live_logs.items():
            is_missing = stream_id in missing_names or log.replica in missing_names
            log.missed_check_count = log.missed_check_count + 1 if is_missing else 0
            if log.missed_check_count < _MAX_MISSED_CHECKS or log.is_finished:
                continue
            if stream_id in missing_names:
                terminate_orphaned_log(log)
            else:
                # Every replica reads the `cut` at the same offset, and builds the same events.
                await self._keyspace.mark_owner_lost(stream_id)

    def _on_append(self, log: StreamLog, added_bytes: int) -> None:
        if self._logs.get(log.record.id) is log:
            self._bytes_by_key[log.record.owner] += added_bytes

    def _evict_idle_logs(self, min_idle_checks: int) -> None:
        for log in list(self._logs.values()):
            is_idle = log.is_finished or log.idle_check_count >= min_idle_checks
            if is_idle and not log.reader_count and not log.lookup_count:
                self._evict_log(log)

    def _evict_log(self, log: RemoteLog) -> None:
        del self._logs[log.record.id]
        owner = log.record.owner
        self._bytes_by_key[owner] -= log.size
        if not self._bytes_by_key[owner]:
            del self._bytes_by_key[owner]
