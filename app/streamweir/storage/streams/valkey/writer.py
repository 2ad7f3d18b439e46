"""Replicates this process's logs to Valkey in the background, with one command for many logs.

Every command is also the replica's heartbeat.
"""

import asyncio
import logging
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

import msgspec
import redis

from streamweir.storage.streams.event_log import RECOVERY_START_INDEX, StreamLog
from streamweir.storage.streams.valkey.connection import VALKEY_ERRORS
from streamweir.storage.streams.valkey.keyspace import (
    MAX_ITEM_BYTES,
    MISSING_OFFSET,
    ItemKind,
    Keyspace,
    ReplicatedStreamHeader,
    WriteCommand,
)

_HEARTBEAT_INTERVAL_SECONDS: Final = 1
# A live stream's TTL is this plus the retention, so it remains readable if its owner dies.
_LIVE_TTL_SECONDS: Final = 60
_TTL_RENEWAL_INTERVAL_SECONDS: Final = 20
# An evicted stream stays in Valkey this long, so that other replicas can read its last events.
_LINGER_SECONDS: Final = 2
# After Valkey has lost data, owners need this long to notice and to write their streams again.
_RESTORE_WINDOW_SECONDS: Final = 2
_MAX_FLUSH_BYTES: Final = 2**20
_MAX_FLUSH_STREAMS: Final = 1000
# When several streams are active, a short delay lets one command carry many more writes.
_BATCHING_DELAY_SECONDS: Final = 0.005

_logger: Final = logging.getLogger("streamweir")


@dataclass(slots=True, eq=False)
class ReplicationCursor:
    """Tracks how much of `log` is stored in Valkey, and builds the next item to send."""

    log: StreamLog
    stored_bytes: int = MISSING_OFFSET
    stored_events: int = 0
    is_claimed: bool = False
    # The stream that already holds the idempotency key.
    conflicting_stream_id: str | None = None
    # None while the stream is live.
    expires_at: float | None = None
    is_released: bool = False
    # Byte offset of the first event that is not completely stored.
    _event_offset: int = 0

    def is_behind(self, event_count: int) -> bool:
        """Whether the record or any of the first `event_count` events is not yet stored."""
        return self.stored_bytes == MISSING_OFFSET or self.stored_events < event_count

    def seek(self, stored_bytes: int) -> None:
        if stored_bytes < self._event_offset:
            self.stored_events = self._event_offset = 0
        self.stored_bytes, entries = stored_bytes, self.log.entries
        while self.stored_events < len(entries):
            end = self._event_offset + len(entries[self.stored_events]) + 1
            if end > stored_bytes:
                break
            self.stored_events, self._event_offset = self.stored_events + 1, end

    def build_next_item(self) -> tuple[bytes, bool]:
        """Return the item's body, and whether it is the last item of the stream."""
        entries, lines = self.log.entries, []
        skipped_bytes, remaining_bytes = self.stored_bytes - self._event_offset, MAX_ITEM_BYTES
        for index in range(self.stored_events, len(entries)):
            lines.append(line := entries[index][skipped_bytes : skipped_bytes + remaining_bytes])
            if len(line) == remaining_bytes:
                return b"\n".join(lines), False
            skipped_bytes, remaining_bytes = 0, remaining_bytes - len(line) - 1
        return b"\n".join([*lines, b""]), self.log.is_finished


class ReplicationWriter:
    def __init__(
        self,
        keyspace: Keyspace,
        replica: str,
        retention: float,
        on_ownership_lost: Callable[[StreamLog], None],
    ) -> None:
        """`on_ownership_lost` receives a log that was cut because this replica seemed dead."""
        self._keyspace = keyspace
        self._replica = replica
        self._retention = retention
        self._on_ownership_lost = on_ownership_lost
        self._loop = asyncio.get_running_loop()
        self._cursors: dict[str, ReplicationCursor] = {}
        self._pending_cursors: OrderedDict[ReplicationCursor, None] = OrderedDict()
        self._flush_event = asyncio.Event()
        self._flush_event.set()
        self._flush_waiters: list[asyncio.Future[bool]] = []
        self._heartbeat_number = 0
        self.is_down = False
        self._renewed_at = self._restored_at = self._loop.time()

    def has_stream(self, stream_id: str) -> bool:
        return stream_id in self._cursors

    async def claim_stream(self, log: StreamLog) -> str | None:
        """Write a new log's record, or return the id of the stream with its idempotency key."""
        if self.is_down:
            await self.wait_for_flush()
        cursor = self._cursors[log.record.id] = ReplicationCursor(log)
        self._schedule_cursor(cursor)
        try:
            await self.wait_until_written(log.record.id)
        except BaseException:
            # The write may have succeeded anyway, and a retry must not attach to that record.
            self.release(log.record.id, linger_seconds=0)
            raise
        return cursor.conflicting_stream_id

    def schedule_write(self, stream_id: str) -> None:
        """Schedule the new events, or the whole stream if Valkey has lost it."""
        if cursor := self._cursors.get(stream_id):
            if cursor.log.is_finished and cursor.expires_at is None:
                cursor.expires_at = self._loop.time() + self._retention
            self._schedule_cursor(cursor)

    def release(self, stream_id: str, linger_seconds: float = _LINGER_SECONDS) -> None:
        """Expire the stream in Valkey after `linger_seconds`, because it was evicted locally."""
        if cursor := self._cursors.get(stream_id):
            cursor.is_released, cursor.expires_at = True, self._loop.time() + linger_seconds
            self._schedule_cursor(cursor)

    async def wait_until_written(self, stream_id: str) -> None:
        """Wait until Valkey has all events that the log contains now."""
        if cursor := self._cursors.get(stream_id):
            event_count = len(cursor.log.entries)
            while cursor.is_behind(event_count) and self.has_stream(stream_id):
                await self.wait_for_flush()

    async def wait_until_drained(self) -> None:
        await self.wait_for_flush()
        while self._pending_cursors:
            await self.wait_for_flush()

    async def wait_for_restore(self) -> bool:
        """After data loss, wait for owners to restore their streams. Return whether it waited."""
        await self.wait_for_flush()
        delay = self._restored_at - self._loop.time()
        if delay > 0:
            await asyncio.sleep(delay)
        return delay > 0

    async def send_heartbeat(self) -> None:
        await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
        if self._loop.time() > self._renewed_at + _TTL_RENEWAL_INTERVAL_SECONDS:
            self._renewed_at = self._loop.time()
            self._pending_cursors.update(
                (cursor, None) for cursor in self._cursors.values() if not cursor.expires_at
            )
        self._flush_event.set()

    async def flush(self) -> None:
        await self._flush_event.wait()
        self._flush_event.clear()
        waiters, self._flush_waiters = self._flush_waiters, []
        writes = self._take_pending_writes()
        try:
            await self._send_writes(writes)
        except Exception as error:
            self._pending_cursors.update(dict.fromkeys(writes))
            self._flush_event.set()
            _resolve_waiters(waiters + self._flush_waiters, False)
            self._flush_waiters.clear()
            self._record_outage(error)
            await self._keyspace.reset_connections(error)
            raise
        _resolve_waiters(waiters, True)
        if self._pending_cursors:
            self._flush_event.set()
        if 1 < len(writes) < _MAX_FLUSH_STREAMS and not self._flush_waiters:
            await asyncio.sleep(_BATCHING_DELAY_SECONDS)

    async def wait_for_flush(self) -> None:
        self._flush_waiters.append(waiter := self._loop.create_future())
        self._flush_event.set()
        if not await waiter:
            raise redis.ConnectionError

    def _schedule_cursor(self, cursor: ReplicationCursor) -> None:
        self._pending_cursors[cursor] = None
        self._flush_event.set()

    def _take_pending_writes(self) -> dict[ReplicationCursor, WriteCommand]:
        writes: dict[ReplicationCursor, WriteCommand] = {}
        byte_count, now = 0, self._loop.time()
        while (
            self._pending_cursors
            and byte_count < _MAX_FLUSH_BYTES
            and len(writes) < _MAX_FLUSH_STREAMS
        ):
            cursor, _ = self._pending_cursors.popitem(last=False)
            if self.has_stream(cursor.log.record.id):
                writes[cursor] = write = self._build_write(cursor, now)
                byte_count += len(write.body)
        return writes

    def _build_write(self, cursor: ReplicationCursor, now: float) -> WriteCommand:
        log, start_offset = cursor.log, cursor.stored_bytes
        kind: ItemKind = b"events"
        end_offset, body = start_offset, b""
        if start_offset == MISSING_OFFSET and not cursor.is_released:
            end_offset, kind = 0, b"record" if cursor.is_claimed else b"claim"
            body = msgspec.json.encode(ReplicatedStreamHeader(log.record, self._replica))
        elif start_offset != MISSING_OFFSET and cursor.is_behind(len(log.entries)):
            body, is_last = cursor.build_next_item()
            end_offset, kind = start_offset + len(body), b"last" if is_last else kind
        expires_at = cursor.expires_at or now + self._retention + _LIVE_TTL_SECONDS
        if cursor.is_claimed and not cursor.is_released:
            expires_at = max(expires_at, now + _LINGER_SECONDS)
        return WriteCommand(
            log.record, start_offset, end_offset, kind, body, max(int((expires_at - now) * 1000), 0)
        )

    async def _send_writes(self, writes: dict[ReplicationCursor, WriteCommand]) -> None:
        expected_heartbeat, self._heartbeat_number = (
            self._heartbeat_number,
            self._heartbeat_number + 1,
        )
        previous_heartbeat, results = await self._keyspace.write(
            self._replica, self._heartbeat_number, writes.values()
        )
        if self.is_down:
            self.is_down = False
            _logger.info("Valkey is back.")
        for cursor, result in zip(writes, results, strict=True):
            self._apply_result(cursor, result)
        if previous_heartbeat != expected_heartbeat:
            # Valkey missed or lost the previous write, so any stream may be missing: check all.
            self._restored_at = self._loop.time() + _RESTORE_WINDOW_SECONDS
            self._pending_cursors.update(dict.fromkeys(self._cursors.values()))

    def _apply_result(self, cursor: ReplicationCursor, result: int | str) -> None:
        log = cursor.log
        if isinstance(result, str):
            cursor.conflicting_stream_id = result
        elif result == RECOVERY_START_INDEX:
            self._on_ownership_lost(log)
        else:
            cursor.is_claimed = True
            cursor.seek(result)
            if cursor.is_behind(len(log.entries)) and not (
                cursor.is_released and result == MISSING_OFFSET
            ):
                self._pending_cursors[cursor] = None
            if cursor in self._pending_cursors or not cursor.is_released:
                return
        del self._cursors[log.record.id]

    def _record_outage(self, error: Exception) -> None:
        if isinstance(error, VALKEY_ERRORS) and not self.is_down:
            self.is_down = True
            # The error for an unknown command quotes its arguments, which contain events.
            cause = str(error).partition(", with args")[0][:200]
            _logger.warning("Valkey is unavailable, so no resumable stream can start: %s", cause)


def _resolve_waiters(waiters: list[asyncio.Future[bool]], succeeded: bool) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(succeeded)
