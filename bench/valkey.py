"""Runs a temporary Valkey or Redis server on loopback."""

import os
import shutil
import socket
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from bench.harness import (
    LOAD_CORE,
    START_TIMEOUT_SECONDS,
    BenchError,
    ServerProcess,
    find_free_port,
)


@contextmanager
def run_valkey() -> Iterator[ServerProcess]:
    program = shutil.which("valkey-server") or shutil.which("redis-server")
    if program is None:
        raise BenchError("Neither valkey-server nor redis-server is on PATH.")
    port = find_free_port()
    command = [program, "--port", str(port), "--bind", "127.0.0.1", "--save", ""]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        try:
            os.sched_setaffinity(process.pid, {LOAD_CORE})
            yield ServerProcess(port, process.pid, _wait_until_listening(port))
        finally:
            process.kill()


def build_valkey_toml(server: ServerProcess) -> str:
    return f'valkey_url = "valkey://127.0.0.1:{server.port}"\n'


def _wait_until_listening(port: int) -> float:
    started = time.monotonic()
    while (elapsed_seconds := time.monotonic() - started) < START_TIMEOUT_SECONDS:
        with suppress(ConnectionError), socket.create_connection(("127.0.0.1", port)):
            return elapsed_seconds
        time.sleep(0.01)
    raise BenchError("Valkey did not start.")
