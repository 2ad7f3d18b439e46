"""A session's response to one prompt: the gateway's runs, and the tool calls between them."""

from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Final
from uuid import uuid4

import httpx2

from streamweir.client.connection import GatewayConnection
from streamweir.client.errors import ResponseError, build_aborted_error
from streamweir.client.resumable_connection import ResumableConnection
from streamweir.client.streams import EventReader
from streamweir.client.tools import ClientToolRegistry
from streamweir.stream import Message, ToolCall, Usage
from streamweir.stream.agent_events import AgentEnd, AgentEvent
from streamweir.stream.messages import InputContent
from streamweir.stream.sessions import ToolResult
from streamweir.stream.tolerant_parser import TolerantParser

GuardFileSource = Mapping[str, str] | Callable[[], Mapping[str, str]]

RunConnection = ResumableConnection[AgentEvent]

_AGENT_EVENT_PARSER: Final = TolerantParser[AgentEvent](AgentEvent)
_SKIPPED_CALL_MESSAGE: Final = "Not run: the user sent a new message first."


@dataclass(frozen=True, slots=True)
class SessionContext:
    """The state that all runs of one session share."""

    connection: GatewayConnection
    path: str
    tool_registry: ClientToolRegistry
    files: GuardFileSource | None
    max_rounds: int

    def build_run_request(self, route: str, **body: Any) -> httpx2.Request:
        """Builds a request that starts a run, with the current contents of `files`."""
        if self.files:
            body["guard"] = {"files": dict(self.files() if callable(self.files) else self.files)}
        headers = {"idempotency-key": uuid4().hex}
        return self.connection.build_request("POST", f"{self.path}/{route}", body, headers=headers)

    def create_run_connection(self, route: str, **body: Any) -> RunConnection:
        return self.create_stream_connection(self.build_run_request(route, **body))

    def create_stream_connection(self, start: httpx2.Request | str) -> RunConnection:
        # The abort route waits until the run has ended, so that the next prompt gets no 409.
        return ResumableConnection(
            self.connection, _AGENT_EVENT_PARSER, start, abort_path=f"{self.path}/abort"
        )


class AsyncRun(EventReader[AgentEvent]):
    """Each round of tool calls is a run on the gateway, with its own start and end events."""

    def __init__(self, context: SessionContext, source: RunConnection) -> None:
        super().__init__(source)
        self.messages: list[Message] = []
        self._context = context
        self._end_events: list[AgentEnd] = []
        self._round_count = 0
        self._is_stopped = self._is_executing_tools = False
        self._pending_steering_messages: deque[InputContent] = deque()
        self._follow_ups: deque[InputContent] = deque()
        # Runs that a steering message started, because it arrived after the current run had ended.
        self._successor_runs: deque[RunConnection] = deque()

    async def result(self) -> AgentEnd:
        """Reads the remaining events and returns the last `agent_end`, with the total usage."""
        await self._read_to_end()
        usage = sum((end.usage for end in self._end_events), Usage())
        return self._end_events[-1].model_copy(update={"usage": usage})

    async def answer(self) -> str:
        """Returns the final text. Raises `ResponseError` unless the run completes."""
        end = await self.result()
        if end.status != "completed":
            error = end.error or build_aborted_error(f"The run ended as {end.status}.")
            raise ResponseError(error, self.message)
        return self.text

    async def steer(self, content: InputContent) -> None:
        """Starts the next turn with `content`. Tool calls that have not started are skipped."""
        if self._is_executing_tools or self.id is None:
            # The gateway would close the pending calls, and discard the finished results.
            self._pending_steering_messages.append(content)
            return
        connection = self._context.connection
        response = await connection.send(
            self._context.build_run_request("prompt", content=content, mode="steer")
        )
        await response.close()
        if response.status == 200:
            self._successor_runs.append(
                self._context.create_stream_connection(response.headers["x-stream-id"])
            )

    def follow_up(self, content: InputContent) -> None:
        """Sends `content` when the run completes, and continues with the response to it."""
        self._follow_ups.append(content)

    async def cancel(self) -> None:
        self._is_stopped = True
        for source in (self._source, *self._successor_runs):
            await source.cancel()

    async def close(self) -> None:
        self._is_stopped = True
        for source in (self._source, *self._successor_runs):
            await source.close()

    def _record_event(self, event: AgentEvent) -> bool:
        if event.type == "message_update":
            self._accumulator.push(event.assistant_message_event)
        elif event.type == "message_end":
            self.messages.append(event.message)
            if event.message.role == "assistant":
                self._final_message = event.message
        elif event.type == "message_discarded" or (
            event.type == "message_start" and event.message.role == "assistant"
        ):
            self._accumulator.reset()
            self._final_message = None
        elif event.type == "agent_end":
            self._end_events.append(event)
            return True
        return False

    async def _open_next_source(self) -> bool:
        source = (
            self._successor_runs.popleft()
            if self._successor_runs
            else await self._prepare_next_round()
        )
        if source is None:
            return False
        self._source = source
        await source.open()
        self._is_executing_tools = False
        while self._pending_steering_messages:
            await self.steer(self._pending_steering_messages.popleft())
        return True

    async def _prepare_next_round(self) -> RunConnection | None:
        end, context = self._end_events[-1], self._context
        calls = list(filter(context.tool_registry.can_execute, end.pending_tool_calls))
        if self._is_stopped:
            return None
        if end.status == "requires_action" and calls and self._round_count < context.max_rounds:
            self._round_count += 1
            results = await self._execute_calls(calls)
            return (
                None
                if self._is_stopped
                else context.create_run_connection("tool-results", results=results)
            )
        if end.status == "completed" and (
            queue := self._pending_steering_messages or self._follow_ups
        ):
            return context.create_run_connection("prompt", content=queue.popleft())
        return None

    async def _execute_calls(self, calls: list[ToolCall]) -> list[ToolResult]:
        """Sequentially, because a call may depend on the side effects of an earlier one."""
        self._is_executing_tools, context = True, self._context
        return [
            ToolResult(tool_call_id=call.id, content=_SKIPPED_CALL_MESSAGE, is_error=True)
            if self._is_stopped or self._pending_steering_messages
            else await context.tool_registry.execute_call(call, context.connection.transport)
            for call in calls
        ]
