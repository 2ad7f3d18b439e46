"""Measures passthrough against the translation of the same request to the same API.

    python -m bench.passthrough [--workloads paced agent] [--rounds 5] [--scale 1]

One gateway process serves both. It fails if passthrough costs more than `MAX_RATIOS` allows.
"""

import os
import sys
from dataclasses import replace

from bench import servers
from bench.dialects import build_responses_history, compare_targets, parse_arguments
from bench.harness import LOAD_CORE
from bench.table import Table
from bench.workloads import HISTORY_BUILDERS, WORKLOADS

# A ratio varies by about 0.05 between runs, and `paced` is expected to be about equal.
MAX_RATIOS = {"paced": 1.05, "agent": 1}
ROUTES = {
    "anthropic-messages": ("/v1/messages", "anthropic"),
    "openai-responses": ("/v1/responses", "responses"),
}
PROVIDER_TOML_TEMPLATE = """
[providers.forwarded]
api = "{api}"
base_url = "http://127.0.0.1:{port}/v1"
api_key_env = "UPSTREAM_KEY"
passthrough = true
"""


def main() -> None:
    args = parse_arguments(__doc__)
    HISTORY_BUILDERS["responses"] = build_responses_history
    table = Table(["API", "Workload", "Unit"], ["translated", "passthrough ÷ translated"])
    failures = []
    with servers.run_upstream() as upstream:
        for api, (path, protocol) in ROUTES.items():
            config = PROVIDER_TOML_TEMPLATE.format(api=api, port=upstream.port)
            variant = servers.Variant(api, path, protocol, config=config)
            with servers.run_gateway(args.gateway, variant, upstream.port) as translated:
                os.sched_setaffinity(0, {LOAD_CORE})
                forwarded = replace(translated, model_prefix="forwarded/")
                targets = {"native": translated, "passthrough": forwarded}
                for name in args.workloads:
                    workload = WORKLOADS[name].scale_by(args.scale)
                    cost, ratio = compare_targets(targets, workload, args.rounds).values()
                    table.print_row([api, name, workload.unit], [cost, ratio])
                    if ratio > MAX_RATIOS.get(name, ratio):
                        failures.append(f"{api} on {name}: {ratio:.2f}, above {MAX_RATIOS[name]}")
    if failures:
        sys.exit(f"Passthrough costs too much for {'; '.join(failures)}.")


if __name__ == "__main__":
    main()
