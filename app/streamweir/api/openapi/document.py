"""Runs FastAPI's OpenAPI generator, then adds named unions, shared errors and examples."""

from collections.abc import Iterator, Sequence
from typing import Any, Final

from fastapi.openapi.utils import get_openapi
from fastapi.routing import APIRoute

from streamweir import __version__
from streamweir.api.openapi import (
    ERROR_RESPONSES,
    KEY_REQUIRED,
    SECURITY_SCHEMES,
    describe_error_response,
    examples,
)
from streamweir.api.openapi.schemas import (
    QueryFieldParameter,
    SchemaReference,
    build_field_schemas,
    build_named_schemas,
    get_schema_name,
    remove_null_type,
)
from streamweir.stream.responses import ErrorBody
from streamweir.stream.wire import JsonObject

_INTRODUCTION: Final = """\
One request format for every model, and one set of server-sent events for every response.

- A frame has an `id` and one `data` line, which holds one JSON value, and no `event` name.
- An optional field is omitted, never null. Ignore unknown types and fields.
- A request body is parsed as JSON whatever its `Content-Type`. An unknown field in it is a 400.
- A gateway with no keys requires none, and serves only loopback clients.
"""


def build_document(routes: Sequence[APIRoute]) -> JsonObject:
    document = get_openapi(
        title="streamweir", version=__version__, description=_INTRODUCTION, routes=routes
    )
    for route in routes:
        for method in route.methods or ():
            operation = document["paths"][route.path_format][method.lower()]
            _add_query_field_schemas(operation, route)
            _normalize_operation(operation)
            _add_examples(operation, route)
    errors = {
        name: describe_error_response(
            description,
            schema=SchemaReference(ErrorBody),
            example=examples.EXAMPLE_ERRORS[status].model_dump(),
        )
        for status, (name, description) in ERROR_RESPONSES.items()
    }
    # FastAPI's schemas are replaced: they lack the request bodies, the frames and union names.
    document["components"] = {
        "securitySchemes": SECURITY_SCHEMES,
        "responses": errors,
        "schemas": _build_schemas(routes),
    }
    return document | KEY_REQUIRED


def _find_wire_types(node: Any) -> Iterator[Any]:
    """Yields the type of every `SchemaReference` in a decorator argument."""
    if isinstance(node, SchemaReference):
        yield node.wire_type
    elif isinstance(node, dict | list):
        for child in node.values() if isinstance(node, dict) else node:
            yield from _find_wire_types(child)


def _find_body_types(route: APIRoute) -> Iterator[Any]:
    return _find_wire_types((route.openapi_extra or {}).get("requestBody"))


def _build_schemas(routes: Sequence[APIRoute]) -> dict[str, JsonObject]:
    request_types: list[Any] = []
    response_types: list[Any] = [ErrorBody]
    for route in routes:
        request_types += _find_body_types(route)
        models = [response.get("model") for response in route.responses.values()]
        response_types += filter(None, [route.response_model, *models])
        response_types += _find_wire_types(route.responses)
    schemas = build_named_schemas(request_types, response_types)
    for value in examples.EXAMPLE_VALUES:
        schema = schemas[get_schema_name(type(value))]
        schema.setdefault("examples", [value.model_dump(mode="json")])
    return schemas


def _add_query_field_schemas(operation: JsonObject, route: APIRoute) -> None:
    parameters = {parameter["name"]: parameter for parameter in operation.get("parameters", ())}
    for field in (route.openapi_extra or {}).get("parameters", ()):
        if isinstance(field, QueryFieldParameter):
            parameters[field["name"]]["schema"] = build_field_schemas(field.model)[field["name"]]


def _normalize_operation(operation: JsonObject) -> None:
    # The gateway reports validation errors as 400. FastAPI's description of a referenced response
    # is only the status phrase, which would override the component's description.
    operation["responses"] = {
        status: {"$ref": response["$ref"]} if "$ref" in response else response
        for status, response in sorted(operation["responses"].items())
        if status != "422"
    }
    for parameter in operation.get("parameters", ()):
        schema = parameter["schema"]
        schema.pop("title", None)
        # Swagger UI sends every default, even with `id`, which excludes the other parameters.
        schema.pop("default", None)
        if "description" in schema:
            parameter["description"] = schema.pop("description")
        if "anyOf" in schema:
            remove_null_type(schema)


def _add_examples(operation: JsonObject, route: APIRoute) -> None:
    if bodies := examples.EXAMPLE_REQUESTS.get(next(_find_body_types(route), route.operation_id)):
        operation["requestBody"]["content"]["application/json"]["examples"] = {
            name: {"value": body} for name, body in bodies.items()
        }
    if frame_types := list(_find_wire_types(route.responses)):
        operation["responses"]["200"]["content"]["text/event-stream"]["examples"] = {
            get_schema_name(frame_type): {"value": _encode_example_frames(frame_type)}
            for frame_type in frame_types
        }


def _encode_example_frames(frame_type: Any) -> str:
    return "".join(
        f"id: {examples.EXAMPLE_STREAM_ID}:{index}\ndata: {value.to_json().decode()}\n\n"
        for index, value in enumerate(examples.EXAMPLE_STREAMS[frame_type])
    )
