import os

import pytest

pytest.register_assert_rewrite("tests.support.sdk_clients")

from tests.support.response_builders import TextSpec, build_stream_body  # noqa: E402
from tests.support.sdk_clients import CLIENTS  # noqa: E402
from tests.support.upstream import ALL_APIS, APIS  # noqa: E402


@pytest.fixture(scope="module", autouse=True)
def _clear_vendor_variables():
    """The SDKs would send keys and headers from the environment to any base URL."""
    with pytest.MonkeyPatch.context() as patch:
        for name in list(os.environ):
            if name.upper().startswith(("ANTHROPIC_", "OPENAI_")) or name.upper().endswith("PROXY"):
                patch.delenv(name)
        yield


@pytest.fixture(scope="session")
def all_apis_gateway(start_shared_gateway, upstream):
    """Like `gateway`, with a provider for each of `ALL_APIS`."""
    providers = upstream.build_providers_toml(set(ALL_APIS) - set(APIS))
    return start_shared_gateway(f"[retry]\nmax_attempts = 1\n{providers}")


@pytest.fixture(scope="module")
def clients(gateway):
    return {name: client(gateway.url) for name, client in CLIENTS.items()}


@pytest.fixture(params=CLIENTS)
def client(request, clients):
    return clients[request.param]


@pytest.fixture
def send_request(gateway, upstream, clients):
    """Returns the response body and the request that the provider received."""

    def post(protocol, api="anthropic-messages", name=None, headers=None, **fields):
        script, client = (
            upstream.add_script(build_stream_body(api, TextSpec("{}")), api=api, name=name),
            clients[protocol],
        )
        body = client.build_body(script.model, **fields)
        response = gateway.http.post(client.path, json=body, headers=headers)
        assert response.status_code == 200, response.text
        return response.json(), script.requests[0]

    return post
