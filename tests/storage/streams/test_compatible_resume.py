"""`Idempotency-Key` and `Last-Event-ID` on the vendors' routes, translated and in passthrough."""

import json
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from tests.support.response_builders import TextSpec, build_frames
from tests.support.resumable_streams import KEYS, TEXT, WORDS
from tests.support.sdk_clients import CLIENTS
from tests.support.ui_chat import (
    build_chat_body,
    build_stream_path,
    parse_chunks,
    start_and_disconnect,
)
from tests.support.upstream import DROP, Reply, build_error_reply

MESSAGES = [{"role": "user", "content": "Hello."}]
PASSTHROUGH_APIS = ("anthropic-messages", "openai-responses", "google-generative-ai")
CONFIG = "[retry]\nmax_attempts = 1\n"
UNSTREAMED_BODIES = {
    "anthropic-messages": {
        "type": "message",
        "content": [{"type": "text", "text": TEXT}],
        "stop_reason": "end_turn",
    },
    "openai-responses": {
        "status": "completed",
        "output": [{"type": "message", "content": [{"type": "output_text", "text": TEXT}]}],
    },
    "google-generative-ai": {
        "candidates": [{"content": {"parts": [{"text": TEXT}]}, "finishReason": "STOP"}]
    },
}


class Route(NamedTuple):
    protocol: str
    api: str
    is_passthrough: bool = False

    def build_request(self, script, *, is_streamed=True, **fields):
        """Returns the arguments of `http.request`, with a new `Idempotency-Key`."""
        model = f"direct-{script.model}" if self.is_passthrough else script.model
        body = {"model": model, "stream": is_streamed}
        if self.protocol == "gemini":
            method = "streamGenerateContent?alt=sse" if is_streamed else "generateContent"
            url, body = (
                f"/v1beta/models/{model}:{method}",
                {"contents": [{"parts": [{"text": "Hi"}]}]},
            )
        elif self.protocol == "responses":
            url, body = "/v1/responses", body | {"input": MESSAGES}
        else:
            url, body = CLIENTS[self.protocol].path, body | {"messages": MESSAGES, "max_tokens": 99}
        headers = {"idempotency-key": uuid.uuid4().hex}
        return {"method": "POST", "url": url, "json": body | fields, "headers": headers}


ROUTES = {
    **{name: Route(name, "anthropic-messages") for name in ("chat", "responses", "gemini")},
    "messages": Route("messages", "openai-chat"),
    "messages-passthrough": Route("messages", "anthropic-messages", True),
    "responses-passthrough": Route("responses", "openai-responses", True),
    "gemini-passthrough": Route("gemini", "google-generative-ai", True),
}


@pytest.fixture(scope="module")
def config(upstream):
    providers = upstream.build_providers_toml(PASSTHROUGH_APIS)
    providers = providers.replace("[providers.", "[providers.direct-")
    return CONFIG + providers.replace("api_key_env", "passthrough = true\napi_key_env")


@pytest.fixture
def replicas(start_replica_pair, config):
    return start_replica_pair(config)


@pytest.fixture(params=ROUTES)
def route(request):
    return ROUTES[request.param]


def _add_paused_script(upstream, api):
    frames, resume_event = build_frames(api, TextSpec(*WORDS)), threading.Event()
    count = next(i for i, frame in enumerate(frames, 1) if b"rd 0" in frame)
    reply = Reply(*frames[:count], resume_event, *frames[count:])
    return upstream.add_script(reply, api=api), resume_event


def _split_frames(body):
    """Omits the readers' own pings."""
    return [frame + b"\n\n" for frame in body.replace(b": ping\n", b"").split(b"\n\n")[:-1]]


def _get_frame_id(frame):
    return frame.partition(b"\n")[0].removeprefix(b"id: ").decode()


def _parse_payload(frame):
    return json.loads(frame.partition(b"data: ")[2])


def _read_until_text(chunks):
    body = b""
    while b"rd 0" not in body or not body.endswith(b"\n\n"):
        body += next(chunks)
    return body


def _resume_after(server, request, frame):
    headers = request["headers"] | {"last-event-id": _get_frame_id(frame)}
    return server.http.request(**request | {"headers": headers})


def test_a_repeat_and_a_resume_get_the_same_frames(replicas, upstream, route):
    script, resume_event = _add_paused_script(upstream, route.api)
    request = route.build_request(script)
    with replicas.owner.http.stream(**request) as response:
        first_frames = _split_frames(_read_until_text(response.iter_bytes()))

    with replicas.other.http.stream(**request) as repeat:
        resume_event.set()
        frames = _split_frames(repeat.read())

    assert frames[: len(first_frames)] == first_frames
    assert b"rd 5" in b"".join(frames[len(first_frames) :])
    assert (b'"served"' in b"".join(frames)) == route.is_passthrough
    for count in (1, len(first_frames), len(frames) - 1):
        remainder = _resume_after(replicas.other, request, frames[count - 1])
        assert _split_frames(remainder.content) == frames[count:]
    assert _resume_after(replicas.other, request, frames[-1]).status_code == 204
    assert len(script.requests) == 1


def test_concurrent_unstreamed_requests_share_one_response(replicas, upstream, route):
    script, resume_event = _add_paused_script(upstream, route.api)
    if route.is_passthrough:
        body = json.dumps(UNSTREAMED_BODIES[route.api], indent=2).encode()
        script.replies[:] = [
            Reply(resume_event, body, headers={"content-type": "application/json"})
        ]
    request = route.build_request(script, is_streamed=False)

    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(server.http.request, **request) for server in replicas]
        script.wait_for_request()
        resume_event.set()
    first, second = (future.result() for future in futures)

    assert (first.status_code, first.content) == (200, second.content)
    assert json.dumps(TEXT) in json.dumps(first.json())
    assert len(script.requests) == 1


def test_a_failure_before_content_keeps_its_status_and_frees_the_key(replicas, upstream, route):
    success = Reply(*build_frames(route.api, TextSpec(*WORDS)))
    script = upstream.add_script(build_error_reply(429, retry_after="1"), success, api=route.api)
    request = route.build_request(script)

    failure = replicas.owner.http.request(**request)
    retry, repeat = replicas.other.http.request(**request), replicas.owner.http.request(**request)

    assert (failure.status_code, failure.headers["retry-after"]) == (429, "1")
    assert "failed with 429" in failure.json()["error"]["message"]
    assert (retry.status_code, _split_frames(retry.content)) == (200, _split_frames(repeat.content))
    assert len(script.requests) == 2


def test_a_failure_after_content_is_replayed(replicas, upstream):
    frames = build_frames("anthropic-messages", TextSpec(*WORDS))
    script = upstream.add_script(Reply(*frames[:3], DROP))
    request = ROUTES["chat"].build_request(script)

    first, repeat = (_split_frames(server.http.request(**request).content) for server in replicas)

    assert "error" in _parse_payload(first[-1])
    assert (repeat, len(script.requests)) == (first, 1)


def test_a_key_is_bound_to_its_body_route_and_owner(replicas, upstream):
    script = upstream.add_script(Reply(*build_frames("anthropic-messages", TextSpec(*WORDS))))
    request, http = ROUTES["chat"].build_request(script), replicas.other.http
    frame = _split_frames(replicas.owner.http.request(**request).content)[0]
    resume_headers = {"last-event-id": _get_frame_id(frame)}

    def get_status(**changes):
        return http.request(**request | changes).status_code

    assert get_status(json=dict(reversed(request["json"].items()))) == 200
    assert get_status(json=request["json"] | {"max_tokens": 98}) == 409
    assert get_status(url="/v1/messages") == 409
    assert get_status(url="/v1/chat/completions?model=other") == 409
    assert get_status(url="/v1/stream", json={"model": script.model, "prompt": "Hi"}) == 409
    assert get_status(url="/v1/messages", headers=resume_headers) == 400
    assert get_status(headers=resume_headers | {"x-api-key": KEYS["bob"]}) == 404
    assert get_status(headers={"last-event-id": "unknown:1"}) == 404
    assert len(script.requests) == 1


@pytest.fixture(scope="module")
def pinging_gateway(start_module_gateway):
    return start_module_gateway("[retry]\nmax_attempts = 1\n[timeouts]\nping = 0.1")


@pytest.mark.parametrize("protocol", CLIENTS)
def test_an_sdk_retries_with_the_same_key_and_reads_pings(pinging_gateway, upstream, protocol):
    frames = build_frames("anthropic-messages", TextSpec(*WORDS))
    script = upstream.add_script(
        build_error_reply(500, retry_after="0"), Reply(*frames[:3], 0.3, *frames[3:])
    )
    client = CLIENTS[protocol](pinging_gateway.url)
    client.sdk = client.sdk.with_options(max_retries=1)

    result = client.send_request(script.model, extra_headers={"Idempotency-Key": protocol})

    assert (result.text, len(script.requests)) == (TEXT, 2)


def test_googles_sdk_gets_no_frame_ids(replicas, upstream):
    script = upstream.add_script(Reply(*build_frames("anthropic-messages", TextSpec(*WORDS))))
    request = ROUTES["gemini"].build_request(script)
    request["headers"]["x-goog-api-client"] = "google-genai-sdk/1"

    frames = _split_frames(replicas.owner.http.request(**request).content)

    assert {frame.lstrip()[:7] for frame in frames} == {b"data: {"}


def test_each_protocol_ends_with_its_error_frame_when_the_owner_crashes(
    start_replica, upstream, config
):
    owner, other = start_replica(config), start_replica(config)
    requests = {
        name: route.build_request(_add_paused_script(upstream, route.api)[0])
        for name, route in ROUTES.items()
    }
    chat_body = build_chat_body(_add_paused_script(upstream, "anthropic-messages")[0].model)
    start_and_disconnect(owner, chat_body)
    with ExitStack() as stack:
        for request in requests.values():
            stack.enter_context(owner.http.stream(**request))
        readers = {
            name: stack.enter_context(other.http.stream(**request)).iter_bytes()
            for name, request in requests.items()
        }
        chat_reader = stack.enter_context(other.http.stream("GET", build_stream_path(chat_body)))
        bodies = {name: _read_until_text(chunks) for name, chunks in readers.items()}
        owner.process.kill()
        frames = {name: _split_frames(bodies[name] + b"".join(readers[name])) for name in readers}
        chat_reader.read()

    assert "was lost" in parse_chunks(chat_reader)[-2]["errorText"]
    for name, request in requests.items():
        *_, previous, last = map(_parse_payload, frames[name])
        assert "was lost" in last.get("response", last)["error"]["message"]
        if name.startswith("responses"):
            assert (previous["type"], last["type"]) == ("error", "response.failed")
            assert last["response"]["id"] == _parse_payload(frames[name][0])["response"]["id"]
        assert (
            _split_frames(_resume_after(other, request, frames[name][-2]).content)
            == frames[name][-1:]
        )
        assert _resume_after(other, request, frames[name][-1]).status_code == 204
    numbers = [_parse_payload(frame)["sequence_number"] for frame in frames["responses"]]
    assert numbers == list(range(len(numbers)))
