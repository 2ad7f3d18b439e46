"""The exceptions that carry an `ErrorInfo`, and the HTTP status of each error code."""

import logging
import traceback
from collections.abc import Mapping
from typing import Final

from streamweir.stream import ErrorCode, ErrorInfo
from streamweir.stream.json_codec import repair_surrogates

_RETRYABLE_CODES: Final[frozenset[ErrorCode]] = frozenset(
    {
        "rate_limit",
        "overloaded",
        "timeout",
        "upstream_disconnected",
        "upstream_malformed",
        "upstream_error",
        "malformed_tool_call",
        "unavailable",
    }
)
_STATUS_BY_CODE: Final[Mapping[ErrorCode, int]] = {
    "invalid_request": 400,
    "context_overflow": 400,
    "content_filter": 400,
    "authentication": 401,
    "permission": 403,
    "not_found": 404,
    "conflict": 409,
    "too_large": 413,
    "rate_limit": 429,
    "quota": 429,
    "aborted": 499,
    "internal": 500,
    "malformed_tool_call": 502,
    "upstream_disconnected": 502,
    "upstream_malformed": 502,
    "upstream_error": 502,
    "overloaded": 503,
    "unavailable": 503,
    "timeout": 504,
}


class GatewayError(Exception):
    def __init__(
        self,
        code: ErrorCode,
        message: str,
        *,
        retryable: bool | None = None,
        retry_after_ms: int | None = None,
        provider: str | None = None,
        status: int | None = None,
        request_id: str | None = None,
    ) -> None:
        super().__init__(message)
        self.info = ErrorInfo(
            code=code,
            message=repair_surrogates(message),
            retryable=code in _RETRYABLE_CODES if retryable is None else retryable,
            retry_after_ms=retry_after_ms,
            provider=provider,
            status=status,
            request_id=request_id,
        )

    @staticmethod
    def from_info(info: ErrorInfo) -> "GatewayError":
        """Wraps an existing `ErrorInfo`, so that it can be raised."""
        error = GatewayError(info.code, info.message)
        error.info = info
        return error


class UnsupportedRequestError(GatewayError):
    """The target model does not support the request, though a fallback may."""

    def __init__(self, message: str) -> None:
        super().__init__("invalid_request", message)


class ReplicaUnavailableError(GatewayError):
    """This replica refused the request before any provider call, so another replica may run it."""

    def __init__(self, message: str) -> None:
        super().__init__("unavailable", message, retry_after_ms=1000)


class ConfigError(Exception):
    """An invalid configuration. The message gives the location of the error and its fix."""


def get_error_status(error: ErrorInfo) -> int:
    # The provider rejected the operator's key. A 401 would blame the caller's key.
    if error.provider and error.code in ("authentication", "permission"):
        return 502
    return _STATUS_BY_CODE[error.code]


def report_internal_error(error: Exception) -> GatewayError:
    """Logs the type and traceback of `error`. Its message may contain a prompt or a key."""
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("streamweir").error("Unexpected %s\n%s", type(error).__name__, frames)
    return GatewayError("internal", "The gateway failed unexpectedly. Its log has the details.")
