"""Store operations that sessions use and that no stream route exposes."""

import asyncio
import gc
import weakref
from contextlib import AsyncExitStack

import pytest

from streamweir.common.errors import GatewayError
from streamweir.settings import Settings
from streamweir.storage.streams.event_log import StreamRecord
from streamweir.storage.streams.store import open_store


@pytest.fixture(params=["memory", "replicas"])
def run_with_stores(request, tmp_path):
    """Runs a coroutine function on the store that owns the streams and on one that reads them."""
    url = request.getfixturevalue("redis").url if request.param == "replicas" else None

    async def run_async(run_scenario, settings):
        async with AsyncExitStack() as stack:
            stores = [await open_store(settings, lambda *_: False) for _ in range(2 if url else 1)]
            for store in stores:
                stack.push_async_callback(store.close)
            await run_scenario(stores[0], stores[-1])

    locations = {"valkey_url": url, "database_url": f"sqlite:///{tmp_path}/test.db"}
    return lambda run_scenario, **settings: asyncio.run(
        run_async(run_scenario, Settings(**locations, **settings))
    )


async def create_finished_run(owner, other, name, session=None, entry=b"{}"):
    log = await owner.create(StreamRecord(name, "", "token", "run", session=session))
    log.append([entry], last=True)
    reader = (await other.find(name)).open_reader()
    assert (await reader.read_batch()).entries == [entry]
    return reader


def test_erasing_a_session_removes_its_runs_and_no_others(run_with_stores):
    async def run_scenario(owner, other):
        for name in ("a1", "a2", "b1"):
            (await create_finished_run(owner, other, name, session=name[0])).close()

        await other.erase_session("a")

        for store in (other, owner):
            is_present = [bool(await store.find(name)) for name in ("a1", "a2", "b1")]
            assert is_present == [False, False, True]

    run_with_stores(run_scenario)


def test_a_run_that_outlives_its_session_is_removed_when_it_ends(run_with_stores):
    async def run_scenario(owner, other):
        log = await owner.create(StreamRecord("run", "", "token", "run", session="a"))
        await other.erase_session("a")

        log.append([b"{}"], last=True)

        async with asyncio.timeout(15):
            while await owner.find("run"):  # noqa: ASYNC110 (Valkey's copy expires)
                await asyncio.sleep(0.1)

    run_with_stores(run_scenario)


def test_log_pinned_by_a_stalled_reader_counts_against_the_capacity(run_with_stores):
    async def run_scenario(owner, _):
        stalled_reader = await create_finished_run(owner, owner, "large", entry=b"x" * 200_000)
        (await create_finished_run(owner, owner, "evicts it")).close()

        with pytest.raises(GatewayError, match="store_bytes"):
            await create_finished_run(owner, owner, "refused")
        stalled_reader.close()
        await create_finished_run(owner, owner, "admitted")

    run_with_stores(run_scenario, limits={"store_bytes": 100_000})


def test_expired_log_is_garbage_collected(run_with_stores):
    async def run_scenario(owner, other):
        (await create_finished_run(owner, other, "run")).close()
        logs = weakref.WeakSet([await owner.find("run"), await other.find("run")])
        for _ in range(100):
            await asyncio.sleep(0.2)
            gc.collect()
            if not logs:
                break
        assert not logs

    run_with_stores(run_scenario, timeouts={"retention": 1})
