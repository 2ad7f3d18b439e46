"""The interface of resumable stream stores, and the choice between memory and Valkey."""

from typing import Protocol

from streamweir.settings import Settings
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.memory_store import LocalAbortCallback, MemoryStore


class StreamStore(Protocol):
    """Methods raise `GatewayError("unavailable")` if the store is full or Valkey is unreachable."""

    async def create(self, record: StreamRecord) -> StreamLog:
        """Return a new log, or the existing log with the same `record.idempotency_key`.

        If the existing log is `record.replaces`, the new one takes over the key atomically.
        """

    async def find(self, stream_id: str) -> StreamLog | None: ...

    async def find_by_idempotency_key(self, idempotency_key: str) -> StreamLog | None: ...

    async def wait_until_shared(self, log: StreamLog) -> None:
        """Return when other replicas can read the current entries of `log`, or are unreachable."""

    async def abort(self, stream_id: str, owner: str) -> bool:
        """Cancels `owner`'s live stream, resumable or not. False if there is none."""

    async def erase_session(self, session: str) -> None:
        """Removes a session's finished runs now, and a live one when it ends."""

    async def close(self) -> None: ...


async def open_store(settings: Settings, abort_local_stream: LocalAbortCallback) -> StreamStore:
    if settings.valkey_url is None:
        store = MemoryStore(settings, abort_local_stream)
    else:
        from streamweir.storage.streams.valkey.store import ValkeyStore

        store = ValkeyStore(settings, abort_local_stream)
    await store.start()
    return store
