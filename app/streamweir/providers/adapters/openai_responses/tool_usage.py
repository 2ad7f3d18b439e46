"""Counts the provider tool calls in a Responses output that have a fee."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from streamweir.providers.adapters.openai_responses.blocks import BILLED_TOOL_NAMES
from streamweir.providers.adapters.openai_responses.events import ItemFields
from streamweir.providers.models.tool_fees import IMAGE_TOOL_INPUT_KEY, IMAGE_TOOL_OUTPUT_KEY
from streamweir.providers.token_counts import TokenCounts, parse_count, parse_object


def record_tool_item(counts: TokenCounts, item_type: str, status: Any, action: Any) -> None:
    """Counts a finished Responses output item of a tool that the provider runs."""
    if name := _get_billed_tool(item_type, status, action):
        counts.add_tool_call(name)


def record_tool_usage(counts: TokenCounts, tool_usage: Any, output: Iterable[ItemFields]) -> None:
    """Counts the billed tool calls in a final Responses object."""
    names = [
        name for item in output if (name := _get_billed_tool(item.type, item.status, item.action))
    ]
    if names:
        for name, call_count in Counter(names).items():
            counts.set_tool_call_count(name, max(call_count, counts.tool_calls.get(name, 0)))
    if tool_usage:
        image_usage = parse_object(parse_object(tool_usage).get("image_gen"))
        counts.update_unit(IMAGE_TOOL_INPUT_KEY, image_usage.get("input_tokens"))
        counts.update_unit(IMAGE_TOOL_OUTPUT_KEY, image_usage.get("output_tokens"))
        searches = parse_object(parse_object(tool_usage).get("web_search"))
        search_count = parse_count(searches.get("num_requests")) or 0
        counts.set_tool_call_count(
            "webSearch", max(search_count, counts.tool_calls.get("webSearch", 0))
        )


def _get_billed_tool(item_type: str, status: Any, action: Any) -> str | None:
    # Opening a page and finding text in it have no fee.
    is_page_action = parse_object(action).get("type") in ("open_page", "find_in_page")
    return None if status == "failed" or is_page_action else BILLED_TOOL_NAMES.get(item_type)
