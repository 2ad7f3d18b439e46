"""Normalizes the alternative spellings that Google's APIs accept in JSON."""

import re
from itertools import chain
from operator import itemgetter
from typing import Any, Final

from streamweir.stream.wire import JsonObject

_SNAKE_CASE_BOUNDARY: Final = re.compile(r"(?<=[a-z0-9])_([a-z])")
# The keys within these fields are the client's own.
_OPAQUE_FIELDS: Final = frozenset(
    {
        "args", "labels", "parameters", "parametersJsonSchema", "partMetadata", "response",
        "responseJsonSchema", "responseSchema", "schema",
    }
)  # fmt: skip
# A single item may replace each of these lists.
_LIST_FIELDS: Final = frozenset(
    {"contents", "functionDeclarations", "parts", "responseModalities", "stopSequences", "tools"}
)
# A part with only these keys needs no normalization, apart from a function response's media.
_COMMON_PART_FIELDS: Final = frozenset(
    {"text", "thought", "thoughtSignature", "functionCall", "functionResponse"}
)
_INT64_KEYWORDS: Final = frozenset(
    {"minItems", "maxItems", "minLength", "maxLength", "minProperties", "maxProperties"}
)


def convert_to_camel_case(name: str) -> str:
    return _SNAKE_CASE_BOUNDARY.sub(lambda match: match[1].upper(), name) if "_" in name else name


def normalize_request(values: JsonObject) -> JsonObject:
    """Returns a copy with camelCase names. A long history is usually shared instead of copied."""
    contents = values.get("contents")
    if not _has_only_common_parts(contents):
        return dict(normalize_value(values))
    return {**normalize_value({**values, "contents": None}), "contents": contents}


def normalize_value(value: Any) -> Any:
    if type(value) is list:
        return list(map(normalize_value, value))
    if type(value) is not dict:
        return value
    normalized = {}
    for key, item in value.items():
        name = convert_to_camel_case(key)
        if name in _LIST_FIELDS and type(item) in (dict, str):
            item = [item]
        is_final = type(item) is str or name in _OPAQUE_FIELDS
        normalized[name] = item if is_final else normalize_value(item)
    return normalized


def _has_only_common_parts(contents: Any) -> bool:
    try:
        parts = chain.from_iterable(map(itemgetter("parts"), contents))
        return type(contents) is list and _COMMON_PART_FIELDS.issuperset(chain.from_iterable(parts))
    except (TypeError, KeyError):
        return False


def convert_schema(schema: Any) -> Any:
    """Converts Gemini's `Schema`, a subset of OpenAPI with upper-case types, to JSON Schema."""
    if type(schema) is not dict:
        return schema
    converted: JsonObject = {}
    for key, value in schema.items():
        match convert_to_camel_case(key), value:
            case ("nullable" | "propertyOrdering", _) | ("type", "TYPE_UNSPECIFIED"):
                pass
            case "type", str():
                converted["type"] = value.lower()
            case ("properties" | "defs" | "$defs") as name, dict():
                children = {label: convert_schema(child) for label, child in value.items()}
                converted["properties" if name == "properties" else "$defs"] = children
            case ("items" | "additionalProperties") as name, _:
                converted[name] = convert_schema(value)
            case "anyOf", list():
                converted["anyOf"] = list(map(convert_schema, value))
            case "ref", str():
                converted["$ref"] = value.replace("#/defs/", "#/$defs/")
            case "example", _:
                converted["examples"] = [value]
            case name, str() if name in _INT64_KEYWORDS and value.isdecimal() and len(value) < 19:
                converted[name] = int(value)
            case name, _:
                converted[name] = value
    if schema.get("nullable") is not True:
        return converted
    if isinstance(converted.get("type"), str) and "enum" not in converted:
        return converted | {"type": [converted["type"], "null"]}
    return {"anyOf": [converted, {"type": "null"}]}
