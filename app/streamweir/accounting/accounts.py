"""The charges for each attempt of a request: its reservation, checkpoints and final cost."""

import asyncio
import time
from collections.abc import Callable
from typing import Final

from streamweir.accounting.attribution import resolve_attribution, sanitize_model_name
from streamweir.accounting.cost_estimator import estimate_attempt_cost
from streamweir.accounting.ledger import Ledger
from streamweir.accounting.quotas import Quota
from streamweir.accounting.request_log.records import (
    ABORTED,
    ERROR,
    OK,
    AttemptRecord,
    RequestRecord,
)
from streamweir.accounting.request_log.redactor import RequestRedactor, sanitize_request_id
from streamweir.accounting.usage_reporter import (
    UsageReporter,
    get_error_code,
    is_billed,
)
from streamweir.accounting.usage_totals import (
    ZERO_COUNTERS,
    UsageCounters,
    build_usage_counters,
    to_epoch_day,
)
from streamweir.common.errors import report_internal_error
from streamweir.common.tasks import cancel_tasks
from streamweir.gateway.request_context import RequestContext
from streamweir.gateway.terminal_event import find_request_id
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.transport import UpstreamResponse
from streamweir.stream import StreamRequest, Usage
from streamweir.stream.events import TerminalEvent

_CHECKPOINT_INTERVAL_SECONDS: Final = 1
# A batch takes about 2 ms. The checkpoint task yields to the event loop between batches.
_CHECKPOINT_BATCH_SIZE: Final = 100


class AccountManager:
    """Opens an account for each request, and checkpoints the usage of the attempts in progress."""

    def __init__(self, ledger: Ledger, reporter: UsageReporter) -> None:
        self.ledger = ledger
        self.reporter = reporter
        # For each account with an attempt in progress: its target, and its usage so far.
        self.active_attempts: dict[RequestAccount, tuple[Target, Callable[[], Usage]]] = {}
        self._task = asyncio.create_task(self._run_checkpoint_loop())

    async def close(self) -> None:
        await cancel_tasks(self._task)

    async def open_account(self, context: RequestContext, quota: Quota | None) -> "RequestAccount":
        """Takes a slot of `quota` and reserves for the first attempt, or raises `GatewayError`."""
        account = RequestAccount(context, quota, self)
        if quota:
            await account.admit(quota)
        self.reporter.record_request_start()
        return account

    async def _run_checkpoint_loop(self) -> None:
        loop, elapsed_seconds = asyncio.get_running_loop(), 0.0
        while True:
            await asyncio.sleep(_CHECKPOINT_INTERVAL_SECONDS - elapsed_seconds)
            started_at, accounts = loop.time(), [*self.active_attempts]
            for offset in range(0, len(accounts), _CHECKPOINT_BATCH_SIZE):
                self._checkpoint_accounts(accounts[offset : offset + _CHECKPOINT_BATCH_SIZE])
                await asyncio.sleep(0)
            # The list must not keep the requests of ended accounts in memory until the next round.
            accounts.clear()
            elapsed_seconds = min(loop.time() - started_at, _CHECKPOINT_INTERVAL_SECONDS / 2)

    def _checkpoint_accounts(self, accounts: "list[RequestAccount]") -> None:
        day = to_epoch_day(time.time())
        for account in accounts:
            if account not in self.active_attempts:
                continue
            target, estimate_usage = self.active_attempts[account]
            try:
                usage = estimate_usage()
                account.charge(
                    target,
                    build_usage_counters(usage) if usage.total_tokens else ZERO_COUNTERS,
                    day,
                )
            except Exception as error:
                del self.active_attempts[account]
                report_internal_error(error)
        self.ledger.save()


class RequestAccount:
    """The `Account` and `RequestObserver` of one request. Amounts are in nanodollars."""

    __slots__ = (
        "_accounts",
        "_attempts",
        "_attribution",
        "_charged",
        "_charged_day",
        "_context",
        "_fork",
        "_quota",
        "_reserved",
        "_response",
        "_response_contents",
        "_started_at",
    )  # fmt: skip

    def __init__(
        self, context: RequestContext, quota: Quota | None, accounts: AccountManager
    ) -> None:
        self._context = context
        self._attribution = resolve_attribution(context.caller, context.request)
        self._quota = quota
        self._accounts = accounts
        # The part of the current attempt's reservation that has not been charged yet.
        self._reserved = 0
        # The counters that the ledger holds for the current attempt, and their epoch day.
        self._charged, self._charged_day = ZERO_COUNTERS, 0
        self._attempts: list[AttemptRecord] = []
        self._fork: RequestAccount | None = None
        self._started_at = time.time()
        self._response: UpstreamResponse | None = None
        # What the attempts have received, which a later error may quote.
        self._response_contents: list[object] = []

    @property
    def needs_commit(self) -> bool:
        return self._accounts.ledger.needs_commit

    async def wait_for_commit(self) -> None:
        await self._accounts.ledger.wait_for_commit()

    async def admit(self, quota: Quota) -> None:
        if quota.has_budget:
            context = self._context
            self._reserved = estimate_attempt_cost(
                context.snapshot, context.request, context.targets[0], context.prepared
            )
        await quota.acquire(self._reserved)

    async def reserve(
        self, request: StreamRequest, target: Target, prepared: PreparedRequest
    ) -> None:
        context = self._context
        context.snapshot.keys.check_body_tools(context.caller.name, target, prepared.body)
        if self._quota and self._quota.has_budget:
            amount = estimate_attempt_cost(context.snapshot, request, target, prepared)
            # The reservation of an attempt that cost nothing carries over to the next one.
            if amount > self._reserved:
                await self._quota.increase_reservation(self._reserved, amount)
                self._reserved = amount

    def track_attempt(self, target: Target, estimate_usage: Callable[[], Usage]) -> None:
        self._accounts.active_attempts[self] = target, estimate_usage

    def record_response(self, response: UpstreamResponse | None) -> None:
        self._response = response

    def fork(self) -> "RequestAccount":
        self._fork = RequestAccount(self._context, self._quota, self._accounts)
        self._fork._attempts = self._attempts
        self._fork._response_contents = self._response_contents
        return self._fork

    def charge(self, target: Target, counters: UsageCounters, day: int) -> None:
        """Replace the current attempt's charge with `counters`, in the ledger and in the budget."""
        previous, previous_day = self._charged, self._charged_day
        if counters == previous and (day == previous_day or not counters.requests):
            return
        self._charged, self._charged_day = counters, day
        if not previous.requests:
            self._apply_charge(target, counters, day)
        elif day == previous_day:
            self._apply_charge(target, counters - previous, day)
        else:
            self._apply_charge(target, ZERO_COUNTERS - previous, previous_day)
            self._apply_charge(target, counters, day)

    def on_attempt_end(self, target: Target, outcome: TerminalEvent, seconds: float) -> None:
        """Runs before the terminal event is sent, so that a crash loses no finished response."""
        self._accounts.active_attempts.pop(self, None)
        usage, code = outcome.message.usage, get_error_code(outcome)
        counters = build_usage_counters(usage) if is_billed(usage, code) else ZERO_COUNTERS
        self.charge(target, counters, to_epoch_day(time.time()))
        self._accounts.ledger.save()
        self._charged = ZERO_COUNTERS
        self._response_contents.append(outcome.message.content)
        self._attempts.append(self._build_attempt_record(target, outcome, seconds, counters))
        if self._quota and counters.nanodollars:
            self._quota.reduce_reservation(self._reserved)
            self._reserved = 0

    def on_request_end(self, terminal: TerminalEvent | None) -> None:
        if self._quota:
            self._quota.release(self._reserved + (self._fork._reserved if self._fork else 0))
        self._context.caller.is_logged |= terminal is not None
        self._accounts.reporter.record_request_end(
            self._build_record(terminal) if terminal else None
        )

    def _apply_charge(self, target: Target, change: UsageCounters, day: int) -> None:
        key_name, model = self._context.caller.name, sanitize_model_name(target.model)
        self._accounts.ledger.add(
            day, key_name, target.provider.name, model, change, self._attribution
        )
        if self._quota:
            # Spending uses up the reservation, so that the budget does not count it twice.
            used = min(change.nanodollars, self._reserved)
            self._reserved -= used
            self._quota.reduce_reservation(used)

    def _create_redactor(self) -> RequestRedactor:
        context = self._context
        return RequestRedactor(context.request, context.targets, self._response_contents)

    def _build_attempt_record(
        self, target: Target, outcome: TerminalEvent, seconds: float, billed: UsageCounters
    ) -> AttemptRecord:
        response, self._response = self._response, None
        timing, duration_ms = outcome.message.timing, round(seconds * 1000)
        record = AttemptRecord(
            target.provider.name,
            sanitize_model_name(target.model),
            max(timing.total_ms - duration_ms, 0),
            timing.first_content_ms,
            duration_ms,
            response.status if response else None,
            find_request_id(response),
            None,
            None,
            billed,
        )
        if outcome.type == "error":
            error = outcome.error
            record.code, record.message = error.code, self._create_redactor().redact_error(error)
            record.provider_status = error.status or record.provider_status
            record.provider_request_id = error.request_id or record.provider_request_id
        if record.provider_request_id:
            record.provider_request_id = sanitize_request_id(record.provider_request_id, target)
        return record

    def _build_record(self, terminal: TerminalEvent) -> RequestRecord:
        context, message = self._context, terminal.message
        total = ZERO_COUNTERS
        for attempt in self._attempts:
            total = attempt.billed if total is ZERO_COUNTERS else total + attempt.billed
        record = RequestRecord(
            OK,
            self._started_at,
            context.caller,
            self._attribution,
            sanitize_model_name(context.request.model),
            None,
            None,
            total,
            self._attempts,
            self._create_redactor().redact_warnings(message.warnings) if message.warnings else (),
            context.id,
            message.provider,
            sanitize_model_name(message.model),
            terminal.reason,
            message.timing.first_content_ms,
            message.timing.total_ms,
        )
        if terminal.type == "error":
            record.category = ABORTED if terminal.reason == "aborted" else ERROR
            record.code = terminal.error.code
            record.message = self._create_redactor().redact_error(terminal.error)
        return record
