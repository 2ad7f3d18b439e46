"""Telemetry of runtimes that are embedded in another program."""

import json
import subprocess
import sys

from streamweir.telemetry.metrics import Metrics
from tests.support.server import build_clean_environment

# Uses its own process, because pytest installs log handlers. Valkey's socket is missing, which
# makes the runtime log a warning.
HOST_PROGRAM = """
import asyncio, json, logging, pathlib, sys, threading
import prometheus_client
from opentelemetry import trace
from streamweir.runtime import open_runtime
from streamweir.telemetry.logging import LogEntry, write_log_entries

class ListHandler(logging.Handler):
    def emit(self, record):
        messages.append(record.getMessage())

async def run_runtimes():
    async with open_runtime(), open_runtime():
        write_log_entries([LogEntry("now", "info", "first"), LogEntry("now", "info", "second")])
    return [thread.name for thread in threading.enumerate() if thread.daemon]

messages, logger = [], logging.getLogger("streamweir")
if sys.argv[1:]:
    logger.addHandler(ListHandler())
    logger.setLevel(logging.INFO)
prometheus_client.Counter("host", "The host's own metric.")
daemon_threads = asyncio.run(run_runtimes())
pathlib.Path("report.json").write_text(json.dumps({
    "messages": messages,
    "daemon_threads": daemon_threads,
    "root_handler_count": len(logging.root.handlers),
    "tracer_provider": type(trace.get_tracer_provider()).__name__,
    "global_metrics": prometheus_client.generate_latest().decode(),
}))
"""


def run_host_program(home, *arguments):
    environment = build_clean_environment(
        home,
        STREAMWEIR_VALKEY_URL=f"unix://{home}/missing.sock",
        OTEL_EXPORTER_OTLP_ENDPOINT="http://127.0.0.1:1",
    )
    command = [sys.executable, "-c", HOST_PROGRAM, *arguments]
    result = subprocess.run(command, cwd=home, env=environment, capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")
    return json.loads((home / "report.json").read_text())


def test_runtimes_print_nothing_and_change_no_global_state(tmp_path):
    report = run_host_program(tmp_path)

    assert report["root_handler_count"] == 0
    assert report["daemon_threads"] == []
    assert report["tracer_provider"] == "ProxyTracerProvider"
    assert "streamweir" not in report["global_metrics"]
    assert "host_created" in report["global_metrics"]


def test_host_handler_receives_warnings_and_entry_batches(tmp_path):
    messages = run_host_program(tmp_path, "with-handler")["messages"]

    assert any("Valkey is unavailable" in message for message in messages)
    [batch] = [message for message in messages if "first" in message]
    assert [json.loads(line)["message"] for line in batch.splitlines()] == ["first", "second"]


def test_each_metrics_instance_has_its_own_registry():
    first_metrics, second_metrics = Metrics([]), Metrics([])

    first_metrics.record_http_error(404)

    assert b'status="404"' in first_metrics.render_exposition()
    assert b'status="404"' not in second_metrics.render_exposition()
    assert b"_created" not in first_metrics.render_exposition()
