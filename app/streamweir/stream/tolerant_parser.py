"""A forward-compatible parser for the JSON of a gateway that may be newer than this library."""

from bisect import bisect_left
from collections.abc import Mapping
from copy import copy
from functools import cached_property
from typing import Any, Generic, TypeVar

from pydantic import TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, core_schema, from_json

T = TypeVar("T")


class TolerantParser(Generic[T]):
    """Skips unknown types and fields, and preserves an unknown code, reason or status."""

    def __init__(self, annotation: Any) -> None:
        self._strict_adapter = TypeAdapter[T](annotation)

    def parse(self, data: str | bytes | Mapping[str, Any]) -> T | None:
        """Returns None for an unknown type. Raises `ValueError` for any other invalid `data`."""
        try:
            return _parse_known_parts(self._strict_adapter, data)
        except ValidationError:
            return _parse_known_parts(self._lenient_adapter, data)

    @cached_property
    def _lenient_adapter(self) -> TypeAdapter[T]:
        lenient = copy(self._strict_adapter)
        schema = _widen_literals(lenient.core_schema)
        lenient.validator = SchemaValidator(schema, {"validate_by_name": True})
        return lenient


def _parse_known_parts(adapter: TypeAdapter[T], data: str | bytes | Mapping[str, Any]) -> T | None:
    """Parses `data` without its unknown fields and list items.

    Returns None if the type of `data` itself, or of a required field, is unknown.
    """
    try:
        if isinstance(data, (str, bytes)):
            return adapter.validate_json(data, extra="ignore")
        return adapter.validate_python(data, extra="ignore")
    except ValidationError as error:
        issues = error.errors()
        unknown = [issue["input"] for issue in issues if issue["type"] == "union_tag_invalid"]
        if not unknown:
            raise
    value = from_json(data) if isinstance(data, (str, bytes)) else data
    filtered = _remove_list_items(unknown, value)
    return None if filtered == value else _parse_known_parts(adapter, filtered)


def _remove_list_items(items: list[Any], value: Any) -> Any:
    if isinstance(value, list):
        return [_remove_list_items(items, item) for item in value if item not in items]
    if isinstance(value, Mapping):
        fields = {name: _remove_list_items(items, field) for name, field in value.items()}
        if value.get("role") == "assistant" and isinstance(content := value.get("content"), list):
            kept_indexes = [index for index, block in enumerate(content) if block not in items]
            for positions in (fields.get("citations"), fields.get("joins")):
                for position in positions if isinstance(positions, list) else ():
                    _reindex_position(position, kept_indexes)
        return fields
    return value


def _reindex_position(position: Any, kept_indexes: list[int]) -> None:
    """Keeps a citation or join pointing at its block after unknown blocks are removed."""
    if isinstance(position, dict) and isinstance(index := position.get("contentIndex"), int):
        position["contentIndex"] = bisect_left(kept_indexes, index)


def _widen_literals(schema: Any) -> Any:
    """Copies a core schema, replacing each literal that has several values with `str`."""
    match schema:
        case {"type": "literal", "expected": [_, _, *_]}:
            return core_schema.str_schema()
        case {"type": "model", "cls": model, "schema": fields}:
            # A `model` schema would reuse the class's validator, which has the strict literals.
            return core_schema.no_info_after_validator_function(
                lambda validated: model.model_construct(validated[2], **validated[0]),
                _widen_literals(fields),
                ref=schema.get("ref"),
            )
        case dict():
            return {name: _widen_literals(part) for name, part in schema.items()}
        case list():
            return [_widen_literals(part) for part in schema]
        case _:
            return schema
