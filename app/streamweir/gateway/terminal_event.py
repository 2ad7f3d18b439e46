"""Builds an attempt's terminal event: its stop reason or redacted error, and its usage and cost."""

from copy import copy
from typing import Any, Final, Literal

from streamweir.common.errors import GatewayError
from streamweir.gateway.attempt import Attempt
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.providers.decoding.decoder import StopOutcome
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import TokenCounts, parse_label
from streamweir.providers.token_estimator import (
    UNKNOWN_CONTEXT_WINDOW,
    add_unreported_tool_use,
    estimate_reasoning_tokens,
    estimate_tokens_from_bytes,
    get_prompt_size,
)
from streamweir.providers.transport import UpstreamResponse
from streamweir.stream import AssistantMessage, Done, Error, ErrorInfo, Timing, Usage
from streamweir.stream.events import TerminalEvent
from streamweir.stream.json_codec import repair_surrogates
from streamweir.stream.messages import AssistantBlock

_MAX_MESSAGE_CHARS: Final = 2000
_MAX_LABEL_CHARS: Final = 512
_REQUEST_ID_HEADERS: Final = ("request-id", "x-request-id", "x-amzn-requestid", "apim-request-id")
_GATEWAY_ERROR_CODES: Final = frozenset({"aborted", "internal", "unavailable"})


def build_terminal_event(
    attempt: Attempt,
    outcome: StopOutcome | ErrorInfo,
    prices: PriceCalculator,
    timing: Timing,
    warnings: list[str],
) -> TerminalEvent:
    """Ends the attempt's open blocks, so that their end events precede the returned event."""
    decoder, (provider, model) = attempt.decoder, attempt.target
    try:  # noqa: SIM105 - `suppress` costs three more calls for each request
        decoder.flush_pending()
    except GatewayError:
        pass
    content = attempt.blocks.finish(completed=outcome == "stop")
    result = _resolve_stop_reason(attempt, content) if outcome == "stop" else outcome
    error = (
        attribute_error_to_provider(result, attempt.target, attempt.response)
        if isinstance(result, ErrorInfo)
        else None
    )
    message = AssistantMessage(
        content=content,
        citations=attempt.blocks.list_citations() or None,
        provider=provider.name,
        api=provider.api,
        model=model,
        response_model=_sanitize_label(decoder.response_model, provider),
        response_id=_sanitize_label(decoder.response_id, provider),
        stop_reason=get_error_reason(result) if isinstance(result, ErrorInfo) else result,
        raw_stop_reason=_sanitize_label(decoder.raw_stop_reason, provider),
        stop_sequence=sequence
        if (sequence := decoder.stop_sequence) in (attempt.request.stop or ())
        else None,
        error_message=error.message if error else None,
        usage=_compute_final_usage(attempt, result, content, prices),
        warnings=[*warnings, *attempt.prepared.warnings] or None,
        timing=timing,
    )
    if not isinstance(result, ErrorInfo):
        return Done(reason=result, message=message)
    return Error(reason=get_error_reason(result), error=error or result, message=message)


def estimate_running_usage(attempt: Attempt, prices: PriceCalculator) -> Usage:
    """Returns what the open `attempt` would be charged if it were aborted now."""
    counts = copy(attempt.decoder.counts)
    if attempt.is_billable:
        _estimate_missing_counts(counts, attempt, prices)
    return _price_counts(counts, attempt, prices)


def get_error_reason(error: ErrorInfo) -> Literal["aborted", "error"]:
    return "aborted" if error.code == "aborted" else "error"


def add_warnings(terminal: TerminalEvent, warnings: list[str]) -> TerminalEvent:
    if not warnings:
        return terminal
    update = {"warnings": list(dict.fromkeys([*(terminal.message.warnings or ()), *warnings]))}
    return terminal.model_copy(update={"message": terminal.message.model_copy(update=update)})


def append_first_error(last: Error, first: Error) -> Error:
    """Add the first target's error to the message, so that a fallback's error does not hide it."""
    first_target, error = f"{first.message.provider}/{first.message.model}", last.error
    if (
        first.error.code == error.code
        or first_target == f"{last.message.provider}/{last.message.model}"
    ):
        return last
    text = (
        f"{error.message} (Before that, {first_target}: {first.error.message[:_MAX_LABEL_CHARS]})"
    )
    return Error(
        reason=last.reason,
        error=error.model_copy(update={"message": text}),
        message=last.message.model_copy(update={"error_message": text}),
    )


def _resolve_stop_reason(
    attempt: Attempt, content: list[AssistantBlock]
) -> Literal["stop", "toolUse"] | ErrorInfo:
    calls = [block for block in content if block.type == "toolCall"]
    if attempt.blocks.has_nameless_call:
        return GatewayError("malformed_tool_call", "The model made a call with no name.").info
    if any(call.arguments is None for call in calls):
        message = "The arguments of a call are not a JSON object; its `rawArguments` has them."
        return GatewayError("malformed_tool_call", message).info
    return "toolUse" if calls else "stop"


def _compute_final_usage(
    attempt: Attempt,
    result: str | ErrorInfo,
    content: list[AssistantBlock],
    prices: PriceCalculator,
) -> Usage:
    counts = attempt.decoder.counts
    # An error before any content is a rejection and is not billed, even with HTTP status 200.
    was_rejected = (
        isinstance(result, ErrorInfo)
        and result.code not in ("aborted", "timeout", "unavailable", "upstream_disconnected")
        and result is not REVOKED_KEY_ERROR
        and not attempt.blocks.has_started
    )
    if attempt.is_billable and not was_rejected:
        _estimate_missing_counts(counts, attempt, prices)
        if not counts.is_final:
            add_unreported_tool_use(counts, attempt.target, attempt.prepared.body, content)
    usage = _price_counts(counts, attempt, prices)
    prices.record_served_variant(attempt.target, counts, attempt.prepared.body)
    return usage


def _estimate_missing_counts(
    counts: TokenCounts, attempt: Attempt, prices: PriceCalculator
) -> None:
    """Fills in what was never reported. An unknown count is not zero: it is still billed."""
    if counts.input is None:
        window = prices.get_context_window(attempt.target) or UNKNOWN_CONTEXT_WINDOW
        total = get_prompt_size(attempt.request).estimate_tokens(attempt.target, window)
        counts.input, counts.is_estimated = max(total - counts.prompt_total, 0), True
    is_plausible = counts.output or counts.is_zero_output_valid or not attempt.blocks.has_started
    if counts.is_final and is_plausible:
        return
    content_bytes, thinking_bytes = attempt.blocks.count_bytes()
    reasoning = min(
        estimate_reasoning_tokens(attempt.seconds_before_output),
        attempt.prepared.max_reasoning_tokens,
    )
    hidden_reasoning_tokens = max(
        max(reasoning, counts.reasoning or 0) - estimate_tokens_from_bytes(thinking_bytes), 0
    )
    counts.output = max(
        counts.output or 0, estimate_tokens_from_bytes(content_bytes) + hidden_reasoning_tokens
    )
    counts.is_estimated = True


def _price_counts(counts: TokenCounts, attempt: Attempt, prices: PriceCalculator) -> Usage:
    if attempt.response and (tier := attempt.response.headers.get("x-gemini-service-tier")):
        counts.service_tier = counts.service_tier or parse_label(tier)
    response_model = parse_label(attempt.decoder.response_model)
    return counts.to_usage(
        prices.compute_cost(attempt.target, counts, attempt.prepared.body, response_model)
    )


def attribute_error_to_provider(
    error: ErrorInfo, target: Target, response: UpstreamResponse | None
) -> ErrorInfo:
    if error.code in _GATEWAY_ERROR_CODES or error is REVOKED_KEY_ERROR:
        return error
    provider = target.provider
    # Providers quote a rejected key. Redact before truncating, or part of the key could remain.
    message = provider.redact(error.message)
    if len(message) > _MAX_MESSAGE_CHARS:
        message = message[:_MAX_MESSAGE_CHARS] + "…"
    request_id = _sanitize_label(find_request_id(response) or error.request_id, provider)
    return error.model_copy(
        update={"provider": provider.name, "message": message, "request_id": request_id}
    )


def find_request_id(response: UpstreamResponse | None) -> str | None:
    headers = response.headers if response else {}
    return next(filter(None, map(headers.get, _REQUEST_ID_HEADERS)), None)


def _sanitize_label(value: Any, provider: Provider) -> str | None:
    if not value or not isinstance(value, str):
        return None
    return repair_surrogates(provider.redact(value)[:_MAX_LABEL_CHARS])
