"""A scripted provider on a real loopback socket. The model id selects the script."""

import itertools
import json
import select
import socket
import struct
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

APIS = ("anthropic-messages", "openai-responses", "openai-chat", "google-generative-ai")
ALL_APIS = (*APIS, "google-interactions", "bedrock-converse")
UPSTREAM_KEY = "upstream-secret-key"

# Steps of a reply, besides bytes (one chunk), a number (seconds to wait) and an Event (to await).
HANG = object()
DROP = object()
RESET = object()


class RawBytes(bytes):
    """Written as it is, outside the chunk framing."""


class Reply:
    def __init__(self, *steps, status=200, headers=None, before_headers=None):
        self.steps = steps
        self.status = status
        self.headers = {"content-type": "text/event-stream", **(headers or {})}
        self.before_headers = before_headers


def build_error_reply(status, body=None, **headers):
    payload = body if body is not None else {"error": {"message": f"failed with {status}"}}
    header_values = {name.replace("_", "-"): value for name, value in headers.items()}
    content = payload if isinstance(payload, bytes) else json.dumps(payload).encode()
    return Reply(
        content, status=status, headers={"content-type": "application/json", **header_values}
    )


@dataclass
class ReceivedRequest:
    method: str
    path: str
    headers: dict
    body: dict
    raw_body: bytes
    port: int
    received_at: float = field(default_factory=time.monotonic)
    # Set if the gateway closed the connection before the reply's end.
    disconnect_event: threading.Event = field(default_factory=threading.Event)
    sent_bytes: int = 0


@dataclass
class Script:
    """Replies in order; the last one repeats. One may be a function of the `ReceivedRequest`."""

    name: str
    api: str
    replies: list
    requests: list = field(default_factory=list)

    @property
    def model(self):
        return f"{self.api}/{self.name}"

    def wait_for_request(self, count=1):
        wait_until(lambda: len(self.requests) >= count)
        return self.requests[count - 1]


def wait_until(condition, seconds=15):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


class MockUpstream(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.scripts = {}
        self._numbers = itertools.count()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def add_script(self, *replies, api="anthropic-messages", name=None):
        """A reply may be plain bytes. `name` is the model id, or a path for requests with none."""
        name = name or f"model-{next(self._numbers)}"
        replies = [Reply(reply) if isinstance(reply, bytes) else reply for reply in replies]
        self.scripts[name] = Script(name, api, replies)
        return self.scripts[name]

    def build_providers_toml(self, apis=APIS):
        """One provider for each API, named after it."""
        return "".join(
            f'[providers.{api}]\napi = "{api}"\napi_key_env = "UPSTREAM_KEY"\n'
            f'base_url = "{self.url}{"/v1" if api.startswith("openai") else ""}"\n'
            for api in apis
        )

    def close(self):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(OSError):
            super().handle()

    def do_POST(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        body = json.loads(raw) if raw.startswith(b"{") else {}
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = ReceivedRequest(
            self.command, self.path, headers, body, raw, self.client_address[1]
        )
        path = self.path.partition("?")[0]
        model_in_path = unquote(path.rpartition("/")[2].rpartition(":")[0])
        if path.endswith("/converse-stream"):
            model_in_path = unquote(path.split("/")[-2])
        scripts = self.server.scripts
        script = scripts.get(path) or scripts.get(body.get("model") or model_in_path)
        reply = build_error_reply(404)
        if script:
            script.requests.append(received)
            reply = script.replies[min(len(script.requests), len(script.replies)) - 1]
        try:
            reply = reply(received) if callable(reply) else reply
            self._send_reply(Reply(reply) if isinstance(reply, bytes) else reply, received)
        except OSError:
            self.close_connection = True
            received.disconnect_event.set()

    do_GET = do_POST

    def _send_reply(self, reply, received):
        if reply.before_headers is not None and not self._run_step(reply.before_headers):
            return
        self.send_response(reply.status)
        for name, value in {**reply.headers, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        for step in reply.steps:
            if not self._run_step(step):
                return
            received.sent_bytes += len(step) if isinstance(step, bytes) else 0
        self.wfile.write(b"0\r\n\r\n")

    def _run_step(self, step):
        """Returns whether the connection is still open."""
        if isinstance(step, RawBytes):
            self.wfile.write(step)
        elif isinstance(step, bytes):
            if step:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(step), step))
        elif step in (DROP, RESET):
            if step is RESET:
                self.connection.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
                self.rfile.close()
                self.connection.close()
            self.close_connection = True
            return False
        else:
            self._wait_for_step(step)
        return True

    def _wait_for_step(self, step):
        deadline = time.monotonic() + (step if isinstance(step, int | float) else 120)
        poller = select.poll()
        poller.register(self.connection, select.POLLIN)
        while (remaining_seconds := deadline - time.monotonic()) > 0:
            if isinstance(step, threading.Event) and step.is_set():
                return
            if poller.poll(min(remaining_seconds, 0.005) * 1000):
                raise ConnectionResetError
