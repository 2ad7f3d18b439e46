"""Compares the ledger of a chaos run with what its provider served.

The ledger has only sums by model. To identify single requests in them, streams are spread over
many models, and each stream of a model reports a different power of two as its cache reads. The
provider sends that count with its last event, so a model's sum is a bit set of finished requests.
"""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

# The gateway accepts token counts up to 10**9, and records 200 models for each key.
STREAMS_PER_MODEL = 24
MODELS_PER_KEY = 30
TOTAL_TOLERANCE = 0.02


@dataclass
class ServedUsage:
    model_count: int
    # Input and output tokens, of unfinished requests too.
    tokens: Counter[str] = field(default_factory=Counter)
    finished_streams: set[int] = field(default_factory=set)

    def list_api_keys(self) -> list[str]:
        return [self.get_api_key(index) for index in range(0, self.model_count, MODELS_PER_KEY)]

    def get_api_key(self, stream_index: int) -> str:
        return f"sw-chaos-{stream_index % self.model_count // MODELS_PER_KEY:016}"

    def get_model(self, stream_index: int) -> str:
        return f"chaos/model-{stream_index % self.model_count}"

    def get_cache_read_tokens(self, stream_index: int) -> int:
        return 1 << stream_index // self.model_count

    def decode_billed_streams(self, usage_rows: list[dict[str, Any]]) -> set[int]:
        # A run that crosses midnight has two rows for a model.
        bit_sets: Counter[int] = Counter()
        for row in usage_rows:
            bit_sets[int(row["model"].rpartition("-")[2])] += row["cacheRead"]
        return {
            bit_index * self.model_count + model_index
            for model_index, bit_set in bit_sets.items()
            for bit_index in range(bit_set.bit_length())
            if bit_set >> bit_index & 1
        }


def compare_ledger(
    usage_rows: list[dict[str, Any]], served: ServedUsage, delivered_streams: set[int]
) -> tuple[list[str], list[str]]:
    """Returns summary lines and failures. Clients received the `done` of `delivered_streams`."""
    billed_streams = served.decode_billed_streams(usage_rows)
    summary = [
        f"finished requests: {len(served.finished_streams)} served, "
        f"{len(billed_streams)} in the ledger, {len(delivered_streams)} delivered"
    ]
    failures = []
    if unbilled_streams := delivered_streams - billed_streams:
        failures.append(f"delivered but not in the ledger: {sorted(unbilled_streams)}")
    if unserved_streams := billed_streams - served.finished_streams:
        failures.append(f"in the ledger but not served: {sorted(unserved_streams)}")
    exact_count = sum(row["requests"] - row["estimatedRequests"] for row in usage_rows)
    if exact_count != len(billed_streams):
        failures.append(f"{exact_count} requests with exact usage, not {len(billed_streams)}")
    for kind, served_count in served.tokens.items():
        billed_count = sum(row[kind] for row in usage_rows)
        deviation = billed_count / served_count - 1
        summary.append(
            f"{kind} tokens: {served_count} served, {billed_count} in the ledger ({deviation:+.2%})"
        )
        if abs(deviation) > TOTAL_TOLERANCE:
            failures.append(f"the ledger's {kind} tokens are off by {deviation:+.2%}")
    return summary, failures
