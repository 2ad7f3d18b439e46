"""Native request options, for protocols whose requests have no field for a model or its settings.

The query overrides the body, so that an application's proxy route can fix an option in its URL.
"""

from typing import Final

from starlette.requests import Request

from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.request_schema import Name, RequestStruct, validate_body
from streamweir.api.request_parser import parse_query
from streamweir.common.errors import GatewayError
from streamweir.stream.request import RequestOptions
from streamweir.stream.wire import JsonObject

# The protocol determines how a stream is delivered.
_DELIVERY_OPTIONS: Final = {"format", "partialArguments", "resumable"}
_OPTION_NAMES: Final = (
    frozenset(field.alias or name for name, field in RequestOptions.model_fields.items())
    - _DELIVERY_OPTIONS
)
_BODY_OPTION_NAMES: Final = _OPTION_NAMES - {"tools"}


class _ToolDefinition(RequestStruct, rename="camel"):
    name: Name
    description: str | None = None
    parameters: JsonObject | None = None
    # The AI SDK's name for `parameters`.
    input_schema: JsonObject | None = None
    strict: bool | None = None
    deferred: bool | None = None


class _ToolList(RequestStruct):
    tools: list[_ToolDefinition]


def parse_query_options(request: Request, _values: JsonObject, builder: RequestBuilder) -> None:
    """An `InboundProtocol.parse_request_head` that reads the options in the query."""
    query = parse_query(request)
    if unknown_names := query.keys() - _BODY_OPTION_NAMES:
        message = f"The query parameter {min(unknown_names)[:64]!r} is not a request option."
        raise GatewayError("invalid_request", message)
    builder.fields |= query


def parse_body_options(options: JsonObject, builder: RequestBuilder, location: str) -> None:
    """Reads the options that the query did not set. Other fields belong to the application.

    `location` names `options` in an error message, such as "the body".
    """
    for name in _BODY_OPTION_NAMES.intersection(options):
        if options[name] is not None:
            builder.fields.setdefault(name, options[name])
    if "model" not in builder.fields:
        raise GatewayError(
            "invalid_request",
            f"`model` is required. Add it to {location}, or to the URL as `?model=demo/echo`.",
        )
    if tools := options.get("tools"):
        _parse_tools(tools, builder)


def _parse_tools(tools: object, builder: RequestBuilder) -> None:
    """`tools` is a list, or an object by tool name as in the AI SDK."""
    if isinstance(tools, dict):
        tools = [
            tool | {"name": name} if isinstance(tool, dict) else tool
            for name, tool in tools.items()
        ]
    for tool in validate_body({"tools": tools}, _ToolList, {}).tools:
        schema = tool.parameters or tool.input_schema
        builder.add_tool(
            tool.name, tool.description, schema, tool.strict, deferred=bool(tool.deferred)
        )
