"""Runs a page's examples in one directory, as a reader does in a terminal."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests.support.markdown_examples import REPOSITORY_ROOT
from tests.support.server import build_clean_environment, find_free_port, is_listening
from tests.support.services import require_executable
from tests.support.upstream import wait_until

GATEWAY_PORT, PAGE_PORT = 8000, 3000
_TIMEOUT_SECONDS = 120
_STREAM_ID = r"(?<=id: )[\w-]{22}|(?<=\"id\":\")[\w-]{22}"


def assert_documented_output(output, documented_output):
    """Compares all but the stream's id. In `documented_output`, `...` matches part of a line."""
    actual, expected = (re.sub(_STREAM_ID, "ID", text) for text in (output, documented_output))
    pattern = ".*".join(map(re.escape, expected.strip().split("...")))
    assert re.fullmatch(pattern, actual.strip()), output


class ExampleShell:
    """Replaces the manual's two ports with free ones, and sends each provider to `upstream_url`."""

    def __init__(self, directory, upstream_url):
        require_executable("curl")
        self.directory = directory
        self._ports = {port: find_free_port() for port in (GATEWAY_PORT, PAGE_PORT)}
        self.gateway_url = self.replace_ports(f"http://127.0.0.1:{GATEWAY_PORT}")
        self.page_url = self.replace_ports(f"http://127.0.0.1:{PAGE_PORT}")
        self.environment = build_clean_environment(
            directory,
            PATH=os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
            PYTHONUTF8="1",
            TMPDIR=str(directory),
            STREAMWEIR_PORT=str(self._ports[GATEWAY_PORT]),
            STREAMWEIR_URL=self.gateway_url,
            ANTHROPIC_BASE_URL=upstream_url,
            OPENAI_BASE_URL=f"{upstream_url}/v1",
            OLLAMA_BASE_URL=upstream_url,
        )
        self._servers = {}

    def replace_ports(self, text):
        pattern = rf"\b(?:{GATEWAY_PORT}|{PAGE_PORT})\b"
        return re.sub(pattern, lambda match: str(self._ports[int(match[0])]), text)

    def link_checkout(self):
        """Makes the directory look like a clone in which `make` has nothing left to install."""
        require_executable("make")
        for name in ("Makefile", "pyproject.toml", "constraints.txt"):
            (self.directory / name).symlink_to(REPOSITORY_ROOT / name)
        (self.directory / ".venv").mkdir()
        (self.directory / ".venv/bin").symlink_to(Path(sys.executable).parent)
        assert "pip" not in self.run_commands("make --touch run && make --dry-run run").split()

    def save_file(self, relative_path, code):
        path = self.directory / relative_path
        path.parent.mkdir(exist_ok=True)
        path.write_text(self.replace_ports(code), encoding="utf-8")

    def run_commands(self, commands):
        """Returns the standard output. Fails if a command does."""
        process = subprocess.run(
            ["bash", "-ec", self.replace_ports(commands)],
            cwd=self.directory,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            timeout=_TIMEOUT_SECONDS,
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def check_example(self, example):
        """Runs a shell or Python example, and compares what it prints with the page."""
        commands = example.code
        if example.language == "python":
            self.save_file("example.py", example.code)
            commands = "python example.py"
        assert_documented_output(self.run_commands(commands), example.output)

    def start_server(self, commands, port=GATEWAY_PORT):
        """Runs `commands` until `port` is open. Stops the previous server on that port first."""
        self._stop_server(port)
        log_path = self.directory / f"{port}.log"
        with log_path.open("wb") as log:
            self._servers[port] = process = subprocess.Popen(
                ["bash", "-ec", self.replace_ports(commands)],
                cwd=self.directory,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        wait_until(
            lambda: process.poll() is not None or is_listening(self._ports[port]), _TIMEOUT_SECONDS
        )
        assert process.poll() is None, log_path.read_text(encoding="utf-8")

    def _stop_server(self, port):
        if process := self._servers.pop(port, None):
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            wait_until(lambda: not is_listening(self._ports[port]), _TIMEOUT_SECONDS)

    def close(self):
        for port in list(self._servers):
            self._stop_server(port)
