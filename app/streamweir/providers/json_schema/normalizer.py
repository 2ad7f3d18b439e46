"""Normalizes a JSON Schema of any draft, so that each dialect has few cases to handle.

After normalization every reference is `#` or `#/$defs/NAME`, a tuple has `prefixItems`, `nullable`
is a union, and an `allOf` of objects is one object.
"""

import re
import reprlib
from collections.abc import Callable
from typing import Any, Final
from urllib.parse import unquote

import msgspec

from streamweir.providers.json_schema.keywords import (
    KEYWORD_TYPES,
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    is_valid_value,
)
from streamweir.providers.json_schema.repair import SchemaRepairer
from streamweir.stream.wire import JsonObject

DEFS_PREFIX: Final = "#/$defs/"
UNION_KEYWORDS: Final = ("anyOf", "oneOf")
ANNOTATION_KEYWORDS: Final = frozenset(
    {"title", "description", "default", "examples", "deprecated"}
)

_DROPPED_KEYWORDS: Final = frozenset({"$schema", "$id", "$defs", "definitions", "nullable"})
_INVALID_NAME_CHARACTER: Final = re.compile(r"[^\w.-]")
_MAX_DEPTH: Final = 100
_MAX_POINTER_CHARS: Final = 200
_MAX_GROWTH_FACTOR: Final = 16
# Large schemas get a lower growth factor, which bounds the memory of one request.
_LARGE_SCHEMA_BYTES: Final = 32 * 1024
_LARGE_SCHEMA_GROWTH_FACTOR: Final = 4
_BYTES_PER_MERGED_ENTRY: Final = 2
_MIN_BYTES_PER_NODE: Final = 8


class UnsupportedSchemaError(Exception):
    """The message is a noun phrase that follows "a schema with" in the caller's error."""

    def __init__(self, reason: str, location: str = "") -> None:
        super().__init__(f"{reason} at {location[-_MAX_POINTER_CHARS:]}" if location else reason)


class ExpansionLimit:
    """Bounds the work relative to the input size, because inlining references multiplies it."""

    def __init__(self, schema_bytes: int) -> None:
        excess_bytes = max(0, schema_bytes - _LARGE_SCHEMA_BYTES)
        self._remaining_bytes = (
            1024
            + (schema_bytes - excess_bytes) * _MAX_GROWTH_FACTOR
            + excess_bytes * _LARGE_SCHEMA_GROWTH_FACTOR
        )
        self._remaining_nodes = 24 + schema_bytes // _MIN_BYTES_PER_NODE

    def charge_copies(self, part: Any, copy_count: int = 1) -> None:
        self.charge(byte_count=len(msgspec.json.encode(part)) * copy_count)

    def charge(self, *, node_count: int = 0, byte_count: int = 0) -> None:
        self._remaining_nodes -= node_count
        self._remaining_bytes -= byte_count
        if self._remaining_bytes < 0 or self._remaining_nodes < 0:
            raise UnsupportedSchemaError("references whose expansion exceeds the size limit")


def map_subschemas(
    node: JsonObject, transform: Callable[[Any, str], Any], location: str
) -> JsonObject:
    """Return a copy of `node` with `transform` applied to each direct subschema."""
    copy, location = dict(node), location[-_MAX_POINTER_CHARS:]
    for keyword, value in node.items():
        if keyword not in KEYWORD_TYPES:
            continue
        child_location = f"{location}/{keyword}"
        if keyword in SCHEMA_KEYWORDS:
            copy[keyword] = value if isinstance(value, bool) else transform(value, child_location)
        elif keyword in SCHEMA_LIST_KEYWORDS:
            copy[keyword] = [
                transform(child, f"{child_location}/{index}") for index, child in enumerate(value)
            ]
        elif keyword in SCHEMA_MAP_KEYWORDS:
            copy[keyword] = {
                name: transform(child, f"{child_location}/{name}") for name, child in value.items()
            }
    return copy


def intersect_schemas(
    parts: list[JsonObject], expansion_limit: ExpansionLimit
) -> JsonObject | None:
    """Merge `parts` into one equivalent schema. Returns None if a keyword's values conflict."""
    merged: JsonObject = {}
    schemas_by_property: dict[str, list[JsonObject]] = {}
    required: list[str] = []
    for part in parts:
        # Nested `allOf`s merge the same entries again at each level.
        entry_count = len(part) + len(part.get("required", ())) + len(part.get("properties", ()))
        expansion_limit.charge(byte_count=entry_count * _BYTES_PER_MERGED_ENTRY)
        required += part.get("required", ())
        for name, schema in part.get("properties", {}).items():
            schemas_by_property.setdefault(name, []).append(schema)
        for keyword, value in part.items():
            is_combinable = keyword in ANNOTATION_KEYWORDS or keyword in ("properties", "required")
            if merged.setdefault(keyword, value) != value and not is_combinable:
                return None
    properties = {
        name: intersect_schemas(schemas, expansion_limit) if len(schemas) > 1 else schemas[0]
        for name, schemas in schemas_by_property.items()
    }
    if None in properties.values():
        return None
    combined = {"properties": properties, "required": list(dict.fromkeys(required))}
    return merged | {keyword: value for keyword, value in combined.items() if keyword in merged}


class SchemaNormalizer:
    """Repairs `source` in place. See `SchemaRepairer` for `drop_invalid`."""

    def __init__(
        self, source: JsonObject, schema_bytes: int, *, drop_invalid: bool = False
    ) -> None:
        self._source, self._expansion_limit = source, ExpansionLimit(schema_bytes)
        self._repairer = SchemaRepairer(drop_invalid=drop_invalid)
        self._repairer.repair(source)
        # Each resolved pointer's target, and its encoded size in bytes.
        self._targets: dict[str, tuple[Any, int]] = {}
        # From each pointer in the source to its definition's name, and back.
        self._names: dict[str, str] = {}
        self._pointers: dict[str, str] = {}
        self._pending_pointers: list[str] = []
        self._depth = 0

    def normalize(self, *, inline_root_unions: bool = False) -> JsonObject:
        """`inline_root_unions` also inlines the references in a union at the root."""
        root = self._inline_reference(self._source, "#")
        for keyword in UNION_KEYWORDS if inline_root_unions else ():
            if keyword in root:
                root[keyword] = [self._inline_branch(branch) for branch in root[keyword]]
        definitions = {}
        # The list grows during iteration, so a chain of references needs no recursion.
        for pointer in self._pending_pointers:
            definitions[self._names[pointer]] = self._normalize_node(
                self._resolve_pointer(pointer), pointer
            )
        return root | {"$defs": definitions} if definitions else root

    def _inline_branch(self, node: JsonObject) -> JsonObject:
        pointer = self._pointers.get(node.get("$ref", "").removeprefix(DEFS_PREFIX))
        return self._inline_reference(self._resolve_pointer(pointer), pointer) if pointer else node

    def _inline_reference(self, node: Any, location: str) -> JsonObject:
        """Normalize `node`, replacing its own `$ref`, if any, with the reference's target."""
        visited_references: set[str] = set()
        for _ in range(_MAX_DEPTH):
            if not (isinstance(node, dict) and isinstance(node.get("$ref"), str)):
                return self._normalize_node(node, location)
            if node["$ref"] in visited_references:
                break
            visited_references.add(node["$ref"])
            target = self._resolve_pointer(node["$ref"])
            siblings = {keyword: value for keyword, value in node.items() if keyword != "$ref"}
            if not isinstance(
                target, dict
            ) or siblings.keys() - ANNOTATION_KEYWORDS - _DROPPED_KEYWORDS - {"type"}:
                return self._normalize_node(
                    siblings | {"allOf": [{"$ref": node["$ref"]}, {}]}, location
                )
            node = target | siblings
        raise UnsupportedSchemaError("a `$ref` cycle that contains no schema", location)

    def _normalize_node(self, source: Any, location: str) -> JsonObject:
        if isinstance(source, bool):
            return {} if source else {"not": {}}
        node = _upgrade_keywords(source, location)
        self._depth += 1
        self._expansion_limit.charge(node_count=1)
        if self._depth > _MAX_DEPTH:
            raise UnsupportedSchemaError(f"more than {_MAX_DEPTH} levels", location)
        parts = node.pop("allOf", [])
        node = map_subschemas(node, self._normalize_node, location)
        if "$ref" in node:
            node["$ref"] = self._register_definition(node["$ref"])
        if parts:
            # Older drafts annotate a reference with a one-part `allOf`. It may be recursive.
            is_single_part = len(parts) == 1 and node.keys() <= ANNOTATION_KEYWORDS
            normalize_part = self._normalize_node if is_single_part else self._inline_reference
            parts = [
                normalize_part(part, f"{location}/allOf/{index}")
                for index, part in enumerate(parts)
            ]
            node = intersect_schemas([node, *parts], self._expansion_limit) or node | {
                "allOf": parts
            }
        self._depth -= 1
        if "anyOf" in node:
            # zod writes `undefined` as a branch that nothing matches.
            node["anyOf"] = [child for child in node["anyOf"] if child != {"not": {}}] or node[
                "anyOf"
            ]
        return {"anyOf": [node, {"type": "null"}]} if source.get("nullable") is True else node

    def _register_definition(self, pointer: str) -> str:
        if pointer == "#":
            return pointer
        if pointer not in self._names:
            name = _INVALID_NAME_CHARACTER.sub("_", pointer.rpartition("/")[2])
            while not name or name in self._pointers:
                name += f"_{len(self._pointers)}"
            self._names[pointer], self._pointers[name] = name, pointer
            self._pending_pointers.append(pointer)
        return DEFS_PREFIX + self._names[pointer]

    def _resolve_pointer(self, pointer: str) -> Any:
        """Returns the target of `pointer`, and charges the budget for one copy of it."""
        if pointer not in self._targets:
            target = self._find_target(pointer)
            # A target under an unknown keyword, such as `components`, is not yet repaired.
            self._repairer.repair(target)
            self._targets[pointer] = target, len(msgspec.json.encode(target))
        target, byte_count = self._targets[pointer]
        self._expansion_limit.charge(node_count=1, byte_count=byte_count)
        return target

    def _find_target(self, pointer: str) -> Any:
        start, *segments = unquote(pointer).split("/")
        node: Any = self._source
        try:
            if start != "#":
                raise LookupError
            for segment in segments:
                key = segment.replace("~1", "/").replace("~0", "~")
                node = node[int(key)] if isinstance(node, list) else node[key]
        except (LookupError, TypeError, ValueError):
            raise UnsupportedSchemaError(
                f"an unresolvable `$ref`, {reprlib.repr(pointer)}"
            ) from None
        return node


def _upgrade_keywords(source: Any, location: str) -> JsonObject:
    if not isinstance(source, dict):
        raise UnsupportedSchemaError(
            "a subschema that is neither an object nor a boolean", location
        )
    node = {keyword: value for keyword, value in source.items() if keyword not in _DROPPED_KEYWORDS}
    if isinstance(node.get("items"), list):
        node["prefixItems"] = node.pop("items")
        if "additionalItems" in node:
            node["items"] = node["additionalItems"]
    # `additionalItems` has no effect unless `items` is a list.
    node.pop("additionalItems", None)
    for keyword, value in node.items():
        if keyword in KEYWORD_TYPES and not is_valid_value(keyword, value):
            raise UnsupportedSchemaError(f"a malformed `{keyword}`", location)
    return node
