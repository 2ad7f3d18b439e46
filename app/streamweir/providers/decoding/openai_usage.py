"""Parses usage from OpenAI's two APIs and compatible hosts, which differ in field names."""

from typing import Annotated, Any, Final, Literal

import msgspec

from streamweir.providers.token_counts import (
    MAX_COUNT,
    TokenCounts,
    parse_count,
    parse_label,
    parse_object,
)

_CACHE_READ_NAMES: Final = ("prompt_cache_hit_tokens", "cached_tokens", "cache_read_input_tokens")
_MODALITY_NAMES: Final = ("audio_tokens", "image_tokens", "video_tokens")
# The fields of `usage` in which a host counts tool uses, as (object, count, tool name).
_TOOL_COUNT_PATHS: Final = (
    ("server_tool_use", "web_search_requests", "webSearch"),
    ("server_tool_use_details", "web_search_requests", "webSearch"),
    ("web_search_usage", "tool_usage", "webSearch"),
    ("server_side_tool_usage_details", "web_search_calls", "webSearch"),
    ("server_side_tool_usage_details", "x_search_calls", "x_search"),
    ("server_side_tool_usage_details", "code_interpreter_calls", "codeExecution"),
    ("server_side_tool_usage_details", "file_search_calls", "file_search"),
    ("server_side_tool_usage_details", "image_generation_calls", "imageGeneration"),
)

_Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_COUNT)]


class _PlainDetails(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    cached_tokens: _Count = 0
    reasoning_tokens: _Count | None = None
    cache_write_tokens: Literal[0] = 0
    audio_tokens: Literal[0] = 0
    accepted_prediction_tokens: int = 0
    rejected_prediction_tokens: int = 0


class _PlainUsage(msgspec.Struct, forbid_unknown_fields=True, gc=False):
    """A usage object with valid counts and no cache writes, media, fees or reported cost."""

    total_tokens: _Count
    prompt_tokens: _Count = 0
    input_tokens: _Count = 0
    completion_tokens: _Count = 0
    output_tokens: _Count = 0
    prompt_tokens_details: _PlainDetails | None = None
    input_tokens_details: _PlainDetails | None = None
    completion_tokens_details: _PlainDetails | None = None
    output_tokens_details: _PlainDetails | None = None


def record_service_tier(counts: TokenCounts, service_tier: Any) -> None:
    if service_tier:
        counts.service_tier = parse_label(service_tier) or counts.service_tier


def record_usage(counts: TokenCounts, usage: Any, *, has_stopped: bool) -> bool:
    """Merges `usage` into `counts`. Returns whether it has a usable output count."""
    if type(usage) is not dict:
        return False
    if counts.input is None and counts.output is None and _record_plain_usage(counts, usage):
        counts.is_final = has_stopped
        return True
    inputs = parse_object(usage.get("prompt_tokens_details") or usage.get("input_tokens_details"))
    outputs = parse_object(
        usage.get("completion_tokens_details") or usage.get("output_tokens_details")
    )
    prompt = _read_count(usage, "prompt_tokens", "input_tokens") or 0
    output = _read_count(usage, "completion_tokens", "output_tokens")
    total = parse_count(usage.get("total_tokens")) or 0
    reasoning = _read_count(usage, "reasoning_tokens") or _read_count(outputs, "reasoning_tokens")
    if not prompt and output and counts.input is None:
        prompt = max(total - output, 0)
    # Some hosts count reasoning in addition to the output count.
    if prompt and total >= prompt + (output or 0):
        output = total - prompt
    elif reasoning and reasoning > (output or 0):
        output = (output or 0) + reasoning
    if "citation_tokens" in usage and output:
        # Perplexity bills citations and reasoning as output, and leaves both out of its total.
        counts.update_unit("output_citation_tokens", usage["citation_tokens"])
        output += counts.units.get("output_citation_tokens", 0) + (reasoning or 0)
    _merge_prompt(counts, usage, inputs, prompt)
    has_output = bool(prompt or output) and counts.update_output(output, reasoning)
    if has_output:
        counts.is_final = has_stopped
    _merge_units(counts, usage, inputs, outputs)
    counts.update_cost(usage, has_stopped=has_stopped)
    return has_output


def _record_plain_usage(counts: TokenCounts, usage: dict[str, Any]) -> bool:
    """The fast path for a first report with consistent counts. Returns whether it applied."""
    try:
        plain = msgspec.convert(usage, _PlainUsage)
    except (msgspec.ValidationError, UnicodeEncodeError):
        return False
    if (plain.prompt_tokens_details or plain.completion_tokens_details) and (
        plain.input_tokens_details or plain.output_tokens_details
    ):
        # Either name may hold an empty object, which the general path skips.
        return False
    prompt = plain.prompt_tokens or plain.input_tokens
    output = plain.completion_tokens or plain.output_tokens
    inputs = plain.prompt_tokens_details or plain.input_tokens_details
    outputs = plain.completion_tokens_details or plain.output_tokens_details
    cached = inputs.cached_tokens if inputs else 0
    if not (prompt and output and prompt + output == plain.total_tokens and cached <= prompt):
        return False
    counts.input, counts.cache_read = prompt - cached, cached
    return counts.update_output(output, outputs.reasoning_tokens if outputs else None)


def _read_count(source: dict[str, Any], *names: str) -> int | None:
    """Returns the first positive count under `names`, or else zero if one of them is zero."""
    result = None
    for name in names:
        if name in source and (count := parse_count(source[name])) is not None:
            if count:
                return count
            result = 0
    return result


def _merge_prompt(
    counts: TokenCounts, usage: dict[str, Any], inputs: dict[str, Any], prompt: int
) -> None:
    if not prompt:
        return
    read = _read_count(inputs, "cached_tokens") or _read_count(usage, *_CACHE_READ_NAMES) or 0
    written = (
        _read_count(inputs, "cache_write_tokens")
        or _read_count(usage, "cache_creation_input_tokens")
        or 0
    )
    if read > prompt or written > prompt:
        # This host's prompt count excludes the cached tokens, as Anthropic's does.
        prompt += read + written
    counts.update_prompt(prompt, read, written)
    if details := inputs.get("cache_write_tokens_details"):
        long_writes = _read_count(parse_object(details), "ttl_12h_tokens")
        counts.cache_write_long = long_writes or counts.cache_write_long


def _merge_units(
    counts: TokenCounts, usage: dict[str, Any], inputs: dict[str, Any], outputs: dict[str, Any]
) -> None:
    for name in _MODALITY_NAMES if inputs or outputs else ():
        if count := inputs.get(name):
            counts.update_unit(f"input_{name}", count)
        if count := outputs.get(name):
            counts.update_unit(f"output_{name}", count)
    if count := usage.get("num_search_queries"):
        counts.set_tool_call_count("webSearch", count)
    for object_name, count_name, tool_name in _TOOL_COUNT_PATHS:
        if details := usage.get(object_name):
            counts.set_tool_call_count(tool_name, parse_object(details).get(count_name))
