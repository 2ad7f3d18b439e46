"""The subset of JSON Schema that each provider can enforce.

An unsupported value constraint moves into the description, with a warning. An unsupported structure
is an error, because the response might not parse into the caller's type.
"""

import re
from collections.abc import Mapping
from graphlib import CycleError, TopologicalSorter
from typing import Any, Final, Literal, NamedTuple

from streamweir.providers.json_schema.cycles import make_cycles_optional
from streamweir.providers.json_schema.normalizer import (
    DEFS_PREFIX,
    ExpansionLimit,
    UnsupportedSchemaError,
    intersect_schemas,
    map_subschemas,
)
from streamweir.providers.json_schema.patterns import append_description, is_portable_pattern
from streamweir.stream.wire import JsonObject


def _parse_word_set(text: str) -> frozenset[str]:
    return frozenset(text.split())


_COMMON_KEYWORDS: Final = _parse_word_set(
    "type title description enum anyOf $ref properties required additionalProperties items format"
)
_COMMON_FORMATS: Final = _parse_word_set(
    "date-time time date duration email hostname ipv4 ipv6 uuid"
)
_CONSTRAINT_KEYWORDS: Final = _parse_word_set("""
    minimum maximum exclusiveMinimum exclusiveMaximum multipleOf minLength maxLength pattern format
    minItems maxItems uniqueItems contains minContains maxContains prefixItems minProperties
    maxProperties propertyNames dependentRequired enum
""")
_UNSUPPORTED_KEYWORDS: Final = _parse_word_set(
    "allOf not if dependentSchemas patternProperties $dynamicRef"
)
_JSON_TYPES: Final[Mapping[type, str]] = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    type(None): "null",
}
# Look-arounds, back-references and word boundaries.
_NON_REGULAR_TOKENS: Final = _parse_word_set(r"(?= (?! (?<= (?<! \b \B \1 \2 \3 \4 \5 \6 \7 \8 \9")
# Consumes each escape, so that an escaped backslash or parenthesis is read as a literal.
_ESCAPE_OR_GROUP: Final = re.compile(r"\\.|\(\?<?[=!]")
# zod adds these bounds to every integer schema.
_SAFE_INTEGER_BOUNDS: Final = (("minimum", 1 - 2**53), ("maximum", 2**53 - 1))


class _Dialect(NamedTuple):
    keywords: frozenset[str]
    # None allows any format.
    formats: frozenset[str] | None = None
    # Whether every value needs a type and every object a fixed set of properties.
    requires_closed_objects: bool = True
    requires_all_properties: bool = False
    requires_object_root: bool = False
    recursion: Literal["any", "optional", "none"] = "any"
    max_min_items: float = float("inf")
    enum_types: tuple[type, ...] = tuple(_JSON_TYPES)


_DIALECTS: Final = {
    "anthropic": _Dialect(
        _COMMON_KEYWORDS | _parse_word_set("const default pattern minItems"),
        _COMMON_FORMATS | {"uri"},
        recursion="none",
        max_min_items=1,
    ),
    "openai": _Dialect(
        _COMMON_KEYWORDS
        | _parse_word_set("const pattern minItems maxItems multipleOf")
        | _parse_word_set("minimum maximum exclusiveMinimum exclusiveMaximum"),
        _COMMON_FORMATS,
        requires_all_properties=True,
        requires_object_root=True,
    ),
    "gemini": _Dialect(
        _COMMON_KEYWORDS
        | _parse_word_set("prefixItems minItems maxItems minimum maximum propertyOrdering"),
        requires_closed_objects=False,
        recursion="optional",
        enum_types=(str, int, float),
    ),
}


def get_schema_types(node: JsonObject) -> list[str]:
    type_names = node.get("type", [])
    return [type_names] if isinstance(type_names, str) else list(type_names)


def adapt_to_gemini(node: JsonObject) -> JsonObject:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    return _isolate_reference(node)


def _isolate_reference(node: JsonObject) -> JsonObject:
    """`$ref` must have no sibling keywords, so wrap it in a single-branch `anyOf`."""
    if "$ref" in node and len(node) > 1 and "anyOf" not in node:
        node["anyOf"] = [{"$ref": node.pop("$ref")}]
    return node


class StrictSchemaConverter:
    """Converts one normalized schema to a strict dialect."""

    def __init__(self, dialect: str, byte_count: int) -> None:
        self._dialect, self._expansion_limit = _DIALECTS[dialect], ExpansionLimit(byte_count)
        self._unenforced_keywords: set[str] = set()
        self._made_required = False
        self._made_optional: list[str] = []
        self._references: dict[str, set[str]] = {}
        self._current_pointer = "#"

    def convert(self, root: JsonObject) -> tuple[JsonObject, tuple[str, ...]]:
        definitions = root.pop("$defs", {})
        converted = self._convert_node(root, "#")
        if self._dialect.requires_object_root and converted.get("type") != "object":
            raise UnsupportedSchemaError("a root that is not a single object")
        for name, definition in definitions.items():
            self._current_pointer = DEFS_PREFIX + name
            converted.setdefault("$defs", {})[name] = self._convert_node(
                definition, self._current_pointer
            )
        if self._dialect.recursion == "optional":
            self._made_optional = make_cycles_optional(converted)
        elif self._dialect.recursion == "none":
            try:
                TopologicalSorter(self._references).prepare()
            except CycleError as error:
                raise UnsupportedSchemaError("recursion", error.args[1][0]) from None
        return converted, self._list_warnings()

    def _list_warnings(self) -> tuple[str, ...]:
        warnings = []
        if self._unenforced_keywords:
            keywords = ", ".join(sorted(self._unenforced_keywords))
            warnings.append(f"these are described to the model but not enforced: {keywords}")
        if self._made_required:
            warnings.append("optional properties became required")
        if self._made_optional:
            names = ", ".join(self._made_optional)[:200]
            warnings.append(f"these properties are recursive, and became optional: {names}")
        return tuple(warnings)

    def _convert_node(self, source: JsonObject, pointer: str) -> JsonObject:
        self._expansion_limit.charge(node_count=1)
        if unsupported := _UNSUPPORTED_KEYWORDS & source.keys():
            raise UnsupportedSchemaError(f"`{min(unsupported)}`", pointer)
        node = _normalize_union(dict(source), pointer, self._expansion_limit)
        if "$ref" in node:
            self._references.setdefault(self._current_pointer, set()).add(node["$ref"])
        if self._dialect.requires_closed_objects:
            self._close_schema(node, pointer)
        else:
            node = adapt_to_gemini(node)
        node = map_subschemas(self._filter_keywords(node), self._convert_node, pointer)
        return _isolate_reference(node)

    def _close_schema(self, node: JsonObject, pointer: str) -> None:
        if "$ref" in node or "anyOf" in node:
            if node.keys() & {"properties", "required", "items"}:
                raise UnsupportedSchemaError(
                    "a `$ref` or `anyOf` with structural sibling keywords", pointer
                )
            node.pop("type", None)
            return
        if "type" not in node:
            node["type"] = _infer_type(node, pointer)
        if "object" in get_schema_types(node):
            self._close_object(node, pointer)
        if "array" in get_schema_types(node):
            members = [*node.get("prefixItems", ()), node.get("items")]
            members = [member for member in members if isinstance(member, dict)]
            if not members:
                raise UnsupportedSchemaError("an array whose items have no type", pointer)
            node["items"] = members[0] if len(members) == 1 else {"anyOf": members}

    def _close_object(self, node: JsonObject, pointer: str) -> None:
        additional_properties = node.get("additionalProperties", "properties" not in node)
        properties = node.setdefault("properties", {})
        # Closing a free-form object would allow only `{}`, or drop part of the response.
        if additional_properties is not False and (
            not properties or (additional_properties and additional_properties is not True)
        ):
            raise UnsupportedSchemaError("an object with free-form keys", pointer)
        required = set(node.get("required", ()))
        if required - properties.keys():
            raise UnsupportedSchemaError("a required property that is not in `properties`", pointer)
        node["additionalProperties"] = False
        if self._dialect.requires_all_properties:
            # Optional properties become required. Making them nullable would allow values that the
            # caller's schema forbids.
            self._made_required |= any(
                name not in required and not _allows_null(schema)
                for name, schema in properties.items()
            )
            node["required"] = list(properties)

    def _filter_keywords(self, node: JsonObject) -> JsonObject:
        kept, described = {}, {}
        for keyword, value in node.items():
            if (keyword, value) in _SAFE_INTEGER_BOUNDS:
                continue
            if self._is_supported(keyword, value):
                kept[keyword] = value
            elif keyword in _CONSTRAINT_KEYWORDS:
                described[keyword] = value
                self._unenforced_keywords.add(keyword)
            elif keyword in ("default", "examples") and value is not None:
                described[keyword] = value
        if described:
            # Tuple members are both described and kept, so each enclosing tuple copies them.
            self._expansion_limit.charge_copies(described)
            append_description(kept, described)
        return kept

    def _is_supported(self, keyword: str, value: Any) -> bool:
        dialect = self._dialect
        if keyword not in dialect.keywords:
            return False
        if keyword == "format":
            return dialect.formats is None or value in dialect.formats
        if keyword == "pattern":
            return _NON_REGULAR_TOKENS.isdisjoint(_ESCAPE_OR_GROUP.findall(value)) and (
                is_portable_pattern(value)
            )
        if keyword == "enum":
            return all(type(member) in dialect.enum_types for member in value)
        if keyword == "minItems":
            return isinstance(value, int) and value <= dialect.max_min_items
        return True


def _normalize_union(node: JsonObject, pointer: str, expansion_limit: ExpansionLimit) -> JsonObject:
    """Replace `oneOf` with `anyOf`, and move structural sibling keywords into each branch."""
    if "oneOf" in node:
        if "anyOf" in node:
            raise UnsupportedSchemaError("both `oneOf` and `anyOf`", pointer)
        node["anyOf"] = node.pop("oneOf")
    if "anyOf" not in node:
        return node
    structural_keywords = ("type", "properties", "required", "additionalProperties", "items")
    if shared := {keyword: node.pop(keyword) for keyword in structural_keywords if keyword in node}:
        expansion_limit.charge_copies(shared, len(node["anyOf"]))
        branches = [
            intersect_schemas([branch, shared], expansion_limit) for branch in node["anyOf"]
        ]
        if None in branches:
            raise UnsupportedSchemaError(
                "a union whose branches conflict with its sibling keywords", pointer
            )
        node["anyOf"] = branches
    return node


def _infer_type(node: JsonObject, pointer: str) -> str | list[str]:
    if "properties" in node:
        return "object"
    if "items" in node or "prefixItems" in node:
        return "array"
    values = [node["const"]] if "const" in node else node.get("enum", [])
    types = list(dict.fromkeys(_JSON_TYPES.get(type(value), "") for value in values))
    if not types or "" in types:
        raise UnsupportedSchemaError("a value of any type", pointer)
    return types if len(types) > 1 else types[0]


def _allows_null(node: JsonObject) -> bool:
    return any("null" in get_schema_types(member) for member in [node, *node.get("anyOf", ())])
