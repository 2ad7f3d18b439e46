"""Starts, monitors and stops a server process on loopback."""

import os
import resource
import socket
import ssl
import subprocess
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection, HTTPSConnection
from pathlib import Path
from typing import NamedTuple

import psutil

START_TIMEOUT_SECONDS = 30
LOAD_CORE, SERVER_CORE = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))


class BenchError(Exception):
    """A benchmark run failed and has no result."""


class ServerProcess(NamedTuple):
    port: int
    pid: int
    startup_seconds: float

    def read_cpu_seconds(self) -> float:
        """Read from Linux's CPU clock of each process: /proc counts only in steps of 10 ms."""
        return sum(time.clock_gettime(~process.pid << 3 | 2) for process in self._list_processes())

    def read_resident_bytes(self) -> int:
        return sum(process.memory_info().rss for process in self._list_processes())

    def _list_processes(self) -> list[psutil.Process]:
        root = psutil.Process(self.pid)
        return [root, *root.children(recursive=True)]


def configure_load_generator() -> None:
    """Pins this process to `LOAD_CORE`, and raises its file descriptor limit."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    os.sched_setaffinity(0, {LOAD_CORE})


def find_free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def run_server(
    command: Sequence[str],
    *,
    files: Mapping[str, str] = {},
    env: Mapping[str, str] = {},
    core: int = SERVER_CORE,
    tls: ssl.SSLContext | None = None,
) -> Iterator[ServerProcess]:
    """Runs `command` in a temporary directory that contains `files`, with only `env` set.

    The port is detected from the process's sockets. Startup ends with the first HTTP response.
    """
    with tempfile.TemporaryDirectory() as directory, tempfile.TemporaryFile() as log:
        for name, text in files.items():
            Path(directory, name).write_text(text)
        started = time.monotonic()
        process = subprocess.Popen(
            command, cwd=directory, env={"HOME": directory, **env}, stdout=log, stderr=log
        )
        try:
            os.sched_setaffinity(process.pid, {core})
            while not (port := _find_ready_port(process.pid, tls)):
                if process.poll() is not None or time.monotonic() > started + START_TIMEOUT_SECONDS:
                    log.seek(0)
                    raise BenchError(f"{command[0]} did not start:\n{log.read().decode()[-2000:]}")
                time.sleep(0.01)
            server = ServerProcess(port, process.pid, time.monotonic() - started)
            _wait_until_idle(server)
            yield server
        finally:
            process.terminate()
            try:
                process.wait(3)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()


def _wait_until_idle(server: ServerProcess) -> None:
    """Keeps a server's background loading after startup out of the measurements."""
    for _ in range(START_TIMEOUT_SECONDS):
        before = server.read_cpu_seconds()
        time.sleep(0.3)
        if server.read_cpu_seconds() - before < 0.02:
            return


def _find_ready_port(pid: int, tls: ssl.SSLContext | None) -> int | None:
    try:
        sockets = psutil.Process(pid).net_connections("tcp")
    except psutil.Error:
        return None
    port = next((entry.laddr.port for entry in sockets if entry.status == psutil.CONN_LISTEN), None)
    if port:
        connect = partial(HTTPSConnection, context=tls) if tls else HTTPConnection
        with closing(connect("127.0.0.1", port, timeout=START_TIMEOUT_SECONDS)) as connection:
            connection.request("GET", "/healthz")
            connection.getresponse().read()
    return port
