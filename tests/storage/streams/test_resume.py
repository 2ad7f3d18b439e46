from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.resumable_streams import (
    API,
    KEYS,
    TEXT,
    create_paused_script,
    create_stream,
    extract_events,
    fetch_stream_status,
    read_frames,
    request_stream,
)
from tests.support.server import iter_frames, parse_frames, read_until
from tests.support.upstream import wait_until

MIXED_BLOCKS_BODY = build_stream_body(
    API,
    ThinkingSpec("a", "b", signature="s"),
    TextSpec("c\n", "dé"),
    ToolCallSpec("f", '{"x"', ":1}"),
)
BOB_HEADERS = {"x-api-key": KEYS["bob"]}


@pytest.mark.parametrize("stream_format", ["events", "chunks"])
def test_every_event_id_resumes_with_exactly_the_remaining_events(
    replica_pair, upstream, stream_format
):
    script = upstream.add_script(MIXED_BLOCKS_BODY)
    url = create_stream(replica_pair.owner, script, format=stream_format)["url"]
    all_frames = read_frames(replica_pair.owner, url)

    assert len({frame_id for frame_id, _ in all_frames}) == len(all_frames) > 12
    assert read_frames(replica_pair.other, url) == all_frames
    for index, (frame_id, _) in enumerate(all_frames[:-1], 1):
        assert read_frames(replica_pair.other, url, frame_id) == all_frames[index:]
    assert request_stream(replica_pair.other, url, all_frames[-1][0]).status_code == 204
    assert len(script.requests) == 1


@pytest.mark.parametrize("method", ["GET", "POST"])
def test_repeating_the_request_with_an_id_resumes_a_live_stream(replica_pair, upstream, method):
    script, resume_event = create_paused_script(upstream)
    fields = {"model": script.model, "prompt": "Hi", "resumable": True}
    request = {"params" if method == "GET" else "json": fields}
    with replica_pair.owner.http.stream(method, "/v1/stream", **request) as response:
        initial_frames = read_until(iter_frames(response), "text_delta")

    headers = {"last-event-id": initial_frames[-1][0]}
    with replica_pair.other.http.stream(
        method, "/v1/stream", headers=headers, **request
    ) as response:
        resume_event.set()
        resumed_frames = list(iter_frames(response))

    assert (
        get_message_text(
            assert_event_grammar(extract_events(initial_frames + resumed_frames))["message"]
        )
        == TEXT
    )
    assert len(script.requests) == 1


def test_chunks_have_an_id_to_resume_from_before_any_content(replica_pair, upstream):
    stream = create_stream(
        replica_pair.owner, upstream.add_script(MIXED_BLOCKS_BODY), format="chunks"
    )
    body = replica_pair.other.http.get(
        stream["url"], headers={"accept": "text/event-stream"}
    ).content
    first_id = body.partition(b"\n\n")[0].removeprefix(b"id: ").decode()

    assert read_frames(replica_pair.other, stream["url"], first_id) == parse_frames(body)


def test_many_readers_get_the_same_frames(replica_pair, upstream):
    script, resume_event = create_paused_script(upstream)
    url = create_stream(replica_pair.owner, script)["url"]
    with ThreadPoolExecutor(12) as pool:
        readers = [pool.submit(read_frames, server, url) for server in replica_pair * 6]
        script.wait_for_request()
        resume_event.set()
    first, *other_results = [reader.result() for reader in readers]

    assert get_message_text(assert_event_grammar(extract_events(first))["message"]) == TEXT
    assert other_results == [first] * 11


def test_stream_of_many_batches_is_read_completely(replica_pair, upstream):
    words = [f"{number:>2000}" for number in range(1000)]
    stream = create_stream(
        replica_pair.owner, upstream.add_script(build_stream_body(API, TextSpec(*words)))
    )

    assert get_message_text(
        assert_event_grammar(extract_events(read_frames(replica_pair.other, stream["url"])))[
            "message"
        ]
    ) == "".join(words)


def test_an_id_past_the_end_gets_the_terminal_event(replica_pair, upstream):
    stream = create_stream(replica_pair.owner, upstream.add_script(MIXED_BLOCKS_BODY))

    [(_, event)] = read_frames(replica_pair.other, stream["url"], f"{stream['id']}:9999")

    assert event["type"] == "done"


def test_token_authorizes_only_its_own_stream(replica_pair, upstream):
    script, _ = create_paused_script(upstream)
    first_stream, second_stream = (
        create_stream(replica_pair.owner, script),
        create_stream(replica_pair.owner, script),
    )
    token = {"token": first_stream["url"].partition("token=")[2]}
    with httpx2.Client(base_url=replica_pair.other.url, trust_env=False) as keyless_client:
        assert (
            keyless_client.get("/v1/stream", params={"id": first_stream["id"]}).status_code == 401
        )
        assert (
            keyless_client.get(
                "/v1/stream", params={"id": second_stream["id"], **token}
            ).status_code
            == 404
        )
        assert (
            keyless_client.get("/v1/stream", params={"model": script.model, **token}).status_code
            == 401
        )
        assert (
            keyless_client.delete(f"/v1/streams/{second_stream['id']}", params=token).status_code
            == 404
        )
        assert (
            keyless_client.get(f"/v1/streams/{first_stream['id']}", params=token).json()["status"]
            == "running"
        )
        assert (
            keyless_client.delete(f"/v1/streams/{first_stream['id']}", params=token).status_code
            == 204
        )
        assert (
            parse_frames(keyless_client.get(first_stream["url"]).content)[-1][1]["reason"]
            == "aborted"
        )
    assert fetch_stream_status(replica_pair.other, second_stream)["status"] == "running"


def test_another_api_key_gets_not_found(replica_pair, upstream):
    stream = create_stream(replica_pair.owner, create_paused_script(upstream)[0])
    http, path = replica_pair.other.http, f"/v1/streams/{stream['id']}"

    rejected_responses = [
        http.get(path, headers=BOB_HEADERS),
        http.delete(path, headers=BOB_HEADERS),
        http.get(f"/v1/stream?id={stream['id']}", headers=BOB_HEADERS),
        http.get("/v1/stream", headers={**BOB_HEADERS, "last-event-id": f"{stream['id']}:3.end"}),
        http.get("/v1/stream?id=unknown"),
        http.delete("/v1/streams/unknown"),
    ]

    assert [response.status_code for response in rejected_responses] == [404] * 6
    assert fetch_stream_status(replica_pair.other, stream)["status"] == "running"


def test_status_returns_the_partial_and_then_the_final_message(replica_pair, upstream):
    script, resume_event = create_paused_script(upstream)
    stream = create_stream(replica_pair.owner, script)
    wait_until(lambda: get_message_text(fetch_stream_status(replica_pair.other, stream)["message"]))
    running = fetch_stream_status(replica_pair.other, stream)
    resume_event.set()
    terminal = read_frames(replica_pair.other, stream["url"])[-1][1]

    assert (running["status"], get_message_text(running["message"])) == ("running", "wörd 0\n")
    assert fetch_stream_status(replica_pair.other, stream) == {
        "status": "done",
        "message": terminal["message"],
    }


@pytest.mark.parametrize("resumable", [False, True])
def test_cancel_closes_the_upstream_request_and_notifies_the_reader(
    replica_pair, upstream, resumable
):
    script, _ = create_paused_script(upstream)
    with replica_pair.owner.open_stream(script.model, resumable=resumable) as response:
        frames = iter_frames(response)
        initial_frames = read_until(frames, "text_delta")
        path = f"/v1/streams/{initial_frames[0][1]['id']}"
        assert replica_pair.other.http.delete(path, headers=BOB_HEADERS).status_code == 404
        assert replica_pair.other.http.delete(path).status_code == 204
        status_response = replica_pair.other.http.get(path)
        terminal = assert_event_grammar(extract_events([*initial_frames, *frames]))

    assert (terminal["reason"], get_message_text(terminal["message"])) == ("aborted", "wörd 0\n")
    assert script.requests[0].disconnect_event.wait(10)
    assert status_response.json()["error"]["code"] == ("aborted" if resumable else "not_found")
    assert replica_pair.other.http.delete(path).status_code == (204 if resumable else 404)


def test_concurrent_requests_with_one_idempotency_key_share_one_generation(replica_pair, upstream):
    script, resume_event = create_paused_script(upstream)
    for round_number in range(1, 6):
        headers = {"idempotency-key": f"{script.name}-{round_number}"}
        with ThreadPoolExecutor(8) as pool:
            streams = [
                pool.submit(create_stream, server, script, headers) for server in replica_pair * 4
            ]
        assert len({stream.result()["url"] for stream in streams}) == 1
    resume_event.set()

    assert get_message_text(
        assert_event_grammar(replica_pair.other.fetch_events(script.model, headers, coalesceMs=0))[
            "message"
        ]
    )
    completed = replica_pair.other.post(script.model, "/v1/complete", headers, coalesceMs=0)
    assert get_message_text(completed.json()) == TEXT
    script.wait_for_request(5)
    assert len(script.requests) == 5


def test_idempotency_key_is_scoped_to_one_request_and_one_api_key(replica_pair, upstream):
    script = upstream.add_script(MIXED_BLOCKS_BODY)
    headers = {"idempotency-key": script.name}
    schema = {"type": "object", "properties": {"a": {"type": "string"}}, "required": ["a"]}
    first = create_stream(replica_pair.owner, script, headers, outputSchema=schema)
    reordered = dict(reversed(schema.items()))

    assert create_stream(replica_pair.other, script, headers, outputSchema=reordered) == first
    assert replica_pair.other.post(script.model, headers=headers, prompt="Else").status_code == 409
    assert (
        create_stream(replica_pair.other, script, headers | BOB_HEADERS, outputSchema=schema)
        != first
    )


def test_rejected_request_does_not_claim_its_idempotency_key(replica_pair, upstream):
    script = upstream.add_script(MIXED_BLOCKS_BODY)
    headers = {"idempotency-key": script.name}

    assert replica_pair.owner.post("nowhere/model", headers=headers).status_code == 404
    assert replica_pair.other.fetch_events(script.model, headers)[-1]["type"] == "done"
