"""Route decorator arguments for what FastAPI cannot infer from a signature.

That is a body read by `read_body`, an SSE response, and the parameters of a directly dispatched
route, which takes only the `Request`.
"""

from collections.abc import Iterable
from typing import Any, Final

from starlette.responses import Response
from starlette.routing import compile_path

from streamweir.api.openapi.schemas import QueryFieldParameter, SchemaReference
from streamweir.stream.request import StreamFormat
from streamweir.stream.wire import JsonObject, WireModel

Responses = dict[int | str, JsonObject]

# The component name and the description of each error status.
ERROR_RESPONSES: Final = {
    400: ("BadRequest", "`invalid_request`, `context_overflow` or `content_filter`."),
    401: ("Unauthorized", "`authentication`: the key is missing or invalid."),
    403: ("Forbidden", "`permission`: the key, origin or host is not allowed."),
    404: ("NotFound", "`not_found`: it does not exist, has expired or belongs to another key."),
    409: ("Conflict", "`conflict`: a reused `Idempotency-Key`, or the session's state."),
    413: ("TooLarge", "`too_large`: the message names the limit."),
    429: ("TooManyRequests", "`rate_limit` or `quota`."),
    499: ("Aborted", "`aborted`: the response was cancelled."),
    502: ("BadGateway", "The provider failed, or rejected the operator's credentials."),
    503: ("Unavailable", "`unavailable` or `overloaded`."),
    504: ("Timeout", "`timeout`: the provider sent no data within the timeout."),
}
AUTHENTICATION_ERRORS: Final = (401, 403)
BODY_ERRORS: Final = (400, 413)
ADMISSION_ERRORS: Final = (*BODY_ERRORS, 404, 409, 429, 503)
GENERATION_ERRORS: Final = (*ADMISSION_ERRORS, 499, 502, 504)

SECURITY_SCHEMES: Final = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "apiKey": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}
KEY_REQUIRED: Final[JsonObject] = {"security": [{name: []} for name in SECURITY_SCHEMES]}
KEY_OPTIONAL: Final[JsonObject] = {"security": [*KEY_REQUIRED["security"], {}]}
KEY_UNUSED: Final[JsonObject] = {"security": []}

JSON_OBJECT_CONTENT: Final[JsonObject] = {"application/json": {"schema": {"type": "object"}}}
ALREADY_DELIVERED_RESPONSE: Final[JsonObject] = {
    "description": "The last frame was already delivered. This stops `EventSource`."
}
_STRING_SCHEMA: Final[JsonObject] = {"type": "string"}
_VENDOR_REQUEST_SCHEMA: Final[JsonObject] = {
    "type": "object",
    "properties": {"model": _STRING_SCHEMA},
    "required": ["model"],
}
_VENDOR_ERROR_SCHEMA: Final[JsonObject] = {
    "type": "object",
    "properties": {"error": {"type": "object", "required": ["type", "message"]}},
    "required": ["error"],
}
_ANY_OBJECT_SCHEMA: Final[JsonObject] = {"type": "object"}
# The other protocols name the model elsewhere, and each has its own error body.
_VENDORS_WITH_COMMON_SCHEMAS: Final = ("OpenAI", "Anthropic")


def describe_parameter(
    location: str, name: str, description: str, schema: JsonObject = _STRING_SCHEMA
) -> JsonObject:
    return {"name": name, "in": location, "description": description, "schema": schema}


def describe_path_parameter(name: str, **fields: str) -> JsonObject:
    return {"name": name, "in": "path", "required": True, "schema": _STRING_SCHEMA, **fields}


FORMAT_PARAMETER: Final = describe_parameter(
    "query", "format", "The format of the frames.", SchemaReference(StreamFormat)
)
LAST_EVENT_ID_PARAMETER: Final = describe_parameter(
    "header", "Last-Event-ID", "Resume after this frame. Such a request never starts a generation."
)
IDEMPOTENCY_KEY_PARAMETER: Final = describe_parameter(
    "header",
    "Idempotency-Key",
    "A repeated request attaches to the first request's stream. With another body it is a 409.",
)


def describe_query_fields(model: type[WireModel], names: Iterable[str]) -> list[JsonObject]:
    """Describes the fields `names` of `model` as optional query parameters."""
    return [QueryFieldParameter(model, name) for name in names]


def describe_request(
    body_type: type[WireModel], *parameters: JsonObject, is_body_required: bool = True
) -> JsonObject:
    """Builds `openapi_extra` for a route that reads a `body_type` with `read_body`."""
    content = {"application/json": {"schema": SchemaReference(body_type)}}
    request_body = {"required": is_body_required, "content": content}
    return {"requestBody": request_body} | ({"parameters": list(parameters)} if parameters else {})


def describe_errors(*statuses: int) -> Responses:
    return {
        status: {"$ref": f"#/components/responses/{ERROR_RESPONSES[status][0]}"}
        for status in statuses
    }


def describe_error_response(description: str, **media_type: JsonObject) -> JsonObject:
    retry_after = {"description": "Seconds to wait, where known.", "schema": {"type": "integer"}}
    return {
        "description": description,
        "headers": {"Retry-After": retry_after},
        "content": {"application/json": media_type},
    }


def describe_event_stream(description: str, *frame_types: Any) -> JsonObject:
    """OpenAPI 3.1 cannot describe a sequence, so by convention the schema is that of one frame."""
    data = {
        "type": "string",
        "contentMediaType": "application/json",
        "contentSchema": {"oneOf": [SchemaReference(frame_type) for frame_type in frame_types]},
    }
    frame = {"type": "object", "properties": {"id": _STRING_SCHEMA, "data": data}}
    stream_id = {"description": "The `id` for `/v1/streams/{id}`.", "schema": _STRING_SCHEMA}
    return {
        "description": description,
        "headers": {"X-Stream-Id": stream_id},
        "content": {"text/event-stream": {"schema": frame}},
    }


def describe_vendor_operation(vendor: str, path: str, *, can_stream: bool) -> dict[str, Any]:
    """Builds the decorator arguments of a route whose bodies are in `vendor`'s format."""
    description = f"In {vendor}'s format."
    content: JsonObject = JSON_OBJECT_CONTENT | ({"text/event-stream": {}} if can_stream else {})
    request_schema, error_schema = _ANY_OBJECT_SCHEMA, _ANY_OBJECT_SCHEMA
    if vendor in _VENDORS_WITH_COMMON_SCHEMAS:
        request_schema, error_schema = _VENDOR_REQUEST_SCHEMA, _VENDOR_ERROR_SCHEMA
    body = {"required": True, "content": {"application/json": {"schema": request_schema}}}
    parameters = [describe_path_parameter(name) for name in compile_path(path)[2]]
    resume_responses: Responses = {}
    if can_stream:
        parameters += (IDEMPOTENCY_KEY_PARAMETER, LAST_EVENT_ID_PARAMETER)
        resume_responses[204] = {"description": "`Last-Event-ID` is that of the last frame."}
    return {
        "tags": ["Compatible APIs"],
        "description": f"The request and the response follow {vendor}'s API reference for this "
        "path. `model` is any model or alias of this gateway.",
        "response_class": Response,
        "responses": {
            200: {"description": description, "content": content},
            **resume_responses,
            "default": describe_error_response(description, schema=error_schema),
        },
        "openapi_extra": {"requestBody": body} | ({"parameters": parameters} if parameters else {}),
    }
