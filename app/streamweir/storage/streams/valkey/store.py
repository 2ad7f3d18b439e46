"""Resumable streams that any replica can read and cancel.

A replica keeps the streams that it produces in memory and serves its own readers from there. It
replicates them to Valkey, from which other replicas fill their remote logs.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Final, TypeVar

from streamweir.common.errors import GatewayError, ReplicaUnavailableError
from streamweir.settings import Settings
from streamweir.storage.streams.event_log import LogReader, StreamLog, StreamRecord
from streamweir.storage.streams.memory_store import LocalAbortCallback, MemoryStore
from streamweir.storage.streams.recovery import OWNER_LOST_ERROR
from streamweir.storage.streams.valkey.connection import (
    TIMEOUT_SECONDS,
    VALKEY_ERRORS,
    TaskSupervisor,
    create_client,
)
from streamweir.storage.streams.valkey.keyspace import Keyspace
from streamweir.storage.streams.valkey.pubsub import (
    AbortCommand,
    EraseCommand,
    ReaderReport,
    ReplicaChannel,
)
from streamweir.storage.streams.valkey.remote_logs import RemoteLogCache
from streamweir.storage.streams.valkey.writer import ReplicationWriter

ResultT = TypeVar("ResultT")

_UNAVAILABLE_MESSAGE: Final = "Valkey (valkey_url) is unavailable, and resumable streams need it."
_NO_REPLY_MESSAGE: Final = (
    "Valkey (valkey_url) or a replica did not answer, so the stream may still run."
)
_STARTUP_TIMEOUT_SECONDS: Final = 0.5
# A remote reader has disconnected if no report lists its stream for this many heartbeats.
_MAX_MISSED_HEARTBEATS: Final = 3


class ValkeyStore(MemoryStore):
    def __init__(self, settings: Settings, abort_local_stream: LocalAbortCallback) -> None:
        super().__init__(settings, abort_local_stream)
        self._replica = secrets.token_hex(8)
        self._clients = client, writing_client = create_client(settings), create_client(settings)
        self._supervisor = TaskSupervisor()
        self._keyspace = Keyspace(client, writing_client)
        self._writer = ReplicationWriter(
            self._keyspace, self._replica, self._retention, self._on_ownership_lost
        )
        self._remote_logs = RemoteLogCache(
            self._keyspace, self._capacity, self._on_remote_log_access
        )
        self._channel = ReplicaChannel(
            client, self._replica, self._supervisor, self._on_reader_report, self._on_command
        )
        self._heartbeat_interval_seconds = min(max(settings.timeouts.resume_grace / 8, 0.02), 1)
        self._heartbeat_count = 0
        # For each stream with remote readers: a local reader that suspends the grace timer on their
        # behalf, and `_heartbeat_count` at their last report.
        self._proxy_readers: dict[str, tuple[LogReader, int]] = {}

    async def start(self) -> None:
        """Succeeds even if Valkey is down, because non-resumable streams do not need it."""
        await super().start()
        for step in (
            self._writer.flush,
            self._writer.send_heartbeat,
            self._remote_logs.poll_updates,
            lambda: self._remote_logs.check_liveness(lambda: not self._writer.is_down),
            self._channel.listen,
            self._publish_reader_heartbeat,
        ):
            self._supervisor.run_forever(step)
        with suppress(*VALKEY_ERRORS):
            async with asyncio.timeout(_STARTUP_TIMEOUT_SECONDS):
                await self._writer.wait_until_drained()
                await self._channel.subscribed_event.wait()

    async def close(self) -> None:
        with suppress(*VALKEY_ERRORS):
            async with asyncio.timeout(TIMEOUT_SECONDS):
                await self._writer.wait_until_drained()
        await self._supervisor.close()
        for client in self._clients:
            with suppress(*VALKEY_ERRORS):
                await client.aclose()
        await super().close()

    async def create(self, record: StreamRecord) -> StreamLog:
        log = self._create_log(record)
        with _translate_valkey_errors(_UNAVAILABLE_MESSAGE):
            conflicting_id = await self._writer.claim_stream(log)
        if conflicting_id is None:
            return self._register_log(log)
        if existing_log := await self.find(conflicting_id):
            return existing_log
        message = "The stream that has this Idempotency-Key is temporarily unavailable."
        raise GatewayError("unavailable", message, retry_after_ms=1000)

    async def find(self, stream_id: str) -> StreamLog | None:
        if local_log := self._get_local_log(stream_id):
            return local_log
        with _translate_valkey_errors(_UNAVAILABLE_MESSAGE):
            return await self._retry_after_restore(lambda: self._remote_logs.find(stream_id))

    async def find_by_idempotency_key(self, idempotency_key: str) -> StreamLog | None:
        local_log = await super().find_by_idempotency_key(idempotency_key)
        stream_id = local_log.record.id if local_log else None
        if local_log is None:
            with _translate_valkey_errors(_UNAVAILABLE_MESSAGE):
                stream_id = await self._retry_after_restore(
                    lambda: self._keyspace.find_stream_id(idempotency_key)
                )
        elif local_log.record.kind == "frames" and not self._writer.is_down:
            # Another replica may have replaced a stream of this kind.
            with suppress(*VALKEY_ERRORS):
                stream_id = await self._keyspace.find_stream_id(idempotency_key) or stream_id
        return await self.find(stream_id) if stream_id else None

    async def wait_until_shared(self, log: StreamLog) -> None:
        if not self._writer.is_down:
            with suppress(*VALKEY_ERRORS):
                await self._writer.wait_until_written(log.record.id)

    async def abort(self, stream_id: str, owner: str) -> bool:
        if self._abort_local_stream(stream_id, owner):
            return True
        if self._get_local_log(stream_id):
            return False
        with _translate_valkey_errors(_NO_REPLY_MESSAGE):
            # Broadcast, because the owner of a non-resumable stream is not stored anywhere.
            return await self._retry_after_restore(
                lambda: self._channel.broadcast_command(AbortCommand(stream_id, owner))
            )

    async def erase_session(self, session: str) -> None:
        """An unreachable replica keeps its runs of `session` until they expire."""
        await super().erase_session(session)
        with suppress(*VALKEY_ERRORS):
            await self._channel.broadcast_command(EraseCommand(session))

    def _erase_local_runs(self, session: str) -> None:
        self._remote_logs.erase_session(session)
        super()._erase_local_runs(session)

    def _erase_run(self, log: StreamLog) -> None:
        self._evict_log(log)
        self._writer.release(log.record.id, linger_seconds=0)

    def _get_local_log(self, stream_id: str) -> StreamLog | None:
        """Excludes a stream with a `cut`, whose readers must get the shared recovery events."""
        return self._logs.get(stream_id) if self._writer.has_stream(stream_id) else None

    async def _retry_after_restore(self, lookup: Callable[[], Awaitable[ResultT]]) -> ResultT:
        """Repeat an empty `lookup` once owners have restored the data that Valkey lost.

        A false "not found" would stop a reader permanently, or bill a duplicate request.
        """
        result = await lookup()
        if not result and await self._writer.wait_for_restore():
            return await lookup()
        return result

    def _on_append(self, log: StreamLog, added_bytes: int) -> None:
        self._writer.schedule_write(log.record.id)
        if log.is_finished:
            self._close_proxy_reader(log.record.id)
        super()._on_append(log, added_bytes)

    def _evict_log(self, log: StreamLog) -> None:
        self._writer.release(log.record.id)
        super()._evict_log(log)

    def _on_ownership_lost(self, log: StreamLog) -> None:
        self._abort_local_stream(log.record.id, log.record.owner, OWNER_LOST_ERROR)

    async def _on_command(self, command: AbortCommand | EraseCommand) -> bool:
        """Return after the outcome is in Valkey, because the sender may read it there next."""
        if isinstance(command, EraseCommand):
            self._erase_local_runs(command.session)
            await self._writer.wait_for_flush()
            return False
        was_live = self._abort_local_stream(command.stream_id, command.owner)
        await self._writer.wait_until_written(command.stream_id)
        return was_live

    def _on_remote_log_access(self, stream_id: str) -> None:
        self._supervisor.run_once(self._channel.report_readers([stream_id]))

    async def _publish_reader_heartbeat(self) -> None:
        await asyncio.sleep(self._heartbeat_interval_seconds)
        await self._channel.report_readers(
            self._remote_logs.list_streams_with_readers(), is_heartbeat=True
        )

    def _on_reader_report(self, report: ReaderReport) -> None:
        for stream_id in report.streams:
            # Restores the stream if Valkey evicted it while it had no new events.
            self._writer.schedule_write(stream_id)
            if (log := self._get_local_log(stream_id)) and not log.is_finished:
                entry = self._proxy_readers.get(stream_id)
                reader = entry[0] if entry else log.open_reader()
                self._proxy_readers[stream_id] = reader, self._heartbeat_count
        # The clock is our own heartbeats as received from Valkey, so it stops during an outage.
        if report.is_heartbeat and report.replica == self._replica:
            self._heartbeat_count += 1
            for stream_id, (_, last_heartbeat) in list(self._proxy_readers.items()):
                if self._heartbeat_count - last_heartbeat >= _MAX_MISSED_HEARTBEATS:
                    self._close_proxy_reader(stream_id)

    def _close_proxy_reader(self, stream_id: str) -> None:
        if entry := self._proxy_readers.pop(stream_id, None):
            entry[0].close()


@contextmanager
def _translate_valkey_errors(message: str) -> Iterator[None]:
    try:
        yield
    except VALKEY_ERRORS:
        raise ReplicaUnavailableError(message) from None
