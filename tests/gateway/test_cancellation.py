import json
import socket
import time

import psutil
import pytest

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_frames, build_stream_body
from tests.support.server import build_request, iter_frames, read_until
from tests.support.upstream import APIS, HANG, Reply, build_error_reply, wait_until

API = APIS[0]
STREAM_START = b"".join(build_frames(API, TextSpec("So far"))[:3])
STAGES = {
    "waiting for headers": Reply(before_headers=HANG),
    "waiting for content": Reply(HANG),
    "streaming": Reply(STREAM_START, HANG),
}


def send_request(gateway, model, path="/v1/stream", **fields):
    """A client that reads nothing."""
    body = json.dumps(build_request(model, **fields))
    client = socket.create_connection(("127.0.0.1", gateway.port))
    head = f"POST {path} HTTP/1.1\r\nhost: localhost\r\ncontent-length: {len(body)}\r\n\r\n"
    client.sendall((head + body).encode())
    return client


def cancel_stream(gateway, response):
    return gateway.http.delete(f"/v1/streams/{response.headers['x-stream-id']}").status_code


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/complete"])
@pytest.mark.parametrize("stage", STAGES)
def test_a_disconnect_closes_the_upstream_request(gateway, upstream, stage, path):
    script = upstream.add_script(STAGES[stage])

    with send_request(gateway, script.model, path):
        request = script.wait_for_request()

    assert request.disconnect_event.wait(10)


@pytest.mark.parametrize("stage", STAGES)
def test_delete_aborts_the_stream_and_keeps_its_partial_content_and_usage(gateway, upstream, stage):
    script = upstream.add_script(STAGES[stage])

    with gateway.open_stream(script.model) as response:
        frame_iterator = iter_frames(response)
        received_frames = read_until(
            frame_iterator, "text_delta" if stage == "streaming" else "start"
        )
        request = script.wait_for_request()
        assert cancel_stream(gateway, response) == 204
        terminal = assert_event_grammar([event for _, event in (*received_frames, *frame_iterator)])

    assert (terminal["reason"], terminal["error"]["code"]) == ("aborted", "aborted")
    assert get_message_text(terminal["message"]) == ("So far" if stage == "streaming" else "")
    assert terminal["message"]["usage"]["estimated"]
    assert request.disconnect_event.wait(10)
    assert cancel_stream(gateway, response) == 404


def test_delete_interrupts_the_backoff_delay(start_gateway, upstream):
    gateway = start_gateway("[retry]\nmax_delay = 100")
    script = upstream.add_script(
        build_error_reply(429, retry_after="90"), build_stream_body(API, TextSpec("Too late"))
    )

    with gateway.open_stream(script.model) as response:
        script.wait_for_request()
        cancel_stream(gateway, response)
        terminal = assert_event_grammar([event for _, event in iter_frames(response)])

    assert (terminal["reason"], len(script.requests)) == ("aborted", 1)


def test_delete_interrupts_a_pending_connect(start_gateway):
    # It accepts, but never answers the TLS handshake.
    with socket.create_server(("127.0.0.1", 0)) as silent_socket:
        url = f"https://127.0.0.1:{silent_socket.getsockname()[1]}"
        gateway = start_gateway(f'[providers.silent]\napi = "{API}"\nbase_url = "{url}"')
        silent_socket.settimeout(10)

        with gateway.open_stream("silent/any") as response, silent_socket.accept()[0] as accepted:
            accepted.settimeout(5)
            cancel_stream(gateway, response)
            terminal = assert_event_grammar([event for _, event in iter_frames(response)])
            while accepted.recv(4096):
                pass

    assert terminal["reason"] == "aborted"
    assert terminal["message"]["usage"]["totalTokens"] == 0


def test_many_disconnects_leak_no_socket(start_gateway, upstream):
    gateway = start_gateway()
    script = upstream.add_script(*list(STAGES.values()) * 50)
    process = psutil.Process(gateway.process.pid)

    clients = [send_request(gateway, script.model) for _ in range(150)]
    script.wait_for_request(150)
    for client in clients:
        client.close()
    for _ in range(50):
        send_request(gateway, script.model).close()

    wait_until(
        lambda: {connection.status for connection in process.net_connections()} == {"LISTEN"}
    )


def test_a_stalled_reader_pauses_only_its_own_upstream_and_is_disconnected(start_gateway, upstream):
    gateway = start_gateway('[timeouts]\nstalled_reader = 2\n[limits]\nresponse_bytes = "1 GiB"')
    start, block, delta, *_ = build_frames(API, TextSpec("x" * 10_000))
    flood = upstream.add_script(Reply(start, block, *[delta] * 7000))

    with send_request(gateway, flood.model):
        request = flood.wait_for_request()
        assert assert_event_grammar(gateway.fetch_events("demo/echo"))["reason"] == "stop"
        assert request.disconnect_event.wait(30)

    assert request.sent_bytes < 35_000_000


def test_a_temporarily_stalled_reader_receives_all_of_a_truncated_response(start_gateway, upstream):
    gateway = start_gateway("[timeouts]\nidle = 5")
    start, block, delta, *_ = build_frames(API, TextSpec("x" * 10_000))
    flood = upstream.add_script(Reply(start, block, *[delta] * 1500))

    with gateway.open_stream(flood.model) as response:
        request = flood.wait_for_request()
        sent = 0
        while sent != (sent := wait_until(lambda: request.sent_bytes)):
            time.sleep(0.3)
        events = [
            json.loads(item[6:]) for item in response.read().split(b"\n") if item[:5] == b"data:"
        ]

    assert events[-1]["error"]["code"] == "upstream_disconnected"
    assert len(get_message_text(assert_event_grammar(events)["message"])) == 15_000_000


def test_streams_above_the_open_stream_limit_are_rejected_until_one_ends(start_gateway, upstream):
    gateway = start_gateway("[limits]\nopen_streams = 1")

    with gateway.open_stream(upstream.add_script(Reply(HANG)).model):
        refused = gateway.post("demo/echo")

    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    wait_until(lambda: gateway.post("demo/echo").status_code == 200)
