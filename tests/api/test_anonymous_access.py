import asyncio

import httpx2
import pytest

from streamweir.api import create_app
from streamweir.runtime import open_runtime
from tests.support.isolated_config import build_isolated_config
from tests.support.key_helpers import get_status_and_error_code
from tests.support.server import run_command

ALLOWED_ORIGIN = "https://app.example.com"
CROSS_SITE_HEADERS = [
    {"origin": "https://elsewhere.example"},
    {"origin": "null"},
    {"origin": "http://127.0.0.1:1"},
    {"origin": f"{ALLOWED_ORIGIN}.elsewhere.example"},
    {"sec-fetch-site": "cross-site"},
    {"sec-fetch-site": "same-site"},
    {"sec-fetch-site": "none", "sec-purpose": "prefetch"},
]
NON_LOCAL_HEADERS = [
    {"host": "gateway.example.com"},
    {"host": "127.0.0.1.example.com"},
    {"host": "localhost.example.com:8000"},
    {"x-forwarded-for": "127.0.0.1"},
    {"forwarded": "for=192.0.2.1"},
    {"x-real-ip": "192.0.2.1"},
    {"via": "1.1 proxy"},
]


@pytest.fixture(scope="module")
def anonymous_gateway(start_module_gateway):
    return start_module_gateway(f'allow_anonymous = true\ncors_origins = ["{ALLOWED_ORIGIN}"]')


@pytest.mark.parametrize("host", ["localhost", "LOCALHOST:1", "[::1]:80", "app.localhost"])
def test_any_loopback_host_is_served(gateway, host):
    assert gateway.post("demo/echo", headers={"host": host}).status_code == 200


@pytest.mark.parametrize("headers", NON_LOCAL_HEADERS, ids=str)
def test_another_host_or_a_proxy_is_served_only_if_anonymous_use_is_allowed(
    gateway, anonymous_gateway, headers
):
    response = gateway.post("demo/echo", headers=headers)

    assert get_status_and_error_code(response) == (403, "permission")
    assert "allow_anonymous" in response.text
    assert gateway.http.get("/metrics", headers=headers).status_code == 403
    assert gateway.http.get("/healthz", headers=headers).status_code == 200
    assert anonymous_gateway.post("demo/echo", headers=headers).status_code == 200


@pytest.mark.parametrize(("peer", "status"), [("192.0.2.7", 403), ("::ffff:127.0.0.1", 200)])
def test_the_peer_address_must_be_loopback_for_any_host_header(tmp_path, peer, status):
    async def fetch_sessions():
        async with open_runtime(build_isolated_config(tmp_path)) as runtime:
            transport = httpx2.ASGITransport(create_app(runtime), client=(peer, 1))
            async with httpx2.AsyncClient(transport=transport) as client:
                return await client.get("http://localhost/v1/sessions")

    assert asyncio.run(fetch_sessions()).status_code == status


@pytest.mark.parametrize("headers", CROSS_SITE_HEADERS, ids=str)
def test_cross_site_requests_are_rejected_even_with_allow_anonymous(
    gateway, anonymous_gateway, upstream, headers
):
    script = upstream.add_script(b"")
    for server in (gateway, anonymous_gateway):
        query = {"model": script.model, "prompt": "Hi"}
        assert server.http.get("/v1/stream", params=query, headers=headers).status_code == 403
        assert server.post(script.model, headers=headers).status_code == 403
    assert not script.requests


def test_same_origin_requests_and_direct_navigation_are_served(gateway):
    for headers in ({"origin": gateway.url}, {"sec-fetch-site": "none"}):
        assert gateway.post("demo/echo", headers=headers).status_code == 200


def test_the_placeholder_that_an_sdk_sends_is_ignored(gateway):
    headers = {"authorization": "Bearer unused", "x-api-key": "unused"}
    assert gateway.post("demo/echo", headers=headers).status_code == 200


def test_cors_is_off_until_an_origin_is_listed(gateway, anonymous_gateway):
    page_headers = {"origin": ALLOWED_ORIGIN, "sec-fetch-site": "cross-site"}
    preflight = page_headers | {"access-control-request-method": "POST"}

    disabled_response = gateway.http.options("/v1/stream", headers=preflight)
    enabled_response = anonymous_gateway.post("demo/echo", headers=page_headers)

    assert "access-control-allow-origin" not in disabled_response.headers
    assert (
        enabled_response.status_code,
        enabled_response.headers["access-control-allow-origin"],
    ) == (200, ALLOWED_ORIGIN)


def test_a_non_loopback_host_without_a_key_fails_at_startup(tmp_path):
    result = run_command(tmp_path, "serve", "--host", "0.0.0.0", "--port", "0")

    assert result.returncode == 2
    assert "streamweir keys new" in result.stderr
    assert "allow_anonymous" in result.stderr
