"""What a gateway with default settings imports, which determines its start-up time and memory."""

import re
import subprocess
import sys

import pytest

from tests.support.key_helpers import API, COMPLETE_BODY
from tests.support.server import GatewayProcess, build_clean_environment

HEAVY_PACKAGES = {
    *("alembic", "sqlalchemy", "psycopg", "redis", "fastapi", "opentelemetry", "httpx2"),
    *("rich", "pygments", "markdown_it", "jsonschema", "re2", "mcp", "botocore", "pypdfium2"),
    *("anthropic", "openai", "streamweir.client", "streamweir.sessions.run_manager"),
    *("streamweir.api.routes.admin.access", "streamweir.api.openapi.examples"),
}
MAINTENANCE_PROGRAM = """
import asyncio, sys, time
from streamweir import open_runtime
from streamweir.accounting.usage_rollup_task import maintain_rollups
from streamweir.accounting.usage_totals import UsageCounters, to_epoch_day

async def main():
    async with open_runtime() as runtime:
        closed_day = to_epoch_day(time.time()) - 2
        runtime.ledger.add(closed_day, "web", "demo", "echo", UsageCounters(requests=1))
        runtime.ledger.save()
        await runtime.ledger.flush()
        await maintain_rollups(runtime.ledger.database)
        await runtime.reporter.request_log.prune()
        await runtime.live_config.remove_ended_keys()

asyncio.run(main())
print(*sys.modules)
"""


def list_imported_modules(output):
    return set(re.findall(r"^import time:.*\| +(\S+)$", output, re.MULTILINE))


def run_python(home, *arguments):
    environment = build_clean_environment(home)
    command = [sys.executable, *arguments]
    return subprocess.run(
        command, cwd=home, env=environment, capture_output=True, text=True, check=True
    )


def test_streams_probes_and_accounting_import_no_heavy_package(tmp_path, upstream):
    config = upstream.build_providers_toml([API])
    gateway = GatewayProcess(tmp_path, config, PYTHONPROFILEIMPORTTIME="1")
    try:
        assert gateway.fetch_events(upstream.add_script(COMPLETE_BODY).model)[-1]["type"] == "done"
        messages = [{"role": "user", "content": "Hello."}]
        gateway.post("demo/echo", "/v1/chat/completions", messages=messages).raise_for_status()
        stream_id = gateway.post("demo/echo", "/v1/streams").json()["id"]
        gateway.http.delete(f"/v1/streams/{stream_id}").raise_for_status()
        for path in ("/healthz", "/readyz", "/metrics"):
            gateway.http.get(path).raise_for_status()
    finally:
        # This writes the ledger and the request log.
        gateway.stop()

    modules = list_imported_modules(gateway.output)
    assert "genai_prices.data" in modules
    assert modules & HEAVY_PACKAGES == set()


def test_the_playground_imports_only_fastapi(tmp_path):
    gateway = GatewayProcess(tmp_path, PYTHONPROFILEIMPORTTIME="1")
    try:
        for path in ("/", "/v1/models", "/v1/usage"):
            gateway.http.get(path).raise_for_status()
    finally:
        gateway.stop()

    assert list_imported_modules(gateway.output) & HEAVY_PACKAGES == {"fastapi", "opentelemetry"}


def test_periodic_maintenance_of_a_small_database_does_not_import_sqlalchemy(tmp_path):
    assert "sqlalchemy" not in run_python(tmp_path, "-c", MAINTENANCE_PROGRAM).stdout.split()


@pytest.mark.parametrize("arguments", [["--help"], ["keys", "--help"], ["--version"]])
def test_help_imports_no_wire_type(tmp_path, arguments):
    result = run_python(tmp_path, "-X", "importtime", "-m", "streamweir", *arguments)

    modules = list_imported_modules(result.stderr)
    assert "typer" in modules
    assert "streamweir.stream" not in modules


def test_a_hook_can_use_the_whole_price_package(tmp_path):
    program = """
from streamweir.server.imports import tune_imports
with tune_imports():
    from streamweir.providers.models.price_list import load_sellers
load_sellers()
from genai_prices import Usage, calc_price
print(calc_price(Usage(input_tokens=1000), "gpt-4o").total_price > 0)
"""
    assert run_python(tmp_path, "-c", program).stdout == "True\n"
