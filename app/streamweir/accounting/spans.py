"""One span for each request, over all of its attempts, in OpenTelemetry's GenAI conventions."""

import time
from collections.abc import Callable
from functools import lru_cache
from typing import Any, Final

from streamweir.accounting.attribution import sanitize_model_name
from streamweir.accounting.usage_reporter import get_error_code, is_billed
from streamweir.gateway.request_context import RequestContext
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.provider import Provider, Target
from streamweir.providers.transport.proxies import parse_origin
from streamweir.stream import Usage
from streamweir.stream.events import TerminalEvent
from streamweir.telemetry.tracing import Span, SpanEvent

# Values of `gen_ai.provider.name`. Any other host's value is its key in `HOSTS`.
_NAMES_BY_HOST: Final = {"gemini": "gcp.gemini", "xai": "x_ai"}
# A cloud provider has the model vendor's host, with the cloud's price id.
_CLOUD_NAMES_BY_PRICE_ID: Final = {
    "aws": "aws.bedrock",
    "azure": "azure.ai.openai",
    "google": "gcp.vertex_ai",
}
_FINISH_REASONS: Final = {"toolUse": "tool_call", "aborted": "error"}


class SpanRecorder:
    """The `RequestObserver` that builds one request's span."""

    def __init__(self, context: RequestContext, add_span: Callable[[Span], None]) -> None:
        self._context = context
        self._add_span = add_span
        self._start_time = time.time()
        self._target = context.targets[0]
        self._billed_usages: list[Usage] = []
        self._events: list[SpanEvent] = []

    def on_attempt_end(self, target: Target, outcome: TerminalEvent, seconds: float) -> None:
        self._target, message, code = target, outcome.message, get_error_code(outcome)
        if is_billed(message.usage, code):
            self._billed_usages.append(message.usage)
        if code:
            attributes = {
                **_build_provider_attributes(target.provider),
                "gen_ai.request.model": sanitize_model_name(target.model),
                "error.type": code,
                "streamweir.attempt": message.timing.attempts,
                "streamweir.duration_seconds": seconds,
            }
            self._events.append(SpanEvent("streamweir.attempt.failed", attributes, time.time()))

    def on_request_end(self, terminal: TerminalEvent | None) -> None:
        if terminal is None:
            return
        context, message = self._context, terminal.message
        model = sanitize_model_name(self._target.model)
        code = get_error_code(terminal)
        finish_reason = _FINISH_REASONS.get(terminal.reason, terminal.reason)
        attributes = {
            **_build_provider_attributes(self._target.provider),
            **_build_usage_attributes(self._billed_usages),
            "gen_ai.operation.name": context.operation,
            "gen_ai.request.model": model,
            "gen_ai.response.model": message.response_model,
            "gen_ai.response.id": message.response_id,
            "error.type": code,
            "streamweir.key": context.caller.name or None,
            "streamweir.request_id": context.caller.request_id,
            "streamweir.stream_id": context.id,
            "streamweir.attempt": message.timing.attempts,
        }
        if context.operation == "chat":
            attributes |= {
                "gen_ai.request.max_tokens": context.request.max_tokens,
                "gen_ai.request.stream": True,
                "gen_ai.response.finish_reasons": [
                    code if code == "content_filter" else finish_reason
                ],
            }
        start, end, traceparent = self._start_time, time.time(), context.caller.traceparent
        self._add_span(
            Span(f"{context.operation} {model}", attributes, start, end, traceparent, self._events)
        )


@lru_cache(maxsize=256)
def _build_provider_attributes(provider: Provider) -> dict[str, Any]:
    attributes: dict[str, Any] = {"gen_ai.provider.name": _get_provider_name(provider)}
    if provider.base_url.startswith(("http://", "https://")):
        origin = parse_origin(provider.base_url)
        attributes |= {"server.address": origin.host, "server.port": origin.port}
    return attributes


def _get_provider_name(provider: Provider) -> str:
    """The operator's name for a provider is used only if its host is unknown."""
    # Bedrock has no signer if it is used with a bearer key.
    if provider.signer or provider.host.price_provider_id == "aws":
        return _CLOUD_NAMES_BY_PRICE_ID.get(provider.host.price_provider_id, provider.name)
    for name, host in HOSTS.items():
        if host == provider.host:
            return _NAMES_BY_HOST.get(name, name)
    return provider.name


def _build_usage_attributes(usages: list[Usage]) -> dict[str, Any]:
    if not usages:
        return {}
    total = sum(usages[1:], usages[0])
    return {
        "gen_ai.usage.input_tokens": total.total_tokens - total.output,
        "gen_ai.usage.output_tokens": total.output,
        "gen_ai.usage.cache_read.input_tokens": total.cache_read,
        "gen_ai.usage.cache_write.input_tokens": total.cache_write,
        "gen_ai.usage.reasoning.output_tokens": total.reasoning,
        "streamweir.cost_usd": total.cost,
    }
