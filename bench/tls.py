"""Measures the cost of TLS to the provider: `python -m bench.tls`. Requires `openssl`."""

import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from bench import servers
from bench.compare import measure_workload
from bench.harness import configure_load_generator
from bench.table import Table
from bench.workloads import WORKLOADS

PROGRAM = Path(sys.executable).with_name("streamweir")
CERTIFICATE_COMMAND = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 1 -keyout - "
    "-subj /CN=bench -addext subjectAltName=IP:127.0.0.1"
)


def compare_transports(pem: Path) -> None:
    chat = replace(servers.VARIANTS["/v1/chat/completions"], pem=pem)
    with servers.run_upstream() as plain, servers.run_upstream(pem) as secure:
        launchers = {
            "plain": partial(servers.run_gateway, PROGRAM, servers.Variant(), plain.port),
            "TLS": partial(servers.run_gateway, PROGRAM, servers.Variant(pem=pem), secure.port),
            "TLS, /v1/chat/completions": partial(servers.run_gateway, PROGRAM, chat, secure.port),
        }
        table = Table(["Workload", "Unit"], list(launchers))
        for name in ("paced", "short", "agent", "held"):
            for unit, measurements in measure_workload(launchers, WORKLOADS[name], 3).items():
                table.print_row([name, unit], list(measurements.values()))


def main() -> None:
    configure_load_generator()
    with tempfile.TemporaryDirectory() as directory:
        pem = Path(directory, "upstream.pem")
        pem.write_bytes(
            subprocess.check_output(CERTIFICATE_COMMAND.split(), stderr=subprocess.DEVNULL)
        )
        compare_transports(pem)


if __name__ == "__main__":
    main()
