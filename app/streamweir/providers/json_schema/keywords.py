"""The JSON Schema keywords of all drafts: their value types, and which ones hold subschemas."""

from collections.abc import Iterator, Mapping
from typing import Any, Final

from streamweir.stream.wire import JsonObject

TYPE_NAMES: Final = frozenset({"object", "array", "string", "number", "integer", "boolean", "null"})
SCHEMA_KEYWORDS: Final = frozenset(
    {"items", "additionalProperties", "propertyNames", "contains", "not", "if", "then", "else"}
    | {"additionalItems", "unevaluatedItems", "unevaluatedProperties", "contentSchema"}
)
SCHEMA_LIST_KEYWORDS: Final = frozenset({"allOf", "anyOf", "oneOf", "prefixItems"})
SCHEMA_MAP_KEYWORDS: Final = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
)
_COUNT_KEYWORDS: Final = frozenset(
    bound + subject
    for bound in ("min", "max")
    for subject in ("Length", "Items", "Contains", "Properties")
)
_NUMBER_KEYWORDS: Final = frozenset(
    {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
)
# These do not affect validation.
ANNOTATION_TYPES: Final[Mapping[str, tuple[type, ...]]] = {
    **dict.fromkeys(["title", "description", "$comment", "$schema", "$id"], (str,)),
    **dict.fromkeys(["contentEncoding", "contentMediaType"], (str,)),
    **dict.fromkeys(["deprecated", "readOnly", "writeOnly"], (bool,)),
    "examples": (list,),
}
# `const` and `default` are absent because they accept any value, including null.
KEYWORD_TYPES: Final[Mapping[str, tuple[type, ...]]] = {
    **ANNOTATION_TYPES,
    **dict.fromkeys(SCHEMA_KEYWORDS, (dict, bool)),
    **dict.fromkeys([*SCHEMA_LIST_KEYWORDS, "required", "enum"], (list,)),
    **dict.fromkeys([*SCHEMA_MAP_KEYWORDS, "dependencies", "dependentRequired"], (dict,)),
    **dict.fromkeys(_COUNT_KEYWORDS | _NUMBER_KEYWORDS, (int, float)),
    **dict.fromkeys(["$ref", "$anchor", "format", "pattern"], (str,)),
    **dict.fromkeys(["uniqueItems", "nullable"], (bool,)),
    "items": (dict, bool, list),
    "type": (str, list),
}
_CONTAINER_KEYWORDS: Final = (
    SCHEMA_KEYWORDS | SCHEMA_LIST_KEYWORDS | SCHEMA_MAP_KEYWORDS | {"dependencies"}
)


def is_valid_value(keyword: str, value: Any) -> bool:
    """Checks the value of a keyword in `KEYWORD_TYPES`, but not the subschemas inside it."""
    if type(value) not in KEYWORD_TYPES[keyword]:
        return False
    if keyword == "type":
        if type(value) is str:
            return value in TYPE_NAMES
        return all(type(name) is str and name in TYPE_NAMES for name in value)
    if keyword in _COUNT_KEYWORDS:
        return bool(value >= 0 and value % 1 == 0)
    return bool(keyword != "multipleOf" or value > 0)


def iter_subschemas(node: JsonObject) -> Iterator[Any]:
    """Yields the values directly inside `node` that are in a subschema position."""
    for keyword, value in node.items():
        if keyword not in _CONTAINER_KEYWORDS:
            continue
        if type(value) is list:
            yield from value
        elif keyword in SCHEMA_KEYWORDS:
            yield value
        elif type(value) is dict:
            yield from value.values()
