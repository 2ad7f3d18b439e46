"""Measures the CPU time that keys, limits, the ledger, metrics and logging add to a request.

    python -m bench.accounting

Three gateways run at once and get the load alternately. `bare` has all of the above patched out,
and `limited key` has every limit. The result is the median of the per-round CPU time ratios.
With --valkey all three use one Valkey server, as workers and replicas do. With --request-log there
are two: one without the request log and its statistics, and one with them.
"""

import argparse
import hashlib
import os
import statistics
import sys
import time
from contextlib import ExitStack

import uvloop

from bench import load, servers
from bench.harness import LOAD_CORE, find_free_port, run_server
from bench.table import Table
from bench.valkey import build_valkey_toml, run_valkey
from bench.workloads import WORKLOADS

API_KEY = "a-key-for-the-benchmark"
LIMITED_KEY_TOML = f"""
[keys.bench]
sha256 = "{hashlib.sha256(API_KEY.encode()).hexdigest()}"
models = ["bench/*"]
requests_per_minute = 1_000_000
concurrent_streams = 10_000
usd_per_day = 1_000_000
"""
PRICES_TOML = """
[prices."bench/*"]
input = 3
output = 15
"""
FULL_PROGRAM = "from streamweir.cli import main; main()"
# No setting disables accounting, so the baseline patches its entry points. `patch.object` raises
# if one has been renamed.
BASELINE_PROGRAM = f"""
from unittest.mock import patch
from streamweir.accounting.admission import AdmissionController
from streamweir.api.middleware.authentication import Authenticator

async def skip_admission(self, context):
    pass

patch.object(Authenticator, "authenticate_request", lambda *_: "").start()
patch.object(AdmissionController, "check_request", lambda *_: None).start()
patch.object(AdmissionController, "admit", skip_admission).start()
{FULL_PROGRAM}
"""
SETUPS = {
    "bare": (BASELINE_PROGRAM, ""),
    "no keys": (FULL_PROGRAM, ""),
    "limited key": (FULL_PROGRAM, LIMITED_KEY_TOML),
}
NO_REQUEST_LOG_PROGRAM = f"""
from unittest.mock import patch
from streamweir.accounting.request_log.writer import RequestLog

patch.object(RequestLog, "add_requests", lambda *_: None).start()
{FULL_PROGRAM}
"""
REQUEST_LOG_SETUPS = {
    "no request log": (NO_REQUEST_LOG_PROGRAM, ""),
    "request log": (FULL_PROGRAM, ""),
}
# The ledger and the log are flushed shortly after the requests that they record.
FLUSH_DELAY_SECONDS = 1.5
RUNS_PER_ROUND = 9


def start_gateway(stack: ExitStack, program: str, config: str, upstream: int) -> load.LoadTarget:
    url = f"http://127.0.0.1:{upstream}"
    provider = servers.PROVIDER_TOML_TEMPLATE.format(api="anthropic-messages", url=url)
    command = [sys.executable, "-c", program, "serve", f"--port={find_free_port()}"]
    files = {"streamweir.toml": config + PRICES_TOML + provider}
    server = stack.enter_context(run_server(command, files=files, env=servers.FAKE_KEY_VARIABLES))
    headers = {"authorization": f"Bearer {API_KEY}"}
    return load.LoadTarget(server, "/v1/stream", "native", "bench/", headers=headers)


def measure_cpu_ms_per_request(
    targets: list[load.LoadTarget], workload_name: str, run_count: int
) -> list[float]:
    workload = WORKLOADS[workload_name]
    before = [target.server.read_cpu_seconds() for target in targets]
    # Interleaved in a rotating order, so that changes in CPU speed affect all targets equally.
    for run_index in range(run_count):
        first = run_index % len(targets)
        for target in targets[first:] + targets[:first]:
            uvloop.run(load.run_workload(target, workload))
    time.sleep(FLUSH_DELAY_SECONDS)
    cpu_seconds = (
        target.server.read_cpu_seconds() - start
        for target, start in zip(targets, before, strict=True)
    )
    return [seconds * 1e3 / (workload.stream_count * run_count) for seconds in cpu_seconds]


def measure_round(
    upstream: int, workload_name: str, has_valkey: bool, setups: dict[str, tuple[str, str]]
) -> list[float]:
    """Starts new processes, because two runs of one program can differ by several percent."""
    with ExitStack() as stack:
        valkey_toml = build_valkey_toml(stack.enter_context(run_valkey())) if has_valkey else ""
        targets = [
            start_gateway(stack, program, valkey_toml + keys, upstream)
            for program, keys in setups.values()
        ]
        measure_cpu_ms_per_request(targets, workload_name, run_count=1)
        return measure_cpu_ms_per_request(targets, workload_name, RUNS_PER_ROUND)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["short", "burst"])
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--valkey", action="store_true")
    parser.add_argument("--request-log", action="store_true")
    args = parser.parse_args()
    setups = REQUEST_LOG_SETUPS if args.request_log else SETUPS
    os.sched_setaffinity(0, {LOAD_CORE})
    table = Table(["Workload", "Setup"], ["CPU ms a request", "% added", "min", "max"])
    with servers.run_upstream() as upstream:
        for workload in args.workloads:
            rounds = [
                measure_round(upstream.port, workload, args.valkey, setups)
                for _ in range(args.rounds)
            ]
            for index, name in enumerate(setups):
                cpu_ms = statistics.median(costs[index] for costs in rounds)
                added = [(costs[index] / costs[0] - 1) * 100 for costs in rounds]
                table.print_row(
                    [workload, name], [cpu_ms, statistics.median(added), min(added), max(added)]
                )


if __name__ == "__main__":
    main()
