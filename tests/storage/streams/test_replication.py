import asyncio
import json
from unittest.mock import ANY, MagicMock, Mock

import pytest
import redis
from hypothesis import given
from hypothesis import strategies as st

from streamweir.storage.streams.event_log import StreamRecord
from streamweir.storage.streams.valkey.connection import TaskSupervisor
from streamweir.storage.streams.valkey.keyspace import (
    MAX_ITEM_BYTES,
    ReplicatedStreamHeader,
    ValkeyStreamItem,
)
from streamweir.storage.streams.valkey.pubsub import AbortCommand, EraseCommand, ReplicaChannel
from streamweir.storage.streams.valkey.remote_logs import RemoteLog
from streamweir.storage.streams.valkey.writer import ReplicationCursor

SIZES = st.sampled_from(
    [1, 7, MAX_ITEM_BYTES - 2, MAX_ITEM_BYTES - 1, MAX_ITEM_BYTES, 2 * MAX_ITEM_BYTES + 5]
)


async def assert_replication(flushes, data_loss_flush_number):
    """Valkey loses all data before one flush, so the remote log receives some bytes twice."""
    log = Mock(entries=[], is_finished=False)
    cursor, remote_log = (
        ReplicationCursor(log, 0),
        RemoteLog(ReplicatedStreamHeader(StreamRecord("s", "", ""), ""), Mock(), Mock()),
    )
    for flush_number, entries in enumerate(flushes, 1):
        log.entries += entries
        log.is_finished = flush_number == len(flushes)
        if flush_number == data_loss_flush_number:
            cursor.seek(0)
        while cursor.is_behind(len(log.entries)):
            body, is_last = cursor.build_next_item()
            assert 0 < len(body) <= MAX_ITEM_BYTES
            cursor.seek(cursor.stored_bytes + len(body))
            remote_log.apply_items(
                [ValkeyStreamItem(cursor.stored_bytes, b"last" if is_last else b"events", body)]
            )
        assert (remote_log.entries, remote_log.is_finished) == (log.entries, log.is_finished)


@given(st.lists(st.lists(SIZES, min_size=1, max_size=4), min_size=1, max_size=4), st.integers(1, 5))
def test_remote_log_gets_each_event_once_for_any_item_split(sizes, data_loss_flush_number):
    pattern = b"0123456789a" * MAX_ITEM_BYTES
    asyncio.run(
        assert_replication(
            [[pattern[:size] for size in flush] for flush in sizes], data_loss_flush_number
        )
    )


def test_channel_messages_keep_their_released_encoding():
    sent_messages, handled_commands, reports = [], [], []

    async def publish(_channel, data):
        sent_messages.append(json.loads(data))
        return 0

    async def handle_command(command):
        handled_commands.append(command)
        return True

    report = {"type": "Reading", "replica": "a", "streams": ["s"], "is_roll_call": True}
    abort = {"type": "Abort", "stream_id": "s", "owner": "web"}
    request = {"type": "_Question", "replica": "a", "id": ANY, "order": abort}
    erase_request = request | {"order": {"type": "Erase", "session": "x"}}

    async def exchange_messages():
        client = MagicMock(publish=publish)
        supervisor = TaskSupervisor()
        channel = ReplicaChannel(client, "a", supervisor, reports.append, handle_command)
        await channel.report_readers(["s"], is_heartbeat=True)
        await channel.broadcast_command(AbortCommand("s", "web"))
        await channel.broadcast_command(EraseCommand("x"))
        received = [{"type": "message", "data": json.dumps(sent)} for sent in sent_messages[:2]]
        subscription = client.pubsub().__aenter__.return_value
        subscription.get_message.side_effect = [*received, None]
        with pytest.raises(redis.TimeoutError):
            await channel.listen()
        await asyncio.sleep(0)
        await supervisor.close()

    asyncio.run(exchange_messages())

    reply = {"type": "_Answer", "question": sent_messages[1]["id"], "is_settled": True}
    assert sent_messages == [report, request, erase_request, reply]
    assert (len(reports), handled_commands) == (1, [AbortCommand("s", "web")])
