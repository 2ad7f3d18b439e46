"""A real `streamweir serve` process, with nothing from the real environment."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

import httpx2

from tests.support.upstream import UPSTREAM_KEY, wait_until

GATEWAY_COMMAND = (sys.executable, "-m", "streamweir")
# Below the ephemeral ports, which any process can take between a test's choice and its use.
_PORT_BLOCKS = range(20_000, 32_000, 100)


def _try_bind(endpoint, port):
    try:
        endpoint.bind(("127.0.0.1", port))
    except OSError:
        return False
    return True


def _iterate_reserved_ports():
    """A UDP socket on a block's first port reserves the block for the life of this process."""
    reservations = []
    for first_port in _PORT_BLOCKS:
        reservations.append(socket.socket(type=socket.SOCK_DGRAM))
        if _try_bind(reservations[-1], first_port):
            yield from range(first_port, first_port + _PORT_BLOCKS.step)
        else:
            reservations.pop().close()


_reserved_ports, _reserved_ports_lock = _iterate_reserved_ports(), threading.Lock()


def find_free_port():
    """Returns a port that no other call returns, and that the kernel never assigns."""
    with _reserved_ports_lock, socket.socket() as probe:
        return next(port for port in _reserved_ports if _try_bind(probe, port))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def build_clean_environment(home, **variables):
    return {
        "PATH": os.environ["PATH"],
        "HOME": str(home),
        "UPSTREAM_KEY": UPSTREAM_KEY,
        **variables,
    }


def run_command(home, *arguments, stdin=None, **variables):
    """Runs a `streamweir` command that is expected to exit."""
    return subprocess.run(
        [*GATEWAY_COMMAND, *arguments],
        cwd=home,
        env=build_clean_environment(home, **variables),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=60,
    )


def parse_frames(body):
    """Each frame of a gateway response as (id, parsed data), read without the shipped parser."""
    matches = []
    for frame in body.split(b"\n\n")[:-1]:
        fields = dict(line.split(b": ", 1) for line in frame.split(b"\n"))
        if b"data" in fields:
            matches.append((fields[b"id"].decode(), json.loads(fields[b"data"])))
    return matches


def parse_events(body):
    return [event for _, event in parse_frames(body)]


def iter_frames(response):
    """Like `parse_frames`, as they arrive."""
    pending = b""
    for chunk in response.iter_bytes():
        complete_frames, separator, pending = (pending + chunk).rpartition(b"\n\n")
        yield from parse_frames(complete_frames + separator)


def read_until(frames, kind):
    """Frames up to and including the first whose type is `kind`."""
    received = []
    for frame in frames:
        received.append(frame)
        if frame[1]["type"] == kind:
            return received
    raise AssertionError(f"no {kind} in {received}")


class GatewayProcess:
    def __init__(self, home, config="", *arguments, port=0, **variables):
        self.home = Path(home)
        if config:
            (self.home / "streamweir.toml").write_text(config, encoding="utf-8")
        self._log = self.home / "output.log"
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                [*GATEWAY_COMMAND, "serve", "--port", str(port), *arguments],
                cwd=home,
                env=build_clean_environment(home, **variables),
                stdout=log,
                stderr=log,
            )
        try:
            self.port = wait_until(self._find_listening_port, 90)
        except AssertionError:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        limits = httpx2.Limits(max_connections=None)
        self.http = httpx2.Client(base_url=self.url, timeout=30, trust_env=False, limits=limits)

    def _find_listening_port(self):
        assert self.process.poll() is None, self.output
        matches = re.search(r"http://\S+:(\d+)", self.output)
        return matches and is_listening(int(matches[1])) and int(matches[1])

    @property
    def output(self):
        return self._log.read_text(encoding="utf-8")

    def post(self, model, path="/v1/stream", headers=None, **fields):
        return self.http.post(path, json=build_request(model, **fields), headers=headers)

    def fetch_events(self, model, headers=None, **fields):
        response = self.post(model, headers=headers, **fields)
        assert response.status_code == 200, response.text
        return parse_events(response.content)

    def open_stream(self, model, headers=None, **fields):
        """A context manager for a response that is read as it arrives."""
        body = build_request(model, **fields)
        return self.http.stream("POST", "/v1/stream", json=body, headers=headers)

    def stop(self, timeout=60):
        """Shuts the gateway down, and kills it after `timeout` seconds."""
        self.http.close()
        self.process.terminate()
        try:
            self.process.wait(timeout)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


def build_request(model, **fields):
    prompt = {} if "messages" in fields else {"prompt": "Hello."}
    return {"model": model, **prompt, **fields}
