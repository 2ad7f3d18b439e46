import re
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from bench.chaos_ledger import ServedUsage, compare_ledger
from tests.support.server import build_clean_environment
from tests.support.services import require_executable


@pytest.fixture(scope="module")
def chaos_runs(request, pytestconfig, tmp_path_factory):
    """One run for each database, and one with recovery.

    They run concurrently, because most of a run is waiting.
    """
    require_executable("redis-server", "valkey-server")
    home = tmp_path_factory.mktemp("chaos")
    database_urls = {"sqlite": f"sqlite:///{home}/test.db"}
    with suppress(pytest.skip.Exception):
        database_urls["postgresql"] = request.getfixturevalue("postgres").create_database()
    # A kill loses the last second of its open streams, so they must be a small part of the run.
    options = ["--streams=1000", "--concurrency=30", "--kills=2"]

    arguments = {name: f"--database-url={url}" for name, url in database_urls.items()}
    arguments["recovery"] = "--recovery"

    def run_chaos(name):
        return subprocess.run(
            [sys.executable, "-m", "bench.chaos", *options, arguments[name]],
            cwd=pytestconfig.rootpath,
            env=build_clean_environment(home / name),
            capture_output=True,
            text=True,
        )

    with ThreadPoolExecutor() as pool:
        return dict(zip(arguments, pool.map(run_chaos, arguments), strict=True))


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
@pytest.mark.parametrize("database", ["sqlite", "postgresql"])
def test_chaos_run_preserves_stream_invariants(chaos_runs, database):
    if database not in chaos_runs:
        pytest.skip("PostgreSQL is not installed")
    run = chaos_runs[database]

    print(run.stdout)
    assert run.returncode == 0, run.stdout + run.stderr
    outcomes = set(re.findall(r"^ +\d+  (\w+)", run.stdout, re.MULTILINE))
    assert outcomes >= {"done", "aborted", "timeout", "upstream_disconnected", "unavailable"}
    assert int(re.search(r"(\d+) in the ledger, \d+ delivered", run.stdout)[1]) > 500


@pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks need Linux")
def test_chaos_run_with_recovery_finishes_cut_responses(chaos_runs):
    run = chaos_runs["recovery"]

    assert run.returncode == 0, run.stdout + run.stderr
    assert int(re.search(r"(\d+) of \d+ responses cut", run.stdout)[1]) > 200


@pytest.mark.parametrize(
    ("cache_read", "exact_count", "output", "expected_problem"),
    [
        (0b011, 2, 100, None),
        (0b001, 1, 100, "delivered but not in the ledger: [1]"),
        (0b111, 3, 100, "in the ledger but not served: [2]"),
        (0b011, 3, 100, "3 requests with exact usage, not 2"),
        (0b011, 2, 97, "the ledger's output tokens are off by -3.00%"),
    ],
)
def test_ledger_comparison_reports_each_mismatch(cache_read, exact_count, output, expected_problem):
    served = ServedUsage(1, Counter(output=100), finished_streams={0, 1})
    usage_row = {
        "model": "chaos/model-0",
        "cacheRead": cache_read,
        "requests": exact_count + 1,
        "estimatedRequests": 1,
        "output": output,
    }

    _, problems = compare_ledger([usage_row], served, delivered_streams={0, 1})

    assert problems == ([expected_problem] if expected_problem else [])
