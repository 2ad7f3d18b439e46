"""Repairs the invalid keyword values that schema generators and MCP servers commonly emit."""

import math
from collections.abc import Callable, Iterator
from typing import Any, Final

from streamweir.providers.json_schema.keywords import (
    ANNOTATION_TYPES,
    KEYWORD_TYPES,
    SCHEMA_KEYWORDS,
    SCHEMA_LIST_KEYWORDS,
    SCHEMA_MAP_KEYWORDS,
    TYPE_NAMES,
    is_valid_value,
    iter_subschemas,
)
from streamweir.stream.wire import JsonObject

_TYPE_ALIASES: Final = {
    **{name: name for name in TYPE_NAMES},
    **{"str": "string", "int": "integer", "float": "number", "bool": "boolean"},
    **{"list": "array", "dict": "object", "none": "null"},
}
_EXCLUSIVE_BOUNDS: Final = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_STRING_KEYWORDS: Final = {name for name, types in KEYWORD_TYPES.items() if types == (str,)}
_MAX_NUMBER_CHARS: Final = 32
# Returned in place of a value when the keyword is equivalent to an absent one.
_ABSENT: Final = object()


def walk_schemas(root: Any, visited_ids: set[int] | None = None) -> Iterator[JsonObject]:
    """Yields each schema object once, before its subschemas, so the caller may modify it."""
    visited_ids = set() if visited_ids is None else visited_ids
    stack = [root]
    while stack:
        node = stack.pop()
        if type(node) is dict and id(node) not in visited_ids:
            visited_ids.add(id(node))
            yield node
            stack += iter_subschemas(node)


class SchemaRepairer:
    """With `drop_invalid`, a value that has no unambiguous repair is removed instead of kept."""

    def __init__(self, *, drop_invalid: bool) -> None:
        self._drop_invalid = drop_invalid
        self._visited_ids: set[int] = set()

    def repair(self, root: Any) -> None:
        """Modifies `root` in place. Subschemas that were already repaired are skipped."""
        for node in walk_schemas(root, self._visited_ids):
            for keyword, value in list(node.items()):
                if type(value) is str and (
                    keyword in _STRING_KEYWORDS or (keyword == "type" and value in TYPE_NAMES)
                ):
                    continue
                if keyword in KEYWORD_TYPES and keyword in node:
                    self._repair_keyword(node, keyword)
            if "properties" in node:
                _hoist_required_flags(node)

    def _repair_keyword(self, node: JsonObject, keyword: str) -> None:
        value = node[keyword]
        if keyword in _EXCLUSIVE_BOUNDS and type(value) is bool:
            # Draft 4 writes the bound in `minimum` or `maximum`, and a flag here.
            value = node.pop(_EXCLUSIVE_BOUNDS[keyword], None) if value else None
        if keyword == "properties" and value in (None, []):
            value = {} if node.get("type") == "object" else None
        value = _ABSENT if value is None else self._repair_value(keyword, value)
        may_drop = self._drop_invalid or keyword in ANNOTATION_TYPES
        if value is _ABSENT or (may_drop and not is_valid_value(keyword, value)):
            del node[keyword]
        else:
            node[keyword] = value

    def _repair_value(self, keyword: str, value: Any) -> Any:
        if repair := _VALUE_REPAIRS.get(keyword):
            return repair(value)
        if keyword in SCHEMA_MAP_KEYWORDS and type(value) is dict:
            return {name: self._repair_subschema(child) for name, child in value.items()}
        if keyword in SCHEMA_MAP_KEYWORDS or keyword in SCHEMA_LIST_KEYWORDS:
            if type(value) is list and not value:
                return _ABSENT
        elif keyword == "items" and value == []:
            return {}
        if type(value) is list and (keyword in SCHEMA_LIST_KEYWORDS or keyword == "items"):
            return [self._repair_subschema(child) for child in value]
        if type(value) is str:
            return _parse_scalar(keyword, value)
        return value

    def _repair_subschema(self, child: Any) -> Any:
        if type(child) in (dict, bool):
            return child
        if type(child) is str and child.lower() in _TYPE_ALIASES:
            return {"type": child}
        return {} if self._drop_invalid or child in (None, []) else child


def _repair_required(value: Any) -> Any:
    if type(value) is list:
        return list(dict.fromkeys(name for name in value if type(name) is str))
    if type(value) is str and value not in ("", "true", "false"):
        return [value]
    # A draft 3 flag has already been hoisted into the parent.
    return _ABSENT if type(value) in (bool, str) or not value else value


def _repair_type(value: Any) -> Any:
    if type(value) is str:
        return _TYPE_ALIASES.get(value.lower(), value)
    if type(value) is list and all(name is None or type(name) is str for name in value):
        return list(dict.fromkeys(_repair_type(name or "null") for name in value)) or _ABSENT
    return value


_VALUE_REPAIRS: Final[dict[str, Callable[[Any], Any]]] = {
    "required": _repair_required,
    "type": _repair_type,
}


def _parse_scalar(keyword: str, text: str) -> Any:
    """Converts `text` to the boolean, number or subschema that `keyword` expects, if it is one."""
    expected_types = KEYWORD_TYPES[keyword]
    if bool in expected_types and text in ("true", "false"):
        return text == "true"
    if keyword in SCHEMA_KEYWORDS and text.lower() in _TYPE_ALIASES:
        return {"type": text}
    if int in expected_types and len(text) <= _MAX_NUMBER_CHARS:
        for number_type in (int, float):
            try:
                number = number_type(text)
            except ValueError:
                continue
            return number if math.isfinite(number) else text
    return text


def _hoist_required_flags(node: JsonObject) -> None:
    """Draft 3 writes `required: true` on a property instead of listing it in the parent."""
    properties, required = node["properties"], node.get("required", [])
    if type(properties) is dict and type(required) is list:
        names = [
            name
            for name, child in properties.items()
            if type(child) is dict and child.get("required") is True
        ]
        if names:
            node["required"] = list(dict.fromkeys(required + names))
