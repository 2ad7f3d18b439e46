"""Copies a client's `cache_control` markers and OpenAI breakpoints into a provider's body.

History repair merges and reorders blocks, so markers are matched to blocks by anchor, not index.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple

from streamweir.common.data_urls import (
    get_payload_offset,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

# A block's kind, and its text, data, URL, call id or tool name.
CacheAnchor = tuple[Literal["content", "call", "result", "tool", "end"], str]
# The `ttl` of each marker.
Markers = Mapping[CacheAnchor, str | None]

END_ANCHOR: Final[CacheAnchor] = ("end", "")
ANCHOR_LENGTH: Final = 512
_LONG_TTLS: Final = ("1h", "12h")
_MAX_ANTHROPIC_MARKERS: Final = 4


@dataclass(slots=True)
class CacheSettings:
    # Each marker's `ttl` as the client sent it, in request order.
    markers: dict[CacheAnchor, str | None] = field(default_factory=dict)
    has_breakpoints: bool = False
    # The `mode` and `ttl` of `prompt_cache_options`.
    options: dict[str, str] = field(default_factory=dict)
    retention: str | None = None

    def resolve_ttl(self, ttl: str | None) -> str | None:
        """A marker without a `ttl` inherits the request's."""
        return ttl or self.options.get("ttl")

    def is_long(self, ttl: str | None) -> bool:
        return self.resolve_ttl(ttl) in _LONG_TTLS


# Adds the markers of a `CacheSettings` to a provider's body, in place.
MarkerWriter = Callable[[JsonObject, RequestPlan, CacheSettings], None]


class Slot(NamedTuple):
    """A position in the body. `owner` is None where the API accepts no marker."""

    anchor: CacheAnchor
    owner: JsonObject | None = None
    # Set if the marker belongs on the last part of `owner[content_field]`, not on `owner`.
    content_field: str | None = None


def get_content_anchor(source: str) -> CacheAnchor:
    """Identifies `source` in constant time, by its length and both of its ends.

    A data URL's prefix is ignored, since only some APIs have one.
    """
    start = get_payload_offset(source)
    length = len(source) - start
    if length <= 2 * ANCHOR_LENGTH:
        return "content", source[start:]
    return "content", f"{length}:{source[start : start + ANCHOR_LENGTH]}{source[-ANCHOR_LENGTH:]}"


def warn_breakpoints_dropped(plan: RequestPlan, cache: CacheSettings) -> None:
    if cache.has_breakpoints:
        plan.add_warning(
            "`prompt_cache_breakpoint` was dropped", "has no explicit cache breakpoints"
        )


def add_breakpoints(
    body: JsonObject,
    plan: RequestPlan,
    cache: CacheSettings,
    slots: Iterable[Slot],
    *,
    options: Mapping[str, str],
    text_type: str,
) -> None:
    """Writes OpenAI's `prompt_cache_breakpoint` fields, and `options` as `prompt_cache_options`."""
    if options:
        body["prompt_cache_options"] = dict(options)
    matches, last_slot, is_end_marked = _match_markers(cache.markers, slots, plan)
    if is_end_marked and last_slot:
        matches.append((last_slot, _get_end_ttl(cache.markers)))
    for slot, ttl in reversed(matches):
        marker = {"mode": "explicit"}
        if ttl or cache.resolve_ttl(ttl) != options.get("ttl"):
            marker["ttl"] = "12h" if cache.is_long(ttl) else "30m"
        _get_marked_block(slot, text_type)["prompt_cache_breakpoint"] = marker


def select_cache_controls(plan: RequestPlan, cache: CacheSettings) -> Markers:
    """The markers that fit the limits of Anthropic's `cache_control`."""
    markers = cache.markers
    if cache.has_breakpoints and cache.options.get("mode") != "explicit":
        # OpenAI's implicit mode adds a breakpoint at the end of the prompt.
        markers = markers | {END_ANCHOR: markers.get(END_ANCHOR)}
    if len(markers) > _MAX_ANTHROPIC_MARKERS:
        markers = dict(list(markers.items())[-_MAX_ANTHROPIC_MARKERS:])
        plan.add_warning(
            "The earliest cache markers were dropped", f"accepts at most {_MAX_ANTHROPIC_MARKERS}"
        )
    if cache.has_breakpoints and "12h" in map(cache.resolve_ttl, markers.values()):
        plan.add_warning("The cache `ttl` 12h became 1h", "supports no `ttl` above 1h")
    return markers


def add_cache_controls(
    plan: RequestPlan,
    cache: CacheSettings,
    markers: Markers,
    slots: Iterable[Slot],
    end_slot: Slot | None = None,
) -> None:
    """Writes `cache_control` fields. `end_slot` defaults to the last markable slot."""
    matches, last_slot, is_end_marked = _match_markers(markers, slots, plan)
    if is_end_marked and last_slot:
        end_ttl = _get_end_ttl(markers)
        # Anthropic rejects a top-level `ttl` that differs from the last block's.
        if matches and matches[0][0] is last_slot and cache.is_long(matches[0][1]):
            end_ttl = "1h"
        matches.insert(0, (end_slot or last_slot, end_ttl))
    is_long = False
    for slot, ttl in matches:
        # Anthropic rejects a 5m marker before a 1h marker, whose entry covers that prefix anyway.
        is_long = is_long or cache.is_long(ttl)
        marker = {"type": "ephemeral", "ttl": "1h" if is_long else "5m"}
        _get_marked_block(slot, "text")["cache_control"] = marker


def _get_end_ttl(markers: Markers) -> str | None:
    return markers.get(END_ANCHOR, list(markers.values())[-1])


def _match_markers(
    markers: Markers, slots: Iterable[Slot], plan: RequestPlan
) -> tuple[list[tuple[Slot, str | None]], Slot | None, bool]:
    """Returns the matches, the last markable slot, and whether the prompt's end needs a marker.

    `slots` and the matches are in reverse order. A marker on a block that accepts none moves to
    the next block that does.
    """
    unmatched = {anchor: ttl for anchor, ttl in markers.items() if anchor != END_ANCHOR}
    matches = []
    markable_slot = last_slot = None
    for slot in slots:
        if slot.owner is not None:
            markable_slot, last_slot = slot, last_slot or slot
        if markable_slot:
            if slot.anchor in unmatched:
                matches.append((markable_slot, unmatched.pop(slot.anchor)))
            if not unmatched:
                break
    if unmatched:
        plan.add_warning(
            "A cache marker was moved to the end of the prompt", "cannot mark its block"
        )
    return matches, last_slot, bool(unmatched) or END_ANCHOR in markers


def _get_marked_block(slot: Slot, text_type: str) -> JsonObject:
    """Converts string content to a list, since only a part can carry a marker."""
    owner, content_field = slot.owner, slot.content_field
    assert owner is not None
    if content_field is None:
        return owner
    if isinstance(owner[content_field], str):
        owner[content_field] = [{"type": text_type, "text": owner[content_field]}]
    last_part: JsonObject = owner[content_field][-1]
    return last_part


def iter_openai_slots(
    items: list[JsonObject], plan: RequestPlan, *, text_only: bool = False
) -> Iterator[Slot]:
    """The slots of Chat Completions messages or Responses input items, in reverse order."""
    for item in reversed(items):
        item_type, content = item.get("type"), item.get("content")
        for call in reversed(item.get("tool_calls", ())):
            yield Slot(("call", call["id"]))
        if item_type == "function_call":
            yield Slot(("call", item["call_id"]))
        elif item_type == "function_call_output":
            yield Slot(("result", item["call_id"]), item, "output")
        elif "tool_call_id" in item:
            yield Slot(("result", item["tool_call_id"]), item, "content")
        elif item_type == "message" and content:
            # A Responses assistant message has no field for a breakpoint.
            yield Slot(get_content_anchor(content if type(content) is str else content[0]["text"]))
        elif isinstance(content, list):
            yield from iter_part_slots(content, text_only=text_only)
        elif content:
            yield Slot(get_content_anchor(content), item, "content")
    for tool in plan.request.tools or ():
        yield Slot(("tool", tool.name))


def split_system_message(items: list[JsonObject], plan: RequestPlan, text_type: str) -> None:
    """Gives each instruction its own part, so that each can have a marker."""
    if len(instructions := plan.history.instructions) > 1:
        items[0]["content"] = [{"type": text_type, "text": text} for text in instructions]


def iter_part_slots(parts: list[JsonObject], *, text_only: bool) -> Iterator[Slot]:
    for part in reversed(parts):
        if source := get_part_source(part):
            is_markable = "text" in part or not text_only
            yield Slot(get_content_anchor(source), part if is_markable else None)


def get_part_source(part: JsonObject) -> str | None:
    """The text, data or URL of a part in any API's format. None for thinking."""
    if "text" in part:
        return str(part["text"])
    nested = part.get("source") or part.get("file") or part.get("image_url")
    fields = nested if isinstance(nested, dict) else part
    names = ("data", "url", "image_url", "file_data", "file_url", "document_url")
    is_thinking = part["type"] == "redacted_thinking"
    return None if is_thinking else next(filter(None, map(fields.get, names)), None)
