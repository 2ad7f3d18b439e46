"""The wire types as named JSON Schemas."""

from collections.abc import Iterable, Mapping
from typing import Any, Final

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

from streamweir.stream import agent_events, chunks, errors, events, messages, request, sessions
from streamweir.stream.wire import JsonObject, WireModel

# Pydantic names only classes, so each occurrence of these unions is replaced with a reference.
_NAMED_UNIONS: Final[Mapping[str, Any]] = {
    "AgentEvent": agent_events.AgentEvent,
    "AssistantBlock": messages.AssistantBlock,
    "BlockEvent": agent_events.BlockEvent,
    "ChunkBlock": chunks.ChunkBlock,
    "ErrorCode": errors.ErrorCode,
    "Event": events.Event,
    "FinishReason": chunks.FinishReason,
    "InputBlock": messages.InputBlock,
    "Message": messages.Message,
    "ProviderToolType": request.ProviderToolType,
    "Reasoning": request.Reasoning,
    "Recovery": request.Recovery,
    "RunStatus": sessions.RunStatus,
    "StopReason": messages.StopReason,
    "StreamChunk": chunks.StreamChunk,
    "StreamFormat": request.StreamFormat,
}
_REFERENCE_TEMPLATE: Final = "#/components/schemas/{model}"
_DISCRIMINATOR_FIELDS: Final = ("type", "role")


class _UntitledSchemaGenerator(GenerateJsonSchema):
    """Omits field titles, for each of which a client generator would declare a type."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def get_schema_name(wire_type: Any) -> str:
    names = (name for name, alias in _NAMED_UNIONS.items() if alias == wire_type)
    return next(names, None) or wire_type.__name__


class SchemaReference(dict[str, Any]):
    """A `$ref` object that retains its type, so that the document can include the schema."""

    def __init__(self, wire_type: Any) -> None:
        super().__init__({"$ref": _REFERENCE_TEMPLATE.format(model=get_schema_name(wire_type))})
        self.wire_type = wire_type


class QueryFieldParameter(dict[str, Any]):
    """A query parameter with the schema of a field, which is generated only for the document."""

    def __init__(self, model: type[WireModel], name: str) -> None:
        super().__init__({"name": name, "in": "query"})
        self.model = model


def build_field_schemas(model: type[WireModel]) -> dict[str, JsonObject]:
    """Returns the schema of each field of the request type `model`."""
    schema = model.model_json_schema(
        ref_template=_REFERENCE_TEMPLATE, schema_generator=_UntitledSchemaGenerator
    )
    _set_required_fields(schema, is_request=True, allows_null=False)
    return dict(schema["properties"])


def build_named_schemas(
    request_types: Iterable[Any], response_types: Iterable[Any]
) -> dict[str, JsonObject]:
    """Returns a single schema for each type and each nested type, for both directions."""
    union_schemas, _ = _generate_schemas(_NAMED_UNIONS.values(), "validation")
    _, inputs = _generate_schemas(request_types, "validation")
    _, outputs = _generate_schemas(response_types, "serialization")
    # A client only sends back a `Usage` that it received, so the response schema applies.
    del inputs["Usage"]
    schemas = outputs | inputs
    for name, schema in schemas.items():
        _set_required_fields(schema, is_request=name in inputs, allows_null=name == "PatchSession")
        if name in outputs:
            # Later versions add fields, which must not break a generated client.
            del schema["additionalProperties"]
    named = dict(zip(_NAMED_UNIONS, union_schemas, strict=True))
    return dict(sorted((_replace_unions_with_references(schemas, named) | named).items()))


def _generate_schemas(
    types: Iterable[Any], mode: JsonSchemaMode
) -> tuple[list[JsonObject], dict[str, JsonObject]]:
    """Returns the schemas of `types`, and the definitions that they reference."""
    schemas, definitions = TypeAdapter.json_schemas(
        [(index, mode, TypeAdapter(wire_type)) for index, wire_type in enumerate(types)],
        ref_template=_REFERENCE_TEMPLATE,
        schema_generator=_UntitledSchemaGenerator,
    )
    return list(schemas.values()), definitions["$defs"]


def _set_required_fields(schema: JsonObject, *, is_request: bool, allows_null: bool) -> None:
    """A field that defaults to None is omitted. A response always has the other defaults."""
    required = []
    for name, field in schema["properties"].items():
        if field.get("default", ...) is None:
            del field["default"]
            if not allows_null:
                remove_null_type(field)
        elif not is_request or name in _DISCRIMINATOR_FIELDS or name in schema.get("required", ()):
            field.pop("default", None)
            required.append(name)
    if required:
        schema["required"] = required


def remove_null_type(field: JsonObject) -> None:
    choices = [choice for choice in field.pop("anyOf") if choice != {"type": "null"}]
    field.update(choices[0] if len(choices) == 1 else {"anyOf": choices})


def _replace_unions_with_references(node: Any, named: Mapping[str, JsonObject]) -> Any:
    if isinstance(node, list):
        return [_replace_unions_with_references(item, named) for item in node]
    if not isinstance(node, dict):
        return node
    for name, schema in named.items():
        if schema.items() <= node.items():
            siblings = {key: value for key, value in node.items() if key not in schema}
            return {"$ref": _REFERENCE_TEMPLATE.format(model=name), **siblings}
    return {key: _replace_unions_with_references(value, named) for key, value in node.items()}
