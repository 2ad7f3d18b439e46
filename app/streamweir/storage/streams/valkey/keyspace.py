"""The layout of the data in Valkey, and the commands that read and write it.

Each stream is one Valkey stream whose items concatenate to its events, one per line. An item's id
is the byte offset of its end, and its only field names its kind: the record (id 0), more `events`,
the `last` events, or a `cut`, which another replica adds when it declares the owner lost.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final, Literal, NamedTuple

import msgspec
from redis import ResponseError
from redis.asyncio import Redis

from streamweir.storage.streams.event_log import RECOVERY_START_INDEX, StreamRecord
from streamweir.storage.streams.valkey.connection import reset_connections

# The offset that means that Valkey does not have the stream.
MISSING_OFFSET: Final = -1
# A replica's lease expires this long after its last write.
LEASE_SECONDS: Final = 5
_STREAM_PREFIX: Final = "streamweir:stream:"
_IDEMPOTENCY_PREFIX: Final = "streamweir:idempotency:"
_REPLICA_PREFIX: Final = "streamweir:replica:"
# Large events are split, so that no command or reply exceeds the timeout on every retry.
MAX_ITEM_BYTES: Final = 128 * 1024
ITEMS_PER_PAGE: Final = 32

# A write applies only if it starts at the stream's current end offset, so it has no effect when it
# is duplicated, or follows data loss or a `cut`. The result is always the current end offset.
_WRITE_SCRIPT: Final = """
local results = {redis.call('SET', KEYS[1], ARGV[1], 'EX', ARGV[2], 'GET') or '0'}
for n = 1, (#KEYS - 1) / 2 do
  local stream, claim = KEYS[2 * n], KEYS[2 * n + 1]
  local start_offset, end_offset, kind, body, expiry, replaced = unpack(ARGV, 6 * n - 3, 6 * n + 2)
  local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
  local stored = newest and string.match(newest[1], '%d+') or '-1'
  local holder = claim ~= stream and redis.call('GET', claim)
  if holder == replaced then holder = false end
  if kind == 'claim' and holder then
    results[n + 1] = holder
  else
    if stored == start_offset and end_offset ~= start_offset then
      redis.call('XADD', stream, end_offset .. '-1', kind, body)
      stored = end_offset
    end
    if redis.call('PEXPIRE', stream, expiry) == 1 and claim ~= stream then
      if not holder then redis.call('SET', claim, stream) end
      if not holder or holder == stream then redis.call('PEXPIRE', claim, expiry) end
    end
    results[n + 1] = tonumber(stored)
  end
end
return results
"""

# A `claim` is a record that is written only if its idempotency key is free, or is held by the
# stream that it replaces.
ItemKind = Literal[b"claim", b"record", b"events", b"last", b"cut"]


class ReplicatedStreamHeader(msgspec.Struct):
    record: StreamRecord
    replica: str


class WriteCommand(NamedTuple):
    """Appends `body` at `start_offset`. If both offsets are equal, it only sets the expiry."""

    record: StreamRecord
    start_offset: int
    end_offset: int
    kind: ItemKind
    body: bytes
    expiry_ms: int


class ValkeyStreamItem(NamedTuple):
    end_offset: int
    kind: ItemKind
    body: bytes


class Keyspace:
    def __init__(self, client: Redis, writing_client: Redis) -> None:
        """`writing_client` is separate, so that heartbeats never queue behind lookups."""
        # The library's annotations cover both protocols and both text modes at once.
        self._client: Any = client
        self._clients = client, writing_client
        self._write_script = writing_client.register_script(_WRITE_SCRIPT)

    async def write(
        self, replica: str, heartbeat_number: int, writes: Iterable[WriteCommand]
    ) -> tuple[int, list[int | str]]:
        """Send `writes` and renew the lease. Returns the previous heartbeat number and the results.

        Each result is the number of bytes stored or, for a rejected claim, the id of the stream
        that holds the idempotency key.
        """
        keys = [_REPLICA_PREFIX + replica]
        values: list[int | bytes | str] = [heartbeat_number, LEASE_SECONDS]
        for write in writes:
            stream_key, idempotency_key = (
                _STREAM_PREFIX + write.record.id,
                write.record.idempotency_key,
            )
            keys += (
                stream_key,
                _IDEMPOTENCY_PREFIX + idempotency_key if idempotency_key else stream_key,
            )
            values += (*write[1:], _STREAM_PREFIX + (write.record.replaces or ""))
        previous_heartbeat, *results = await self._write_script(keys, values)
        return int(previous_heartbeat), [
            result if isinstance(result, int) else _parse_stream_id(result) for result in results
        ]

    async def mark_owner_lost(self, stream_id: str) -> None:
        try:
            key = _STREAM_PREFIX + stream_id
            await self._client.xadd(
                key, {"cut": ""}, id=f"{RECOVERY_START_INDEX}-1", nomkstream=True
            )
        except ResponseError as error:
            # "equal or smaller" means that another replica has already added the `cut`.
            if "equal or smaller" not in str(error):
                raise

    async def read_header(self, stream_id: str) -> ReplicatedStreamHeader | None:
        items = _parse_items(await self._client.xrange(_STREAM_PREFIX + stream_id, "0-1", "0-1"))
        return msgspec.json.decode(items[0].body, type=ReplicatedStreamHeader) if items else None

    async def find_stream_id(self, idempotency_key: str) -> str | None:
        stream_key = await self._client.get(_IDEMPOTENCY_PREFIX + idempotency_key)
        return _parse_stream_id(stream_key) if stream_key else None

    async def read(
        self, offsets: Mapping[str, int], block_ms: int | None = None
    ) -> dict[str, list[ValkeyStreamItem]]:
        """For each stream id in `offsets`, return a page of the items that end after its offset."""
        streams = {
            _STREAM_PREFIX + stream_id: f"{offset}-1" for stream_id, offset in offsets.items()
        }
        reply = await self._client.xread(streams, ITEMS_PER_PAGE, block_ms)
        return {_parse_stream_id(key): _parse_items(items) for key, items in reply}

    async def find_missing(self, streams: set[str], replicas: set[str]) -> set[str]:
        """Return the stream ids and replica names that have no key in Valkey."""
        keys = {stream_id: _STREAM_PREFIX + stream_id for stream_id in streams}
        keys |= {replica: _REPLICA_PREFIX + replica for replica in replicas}
        async with self._client.pipeline(transaction=False) as pipeline:
            for key in keys.values():
                pipeline.exists(key)
            results = await pipeline.execute()
        return {name for name, exists in zip(keys, results, strict=True) if not exists}

    async def reset_connections(self, error: Exception) -> None:
        for client in self._clients:
            await reset_connections(client, error)


def _parse_stream_id(stream_key: bytes) -> str:
    return stream_key.decode().removeprefix(_STREAM_PREFIX)


def _parse_items(reply: list[tuple[bytes, dict[ItemKind, bytes]]]) -> list[ValkeyStreamItem]:
    return [ValkeyStreamItem(int(item_id[:-2]), *fields.popitem()) for item_id, fields in reply]
