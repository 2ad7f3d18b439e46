"""Runs each workload through the gateway and its peers in turn, and prints them side by side.

    make bench ARGS="--workloads paced short --variants default chunks"

The server is pinned to the last core; the upstream and the load generator share the first. Results
are medians of the rounds, and lower is better. A ratio is the better Rust gateway's result
divided by a variant's, so higher is better. `start` is the time to the first HTTP response, and
the resident memory after 20 short streams. nginx is included if it is on PATH.
"""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path

import uvloop

from bench import load, servers
from bench.harness import BenchError, configure_load_generator
from bench.table import Table
from bench.workloads import WORKLOADS, Workload

Launchers = Mapping[str, Callable[[], AbstractContextManager[load.LoadTarget]]]
Measurements = dict[str, float]


@contextmanager
def launch_servers(launchers: Launchers) -> Iterator[dict[str, load.LoadTarget]]:
    """Starts new processes, so that a workload cannot reuse the previous workload's memory."""
    with ExitStack() as stack:
        yield {name: stack.enter_context(launch()) for name, launch in launchers.items()}


def compute_medians(rounds: list[Measurements]) -> Measurements:
    return {name: statistics.median(result[name] for result in rounds) for name in rounds[0]}


def compute_ratio(measurements: Measurements, variant: str) -> float | None:
    """Returns the lowest result of a Rust gateway, divided by the result of `variant`."""
    peer_results = [measurements[name] for name in servers.RUST_GATEWAYS if name in measurements]
    if not (peer_results and measurements[variant]):
        return None
    return min(peer_results) / measurements[variant]


def measure_startup(launchers: Launchers, rounds: int) -> dict[str, Measurements]:
    seconds, megabytes = [], []
    for _ in range(rounds):
        with launch_servers(launchers) as targets:
            for target in targets.values():
                uvloop.run(load.run_workload(target, WORKLOADS["short"].build_warm_up()))
            started = {name: target.server for name, target in targets.items()}
            seconds.append({name: server.startup_seconds for name, server in started.items()})
            megabytes.append(
                {name: server.read_resident_bytes() / 2**20 for name, server in started.items()}
            )
    return {"s to ready": compute_medians(seconds), "MB idle": compute_medians(megabytes)}


def measure_workload(
    launchers: Launchers, workload: Workload, rounds: int
) -> dict[str, Measurements]:
    def measure_target(target: load.LoadTarget) -> float:
        return uvloop.run(load.measure_run(target, workload))[workload.unit]

    # A second round would reuse the memory of the first.
    count = 1 if workload.unit == "KB a stream" else rounds
    with launch_servers(launchers) as targets:
        runs = [
            {name: measure_target(target) for name, target in targets.items()} for _ in range(count)
        ]
    return {workload.unit: compute_medians(runs)}


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option, rows = parser.add_argument, [*WORKLOADS, "start"]
    option("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    option("--variants", nargs="*", choices=servers.VARIANTS, default=["default", "coalesceMs=0"])
    option("--peers", nargs="*", choices=servers.PEERS, default=list(servers.PEERS))
    option("--workloads", nargs="+", choices=rows, default=rows)
    option("--rounds", type=int, default=3)
    option("--scale", type=float, default=1, help="multiplies the number of streams")
    option("--json", type=Path, help="also write the results to this file")
    return parser.parse_args()


def compare_servers(args: argparse.Namespace, upstream: int) -> dict[str, dict[str, Measurements]]:
    launchers = {
        name: partial(servers.run_gateway, args.gateway, servers.VARIANTS[name], upstream)
        for name in args.variants
    } | {name: partial(servers.PEERS[name], upstream) for name in args.peers}
    table = Table(
        ["Workload", "Unit"],
        [*launchers, *(f"peer ÷ {name}" for name in args.variants)],
    )
    results = {}
    for row in args.workloads:
        if row == "start":
            results[row] = measure_startup(launchers, args.rounds)
        else:
            workload = WORKLOADS[row].scale_by(args.scale)
            results[row] = measure_workload(launchers, workload, args.rounds)
        for unit, measurements in results[row].items():
            ratios = [compute_ratio(measurements, name) for name in args.variants]
            table.print_row([row, unit], [*measurements.values(), *ratios])
    return results


def main() -> None:
    args = parse_arguments()
    configure_load_generator()
    try:
        with servers.run_upstream() as upstream:
            results = compare_servers(args, upstream.port)
    except BenchError as error:
        sys.exit(str(error))
    if args.json:
        args.json.write_text(json.dumps(results, indent=2))


if __name__ == "__main__":
    main()
