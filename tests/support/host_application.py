"""Serves the host application of docs/reference/in-process.md in a uvicorn process."""

import subprocess
import sys
from contextlib import contextmanager

from tests.support.markdown_examples import read_examples
from tests.support.server import build_clean_environment, find_free_port, is_listening
from tests.support.upstream import wait_until

EXAMPLES = read_examples("docs/reference/in-process.md", "python")
[APPLICATION_CODE] = [example.code for example in EXAMPLES if not example.output]


@contextmanager
def serve_host_application(directory, prefix):
    """Yields the application's origin."""
    code = APPLICATION_CODE.replace('"/llm"', repr(prefix))
    (directory / "main.py").write_text(code, encoding="utf-8")
    port = find_free_port()
    command = [sys.executable, "-m", "uvicorn", "main:app", "--port", str(port)]
    with subprocess.Popen(command, cwd=directory, env=build_clean_environment(directory)) as server:
        try:
            wait_until(lambda: server.poll() is not None or is_listening(port), 90)
            yield f"http://127.0.0.1:{port}"
        finally:
            server.terminate()
