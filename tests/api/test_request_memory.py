"""`limits.request_memory_bytes`: admission, waiting, and the release of memory."""

import gzip
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from tests.support.key_helpers import build_key_toml
from tests.support.raw_http import (
    MIB,
    SMALL_BODY,
    build_body,
    build_head,
    limit_address_space,
    open_socket,
    post_body,
    read_memory,
    read_response,
)
from tests.support.response_builders import TextSpec, build_frames, build_stream_body
from tests.support.server import parse_events
from tests.support.upstream import APIS, Reply, wait_until

ANN, BOB = ({"x-api-key": f"secret-of-{name}"} for name in ("ann", "bob"))
# Within 20 MiB a key can have response such request in flight, and not two.
LARGE_BYTES = 3 * MIB
LARGE_BODY = build_body("demo/echo", LARGE_BYTES)


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    limits = '[limits]\nrequest_memory_bytes = "20 MiB"\n[timeouts]\nrequest_body = 3\n'
    return limit_address_space(
        start_module_gateway(limits + build_key_toml("ann") + build_key_toml("bob"))
    )


@pytest.fixture
def finish_event():
    event = threading.Event()
    yield event
    event.set()


@pytest.fixture
def blocked_script(upstream, finish_event):
    """Its responses stay open until `finish_event` is set."""
    *first_frames, last_frame = build_frames(APIS[0], TextSpec("Hi"))
    return upstream.add_script(Reply(*first_frames, finish_event, last_frame))


def is_memory_exhausted(gateway):
    """A body without a declared length is refused as soon as it does not fit."""
    response, text = post_body(gateway, [LARGE_BODY], headers=ANN)
    assert response.status == 200 or "limits.request_memory_bytes" in text
    return response.status == 503


def test_forty_concurrent_30_mb_requests_do_not_exhaust_2_gib(
    start_gateway, upstream, finish_event
):
    def hold_response(received_request):
        received_request.body = received_request.raw_body = None
        return Reply(finish_event, build_stream_body(APIS[0], TextSpec("Hi")))

    gateway, script = limit_address_space(start_gateway()), upstream.add_script(hold_response)
    body = build_body(script.model, 30_000_000)

    with ThreadPoolExecutor(40) as pool:
        futures = [pool.submit(post_body, gateway, body) for _ in range(40)]
        wait_until(
            lambda: sum(future.done() for future in futures) + len(script.requests) == 40, 120
        )
        assert post_body(gateway, SMALL_BODY)[0].status == 200
        finish_event.set()
    responses = [future.result()[0] for future in futures]

    assert {(response.status, response.getheader("retry-after")) for response in responses} == {
        (200, None),
        (503, "1"),
    }
    assert read_memory(gateway, "VmHWM") < 1280 * MIB
    assert post_body(gateway, build_body(script.model, 64 * MIB))[0].status == 200


def test_a_full_share_leaves_memory_for_small_requests_and_other_keys(gateway, blocked_script):
    body = build_body(blocked_script.model, LARGE_BYTES)

    with gateway.http.stream("POST", "/v1/stream", content=body, headers=ANN):
        blocked_script.wait_for_request()

        assert is_memory_exhausted(gateway)
        assert post_body(gateway, SMALL_BODY, headers=ANN)[0].status == 200
        assert post_body(gateway, build_body("demo/echo", 2 * MIB), headers=BOB)[0].status == 200
    wait_until(lambda: not is_memory_exhausted(gateway))


def test_a_refusal_can_be_read_however_the_body_is_sent(gateway, blocked_script):
    body = build_body(blocked_script.model, LARGE_BYTES)
    padded = LARGE_BODY.ljust(20 * MIB)
    cases = [
        ("/v1/messages", gzip.compress(LARGE_BODY), {"content-encoding": "gzip"}),
        ("/v1/sessions", [padded], {"connection": "close"}),
        # This response waits for memory, for longer than `timeouts.request_body`.
        ("/v1/chat/completions", padded, {}),
    ]

    with gateway.http.stream("POST", "/v1/stream", content=body, headers=ANN):
        for path, request_body, headers in cases:
            response, text = post_body(gateway, request_body, path, ANN | headers)

            assert (response.status, response.getheader("retry-after")) == (503, "1")
            assert "limits.request_memory_bytes" in text


def test_requests_that_do_not_fit_together_run_in_sequence(gateway):
    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(post_body, gateway, LARGE_BODY, headers=ANN) for _ in range(3)]

    assert [future.result()[0].status for future in futures] == [200] * 3


def test_a_single_request_may_exceed_the_limit(gateway):
    assert post_body(gateway, build_body("demo/echo", 21 * MIB), headers=ANN)[0].status == 200


def test_a_declared_length_without_its_body_does_not_keep_memory(gateway):
    head = build_head(60 * MIB, "x-api-key: secret-of-ann", "expect: 100-continue")

    with open_socket(gateway, head) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 100")
        connection.sendall(b"{")

        wait_until(lambda: connection.send(b" ") and not is_memory_exhausted(gateway))


def test_refused_and_abandoned_requests_release_their_memory(gateway):
    for body in (LARGE_BODY[:-1], LARGE_BODY.replace(b"demo/", b"none/")):
        assert post_body(gateway, body, headers=ANN)[0].status in (400, 404)
    open_socket(gateway, build_head(60 * MIB, "x-api-key: secret-of-ann") + LARGE_BODY).close()

    wait_until(lambda: not is_memory_exhausted(gateway))


@pytest.mark.parametrize("kind", ["resumable", "prompt", "history"])
def test_memory_is_held_by_work_that_outlives_its_request(
    gateway, blocked_script, finish_event, kind
):
    body, path = build_body(blocked_script.model, LARGE_BYTES), "/v1/streams"
    if kind != "resumable":
        stored, prompt = ("Hi", "a" * LARGE_BYTES)[:: 1 if kind == "prompt" else -1]
        options = {"model": blocked_script.model, "prompt": stored, "compaction": False}
        session_id = gateway.http.post("/v1/sessions", json=options, headers=ANN).json()["id"]
        body, path = json.dumps({"prompt": prompt}), f"/v1/sessions/{session_id}/prompt"
    with gateway.http.stream("POST", path, content=body, headers=ANN) as response:
        assert response.is_success
    blocked_script.wait_for_request()

    assert is_memory_exhausted(gateway)
    finish_event.set()
    wait_until(lambda: not is_memory_exhausted(gateway))


def test_open_agent_streams_free_their_conversations(gateway, upstream, finish_event):
    """40 within 20 MiB are 2,560 within the default. They do not fit with their conversations."""
    first_frames = build_frames("openai-chat", TextSpec("Hi"))[:2]
    script = upstream.add_script(Reply(*first_frames, finish_event), api="openai-chat")
    turns = [{"role": role, "content": "A line. " * 250} for role in ("assistant", "user")]
    body = json.dumps({"model": script.model, "messages": turns * 100}).encode()
    request = build_head(len(body), "x-api-key: secret-of-ann", path="/v1/stream") + body

    with ExitStack() as stack:
        connections = []
        for count in range(1, 41):
            connections.append(stack.enter_context(open_socket(gateway, request)))
            script.wait_for_request(count)
        finish_event.set()
        responses = [read_response(connection) for connection in connections]

    assert {status for status, _ in responses} == {200}
    # The provider's stream ends without usage, so the freed prompt is still estimated.
    usages = [parse_events(text.encode())[-1]["message"]["usage"] for _, text in responses]
    assert all(usage["input"] > 90_000 for usage in usages)
