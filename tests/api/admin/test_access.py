"""Who may use the routes under /admin."""

import asyncio
import re
from contextlib import asynccontextmanager

import httpx2
import pytest
from starlette.applications import Starlette
from starlette.routing import Mount

from streamweir import open_runtime
from streamweir.api import create_app
from streamweir.api.routes import admin
from streamweir.common.errors import ConfigError
from streamweir.runtime import build_config_snapshot
from tests.support.admin import ADMIN_HEADERS, ADMIN_KEY
from tests.support.isolated_config import build_isolated_config
from tests.support.key_helpers import build_auth_headers, build_key_toml

ADMIN_TOML = f'admin_key = "{ADMIN_KEY}"\n'
OPEN_TOML = 'allow_anonymous = true\ncors_origins = ["*"]\n'
ROUTES = [
    (method, re.sub(r"\{.*?\}", "web", route.path))
    for route in admin.router.routes
    for method in route.methods
]
ECHO_BODY = {"model": "demo/echo", "prompt": "Hi"}


@asynccontextmanager
async def open_client(directory, toml, prefix="", peer="127.0.0.1"):
    async with open_runtime(build_isolated_config(directory, toml)) as runtime:
        app = create_app(runtime)
        app = Starlette(routes=[Mount(prefix, app)]) if prefix else app
        transport = httpx2.ASGITransport(app, client=(peer, 1234))
        async with httpx2.AsyncClient(
            transport=transport, base_url=f"http://localhost{prefix}"
        ) as client:
            yield client


async def collect_statuses(client, headers):
    return {
        (await client.request(method, path, headers=headers)).status_code for method, path in ROUTES
    }


@pytest.mark.parametrize("prefix", ["", "/llm", "/admin", "/v1"])
def test_only_the_admin_key_reaches_the_admin_routes(tmp_path, prefix):
    async def check_access():
        async with open_client(tmp_path, ADMIN_TOML + build_key_toml("web"), prefix) as client:
            caller_headers = build_auth_headers("web")
            assert await collect_statuses(client, caller_headers) == {403}
            assert await collect_statuses(client, {}) == {401}
            assert await collect_statuses(client, {"x-api-key": "wrong"}) == {401}
            assert (await collect_statuses(client, ADMIN_HEADERS)).isdisjoint({401, 403, 500})
            for path in (
                *("//admin/keys", "/%61dmin/keys", "/admin%2Fkeys", "/ADMIN/keys", "/admin/keys/"),
                *("/v1/%2E%2E/admin/keys", "/admin/keys?token=x", "/admin/keys%0A", "/admin;/keys"),
            ):
                url = f"http://localhost{prefix}{path}"
                response = await client.get(url, headers=caller_headers)
                assert response.status_code in (403, 404), path

    asyncio.run(check_access())


@pytest.mark.parametrize("toml", [build_key_toml("web"), "", OPEN_TOML])
def test_the_admin_key_reaches_nothing_else(tmp_path, toml):
    async def check_access():
        async with open_client(tmp_path, ADMIN_TOML + toml) as client:
            for path, headers in (
                ("/v1/stream", ADMIN_HEADERS),
                ("/v1/sessions", ADMIN_HEADERS),
                ("/v1/messages", {"x-api-key": ADMIN_KEY}),
                ("/v1beta/models/demo/echo:generateContent", {"x-goog-api-key": ADMIN_KEY}),
                (f"/v1beta/models/demo/echo:generateContent?key={ADMIN_KEY}", {}),
            ):
                response = await client.post(path, json=ECHO_BODY, headers=headers)
                assert response.status_code == 401, path
                assert "admin key grants only" in response.text
            assert (await client.get("/admin/keys")).status_code == 401

    asyncio.run(check_access())


@pytest.mark.parametrize("toml", ["", OPEN_TOML, 'cors_origins = ["https://app.example"]'])
def test_a_keyless_gateway_grants_admin_access_only_to_its_own_machine(tmp_path, toml):
    async def check_access():
        async with open_client(tmp_path, toml) as client:
            for headers in (
                {"origin": "https://app.example"},
                {"origin": "http://localhost:3000", "sec-fetch-site": "same-site"},
                {"origin": "null"},
                {"sec-fetch-site": "cross-site"},
                {"host": "rebound.example", "sec-fetch-site": "same-origin"},
                {"x-forwarded-for": "192.0.2.1"},
            ):
                assert await collect_statuses(client, headers) == {403}, headers
            own_page = {"origin": "http://localhost", "sec-fetch-site": "same-origin"}
            assert (await client.get("/admin/keys", headers=own_page)).status_code == 200
        async with open_client(tmp_path, toml, peer="192.0.2.1") as client:
            assert await collect_statuses(client, {}) == {403}

    asyncio.run(check_access())


def test_the_first_key_ends_keyless_admin_access(tmp_path):
    async def check_access():
        async with open_client(tmp_path, "") as client:
            key = (await client.post("/admin/keys", json={"name": "web"})).json()["key"]
            assert await collect_statuses(client, {}) == {403}
            assert await collect_statuses(client, {"x-api-key": key}) == {403}

    asyncio.run(check_access())


def test_the_admin_key_cannot_also_be_a_callers_key(tmp_path):
    config = build_isolated_config(tmp_path, f'{ADMIN_TOML}api_key = "{ADMIN_KEY}"')
    with pytest.raises(ConfigError, match="`admin_key` is also a caller's key"):
        build_config_snapshot(config)
