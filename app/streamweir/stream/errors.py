"""The error value that events, chunks and HTTP error bodies carry."""

from typing import Literal

from streamweir.stream.wire import Omittable, WireModel

ErrorCode = Literal[
    "invalid_request",
    "authentication",
    "permission",
    "not_found",
    "conflict",
    "too_large",
    "context_overflow",
    "rate_limit",
    "quota",
    "overloaded",
    "content_filter",
    "malformed_tool_call",
    "timeout",
    "upstream_disconnected",
    "upstream_malformed",
    "upstream_error",
    "aborted",
    "unavailable",
    "internal",
]


class ErrorInfo(WireModel):
    """Describes a failure. `provider` is set if the provider caused it."""

    code: ErrorCode
    message: str
    retryable: bool
    retry_after_ms: Omittable[int] = None
    provider: Omittable[str] = None
    status: Omittable[int] = None
    request_id: Omittable[str] = None
