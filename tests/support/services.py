"""Real Redis and PostgreSQL servers of the tests' own, on loopback."""

import itertools
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.server import find_free_port, is_listening
from tests.support.upstream import wait_until


def report_missing_dependency(reason):
    """Skips the test, except in CI, which installs every dependency."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)


def require_executable(*names, directories=()):
    path = os.pathsep.join([os.environ["PATH"], *map(str, directories)])
    executable = next(filter(None, (shutil.which(name, path=path) for name in names)), None)
    if executable is None:
        report_missing_dependency(f"{names[0]} is not installed")
    return executable


class RedisServer:
    def __init__(self):
        self._program = require_executable("redis-server", "valkey-server")
        self.port = find_free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.start()

    def start(self):
        options = ["--port", str(self.port), "--bind", "127.0.0.1", "--save", ""]
        # A replica writes dump.rdb to its working directory, and a server loads it at startup.
        self._directory = tempfile.TemporaryDirectory()
        self.process = subprocess.Popen(
            [self._program, *options], cwd=self._directory.name, stdout=subprocess.DEVNULL
        )
        wait_until(lambda: is_listening(self.port))

    def stop(self):
        self.process.kill()
        self.process.wait()
        self._directory.cleanup()


class PostgresServer:
    def __init__(self):
        versions = sorted(Path("/usr/lib/postgresql").glob("*/bin"), reverse=True)
        self._bin = Path(require_executable("initdb", directories=versions)).resolve().parent
        # Outside pytest's directory, which only its owner may enter.
        self._home = Path(tempfile.mkdtemp())
        # PostgreSQL refuses to run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(self._home, self._user)
        self.port = find_free_port()
        self._numbers = itertools.count()
        self._run_program(
            "initdb", "-D", "data", "-U", "test", "-A", "trust", "-E", "UTF8", "--no-sync"
        )
        self.start()

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k {self._home} -F"
        self._run_program("pg_ctl", "start", "-w", "-D", "data", "-l", "log", "-o", options)

    def stop(self):
        self._run_program("pg_ctl", "stop", "-D", "data", "-m", "immediate")

    def close(self):
        self.stop()
        shutil.rmtree(self._home)

    def create_database(self):
        name = f"test_{next(self._numbers)}"
        self._run_program("createdb", "-h", "127.0.0.1", "-p", str(self.port), "-U", "test", name)
        return f"postgresql://test@127.0.0.1:{self.port}/{name}"

    def _run_program(self, name, *arguments):
        subprocess.run(
            [self._bin / name, *arguments],
            cwd=self._home,
            env={"PATH": os.environ["PATH"], "LC_ALL": "C"},
            user=self._user,
            check=True,
            stdout=subprocess.DEVNULL,
        )
