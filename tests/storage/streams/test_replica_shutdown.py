"""Shutdown of a replica that serves readers of another replica's stream."""

from concurrent.futures import ThreadPoolExecutor

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.resumable_streams import (
    TEXT,
    create_paused_script,
    create_stream,
    extract_events,
    read_frames,
)
from tests.support.server import iter_frames, read_until
from tests.support.upstream import wait_until


def test_remote_readers_resume_elsewhere_after_the_drain_deadline(
    get_module_replica, start_replica, upstream, valkey_client
):
    owner, draining_replica = get_module_replica("owner"), start_replica("[timeouts]\ndrain = 1")
    script, resume_event = create_paused_script(upstream)
    headers = {"idempotency-key": script.name}
    stream = create_stream(owner, script, headers)

    with ThreadPoolExecutor(1) as pool:
        completion = pool.submit(
            draining_replica.post, script.model, "/v1/complete", headers, coalesceMs=0
        )
        wait_until(lambda: "cmdstat_xread" in valkey_client.info("commandstats"))
        with draining_replica.http.stream("GET", stream["url"]) as response:
            frames = iter_frames(response)
            received_frames = read_until(frames, "text_delta")
            draining_replica.process.terminate()
            received_frames += frames
    resume_event.set()

    assert (completion.result().status_code, completion.result().headers["retry-after"]) == (
        503,
        "1",
    )
    assert draining_replica.process.wait(30) == 0
    all_frames = received_frames + read_frames(owner, stream["url"], received_frames[-1][0])
    assert get_message_text(assert_event_grammar(extract_events(all_frames))["message"]) == TEXT


def test_draining_replica_rejects_new_remote_readers(get_module_replica, start_replica, upstream):
    owner, draining_replica = get_module_replica("owner"), start_replica()
    script, resume_event = create_paused_script(upstream)
    headers = {"idempotency-key": script.name}
    stream = create_stream(owner, script, headers)

    with draining_replica.http.stream("GET", stream["url"]) as response:
        draining_replica.process.terminate()
        wait_until(lambda: draining_replica.http.get("/readyz").status_code == 503)
        rejected_responses = [
            draining_replica.http.get(stream["url"]),
            draining_replica.post(script.model, "/v1/stream", headers, coalesceMs=0),
            draining_replica.post(script.model, "/v1/complete", headers, coalesceMs=0),
        ]
        resume_event.set()
        assert assert_event_grammar(extract_events(iter_frames(response)))["type"] == "done"

    assert [rejected.status_code for rejected in rejected_responses] == [503] * 3
    assert draining_replica.process.wait(20) == 0
