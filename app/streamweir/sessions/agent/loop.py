"""The agent loop: runs turns until the session has no more input for the model."""

from collections.abc import Callable, Coroutine
from typing import Any, Final, NamedTuple

from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.sessions.agent.message_generator import MessageGenerator
from streamweir.sessions.guardrails.factory import Guardrails
from streamweir.sessions.run import RunContext
from streamweir.sessions.session import INTERRUPTED_CALL_TEXT
from streamweir.sessions.tools.executor import ToolExecutor
from streamweir.sessions.tools.registry import ToolRegistry
from streamweir.stream import ErrorInfo
from streamweir.stream.agent_events import AgentEnd, AgentStart, TurnEnd, TurnStart
from streamweir.stream.sessions import RunStatus

_TRUNCATED_CALL_TEXT: Final = (
    "Your message hit the output limit, so this call was not run. Write less."
)


class _Outcome(NamedTuple):
    status: RunStatus
    error: ErrorInfo | None = None


class AgentLoop:
    """`run.session` must already hold the run's input messages, and have `last_run` set."""

    def __init__(
        self,
        run: RunContext,
        guardrails: Guardrails,
        load_tools: Callable[[], Coroutine[Any, Any, ToolRegistry]],
    ) -> None:
        self._run = run
        self._session = run.session
        self._guardrails = guardrails
        self._load_tools = load_tools
        # Created in the first turn that calls the model, since listing MCP tools can fail.
        self._turn_dependencies: tuple[MessageGenerator, ToolRegistry] | None = None
        self._turn_count = 0
        self._was_truncated = False

    async def run(self) -> None:
        """Publish the run's events, from `agent_start` to `agent_end`, whatever fails."""
        run, session = self._run, self._session
        run_view = session.state.last_run
        assert run_view is not None
        run.publisher.publish([AgentStart(id=run_view.id, url=run_view.url), TurnStart()])
        try:
            status, error = await self._run_turns()
        except Exception as exception:
            # A turn handles its own errors, so it is the final commit that failed.
            run.discard_unsaved_messages()
            status, error = _build_error_outcome(_get_error_info(exception))
        pending_calls = session.list_pending_calls() if status == "requires_action" else []
        run.emit_events(
            AgentEnd(status=status, pending_tool_calls=pending_calls, usage=run.usage, error=error)
        )

    async def _run_turns(self) -> _Outcome:
        """Return once the final commit has released the session's lease."""
        is_prompted = self._session.messages[-1].role == "user"
        while True:
            outcome = await self._run_turn(is_prompted)
            # The release fails if a prompt was queued meanwhile, which may call for another turn.
            while outcome := self._resolve_final_outcome(outcome):
                if await self._commit_and_release(outcome):
                    return outcome
            self._session.set_run_status("running", None)
            self._run.emit_events(TurnStart())
            is_prompted = self._dequeue_prompts()

    async def _run_turn(self, is_prompted: bool) -> _Outcome | None:
        """Return None if there are new tool results for the model."""
        session, outcome = self._session, None
        self._turn_count += 1
        self._run.emit_events()
        try:
            # The model is called only after the client has sent the results of all open calls.
            if not session.open_calls:
                outcome = await self._generate_and_execute_calls(is_prompted)
            if outcome is None and session.open_calls:
                outcome = _Outcome("requires_action")
        except Exception as exception:
            outcome = _build_error_outcome(_get_error_info(exception))
            session.finalize_pending_work()
        self._run.emit_events(TurnEnd())
        return outcome

    async def _generate_and_execute_calls(self, is_prompted: bool) -> _Outcome | None:
        run, session = self._run, self._session
        if self._turn_dependencies is None:
            registry = await run.control.run_cancellable(self._load_tools())
            generator = MessageGenerator(run, self._guardrails, registry.tools)
            self._turn_dependencies = generator, registry
        generator, registry = self._turn_dependencies
        try:
            message = await generator.generate_message(is_prompted=is_prompted)
        except GatewayError:
            session.fail_open_calls(INTERRUPTED_CALL_TEXT)
            raise
        is_truncated = message.stop_reason == "length" and bool(session.open_calls)
        was_truncated, self._was_truncated = self._was_truncated, is_truncated
        if not session.open_calls:
            return _Outcome("completed")
        if is_truncated:
            session.fail_open_calls(_TRUNCATED_CALL_TEXT)
            return _Outcome("limit_reached") if was_truncated else None
        await run.commit()
        await ToolExecutor(run, registry).execute_open_calls()
        return None

    def _resolve_final_outcome(self, outcome: _Outcome | None) -> _Outcome | None:
        """Return the run's outcome after a turn with `outcome`, or None to run another turn."""
        session, stop_error = self._session, self._run.control.stop_error
        if stop_error and not (outcome and outcome.error):
            return _build_error_outcome(stop_error)
        has_input = (
            outcome is None
            or (outcome.status == "completed" and session.queue)
            or (outcome.status == "requires_action" and session.list_queue_positions("steer"))
        )
        if not has_input:
            return outcome
        return _Outcome("limit_reached") if self._turn_count >= session.options.max_turns else None

    async def _commit_and_release(self, outcome: _Outcome) -> bool:
        """Return whether the lease was released."""
        if outcome.status != "requires_action":
            self._session.finalize_pending_work()
        self._session.set_run_status(*outcome)
        is_released = await self._run.journal.save(self._session, release=True)
        self._run.emit_events()
        return is_released

    def _dequeue_prompts(self) -> bool:
        """Add all `steer` prompts, or else one `followUp`. Returns whether any was added."""
        session = self._session
        positions = session.list_queue_positions("steer")
        # A `followUp` waits until the model has responded to all tool results.
        if not positions and session.messages[-1].role == "assistant":
            positions = session.list_queue_positions("followUp")[:1]
        session.add_queued_prompts(positions)
        return bool(positions)


def _build_error_outcome(error: ErrorInfo) -> _Outcome:
    return _Outcome("aborted" if error.code == "aborted" else "failed", error)


def _get_error_info(exception: Exception) -> ErrorInfo:
    if isinstance(exception, GatewayError):
        return exception.info
    return report_internal_error(exception).info
