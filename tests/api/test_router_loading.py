"""FastAPI gets each router at the first request that may need it."""

import asyncio
import re

import httpx2
import pytest
from starlette.responses import PlainTextResponse

from streamweir import open_runtime
from streamweir.api import create_app
from streamweir.api.outer_layers import create_deferred_app
from streamweir.api.routes.registry import list_documented_routes
from streamweir.settings import Configuration, Settings


def fetch_concurrently(tmp_path, build_app, requests):
    async def fetch_responses():
        settings = Settings(database_url=f"sqlite:///{tmp_path}/a.db")
        async with open_runtime(Configuration(settings)) as runtime:
            transport = httpx2.ASGITransport(build_app(runtime))
            async with httpx2.AsyncClient(transport=transport, base_url="http://localhost") as http:
                return await asyncio.gather(*(http.request(*request) for request in requests))

    return asyncio.run(fetch_responses())


@pytest.mark.parametrize("build_app", [create_app, create_deferred_app])
def test_concurrent_first_requests_reach_every_route(tmp_path, build_app):
    requests = [
        (method, re.sub(r"\{.*?\}", "name", route.path))
        for route in list_documented_routes()
        for method in route.methods
    ]

    responses = fetch_concurrently(tmp_path, build_app, [("GET", "/missing"), *requests])

    assert ["no such route" in response.text for response in responses] == [True] + [False] * len(
        requests
    )
    assert not {405, 500} & {response.status_code for response in responses}


def test_head_reaches_a_direct_route_and_other_methods_are_refused(tmp_path):
    requests = [("HEAD", "/healthz"), ("PUT", "/v1/streams/name"), ("GET", "/v1/messages")]

    responses = fetch_concurrently(tmp_path, create_deferred_app, requests)

    assert [response.status_code for response in responses] == [200, 405, 405]


def test_a_route_that_the_owner_adds_comes_after_the_gateways_own(tmp_path):
    def build_app(runtime):
        app = create_app(runtime)
        app.mount("/", PlainTextResponse("owner"))
        return app

    sessions, other = fetch_concurrently(
        tmp_path, build_app, [("GET", "/v1/sessions"), ("GET", "/other")]
    )

    assert sessions.json()["data"] == []
    assert other.text == "owner"
