import select
import time
from contextlib import suppress

import pytest

from tests.support.raw_http import (
    SMALL_BODY,
    build_head,
    limit_address_space,
    open_socket,
    read_response,
)
from tests.support.response_builders import TextSpec, build_frames
from tests.support.upstream import APIS, Reply

TIMEOUT = 0.6
AUTH_HEADER = "authorization: Bearer a-key-for-the-timeout-tests"
REQUEST = build_head(len(SMALL_BODY), AUTH_HEADER) + SMALL_BODY


@pytest.fixture(scope="module")
def gateway(start_module_gateway):
    config = f"[timeouts]\nrequest_header = {TIMEOUT}\nrequest_body = {TIMEOUT}"
    return limit_address_space(
        start_module_gateway(config, STREAMWEIR_API_KEY=AUTH_HEADER.split()[-1])
    )


def read_until_closed(connection, repeated_bytes=b""):
    """Sends `repeated_bytes` every 50 ms while it waits."""
    received, deadline = b"", time.monotonic() + 20
    with connection, suppress(ConnectionError):
        while True:
            assert time.monotonic() < deadline, "the connection is still open"
            if not select.select([connection], [], [], 0.05)[0]:
                connection.sendall(repeated_bytes)
            elif data := connection.recv(65536):
                received += data
            else:
                break
    return received.decode()


def test_an_idle_socket_is_closed_no_sooner_than_the_timeout(gateway):
    started_at = time.monotonic()

    assert read_until_closed(open_socket(gateway)) == ""
    assert time.monotonic() - started_at >= TIMEOUT - 0.01


@pytest.mark.parametrize("is_reused", [False, True])
@pytest.mark.parametrize("repeated_bytes", [b"", b"a"])
def test_unfinished_headers_get_a_408(gateway, is_reused, repeated_bytes):
    connection = open_socket(gateway, REQUEST * is_reused)
    if is_reused:
        assert read_response(connection)[0] == 200
    connection.sendall(b"GET /healthz HTTP/1.1\r\nx-slow: ")

    received = read_until_closed(connection, repeated_bytes)

    assert received.startswith("HTTP/1.1 408")
    assert "timeouts.request_header" in received


def test_blank_lines_between_requests_do_not_hold_a_connection(gateway):
    connection = open_socket(gateway, REQUEST)
    assert read_response(connection)[0] == 200

    assert read_until_closed(connection, b"\r\n") == ""


@pytest.mark.parametrize("path", ["/v1/stream", "/v1/messages/count_tokens", "/v1/sessions"])
def test_an_unfinished_body_gets_a_408(gateway, path):
    received = read_until_closed(
        open_socket(gateway, build_head(100, AUTH_HEADER, path=path) + b"{")
    )

    assert received.startswith("HTTP/1.1 408")
    assert "timeouts.request_body" in received


@pytest.mark.parametrize("repeated_bytes", [b"", b"a"])
@pytest.mark.parametrize(
    ("head", "status"),
    [
        (build_head(10_000), 401),
        (build_head(10_000, "connection: close"), 401),
        (build_head(2**30, AUTH_HEADER), 413),
    ],
)
def test_an_unfinished_body_is_closed_after_an_early_response(
    gateway, head, status, repeated_bytes
):
    connection = open_socket(gateway, head)

    assert read_response(connection)[0] == status
    assert read_until_closed(connection, repeated_bytes) == ""


def test_endless_trailers_are_refused(gateway):
    head = f"POST /v1/stream HTTP/1.1\r\n{AUTH_HEADER}\r\ntransfer-encoding: chunked\r\n\r\n0\r\n"

    received = read_until_closed(open_socket(gateway, head.encode()), b"a: " + b"b" * 200_000)

    assert "larger than 1 MiB" in received


def test_a_slow_body_that_progresses_is_served_and_an_idle_connection_is_kept(gateway):
    with open_socket(gateway, build_head(len(SMALL_BODY), AUTH_HEADER)) as connection:
        for byte in SMALL_BODY:
            time.sleep(TIMEOUT * 2 / len(SMALL_BODY))
            connection.sendall(bytes([byte]))
        assert read_response(connection)[0] == 200
        time.sleep(TIMEOUT * 2)
        connection.sendall(REQUEST)

        assert read_response(connection)[0] == 200


@pytest.mark.parametrize("pipelined", [b"", b"GET /heal", build_head(100, AUTH_HEADER) + b"{"])
@pytest.mark.parametrize("path", ["/v1/stream", "/v1/complete"])
def test_a_slow_response_is_not_interrupted(gateway, upstream, path, pipelined):
    script = upstream.add_script(Reply(TIMEOUT * 2, *build_frames(APIS[0], TextSpec("Late"))))
    body = SMALL_BODY.replace(b"demo/echo", script.model.encode())

    with open_socket(
        gateway, build_head(len(body), AUTH_HEADER, path=path) + body + pipelined
    ) as client:
        status, text = read_response(client)

    assert (status, '"stopReason":"stop"' in text) == (200, True)
