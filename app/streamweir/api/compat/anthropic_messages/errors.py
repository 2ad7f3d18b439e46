"""The Messages API's error format."""

from typing import Final

from streamweir.api.compat.response_encoder import add_overflow_phrase, encode_named_frame
from streamweir.common.errors import get_error_status
from streamweir.stream import ErrorInfo
from streamweir.stream.wire import JsonObject

_ERROR_TYPE_BY_STATUS: Final = {
    400: "invalid_request_error",
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    409: "conflict_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}


def encode_anthropic_error(error: ErrorInfo) -> tuple[int, JsonObject]:
    body = {"type": "error", "error": _build_error_object(error), "request_id": error.request_id}
    return _get_http_status(error), body


def encode_error_frame(error: ErrorInfo) -> bytes:
    return encode_named_frame(
        "error", error=_build_error_object(error), request_id=error.request_id
    )


def _build_error_object(error: ErrorInfo) -> JsonObject:
    is_overflow = error.code == "context_overflow"
    message = add_overflow_phrase(error.message) if is_overflow else error.message
    error_type = _ERROR_TYPE_BY_STATUS.get(_get_http_status(error), "api_error")
    return {"type": error_type, "message": message, "details": {"error_code": error.code}}


def _get_http_status(error: ErrorInfo) -> int:
    return 529 if error.code == "overloaded" else get_error_status(error)
