"""Every protocol's route is under the access rules of /v1/stream, whatever its prefix."""

import signal

import pytest

from tests.support.response_builders import TextSpec, build_frames
from tests.support.ui_chat import build_chat_body
from tests.support.upstream import HANG, Reply, wait_until

KEY = "access-key-0123456789abcdef"
ORIGIN = "https://app.example"
MODEL = "demo/echo"
MESSAGES = [{"id": "1", "role": "user", "content": "Hi"}]
GEMINI_BODY = {"contents": [{"parts": [{"text": "Hi"}]}]}
# The body of each route that starts a generation.
BODIES = {
    "/v1/ui/chat": build_chat_body(MODEL),
    f"/v1/ag-ui?model={MODEL}": {"threadId": "t", "runId": "r", "messages": MESSAGES},
    "/api/stream": {"model": {"provider": "demo", "id": "echo"}, "context": {"messages": MESSAGES}},
    f"/v1beta/models/{MODEL}:streamGenerateContent?alt=sse": GEMINI_BODY,
    f"/v1/models/{MODEL}:generateContent": GEMINI_BODY,
}
ROUTES = [
    *(("POST", path) for path in BODIES),
    ("POST", f"/v1beta/models/{MODEL}:countTokens"),
    ("POST", "/v1/embeddings"),
    ("POST", "/v1/responses/compact"),
    ("GET", "/v1beta/models"),
    ("GET", "/v1/ui/chat/c/stream"),
    ("DELETE", "/v1/ui/chat/c/stream"),
]


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    config = f'cors_origins = ["{ORIGIN}"]\n[limits]\nrequest_bytes = 2048\nopen_streams = 1'
    return start_module_gateway(config, STREAMWEIR_API_KEY=KEY)


def _list_statuses(server, headers, **fields):
    return {
        path: server.http.post(path, json=body | fields, headers=headers).status_code
        for path, body in BODIES.items()
    }


def _open_hanging_stream(server, upstream, headers=None):
    script = upstream.add_script(
        Reply(*build_frames("anthropic-messages", TextSpec("a"))[:3], HANG)
    )
    return server.open_stream(script.model, headers)


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_route_needs_a_valid_key(keyed_gateway, method, path):
    for headers in ({}, {"authorization": "Bearer wrong"}, {"last-event-id": "s:1"}):
        assert keyed_gateway.http.request(method, path, headers=headers).status_code == 401


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_keyless_gateway_serves_only_its_own_machine_and_pages(gateway, method, path):
    for headers in (
        {"origin": ORIGIN},
        {"sec-fetch-site": "cross-site"},
        {"host": "rebound.example"},
        {"x-forwarded-for": "192.0.2.1"},
    ):
        assert gateway.http.request(method, path, headers=headers).status_code == 403


@pytest.mark.parametrize(("method", "path"), ROUTES)
def test_a_listed_origin_may_send_each_protocols_headers(keyed_gateway, method, path):
    names = "authorization,idempotency-key,last-event-id,x-goog-api-key,x-streamweir-user"
    headers = {"access-control-request-method": method, "access-control-request-headers": names}

    preflight = keyed_gateway.http.options(path, headers=headers | {"origin": ORIGIN})

    assert (preflight.status_code, preflight.headers["access-control-allow-headers"]) == (
        200,
        names,
    )


@pytest.mark.parametrize("resume_headers", [{}, {"idempotency-key": "k"}], ids=["plain", "keyed"])
def test_the_size_and_stream_limits_apply(keyed_gateway, upstream, resume_headers):
    headers = {"authorization": f"Bearer {KEY}"}
    wait_until(lambda: set(_list_statuses(keyed_gateway, headers).values()) == {200})

    oversized = _list_statuses(keyed_gateway, headers | resume_headers, padding="x" * 2048)
    with _open_hanging_stream(keyed_gateway, upstream, headers):
        over_capacity = _list_statuses(keyed_gateway, headers | resume_headers)

    assert oversized == dict.fromkeys(BODIES, 413)
    assert over_capacity == dict.fromkeys(BODIES, 503)


def test_a_draining_gateway_starts_no_generation(start_gateway, upstream):
    server = start_gateway()
    with _open_hanging_stream(server, upstream):
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.http.get("/readyz").status_code == 503)

        assert _list_statuses(server, {}) == dict.fromkeys(BODIES, 503)
