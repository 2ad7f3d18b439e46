"""Converts tool and output schemas to a provider's dialect.

The input is JSON text. Results are cached and shared between requests, so callers must not modify
them.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final, TypeVar

import msgspec

from streamweir.common.offload import charge_inline_budget
from streamweir.providers.json_schema.dialects import (
    StrictSchemaConverter,
    adapt_to_gemini,
    get_schema_types,
)
from streamweir.providers.json_schema.normalizer import (
    UNION_KEYWORDS,
    SchemaNormalizer,
    UnsupportedSchemaError,
)
from streamweir.providers.json_schema.patterns import move_unportable_patterns_to_description
from streamweir.providers.json_schema.repair import SchemaRepairer, walk_schemas
from streamweir.settings.catalog import SchemaDialect
from streamweir.stream.wire import JsonObject

__all__ = [
    "UnsupportedSchemaError",
    "convert_strict_schema",
    "convert_tool_schema",
    "repair_for_dialect",
]

ResultT = TypeVar("ResultT")
SchemaConversion = Callable[[bytes, SchemaDialect], ResultT]

_MAX_CACHED_SCHEMAS: Final = 512
_MAX_CACHED_SCHEMA_BYTES: Final = 8192
# The fixed cost of one conversion, as the equivalent number of input bytes.
_FIXED_COST_BYTES: Final = 128


def _cache_conversion(conversion: SchemaConversion[ResultT]) -> SchemaConversion[ResultT]:
    """Cache by schema text, because an agent sends the same tools on every turn."""

    def convert_schema(text: bytes, dialect: SchemaDialect) -> ResultT:
        charge_inline_budget(len(text) + _FIXED_COST_BYTES)
        return conversion(text, dialect)

    cached_conversion = lru_cache(_MAX_CACHED_SCHEMAS)(convert_schema)

    def convert_with_cache(text: bytes, dialect: SchemaDialect) -> ResultT:
        return (cached_conversion if len(text) <= _MAX_CACHED_SCHEMA_BYTES else convert_schema)(
            text, dialect
        )

    return convert_with_cache


@_cache_conversion
def convert_tool_schema(text: bytes, dialect: SchemaDialect) -> JsonObject:
    """Convert a non-strict tool schema. It only guides the model, so it is never rejected."""
    try:
        normalizer = SchemaNormalizer(msgspec.json.decode(text), len(text), drop_invalid=True)
        root = _merge_root_branches(normalizer.normalize(inline_root_unions=True))
    except UnsupportedSchemaError:
        # Send it with minimal repairs; the provider returns an error if it cannot use it.
        root = dict(repair_for_dialect(text, dialect))
        root.pop("$schema", None)
    else:
        if dialect in ("gemini", "openai"):
            adapt_node = adapt_to_gemini if dialect == "gemini" else _adapt_to_openai
            for node in walk_schemas(root):
                adapt_node(node)
    return root | {"type": "object", "properties": root.get("properties") or {}}


@_cache_conversion
def repair_for_dialect(text: bytes, dialect: SchemaDialect) -> JsonObject:
    """Remove what the provider would reject from a non-strict schema, keeping its structure."""
    root: JsonObject = msgspec.json.decode(text)
    SchemaRepairer(drop_invalid=True).repair(root)
    if dialect == "openai":
        for node in walk_schemas(root):
            _adapt_to_openai(node)
    return root


def _adapt_to_openai(node: JsonObject) -> None:
    move_unportable_patterns_to_description(node)
    if "array" in get_schema_types(node):
        node.setdefault("items", {})


@_cache_conversion
def convert_strict_schema(
    text: bytes, dialect: SchemaDialect
) -> tuple[JsonObject, tuple[str, ...]]:
    """Return a schema that the provider can enforce, and warnings for changes in meaning.

    Raises `UnsupportedSchemaError` if the provider cannot enforce its structure.
    """
    root = SchemaNormalizer(msgspec.json.decode(text), len(text)).normalize()
    return (
        (root, ())
        if dialect == "plain"
        else StrictSchemaConverter(dialect, len(text)).convert(root)
    )


def _merge_root_branches(root: JsonObject) -> JsonObject:
    """Merge the branches' properties into `root`, because providers reject a union there."""
    for keyword in ("allOf", *UNION_KEYWORDS):
        branches = [branch for branch in root.pop(keyword, ()) if branch.get("type") != "null"]
        if not branches:
            continue
        variants_by_name: dict[str, dict[bytes, Any]] = {}
        for branch in [root, *branches]:
            for name, schema in branch.get("properties", {}).items():
                variants_by_name.setdefault(name, {})[msgspec.json.encode(schema)] = schema
        root["properties"] = {
            name: _combine_variants(keyword, variants)
            for name, variants in variants_by_name.items()
        }
        required_lists = [branch.get("required", []) for branch in branches]
        required_sets = list(map(set, required_lists))
        required_names = (
            set.union(*required_sets) if keyword == "allOf" else set.intersection(*required_sets)
        )
        required_names |= set(root.get("required", ()))
        root["required"] = [name for name in variants_by_name if name in required_names]
        if keyword != "allOf" and any(set(names) - required_names for names in required_lists):
            alternatives = "; or ".join(", ".join(names) or "nothing" for names in required_lists)
            root["description"] = f"{root.get('description', '')} Give {alternatives}.".lstrip()
    return root


def _combine_variants(keyword: str, variants: dict[bytes, Any]) -> Any:
    first, *others = variants.values()
    return {"allOf" if keyword == "allOf" else "anyOf": [first, *others]} if others else first
