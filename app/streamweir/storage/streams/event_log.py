"""The in-memory event log of one resumable stream, with one producer and any number of readers."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final, Literal, NamedTuple, Protocol

from streamweir.common.errors import GatewayError
from streamweir.stream import ErrorInfo

# Index of the first recovery event. A reader may have received events that the lost owner never
# replicated, so the indexes directly after the last replicated event may already be in use.
RECOVERY_START_INDEX: Final = 10**11
_MAX_BATCH_BYTES: Final = 256 * 1024
# Python's memory overhead for a log and for an entry, in addition to the JSON.
_LOG_OVERHEAD_BYTES: Final = 2048
_ENTRY_OVERHEAD_BYTES: Final = 48
_ABANDONED_ERROR: Final = GatewayError(
    "aborted", "The stream had no reader for too long (timeouts.resume_grace)."
).info

# The entries are a model response's events, a session run's events, or those of `frame_log.py`.
StreamKind = Literal["response", "run", "frames"]


@dataclass(frozen=True, slots=True)
class StreamRecord:
    """Immutable metadata of a stream. Its field names are stored in Valkey and on disk."""

    id: str
    owner: str
    token: str
    kind: StreamKind = "response"
    format: Literal["events", "chunks"] = "events"
    # Digests of the owner's `Idempotency-Key` and of the request body.
    idempotency_key: str | None = None
    fingerprint: str | None = None
    # Another replica needs `model` and `prompt_tokens` to build the terminal event if this replica
    # dies.
    model: str = ""
    prompt_tokens: int = 0
    # For a run, the id of its session. Deleting the session erases the stream.
    session: str | None = None
    # The id of the stream from which this one takes over `idempotency_key`.
    replaces: str | None = None
    # For the kind `frames`, the inbound protocol in which the response is encoded.
    protocol: str | None = None


class LogBatch(NamedTuple):
    """Consecutive JSON-encoded events, starting at the zero-based `first_index`."""

    first_index: int
    entries: list[bytes]
    is_last: bool = False


class ReaderListener(Protocol):
    def on_reader_opened(self, reader: "LogReader") -> None: ...

    def on_reader_closed(self, reader: "LogReader") -> None: ...


class _Producer(NamedTuple):
    abort: Callable[[ErrorInfo], object]
    grace_seconds: float | None


class StreamLog:
    def __init__(self, record: StreamRecord, on_append: Callable[["StreamLog", int], None]) -> None:
        """`on_append` receives the log and the number of bytes that each append added."""
        self.record = record
        self.entries: list[bytes] = []
        self.size = _LOG_OVERHEAD_BYTES
        self.is_finished = False
        self.reader_count = 0
        self._on_append = on_append
        self._producer: _Producer | None = None
        self._reader_listener: ReaderListener | None = None
        # Position in `entries` of the first recovery event.
        self._recovery_offset: int | None = None
        self._loop = asyncio.get_running_loop()
        self._waiters: list[asyncio.Future[None]] = []
        self._grace_timer: asyncio.TimerHandle | None = None

    def attach_producer(
        self, abort: Callable[[ErrorInfo], object], grace_seconds: float | None = None
    ) -> None:
        """`abort` is called if the store overflows, or after `grace_seconds` without a reader."""
        if not self.is_finished:
            self._producer = _Producer(abort, grace_seconds)
            self.reset_grace_timer()

    def attach_reader_listener(self, listener: ReaderListener) -> None:
        """`listener` is notified about the readers that are opened after this call."""
        self._reader_listener = listener

    def abort_producer(self, error: ErrorInfo) -> None:
        if self._producer:
            self._producer.abort(error)

    def append(self, entries: list[bytes], *, last: bool = False) -> None:
        self.entries += entries
        added_bytes = sum(map(len, entries)) + _ENTRY_OVERHEAD_BYTES * len(entries)
        self.size += added_bytes
        if last:
            self.is_finished = True
            self._producer = None
            self.reset_grace_timer()
        self.wake_readers()
        self._on_append(self, added_bytes)

    def restore_entries(self, entries: list[bytes]) -> None:
        """Fill a new log with `entries` and mark it finished, without calling `on_append`."""
        self.entries, self.is_finished = entries, True
        self.size += sum(map(len, entries)) + _ENTRY_OVERHEAD_BYTES * len(entries)

    def wake_readers(self) -> None:
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._waiters.clear()

    def append_recovery_entries(self, entries: list[bytes]) -> None:
        """Finish the log with `entries`, which are indexed from `RECOVERY_START_INDEX`."""
        self._recovery_offset = len(self.entries)
        self.append(entries, last=True)

    def get_batch(self, first_index: int) -> LogBatch:
        """A `first_index` past the end returns the last event, so a batch is never empty."""
        entries, recovery_offset = self.entries, self._recovery_offset
        start, stop, index_shift = first_index, len(entries), 0
        if recovery_offset is not None and first_index < recovery_offset:
            stop = recovery_offset
        elif recovery_offset is not None:
            start = recovery_offset + max(first_index - RECOVERY_START_INDEX, 0)
            index_shift = RECOVERY_START_INDEX - recovery_offset
        start = end = min(start, stop - 1)
        byte_count = 0
        while end < stop and byte_count < _MAX_BATCH_BYTES:
            byte_count += len(entries[end])
            end += 1
        is_last = self.is_finished and end == len(entries)
        return LogBatch(start + index_shift, entries[start:end], is_last)

    def open_reader(self, first_index: int = 0) -> "LogReader":
        """The caller must close the reader."""
        self.reader_count += 1
        self.reset_grace_timer()
        reader = LogReader(self, first_index, self._reader_listener)
        if self._reader_listener:
            self._reader_listener.on_reader_opened(reader)
        return reader

    def reset_grace_timer(self) -> None:
        """Restart the grace period. The timer runs only while the log has no reader."""
        if self._grace_timer:
            self._grace_timer.cancel()
            self._grace_timer = None
        if self._producer and self._producer.grace_seconds is not None and not self.reader_count:
            self._grace_timer = self._loop.call_later(
                self._producer.grace_seconds, self._producer.abort, _ABANDONED_ERROR
            )

    def wait_for_append(self) -> "asyncio.Future[None]":
        self._waiters.append(waiter := self._loop.create_future())
        return waiter

    def release_reader(self) -> None:
        self.reader_count -= 1
        self._waiters = [waiter for waiter in self._waiters if not waiter.done()]
        self.reset_grace_timer()


class LogReader:
    """Holds only an index into the log, so a stalled reader buffers nothing and blocks no other."""

    def __init__(self, log: StreamLog, first_index: int, listener: ReaderListener | None) -> None:
        self.is_finished = False
        self.log = log
        self._next_index = first_index
        self._listener = listener
        self._is_closed = self._should_finish_early = False

    async def read_batch(self) -> LogBatch:
        log = self.log
        while self._next_index >= len(log.entries) and not log.is_finished:
            if self._should_finish_early:
                self.is_finished = True
                return LogBatch(self._next_index, [])
            await log.wait_for_append()
        first_index, entries, self.is_finished = batch = log.get_batch(self._next_index)
        self._next_index = first_index + len(entries)
        return batch

    def finish_early(self) -> None:
        """Finish after the available events with no terminal event, so the client resumes."""
        self._should_finish_early = True
        self.log.wake_readers()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.log.release_reader()
            if self._listener:
                self._listener.on_reader_closed(self)
