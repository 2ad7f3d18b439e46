"""Which provider a protocol's request reaches, and with which of the client's headers."""

import pytest

from tests.support.response_builders import TextSpec, ThinkingSpec, ToolCallSpec, build_stream_body
from tests.support.sdk_clients import CLIENTS, build_next_history, collect_strings
from tests.support.upstream import APIS

ANTHROPIC, RESPONSES, _, GEMINI = APIS


@pytest.fixture(scope="module")
def vendor_gateway(start_module_gateway, upstream):
    return start_module_gateway(
        # The scripted events lack fields that the SDKs need, which translation adds.
        "[providers.openai]\npassthrough = false\n[providers.anthropic]\npassthrough = false\n"
        f'[providers.bedrock]\ncloud = "bedrock"\npassthrough = false\nregion = "eu-west-1"\n'
        f'base_url = "{upstream.url}/anthropic"\napi_key_env = "UPSTREAM_KEY"',
        **{f"{name}_API_KEY": f"fake-{name}" for name in ("ANTHROPIC", "OPENAI", "GEMINI")},
        ANTHROPIC_BASE_URL=upstream.url,
        OPENAI_BASE_URL=f"{upstream.url}/v1",
        GEMINI_BASE_URL=upstream.url,
    )


@pytest.fixture(scope="module")
def clients(vendor_gateway):
    return {name: client(vendor_gateway.url) for name, client in CLIENTS.items()}


@pytest.mark.parametrize(
    ("model", "api", "key"),
    [
        ("claude-sonnet-5-6", ANTHROPIC, "fake-ANTHROPIC"),
        ("gpt-6-sol", RESPONSES, "fake-OPENAI"),
        ("gemini-9-unheard-of", GEMINI, "fake-GEMINI"),
    ],
)
def test_bare_model_id_routes_to_its_vendor_and_replays_thinking(client, upstream, model, api, key):
    first = build_stream_body(
        api, ThinkingSpec("Hm.", signature="c2lnbmVk"), ToolCallSpec("weather", "{}")
    )
    script = upstream.add_script(first, build_stream_body(api, TextSpec("Hi")), api=api, name=model)

    history = build_next_history(client, client.send_request(model, tools=client.tools))

    assert client.send_request(model, history, stream=False, tools=client.tools).text == "Hi"
    assert key in str(script.requests[1].headers)
    assert {"Hm.", "c2lnbmVk"} <= collect_strings(script.requests[1].body)


def test_bare_model_id_without_vendor_key_returns_404_naming_the_variable(client):
    with pytest.raises(client.errors.NotFoundError, match="XAI_API_KEY"):
        client.send_request("grok-4.7")


def test_beta_header_is_not_sent_to_a_cloud_provider(clients, upstream):
    script = upstream.add_script(build_stream_body(ANTHROPIC, TextSpec("Hi")), name="on-a-cloud")

    for provider in ("anthropic", "bedrock"):
        clients["messages"].send_request(
            f"{provider}/on-a-cloud", extra_headers={"anthropic-beta": "new"}
        )

    assert [request.headers.get("anthropic-beta") for request in script.requests] == ["new", None]
