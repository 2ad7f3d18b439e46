"""Sends a query to every process that shares a Valkey database, and collects their replies."""

import asyncio
import secrets
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final

import redis

from streamweir.settings import Settings
from streamweir.storage.streams.valkey.connection import (
    TIMEOUT_SECONDS,
    VALKEY_ERRORS,
    TaskSupervisor,
    create_client,
    reset_connections,
)

_REPLY_TIMEOUT_SECONDS: Final = 1.5
_PING_INTERVAL_SECONDS: Final = 10
_FAILOVER_CHECK_INTERVAL_SECONDS: Final = 5
_ID_LENGTH: Final = 16


class PeerQueryChannel:
    """Separate from `ReplicaChannel`, on which older releases reject an unknown message."""

    def __init__(self, settings: Settings, answer_query: Callable[[bytes], bytes]) -> None:
        self._client: Any = create_client(settings)
        self._answer_query = answer_query
        # Unlike keys, channels are shared by all of a server's databases.
        database = self._client.connection_pool.connection_kwargs.get("db", 0)
        self._query_channel = f"streamweir:queries:{database}".encode()
        self._process_id = _generate_id()
        self._is_subscribed = False
        self._reply_queues: dict[bytes, asyncio.Queue[bytes]] = {}
        self._supervisor = TaskSupervisor()
        self._supervisor.run_forever(self._listen)
        self._supervisor.run_forever(self._reconnect_after_failover)

    async def query_peers(self, query: bytes) -> tuple[list[bytes], bool]:
        """Returns the other processes' replies, and whether all of them replied."""
        query_id, replies = _generate_id(), []
        queue = self._reply_queues[query_id] = asyncio.Queue()
        try:
            async with asyncio.timeout(_REPLY_TIMEOUT_SECONDS):
                message = self._process_id + query_id + query
                subscriber_count = await self._client.publish(self._query_channel, message)
                for _ in range(subscriber_count - self._is_subscribed):
                    replies.append(await queue.get())
                return replies, self._is_subscribed
        except VALKEY_ERRORS:
            return replies, False
        finally:
            del self._reply_queues[query_id]

    async def close(self) -> None:
        await self._supervisor.close()
        with suppress(*VALKEY_ERRORS):
            await self._client.aclose()

    async def _listen(self) -> None:
        try:
            async with self._client.pubsub() as channel:
                await channel.subscribe(self._query_channel, self._query_channel + self._process_id)
                while not self._supervisor.is_closed:
                    if (
                        message := await channel.get_message(timeout=_PING_INTERVAL_SECONDS)
                    ) is None:
                        await channel.ping()
                        message = await channel.get_message(timeout=TIMEOUT_SECONDS)
                    if message is None:
                        raise redis.TimeoutError
                    self._is_subscribed = True
                    if message["type"] == "message":
                        self._dispatch_message(message["channel"], message["data"])
        finally:
            self._is_subscribed = False

    async def _reconnect_after_failover(self) -> None:
        """A demoted primary still serves PING and PUBLISH, so only a write reveals a failover."""
        await asyncio.sleep(_FAILOVER_CHECK_INTERVAL_SECONDS)
        try:
            # No such key exists.
            await self._client.delete(self._query_channel)
        except redis.ResponseError as error:
            await reset_connections(self._client, error)
            return
        # The write may have used a new connection, while the subscription is on the old server.
        reply_channel = self._query_channel + self._process_id
        if self._is_subscribed and not await self._client.publish(reply_channel, b""):
            await self._client.connection_pool.disconnect(inuse_connections=True)

    def _dispatch_message(self, channel: bytes, data: bytes) -> None:
        """A query is a process id, a query id and a body. A reply lacks the process id."""
        first_id, rest = data[:_ID_LENGTH], data[_ID_LENGTH:]
        if channel != self._query_channel:
            if queue := self._reply_queues.get(first_id):
                queue.put_nowait(rest)
        elif first_id != self._process_id:
            reply = rest[:_ID_LENGTH] + self._answer_query(rest[_ID_LENGTH:])
            self._supervisor.run_once(self._client.publish(channel + first_id, reply))


def _generate_id() -> bytes:
    return secrets.token_hex(_ID_LENGTH // 2).encode()
