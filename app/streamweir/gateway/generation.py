"""One request from its `start` event to its terminal event."""

import asyncio
from collections.abc import Callable
from typing import Any

from streamweir.common.errors import report_internal_error
from streamweir.common.offload import deallocate_incrementally
from streamweir.gateway.attempt import GatewayServices
from streamweir.gateway.attempt_loop import AttemptLoop
from streamweir.gateway.event_dispatcher import EventDispatcher, EventSink
from streamweir.gateway.hedging import HedgedRace
from streamweir.gateway.prompt_release import manage_request_memory
from streamweir.gateway.request_context import RequestContext
from streamweir.gateway.retries import AttemptIterator
from streamweir.providers.decoding.decoder import Decoder
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.provider import Target
from streamweir.storage.streams.recovery import build_error_event
from streamweir.stream import ErrorInfo, Start, Usage
from streamweir.stream.events import TerminalEvent


class Generation:
    def __init__(
        self,
        context: RequestContext,
        sink: EventSink,
        services: GatewayServices,
        on_end: Callable[[str], None],
    ) -> None:
        request, snapshot, event_loop = context.request, context.snapshot, services.timer.loop
        self.context = context
        self._on_end = on_end
        self._clock = event_loop.time
        self._dispatcher = dispatcher = EventDispatcher(request, sink, services.timer)
        dispatcher.on_failure = self.abort
        # Set while the terminal event waits for the ledger's commit.
        self._terminal: TerminalEvent | None = None
        policy = snapshot.router.resolve_policy(request)
        attempts = AttemptIterator(
            context.targets,
            snapshot.settings.retry,
            services.target_health,
            is_balanced=policy.is_balanced,
        )
        loop = AttemptLoop(context, policy, attempts, dispatcher, services, self._clock())
        self._runner: AttemptLoop | HedgedRace = loop
        if policy.hedge_after_ms is not None and attempts.has_fallback and _is_streamed(context):
            self._runner = HedgedRace(loop, dispatcher.coalescer, policy.hedge_after_ms / 1000)
        sink.write([Start(id=context.id, model=request.model)])
        # None once the stream has ended.
        self._task: asyncio.Task[None] | None = event_loop.create_task(self._run())
        manage_request_memory(context, self._task, self._get_loop)

    @property
    def target(self) -> Target:
        """The current attempt's target."""
        return self._get_loop().attempt.target

    @property
    def decoder(self) -> Decoder[Any]:
        """The current attempt's decoder, for response details that no event carries."""
        return self._get_loop().attempt.decoder

    @property
    def is_thinking_omitted(self) -> bool:
        return self._get_loop().is_thinking_omitted

    def get_block_target(self, content_index: int) -> Target:
        """Returns the target that started the block, which may not be the current one."""
        response = self._get_loop().continued_response
        return response.get_block_target(content_index) if response else self.target

    def minimize_latency(self) -> None:
        """First content no longer waits for the usage, which can take one more write."""
        self._dispatcher.is_eager = True

    def abort(self, error: ErrorInfo) -> None:
        """Write the terminal event synchronously, at any stage, unless the stream has ended."""
        if self._task:
            self._task.cancel()
            self._end_with_error(error)

    def _get_loop(self) -> AttemptLoop:
        runner = self._runner
        return runner.leader if isinstance(runner, HedgedRace) else runner

    async def _run(self) -> None:
        try:
            terminal = await self._runner.run()
            account = self.context.account
            if account and account.needs_commit:
                self._terminal = terminal
                self._get_loop().attempt.close()
                await account.wait_for_commit()
            self._end(terminal)
        except asyncio.CancelledError:
            # Not raised after an abort: the task would keep the traceback, and so the request.
            if self._task:
                raise
        except Exception as exception:
            error = report_internal_error(exception).info
            if self._task:
                self._end_with_error(error)
        finally:
            self._get_loop().attempt.close()

    def _end_with_error(self, error: ErrorInfo) -> None:
        try:
            terminal = self._terminal or self._runner.interrupt(error)
        except Exception as exception:
            # The stream must end even if its usage cannot be computed, or it would block a drain.
            error = report_internal_error(exception).info
            terminal = build_error_event(error, self.context.request.model, [], Usage())
        self._end(terminal)

    def _end(self, terminal: TerminalEvent) -> None:
        context = self.context
        self._task = self._dispatcher.on_failure = None
        self._on_end(context.id)
        self._dispatcher.coalescer.push(terminal)
        try:
            self._dispatcher.dispatch_due_events(self._clock())
        finally:
            context.end(terminal)
        if context.prepared.is_large:
            deallocate_incrementally([context.request.messages, *context.prepared.body.values()])


def _is_streamed(context: RequestContext) -> bool:
    """An unstreamed provider response has no early content, so a hedge would always start."""
    source = get_request_source(context.request)
    has_passthrough = any(target.provider.is_passthrough for target in context.targets)
    return source is None or source.is_streamed or not has_passthrough
