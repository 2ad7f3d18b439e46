"""Generates one assistant message, across guardrail interruptions, retries and context overflow."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.providers.token_estimator import estimate_prompt_tokens
from streamweir.sessions.agent.model_client import build_model_request
from streamweir.sessions.compaction.compactor import Compactor
from streamweir.sessions.compaction.truncation import remove_thinking
from streamweir.sessions.guardrails.factory import Guardrails
from streamweir.sessions.guardrails.stream_filter import GuardrailSink
from streamweir.sessions.run import ModelClient, RunContext
from streamweir.stream import AssistantMessage, Error, Message, StreamRequest, Text, Tool
from streamweir.stream.agent_events import (
    AutoRetryEnd,
    AutoRetryStart,
    DiscardReason,
    MessageDiscarded,
)

MAX_INTERRUPTIONS: Final = 3

# A provider may report a file that it rejects with any of these error codes.
_FILE_REJECTION_CODES: Final = ("invalid_request", "too_large", "content_filter")
_FILE_PLACEHOLDER: Final = Text(text="[A file was left out here, because the provider refused it.]")
_MALFORMED_CALL_REMINDER: Final = (
    "Your last tool call was not run. It needs a name and a JSON object."
)


@dataclass(slots=True)
class _MessageState:
    """What the attempts for one message share."""

    client: ModelClient
    # The user message that the model responds to, or None if it responds to tool results.
    prompt: Message | None
    retry_count: int = 0
    has_overflowed: bool = False
    omits_files: bool = False


class MessageGenerator:
    """One instance serves all turns of a run."""

    def __init__(self, run: RunContext, guardrails: Guardrails, tools: Sequence[Tool]) -> None:
        self._run = run
        self._session = run.session
        self._guardrails = guardrails
        self._tools = tools
        self._compactor = Compactor(run, tools)
        self._interruption_count = 0

    async def generate_message(self, *, is_prompted: bool) -> AssistantMessage:
        """Add the message to the session and return it.

        Raises `GatewayError` to end the run, after adding any partial message.
        """
        options, message = self._session.options, None
        client = self._run.create_model_client(options.model, options.fallbacks or ())
        state = _MessageState(client, self._session.messages[-1] if is_prompted else None)
        try:
            async for _ in client.attempts:
                message = await self._run_attempt(state)
        finally:
            if state.retry_count:
                self._run.emit_events(AutoRetryEnd(success=message is not None))
        assert message is not None, "an attempt without a message schedules another or raises"
        return message

    async def _run_attempt(self, state: _MessageState) -> AssistantMessage | None:
        """Return the message, or None after scheduling another attempt."""
        run, session, is_prompted = self._run, self._session, state.prompt is not None
        session.add_reminders()
        await run.commit()
        await self._compactor.compact_if_needed(state.client.get_context_window())
        context = session.build_checkpoint()
        if state.omits_files:
            context = session.build_checkpoint(_remove_rejected_files(session.messages))
        request = build_model_request(
            session.options, context.build_model_messages(), self._tools, is_prompted=is_prompted
        )
        sink = GuardrailSink(session, *self._guardrails, run.publisher)
        try:
            terminal, is_thinking_omitted = await run.call_model(state.client, request, sink)
        except GatewayError as error:
            if error.info.code == "permission" and session.messages[-1] is state.prompt:
                # If the prompt stayed in the context, the hook would reject every later request.
                session.remove_last_prompt()
            raise
        if sink.is_interrupted:
            self._handle_interruption(sink, terminal.message)
            state.client.attempts.schedule_repeat()
            return None
        self._record_reminders(sink)
        if isinstance(terminal, Error):
            if not await self._compact_after_overflow(state, terminal):
                await self._schedule_retry(state, terminal)
            return None
        if is_thinking_omitted:
            context = session.build_checkpoint(list(map(remove_thinking, context.messages)))
        if context.messages is not session.messages:
            # Persist the omissions, or the first attempt of every later turn would fail too.
            session.apply_checkpoint(context)
        self._accept_message(sink, terminal.message, request)
        return terminal.message

    def _handle_interruption(self, sink: GuardrailSink, message: AssistantMessage) -> None:
        """Discard an interrupted message. Raises `GatewayError` if it may not be regenerated."""
        if any(rule.action == "block" for rule in self._guardrails.rule_set.rules):
            # Blocked text must not be stored, and the part after the interruption is unchecked.
            message = message.model_copy(update={"content": []})
        self._discard_message(message, "guard" if sink.guard_event else "rule")
        if sink.error:
            raise GatewayError.from_info(sink.error)
        for rule in sink.triggered_rules:
            if rule.action == "block":
                self._record_reminders(sink)
                raise GatewayError("content_filter", f"The rule {rule.name!r} blocked the answer.")
        self._interruption_count += 1
        if self._interruption_count > MAX_INTERRUPTIONS:
            raise GatewayError(
                "content_filter",
                f"Rules or the guard interrupted more than {MAX_INTERRUPTIONS} messages in a run.",
            )
        self._record_reminders(sink)

    async def _compact_after_overflow(self, state: _MessageState, terminal: Error) -> bool:
        """Return whether a repeat is scheduled. That happens at most once for each message."""
        if terminal.error.code != "context_overflow" or state.has_overflowed:
            return False
        plan = await self._compactor.plan_overflow_compaction(state.client)
        if plan is None:
            return False
        state.has_overflowed = True
        self._discard_message(terminal.message, "context_overflow")
        await self._compactor.run_compaction(plan, "overflow")
        state.client.attempts.schedule_repeat()
        return True

    async def _schedule_retry(self, state: _MessageState, terminal: Error) -> None:
        """Raises `GatewayError` if no retry or fallback remains."""
        run, error, attempts = self._run, terminal.error, state.client.attempts
        delay = None if run.control.stop_error else attempts.schedule_retry(error)
        can_omit_files = error.code in _FILE_REJECTION_CODES and not state.omits_files
        if delay is None and can_omit_files and _remove_rejected_files(self._session.messages):
            delay, state.omits_files = 0, True
            attempts.schedule_repeat()
        if delay is None:
            self._session.add_message(terminal.message)
            raise GatewayError.from_info(error)
        state.retry_count += 1
        self._discard_message(terminal.message, "retry")
        if error.code == "malformed_tool_call":
            self._session.state.reminders.append(_MALFORMED_CALL_REMINDER)
        run.emit_events(
            AutoRetryStart(
                attempt=state.retry_count,
                max_attempts=attempts.max_attempts,
                delay_ms=round(delay * 1000),
                error=error,
            )
        )
        await run.commit()
        run.control.raise_if_stopped()

    def _accept_message(
        self, sink: GuardrailSink, message: AssistantMessage, request: StreamRequest
    ) -> None:
        state = self._session.state
        state.turn_count += 1
        state.edited_paths |= sink.edited_paths
        if _has_single_prompt_usage(message):
            prompt_tokens = message.usage.total_tokens - message.usage.output
            state.token_estimate_error = max(prompt_tokens - estimate_prompt_tokens(request), 0)
        self._session.add_message(message)

    def _discard_message(self, message: AssistantMessage, reason: DiscardReason) -> None:
        self._run.emit_events(MessageDiscarded(reason=reason))
        self._session.discard_message(message, reason)

    def _record_reminders(self, sink: GuardrailSink) -> None:
        state = self._session.state
        for rule in sink.triggered_rules:
            state.record_rule_trigger(rule)
            state.reminders.append(rule.reminder)
        if sink.guard_event:
            state.reminders.append(sink.guard_event.message)


def _has_single_prompt_usage(message: AssistantMessage) -> bool:
    """Continuations and provider tools add input tokens that the next prompt will not have."""
    return not (
        message.joins
        or message.timing.attempts > 1
        or message.usage.provider_tool_calls
        or any(block.type in ("providerToolCall", "providerData") for block in message.content)
    )


def _remove_rejected_files(messages: Sequence[Message]) -> list[Message] | None:
    """Replace the files that only failed responses follow. Returns None if there are none.

    Such a file would fail every later run. Files after the last failed response stay, so that
    the user sees the provider's error once.
    """
    updated_messages, has_failed, is_changed = list(messages), False, False
    for index, message in reversed(list(enumerate(messages))):
        if message.role == "assistant":
            if message.stop_reason not in ("error", "aborted"):
                break
            has_failed |= message.stop_reason == "error"
        elif has_failed and not isinstance(message.content, str):
            content = [
                block if block.type == "text" else _FILE_PLACEHOLDER for block in message.content
            ]
            is_changed |= content != message.content
            updated_messages[index] = message.model_copy(update={"content": content})
    return updated_messages if is_changed else None
