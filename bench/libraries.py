"""Measures each library that the hot path bypasses: `make bench-libraries`."""

import os
import sys
from functools import partial

from bench import servers
from bench.compare import measure_workload
from bench.harness import LOAD_CORE
from bench.library_substitution import SUBSTITUTIONS
from bench.table import Table
from bench.workloads import WORKLOADS


def main() -> None:
    os.sched_setaffinity(0, {LOAD_CORE})
    table = Table(["Workload", "Unit"], list(SUBSTITUTIONS))
    with servers.run_upstream() as upstream:
        launchers = {
            name: partial(
                servers.run_gateway_command,
                [sys.executable, "-m", "bench.library_substitution", name],
                servers.Variant(),
                upstream.port,
            )
            for name in SUBSTITUTIONS
        }
        for name in ("paced", "short", "burst"):
            for unit, measurements in measure_workload(
                launchers, WORKLOADS[name], rounds=3
            ).items():
                table.print_row([name, unit], list(measurements.values()))


if __name__ == "__main__":
    main()
