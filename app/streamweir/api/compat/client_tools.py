"""Schema builders for vendor-defined tools that the client runs, which others see as functions."""

from typing import Final, NamedTuple

from streamweir.stream.wire import JsonObject

INTEGER: Final[JsonObject] = {"type": "integer"}
STRING: Final[JsonObject] = {"type": "string"}


class FunctionDefinition(NamedTuple):
    description: str
    parameters: JsonObject


def build_object_schema(*required: str, **properties: JsonObject) -> JsonObject:
    return {"type": "object", "properties": properties, "required": list(required)}


def build_array_schema(items: JsonObject, description: str) -> JsonObject:
    return {"type": "array", "items": items, "description": description}


def build_enum_schema(values: str) -> JsonObject:
    """`values` are separated by white space."""
    return {"type": "string", "enum": values.split()}


def describe_schema(schema: JsonObject, description: str) -> JsonObject:
    return {**schema, "description": description}
