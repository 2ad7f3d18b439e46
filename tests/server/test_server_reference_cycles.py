"""A server frees rejected requests and session prompts without the garbage collector."""

import re
import signal
import time

import pytest

from tests.support.key_helpers import (
    COMPLETE_BODY,
    HANGING_REPLY,
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    hold_stream_open,
)
from tests.support.upstream import build_error_reply, wait_until

# With the collector disabled, objects in a reference cycle stay alive and are counted. Each handler
# writes its reply last, because the next signal can arrive, and interrupt it, from then on.
PROBE = """
import gc, os, signal
gc.disable()
ignored_requests = {}

def find_requests():
    from streamweir.stream import StreamRequest
    from streamweir.stream.sessions import PromptRequest

    request_types = (StreamRequest, PromptRequest)
    # Not `get_objects`, which breaks a tuple that another thread is building.
    referrers = gc.get_referrers(*request_types)
    return {id(referrer): referrer for referrer in referrers if type(referrer) in request_types}

def write_reply(value=0):
    # Not `print`, which raises if the signal interrupts another write.
    os.write(1, b"probe reply %d\\n" % value)

def count_requests(*_):
    write_reply(len(find_requests().keys() - ignored_requests.keys()))

def ignore_requests(*_):
    ignored_requests.update(find_requests())
    write_reply()

def leak_requests(*_):
    from streamweir.stream import StreamRequest
    from streamweir.stream.sessions import PromptRequest

    cycle = [StreamRequest(model="demo/echo", prompt="Hi"), PromptRequest(prompt="Hi")]
    cycle.append(cycle)
    write_reply()

signal.signal(signal.SIGUSR1, count_requests)
signal.signal(signal.SIGUSR2, ignore_requests)
signal.signal(signal.SIGURG, leak_requests)
"""
COUNT_REQUESTS, IGNORE_REQUESTS, LEAK_REQUESTS = signal.SIGUSR1, signal.SIGUSR2, signal.SIGURG
REQUEST_COUNT = 4
RATE_LIMITED_KEYS = [f"slow{number}" for number in range(REQUEST_COUNT)]
CONFIG = "retry.base_delay = 0\n" + PRICES_TOML
CONFIG += "".join(build_key_toml(name, requests_per_minute=1) for name in RATE_LIMITED_KEYS)
CONFIG += build_key_toml("spent", usd_per_day=0) + build_key_toml("single", concurrent_streams=1)
CONFIG += build_key_toml("funded", usd_per_day=100) + build_key_toml("none", models=[])


@pytest.fixture(scope="module")
def gc_probe_gateway(start_module_gateway, tmp_path_factory):
    directory = tmp_path_factory.mktemp("probe")
    (directory / "sitecustomize.py").write_text(PROBE)
    return start_module_gateway(CONFIG, PYTHONPATH=str(directory))


def call_probe(gateway, command):
    def read_replies():
        return re.findall(r"probe reply (\d+)\n", gateway.output)

    reply_index = len(read_replies())
    gateway.process.send_signal(command)
    return int(wait_until(lambda: read_replies()[reply_index:])[0])


def assert_requests_are_freed(gateway, status, send_request, timeout=15):
    call_probe(gateway, IGNORE_REQUESTS)
    assert {send_request().status_code for _ in range(REQUEST_COUNT)} == {status}
    # The server finishes a request after it has sent the response. Waiting never frees a cycle.
    deadline = time.monotonic() + timeout
    # A thread may hold the arguments of its last job.
    while (retained_count := call_probe(gateway, COUNT_REQUESTS)) > 1:
        assert time.monotonic() < deadline, f"{retained_count} requests were not freed"


def test_the_check_fails_when_requests_are_left_in_a_cycle(gc_probe_gateway):
    def leak_and_request():
        call_probe(gc_probe_gateway, LEAK_REQUESTS)
        return gc_probe_gateway.http.get("/healthz")

    with pytest.raises(AssertionError, match=f"^{2 * REQUEST_COUNT} requests were not freed"):
        assert_requests_are_freed(gc_probe_gateway, 200, leak_and_request, timeout=0.1)


def test_the_probe_counts_the_request_of_an_open_stream(gc_probe_gateway, upstream):
    call_probe(gc_probe_gateway, IGNORE_REQUESTS)
    assert call_probe(gc_probe_gateway, COUNT_REQUESTS) == 0

    with hold_stream_open(gc_probe_gateway, upstream.add_script(HANGING_REPLY).model, "funded"):
        assert call_probe(gc_probe_gateway, COUNT_REQUESTS) > 0


@pytest.mark.parametrize("size", [10, 2**20])
@pytest.mark.parametrize(
    ("key", "model", "status"),
    [
        ("spent", None, 429),
        ("none", None, 403),
        ("funded", "openai-chat/unpriced", 403),
        ("funded", "nowhere/model", 404),
    ],
)
def test_a_rejected_request_is_freed(gc_probe_gateway, upstream, key, model, status, size):
    model, prompt = model or upstream.add_script(COMPLETE_BODY).model, "x" * size
    assert_requests_are_freed(
        gc_probe_gateway,
        status,
        lambda: gc_probe_gateway.post(model, headers=build_auth_headers(key), prompt=prompt),
    )


def test_a_request_rejected_with_events_is_freed(gc_probe_gateway, upstream):
    query = {"model": upstream.add_script(COMPLETE_BODY).model, "prompt": "Hi"}
    headers = build_auth_headers("single") | {"accept": "text/event-stream"}
    with hold_stream_open(gc_probe_gateway, upstream.add_script(HANGING_REPLY).model, "single"):
        assert_requests_are_freed(
            gc_probe_gateway,
            200,
            lambda: gc_probe_gateway.http.get("/v1/stream", params=query, headers=headers),
        )


@pytest.mark.parametrize(("key", "status"), [("spent", 429), ("funded", 404)])
def test_a_rejected_session_prompt_is_freed(gc_probe_gateway, upstream, key, status):
    options = {"model": upstream.add_script(COMPLETE_BODY).model}
    session_id = gc_probe_gateway.http.post(
        "/v1/sessions", json=options, headers=build_auth_headers("spent")
    ).json()["id"]
    path, body = f"/v1/sessions/{session_id}/prompt", {"prompt": "Hi"}
    assert_requests_are_freed(
        gc_probe_gateway,
        status,
        lambda: gc_probe_gateway.http.post(path, json=body, headers=build_auth_headers(key)),
    )


@pytest.mark.parametrize(
    "reply", [COMPLETE_BODY, build_error_reply(400)], ids=["completed", "failed"]
)
def test_a_session_run_is_freed(gc_probe_gateway, upstream, reply):
    options, headers = {"model": upstream.add_script(reply).model}, build_auth_headers("funded")
    session_id = gc_probe_gateway.http.post("/v1/sessions", json=options, headers=headers).json()[
        "id"
    ]
    path, body = f"/v1/sessions/{session_id}/prompt", {"prompt": "Hi"}
    assert_requests_are_freed(
        gc_probe_gateway, 200, lambda: gc_probe_gateway.http.post(path, json=body, headers=headers)
    )


def test_a_run_whose_second_request_is_rejected_is_freed(gc_probe_gateway, upstream):
    options = {"model": upstream.add_script(build_error_reply(529)).model}
    keys = iter(RATE_LIMITED_KEYS)

    def run_prompt():
        headers = build_auth_headers(next(keys))
        session_id = gc_probe_gateway.http.post(
            "/v1/sessions", json=options, headers=headers
        ).json()["id"]
        path = f"/v1/sessions/{session_id}/prompt"
        response = gc_probe_gateway.http.post(path, json={"prompt": "Hi"}, headers=headers)
        assert "requests_per_minute" in response.text
        return response

    assert_requests_are_freed(gc_probe_gateway, 200, run_prompt)
