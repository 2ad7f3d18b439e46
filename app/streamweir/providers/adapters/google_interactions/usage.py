"""Token counts in Gemini Interactions events."""

from typing import Any, Final

from streamweir.providers.adapters.google_interactions.steps import PORTABLE_NAMES
from streamweir.providers.token_counts import TokenCounts, parse_count, parse_objects

_USAGE_KEY_FORMATS: Final = {
    "input_tokens_by_modality": "input_{}_tokens",
    "cached_tokens_by_modality": "cache_{}_read_tokens",
    "output_tokens_by_modality": "output_{}_tokens",
}


def record_usage(counts: TokenCounts, usage: Any) -> bool:
    """Merges cumulative counts into `counts`. Returns whether `usage` has an output count."""
    if type(usage) is not dict:
        return False
    get = usage.get
    if prompt := parse_count(get("total_input_tokens")):
        counts.tool_input = parse_count(get("total_tool_use_tokens")) or counts.tool_input
        cached = parse_count(get("total_cached_tokens")) or 0
        counts.update_prompt(prompt + counts.tool_input, min(cached, prompt + counts.tool_input))
    for name, key_format in _USAGE_KEY_FORMATS.items():
        counts.update_modality_units(get(name), "tokens", key_format)
    for entry in parse_objects(get("grounding_tool_count")):
        if (tool_type := entry.get("type")) in ("google_search", "google_maps", "retrieval"):
            counts.set_tool_call_count(PORTABLE_NAMES.get(tool_type, tool_type), entry.get("count"))
    answer = parse_count(get("total_output_tokens"))
    thoughts = parse_count(get("total_thought_tokens"))
    if answer is None and thoughts is None:
        return False
    return counts.update_output((answer or 0) + (thoughts or 0), thoughts)
