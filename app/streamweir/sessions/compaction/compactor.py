"""Keeps the context within the model's window: decides when to compact, and runs the steps."""

import asyncio
from collections.abc import Sequence
from typing import Final, NamedTuple

from streamweir.common.errors import GatewayError
from streamweir.providers.token_estimator import estimate_message_tokens, estimate_tokens_from_bytes
from streamweir.sessions.compaction.summaries import Summarizer
from streamweir.sessions.compaction.truncation import (
    TokenBudget,
    compute_token_budget,
    find_cut_index,
    remove_context_references,
    remove_provider_output,
    replace_result_with_stub,
    truncate_results,
)
from streamweir.sessions.run import ModelClient, RunContext
from streamweir.sessions.session import Checkpoint
from streamweir.stream import Message, Tool
from streamweir.stream.agent_events import (
    AutoCompactionEnd,
    AutoCompactionStart,
    CompactionReason,
)
from streamweir.stream.sessions import Compaction

# The context must shrink to this ratio, or it would soon be compacted again, and each
# compaction invalidates the prompt cache.
_TARGET_SIZE_RATIO: Final = 0.7
# A failed summary is billed, and an immediate retry is likely to fail too.
_FAILURE_BACKOFF_TURNS: Final = 5
_MAX_TOKEN_DENSITY: Final = 4
# Used for a manual or overflow compaction if the model's window is unknown.
_DEFAULT_CONTEXT_WINDOW: Final = 128_000
_MIN_CONTEXT_WINDOW: Final = 4096


class CompactionPlan(NamedTuple):
    """`budget` is in estimated tokens. The messages from `cut_index` on are kept."""

    budget: TokenBudget
    cut_index: int


class Compactor:
    def __init__(self, run: RunContext, tools: Sequence[Tool]) -> None:
        options = run.session.options
        self._run = run
        self._session = run.session
        self._settings = options.compaction or Compaction()
        prompt_bytes = len((options.system_prompt or "").encode())
        self._fixed_tokens = estimate_tokens_from_bytes(
            prompt_bytes + sum(len(tool.to_json()) for tool in tools)
        )

    def estimate_context_tokens(self) -> int:
        return (
            self._estimate_tokens(self._session.build_checkpoint())
            + self._session.state.token_estimate_error
        )

    async def compact_if_needed(self, model_window: int | None) -> None:
        window, state = self._settings.context_window or model_window, self._session.state
        if (
            not window
            or not self._settings.enabled
            or state.turn_count < state.next_compaction_turn
        ):
            return
        budget = self._compute_budget(window)
        if self.estimate_context_tokens() > budget.limit and (
            plan := await self._plan_compaction(budget)
        ):
            await self.run_compaction(plan, "threshold")

    async def plan_overflow_compaction(self, client: ModelClient) -> CompactionPlan | None:
        """Plan for a window no larger than the rejected context. None if it cannot shrink."""
        if not self._settings.enabled:
            return None
        tokens = self.estimate_context_tokens()
        limit, keep_tokens = self._compute_budget(
            min(self._get_context_window(client), max(tokens, _MIN_CONTEXT_WINDOW))
        )
        return await self._plan_compaction(TokenBudget(limit, min(keep_tokens, tokens // 4)))

    async def run_manual_compaction(self, client: ModelClient, instructions: str | None) -> None:
        """Raises `GatewayError`."""
        budget = self._compute_budget(self._get_context_window(client))
        if plan := await self._plan_compaction(budget):
            await self._apply_plan(plan, "manual", instructions)

    async def run_compaction(self, plan: CompactionPlan, reason: CompactionReason) -> None:
        """On failure the context is unchanged, and the run continues with it."""
        run, tokens_before, error = self._run, self.estimate_context_tokens(), None
        run.emit_events(AutoCompactionStart(reason=reason))
        await run.commit()
        try:
            await self._apply_plan(plan, reason, None)
        except GatewayError as exception:
            error = exception.info
            if not run.control.stop_error:
                run.session.state.next_compaction_turn = (
                    run.session.state.turn_count + _FAILURE_BACKOFF_TURNS
                )
        run.emit_events(
            AutoCompactionEnd(
                tokens_before=tokens_before,
                tokens_after=self.estimate_context_tokens(),
                error=error,
            )
        )
        await run.commit()

    def _get_context_window(self, client: ModelClient) -> int:
        return (
            self._settings.context_window or client.get_context_window() or _DEFAULT_CONTEXT_WINDOW
        )

    def _compute_budget(self, window: int) -> TokenBudget:
        return compute_token_budget(window, self._settings, self._session.options.max_tokens)

    def _estimate_tokens(self, context: Checkpoint) -> int:
        return self._fixed_tokens + estimate_message_tokens(context.build_model_messages())

    async def _plan_compaction(self, budget: TokenBudget) -> CompactionPlan | None:
        """Runs in a thread, because a session can be created with a very long history."""
        return await asyncio.to_thread(self._build_plan, budget)

    def _build_plan(self, budget: TokenBudget) -> CompactionPlan | None:
        context = self._session.build_checkpoint()
        # Scale the budget by the ratio of the provider's token count to the estimate.
        density = self.estimate_context_tokens() / max(self._estimate_tokens(context), 1)
        density = min(density, _MAX_TOKEN_DENSITY) or 1
        # A file can exceed even the scaled estimate, so keep at most half of the tokens.
        keep_tokens = min(
            int(budget.keep_tokens / density), estimate_message_tokens(context.messages) // 2
        )
        budget = TokenBudget(int(budget.limit / density), keep_tokens)
        cut_index = find_cut_index(context.messages, budget.keep_tokens)
        if cut_index == 0 and self._truncate_to_budget(context, budget) == context:
            return None
        return CompactionPlan(budget, cut_index)

    async def _apply_plan(
        self, plan: CompactionPlan, reason: CompactionReason, instructions: str | None
    ) -> None:
        run, session, (budget, cut_index) = self._run, self._session, plan
        older_messages, summary = session.messages[:cut_index], session.summary
        recent_messages = list(map(remove_context_references, session.messages[cut_index:]))
        hook_summary = None
        if hook := run.hooks.before_compact:
            removed_messages = Checkpoint(
                summary=summary, messages=older_messages
            ).build_model_messages()
            hook_summary = await run.control.run_cancellable(
                hook.invoke(str, removed_messages, run.hook_context)
            )
        context = None
        if reason == "threshold" and not hook_summary:
            context = await asyncio.to_thread(
                self._stub_older_results, older_messages, recent_messages, budget
            )
        if context is None:
            summarizer = Summarizer(run, budget.limit, instructions)
            summary = hook_summary or await summarizer.summarize(summary, older_messages) or None
            context = self._truncate_to_budget(
                Checkpoint(summary=summary, messages=recent_messages), budget
            )
        session.apply_checkpoint(context)

    def _stub_older_results(
        self, older_messages: list[Message], recent_messages: list[Message], budget: TokenBudget
    ) -> Checkpoint | None:
        """Return None if the stubs would not shrink the context to `_TARGET_SIZE_RATIO`."""
        stubs = [
            remove_context_references(replace_result_with_stub(message))
            for message in remove_provider_output(older_messages)
        ]
        context = Checkpoint(summary=self._session.summary, messages=stubs + recent_messages)
        tokens_before = min(budget.limit, self._estimate_tokens(self._session.build_checkpoint()))
        target_tokens = tokens_before * _TARGET_SIZE_RATIO
        return context if self._estimate_tokens(context) <= target_tokens else None

    def _truncate_to_budget(self, context: Checkpoint, budget: TokenBudget) -> Checkpoint:
        if self._estimate_tokens(context) <= budget.limit:
            return context
        overhead_tokens = self._estimate_tokens(context) - estimate_message_tokens(context.messages)
        available_tokens = budget.limit * _TARGET_SIZE_RATIO - overhead_tokens
        messages = truncate_results(remove_provider_output(context.messages), available_tokens)
        return Checkpoint(summary=context.summary, messages=messages)
