"""`create_app` under a prefix of another application, and under plain uvicorn."""

import asyncio
import gc
import re
import signal
import socket
import threading
from contextlib import asynccontextmanager, contextmanager

import httpx2
import pytest
import uvicorn
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from starlette.routing import Match, Route

from streamweir.api import create_app
from streamweir.api.middleware.dispatcher import get_route_path
from streamweir.client import Client
from streamweir.runtime import build_config_snapshot, open_runtime
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.isolated_config import build_isolated_config
from tests.support.key_helpers import build_auth_headers, build_key_toml
from tests.support.raw_http import MIB, build_body
from tests.support.server import parse_events
from tests.support.upstream import HANG, Reply, wait_until

BODY = {"model": "demo/echo", "prompt": "Hi"}
PROTOCOL_PATHS = ("/v1/ui/chat", "/v1/ag-ui", "/api/stream", "/v1beta/models/m:generateContent")
AUTH = build_auth_headers("ann")
# The last one is also the start of the gateway's own paths.
PREFIXES = ["/llm", "/a%20b/%ED%95%9C", "/v1"]


@contextmanager
def serve_host_app(config):
    """Yields a client of a FastAPI application that mounts one gateway under each prefix."""

    @asynccontextmanager
    async def mount_gateway(host):
        async with open_runtime(config) as runtime:
            app = create_app(runtime)

            @app.middleware("http")
            async def add_header(request, call_next):
                response = await call_next(request)
                response.headers["x-middleware"] = "called"
                return response

            host.mount("/wrapped", app)
            for prefix in ("/llm", "/a b/한", "/v1"):
                host.mount(prefix, create_app(runtime))
            yield {"runtime": "the host's", "caller": "the host's"}

    async def record_state(scope, receive, send):
        await host(scope, receive, send)
        client.states.append(dict(scope["state"]))

    host = FastAPI(lifespan=mount_gateway)
    server = uvicorn.Server(uvicorn.Config(record_state, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=([listener],))
        with httpx2.Client(base_url=url, trust_env=False, timeout=30) as client:
            client.states = []
            thread.start()
            try:
                wait_until(lambda: server.started, 60)
                yield client
            finally:
                server.should_exit = True
                thread.join()


@pytest.fixture(scope="module")
def keyless(tmp_path_factory, upstream):
    config = build_isolated_config(
        tmp_path_factory.mktemp("keyless"), upstream.build_providers_toml()
    )
    with serve_host_app(config) as client:
        yield client


@pytest.fixture(scope="module")
def keyed(tmp_path_factory):
    config = build_isolated_config(tmp_path_factory.mktemp("keyed"), build_key_toml("ann"))
    with serve_host_app(config) as client:
        yield client


def get_streamed_text(response):
    return get_message_text(assert_event_grammar(parse_events(response.content))["message"])


@pytest.mark.parametrize("prefix", PREFIXES)
def test_without_keys_only_local_same_site_requests_are_served(keyless, prefix):
    cross_site, remote = {"origin": "https://other.example"}, {"host": "gateway.example"}

    assert get_streamed_text(keyless.post(f"{prefix}/v1/stream", json=BODY)) == "Hi"
    for headers in (cross_site, remote):
        for path in ("/v1/stream", "/v1/sessions", "/v1/messages", *PROTOCOL_PATHS):
            assert keyless.post(prefix + path, json=BODY, headers=headers).status_code == 403
        assert keyless.get(f"{prefix}/healthz", headers=headers).status_code == 200


@pytest.mark.parametrize("prefix", PREFIXES)
def test_with_keys_the_api_and_metrics_require_one(keyed, prefix):
    for path in ("/v1/sessions", "/v1/usage", "/metrics"):
        assert keyed.get(prefix + path).status_code == 401
        assert keyed.get(prefix + path, headers=AUTH).status_code == 200
    for path in ("/v1/stream", *PROTOCOL_PATHS):
        assert keyed.post(prefix + path, json=BODY).status_code == 401
        assert keyed.post(prefix + path, json=BODY, headers=AUTH).status_code in (200, 400)
    assert keyed.get(f"{prefix}/healthz").status_code == 200


@pytest.mark.parametrize("prefix", PREFIXES)
def test_a_stream_url_keeps_the_prefix_and_needs_no_key(keyed, prefix):
    created = keyed.post(f"{prefix}/v1/streams", json=BODY, headers=AUTH).json()
    status_url = f"{prefix}/v1/streams/{created['id']}?token={created['url'].rpartition('=')[2]}"

    assert created["url"].startswith(f"{prefix}/v1/stream?id=")
    assert get_streamed_text(keyed.get(created["url"])) == "Hi"
    assert keyed.get(status_url).status_code == 200
    assert keyed.get(created["url"] + "x").status_code == 404


def test_the_url_of_a_session_run_keeps_the_prefix(keyed):
    session = keyed.post("/llm/v1/sessions", json={"model": "demo/echo"}, headers=AUTH).json()
    path = f"/llm/v1/sessions/{session['id']}"

    events = parse_events(keyed.post(f"{path}/prompt", json={"prompt": "Hi"}, headers=AUTH).content)

    assert events[0]["url"].startswith("/llm/v1/stream?id=")
    assert keyed.get(path, headers=AUTH).json()["lastRun"]["url"] == events[0]["url"]
    assert parse_events(keyed.get(events[0]["url"]).content) == events


def test_the_python_client_does_not_double_the_prefix(keyed):
    with Client(f"{keyed.base_url}/llm", api_key="secret-of-ann") as client:
        url = client.create_stream("demo/echo", "Hi").url

    assert url.startswith(f"{keyed.base_url}/llm/v1/stream?id=")
    assert get_streamed_text(keyed.get(url)) == "Hi"


@pytest.mark.parametrize("prefix", PREFIXES)
def test_errors_have_the_format_of_their_path(keyed, prefix):
    anthropic = keyed.post(f"{prefix}/v1/messages").json()
    openai = keyed.post(f"{prefix}/v1/chat/completions").json()
    not_found = keyed.get(f"{prefix}/v1/messages/unknown", headers=AUTH).json()

    assert anthropic["error"]["type"] == "authentication_error"
    assert openai["error"]["code"] == "invalid_api_key"
    assert not_found["error"]["type"] == "not_found_error"
    assert not_found["error"]["message"].endswith(f"POST {prefix}/v1/messages.")


@pytest.mark.parametrize("page", ["/llm/", "/llm/docs"])
def test_the_assets_of_a_page_are_under_the_prefix(keyed, page):
    response = keyed.get(page)
    urls = [
        response.url.join(link) for link in re.findall(r'(?:href|src)="([^"]+)"', response.text)
    ]
    urls = [url for url in urls if url.host == response.url.host]

    assert urls
    assert {(url.path[:5], keyed.get(url).status_code) for url in urls} == {("/llm/", 200)}


def test_the_keys_of_a_replaced_snapshot_apply_to_the_next_request(tmp_path):
    async def fetch_statuses():
        async with open_runtime(build_isolated_config(tmp_path, build_key_toml("ann"))) as runtime:
            transport = httpx2.ASGITransport(create_app(runtime))
            async with httpx2.AsyncClient(transport=transport, headers=AUTH) as client:
                first_response = await client.get("http://localhost/metrics")
                config = build_isolated_config(tmp_path, build_key_toml("bob"))
                runtime.gateway.snapshot = build_config_snapshot(config)
                second_response = await client.get("http://localhost/metrics")
        return first_response.status_code, second_response.status_code

    assert asyncio.run(fetch_statuses()) == (200, 401)


def test_plain_uvicorn_serves_the_application(tmp_path):
    async def stream_response():
        async with open_runtime(build_isolated_config(tmp_path)) as runtime:
            server = uvicorn.Server(uvicorn.Config(create_app(runtime), log_config=None, ws="none"))
            with socket.create_server(("127.0.0.1", 0)) as listener:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1/stream"
                server_task = asyncio.create_task(server.serve([listener]))
                try:
                    async with httpx2.AsyncClient(trust_env=False, timeout=30) as client:
                        return await client.post(url, json=BODY)
                finally:
                    server.should_exit = True
                    await server_task

    assert get_streamed_text(asyncio.run(stream_response())) == "Hi"


def test_added_middleware_wraps_streams_other_routes_and_rejections(keyed):
    responses = [
        keyed.post("/wrapped/v1/stream", json=BODY, headers=AUTH),
        keyed.get("/wrapped/v1/sessions", headers=AUTH),
        keyed.get("/wrapped/v1/sessions"),
    ]

    assert [response.status_code for response in responses] == [200, 200, 401]
    assert [response.headers["x-middleware"] for response in responses] == ["called"] * 3
    assert get_streamed_text(responses[0]) == "Hi"


def test_the_state_of_the_host_is_unchanged(keyless):
    keyless.states.clear()

    assert keyless.post("/llm/v1/complete", json=BODY).status_code == 200

    assert wait_until(lambda: keyless.states)[-1] == {
        "runtime": "the host's",
        "caller": "the host's",
    }


@pytest.mark.parametrize("prefix", ["/llm", "/wrapped"])
def test_a_disconnect_closes_the_provider_connection(keyless, upstream, prefix):
    script = upstream.add_script(Reply(HANG))

    with keyless.stream("POST", f"{prefix}/v1/stream", json=BODY | {"model": script.model}):
        script.wait_for_request()

    assert script.requests[0].disconnect_event.wait(15)


@pytest.mark.parametrize("path", ["/v1/complete", "/v1/messages", "/v1/sessions"])
def test_host_middleware_gets_a_response_after_a_disconnect(tmp_path, path):
    host, statuses = FastAPI(), []

    @host.middleware("http")
    async def record_status(request, call_next):
        response = await call_next(request)
        statuses.append(response.status_code)
        return response

    async def receive_disconnect():
        return {"type": "http.disconnect"}

    async def call_host(scope, receive, send):
        await host(scope, receive_disconnect, send)

    async def post_and_disconnect():
        async with open_runtime(build_isolated_config(tmp_path)) as runtime:
            host.mount("/llm", create_app(runtime))
            async with httpx2.AsyncClient(transport=httpx2.ASGITransport(call_host)) as client:
                await client.post(f"http://localhost/llm{path}", json=BODY)

    asyncio.run(post_and_disconnect())

    assert statuses == [499]


@pytest.mark.parametrize(
    ("path", "is_routed"),
    [
        ("/llm/%76%31/stream", True),
        ("/%6clm/v1/stream", True),
        ("/llm%2fv1/stream", True),
        ("/llm//v1/stream", False),
        ("/llm//v1/stream%0a", False),
        ("/llm/llm/v1/stream", False),
    ],
)
def test_an_alternative_path_spelling_does_not_bypass_access_rules(keyless, keyed, path, is_routed):
    headers = {"origin": "https://other.example"}

    statuses = [
        client.get(path, params=BODY, headers=headers).status_code for client in (keyless, keyed)
    ]

    assert statuses == ([403, 401] if is_routed else [404, 404])


def test_requests_in_one_task_release_their_memory_and_change_nothing_process_wide(tmp_path):
    config = build_isolated_config(tmp_path, '[limits]\nrequest_memory_bytes = "100 MiB"')

    def get_process_state():
        return gc.get_threshold(), gc.get_freeze_count(), signal.getsignal(signal.SIGTERM)

    async def post_bodies():
        async with open_runtime(config) as runtime:
            states = []
            runtime.request_memory.observe_huge_requests(
                lambda is_huge: states.append((is_huge, get_process_state()))
            )
            transport = httpx2.ASGITransport(create_app(runtime))
            async with httpx2.AsyncClient(transport=transport) as client:
                for _ in range(2):
                    body = build_body("unknown/model", 20 * MIB)
                    response = await client.post("http://localhost/v1/complete", content=body)
                    assert response.status_code == 404
            return states

    expected = get_process_state()

    assert asyncio.run(post_bodies()) == [(True, expected), (False, expected)] * 2


@given(st.text("/ab", max_size=5), st.text("/ab", max_size=8))
def test_the_route_path_is_the_path_that_starlette_matches(root_path, path):
    scope = {"type": "http", "method": "GET", "root_path": root_path, "path": f"/{path}"}

    match, child_scope = Route("/{rest:path}", lambda request: None).matches(scope)

    expected = f"/{child_scope['path_params']['rest']}" if match is Match.FULL else ""
    assert get_route_path(scope) == expected
