"""A busy worker reads a provider's socket from its flush timer, and loses nothing by it."""

import socket
import struct
import threading
import time
from contextlib import contextmanager
from functools import partial

import pytest

from streamweir.gateway import attempt, flush_timer
from streamweir.providers.transport.connection import UpstreamConnection
from tests.providers.transport.raw_server import BODY, HOST, read_head, run_raw_server
from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import encode_gemini_chunk

DELTA = encode_gemini_chunk({"text": "x"})
CHUNKED_HEAD = b"HTTP/1.1 200 OK\r\ntransfer-encoding: chunked\r\n\r\n"
UNFRAMED_HEAD = b"HTTP/1.1 200 OK\r\n\r\n"


def encode_chunk(data):
    return b"%x\r\n%b\r\n" % (len(data), data)


@pytest.fixture
def poll_event(monkeypatch):
    """An event that is set when a poll has read data."""
    event, read_socket = threading.Event(), UpstreamConnection.read_socket

    def read_and_record(connection):
        if has_read := read_socket(connection):
            event.set()
        return has_read

    monkeypatch.setattr(UpstreamConnection, "read_socket", read_and_record)
    return event


@pytest.fixture(params=["http", "https"])
def serve_busy_runtime(request, start_runtime, certificate, monkeypatch):
    @contextmanager
    def serve(handle, toml=""):
        path, context = certificate
        with run_raw_server(handle, HOST, context if request.param == "https" else None) as port:
            yield start_runtime(f"{request.param}://{HOST}:{port}", toml, SSL_CERT_FILE=path)

    monkeypatch.setattr(flush_timer, "BUSY_FLUSH_COUNT", 0)
    return serve


def send_paced_response(connection, stream, delta_count, interval_seconds):
    stream.read(read_head(stream)[1])
    connection.sendall(UNFRAMED_HEAD)
    for _ in range(delta_count):
        connection.sendall(DELTA)
        time.sleep(interval_seconds)
    connection.sendall(BODY)


def send_until_polled(connection, poll_event, delta):
    """Returns the number of deltas sent."""
    poll_event.clear()
    for delta_count in range(1, 10_000):
        connection.sendall(delta)
        if poll_event.wait(0.002):
            return delta_count
    raise AssertionError("the socket was never polled")


@pytest.mark.parametrize("pause_seconds", [0, 0.2])
@pytest.mark.parametrize("burst_count", [0, 5000])
def test_a_polled_response_is_complete_and_its_connection_is_reused(
    serve_busy_runtime, poll_event, pause_seconds, burst_count
):
    responses = []

    def handle(connection, stream):
        while (head := read_head(stream))[0]:
            stream.read(head[1])
            connection.sendall(CHUNKED_HEAD)
            delta_count = send_until_polled(connection, poll_event, encode_chunk(DELTA))
            responses.append((connection.getpeername(), "x" * (delta_count + burst_count) + "Hi"))
            time.sleep(pause_seconds)
            connection.sendall(encode_chunk(DELTA * burst_count + BODY) + encode_chunk(b""))

    with serve_busy_runtime(handle) as runtime:
        outcomes = [runtime.fetch_outcome(), runtime.fetch_outcome()]

    assert outcomes == [text for _, text in responses]
    assert len({address for address, _ in responses}) == 1


@pytest.mark.parametrize("is_reset", [False, True])
def test_a_close_between_polls_keeps_the_text_and_ends_with_an_error(
    serve_busy_runtime, poll_event, is_reset
):
    delta_counts = []

    def handle(connection, stream):
        stream.read(read_head(stream)[1])
        connection.sendall(UNFRAMED_HEAD)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        delta_counts.append(send_until_polled(connection, poll_event, DELTA))
        if is_reset:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

    with serve_busy_runtime(handle) as runtime:
        terminal = assert_event_grammar(runtime.fetch_events())

    assert terminal["error"]["code"] == "upstream_disconnected"
    assert ("closed the connection" in terminal["error"]["message"]) == is_reset
    assert get_message_text(terminal["message"]) == "x" * delta_counts[0]


def test_a_stream_is_not_polled_if_its_idle_timeout_could_expire_between_polls(
    serve_busy_runtime, poll_event
):
    handle = partial(send_paced_response, delta_count=120, interval_seconds=0.02)

    with serve_busy_runtime(handle, "[timeouts]\nidle = 1.9\n") as runtime:
        assert runtime.fetch_outcome(coalesce_ms=1000) == "x" * 120 + "Hi"
    assert not poll_event.is_set()


def test_an_idle_worker_does_not_poll(start_runtime, poll_event):
    handle = partial(send_paced_response, delta_count=100, interval_seconds=0.002)

    with run_raw_server(handle) as port:
        outcome = start_runtime(f"http://127.0.0.1:{port}").fetch_outcome(coalesce_ms=20)

    assert outcome == "x" * 100 + "Hi"
    assert not poll_event.is_set()


def test_polling_ends_at_a_stop_sequence(serve_busy_runtime, poll_event, monkeypatch):
    """The wait for the usage may be shorter than the interval between two polls."""
    has_stopped, wait_for_usage = threading.Event(), attempt.Attempt._wait_for_usage
    polls_after_stop = []

    def record_stop(self, response):
        has_stopped.set()
        return wait_for_usage(self, response)

    def handle(connection, stream):
        stream.read(read_head(stream)[1])
        connection.sendall(UNFRAMED_HEAD)
        send_until_polled(connection, poll_event, DELTA)
        connection.sendall(encode_gemini_chunk({"text": "END"}))
        has_stopped.wait(30)
        poll_event.clear()
        for _ in range(100):
            connection.sendall(DELTA)
            time.sleep(0.002)
        polls_after_stop.append(poll_event.is_set())
        connection.sendall(BODY)

    monkeypatch.setattr(attempt, "_USAGE_TIMEOUT_SECONDS", 30)
    monkeypatch.setattr(attempt.Attempt, "_wait_for_usage", record_stop)
    with serve_busy_runtime(handle) as runtime:
        events = runtime.fetch_events(stop="END", recovery="continue")

    assert assert_event_grammar(events)["message"]["stopSequence"] == "END"
    assert polls_after_stop == [False]
