"""The streams and readers of this process: capacity check, cancellation and shutdown drain."""

import asyncio
import time
from collections.abc import Callable, ItemsView, Iterable
from contextlib import suppress
from typing import Final, Literal

from msgspec import Struct

from streamweir.common.errors import GatewayError, ReplicaUnavailableError
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.gateway.request_context import Caller, generate_id
from streamweir.storage.streams.event_log import LogReader, StreamLog
from streamweir.stream import ErrorInfo

CANCELLED_ERROR: Final = GatewayError("aborted", "The stream was cancelled.").info
# Covers a replica that applies a revocation late.
_REVOCATION_MARGIN_SECONDS: Final = 600
_SHUTDOWN_ERROR: Final = GatewayError(
    "unavailable", "The gateway shut down before the stream ended."
).info


ActiveStreamKind = Literal["response", "run", "embeddings"]


class ActiveStream(Struct):
    caller: Caller
    abort: Callable[[ErrorInfo], None]
    # None for an entry that the admin API does not list, such as one attempt of a run.
    kind: ActiveStreamKind | None
    model: str
    started_at: float


class ActiveStreams:
    def __init__(self, capacity: int) -> None:
        self.is_draining = False
        self.capacity = capacity
        # The owners whose key was removed, each with the monotonic time of the removal.
        self.revoked_owners: dict[str, float] = {}
        self._streams: dict[str, ActiveStream] = {}
        self._reader_count = 0
        self._idle_event = asyncio.Event()

    def __len__(self) -> int:
        return len(self._streams)

    def __contains__(self, stream_id: str) -> bool:
        return stream_id in self._streams

    def check_capacity(self) -> None:
        if self.is_draining:
            raise ReplicaUnavailableError("The gateway is shutting down.")
        if len(self._streams) >= self.capacity:
            message = f"The gateway has {self.capacity} streams open (limits.open_streams)."
            raise ReplicaUnavailableError(message)

    def add(
        self,
        stream_id: str,
        caller: Caller,
        abort: Callable[[ErrorInfo], None],
        kind: ActiveStreamKind | None = None,
        model: str = "",
    ) -> None:
        self._streams[stream_id] = ActiveStream(caller, abort, kind, model, time.time())

    def set_model(self, stream_id: str, model: str) -> None:
        self._streams[stream_id].model = model

    def list_streams(self) -> ItemsView[str, ActiveStream]:
        """Oldest first."""
        return self._streams.items()

    def remove(self, stream_id: str) -> None:
        self._streams.pop(stream_id, None)
        if self.is_draining and not self._streams:
            self._idle_event.set()

    def add_reader(self) -> None:
        """The drain also waits for readers, because their stream may run on another replica."""
        self._reader_count += 1

    def remove_reader(self) -> None:
        self._reader_count -= 1
        if self.is_draining and not self._reader_count:
            self._idle_event.set()

    def abort(self, stream_id: str, owner: str, error: ErrorInfo = CANCELLED_ERROR) -> bool:
        """Return whether this process was producing a stream `stream_id` of `owner`."""
        stream = self._streams.get(stream_id)
        if stream is None or stream.caller.owner != owner:
            return False
        stream.abort(error)
        return True

    def abort_for_operator(self, stream_id: str, error: ErrorInfo) -> bool:
        """Like `abort`, for any owner."""
        stream = self._streams.get(stream_id)
        return bool(stream and stream.kind and self.abort(stream_id, stream.caller.owner, error))

    def revoke_owners(self, owners: Iterable[str]) -> None:
        """Refuses their pending requests and stream tokens. Then call `abort_revoked_streams`."""
        self.revoked_owners.update(dict.fromkeys(owners, time.monotonic()))

    def abort_revoked_streams(self) -> None:
        for stream_id, stream in list(self._streams.items()):
            if (owner := stream.caller.owner) in self.revoked_owners:
                self.abort(stream_id, owner, REVOKED_KEY_ERROR)

    def expire_revoked_owners(self, retention_seconds: float) -> None:
        """Removes the owners of which no replica can still have a stream."""
        oldest = time.monotonic() - retention_seconds - _REVOCATION_MARGIN_SECONDS
        self.revoked_owners = {
            owner: revoked_at
            for owner, revoked_at in self.revoked_owners.items()
            if revoked_at > oldest
        }

    async def drain(self, seconds: float) -> None:
        """Reject new streams, wait up to `seconds` for the active ones, then abort the rest."""
        self.is_draining = True
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self._streams or self._reader_count:
                    self._idle_event.clear()
                    await self._idle_event.wait()
        for stream in list(self._streams.values()):
            stream.abort(_SHUTDOWN_ERROR)


class ReaderTracker:
    """Makes a drain wait for the readers of resumable streams.

    Remote readers, whose stream runs on another replica, are finished at the drain's deadline.
    """

    def __init__(self, active_streams: ActiveStreams) -> None:
        self._active_streams = active_streams
        self._remote_readers: set[LogReader] = set()
        # All remote readers share one entry in `active_streams`, which the deadline aborts.
        self._placeholder_id = generate_id()

    def admit_reader(self, log: StreamLog) -> None:
        """During a drain, reject a remote reader so that it retries on another replica."""
        if self._active_streams.is_draining and self._is_remote(log):
            self._active_streams.check_capacity()
        log.attach_reader_listener(self)

    def on_reader_opened(self, reader: LogReader) -> None:
        self._active_streams.add_reader()
        if self._is_remote(reader.log):
            self._remote_readers.add(reader)
            self._active_streams.add(self._placeholder_id, Caller(), self._finish_remote_readers)

    def on_reader_closed(self, reader: LogReader) -> None:
        self._active_streams.remove_reader()
        self._remote_readers.discard(reader)
        if not self._remote_readers:
            self._active_streams.remove(self._placeholder_id)

    def _is_remote(self, log: StreamLog) -> bool:
        return not (log.is_finished or log.record.id in self._active_streams)

    def _finish_remote_readers(self, _: ErrorInfo) -> None:
        for reader in self._remote_readers:
            reader.finish_early()
