"""The size of a request's JSON, checked against the limits, and the memory that it will take."""

import sys
from dataclasses import dataclass
from typing import Any, Final, Protocol

from streamweir.common.errors import GatewayError
from streamweir.stream.wire import JsonObject

# Measured on CPython 3.11. An object may become a model and part of the provider's body too.
_BYTES_PER_OBJECT: Final = 600
_BYTES_PER_VALUE: Final = 50
EXAMPLE_BODY: Final = '{"model": "demo/echo", "prompt": "Hello"}'
_LIMIT_BY_LIST_FIELD: Final = {"messages": "messages", "input": "messages", "tools": "tools"}


class JsonLimits(Protocol):
    """The fields of the `[limits]` settings that apply to a JSON document."""

    @property
    def json_depth(self) -> int: ...
    @property
    def json_values(self) -> int: ...
    @property
    def json_objects(self) -> int: ...
    @property
    def json_items(self) -> int: ...
    @property
    def messages(self) -> int: ...
    @property
    def tools(self) -> int: ...


class _NoLimits:
    json_depth = json_values = json_objects = json_items = messages = tools = sys.maxsize


NO_LIMITS: Final[JsonLimits] = _NoLimits()


class ValueQuotaExceeded(Exception):
    """The body has more values than `JsonSize.value_quota`."""


@dataclass(slots=True)
class JsonSize:
    limits: JsonLimits
    value_count: int = 0
    object_count: int = 0
    # The memory of the parsed strings. One emoji makes each character of its string take 4 bytes.
    string_bytes: int = 0
    # Stops a measurement that runs on the event loop early.
    value_quota: int = sys.maxsize

    def estimate_memory(self) -> int:
        containers = self.object_count * _BYTES_PER_OBJECT + self.value_count * _BYTES_PER_VALUE
        return containers + self.string_bytes

    def add(self, values: int, objects: int = 0) -> None:
        self.value_count += values
        self.object_count += objects
        if self.value_count > self.value_quota:
            raise ValueQuotaExceeded
        if self.object_count > self.limits.json_objects:
            raise self._build_error("The body has more than {} JSON objects", "json_objects")
        if self.value_count > self.limits.json_values:
            raise self._build_error("The body has more than {} JSON values", "json_values")

    def check_length(self, length: int, depth: int, is_array: bool) -> None:
        """For a container with more than `json_items` items, which only a conversation may have."""
        if not (is_array and depth == 2 and self.limits.messages > self.limits.json_items):
            raise self._build_error("An array or object has more than {} items", "json_items")
        if length > self.limits.messages:
            raise self._build_error("A top-level array has more than {} items", "messages")

    def add_parsed(self, value: Any) -> None:
        """Measures a parsed document. Raises `RecursionError` past `json_depth`."""
        level, depth = [value], 0
        value_count = object_count = string_bytes = 0
        while level:
            depth += 1
            value_count += len(level)
            if value_count > self.value_quota:
                raise ValueQuotaExceeded
            parents, level = level, []
            for item in parents:
                if type(item) is str:
                    # An encoder attaches a UTF-8 copy to a string that is not ASCII.
                    string_bytes += len(item) if item.isascii() else len(item) + item.__sizeof__()
                elif type(item) is dict:
                    object_count += 1
                    level += item.values()
                elif type(item) is list:
                    level += item
            if depth > self.limits.json_depth or len(level) > self.limits.json_items:
                self._check_containers(parents, depth)
        self.string_bytes += string_bytes
        self.add(value_count, object_count)

    def _check_containers(self, values: list[Any], depth: int) -> None:
        for value in values:
            if type(value) not in (dict, list):
                continue
            if depth > self.limits.json_depth:
                raise RecursionError
            if len(value) > self.limits.json_items:
                self.check_length(len(value), depth, type(value) is list)

    def _build_error(self, template: str, setting: str) -> GatewayError:
        message = template.format(getattr(self.limits, setting))
        return GatewayError("too_large", f"{message} (limits.{setting}).")


def check_body(value: Any, size: JsonSize) -> JsonObject:
    """Adds a parsed request body to `size`, and raises if it exceeds a limit."""
    if not isinstance(value, dict):
        raise GatewayError(
            "invalid_request", f"The body must be an object, such as {EXAMPLE_BODY}."
        )
    for name, setting in _LIMIT_BY_LIST_FIELD.items():
        items = value.get(name)
        if isinstance(items, list) and len(items) > (max_count := getattr(size.limits, setting)):
            message = f"`{name}` has {len(items)} items, and the limit is {max_count}"
            raise GatewayError("too_large", f"{message} (limits.{setting}).")
    size.add_parsed(value)
    return value
