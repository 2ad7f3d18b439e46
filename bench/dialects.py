"""Measures each inbound protocol against the native route, and fails above `MAX_RATIO`.

    python -m bench.dialects [--workloads paced agent burst] [--rounds 5] [--scale 1]

One gateway process serves all four in turn. A ratio is the median, over the rounds, of a protocol's
CPU time divided by the native route's in the same round.
"""

import argparse
import json
import os
import sys
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import uvloop

from bench import load, servers
from bench.compare import compute_medians
from bench.harness import LOAD_CORE
from bench.table import Table
from bench.workloads import (
    ASSISTANT_TEXT_BLOCK,
    HISTORY_BUILDERS,
    TOOL_OUTPUT,
    TOOL_SCHEMA,
    WORKLOADS,
    Json,
    Workload,
)

MAX_RATIO = 1.25
ROUTES = {
    "chat": ("/v1/chat/completions", "openai"),
    "responses": ("/v1/responses", "responses"),
    "messages": ("/v1/messages", "anthropic"),
}


def build_responses_history(
    tool_calls: dict[str, Json], tools: list[Json]
) -> tuple[list[Json], list[Json], Json]:
    items = [{"role": "user", "content": "Say something."}]
    for call_id, arguments in tool_calls.items():
        call = {"call_id": call_id, "name": "tool_1", "arguments": json.dumps(arguments)}
        items += [
            {"role": "assistant", "content": [ASSISTANT_TEXT_BLOCK | {"type": "output_text"}]},
            {"type": "function_call", **call},
            {"type": "function_call_output", "call_id": call_id, "output": TOOL_OUTPUT},
        ]
    functions = [{"type": "function", **tool, "parameters": TOOL_SCHEMA} for tool in tools]
    fields = {"messages": None, "input": items, "max_output_tokens": 4096, "stream": True}
    return [], functions, fields


def compare_targets(
    targets: Mapping[str, load.LoadTarget], workload: Workload, rounds: int
) -> dict[str, float]:
    """Returns the cost of the target `native`, and each other target's ratio to it."""
    runs, names = [], list(targets)
    for _ in range(rounds):
        # Rotates the order, so that each target runs first equally often.
        names = [*names[1:], names[0]]
        cost = {
            name: uvloop.run(load.measure_run(targets[name], workload))[workload.unit]
            for name in names
        }
        ratios = {name: cost[name] / cost["native"] for name in targets}
        runs.append(ratios | {"native": cost["native"]})
    return compute_medians(runs)


def parse_arguments(description: str | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    option = parser.add_argument
    option("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    option("--workloads", nargs="+", choices=WORKLOADS, default=["paced", "agent", "burst"])
    option("--rounds", type=int, default=5)
    option("--scale", type=float, default=1, help="multiplies the number of streams")
    return parser.parse_args()


def report_ratios(targets: Mapping[str, load.LoadTarget], args: argparse.Namespace) -> None:
    """Prints a row for each workload, and exits with an error if a ratio exceeds `MAX_RATIO`."""
    os.sched_setaffinity(0, {LOAD_CORE})
    names = [name for name in targets if name != "native"]
    table = Table(["Workload", "Unit"], ["native", *(f"{name} ÷ native" for name in names)])
    max_ratio, max_name = 0.0, ""
    for workload_name in args.workloads:
        workload = WORKLOADS[workload_name].scale_by(args.scale)
        measurements = compare_targets(targets, workload, args.rounds)
        table.print_row(
            [workload_name, workload.unit], [measurements[name] for name in ("native", *names)]
        )
        max_ratio, max_name = max(
            (max_ratio, max_name), *((measurements[name], name) for name in names)
        )
    if max_ratio > MAX_RATIO:
        sys.exit(
            f"{max_name} costs {max_ratio:.2f} times the native route; the limit is {MAX_RATIO}."
        )


def main() -> None:
    args = parse_arguments(__doc__)
    HISTORY_BUILDERS["responses"] = build_responses_history
    with (
        servers.run_upstream() as upstream,
        servers.run_gateway(args.gateway, servers.Variant(), upstream.port) as native,
    ):
        targets = {
            name: replace(native, path=path, protocol=protocol)
            for name, (path, protocol) in ROUTES.items()
        }
        report_ratios({"native": native} | targets, args)


if __name__ == "__main__":
    main()
