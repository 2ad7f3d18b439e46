"""A key that overloads the stream store does not affect a key within its fair share."""

import asyncio
import random
from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest

from streamweir.common.errors import GatewayError
from streamweir.settings import Settings
from streamweir.storage.streams.event_log import StreamRecord
from streamweir.storage.streams.store import open_store
from tests.storage.streams.conftest import KEYS_TOML
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.resumable_streams import (
    API,
    KEYS,
    create_paused_script,
    create_stream,
    extract_events,
    fetch_stream_status,
    read_frames,
    request_stream,
)
from tests.support.server import iter_frames, read_until
from tests.support.upstream import wait_until

SMALL_STORE = '[limits]\nstore_bytes = "1MB"'
BOB = {"x-api-key": KEYS["bob"]}


def start_live_stream(server, upstream, exit_stack, byte_count, headers=None):
    """Returns the stream, once it holds `byte_count` bytes of text."""
    script, _ = create_paused_script(upstream, ["x" * byte_count])
    stream = create_stream(server, script, headers)
    path = f"/v1/streams/{stream['id']}"
    exit_stack.callback(server.http.delete, path, headers=headers)
    wait_until(lambda: get_message_text(server.http.get(path, headers=headers).json()["message"]))
    return stream


@pytest.fixture
def exit_stack(start_replica_pair):
    with ExitStack() as stack:
        yield stack


def test_overloading_key_evicts_only_its_own_streams_and_idempotency_keys(
    start_replica_pair, upstream
):
    owner, other = start_replica_pair(SMALL_STORE)
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    headers = BOB | {"idempotency-key": script.name}
    stream = create_stream(owner, script, headers)
    expected_frames = read_frames(owner, stream["url"])

    overload_script = upstream.add_script(build_stream_body(API, TextSpec("x" * 50_000)))
    overload_urls = []
    for _ in range(20):
        overload_urls.append(create_stream(owner, overload_script)["url"])
        read_frames(owner, overload_urls[-1])
    wait_until(lambda: request_stream(other, overload_urls[0]).status_code == 404)

    assert read_frames(other, stream["url"]) == expected_frames
    assert create_stream(other, script, headers) == stream
    assert len(script.requests) == 1


def test_only_the_key_that_fills_the_store_is_rejected(start_replica_pair, upstream, exit_stack):
    owner, _ = start_replica_pair(SMALL_STORE)
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    start_live_stream(owner, upstream, exit_stack, 850_000)

    assert owner.post(script.model, resumable=True).status_code == 503
    assert owner.fetch_events(script.model, BOB, resumable=True)[-1]["type"] == "done"


def test_many_small_live_streams_do_not_abort_another_keys_larger_one(
    start_replica_pair, upstream, exit_stack
):
    owner, _ = start_replica_pair(SMALL_STORE)
    overload_script, _ = create_paused_script(upstream, ["x" * 70_000])
    for _ in range(10):
        stream = create_stream(owner, overload_script)
        exit_stack.callback(owner.http.delete, f"/v1/streams/{stream['id']}")
        wait_until(
            lambda stream=stream: get_message_text(fetch_stream_status(owner, stream)["message"])
        )

    stream = start_live_stream(owner, upstream, exit_stack, 400_000, BOB)

    wait_until(
        lambda: any(request.disconnect_event.is_set() for request in overload_script.requests)
    )
    assert owner.http.get(f"/v1/streams/{stream['id']}", headers=BOB).json()["status"] == "running"


def test_remote_logs_of_one_key_do_not_block_another_key(start_gateway, redis, upstream):
    owner, other = (
        start_gateway(f"{config}\n{KEYS_TOML}", STREAMWEIR_VALKEY_URL=redis.url)
        for config in ("", SMALL_STORE)
    )
    owner.http.headers["x-api-key"] = KEYS["alice"]
    large_stream = create_stream(owner, create_paused_script(upstream, ["x" * 1_100_000])[0])
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    alice_stream, bob_stream = create_stream(owner, script), create_stream(owner, script, BOB)

    with other.http.stream("GET", large_stream["url"]) as response:
        frames = iter_frames(response)
        read_until(frames, "text_delta")

        assert request_stream(other, alice_stream["url"]).status_code == 503
        assert (
            assert_event_grammar(extract_events(read_frames(other, bob_stream["url"])))["type"]
            == "done"
        )
    owner.http.delete(f"/v1/streams/{large_stream['id']}")


@pytest.mark.parametrize("seed", range(5))
def test_random_traffic_never_affects_a_key_within_its_share(seed, tmp_path):
    capacity, weights = 400_000, {"a": 20, "b": 5, "c": 1, "d": 1}
    share = capacity / len(weights)
    settings = Settings(
        limits={"store_bytes": capacity},
        database_url=f"sqlite:///{tmp_path}/test.db",
        persist_streams=False,
    )
    generator, logs, outcome_counts = random.Random(seed), [], Counter()

    finished_logs = []

    def append_entry(log, entry, *, is_last):
        if is_last:
            finished_logs.append(log)
        log.append([entry], last=is_last)

    def count_bytes(owner):
        return sum(log.size for log in logs if log.record.owner == owner)

    def abort_stream(log, _error):
        outcome_counts["aborted"] += 1
        assert count_bytes(log.record.owner) > share
        append_entry(log, b"{}", is_last=True)

    async def run_traffic():
        store = await open_store(settings, lambda *_: False)
        for index in range(1500):
            owner = generator.choices(list(weights), list(weights.values()))[0]
            live_logs = [log for log in logs if log.record.owner == owner and not log.is_finished]
            if live_logs and generator.random() < 0.75:
                entry = b"x" * generator.choice([10, 1000, 30_000])
                append_entry(generator.choice(live_logs), entry, is_last=generator.random() < 0.2)
            else:
                try:
                    logs.append(log := await store.create(StreamRecord(str(index), owner, "")))
                    log.attach_producer(partial(abort_stream, log))
                    log.append([b"{}"])
                except GatewayError:
                    outcome_counts["refused"] += 1
                    assert count_bytes(owner) > 0.8 * share
            await asyncio.sleep(0)
            evicted_logs = [log for log in logs if not await store.find(log.record.id)]
            for log in sorted(evicted_logs, key=finished_logs.index):
                outcome_counts["evicted"] += 1
                assert count_bytes(log.record.owner) > share
                logs.remove(log)
            assert sum(log.size for log in logs if not log.is_finished) <= capacity
        await store.close()

    loop_errors = []
    with asyncio.Runner() as runner:
        runner.get_loop().set_exception_handler(lambda _, context: loop_errors.append(context))
        runner.run(run_traffic())

    assert not loop_errors
    assert outcome_counts.keys() == {"aborted", "refused", "evicted"}
