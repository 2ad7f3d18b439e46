"""Raw HTTP clients, and a gateway under a memory cap."""

import json
import resource
import socket
from contextlib import closing
from http.client import HTTPConnection, HTTPResponse
from pathlib import Path

MIB = 2**20
SMALL_BODY = b'{"model": "demo/echo", "prompt": "Hi"}'


def limit_address_space(gateway):
    """Past 2 GiB of address space, which is stricter than resident memory, allocations fail."""
    resource.prlimit(gateway.process.pid, resource.RLIMIT_AS, (2048 * MIB, 2048 * MIB))
    return gateway


def read_memory(gateway, field):
    status = Path(f"/proc/{gateway.process.pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024


def build_body(model, length, **fields):
    """A request of exactly `length` bytes, most of which are its system prompt."""
    empty = json.dumps({"model": model, "prompt": "Hi", **fields, "systemPrompt": ""}).encode()
    return empty[:-2] + b"a" * (length - len(empty)) + b'"}'


def post_body(gateway, body, path="/v1/complete", headers=None):
    """Sends all of `body` before it reads, as most clients do. Returns the text too."""
    with closing(HTTPConnection("127.0.0.1", gateway.port, timeout=120)) as connection:
        connection.request("POST", path, body, headers or {})
        response = connection.getresponse()
        return response, response.read().decode()


def open_socket(gateway, data=b""):
    connection = socket.create_connection(("127.0.0.1", gateway.port), timeout=30)
    connection.sendall(data)
    return connection


def build_head(length, *headers, path="/v1/complete"):
    lines = [f"POST {path} HTTP/1.1", "host: localhost", f"content-length: {length}", *headers]
    return "\r\n".join([*lines, "", ""]).encode()


def read_response(connection):
    with HTTPResponse(connection) as response:
        response.begin()
        return response.status, response.read().decode()
