"""The registry of inbound protocols."""

import pytest

from streamweir.api.compat import (
    PROTOCOLS,
    anthropic_messages,
    find_protocol,
    openai_chat,
    openai_responses,
)
from tests.support.sdk_clients import collect_strings


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("/v1/chat/completions", openai_chat.PROTOCOL),
        ("/v1/chat/unknown", openai_chat.PROTOCOL),
        ("/v1/responses", openai_responses.PROTOCOL),
        ("/v1/responses/resp_1", openai_responses.PROTOCOL),
        ("/v1/messages/count_tokens", anthropic_messages.PROTOCOL),
        ("/v1/messages/batches", anthropic_messages.PROTOCOL),
        ("/v1/stream", None),
        ("/v1/models/v1/messages", None),
        ("", None),
    ],
)
def test_find_protocol_returns_the_owner_of_a_path(path, expected):
    assert find_protocol(path) is expected


@pytest.mark.parametrize("protocol", PROTOCOLS, ids=lambda protocol: protocol.routes[0].path)
def test_no_route_is_shadowed_by_another_protocol(protocol):
    assert all(find_protocol(route.path) is protocol for route in protocol.routes)


@pytest.mark.parametrize("path", [route.path for entry in PROTOCOLS for route in entry.routes])
def test_each_route_rejects_an_empty_body_in_its_vendor_format(gateway, path):
    expected_values = {"Gemini": "INVALID_ARGUMENT", "AG-UI": "RUN_ERROR", "pi": "invalid_request"}

    response = gateway.http.post(path, json={})

    assert (response.status_code, response.headers["x-should-retry"]) == (400, "false")
    expected = expected_values.get(find_protocol(path).vendor, "invalid_request_error")
    assert expected in collect_strings(response.json())
