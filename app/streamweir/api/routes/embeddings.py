"""OpenAI's embeddings route."""

from typing import Annotated, Any, Final

from fastapi import APIRouter
from msgspec import Meta
from starlette.requests import Request
from starlette.responses import Response

from streamweir.api.compat.request_schema import Name, RequestStruct, validate_body
from streamweir.api.compat.response_encoder import build_cost_field, encode_json
from streamweir.api.dependencies import REQUEST_STATE_KEY, get_gateway, require_caller
from streamweir.api.openapi import describe_vendor_operation
from streamweir.api.request_parser import read_body
from streamweir.api.responses import PiecewiseJsonResponse, build_json_response
from streamweir.api.streaming.disconnect import CancelOnDisconnect
from streamweir.common.errors import GatewayError
from streamweir.gateway.embeddings import EmbeddingResult, create_embeddings
from streamweir.providers.embeddings.formats import MAX_INPUT_COUNT
from streamweir.providers.embeddings.request import (
    EmbeddingOptions,
    EmbeddingRequest,
    VectorEncoding,
)
from streamweir.stream.wire import JsonObject

_PATH: Final = "/v1/embeddings"
_WRITE_BYTES: Final = 256 * 1024
# For the memory reservation: the dimensions of the largest common models, and the JSON of one.
_TYPICAL_DIMENSIONS: Final = 3072
_BYTES_PER_DIMENSION: Final = {"base64": 6, "float": 22}

router = APIRouter()


class _RequestBody(RequestStruct):
    model: Name
    input: str | list[Any]
    encoding_format: VectorEncoding | None = None
    dimensions: Annotated[int, Meta(ge=1, le=16_384)] | None = None


@router.post(
    _PATH,
    operation_id="createEmbeddings",
    summary="OpenAI's embeddings",
    **describe_vendor_operation("OpenAI", _PATH, can_stream=False),
)
async def post_embeddings(request: Request) -> Response:
    gateway, caller = get_gateway(request), require_caller(request)
    body = await read_body(request, _parse_request)
    options, reservation = body.embedding, request.scope[REQUEST_STATE_KEY].reservation
    # Reserved now, because a rejection after the provider's response would waste its cost.
    value_count = options.input_count * (options.dimensions or _TYPICAL_DIMENSIONS)
    reservation.resize(reservation.size + value_count * _BYTES_PER_DIMENSION[options.encoding])
    with CancelOnDisconnect(request.scope, request.receive):
        result = await create_embeddings(gateway, caller, body)
    return _build_response(body.model, result)


def _parse_request(values: JsonObject) -> EmbeddingRequest:
    body = validate_body(values, _RequestBody, {})
    inputs: list[Any] = [body.input]
    if isinstance(body.input, list) and not (body.input and type(body.input[0]) is int):
        inputs = body.input
    if not 0 < len(inputs) <= MAX_INPUT_COUNT:
        message = f"`input` must have 1 to {MAX_INPUT_COUNT} items, but has {len(inputs)}."
        raise GatewayError("invalid_request", message)
    has_token_inputs = type(inputs[0]) is list
    for index, item in enumerate(inputs):
        if not (item and (_is_token_array(item) if has_token_inputs else type(item) is str)):
            raise GatewayError(
                "invalid_request",
                f"`input[{index}]` is not valid. Send only non-empty strings, or only non-empty "
                "arrays of token ids.",
            )
    options = EmbeddingOptions(
        input_count=len(inputs),
        has_token_inputs=has_token_inputs,
        encoding=body.encoding_format or "float",
        dimensions=body.dimensions,
        extra_fields={
            name: value
            for name, value in values.items()
            if name not in _RequestBody.__struct_fields__ and value is not None
        },
    )
    return EmbeddingRequest.from_inputs(body.model, inputs, options)


def _is_token_array(item: Any) -> bool:
    return (
        type(item) is list and set(map(type, item)) == {int} and 0 <= min(item) <= max(item) < 2**32
    )


def _build_response(model: str, result: EmbeddingResult) -> Response:
    usage = result.usage
    token_counts = {"prompt_tokens": usage.input, "total_tokens": usage.input}
    usage_fields = token_counts | build_cost_field(usage)
    fields = {"object": "list", "model": model, "usage": usage_fields}
    if result.warnings:
        fields["warnings"] = list(result.warnings)
    parts = [encode_json(fields)[:-1], b',"data":[']
    for index, vector in enumerate(result.vectors):
        parts += b'{"object":"embedding","index":%d,"embedding":' % index, vector, b"},"
    parts[-1] = b"}]}"
    byte_count = sum(map(len, parts))
    if byte_count <= _WRITE_BYTES:
        return build_json_response(b"".join(parts))
    # The vectors have about the same length.
    step = max(len(parts) * _WRITE_BYTES // byte_count, 1)
    pieces = (b"".join(parts[start : start + step]) for start in range(0, len(parts), step))
    return PiecewiseJsonResponse(pieces, headers={"content-length": str(byte_count)})
