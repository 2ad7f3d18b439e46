import os
import signal
import subprocess
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx2
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from prometheus_client.parser import text_string_to_metric_families

from streamweir.common.errors import ConfigError
from streamweir.settings import Configuration, Settings
from streamweir.telemetry.metrics import Metrics, share_metrics_between_workers
from streamweir.telemetry.tracing import open_tracer
from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    PRICES_TOML,
    RESPONSE_COST,
    build_auth_headers,
    build_key_toml,
    fetch_metric_samples,
    fetch_metric_total,
    fetch_usage_report,
    hold_stream_open,
    read_log_entries,
)
from tests.support.response_builders import TextSpec, UsageSpec, build_frames
from tests.support.server import (
    GATEWAY_COMMAND,
    build_clean_environment,
    build_request,
    find_free_port,
    is_listening,
)
from tests.support.upstream import Reply, build_error_reply, wait_until

CONFIG = "retry.base_delay = 0\n" + PRICES_TOML + build_key_toml("web", metrics_by_key=True)
CONFIG += build_key_toml("none", models=[]) + build_key_toml("guest")
WEB_HEADERS = build_auth_headers("web")
INJECTION_TEXT = 'x\n{"message":"forged"}\r\u2028\x85\x1b[2J\x9b" key=root'


@pytest.fixture(scope="module")
def keyed_gateway(start_module_gateway):
    return start_module_gateway(CONFIG, STREAMWEIR_LOG_LEVEL="debug")


def wait_for_log_entry(gateway, response):
    [entry] = wait_until(
        lambda: read_log_entries(gateway, request_id=response.headers["x-request-id"])
    )
    return entry


def test_metrics_count_streams_tokens_cost_times_errors_and_retries(keyed_gateway, upstream):
    script = upstream.add_script(COMPLETE_BODY, build_error_reply(529), COMPLETE_BODY)
    for _ in range(2):
        keyed_gateway.fetch_events(script.model, WEB_HEADERS)

    def fetch_total(name, **labels):
        return fetch_metric_total(
            keyed_gateway, name, WEB_HEADERS, provider=API, model=script.name, **labels
        )

    assert fetch_total("streams_total", key="web", reason="stop") == 2
    assert [fetch_total("tokens_total", type=token_type) for token_type in ("input", "output")] == [
        200,
        198,
    ]
    assert fetch_total("cost_usd_total", key="web") == pytest.approx(2 * RESPONSE_COST)
    assert fetch_total("first_content_seconds_count") == fetch_total("duration_seconds_count") == 2
    assert fetch_total("errors_total", code="overloaded") == fetch_total("retries_total") == 1


def test_streams_that_end_together_are_each_billed_counted_and_logged(start_gateway, upstream):
    gateway = start_gateway(CONFIG)
    truncated_reply = Reply(
        *build_frames(API, TextSpec("Hi."), counts=UsageSpec(input=100, output=99))[:1]
    )
    successful, retried, rejected = scripts = [
        upstream.add_script(COMPLETE_BODY),
        upstream.add_script(truncated_reply),
        upstream.add_script(build_error_reply(400)),
    ]
    requests = [(name, script.model) for name in ("web", "guest") for script in scripts] * 5
    with ThreadPoolExecutor(len(requests)) as pool:
        list(
            pool.map(
                lambda pair: gateway.fetch_events(pair[1], build_auth_headers(pair[0])), requests
            )
        )

    def fetch_total(name, script, **labels):
        return fetch_metric_total(gateway, name, WEB_HEADERS, model=script.name, **labels)

    # Only the first model has responded, so only it has its own label.
    assert fetch_total("streams_total", successful, key="guest", reason="stop") == 5
    assert fetch_total("first_content_seconds_count", successful) == 10
    assert fetch_metric_total(gateway, "duration_seconds_count", WEB_HEADERS) == 30
    assert fetch_metric_total(gateway, "retries_total", WEB_HEADERS) == 20
    assert (
        fetch_metric_total(gateway, "errors_total", WEB_HEADERS, code="upstream_disconnected") == 30
    )
    assert fetch_metric_total(gateway, "errors_total", WEB_HEADERS, code="invalid_request") == 10
    wait_until(lambda: len(read_log_entries(gateway, message="stream")) == len(requests))
    for name in ("web", "guest"):
        rows = {row["model"]: row for row in fetch_usage_report(gateway, name)["data"]}
        assert {model: (row["requests"], row["input"]) for model, row in rows.items()} == {
            successful.model: (5, 500),
            retried.model: (15, 1500),
        }
        cost = pytest.approx(sum(row["cost"] for row in rows.values()))
        assert sum(entry["cost"] for entry in read_log_entries(gateway, key=name)) == cost
        assert fetch_metric_total(gateway, "cost_usd_total", WEB_HEADERS, key=name) == cost
        assert (
            len(read_log_entries(gateway, key=name, model=retried.model, attempts=3, input=300))
            == 5
        )
        assert (
            len(read_log_entries(gateway, key=name, model=rejected.model, attempts=1, cost=0)) == 5
        )


@given(st.lists(st.lists(st.integers(0, 700_000) | st.sampled_from([50, 100, 600_000]))))
def test_a_duration_is_in_each_bucket_that_it_does_not_exceed(batches):
    metrics, durations = Metrics([]), [ms for batch in batches for ms in batch]
    for batch in [[], *batches]:
        metrics.record_streams("web", "p", "m", "stop", batch, [])

    families = text_string_to_metric_families(metrics.render_exposition().decode())
    [family] = (family for family in families if family.name == "streamweir_duration_seconds")
    *buckets, count, total = family.samples
    assert [bucket.value for bucket in buckets] == [
        sum(ms / 1000 <= float(bucket.labels["le"]) for ms in durations) for bucket in buckets
    ]
    assert (count.value, total.value) == (len(durations), pytest.approx(sum(durations) / 1000))


def test_open_streams_gauge_tracks_active_streams(keyed_gateway, upstream):
    with hold_stream_open(keyed_gateway, upstream.add_script(HANGING_REPLY).model, "web"):
        assert fetch_metric_total(keyed_gateway, "open_streams", WEB_HEADERS) == 1
    wait_until(lambda: fetch_metric_total(keyed_gateway, "open_streams", WEB_HEADERS) == 0)


def test_model_that_never_responded_gets_no_label(keyed_gateway):
    keyed_gateway.fetch_events(f"{API}/invented", WEB_HEADERS)

    assert "invented" not in keyed_gateway.http.get("/metrics", headers=WEB_HEADERS).text
    assert fetch_metric_samples(
        keyed_gateway, "errors_total", WEB_HEADERS, model="(other)", code="not_found"
    )


def test_failed_attempt_shares_the_label_of_its_successful_retry(keyed_gateway, upstream):
    script = upstream.add_script(build_error_reply(529), COMPLETE_BODY)
    keyed_gateway.fetch_events(script.model, WEB_HEADERS)
    assert fetch_metric_total(keyed_gateway, "errors_total", WEB_HEADERS, model=script.name) == 1


@pytest.mark.parametrize("series", ["streams_total", "tokens_total", "cost_usd_total"])
def test_key_without_metrics_by_key_sees_only_its_own_series(keyed_gateway, upstream, series):
    for name in ("web", "guest"):
        keyed_gateway.fetch_events(
            upstream.add_script(COMPLETE_BODY).model, build_auth_headers(name)
        )

    samples = fetch_metric_samples(keyed_gateway, series, build_auth_headers("guest"))

    assert samples
    assert samples == fetch_metric_samples(keyed_gateway, series, WEB_HEADERS, key="guest")


def test_a_refusal_is_counted_and_logged(keyed_gateway):
    response = keyed_gateway.post("demo/echo", headers=build_auth_headers("none"))

    assert (
        fetch_metric_total(
            keyed_gateway, "refusals_total", WEB_HEADERS, key="none", code="permission"
        )
        == 1
    )
    assert fetch_metric_total(keyed_gateway, "http_errors_total", WEB_HEADERS, status="403") == 1
    assert wait_for_log_entry(keyed_gateway, response)["message"] == "refused"


def test_unwritable_temporary_directory_error_names_tmpdir(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    with pytest.raises(ConfigError, match="TMPDIR"), share_metrics_between_workers():
        pass


def test_worker_metrics_are_aggregated_without_open_streams_of_dead_workers(
    start_gateway, redis, upstream
):
    gateway = start_gateway(CONFIG, "--workers", "2", STREAMWEIR_VALKEY_URL=redis.url)
    children = psutil.Process(gateway.process.pid).children()
    workers = [child for child in children if "spawn_main" in " ".join(child.cmdline())]
    model, new_connection_headers = (
        upstream.add_script(HANGING_REPLY).model,
        WEB_HEADERS | {"connection": "close"},
    )

    with ExitStack() as streams:
        # Suspending the other worker forces each worker to serve one request.
        for other in workers:
            wait_until(lambda: all(worker.net_connections("tcp") for worker in workers), 60)
            other.suspend()
            try:
                gateway.fetch_events("demo/echo", new_connection_headers)
                streams.enter_context(hold_stream_open(gateway, model, "web"))
            finally:
                other.resume()
        wait_until(
            lambda: all(
                fetch_metric_total(gateway, "open_streams", WEB_HEADERS) == 2 for _ in range(8)
            )
        )
        workers[0].send_signal(signal.SIGKILL)
        wait_until(lambda: not workers[0].is_running())
        assert fetch_metric_total(gateway, "open_streams", WEB_HEADERS) == 1
        assert fetch_metric_total(gateway, "streams_total", WEB_HEADERS, model="echo") == 2


def test_a_stream_logs_one_line_with_its_usage_and_nothing_private(keyed_gateway, upstream):
    model = upstream.add_script(build_error_reply(503), COMPLETE_BODY).model
    query = {"model": model, "prompt": "Confidential"}
    response = keyed_gateway.http.get("/v1/stream", params=query, headers=WEB_HEADERS)

    entry = wait_for_log_entry(keyed_gateway, response)

    expected = {"key": "web", "model": model, "target": model, "reason": "stop", "attempts": 2}
    assert entry.items() >= (expected | {"input": 100, "output": 99, "cost": RESPONSE_COST}).items()
    assert entry["stream_id"] == response.headers["x-stream-id"]
    assert not [word for word in ("Confidential", "Hi.", "secret") if word in keyed_gateway.output]


@pytest.mark.parametrize("log_format", ["json", "text"])
def test_model_name_cannot_inject_log_lines_or_terminal_escapes(start_gateway, log_format):
    gateway = start_gateway(STREAMWEIR_TELEMETRY__LOG_FORMAT=log_format)
    banner = gateway.output
    gateway.fetch_events(f"{API}/{INJECTION_TEXT}")
    gateway.stop()

    [line] = gateway.output.removeprefix(banner).splitlines()
    assert line.isascii()
    assert line.isprintable()
    assert '\\"forged\\"' in line


def test_full_log_pipe_blocks_neither_requests_nor_exit(tmp_path):
    port = find_free_port()
    command, environment = (
        [*GATEWAY_COMMAND, "serve", "--port", str(port)],
        build_clean_environment(tmp_path),
    )
    read_descriptor, write_descriptor = os.pipe()
    process = subprocess.Popen(
        command, cwd=tmp_path, env=environment, stdout=write_descriptor, stderr=write_descriptor
    )
    try:
        wait_until(lambda: is_listening(port), 90)
        body = build_request("demo/echo".ljust(200), prompt="Hi", maxTokens=1)
        with httpx2.Client(trust_env=False, timeout=15) as http:
            for _ in range(150):
                http.post(f"http://127.0.0.1:{port}/v1/stream", json=body).raise_for_status()
        process.terminate()
        assert process.wait(20) == 0
        # The pipe did fill up, so some lines were never written.
        assert 10 < os.read(read_descriptor, 2**20).count(b"\n") < 150
    finally:
        process.kill()
        os.close(read_descriptor)
        os.close(write_descriptor)


def test_every_response_has_a_unique_request_id(keyed_gateway):
    responses = [
        keyed_gateway.post("demo/echo", headers=WEB_HEADERS),
        keyed_gateway.post("demo/echo"),
        keyed_gateway.post("nowhere/model", headers=WEB_HEADERS),
        keyed_gateway.http.put("/v1/stream", headers=WEB_HEADERS),
        keyed_gateway.http.get("/unknown"),
        *(keyed_gateway.http.get("/healthz") for _ in range(600)),
    ]
    assert len({response.headers["x-request-id"] for response in responses}) == len(responses)


@pytest.mark.parametrize(
    ("request_id", "is_kept"), [("a-1.B:2", True), ('a" b', False), ("a" * 129, False)]
)
def test_incoming_request_id_is_kept_if_valid(keyed_gateway, request_id, is_kept):
    response = keyed_gateway.post("demo/echo", headers=WEB_HEADERS | {"x-request-id": request_id})
    assert (wait_for_log_entry(keyed_gateway, response)["request_id"] == request_id) == is_kept


def test_tracing_is_off_until_configured_and_then_names_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "opentelemetry.exporter.otlp.proto.http.trace_exporter", None)
    endpoint = {"OTEL_EXPORTER_OTLP_ENDPOINT": "http://127.0.0.1:1"}

    for variables in ({}, endpoint | {"OTEL_SDK_DISABLED": "true"}):
        assert open_tracer(Configuration(Settings(), variables)) is None
    with pytest.raises(ConfigError, match=r"\.\[tracing\]"):
        open_tracer(Configuration(Settings(), endpoint))


@pytest.fixture
def collector():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            server.exports.append((self.path, self.headers, body))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.exports = []
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    "variable", ["STREAMWEIR_TELEMETRY__OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_ENDPOINT"]
)
def test_request_is_one_span_in_the_callers_trace(collector, start_gateway, upstream, variable):
    config = 'telemetry.otlp_headers.x-team = "ours"\n' + CONFIG
    gateway = start_gateway(config, **{variable: f"http://127.0.0.1:{collector.server_port}"})
    script, trace, parent = (
        upstream.add_script(build_error_reply(529), COMPLETE_BODY),
        "ab" * 16,
        "cd" * 8,
    )
    gateway.fetch_events(
        script.model, WEB_HEADERS | {"traceparent": f"00-{trace}-{parent}-01"}, prompt="Private"
    )
    gateway.stop()

    [(path, headers, body)] = collector.exports
    spans = ExportTraceServiceRequest.FromString(body).resource_spans[0].scope_spans[0].spans
    [attributes] = (
        {attribute.key: attribute.value for attribute in span.attributes} for span in spans
    )
    assert (path, headers["x-team"]) == ("/v1/traces", "ours")
    assert {(span.name, span.trace_id.hex(), span.parent_span_id.hex()) for span in spans} == {
        (f"chat {script.name}", trace, parent)
    }
    assert attributes["gen_ai.provider.name"].string_value == API
    assert attributes["gen_ai.usage.output_tokens"].int_value == 99
    assert attributes["streamweir.attempt"].int_value == 2
    assert attributes["gen_ai.response.finish_reasons"].array_value.values[0].string_value == "stop"
    assert not [word for word in (b"Private", b"Hi.", b"secret") if word in body]
