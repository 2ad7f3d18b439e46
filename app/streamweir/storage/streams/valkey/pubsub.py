"""Pub/sub messages between replicas: reader reports, and commands to abort or erase.

The tags and serialized field names are shared with older releases during a rolling upgrade.
"""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable
from typing import Any, Final

import msgspec
import redis
from redis.asyncio import Redis

from streamweir.storage.streams.valkey.connection import TIMEOUT_SECONDS, TaskSupervisor

# A replica that has sent no reader report for this long is considered dead.
_REPLICA_TIMEOUT_SECONDS: Final = 10


class ReaderReport(msgspec.Struct, tag="Reading", rename={"is_heartbeat": "is_roll_call"}):
    replica: str
    streams: list[str]
    # True for the periodic list of all streams with readers; False for a single access.
    is_heartbeat: bool = False


class AbortCommand(msgspec.Struct, tag="Abort"):
    stream_id: str
    owner: str


class EraseCommand(msgspec.Struct, tag="Erase"):
    session: str


class _CommandRequest(msgspec.Struct, tag="_Question", rename={"command": "order"}):
    replica: str
    id: str
    command: AbortCommand | EraseCommand


class _CommandReply(
    msgspec.Struct, tag="_Answer", rename={"request_id": "question", "is_handled": "is_settled"}
):
    request_id: str
    is_handled: bool


_decode_message: Final = msgspec.json.Decoder(ReaderReport | _CommandRequest | _CommandReply).decode


class ReplicaChannel:
    def __init__(
        self,
        client: Redis,
        replica: str,
        supervisor: TaskSupervisor,
        on_reader_report: Callable[[ReaderReport], None],
        on_command: Callable[[AbortCommand | EraseCommand], Awaitable[bool]],
    ) -> None:
        self.subscribed_event = asyncio.Event()
        self._client: Any = client
        # Unlike keys, channels are shared by all of a server's databases.
        database = client.connection_pool.connection_kwargs.get("db", 0)
        self._broadcast_channel = f"streamweir:signals:{database}"
        self._replica = replica
        self._supervisor = supervisor
        self._on_reader_report = on_reader_report
        self._on_command = on_command
        self._reply_queues: dict[str, asyncio.Queue[bool]] = {}
        self._last_seen_times: dict[str, float] = {}

    async def report_readers(self, streams: list[str], *, is_heartbeat: bool = False) -> None:
        await self._publish(
            self._broadcast_channel, ReaderReport(self._replica, streams, is_heartbeat)
        )

    async def broadcast_command(self, command: AbortCommand | EraseCommand) -> bool:
        """Return True as soon as one replica reports that it has handled `command`.

        Otherwise wait for all replies. Raises `TimeoutError` if a live replica does not reply.
        """
        request_id = secrets.token_hex(8)
        replies = self._reply_queues[request_id] = asyncio.Queue()
        reply_count = 0
        try:
            async with asyncio.timeout(TIMEOUT_SECONDS):
                request = _CommandRequest(self._replica, request_id, command)
                subscriber_count = await self._publish(self._broadcast_channel, request)
                while reply_count < subscriber_count:
                    if await replies.get():
                        return True
                    reply_count += 1
        except TimeoutError:
            # `subscriber_count` also includes monitoring tools and, for minutes, dead hosts.
            if not 0 < len(self._last_seen_times) <= reply_count:
                raise
        finally:
            del self._reply_queues[request_id]
        return False

    async def listen(self) -> None:
        """Receive until the connection fails, or until even our own heartbeats stop arriving."""
        async with self._client.pubsub() as channel:
            await channel.subscribe(
                self._broadcast_channel, f"{self._broadcast_channel}:{self._replica}"
            )
            while not self._supervisor.is_closed:
                message = await channel.get_message(timeout=TIMEOUT_SECONDS)
                if message is None:
                    raise redis.TimeoutError
                self.subscribed_event.set()
                if message["type"] == "message":
                    self._dispatch_message(_decode_message(message["data"]))

    def _dispatch_message(self, message: ReaderReport | _CommandRequest | _CommandReply) -> None:
        if isinstance(message, ReaderReport):
            self._record_live_replica(message.replica)
            self._on_reader_report(message)
        elif isinstance(message, _CommandRequest):
            self._supervisor.run_once(self._handle_request(message))
        elif replies := self._reply_queues.get(message.request_id):
            replies.put_nowait(message.is_handled)

    def _record_live_replica(self, replica: str) -> None:
        self._last_seen_times[replica] = now = time.monotonic()
        if replica == self._replica:
            last_seen_times = self._last_seen_times.items()
            self._last_seen_times = {
                name: seen_at
                for name, seen_at in last_seen_times
                if now - seen_at < _REPLICA_TIMEOUT_SECONDS
            }

    async def _handle_request(self, request: _CommandRequest) -> None:
        reply = _CommandReply(request.id, await self._on_command(request.command))
        await self._publish(f"{self._broadcast_channel}:{request.replica}", reply)

    async def _publish(self, channel: str, message: msgspec.Struct) -> int:
        """Return the number of subscribers that received `message`."""
        return int(await self._client.publish(channel, msgspec.json.encode(message)))
