"""Classifies a provider's error: its code, whether it is retryable, and its retry delay."""

import html
import json
import math
import re
import time
from collections.abc import Iterator, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, Final

from streamweir.common.errors import GatewayError
from streamweir.providers.overflow import is_context_overflow
from streamweir.stream import ErrorCode
from streamweir.stream.json_codec import is_deeper_than, loads


class ThinkingRejectedError(GatewayError):
    """The provider rejected replayed thinking: its signature, or the conversation before it."""


class ReasoningSummaryRejectedError(GatewayError):
    """The provider rejected `reasoning.summary`. The request may succeed without it."""


class OutputLimitReachedError(GatewayError):
    """OpenAI reports a billed answer that reached `max_tokens` before any text as an error."""


class UnknownModelError(GatewayError):
    """The error is about the requested model, so the request reached the API's endpoint."""


class UnexpectedBodyError(GatewayError):
    """A successful response's body is in no format of the provider's API."""

    def __init__(self) -> None:
        super().__init__(
            "upstream_malformed",
            "The provider responded with neither an event stream nor a JSON response of its API. "
            "Check its `base_url` and `api`.",
            retryable=False,
        )


def _build_code_table(rows: Mapping[ErrorCode, str]) -> Mapping[str, ErrorCode]:
    return {label: code for code, labels in rows.items() for label in labels.split()}


# Values of an error's `code`, `type` or `reason` that take precedence over its HTTP status.
_SPECIFIC_CODES: Final = _build_code_table(
    {
        "quota": """insufficient_quota billing_error enforced_spend_limit_reached
            credit_balance_exhausted organization_spend_limit_exceeded project_spend_limit_exceeded
            organization_usage_limit_exceeded billing_hard_limit_reached billing_not_active
            billing_disabled usage_limit_reached exceeded_current_quota_error quota_exceeded""",
        "context_overflow": """context_length_exceeded exceed_context_size_error
            model_context_window_exceeded""",
        "authentication": "invalid_api_key api_key_invalid api_key_expired authentication_error",
        "not_found": "model_not_found",
        "content_filter": """content_filter content_policy_violation invalid_prompt
            responsibleaipolicyviolation bio_policy cyber_policy misalignment_policy_violation
            image_content_policy_violation safety recitation prohibited_content spii blocklist
            image_safety image_prohibited_content image_recitation image_other content_blocked""",
        "malformed_tool_call": """tool_use_failed malformed_function_call malformed_tool_call
            unexpected_tool_call""",
        "rate_limit": "rate_limit_exceeded rate_limit_error ramp_limit_exceeded slow_down",
        "overloaded": "overloaded_error server_is_overloaded engine_overloaded",
    }
)
# Used if there is no error status, as for an error event in a 200 response.
_GENERIC_CODES: Final = _build_code_table(
    {
        "invalid_request": """invalid_request_error invalid_request invalid_argument
            failed_precondition badrequesterror validationexception data_residency_mismatch
            invalid_image invalid_image_format invalid_base64_image invalid_image_url
            invalid_image_mode image_too_small image_parse_error unsupported_image_media_type
            empty_image_file failed_to_download_image image_file_not_found parameter_unknown
            out_of_range missing_thought_signature""",
        "authentication": "unauthenticated authentication",
        "permission": "permission_error permission_denied accessdeniedexception",
        "quota": "payment_required servicequotaexceededexception",
        "content_filter": "language",
        "not_found": "not_found_error not_found resourcenotfoundexception",
        "conflict": "conflict_error",
        "too_large": "request_too_large image_too_large image_file_too_large",
        "rate_limit": "resource_exhausted too_many_requests throttlingexception",
        "overloaded": """unavailable service_unavailable serviceunavailableexception
            modelnotreadyexception""",
        "timeout": """timeout_error deadline_exceeded timeout vector_store_timeout
            modeltimeoutexception""",
    }
)
_CODE_BY_STATUS: Final[Mapping[int, ErrorCode]] = {
    401: "authentication",
    402: "quota",
    403: "permission",
    404: "not_found",
    408: "timeout",
    409: "conflict",
    413: "too_large",
    # Bedrock: the model failed while it processed the request.
    424: "upstream_error",
    429: "rate_limit",
    498: "overloaded",
    499: "upstream_error",
    503: "overloaded",
    504: "timeout",
    529: "overloaded",
}
# Causes that some providers state only in the message, with a generic code.
_MESSAGE_PATTERNS: Final[Mapping[ErrorCode, re.Pattern[str]]] = {
    "quota": re.compile(
        r"credit balance is too low|specified (workspace )?api usage limits|insufficient balance"
        r"|used all available credits|doesn't have any credits"
    ),
    # Bedrock reports invalid credentials with status 403, and an unknown model with 400.
    "authentication": re.compile(
        r"(incorrect|invalid) api key|api key (not valid|expired)|make sure your api key is valid"
        r"|security token included in the request is|request signature we calculated"
        r"|bearer token has expired"
    ),
    "not_found": re.compile(r"provided model identifier is invalid"),
    "content_filter": re.compile(r"content (filtering|management) policy|input was flagged"),
}
_SUMMARY_PARAMETER: Final = re.compile(
    r"""reasoning(\.|[ _]| -> |['"], ?['"])summar(y|ies)"""
    r"""|(field|parameter|argument|key|property):? \W{0,2}summary\b"""
)
# Replayed reasoning items have a `summary` too, which is not the request parameter.
_INPUT_ITEM_PATH: Final = re.compile(r"""input(\[\d|\.\d|['"], ?\d)|missing""")
_OUTPUT_LIMIT_REACHED: Final = re.compile(
    r"max_(completion_|output_)?tokens\b[^.]{0,60} (was|were|has been) reached"
)
_REJECTED_THINKING: Final = re.compile(
    r"bound to a different conversation|invalid `?(signature|data)`? in `?(redacted_)?thinking"
    r"|invalid_encrypted_content|encrypted content\b.{0,200} could not be (verified|decrypted)"
    r"|corrupted thought.signature|thought.signature is not valid"
)
_MODEL_REFERENCE: Final = re.compile(r"(?<![a-z/])(model|deployment)(?![a-z])|no endpoints")
_REFINABLE_CODES: Final = frozenset(
    {"invalid_request", "permission", "too_large", "upstream_error"}
)
_MAX_MESSAGE_CHARS: Final = 8192
_MAX_DEPTH: Final = 100
_MAX_RETRY_AFTER_MS: Final = 7 * 24 * 3600 * 1000
_NO_HEADERS: Final[Mapping[str, str]] = {}


def classify_error_body(
    body: bytes, status: int | None, headers: Mapping[str, str]
) -> GatewayError:
    """`body` should be JSON, but may be empty or a proxy's HTML page."""
    try:
        payload = loads(body)
    except (ValueError, RecursionError):
        payload = _extract_page_text(body.decode(errors="replace"))
    return classify_error_payload(payload, status, headers)


def classify_error_payload(
    payload: Any, status: int | None = None, headers: Mapping[str, str] = _NO_HEADERS
) -> GatewayError:
    """Classifies the error object of any provider. `status` is None inside a stream."""
    error_objects = (
        [] if is_deeper_than(payload, _MAX_DEPTH) else list(_iterate_error_objects(payload))
    )
    message = _extract_message(error_objects)[:_MAX_MESSAGE_CHARS]
    code = _classify_code(error_objects, message.lower(), status)
    retryable = None
    if headers.get("x-should-retry") == "false" or (status is not None and status < 400):
        retryable = False
    elif code == "conflict":
        retryable = True
    return _select_error_class(code, error_objects, message.lower())(
        code,
        message
        or (
            f"HTTP {status}, with no message." if status else "The provider's error has no message."
        ),
        retryable=retryable,
        retry_after_ms=_parse_retry_after_ms(error_objects, headers),
        status=status,
        request_id=next(_iterate_strings(error_objects, "request_id"), None),
    )


def _select_error_class(
    code: ErrorCode, error_objects: list[dict[str, Any]], message: str
) -> type[GatewayError]:
    if code == "not_found":
        description = " ".join([message, *_iterate_strings(error_objects, "code", "param")]).lower()
        return UnknownModelError if _MODEL_REFERENCE.search(description) else GatewayError
    if code not in _REFINABLE_CODES:
        return GatewayError
    if _OUTPUT_LIMIT_REACHED.search(message):
        return OutputLimitReachedError
    labeled_message = " ".join([message, *_iterate_strings(error_objects, "code")])
    if code == "invalid_request" and _REJECTED_THINKING.search(labeled_message):
        return ThinkingRejectedError
    description = " ".join([message, *_iterate_strings(error_objects, "param")])
    if _SUMMARY_PARAMETER.search(description) and not _INPUT_ITEM_PATH.search(description):
        return ReasoningSummaryRejectedError
    return GatewayError


def _iterate_error_objects(payload: Any, depth: int = 6) -> Iterator[dict[str, Any]]:
    """Yields the nested objects of an error, with the innermost `error` first."""
    if isinstance(payload, str):
        yield {"message": payload}
    elif isinstance(payload, list) and depth:
        for item in payload[:16]:
            yield from _iterate_error_objects(item, depth - 1)
    elif isinstance(payload, dict) and depth:
        yield from _iterate_error_objects(payload.get("error"), depth - 1)
        yield payload
        for name in ("details", "detail", "violations", "metadata", "innererror"):
            yield from _iterate_error_objects(payload.get(name), depth - 1)


def _iterate_strings(error_objects: list[dict[str, Any]], *names: str) -> Iterator[str]:
    values = (error_object.get(name) for error_object in error_objects for name in names)
    return (value for value in values if isinstance(value, str) and value)


def _extract_message(error_objects: list[dict[str, Any]]) -> str:
    message = next(_iterate_strings(error_objects, "message", "Message"), "")
    if not message:
        # Hosts built on FastAPI send a list of validation errors.
        details = [
            error_object.get("message") or error_object.get("detail")
            for error_object in error_objects
        ]
        return next((json.dumps(detail, ensure_ascii=False) for detail in details if detail), "")
    # OpenRouter's own message says only that the provider behind it failed.
    return ": ".join([message, *_iterate_strings(error_objects, "raw")])


def _classify_code(
    error_objects: list[dict[str, Any]], message: str, status: int | None
) -> ErrorCode:
    labels = [
        label.lower()
        for label in _iterate_strings(error_objects, "error_code", "code", "type", "reason")
    ]
    labels += [label.lower() for label in _iterate_strings(error_objects, "status")]
    specific_codes = [_SPECIFIC_CODES[label] for label in labels if label in _SPECIFIC_CODES]
    if "quota" in specific_codes or any(
        "PerDay" in quota for quota in _iterate_strings(error_objects, "quotaId")
    ):
        return "quota"
    # Groq reports a request above the per-minute token limit as a rate limit, with status 413.
    if specific_codes and (status, specific_codes[0]) != (413, "rate_limit"):
        return specific_codes[0]
    if status := status or _find_embedded_status(error_objects):
        code = _CODE_BY_STATUS.get(
            status, "invalid_request" if 400 <= status < 500 else "upstream_error"
        )
    else:
        code = next(
            (_GENERIC_CODES[label] for label in labels if label in _GENERIC_CODES), "upstream_error"
        )
    for candidate_code, pattern in _MESSAGE_PATTERNS.items():
        if (code in _REFINABLE_CODES or candidate_code == "quota") and pattern.search(message):
            return candidate_code
    is_rate_limited = "rate_limit" in specific_codes
    if (
        code in _REFINABLE_CODES
        and not is_rate_limited
        and any(map(is_context_overflow, [message, *labels]))
    ):
        return "context_overflow"
    return code


def _find_embedded_status(error_objects: list[dict[str, Any]]) -> int | None:
    values = (
        str(error_object.get(name))
        for error_object in error_objects
        for name in ("status_code", "code")
    )
    return next((int(value) for value in values if re.fullmatch(r"[45][0-9]{2}", value)), None)


def _parse_retry_after_ms(
    error_objects: list[dict[str, Any]], headers: Mapping[str, str]
) -> int | None:
    delay = next(_iterate_strings(error_objects, "retryDelay"), "").removesuffix("s")
    retry_after = headers.get("retry-after", "")
    delays_ms = (
        _parse_number(headers.get("retry-after-ms", "")),
        _parse_number(retry_after) * 1000,
        _get_seconds_until(retry_after) * 1000,
        _parse_number(delay) * 1000,
    )
    return next(
        (math.ceil(min(delay_ms, _MAX_RETRY_AFTER_MS)) for delay_ms in delays_ms if delay_ms > 0),
        None,
    )


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return 0


def _get_seconds_until(date: str) -> float:
    try:
        return parsedate_to_datetime(date).timestamp() - time.time()
    except (ValueError, OverflowError):
        return 0


def _extract_page_text(page: str) -> str:
    """Returns the title of an HTML page, or else its text without tags."""
    if page.lstrip().startswith("<"):
        title = re.search(r"<title[^<>]*>([^<]+)<", page, re.IGNORECASE)
        page = html.unescape(title[1] if title else re.sub(r"<[^<>]*>", " ", page))
    return " ".join(page.split())
