"""A runtime that sends its requests with the caller's httpx2 client, mocked with respx."""

import asyncio
import gzip
import json
import subprocess
import sys

import httpx2
import pytest
import respx
from respx.mocks import HTTPCoreMocker

from streamweir import open_runtime
from tests.providers.transport.raw_server import BODY, build_raw_provider_toml
from tests.support.isolated_config import build_isolated_config
from tests.support.server import build_clean_environment
from tests.support.upstream import UPSTREAM_KEY

BASE_URL = "http://127.0.0.1:9"


class HttpCore2Mocker(HTTPCoreMocker):
    """respx patches httpcore, and httpx2 uses httpcore2. Defining this class registers it."""

    name = "streamweir-httpcore2"
    targets = ("httpcore2._async.connection_pool.AsyncConnectionPool",)


@pytest.fixture
def router():
    with respx.mock(using=HttpCore2Mocker.name, base_url=BASE_URL) as router:
        yield router


@pytest.fixture
def gateway(start_runtime, router):
    client = httpx2.AsyncClient(headers={"x-application": "test"}, follow_redirects=True)
    return start_runtime(BASE_URL, http=client)


def test_stream_is_sent_with_the_client_and_its_default_headers(gateway, router):
    route = router.post(path__regex=":streamGenerateContent").respond(content=BODY)

    assert gateway.fetch_outcome() == "Hi"

    request = route.calls.last.request
    assert request.headers["x-application"] == "test"
    assert request.headers["x-goog-api-key"] == UPSTREAM_KEY
    assert request.headers["accept-encoding"] == "identity"
    assert json.loads(request.content)["contents"][0]["parts"] == [{"text": "Hello."}]


def test_model_list_is_fetched_with_the_client(gateway, router):
    route = router.get("/v1beta/models").respond(json={"models": [{"name": "models/listed"}]})
    runtime = gateway.runtime

    entries = gateway.portal.call(runtime.model_list.list_entries, runtime.snapshot)

    assert "raw/listed" in [entry.info.id for entry in entries]
    assert route.calls.last.request.headers["x-application"] == "test"


def test_error_response_is_classified(gateway, router):
    router.post().respond(429, headers={"retry-after": "7"}, json={"error": {"message": "Wait."}})

    error = gateway.fetch_error()

    assert (error["code"], error["status"], error["retryAfterMs"]) == ("rate_limit", 429, 7000)


def test_redirect_is_not_followed(gateway, router):
    router.post().respond(307, headers={"location": f"{BASE_URL}/other"})

    assert gateway.fetch_error()["status"] == 307
    assert router.calls.call_count == 1


@pytest.mark.parametrize(
    ("error_class", "expected"),
    [
        (httpx2.ConnectError, "upstream_error"),
        (httpx2.ConnectTimeout, "timeout"),
        (httpx2.ReadError, "upstream_disconnected"),
        (httpx2.LocalProtocolError, "upstream_error"),
    ],
)
def test_client_exception_is_translated_and_not_quoted(gateway, router, error_class, expected):
    router.post().mock(side_effect=error_class("private detail"))

    error = gateway.fetch_error()

    assert (error["code"], "private detail" in error["message"]) == (expected, False)


def test_body_that_a_mock_transport_has_decoded_is_used(start_runtime):
    response = httpx2.Response(
        200, headers={"content-encoding": "gzip"}, content=gzip.compress(BODY)
    )
    client = httpx2.AsyncClient(transport=httpx2.MockTransport(lambda _: response))

    assert start_runtime(BASE_URL, http=client).fetch_outcome() == "Hi"


def test_synchronous_client_raises_type_error(start_runtime):
    with httpx2.Client() as client, pytest.raises(TypeError, match="AsyncClient, not Client"):
        start_runtime(BASE_URL, http=client)


def test_demo_does_not_use_the_client_and_the_runtime_does_not_close_it(tmp_path, router):
    async def stream_and_exit():
        async with httpx2.AsyncClient() as client:
            async with open_runtime(config, http=client) as runtime:
                await runtime.stream("raw/any", "Hello.").result()
                message = await runtime.stream("demo/echo", "Hello.").result()
            assert (message.content[0].text, client.is_closed) == ("Hello.", False)

    config = build_isolated_config(tmp_path, build_raw_provider_toml(BASE_URL))
    router.post().respond(content=BODY)

    asyncio.run(stream_and_exit())

    assert router.calls.call_count == 1


def test_importing_the_router_does_not_import_httpx2(tmp_path):
    code = "import sys, streamweir.providers.transport.router; sys.exit('httpx2' in sys.modules)"

    result = subprocess.run(
        [sys.executable, "-c", code], env=build_clean_environment(tmp_path), check=False
    )

    assert result.returncode == 0
