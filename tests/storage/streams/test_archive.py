"""Saving, loading and erasing streams, on a store without a server."""

import asyncio
import os
import random
import time
from contextlib import asynccontextmanager

import pytest

from streamweir.settings import Settings
from streamweir.storage.streams.archive import segments
from streamweir.storage.streams.event_log import StreamRecord
from streamweir.storage.streams.store import open_store


@pytest.fixture
def run_store(tmp_path):
    @asynccontextmanager
    async def run_store(**values):
        settings = Settings(database_url=f"sqlite:///{tmp_path}/test.db", **values)
        store = await open_store(settings, lambda *_: False)
        try:
            yield store
        finally:
            await store.close()

    return run_store


@pytest.fixture
def restart_store(run_store):
    """Opens a store, adds `new_ids`, closes it, and returns those of `stream_ids` that it had."""

    async def restart_store(stream_ids, new_ids, values):
        async with run_store(**values) as store:
            found_ids = [name for name in stream_ids if await store.find(name)]
            for name in found_ids:
                assert (await store.find(name)).entries == create_entries(name)
            for name in new_ids:
                await add_stream(store, name)
            return found_ids

    return lambda stream_ids=(), new_ids=(), **values: asyncio.run(
        restart_store(stream_ids, new_ids, values)
    )


def create_entries(stream_id):
    return [b'{"text":"<%b>"}' % stream_id.encode(), b"{}"]


async def add_stream(store, stream_id, session=None):
    log = await store.create(StreamRecord(stream_id, "", "token", session=session))
    log.append(create_entries(stream_id), last=True)


def read_segments(directory):
    return b"".join(path.read_bytes() for path in directory.rglob("*.streams"))


def shift_wall_clock(monkeypatch, seconds):
    get_time = time.time
    monkeypatch.setattr(time, "time", lambda: get_time() + seconds)


@pytest.mark.parametrize("seed", range(20))
def test_corruption_loses_and_erases_only_the_affected_streams(restart_store, tmp_path, seed):
    stream_ids, generator = list("abcdef"), random.Random(seed)
    restart_store(new_ids=stream_ids)
    (path,) = tmp_path.rglob("*.streams")
    content = bytearray(path.read_bytes())
    offset = generator.randrange(len(content))
    damaged_index = content.count(0x1E, 0, offset + 1) - 1
    expected_ids = stream_ids[:damaged_index]
    if seed % 2:
        del content[offset:]
    else:
        content[offset] ^= 1 << generator.randrange(8)
        expected_ids += stream_ids[damaged_index + 1 :]
    path.write_bytes(content)

    assert restart_store(stream_ids) == expected_ids
    assert b"<%b>" % stream_ids[damaged_index].encode() not in read_segments(tmp_path)
    assert restart_store(stream_ids) == expected_ids


def test_a_newer_segment_and_a_damaged_slot_file_lose_no_other_stream(
    restart_store, tmp_path, monkeypatch, caplog
):
    restart_store(new_ids=["current"])
    with monkeypatch.context() as patch:
        patch.setattr(segments, "FORMAT_VERSION", segments.FORMAT_VERSION + 1)
        restart_store(new_ids=["newer"])
    next(tmp_path.rglob("*.slot")).write_bytes(b"\xff" * 100)

    assert restart_store(["current", "newer"]) == ["current"]
    assert "newer version" in caplog.text
    assert b"<newer>" not in read_segments(tmp_path)


def test_downtime_counts_toward_the_retention(restart_store, tmp_path, monkeypatch):
    restart_store(new_ids=["old"])
    shift_wall_clock(monkeypatch, 200)
    assert restart_store(["old"], ["new"]) == ["old"]

    shift_wall_clock(monkeypatch, 200)

    assert restart_store(["old", "new"], timeouts={"retention": 3600}) == ["new"]
    assert b"<old>" not in read_segments(tmp_path)


def test_a_stream_that_is_evicted_or_does_not_fit_is_erased(restart_store, tmp_path):
    restart_store(new_ids=["a", "b", "c"])

    assert restart_store(["a", "b", "c"], ["d"], limits={"store_bytes": 5000}) == ["b", "c"]

    assert b"<b>" not in read_segments(tmp_path)
    assert restart_store(["a", "b", "c", "d"]) == ["c", "d"]


def test_live_stream_is_saved_with_a_terminal_event(run_store):
    async def run_scenario():
        async with run_store() as store:
            await store.create(StreamRecord("run", "", "token", "run"))
        async with run_store() as store:
            return (await store.find("run")).entries

    assert b'"status":"failed"' in asyncio.run(run_scenario())[-1]


def test_streams_are_copied_when_the_port_changes(restart_store, tmp_path):
    restart_store(new_ids=["a"], port=8001)

    assert restart_store(["a"], port=8003, api_key="another-gateway-0123456789") == []
    assert [restart_store(["a"], port=port) for port in (8002, 8002, 8001)] == [["a"]] * 3

    restart_store(port=8002, persist_streams=False)
    assert not list(tmp_path.rglob("*.streams"))


def test_running_gateway_erases_streams_of_a_stopped_gateway(run_store, tmp_path, monkeypatch):
    async def run_scenario():
        async with run_store(port=8001) as running_store:
            async with run_store(port=8002) as stopped_store:
                await add_stream(stopped_store, "run", session="session")
                await add_stream(stopped_store, "response")

            await running_store.erase_session("session")
            assert b"<run>" not in read_segments(tmp_path)
            assert b"<response>" in read_segments(tmp_path)

            shift_wall_clock(monkeypatch, 301)
            async with asyncio.timeout(15):
                while list(tmp_path.rglob("*.streams")):  # noqa: ASYNC110 (a thread deletes it)
                    await asyncio.sleep(0.05)

    asyncio.run(run_scenario())


def test_a_successor_waits_for_its_predecessor_to_save(run_store):
    async def find_in_successor():
        async with run_store() as store:
            return await store.find("a")

    async def run_scenario():
        async with run_store() as store:
            await add_stream(store, "a")
            successor = asyncio.create_task(find_in_successor())
            await asyncio.sleep(0.2)
        return await successor

    assert asyncio.run(run_scenario()).entries == create_entries("a")


def test_another_users_directory_is_not_used(restart_store, tmp_path, monkeypatch, caplog):
    directory = tmp_path / "retained-streams"
    directory.mkdir()
    if os.geteuid() == 0:
        os.chown(directory, 12345, -1)
    else:
        monkeypatch.setattr(os, "geteuid", lambda: 12345)

    restart_store(new_ids=["a"])

    assert not list(directory.iterdir())
    assert "belongs to another user" in caplog.text
