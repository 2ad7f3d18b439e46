"""Reports ended requests to the metrics, the log, the request log and the tracer.

It works in batches: the same steps cost several times as much when interleaved with requests,
and requests with the same labels are counted in one step.
"""

import asyncio
import time
from collections import defaultdict
from collections.abc import Sequence
from typing import Final

from msgspec import Struct

from streamweir.accounting.attribution import resolve_attribution
from streamweir.accounting.request_log.records import (
    REFUSED,
    REFUSED_WITHOUT_KEY,
    AttemptRecord,
    RequestRecord,
)
from streamweir.accounting.request_log.redactor import RequestRedactor, redact_model_name
from streamweir.accounting.request_log.refusal_limiter import RefusalLimiter
from streamweir.accounting.request_log.writer import RequestLog
from streamweir.accounting.usage_totals import ZERO_COUNTERS, UsageCounters, sum_counters
from streamweir.common.errors import report_internal_error
from streamweir.gateway.request_context import Caller
from streamweir.stream import ErrorInfo, StreamRequest, Usage
from streamweir.stream.events import TerminalEvent
from streamweir.telemetry.logging import LogEntry, format_timestamp, write_log_entries
from streamweir.telemetry.metrics import Metrics
from streamweir.telemetry.redaction import redact_message, redact_route
from streamweir.telemetry.tracing import Span, Tracer

_BATCH_INTERVAL_SECONDS: Final = 0.25
_OMISSION_ENTRY_INTERVAL_SECONDS: Final = 5


class _AttemptGroup(Struct):
    key: str
    provider: str
    model: str
    code: str | None
    are_retries: bool
    count: int
    total: UsageCounters


class _StreamEntry(LogEntry):
    request_id: str
    stream_id: str
    key: str
    model: str
    target: str
    reason: str
    code: str | None
    attempts: int
    first_content_ms: int | None
    total_ms: int
    input: int
    output: int
    cache_read: int
    cache_write: int
    cost: float | None
    estimated: bool
    provider_status: int | None
    provider_request_id: str | None
    error: str | None
    warnings: Sequence[str]
    earlier_attempts: Sequence[dict[str, object]]


class _RefusalEntry(LogEntry):
    request_id: str
    key: str
    route: str | None
    status: int | None
    model: str | None
    code: str | None
    error: str | None


class _OmittedRefusalsEntry(LogEntry):
    count: int


def get_error_code(outcome: TerminalEvent) -> str | None:
    return outcome.error.code if outcome.type == "error" else None


def is_billed(usage: Usage, error_code: str | None) -> bool:
    return error_code is None or usage.total_tokens > 0


class UsageReporter:
    def __init__(self, metrics: Metrics, tracer: Tracer | None, request_log: RequestLog) -> None:
        self.request_log = request_log
        self.tracer = tracer
        self._metrics = metrics
        self._open_count = 0
        self._records: list[RequestRecord] = []
        self._refusals: list[RequestRecord] = []
        self._refusal_limiter = RefusalLimiter()
        self._omitted_refusal_count = 0
        self._next_omission_entry_at = 0.0
        self._spans: list[Span] = []
        self._timer: asyncio.TimerHandle | None = None

    def record_request_start(self) -> None:
        self._open_count += 1
        self._schedule_flush()

    def record_request_end(self, record: RequestRecord | None) -> None:
        self._open_count -= 1
        if record:
            self._records.append(record)
        self._schedule_flush()

    def record_span(self, span: Span) -> None:
        self._spans.append(span)
        self._schedule_flush()

    def count_limit_refusal(self, caller: Caller, code: str) -> None:
        """Counts a request that exceeds its key's limits. `record_refusal` logs it."""
        self._metrics.record_refusal(self._metrics.get_key_label(caller.name), code)

    def record_refusal(
        self, caller: Caller, error: ErrorInfo, request: StreamRequest | None = None
    ) -> None:
        """Logs a request that no provider received. `request` is None if it was not parsed."""
        now, attribution = time.time(), resolve_attribution(caller, request)
        caller.is_logged = True
        self.request_log.stats.count_refusal(now, caller.name, attribution.user)
        self._schedule_flush()
        if not self._refusal_limiter.acquire(caller.name, error.code, time.monotonic()):
            self._omitted_refusal_count += 1
            return
        model, message = "", redact_message(error.message, None)
        if request is not None:
            model = redact_model_name(request.model)
            message = RequestRedactor(request, ()).redact_error(error)
        category = REFUSED if caller.name else REFUSED_WITHOUT_KEY
        self._refusals.append(
            RequestRecord(
                category, now, caller, attribution, model, error.code, message, ZERO_COUNTERS, []
            )
        )

    def flush(self) -> None:
        if self._timer:
            self._timer.cancel()
        batch, refusals, spans = self._records, self._refusals, self._spans
        self._records, self._refusals, self._spans, self._timer = [], [], [], None
        try:
            self.request_log.add_requests(batch)
            self.request_log.add_refusals(refusals)
            write_log_entries([*map(_build_refusal_entry, refusals), *map(_build_log_entry, batch)])
            self._log_omitted_refusals()
            if self.tracer:
                self.tracer.add_spans(spans)
            self._record_attempt_metrics(_group_attempts(batch))
            self._record_stream_metrics(batch)
        except Exception as exception:
            report_internal_error(exception)

    def _log_omitted_refusals(self) -> None:
        if not self._omitted_refusal_count:
            return
        if time.monotonic() < self._next_omission_entry_at:
            self._schedule_flush()
            return
        self._next_omission_entry_at = time.monotonic() + _OMISSION_ENTRY_INTERVAL_SECONDS
        count, self._omitted_refusal_count = self._omitted_refusal_count, 0
        timestamp = format_timestamp(time.time())
        write_log_entries([_OmittedRefusalsEntry(timestamp, "info", "refusals omitted", count)])

    def _schedule_flush(self) -> None:
        if self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(_BATCH_INTERVAL_SECONDS, self.flush)

    def _record_attempt_metrics(self, attempts: Sequence[_AttemptGroup]) -> None:
        metrics = self._metrics
        # Successes first: a model gets its own label on its first success, for the whole batch.
        for group in sorted(attempts, key=lambda group: group.code is not None):
            provider, total = group.provider, group.total
            label = metrics.get_model_label(provider, group.model, has_succeeded=group.code is None)
            if total.requests:
                key_label = metrics.get_key_label(group.key)
                metrics.record_usage(key_label, provider, label, total.tokens, total.cost)
            if group.code:
                metrics.record_errors(provider, label, group.code, group.count)
            if group.are_retries:
                metrics.record_retries(provider, label, group.count)

    def _record_stream_metrics(self, batch: Sequence[RequestRecord]) -> None:
        groups: dict[tuple[str, str, str, str], list[RequestRecord]] = defaultdict(list)
        for record in batch:
            groups[record.caller.name, record.provider, record.model, record.reason].append(record)
        metrics = self._metrics
        for (key, provider, model, reason), records in groups.items():
            label = metrics.get_model_label(provider, model, has_succeeded=False)
            total_durations = [record.total_ms for record in records]
            first_content_durations = [
                record.first_content_ms for record in records if record.first_content_ms is not None
            ]
            metrics.record_streams(
                metrics.get_key_label(key),
                provider,
                label,
                reason,
                total_durations,
                first_content_durations,
            )
        metrics.open_streams.set(self._open_count)


def _group_attempts(batch: Sequence[RequestRecord]) -> list[_AttemptGroup]:
    groups: dict[tuple[str, str, str, str | None, bool], list[UsageCounters]] = defaultdict(list)
    for record in batch:
        for index, attempt in enumerate(record.attempts):
            labels = record.caller.name, attempt.provider, attempt.model, attempt.code, index > 0
            groups[labels].append(attempt.billed)
    return [
        _AttemptGroup(*labels, len(counters), sum_counters(counters))
        for labels, counters in groups.items()
    ]


def _build_refusal_entry(record: RequestRecord) -> LogEntry:
    caller = record.caller
    return _RefusalEntry(
        format_timestamp(record.started_at),
        "info",
        "refused",
        caller.request_id,
        caller.name,
        redact_route(caller.method, caller.path) if caller.method else None,
        caller.status,
        record.requested_model or None,
        record.code,
        record.message,
    )


def _build_log_entry(record: RequestRecord) -> LogEntry:
    total, attempts = record.total, record.attempts
    return _StreamEntry(
        format_timestamp(record.started_at + record.total_ms / 1000),
        "info",
        "stream",
        record.caller.request_id,
        record.stream_id,
        record.caller.name,
        record.requested_model,
        record.target_name,
        record.reason,
        record.code,
        len(attempts),
        record.first_content_ms,
        record.total_ms,
        total.input,
        total.output,
        total.cache_read,
        total.cache_write,
        None if total.unpriced else total.cost,
        total.estimated > 0,
        attempts[-1].provider_status if attempts else None,
        attempts[-1].provider_request_id if attempts else None,
        record.message,
        record.warnings,
        [*map(_describe_attempt, attempts[:-1])] if len(attempts) > 1 else (),
    )


def _describe_attempt(attempt: AttemptRecord) -> dict[str, object]:
    return {
        "target": f"{attempt.provider}/{attempt.model}",
        "code": attempt.code,
        "provider_status": attempt.provider_status,
        "provider_request_id": attempt.provider_request_id,
        "error": attempt.message,
    }
