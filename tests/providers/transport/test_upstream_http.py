"""HTTP framing, TLS, connection reuse and cancellation, over real sockets."""

import asyncio
import gzip
import itertools
import socket
import ssl
import threading
import time
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial

import pytest
import uvloop

from streamweir.providers.transport import http_common, read_limited_body
from streamweir.providers.transport.direct import DirectTransport, build_request_head
from tests.providers.transport.raw_server import (
    API,
    BODY,
    HOST,
    build_http_response,
    read_head,
    run_raw_server,
    serve_all_requests,
)
from tests.support.response_builders import TextSpec, build_stream_body, encode_gemini_chunk
from tests.support.upstream import wait_until

GZIP_MEMBERS = b"".join(map(gzip.compress, (BODY[:9], b"", BODY[9:40], BODY[40:])))


@pytest.mark.parametrize("is_proxied", [False, True])
@pytest.mark.parametrize(
    ("response_bytes", "expected"),
    [
        (build_http_response(BODY), "Hi"),
        (b"HTTP/1.0 200 OK\r\n\r\n" + BODY, "Hi"),
        (
            b"HTTP/1.1 103 Early Hints\r\nContent-Encoding: gzip\r\n\r\n"
            + build_http_response(BODY),
            "Hi",
        ),
        (build_http_response(gzip.compress(BODY), b"Content-Encoding: gzip\r\n"), "Hi"),
        (build_http_response(zlib.compress(BODY), b"Content-Encoding: deflate\r\n"), "Hi"),
        (
            build_http_response(zlib.compress(BODY, wbits=-15), b"Content-Encoding: Deflate\r\n"),
            "Hi",
        ),
        (build_http_response(GZIP_MEMBERS, b"Content-Encoding: gzip\r\n"), "Hi"),
        (build_http_response(GZIP_MEMBERS, b"Content-Encoding: X-GZIP, identity\r\n"), "Hi"),
        (build_http_response(BODY, b"Content-Encoding: Identity\r\n"), "Hi"),
        (
            b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
            b"%x;note\r\n%b\r\n0\r\nTrailer: x\r\n\r\n" % (len(BODY), BODY),
            "Hi",
        ),
        (
            build_http_response(BODY)
            + build_http_response(build_stream_body(API, TextSpec(" and more"))),
            "Hi",
        ),
        (build_http_response(BODY, b"Content-Encoding: gzip\r\n"), "Hi"),
        (build_http_response(BODY + b"\n")[:-1], "upstream_disconnected"),
        (b"HTTP/1.1 200 OK\r\nContent-", "upstream_disconnected"),
        (b"", "upstream_disconnected"),
        (b"SSH-2.0-OpenSSH\r\n\r\n", "upstream_malformed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_response_is_read_the_same_whole_and_byte_by_byte(
    start_runtime, response_bytes, expected, is_proxied
):
    chunks, closed = [response_bytes], threading.Event()

    def handle(connection, stream):
        stream.read(read_head(stream)[1])
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        # The gateway may reset the connection once it has read a complete response.
        with suppress(OSError):
            for chunk in chunks:
                connection.sendall(chunk)
            connection.shutdown(socket.SHUT_WR)
        closed.set()
        stream.read()

    with run_raw_server(handle) as port:
        if is_proxied:
            gateway = start_runtime(f"http://{HOST}:{port}", HTTP_PROXY=f"127.0.0.1:{port}")
        else:
            gateway = start_runtime(f"http://localhost:{port}")

        assert gateway.fetch_outcome() == expected
        if expected == "Hi":
            # Otherwise the second request could reuse the connection that is being closed.
            assert closed.wait(10)
            chunks = [bytes([byte]) for byte in response_bytes]
            assert gateway.fetch_outcome() == expected


def test_direct_transport_rejects_a_first_line_that_is_not_http(start_runtime):
    def send_banner(connection, stream):
        stream.read(read_head(stream)[1])
        connection.sendall(b"SSH-2.0-OpenSSH\r\n")

    with run_raw_server(send_banner) as port:
        assert start_runtime(f"http://127.0.0.1:{port}").fetch_outcome() == "upstream_malformed"


def test_headers_above_the_size_limit_are_rejected(start_runtime):
    def handle(connection, stream):
        read_head(stream)
        connection.sendall(b"HTTP/1.1 200 OK\r\nX: ")
        for _ in range(1000):
            connection.sendall(b"y" * 65536)

    with run_raw_server(handle) as port:
        assert start_runtime(f"http://127.0.0.1:{port}").fetch_outcome() == "upstream_malformed"


def test_connection_is_not_reused_after_a_response_during_upload(start_runtime):
    release = threading.Event()

    def handle(connection, stream):
        if read_head(stream)[1] > 1000:
            connection.sendall(b"HTTP/1.1 413 Too Large\r\nContent-Length: 0\r\n\r\n")
        else:
            connection.sendall(build_http_response(BODY))
        release.wait(30)

    with run_raw_server(handle) as port:
        gateway = start_runtime(f"http://127.0.0.1:{port}")
        assert gateway.fetch_outcome(prompt="x" * 30_000_000) == "too_large"
        assert gateway.fetch_outcome() == "Hi"
        release.set()


def test_retry_does_not_use_other_stale_idle_connections(start_runtime):
    barrier, is_restarted = threading.Barrier(3), threading.Event()

    def handle(connection, stream):
        stream.read(read_head(stream)[1])
        if not is_restarted.is_set():
            barrier.wait(30)
        connection.sendall(build_http_response(BODY))
        # The connection stays open until the next request, as if the host had crashed.
        stream.read(1)

    with run_raw_server(handle) as port, ThreadPoolExecutor(3) as executor:
        gateway = start_runtime(f"http://127.0.0.1:{port}", max_attempts=2)
        assert list(executor.map(lambda _: gateway.fetch_outcome(), range(3))) == ["Hi"] * 3
        is_restarted.set()

        assert gateway.fetch_outcome() == "Hi"


@pytest.mark.parametrize(
    ("host", "is_trusted", "expected"),
    [(HOST, True, "Hi"), (HOST, False, "upstream_error"), ("127.0.0.1", True, "upstream_error")],
)
def test_tls_needs_a_trusted_certificate_for_that_host(
    start_runtime, certificate, host, is_trusted, expected
):
    path, context = certificate
    with run_raw_server(serve_all_requests, host, context) as port:
        trust = {"SSL_CERT_FILE": path} if is_trusted else {}

        assert start_runtime(f"https://{host}:{port}", **trust).fetch_outcome() == expected


@pytest.mark.parametrize("sends_close_notify", [True, False])
def test_a_tls_close_while_the_provider_is_paused_loses_nothing(
    start_runtime, certificate, sends_close_notify
):
    # The read pauses after 1 MiB until the buffered deltas are due, while the rest arrives.
    (path, context), delta = certificate, encode_gemini_chunk({"text": "x" * 10_000})

    def handle(connection, stream):
        stream.read(read_head(stream)[1])
        response_bytes = build_http_response(delta * 125 + BODY)
        for offset in range(0, len(response_bytes), 16_000):
            connection.sendall(response_bytes[offset : offset + 16_000])
            time.sleep(0.002)
        if sends_close_notify:
            connection.unwrap()

    with run_raw_server(handle, HOST, context) as port:
        gateway = start_runtime(f"https://{HOST}:{port}", SSL_CERT_FILE=path)

        assert gateway.fetch_outcome(coalesce_ms=1000).replace("x" * 1_250_000, "") == "Hi"


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_cancel_at_any_point_leaks_no_socket_and_no_response(certificate, monkeypatch, scheme):
    (path, context), open_connections, loop_errors = certificate, set(), []
    monkeypatch.setattr(
        http_common, "load_tls_context", partial(ssl.create_default_context, cafile=path)
    )
    monkeypatch.setattr("urllib.request.getproxies", dict)

    def echo_requests(connection, stream):
        open_connections.add(connection)
        try:
            while (head := read_head(stream))[0]:
                response_bytes = build_http_response(stream.read(head[1]))
                connection.sendall(response_bytes[:-3])
                connection.sendall(response_bytes[-3:])
        finally:
            open_connections.remove(connection)

    async def assert_echoed(transport, text):
        response = await transport.send_request(build_request_head(url, {}), text, lambda: None)
        try:
            assert await read_limited_body(response, 100, 30) == text
        finally:
            response.close()

    async def cancel_at_each_iteration():
        asyncio.get_running_loop().set_exception_handler(
            lambda _, details: loop_errors.append(details)
        )
        for iteration_count in itertools.count():
            transport = DirectTransport(30)
            request_task = asyncio.create_task(
                assert_echoed(transport, b"first %d" % iteration_count)
            )
            for _ in range(iteration_count // 2):
                # Blocks the loop, so that the peer completes one step in each iteration.
                threading.Event().wait(0.001)
                await asyncio.sleep(0)
            was_running = request_task.cancel()
            await assert_echoed(transport, b"second %d" % iteration_count)
            with suppress(asyncio.CancelledError):
                await request_task
            await transport.close()
            if not was_running:
                break
        await asyncio.to_thread(wait_until, lambda: not open_connections)

    with run_raw_server(echo_requests, HOST, context if scheme == "https" else None) as port:
        url = f"{scheme}://{HOST}:{port}"
        uvloop.run(cancel_at_each_iteration())

    assert not loop_errors
