"""Token counts in Anthropic Messages events."""

from typing import Any, Final

from streamweir.providers.token_counts import (
    TokenCounts,
    parse_count,
    parse_label,
    parse_object,
    parse_objects,
)

_MAX_ITERATIONS: Final = 256
# The fields that `_merge_tokens` reads. Most `message_delta` events have no others.
_TOKEN_FIELDS: Final = frozenset(
    {
        "input_tokens",
        "output_tokens",
        "cache_read_input_tokens",
        "cache_creation_input_tokens",
        "cache_creation",
        "output_tokens_details",
    }
)


def record_usage(counts: TokenCounts, usage: Any, *, has_stopped: bool) -> None:
    """Merges `usage` into `counts`. Counts are cumulative; an omitted one keeps its value."""
    if type(usage) is not dict:
        return
    is_first_report = counts.output is None
    if _merge_tokens(counts, usage):
        counts.is_final = has_stopped
    if _TOKEN_FIELDS.issuperset(usage):
        return
    if iterations := usage.get("iterations"):
        _merge_iterations(counts, usage, parse_objects(iterations)[:_MAX_ITERATIONS], has_stopped)
    if tool_use := usage.get("server_tool_use"):
        counts.set_tool_call_count("webSearch", parse_object(tool_use).get("web_search_requests"))
        if is_first_report and has_stopped and usage.get("input_tokens") == counts.output == 0:
            # A call from code that the provider runs arrives complete, and uses no inference.
            counts.input, counts.is_zero_output_valid = counts.input or 0, True
    if service_tier := usage.get("service_tier"):
        counts.service_tier = parse_label(service_tier) or counts.service_tier
    if speed := usage.get("speed"):
        counts.speed = parse_label(speed) or counts.speed
    if inference_geo := usage.get("inference_geo"):
        counts.inference_geo = parse_label(inference_geo) or counts.inference_geo
    counts.update_cost(usage, has_stopped=has_stopped)


def _merge_tokens(counts: TokenCounts, usage: dict[str, Any]) -> bool:
    """Returns whether `usage` has a usable output count."""
    uncached = parse_count(usage.get("input_tokens"))
    read, written = usage.get("cache_read_input_tokens"), usage.get("cache_creation_input_tokens")
    read = (parse_count(read) or 0) if read else 0
    written = (parse_count(written) or 0) if written else 0
    if type(writes := usage.get("cache_creation")) is dict:
        long_writes = parse_count(writes.get("ephemeral_1h_input_tokens")) or 0
        short_writes = parse_count(writes.get("ephemeral_5m_input_tokens")) or 0
        counts.cache_write_long = long_writes or counts.cache_write_long
        written = written or long_writes + short_writes
    previous_total = counts.prompt_total
    # The same total in a different split is a revision, whose zeros are real.
    if (uncached or 0) + read + written != previous_total:
        read, written = read or counts.cache_read, written or counts.cache_write
    counts.cache_read, counts.cache_write = read, written
    if uncached:
        counts.input = uncached
    elif uncached == 0 and (read or written):
        counts.input = min(counts.input or 0, max(previous_total - read - written, 0))
    details = usage.get("output_tokens_details")
    reasoning = parse_count(details.get("thinking_tokens")) if type(details) is dict else None
    return counts.update_output(parse_count(usage.get("output_tokens")), reasoning)


def _parse_iteration(entry: dict[str, Any]) -> TokenCounts:
    iteration = TokenCounts(model=parse_label(entry.get("model")))
    _merge_tokens(iteration, entry)
    return iteration


def _merge_iterations(
    counts: TokenCounts, usage: dict[str, Any], entries: list[dict[str, Any]], has_stopped: bool
) -> None:
    """The top-level counts cover only the `message` iterations of the model that answered."""
    iterations = [(entry.get("type"), _parse_iteration(entry)) for entry in entries]
    if not any(iteration.prompt_total for _, iteration in iterations):
        return
    for kind, iteration in iterations:
        if kind == "fallback_message":
            counts.model = iteration.model
    included, excluded = [], []
    for kind, iteration in iterations:
        if kind not in ("message", "fallback_message"):
            excluded.append(iteration)
        elif kind == "fallback_message" or counts.model in (None, iteration.model):
            included.append(iteration)
        elif iteration.output:
            # A model that declined before any output is not billed.
            excluded.append(iteration)
    counts.iterations, counts.is_zero_output_valid = tuple(excluded), not included
    # `message_start` may have counted the prompt of an excluded iteration.
    top_level = _parse_iteration(usage)
    if top_level.input is None and included and not excluded:
        top_level = counts
    if top_level.prompt_total >= sum(iteration.prompt_total for iteration in included):
        parts = [top_level]
    else:
        parts = included
    counts.input = sum(part.input or 0 for part in parts)
    counts.cache_read = sum(part.cache_read for part in parts)
    counts.cache_write = sum(part.cache_write for part in parts)
    # The top level of `message_delta` has no breakdown by cache lifetime.
    counts.cache_write_long = max(
        counts.cache_write_long, sum(iteration.cache_write_long for iteration in included)
    )
    counts.output = max(top_level.output or 0, sum(part.output or 0 for part in included))
    counts.is_final = has_stopped
