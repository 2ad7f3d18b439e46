"""Proxy selection, tunnels, and the errors and cancellation of proxied requests."""

import asyncio
import json
import os
import select
import socket
import threading

import pytest

from streamweir.providers.transport.proxies import find_proxy_url, parse_origin
from tests.providers.transport.raw_server import (
    BODY,
    HOST,
    build_http_response,
    read_head,
    run_raw_server,
    serve_all_requests,
)
from tests.support.response_builders import encode_gemini_chunk
from tests.support.server import find_free_port


@pytest.mark.parametrize("variable", ["NO_PROXY", "no_proxy"])
@pytest.mark.parametrize(
    ("no_proxy", "direct_hosts", "proxied_hosts"),
    [
        ("", ["127.0.0.2", "127.255.0.1", "[::ffff:127.0.0.1]", "a.localhost"], ["192.0.2.1"]),
        ("192.0.2.0/25", ["192.0.2.1", "192.0.2.127:8000"], ["192.0.2.128", "a.test"]),
        (" a.test , 192.0.2.9/24 b.test", ["192.0.2.1", "x.a.test", "b.test."], ["xa.test"]),
        ("192.0.2.0/24:8000", ["192.0.2.1:8000"], ["192.0.2.1", "192.0.2.1:8001"]),
        ("192.0.2.0/255.255.255.0", ["[::ffff:192.0.2.1]"], ["198.51.100.1"]),
        ("2001:DB8::/48", ["[2001:db8::5]:8000"], ["[2001:db8:1::5]", "192.0.2.1"]),
        ("[2001:db8::]/48:80", ["[2001:db8::5]"], ["[2001:db8::5]:81"]),
        (
            "2001:db8:0::1,[2001:db8::2]:81",
            ["[2001:db8::1]", "[2001:db8::2]:81"],
            ["[2001:db8::2]"],
        ),
        ("*.A.test,b.test:81", ["x.a.test", "b.test:81"], ["b.test"]),
        ("a.test,*", ["b.test", "192.0.2.1"], []),
        ("192.0.2.0/33,/,:,[,a.test/8,192.0.2.7/32", ["192.0.2.7"], ["192.0.2.1", "a.test"]),
    ],
)
def test_no_proxy_entries(monkeypatch, variable, no_proxy, direct_hosts, proxied_hosts):
    environment = {"HTTP_PROXY": "proxy.test:3128", variable: no_proxy}
    monkeypatch.setattr(os, "environ", environment)

    # No connection is made.
    actual_hosts = [
        host
        for host in direct_hosts + proxied_hosts
        if find_proxy_url(parse_origin(f"http://{host}"))
    ]

    assert actual_hosts == proxied_hosts


@pytest.mark.parametrize(
    ("no_proxy", "is_proxied"), [("127.0.0.0/8", False), ("127.1.0.0/16", True)]
)
def test_a_provider_in_a_no_proxy_range_is_reached_directly(start_runtime, no_proxy, is_proxied):
    proxy_connections = []

    def handle_as_proxy(connection, stream):
        proxy_connections.append(connection)
        serve_all_requests(connection, stream)

    with (
        run_raw_server(serve_all_requests, HOST) as port,
        run_raw_server(handle_as_proxy) as proxy_port,
    ):
        variables = {"HTTP_PROXY": f"http://127.0.0.1:{proxy_port}", "NO_PROXY": no_proxy}

        assert start_runtime(f"http://{HOST}:{port}", **variables).fetch_outcome() == "Hi"

    assert bool(proxy_connections) == is_proxied


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize(("password", "expected"), [("p%40ss", "Hi"), ("wrong", "upstream_error")])
def test_https_goes_through_one_tunnel_of_the_proxy(
    start_runtime, certificate, scheme, password, expected
):
    (path, context), tunnels = certificate, []

    def serve_tunnel(client, stream):
        lines, _ = read_head(stream)
        if b"proxy-authorization: basic bwu6cebzcw==" not in lines:
            client.sendall(b"HTTP/1.1 407 Who\r\nContent-Length: 0\r\n\r\n")
            return
        tunnels.append(lines[0])
        client.sendall(b"HTTP/1.0 200 Connection established\r\n\r\n")
        with socket.create_connection((HOST, port)) as server:
            peers = {client: server, server: client}
            while data := (ready := select.select(peers, [], [])[0][0]).recv(65536):
                peers[ready].sendall(data)

    with (
        run_raw_server(serve_all_requests, HOST, context) as port,
        run_raw_server(serve_tunnel, HOST, context if scheme == "https" else None) as proxy_port,
    ):
        url = f"{scheme}://me:{password}@{HOST}:{proxy_port}"
        gateway = start_runtime(f"https://{HOST}:{port}", HTTPS_PROXY=url, SSL_CERT_FILE=path)

        assert [gateway.fetch_outcome(), gateway.fetch_outcome()] == [expected] * 2
    assert tunnels == [f"connect {HOST}:{port} http/1.1".encode()] * (expected == "Hi")


@pytest.mark.parametrize(("status", "is_retryable"), [(407, False), (503, True)])
def test_rejected_tunnel_names_the_proxy_and_its_status(start_runtime, status, is_retryable):
    def reject_tunnel(connection, stream):
        read_head(stream)
        connection.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % status)

    with run_raw_server(reject_tunnel) as port:
        proxy_url = f"http://user:fake-password@127.0.0.1:{port}"
        error = start_runtime(f"https://{HOST}:{port}", HTTPS_PROXY=proxy_url).fetch_error()

    assert error["message"] == f"The proxy at 127.0.0.1:{port} answered {status}."
    assert (error["code"], error["retryable"]) == ("upstream_error", is_retryable)


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ("http", "Could not connect to 127.0.0.1:{port}: Connection refused."),
        ("socks5", "The proxy in the environment must be an http:// or https:// URL."),
    ],
)
def test_unusable_proxy_is_named_as_the_cause(start_runtime, scheme, expected):
    port = find_free_port()

    gateway = start_runtime(f"https://{HOST}:{port}", ALL_PROXY=f"{scheme}://127.0.0.1:{port}")

    error = gateway.fetch_error()
    assert (error["code"], error["message"]) == ("upstream_error", expected.format(port=port))


def test_untrusted_certificate_is_not_retryable(start_runtime, certificate):
    with run_raw_server(serve_all_requests, HOST, certificate[1]) as port:
        gateway = start_runtime(f"http://{HOST}:{port}", HTTP_PROXY=f"https://{HOST}:{port}")
        error = gateway.fetch_error()

    assert "CERTIFICATE_VERIFY_FAILED" in error["message"]
    assert (error["code"], error["retryable"]) == ("upstream_error", False)


def test_connect_timeout_covers_the_tunnel_response(start_runtime):
    disconnected = threading.Event()

    def ignore_request(_, stream):
        stream.read()
        disconnected.set()

    with run_raw_server(ignore_request) as port:
        gateway = start_runtime(
            f"https://{HOST}:{port}", "[timeouts]\nconnect = 0.5", HTTPS_PROXY=f"127.0.0.1:{port}"
        )
        error = gateway.fetch_error()

        assert (error["code"], "timeouts.connect" in error["message"]) == ("timeout", True)
        assert disconnected.wait(10)


@pytest.mark.parametrize("has_responded", [True, False])
def test_cancel_closes_the_proxied_connection(start_runtime, has_responded):
    received, disconnected = threading.Event(), threading.Event()

    def hang_after_request(connection, stream):
        stream.read(read_head(stream)[1])
        if has_responded:
            connection.sendall(b"HTTP/1.1 200 OK\r\n\r\n" + encode_gemini_chunk({"text": "Hi"}))
        received.set()
        try:
            stream.read()
        finally:
            disconnected.set()

    async def abandon_stream():
        async with gateway.runtime.stream("raw/any", "Hello.") as stream:
            events = aiter(stream)
            await anext(events)
            await asyncio.to_thread(received.wait, 30)
            while has_responded and not stream.text:
                await anext(events)
            assert not disconnected.is_set()

    with run_raw_server(hang_after_request) as port:
        gateway = start_runtime(f"http://{HOST}:{port}", HTTP_PROXY=f"127.0.0.1:{port}")
        gateway.portal.call(abandon_stream)

        assert disconnected.wait(10)


def test_large_body_is_forwarded_with_its_length(start_runtime):
    requests = []

    def record_request(connection, stream):
        lines, body_size = read_head(stream)
        requests.append((lines, json.loads(stream.read(body_size))))
        connection.sendall(build_http_response(BODY))

    with run_raw_server(record_request) as port:
        gateway = start_runtime(f"http://{HOST}:{port}", HTTP_PROXY=f"127.0.0.1:{port}")

        assert gateway.fetch_outcome(prompt="x" * 1_000_000) == "Hi"

    ((lines, body),) = requests
    assert lines[0].startswith(f"post http://{HOST}:{port}/".encode())
    assert body["contents"][0]["parts"] == [{"text": "x" * 1_000_000}]
