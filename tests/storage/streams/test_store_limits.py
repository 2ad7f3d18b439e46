"""The grace period, the retention and the size of the store."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_frames, build_stream_body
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
from tests.support.server import iter_frames, parse_events, read_until
from tests.support.upstream import Reply, wait_until

GRACE_SECONDS = 3
SHORT_TIMEOUTS = f"[timeouts]\nresume_grace = {GRACE_SECONDS}\nretention = 2"
SMALL_STORE = '[limits]\nstore_bytes = "1MB"\nopen_streams = 4'


def test_only_streams_without_readers_or_polls_are_aborted(start_replica_pair, upstream):
    owner, other = start_replica_pair(SHORT_TIMEOUTS)
    scripts, resume_events = zip(*(create_paused_script(upstream) for _ in range(4)), strict=True)
    unread_stream, disconnected_stream, polled_stream, read_stream = (
        create_stream(owner, script) for script in scripts
    )

    with other.http.stream("GET", read_stream["url"]) as response:
        with other.http.stream("GET", disconnected_stream["url"]) as closed_response:
            read_until(iter_frames(closed_response), "start")
        for stream, script in zip((unread_stream, disconnected_stream), scripts, strict=False):
            while not script.wait_for_request().disconnect_event.wait(0.1):
                assert fetch_stream_status(other, polled_stream)["status"] == "running"
            assert (
                "resume_grace"
                in wait_until(
                    lambda stream=stream: fetch_stream_status(other, stream).get("error")
                )["message"]
            )
        for resume_event in resume_events:
            resume_event.set()
        assert assert_event_grammar(extract_events(iter_frames(response)))["type"] == "done"
    assert get_message_text(read_frames(other, polled_stream["url"])[-1][1]["message"]) == TEXT


def test_a_finished_stream_expires_with_its_url_and_its_idempotency_key(
    start_replica_pair, upstream
):
    owner, other = start_replica_pair(SHORT_TIMEOUTS)
    script = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    headers = {"idempotency-key": script.name}
    start_time = time.monotonic()
    stream = create_stream(owner, script, headers)

    wait_until(lambda: request_stream(other, stream["url"]).status_code == 404)

    assert time.monotonic() - start_time >= 2
    assert create_stream(other, script, headers)["id"] != stream["id"]


def test_finished_streams_are_evicted_oldest_first(start_replica_pair, upstream):
    owner, other = start_replica_pair(SMALL_STORE)
    text = "x" * 100_000
    script = upstream.add_script(build_stream_body(API, TextSpec(text)))
    urls = []
    for _ in range(5):
        urls.append(create_stream(owner, script)["url"])
        read_frames(owner, urls[-1])

    for url in urls[:2]:
        wait_until(lambda url=url: request_stream(other, url).status_code == 404)
    for url in urls[2:]:
        assert (
            get_message_text(
                assert_event_grammar(extract_events(read_frames(other, url)))["message"]
            )
            == text
        )


def test_store_full_of_live_streams_rejects_only_resumable_requests(start_replica_pair, upstream):
    owner, other = start_replica_pair(SMALL_STORE)
    script, _ = create_paused_script(upstream, ["x" * 850_000])
    small = upstream.add_script(build_stream_body(API, TextSpec("Hi")))
    large_stream = create_stream(owner, script)
    wait_until(lambda: get_message_text(fetch_stream_status(other, large_stream)["message"]))

    rejected_response = owner.post(small.model, resumable=True)

    assert (rejected_response.status_code, rejected_response.headers["retry-after"]) == (503, "1")
    assert "store_bytes" in rejected_response.json()["error"]["message"]
    assert owner.fetch_events(small.model)[-1]["type"] == "done"
    other.http.delete(f"/v1/streams/{large_stream['id']}")
    wait_until(lambda: owner.post(small.model, resumable=True).status_code == 200)


def test_stream_larger_than_the_store_is_aborted_with_its_partial_content(
    start_replica_pair, upstream
):
    owner, _ = start_replica_pair(SMALL_STORE)
    script, _ = create_paused_script(upstream, ["x" * 1_100_000])

    terminal = assert_event_grammar(owner.fetch_events(script.model, resumable=True))

    assert "store_bytes" in terminal["error"]["message"]
    assert len(get_message_text(terminal["message"])) == 1_100_000
    assert script.requests[0].disconnect_event.wait(10)


def test_overflow_aborts_the_largest_stream_instead_of_the_latest(start_replica_pair, upstream):
    owner, _ = start_replica_pair(SMALL_STORE)
    frames = build_frames(API, TextSpec("y" * 400_000))
    resume_event = threading.Event()
    large_stream = create_stream(owner, create_paused_script(upstream, ["x" * 700_000])[0])
    wait_until(lambda: get_message_text(fetch_stream_status(owner, large_stream)["message"]))

    with owner.http.stream("GET", large_stream["url"]) as response:
        small = create_stream(
            owner, upstream.add_script(Reply(*frames[:3], resume_event, *frames[3:]))
        )
        assert (
            "store_bytes" in assert_event_grammar(parse_events(response.read()))["error"]["message"]
        )
    resume_event.set()

    assert assert_event_grammar(extract_events(read_frames(owner, small["url"])))["type"] == "done"


def test_concurrent_starts_respect_the_open_stream_limit(start_replica_pair, upstream):
    owner, other = start_replica_pair(SMALL_STORE)
    script, _ = create_paused_script(upstream)
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda _: owner.post(script.model, "/v1/streams"), range(16)))

    assert sorted(response.status_code for response in responses) == [202] * 4 + [503] * 12
    for response in responses:
        if response.is_success:
            other.http.delete(f"/v1/streams/{response.json()['id']}")
