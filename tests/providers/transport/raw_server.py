"""A TCP server for tests that need control of every byte of an HTTP response."""

import socketserver
import threading
from contextlib import contextmanager, suppress

from tests.support.grammar import assert_event_grammar, get_message_text
from tests.support.response_builders import TextSpec, build_stream_body
from tests.support.upstream import APIS

API = APIS[3]
BODY = build_stream_body(API, TextSpec("Hi"))
# Loopback, but not one of the names that are exempt from a proxy.
HOST = "127.0.0.2"


def build_http_response(body, headers=b""):
    return b"HTTP/1.1 200 OK\r\n%bContent-Length: %d\r\n\r\n%b" % (headers, len(body), body)


def read_head(stream):
    lines = list(iter(lambda: stream.readline().strip().lower(), b""))
    sizes = [int(line.split(b":")[1]) for line in lines if line.startswith(b"content-length")]
    return lines, sum(sizes)


@contextmanager
def run_raw_server(handle, host="127.0.0.1", tls=None):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            with suppress(OSError):
                connection = (
                    tls.wrap_socket(self.request, server_side=True) if tls else self.request
                )
                with connection, connection.makefile("rb") as stream:
                    handle(connection, stream)

    with socketserver.ThreadingTCPServer((host, 0), Handler) as server:
        server.daemon_threads, server.block_on_close = True, False
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


def build_raw_provider_toml(url, max_attempts=1):
    provider = f'api = "{API}"\nbase_url = "{url}"\napi_key_env = "UPSTREAM_KEY"\n'
    return f"[retry]\nmax_attempts = {max_attempts}\n[providers.raw]\n{provider}"


def serve_all_requests(connection, stream):
    while (head := read_head(stream))[0]:
        stream.read(head[1])
        connection.sendall(build_http_response(BODY))


def describe_outcome(events):
    """Returns the error code, or else the text."""
    terminal = assert_event_grammar(events)
    return terminal.get("error", {}).get("code") or get_message_text(terminal["message"])
