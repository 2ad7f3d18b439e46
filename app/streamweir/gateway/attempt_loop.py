"""Runs the attempts for one response: retries, fallbacks, paused turns and continuations."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from streamweir.common.errors import GatewayError
from streamweir.common.offload import offload_if_large
from streamweir.gateway.attempt import Attempt, GatewayServices
from streamweir.gateway.continuation.response import ContinuedResponse
from streamweir.gateway.continuation.splicer import Splicer
from streamweir.gateway.event_dispatcher import EventDispatcher
from streamweir.gateway.request_context import Account, RequestContext, RequestObserver
from streamweir.gateway.retries import AttemptIterator
from streamweir.gateway.routing import RoutingPolicy
from streamweir.gateway.state_grant import check_account_files
from streamweir.gateway.terminal_event import (
    add_warnings,
    append_first_error,
    build_terminal_event,
    estimate_running_usage,
)
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.decoding.block_builder import BlockEventSink
from streamweir.providers.decoding.decoder import StopOutcome
from streamweir.providers.encoding.translator import format_skip_warning, has_default_summary
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.token_estimator import preload_prompt_size
from streamweir.stream import Coalescer, Done, Error, ErrorInfo, StreamRequest, Timing, Usage
from streamweir.stream.events import TerminalEvent


class AttemptLoop:
    """A generation has one loop, or two while it hedges."""

    def __init__(
        self,
        context: RequestContext,
        policy: RoutingPolicy,
        attempts: AttemptIterator,
        dispatcher: EventDispatcher,
        services: GatewayServices,
        started_at: float,
    ) -> None:
        self.attempts = attempts
        self.attempt_count = 0
        self.warnings: list[str] = []
        # Whether a target rejected the replayed thinking, so that the next attempt omits it.
        self.is_thinking_omitted = False
        # Once set, a paused turn can no longer be resumed.
        self.is_conversation_released = False
        self.continued_response: ContinuedResponse | None = None
        self._context = context
        self._policy = policy
        self._dispatcher = dispatcher
        self._services = services
        self._started_at = started_at
        self._account: Account | None = context.account
        self._observers: Sequence[RequestObserver] = context.observers
        self._event_sink: BlockEventSink | None = None
        self._failures: list[Error] = []
        self._create_attempt(context.targets[0], context.request, context.prepared)
        # Admission has prepared the first attempt, unless its target is skipped.
        self._is_prepared = attempts.target == context.targets[0]

    @property
    def has_content(self) -> bool:
        return self.attempt.blocks.has_started or self.continued_response is not None

    @property
    def may_need_conversation(self) -> bool:
        """Whether another attempt may follow one that has content."""
        attempt = self.attempt
        adapter = ADAPTERS[attempt.target.provider.api]
        expects_continuation = self._policy.continues or adapter.can_pause(attempt.prepared.body)
        return bool(self.continued_response) or (expects_continuation and attempt.can_be_continued)

    def fork(self) -> "AttemptLoop | None":
        """Returns a concurrent loop for the next target, or None if no target remains."""
        if (attempts := self.attempts.fork()) is None:
            return None
        context = self._context
        loop = AttemptLoop(
            context, self._policy, attempts, self._dispatcher, self._services, self._started_at
        )
        loop._is_prepared = False
        if context.account:
            loop._account = account = context.account.fork()
            loop._observers = [
                account if observer is context.account else observer
                for observer in context.observers
            ]
        return loop

    def redirect_events(self, sink: BlockEventSink) -> None:
        """Applies to the current attempt and to later ones."""
        self._event_sink = sink
        self.attempt.redirect_events(sink)

    async def run(self) -> TerminalEvent:
        """Raises `GatewayError` if no attempt could be prepared."""
        terminal: TerminalEvent | None = None
        async for _ in self.attempts:
            if not self._is_prepared:
                warning_count = len(self.warnings)
                try:
                    await self.attempts.select_target(self._prepare_attempt, self._record_skip)
                except GatewayError:
                    if terminal is None:
                        raise
                    terminal = add_warnings(terminal, self.warnings[warning_count:])
                    break
            self._start_attempt()
            outcome = await self.attempt.run()
            if self._policy.continues and isinstance(outcome, ErrorInfo):
                # A model that is asked to continue a complete response would add text to it.
                outcome = self.attempt.resolve_interruption(outcome)
            terminal = self._finish_attempt(outcome)
            if isinstance(terminal, Error):
                terminal = self._handle_failure(terminal)
            else:
                self._services.target_health.in_cooldown.discard(self.attempt.target)
                if self.continued_response is None:
                    return terminal
                self._resume_if_paused(self.continued_response)
        assert terminal is not None
        if response := self.continued_response:
            return await response.validate_output(response.end(terminal))
        if isinstance(terminal, Error):
            return append_first_error(terminal, self._failures[0])
        return terminal

    def interrupt(self, error: ErrorInfo) -> TerminalEvent:
        """Ends the response synchronously. The caller cancels the task that awaits `run`."""
        terminal = self._finish_attempt(error)
        return self.continued_response.end(terminal) if self.continued_response else terminal

    def _start_attempt(self) -> None:
        attempt, health = self.attempt, self._services.target_health
        self.attempt_count += 1
        self.is_attempt_running, self._is_prepared = True, False
        if self._policy.is_balanced:
            attempt.on_headers = partial(health.record_rate_limits, attempt.target)
        if self.continued_response:
            self.continued_response.start_attempt(attempt)
        if self._account:
            estimate_usage = partial(estimate_running_usage, attempt, self._context.snapshot.prices)
            self._account.track_attempt(attempt.target, estimate_usage)

    def _handle_failure(self, terminal: Error) -> TerminalEvent:
        """Schedules the next attempt, if there can be one."""
        failed, attempts, response = self.attempt, self.attempts, self.continued_response
        self._failures.append(terminal)
        # A response can be complete and billed although it has no content block.
        is_billed_response = failed.decoder.raw_stop_reason and failed.decoder.counts.output
        if failed.blocks.has_started:
            if not (response and self._can_recover(response, terminal.error)):
                return terminal
            response.set_pause(None)
            if not response.has_output_budget(failed.target):
                return Done(reason="length", message=terminal.message)
            attempts.schedule_retry(terminal.error)
        elif is_billed_response:
            return terminal
        elif self._adjust_rejected_request(failed, terminal.error):
            attempts.schedule_repeat()
        elif response or not self._context.is_single_attempt:
            attempts.schedule_retry(terminal.error)
        if attempts.target != failed.target:
            self.is_thinking_omitted = False
            if response:
                # Only the target that paused a turn can resume it.
                response.set_pause(None)
        if attempts.is_scheduled:
            self._replace_finished_attempt()
        return terminal

    def _can_recover(self, response: ContinuedResponse, error: ErrorInfo) -> bool:
        return self._policy.continues and error.retryable and response.can_express_join()

    def _adjust_rejected_request(self, failed: Attempt, error: ErrorInfo) -> bool:
        """Returns True if the target rejected a part that the next attempt will omit."""
        response = self.continued_response
        if failed.is_thinking_rejected and not self.is_thinking_omitted:
            self.is_thinking_omitted = True
        elif failed.is_summary_rejected and has_default_summary(
            failed.request, failed.target, failed.prepared
        ):
            self._services.target_health.record_summary_rejection(failed.target)
        elif response and response.is_prefill and error.code == "invalid_request":
            response.allows_prefill = False
        else:
            return False
        return True

    def _resume_if_paused(self, response: ContinuedResponse) -> None:
        limit = self._context.snapshot.settings.limits.turn_continuations
        if (pause := self.attempt.get_pause()) and response.pause_count < limit:
            response.set_pause(pause)
            if not self._policy.continues:
                self.attempts.remove_fallbacks()
            self.attempts.schedule_repeat()
            self._replace_finished_attempt()

    def _replace_finished_attempt(self) -> None:
        """An abort before the next attempt must not finish the previous one a second time."""
        attempt = self.attempt
        attempt.close()
        if self.continued_response:
            # Otherwise the attempt's last events would wait for the next attempt's first bytes.
            self._dispatcher.schedule_flush()
        self._create_attempt(attempt.target, attempt.request, attempt.prepared)

    async def _prepare_attempt(self, target: Target) -> None:
        """Raises `GatewayError` if `target` cannot take the request or the budget cannot pay."""
        context, response = self._context, self.continued_response
        request, prepared, translator = (
            context.request,
            context.prepared,
            context.snapshot.translator,
        )
        if response:
            request = response.build_request(translator.catalog.get_rules(target))
            await preload_prompt_size(request)
        without_summary = target in self._services.target_health.rejecting_summary
        if response or target != context.targets[0] or self.is_thinking_omitted or without_summary:
            prepare = partial(
                translator.prepare,
                without_thinking=self.is_thinking_omitted,
                without_summary=without_summary,
            )
            prepared = await offload_if_large(prepare, request, target)
            check_account_files(context.snapshot, context.caller.name, prepared)
        if response:
            prepared = response.adjust_prepared(prepared)
        if self._account:
            await self._account.reserve(request, target, prepared)
        self._create_attempt(target, request, prepared)

    def _record_skip(self, target: Target, error: GatewayError) -> bool:
        """Any target may be skipped, since the request has already been admitted."""
        self.warnings.append(format_skip_warning(target, str(error)))
        if self.continued_response and self.attempts.has_fallback:
            self.continued_response.set_pause(None)
        return True

    def _create_attempt(
        self, target: Target, request: StreamRequest, prepared: PreparedRequest
    ) -> None:
        is_first_part = not (self.continued_response or prepared.passthrough)
        if self._policy.continues and request.stop and is_first_part:
            # A provider would deliver the first half of a stop sequence that spans a join.
            prepared = replace(prepared, stop_sequences=tuple(request.stop))
        settings = self._context.snapshot.settings
        self.attempt = Attempt(
            target, request, prepared, self._dispatcher, settings, self._services
        )
        if self._event_sink:
            self.attempt.redirect_events(self._event_sink)
        self.is_attempt_running = False

    def _finish_attempt(self, outcome: StopOutcome | ErrorInfo) -> TerminalEvent:
        attempt, response = self.attempt, self.continued_response
        now = self._services.timer.loop.time()
        was_running, self.is_attempt_running = self.is_attempt_running, False
        closing_events = None
        if response:
            response.splicer.suspend(is_truncated=outcome != "stop")
        elif was_running and (
            (self._policy.continues and attempt.can_be_continued)
            or (outcome == "length" and attempt.get_pause() and not self.is_conversation_released)
        ):
            # The end event of an open text block must not reach the client yet.
            attempt.redirect_events(closing_events := Coalescer(0))
        timing = Timing(
            first_content_ms=self._get_elapsed_ms(attempt.first_content_at or now)
            if attempt.blocks.has_started
            else None,
            total_ms=self._get_elapsed_ms(now),
            attempts=self.attempt_count,
        )
        prices = self._context.snapshot.prices
        terminal = build_terminal_event(attempt, outcome, prices, timing, self.warnings)
        if was_running:
            if self._account:
                self._account.record_response(attempt.response)
            for observer in self._observers:
                observer.on_attempt_end(attempt.target, terminal, now - attempt.started_at)
            if response:
                response.record_attempt(attempt, terminal)
        if closing_events:
            self.continued_response = self._create_continued_response(terminal, closing_events)
        return terminal

    def _create_continued_response(
        self, terminal: TerminalEvent, closing_events: Coalescer
    ) -> ContinuedResponse:
        attempt, coalescer = self.attempt, self._dispatcher.coalescer
        stop_sequences = attempt.prepared.stop_sequences
        splicer = Splicer(coalescer, terminal.message, closing_events.flush(), stop_sequences)
        earlier_usage = sum((failure.message.usage for failure in self._failures), Usage())
        return ContinuedResponse(attempt, terminal, splicer, earlier_usage)

    def _get_elapsed_ms(self, timestamp: float) -> int:
        return round((timestamp - self._started_at) * 1000)
