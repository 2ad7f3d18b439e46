"""Failures that occur only with Valkey: the loss of a replica, or of Valkey itself."""

import signal
import time
from contextlib import ExitStack, contextmanager

from redis import Redis

from tests.support import services
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
)
from tests.support.resumable_streams import (
    API,
    TEXT,
    create_paused_script,
    create_stream,
    extract_events,
    fetch_stream_status,
    read_frames,
    request_stream,
)
from tests.support.server import iter_frames, read_until
from tests.support.tampering_proxy import TamperingProxy
from tests.support.upstream import HANG, Reply, wait_until


@contextmanager
def suspend_process(process):
    process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


@contextmanager
def open_stream_reader(server, stream, until="text_delta"):
    """Yield the frames up to the first of type `until`, and an iterator of the remaining ones."""
    with server.http.stream("GET", stream["url"]) as response:
        frames = iter_frames(response)
        yield read_until(frames, until), frames


def can_start_stream(server):
    return server.post("demo/echo", "/v1/streams").status_code == 202


def test_all_readers_get_the_same_recovery_events_when_the_owner_dies(
    start_replica, shared_replicas, upstream
):
    owner, (first_replica, second_replica) = start_replica(), shared_replicas
    frames = build_frames(
        API, ThinkingSpec("hm", signature="s"), TextSpec("Hi"), ToolCallSpec("f", '{"a":')
    )
    stream = create_stream(owner, upstream.add_script(Reply(*frames[:-3], HANG)))
    polled_stream = create_stream(owner, create_paused_script(upstream)[0])

    with (
        open_stream_reader(first_replica, stream, "toolcall_delta") as (
            initial_frames,
            remaining_frames,
        ),
        open_stream_reader(second_replica, stream, "toolcall_delta") as (_, other_remaining_frames),
    ):
        owner.process.kill()
        assert fetch_stream_status(first_replica, polled_stream)["status"] == "running"
        assert first_replica.http.delete(f"/v1/streams/{polled_stream['id']}").status_code == 503
        recovery_frames = list(remaining_frames)
        assert list(other_remaining_frames) == recovery_frames

    terminal = assert_event_grammar(extract_events(initial_frames + recovery_frames))
    assert (terminal["error"]["code"], terminal["error"]["retryable"]) == ("unavailable", True)
    assert terminal["message"]["content"][-1]["rawArguments"] == '{"a":'
    assert terminal["message"]["usage"]["estimated"]
    assert terminal["message"]["usage"]["input"] > 0
    assert read_frames(start_replica(), stream["url"]) == initial_frames + recovery_frames
    assert read_frames(first_replica, stream["url"], recovery_frames[0][0]) == recovery_frames[1:]
    assert request_stream(first_replica, stream["url"], recovery_frames[-1][0]).status_code == 204
    assert (
        wait_until(lambda: fetch_stream_status(first_replica, polled_stream).get("error"))["code"]
        == "unavailable"
    )
    assert (
        first_replica.fetch_events("demo/echo", messages=[terminal["message"]], prompt="On")[-1][
            "type"
        ]
        == "done"
    )


def test_reader_ahead_of_replication_gets_one_terminal_event(
    module_redis, shared_replicas, start_gateway, upstream
):
    script, resume_event = create_paused_script(upstream)
    other = shared_replicas.other
    with TamperingProxy(module_redis.port) as proxy:
        owner = start_gateway(STREAMWEIR_VALKEY_URL=f"valkey://127.0.0.1:{proxy.port}")
        stream = create_stream(owner, script)
        wait_until(lambda: get_message_text(fetch_stream_status(other, stream)["message"]))
    resume_event.set()
    from_owner = read_frames(owner, stream["url"])
    chunks_from_owner = read_frames(owner, stream["url"] + "&format=chunks")
    owner.process.kill()

    assert from_owner[-1][1]["type"] == "done"
    assert request_stream(other, stream["url"], from_owner[-1][0]).status_code == 204
    recovery_frames = read_frames(other, stream["url"], from_owner[4][0])
    assert [event["type"] for event in extract_events(recovery_frames)] == ["text_end", "error"]
    for frame_id, _ in from_owner[2:-1]:
        assert read_frames(other, stream["url"], frame_id) == recovery_frames
    chunks = read_frames(other, stream["url"] + "&format=chunks", chunks_from_owner[3][0])
    assert [chunk["type"] for chunk in extract_events(chunks)] == ["block-end", "usage", "finish"]


def test_owner_declared_lost_aborts_and_serves_the_recovery_events(shared_replicas, upstream):
    owner, other = shared_replicas
    script, _ = create_paused_script(upstream)
    stream = create_stream(owner, script)
    with (
        open_stream_reader(other, stream) as (initial_frames, remaining_frames),
        suspend_process(owner.process),
    ):
        assert other.http.delete(f"/v1/streams/{stream['id']}").status_code == 503
        all_frames = [*initial_frames, *remaining_frames]

    assert script.requests[0].disconnect_event.wait(15)
    assert assert_event_grammar(extract_events(all_frames))["error"]["code"] == "unavailable"
    assert read_frames(owner, stream["url"]) == all_frames


def test_streams_survive_a_long_outage_with_data_loss(redis, start_gateway, upstream):
    config = "[timeouts]\nresume_grace = 3"
    owner, other = (start_gateway(config, STREAMWEIR_VALKEY_URL=redis.url) for _ in range(2))
    (script, resume_event), (local_script, local_resume_event) = (
        create_paused_script(upstream),
        create_paused_script(upstream),
    )
    headers = {"idempotency-key": "once"}
    stream, local_stream = create_stream(owner, script), create_stream(owner, local_script, headers)

    with (
        open_stream_reader(other, stream) as (initial_frames, remaining_frames),
        open_stream_reader(owner, local_stream) as (local_initial_frames, local_remaining_frames),
    ):
        time.sleep(1)
        redis.stop()
        rejected_response = owner.post("demo/echo", resumable=True)
        assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (
            503,
            "1",
        )
        assert "Valkey" in rejected_response.json()["error"]["message"]
        assert owner.fetch_events("demo/echo")[-1]["type"] == "done"
        assert request_stream(other, local_stream["url"]).status_code == 503
        as_event_source = other.http.get(
            local_stream["url"], headers={"accept": "text/event-stream"}
        )
        assert (as_event_source.status_code, as_event_source.text[0]) == (200, ":")
        local_resume_event.set()
        local_frames = [*local_initial_frames, *local_remaining_frames]
        # Longer than the grace period, and than it takes to declare an owner lost.
        time.sleep(7)
        redis.start()
        wait_until(lambda: can_start_stream(owner))
        resume_event.set()
        assert (
            get_message_text(
                assert_event_grammar(extract_events([*initial_frames, *remaining_frames]))[
                    "message"
                ]
            )
            == TEXT
        )

    assert assert_event_grammar(extract_events(local_frames))["type"] == "done"
    assert read_frames(other, local_stream["url"]) == local_frames
    assert create_stream(other, local_script, headers) == local_stream
    assert owner.output.count("Valkey is unavailable") == 1


def test_stream_is_found_immediately_after_data_loss(shared_replicas, upstream, valkey_client):
    owner, other = shared_replicas
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    headers = {"idempotency-key": script.name}
    stream = create_stream(owner, script, headers)
    all_frames = read_frames(owner, stream["url"])

    valkey_client.flushall()
    assert create_stream(other, script, headers) == stream
    assert read_frames(other, stream["url"]) == all_frames


def test_unresponsive_valkey_delays_no_reader_and_frees_rejected_idempotency_keys(
    module_redis, shared_replicas, upstream
):
    owner, other = shared_replicas
    script, resume_event = create_paused_script(upstream)
    stream, headers = create_stream(owner, script), {"idempotency-key": script.name}
    with suspend_process(module_redis.process):
        resume_event.set()
        all_frames = read_frames(owner, stream["url"])
        assert owner.post(script.model, "/v1/streams").status_code == 503
        assert owner.post(script.model, headers=headers).status_code == 503

    wait_until(lambda: can_start_stream(owner))
    assert read_frames(other, stream["url"]) == all_frames
    assert other.fetch_events(script.model, headers)[-1]["type"] == "done"
    assert len(script.requests) == 2


def test_replicas_reconnect_after_a_failover_that_leaves_connections_open(
    redis, start_gateway, upstream
):
    with ExitStack() as stack:
        valkey_client = stack.enter_context(Redis.from_url(redis.url, protocol=2))
        new_primary, proxy = services.RedisServer(), stack.enter_context(TamperingProxy(redis.port))
        stack.callback(new_primary.stop)
        config, url = (
            build_key_toml("web", concurrent_streams=5),
            f"valkey://127.0.0.1:{proxy.port}",
        )
        owner, other = (start_gateway(config, STREAMWEIR_VALKEY_URL=url) for _ in range(2))
        for server in (owner, other):
            server.http.headers.update(build_auth_headers("web"))
            wait_until(lambda server=server: can_start_stream(server))

        proxy.target_port = new_primary.port
        valkey_client.replicaof("127.0.0.1", new_primary.port)

        wait_until(lambda: can_start_stream(owner) and can_start_stream(other))
        wait_until(lambda: not valkey_client.pubsub_channels())
        with owner.open_stream(create_paused_script(upstream)[0].model) as response:
            path = f"/v1/streams/{response.headers['x-stream-id']}"
            wait_until(lambda: other.http.delete(path).status_code == 204)


def test_cancel_ignores_subscribers_that_are_not_replicas(redis, start_gateway):
    server = start_gateway(STREAMWEIR_VALKEY_URL=redis.url)
    with Redis.from_url(redis.url, protocol=2) as client, client.pubsub() as subscription:
        subscription.psubscribe("*")
        wait_until(subscription.get_message)
        assert server.http.delete("/v1/streams/unknown").status_code == 404


def test_gateways_in_other_databases_of_one_server_cannot_cancel(
    module_redis, shared_replicas, start_gateway, upstream
):
    first_replica, second_replica = (
        shared_replicas.owner,
        start_gateway(STREAMWEIR_VALKEY_URL=f"{module_redis.url}/2"),
    )
    stream = create_stream(first_replica, create_paused_script(upstream)[0])

    assert second_replica.http.delete(f"/v1/streams/{stream['id']}").status_code == 404
    assert fetch_stream_status(first_replica, stream)["status"] == "running"
    first_replica.http.delete(f"/v1/streams/{stream['id']}")


def test_full_valkey_does_not_mark_the_owner_lost(shared_replicas, upstream, valkey_client):
    owner, other = shared_replicas
    script, resume_event = create_paused_script(upstream)
    stream = create_stream(owner, script)

    with open_stream_reader(other, stream) as (initial_frames, remaining_frames):
        valkey_client.config_set("maxmemory", 1, "maxmemory-policy", "noeviction")
        try:
            valkey_client.flushall()
            assert not can_start_stream(owner)
            # Longer than it takes to declare a missing stream lost.
            time.sleep(7)
        finally:
            valkey_client.config_set("maxmemory", 0)
        resume_event.set()
        assert (
            get_message_text(
                assert_event_grammar(extract_events([*initial_frames, *remaining_frames]))[
                    "message"
                ]
            )
            == TEXT
        )


def test_a_gateway_starts_without_valkey_and_never_prints_its_password(redis, start_gateway):
    redis.stop()
    server = start_gateway(STREAMWEIR_VALKEY_URL=f"valkey://:p%40ssw0rd@127.0.0.1:{redis.port}/3")
    assert server.fetch_events("demo/echo")[-1]["type"] == "done"
    assert not can_start_stream(server)

    redis.start()
    assert not can_start_stream(server)
    with Redis.from_url(redis.url, protocol=2) as client:
        client.config_set("requirepass", "p@ssw0rd")

    wait_until(lambda: can_start_stream(server))
    assert "ssw0rd" not in server.output


def test_shutdown_replicates_terminal_events(start_replica, shared_replicas, upstream):
    owner, other = start_replica("[timeouts]\ndrain = 0"), shared_replicas.other
    script, _ = create_paused_script(upstream, ["x" * 500_000])
    streams = [create_stream(owner, script) for _ in range(20)]
    wait_until(
        lambda: all(
            get_message_text(fetch_stream_status(owner, stream)["message"]) for stream in streams
        )
    )

    owner.process.terminate()
    owner.process.wait(30)

    for stream in streams:
        assert "shut down" in fetch_stream_status(other, stream)["error"]["message"]


def test_non_resumable_streams_store_nothing_and_readers_share_connections(
    shared_replicas, upstream, valkey_client
):
    owner, other = shared_replicas
    script, resume_event = create_paused_script(upstream)
    existing_keys = set(valkey_client.keys("*"))

    def list_new_keys():
        return set(valkey_client.keys("*")) - existing_keys

    with owner.open_stream(script.model) as response:
        stream_id = response.headers["x-stream-id"]
        assert other.http.delete(f"/v1/streams/{stream_id}").status_code == 204
    assert {key.split(b":")[1] for key in list_new_keys()} <= {b"replica"}
    assert not valkey_client.keys(f"*{stream_id}*")

    with ExitStack() as stack:
        streams = [
            create_stream(owner, script, {"idempotency-key": str(index)}) for index in range(60)
        ]
        readers = [stack.enter_context(open_stream_reader(other, stream)) for stream in streams]
        assert len(valkey_client.client_list()) < 30
        assert all(valkey_client.ttl(key) > 0 for key in list_new_keys())
        resume_event.set()
        assert {
            assert_event_grammar(extract_events([*initial_frames, *remaining_frames]))["type"]
            for initial_frames, remaining_frames in readers
        } == {"done"}
    assert all(0 < valkey_client.ttl(key) <= 300 for key in list_new_keys())


def test_two_workers_share_their_streams(redis, start_gateway, upstream, request):
    valkey_client = Redis.from_url(redis.url, protocol=2)
    request.addfinalizer(valkey_client.close)
    server = start_gateway("", "--workers", "2", STREAMWEIR_VALKEY_URL=redis.url)
    wait_until(lambda: len(valkey_client.keys("streamweir:replica:*")) == 2, 60)
    # A new connection for each request, so that either worker may take it.
    server.http.headers["connection"] = "close"
    script, _ = create_paused_script(upstream)

    def has_read_across_workers():
        stream = create_stream(server, script)
        assert server.http.delete(f"/v1/streams/{stream['id']}").status_code == 204
        assert (
            assert_event_grammar(extract_events(read_frames(server, stream["url"])))["reason"]
            == "aborted"
        )
        return "cmdstat_xread" in valkey_client.info("commandstats")

    wait_until(has_read_across_workers, 60)
