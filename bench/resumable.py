"""Measures the gateway CPU time that a resumable stream adds to a plain one.

    python -m bench.resumable [--workload paced] [--rounds 5]

Each round runs plain and then resumable streams through the same process, first with the memory
store, then with Valkey. A ratio is the median over the rounds. It requires `redis-server` or
`valkey-server` on PATH, whose own CPU time is shown separately.
"""

import argparse
import os
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import load, servers
from bench.harness import LOAD_CORE, BenchError, ServerProcess
from bench.table import Table
from bench.valkey import build_valkey_toml, run_valkey
from bench.workloads import WORKLOADS, Workload


def compare_stream_modes(
    target: load.LoadTarget, store: ServerProcess, workload: Workload, rounds: int
) -> list[float]:
    resumable = replace(target, fields={"resumable": True})
    rows = []
    for _ in range(rounds):
        plain = uvloop.run(load.measure_run(target, workload))[workload.unit]
        before = store.read_cpu_seconds()
        resumable_cost = uvloop.run(load.measure_run(resumable, workload))[workload.unit]
        valkey_cpu_ms = (store.read_cpu_seconds() - before) / workload.stream_count * 1e3
        rows.append((plain, resumable_cost, resumable_cost / plain, valkey_cpu_ms))
    return [statistics.median(column) for column in zip(*rows, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    parser.add_argument("--workload", choices=WORKLOADS, default="paced")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    workload = WORKLOADS[args.workload]
    os.sched_setaffinity(0, {LOAD_CORE})
    table = Table(["Store", "Unit"], ["plain", "resumable", "ratio", "Valkey CPU ms a stream"])
    with servers.run_upstream() as upstream, run_valkey() as store:
        for name, config in {"memory": "", "Valkey": build_valkey_toml(store)}.items():
            variant = servers.Variant(config=config)
            with servers.run_gateway(args.gateway, variant, upstream.port) as target:
                table.print_row(
                    [name, workload.unit],
                    compare_stream_modes(target, store, workload, args.rounds),
                )


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
