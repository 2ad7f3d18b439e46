import json
import socket
import threading

import pytest

from tests.support.key_helpers import build_key_toml
from tests.support.response_builders import (
    TextSpec,
    ToolCallSpec,
    build_frames,
    build_stream_body,
    encode_named_frame,
)
from tests.support.sdk_clients import (
    CLIENTS,
    MessagesSdkClient,
    ResponsesSdkClient,
    parse_frame_payloads,
)
from tests.support.upstream import DROP, HANG, Reply, build_error_reply, wait_until

API = "anthropic-messages"
KEY = "secret-of-test"


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    """A gateway that requires `KEY` and has a short ping interval."""
    return start_module_gateway(
        build_key_toml("test") + "[timeouts]\nping = 0.05\n[retry]\nmax_attempts = 1"
    )


def _encode_overloaded_frame():
    return encode_named_frame("error", error={"type": "overloaded_error", "message": "Busy."})


@pytest.mark.parametrize("stream", [True, False])
def test_rate_limit_raises_the_sdk_exception_with_retry_after(client, upstream, stream):
    script = upstream.add_script(build_error_reply(429, retry_after="7", request_id="req_1"))

    with pytest.raises(client.errors.RateLimitError) as raised:
        client.send_request(script.model, stream=stream)

    response = raised.value.response
    assert response.headers["retry-after"] == "7"
    assert response.json()["error"]["type"] == "rate_limit_error"
    assert response.json()["request_id"] == "req_1"


def test_error_event_before_content_sets_the_http_status(client, upstream):
    script = upstream.add_script(
        Reply(*build_frames(API, TextSpec("never"))[:2], 0.05, _encode_overloaded_frame())
    )

    with pytest.raises(client.errors.APIStatusError) as raised:
        client.send_request(script.model)

    assert raised.value.status_code == (529 if isinstance(client, MessagesSdkClient) else 503)


def test_context_overflow_has_the_phrase_or_code_that_triggers_compaction(client, upstream):
    body = {"error": {"message": "Too many tokens.", "code": "context_length_exceeded"}}
    script = upstream.add_script(build_error_reply(400, body), api="openai-chat")

    with pytest.raises(client.errors.BadRequestError) as raised:
        client.send_request(script.model)

    error = raised.value.response.json()["error"]
    if isinstance(client, MessagesSdkClient):
        assert error["message"].startswith("prompt is too long")
    else:
        assert error["code"] == "context_length_exceeded"


@pytest.mark.parametrize(
    "reply",
    [build_error_reply(401), build_error_reply(429, {"error": {"type": "insufficient_quota"}})],
)
def test_sdk_does_not_retry_a_permanent_error(client, gateway, upstream, reply):
    script, retrying_client = (
        upstream.add_script(reply, api="openai-chat"),
        type(client)(gateway.url),
    )
    retrying_client.sdk = retrying_client.sdk.with_options(max_retries=2)

    with pytest.raises(client.errors.APIStatusError):
        retrying_client.send_request(script.model)

    assert len(script.requests) == 1


@pytest.mark.parametrize("protocol", CLIENTS.values())
def test_valid_key_is_accepted_and_invalid_key_returns_a_vendor_401(keyed_gateway, protocol):
    assert protocol(keyed_gateway.url, KEY).send_request("demo/echo").text == "Hello."
    with pytest.raises(protocol.errors.AuthenticationError) as raised:
        protocol(keyed_gateway.url, "wrong").send_request("demo/echo")
    expected = "authentication_error" if protocol is MessagesSdkClient else "invalid_request_error"
    assert raised.value.response.json()["error"]["type"] == expected


def test_routing_errors_use_the_vendor_format(client, gateway):
    wrong_method, unknown = gateway.http.get(client.path), gateway.http.get(f"{client.path}/x")

    assert (wrong_method.status_code, unknown.status_code) == (405, 404)
    assert wrong_method.json()["error"]["type"] == "invalid_request_error"
    with pytest.raises(client.errors.NotFoundError, match="nowhere"):
        client.send_request("nowhere/model")


@pytest.mark.parametrize(
    "block", [TextSpec("Half", " of it"), ToolCallSpec("weather", '{"city":"Oslo"}', " ")]
)
def test_truncated_stream_has_no_completion_frames(client, gateway, upstream, block):
    script = upstream.add_script(Reply(*build_frames(API, block)[:3], 0.05, DROP))

    response = gateway.http.post(client.path, json=client.build_body(script.model, stream=True))

    assert response.status_code == 200
    last = parse_frame_payloads(response)[-1]
    assert (
        last["type"] == "response.failed"
        if isinstance(client, ResponsesSdkClient)
        else last["error"]
    )
    completion_markers = [
        "[DONE]",
        '"finish_reason":"',
        "message_delta",
        "message_stop",
        "response.completed",
    ]
    if isinstance(block, ToolCallSpec):
        completion_markers += ["content_block_stop", "output_item.done"]
    assert [marker for marker in completion_markers if marker in response.text] == []


@pytest.mark.parametrize(
    ("protocol", "ping"),
    [("chat", ": ping"), ("responses", "event: response.in_progress"), ("messages", "event: ping")],
)
def test_pings_start_while_the_provider_is_silent(keyed_gateway, upstream, protocol, ping):
    client, release = CLIENTS[protocol](keyed_gateway.url, KEY), threading.Event()
    script = upstream.add_script(
        Reply(build_stream_body(API, TextSpec("Late.")), before_headers=release)
    )
    body, ping_count = client.build_body(script.model, stream=True), 0

    with keyed_gateway.http.stream(
        "POST", client.path, json=body, headers={"x-api-key": KEY}
    ) as reply:
        for line in reply.iter_lines():
            if (ping_count := ping_count + (line == ping)) == 3:
                release.set()

    assert release.is_set()


@pytest.mark.parametrize("protocol", CLIENTS.values())
def test_sdk_skips_pings_and_raises_on_a_later_error(keyed_gateway, upstream, protocol):
    head, *rest = build_frames(API, TextSpec("Slow", "ly."))
    script = upstream.add_script(
        Reply(head, 0.2, *rest[:2], 0.2, *rest[2:]), Reply(0.2, _encode_overloaded_frame())
    )
    client = protocol(keyed_gateway.url, KEY)

    assert client.send_request(script.model).text == "Slowly."
    with pytest.raises(protocol.errors.APIError, match="Busy"):
        client.send_request(script.model)


@pytest.mark.parametrize("stream", [True, False])
@pytest.mark.parametrize("frames_sent", [0, 3])
def test_a_disconnect_closes_the_upstream(client, gateway, upstream, stream, frames_sent):
    script = upstream.add_script(Reply(*build_frames(API, TextSpec("One"))[:frames_sent], HANG))
    body = json.dumps(client.build_body(script.model, stream=stream))
    head = f"POST {client.path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"

    with socket.create_connection(("127.0.0.1", gateway.port)) as connection:
        connection.sendall((head + body).encode())
        received = script.wait_for_request()
        if stream and frames_sent:
            assert connection.recv(12) == b"HTTP/1.1 200"

    wait_until(received.disconnect_event.is_set, 5)


@pytest.mark.parametrize(
    ("reply", "may_retry"),
    [
        (build_error_reply(503), "true"),
        (Reply(*build_frames(API, TextSpec("Paid"))[:3], DROP), "false"),
    ],
)
def test_should_retry_is_true_only_for_an_unbilled_error(client, upstream, reply, may_retry):
    with pytest.raises(client.errors.APIStatusError) as raised:
        client.send_request(upstream.add_script(reply).model, stream=False)

    assert raised.value.response.headers["x-should-retry"] == may_retry


@pytest.mark.parametrize("arguments", ['{"path":"/tm', '["a"]'])
@pytest.mark.parametrize(
    ("reason", "last"), [(b"tool_use", "error"), (b"max_tokens", "message_stop")]
)
def test_call_with_invalid_arguments_ends_only_if_the_response_succeeds(
    clients, gateway, upstream, arguments, reason, last
):
    *content_frames, stop, end = build_frames(API, ToolCallSpec("write", arguments))
    script = upstream.add_script(
        Reply(*content_frames, 0.1, stop.replace(b"tool_use", reason), end)
    )
    client = clients["messages"]

    response = gateway.http.post(client.path, json=client.build_body(script.model, stream=True))

    event_types = [payload["type"] for payload in parse_frame_payloads(response)]
    assert (event_types[-1], "content_block_stop" in event_types) == (last, last != "error")
