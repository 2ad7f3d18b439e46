"""Processes one message's tool calls: each is executed, rejected, or left for the client."""

import asyncio
from typing import Final

from pydantic import ValidationError

from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.gateway.hooks import Hook, HookContext
from streamweir.sessions.run import RunContext
from streamweir.sessions.session import build_error_result
from streamweir.sessions.tools.registry import ToolRegistry, ToolRunner
from streamweir.stream import ToolCall, ToolResultMessage
from streamweir.stream.agent_events import (
    ToolExecutionEnd,
    ToolExecutionStart,
    ToolExecutionUpdate,
)

_MAX_CONCURRENT_CALLS: Final = 16
_CANCELLED_CALL_TEMPLATE: Final = "The call was cancelled, because {}. It may have run in part."
_SKIPPED_CALL_TEMPLATE: Final = "The call was not run, because {}."


async def apply_after_tool_hook(
    hook: Hook | None, call: ToolCall, result: ToolResultMessage, context: HookContext
) -> ToolResultMessage:
    """Return `result` or its replacement. If `hook` fails, return an error result instead."""
    try:
        replacement = await hook.invoke(ToolResultMessage, call, result, context) if hook else None
    except GatewayError as error:
        return build_error_result(call, f"The result was withheld. {error}")
    if replacement is None:
        return result
    try:
        # The hook may have used `model_copy`, which does not validate, and the result is stored.
        call_fields = {"tool_call_id": call.id, "tool_name": call.name}
        return ToolResultMessage.model_validate(dict(replacement) | call_fields)
    except ValidationError:
        return build_error_result(
            call, "The result was withheld. The `after_tool` hook returned an invalid result."
        )


class ToolExecutor:
    """The calls that are still open after `execute_open_calls` are for the client to run."""

    def __init__(self, run: RunContext, registry: ToolRegistry) -> None:
        self._run = run
        self._registry = registry
        self._semaphore = asyncio.Semaphore(_MAX_CONCURRENT_CALLS)
        self._started_call_ids: set[str] = set()
        self._finished_calls: list[tuple[ToolCall, ToolResultMessage]] = []
        self._task_done = asyncio.Event()
        # A stop or a `steer` cancels these. A task is removed once its tool has returned.
        self._cancellable_tasks: set[asyncio.Task[None]] = set()

    async def execute_open_calls(self) -> None:
        run = self._run
        tasks = {
            asyncio.create_task(self._process_call(call))
            for call in run.session.open_calls.values()
        }
        self._cancellable_tasks = set(tasks)
        for task in tasks:
            task.add_done_callback(lambda _: self._task_done.set())
        try:
            with run.control.register_listener(self._cancel_if_requested):
                while tasks:
                    await self._task_done.wait()
                    self._task_done.clear()
                    tasks = {task for task in tasks if not task.done()}
                    await self._commit_finished_calls()
                    self._cancel_if_requested()
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        if reason := self._get_stop_reason():
            for call in list(run.session.open_calls.values()):
                template = (
                    _CANCELLED_CALL_TEMPLATE
                    if call.id in self._started_call_ids
                    else _SKIPPED_CALL_TEMPLATE
                )
                self._add_result(call, build_error_result(call, template.format(reason)))
            # Saving also loads the `steer` prompt from the queue.
            await run.journal.save(run.session)
        run.control.raise_if_stopped()

    def _get_stop_reason(self) -> str | None:
        if self._run.control.stop_error:
            return "the run was stopped"
        return "the user sent a new message" if self._run.has_pending_steer else None

    def _cancel_if_requested(self) -> None:
        while self._cancellable_tasks and self._get_stop_reason():
            self._cancellable_tasks.pop().cancel()

    async def _commit_finished_calls(self) -> None:
        finished, self._finished_calls = self._finished_calls, []
        for call, result in finished:
            self._add_result(call, result)
        await self._run.commit()

    def _add_result(self, call: ToolCall, result: ToolResultMessage) -> None:
        self._emit_start_event(call)
        end_event = ToolExecutionEnd(
            tool_call_id=call.id,
            tool_name=call.name,
            result=result.content,
            is_error=bool(result.is_error),
        )
        self._run.add_tool_result(result, end_event)

    def _emit_start_event(self, call: ToolCall) -> None:
        if call.id not in self._started_call_ids:
            self._started_call_ids.add(call.id)
            arguments = call.arguments or {}
            self._run.emit_events(
                ToolExecutionStart(tool_call_id=call.id, tool_name=call.name, arguments=arguments)
            )

    async def _process_call(self, call: ToolCall) -> None:
        try:
            async with self._semaphore:
                call = await self._prepare_call(call)
                if runner := self._registry.runners.get(call.name):
                    result = await self._execute_call(call, runner)
                    self._finished_calls.append((call, result))
        except Exception as exception:
            error = (
                exception
                if isinstance(exception, GatewayError)
                else report_internal_error(exception)
            )
            self._finished_calls.append((call, build_error_result(call, str(error))))

    async def _prepare_call(self, call: ToolCall) -> ToolCall:
        """Validate `call` and apply the `before_tool` hook. Raises `GatewayError`."""
        await self._registry.validate_call(call)
        run, hook = self._run, self._run.hooks.before_tool
        if hook is None:
            return call
        # A copy, so that a hook which changes the arguments in place cannot rewrite the history.
        call_copy = call.model_copy(deep=True)
        replacement = await hook.invoke(dict, call_copy, run.hook_context)
        arguments = (call_copy.arguments or {}) if replacement is None else replacement
        if arguments != call.arguments:
            call = ToolCall.model_validate_json(
                call.model_copy(update={"arguments": arguments}).to_json()
            )
            run.session.state.changed_arguments[call.id] = call.arguments or {}
        return call

    async def _execute_call(self, call: ToolCall, runner: ToolRunner) -> ToolResultMessage:
        run = self._run

        async def report_progress(
            progress: float, total: float | None, message: str | None
        ) -> None:
            if task in self._cancellable_tasks:
                run.emit_events(
                    ToolExecutionUpdate(
                        tool_call_id=call.id, progress=progress, total=total, message=message
                    )
                )

        task = asyncio.current_task()
        self._emit_start_event(call)
        try:
            content, is_error = await runner(call.arguments or {}, report_progress)
        finally:
            self._cancellable_tasks.discard(task)
        result = ToolResultMessage(
            tool_call_id=call.id, tool_name=call.name, content=content, is_error=is_error or None
        )
        return await apply_after_tool_hook(run.hooks.after_tool, call, result, run.hook_context)
