"""Adds `cachePoint` blocks. Each caches the prompt up to and including the block before it."""

from collections.abc import Iterator
from typing import Final

from streamweir.providers.adapters.bedrock_converse.dialects import DIALECTS, ConverseDialect
from streamweir.providers.encoding.cache_markers import (
    CacheAnchor,
    CacheSettings,
    Slot,
    add_cache_controls,
    get_content_anchor,
    select_cache_controls,
)
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

_MEDIA_KINDS: Final = ("image", "document", "video", "audio")


def add_default_cache_points(body: JsonObject, plan: RequestPlan) -> None:
    """Marks the end of the instructions, which conversations share, and the end of the prompt."""
    dialect = DIALECTS[plan.rules.converse_dialect]
    cache_point = _build_cache_point(plan, dialect, is_long=plan.cache == "long")
    if "system" in body and "system" in dialect.cache_sections:
        body["system"].append(cache_point)
    elif "toolConfig" in body and "tools" in dialect.cache_sections:
        body["toolConfig"]["tools"].append(cache_point)
    if "messages" not in dialect.cache_sections:
        return
    for message in reversed(body["messages"]):
        content = message["content"] if message["role"] == "user" else []
        for index in reversed(range(len(content))):
            if _is_cacheable(content[index], dialect):
                content.insert(index + 1, cache_point)
                return


def add_client_cache_points(body: JsonObject, plan: RequestPlan, cache: CacheSettings) -> None:
    """Converts the client's cache markers. This is a `MarkerWriter`."""
    dialect = DIALECTS[plan.rules.converse_dialect]
    add_cache_controls(plan, cache, select_cache_controls(plan, cache), _iter_slots(body, dialect))
    for _, blocks in _iter_block_lists(body):
        for index in reversed(range(len(blocks))):
            if marker := blocks[index].pop("cache_control", None):
                is_long = marker["ttl"] == "1h"
                blocks.insert(index + 1, _build_cache_point(plan, dialect, is_long=is_long))


def has_cache_point(body: JsonObject) -> bool:
    return any("cachePoint" in block for _, blocks in _iter_block_lists(body) for block in blocks)


def _build_cache_point(plan: RequestPlan, dialect: ConverseDialect, *, is_long: bool) -> JsonObject:
    if is_long and dialect.has_anthropic_fields:
        return {"cachePoint": {"type": "default", "ttl": "1h"}}
    if is_long and not any(warning.startswith("`cache` long") for warning in plan.warnings):
        plan.add_warning("`cache` long became short", "has no such setting")
    return {"cachePoint": {"type": "default"}}


def _is_cacheable(block: JsonObject, dialect: ConverseDialect) -> bool:
    kind = next(iter(block))
    if kind not in dialect.cacheable_blocks:
        return False
    # Bedrock converts any other document to text, and rejects a `cachePoint` after it.
    return kind != "document" or block[kind]["format"] == "pdf" or "citations" in block[kind]


def _iter_block_lists(body: JsonObject) -> Iterator[tuple[str, list[JsonObject]]]:
    """Yields each list of blocks with the name of its section, from the end of the prompt."""
    for message in reversed(body["messages"]):
        yield "messages", message["content"]
    yield "system", body.get("system", [])
    yield "tools", body.get("toolConfig", {}).get("tools", [])


def _iter_slots(body: JsonObject, dialect: ConverseDialect) -> Iterator[Slot]:
    for section, blocks in _iter_block_lists(body):
        is_cached_section = section in dialect.cache_sections
        for block in reversed(blocks):
            if anchor := _find_anchor(block):
                is_markable = section != "messages" or _is_cacheable(block, dialect)
                yield Slot(anchor, block if is_cached_section and is_markable else None)


def _find_anchor(block: JsonObject) -> CacheAnchor | None:
    match block:
        case {"text": text} | {"citationsContent": {"content": [{"text": text}]}}:
            return get_content_anchor(text)
        case {"toolUse": {"toolUseId": call_id}}:
            return "call", call_id
        case {"toolResult": {"toolUseId": call_id}}:
            return "result", call_id
        case {"toolSpec": {"name": name}}:
            return "tool", name
    source = next((block[kind]["source"] for kind in _MEDIA_KINDS if kind in block), None)
    return source and get_content_anchor(source.get("bytes") or source["text"])
