"""Token counts as a provider reports them, and their conversion to `Usage`.

A provider may report usage several times. An invalid value is ignored, and a zero never replaces
an earlier count.
"""

from dataclasses import dataclass, field
from typing import Any, Final

from streamweir.stream import Usage

# Larger values are sentinels or integer overflows, such as 2**32 - 1.
MAX_COUNT: Final = 10**9
_MAX_COST_USD: Final = 100_000
_TICKS_PER_USD: Final = 10**10
_MODALITIES: Final = {"audio": "audio", "image": "image", "document": "image", "video": "video"}


def _parse_number(value: Any, maximum: int) -> float | None:
    if type(value) not in (int, float, str):
        return None
    try:
        number = float(value)
    except (ValueError, OverflowError):
        return None
    return number if 0 <= number <= maximum else None


def parse_count(value: Any) -> int | None:
    """Returns a provider's token count, or None if `value` is not a plausible one."""
    if type(value) is int:
        return value if 0 <= value <= MAX_COUNT else None
    if value is None or (number := _parse_number(value, MAX_COUNT)) is None:
        return None
    return round(number)


def parse_object(value: Any) -> dict[str, Any]:
    return value if type(value) is dict else {}


def parse_objects(value: Any) -> list[dict[str, Any]]:
    return [item for item in value if type(item) is dict] if type(value) is list else []


def parse_label(value: Any) -> str | None:
    return value if type(value) is str and 0 < len(value) <= 256 else None


def _parse_cost(usage: dict[str, Any]) -> float | None:
    value = usage.get("cost")
    cost = _parse_number(value.get("total_cost") if type(value) is dict else value, _MAX_COST_USD)
    if not cost:
        ticks = _parse_number(usage.get("cost_in_usd_ticks"), _MAX_COST_USD * _TICKS_PER_USD)
        cost = cost if ticks is None else ticks / _TICKS_PER_USD
    details = parse_object(usage.get("cost_details"))
    upstream_cost = _parse_number(details.get("upstream_inference_cost"), _MAX_COST_USD)
    # With the operator's own upstream key (BYOK), OpenRouter's `cost` is only its fee.
    # Otherwise `upstream_inference_cost` is a part of `cost`.
    if usage.get("is_byok", (upstream_cost or 0) > (cost or 0)) is True:
        return (cost or 0) + upstream_cost if upstream_cost else None
    return cost


@dataclass(slots=True)
class TokenCounts:
    """`input`, `cache_read` and `cache_write` are disjoint. None means never reported."""

    input: int | None = None
    output: int | None = None
    cache_read: int = 0
    cache_write: int = 0
    # The part of `cache_write` that is kept for an hour or more, at a higher price.
    cache_write_long: int = 0
    reasoning: int | None = None
    # Whether `output` is the provider's final count, rather than a running count.
    is_final: bool = False
    is_estimated: bool = False
    # Whether the response can have content although `output` is zero.
    is_zero_output_valid: bool = False
    # The part of `input` that Gemini's own tools added, which it reports separately.
    tool_input: int = 0
    service_tier: str | None = None
    speed: str | None = None
    inference_geo: str | None = None
    # The model that used these tokens, if the usage names one.
    model: str | None = None
    reported_cost: float | None = None
    is_cost_final: bool = False
    # Modality counts, by genai-prices usage key. No value is zero.
    units: dict[str, int] = field(default_factory=dict)
    # Billed uses of provider tools, by the `name` of their blocks. No value is zero.
    tool_calls: dict[str, int] = field(default_factory=dict)
    # Whether a search is reported only after its text, unless the request makes calls visible.
    reports_searches_late: bool = False
    # Billed inference that the counts above exclude, such as compaction.
    iterations: "tuple[TokenCounts, ...]" = ()

    @property
    def prompt_total(self) -> int:
        return (self.input or 0) + self.cache_read + self.cache_write

    def update_prompt(self, total: int, cache_read: int, cache_write: int = 0) -> None:
        """Merges a prompt count that includes the cached tokens. Zero means not reported."""
        total = total or self.prompt_total
        self.cache_read = cache_read or min(self.cache_read, total)
        self.cache_write = cache_write or min(self.cache_write, total)
        if total:
            self.input = max(total - self.cache_read - self.cache_write, 0)

    def update_output(self, output: int | None, reasoning: int | None) -> bool:
        """Merges cumulative counts. Returns whether `output` is a usable count."""
        if reasoning is not None and reasoning >= (self.reasoning or 0):
            self.reasoning = reasoning
        if output is None or output < (self.output or 0):
            return False
        self.output = output
        return True

    def update_unit(self, usage_key: str, value: Any) -> None:
        if (count := parse_count(value)) and count > self.units.get(usage_key, 0):
            self.units[usage_key] = count

    def update_modality_units(self, entries: Any, count_field: str, key_format: str) -> None:
        """Merges one of Google's lists of counts by `modality`. `key_format` takes the modality."""
        totals: dict[str, int] = {}
        for entry in parse_objects(entries):
            if modality := _MODALITIES.get(str(entry.get("modality")).lower()):
                count = parse_count(entry.get(count_field)) or 0
                totals[modality] = totals.get(modality, 0) + count
        for modality, total in totals.items():
            self.update_unit(key_format.format(modality), total)

    def add_tool_call(self, name: str) -> None:
        """Counts a billed use as it streams, so that an aborted response is charged for it."""
        self.tool_calls[name] = self.tool_calls.get(name, 0) + 1

    def set_tool_call_count(self, name: str, value: Any) -> None:
        """Replaces the count with the provider's own total, unless that is zero or invalid."""
        if count := parse_count(value):
            self.tool_calls[name] = count

    def update_cost(self, usage: dict[str, Any], *, has_stopped: bool) -> None:
        """Merges the cost that the host reports in `usage`. Call it after merging the counts."""
        if "cost" not in usage and "cost_in_usd_ticks" not in usage:
            return
        cost = _parse_cost(usage)
        # A zero cost with missing token counts is a placeholder, not a free response.
        if cost or (cost == 0 and not self.reported_cost and self.is_final and self.input):
            self.reported_cost, self.is_cost_final = cost, has_stopped

    def to_usage(self, cost: float | None) -> Usage:
        input_count, output_count = self.input or 0, self.output or 0
        cache_read, cache_write = self.cache_read, self.cache_write
        for iteration in self.iterations:
            input_count += iteration.input or 0
            output_count += iteration.output or 0
            cache_read += iteration.cache_read
            cache_write += iteration.cache_write
        return Usage(
            input=input_count,
            output=output_count,
            cache_read=cache_read,
            cache_write=cache_write,
            reasoning=self.reasoning,
            total_tokens=input_count + output_count + cache_read + cache_write,
            cost=cost,
            estimated=self.is_estimated or None,
            provider_tool_calls=self.tool_calls or None,
        )
