"""The tools of one run: the client's own, and those of its MCP servers."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import NamedTuple, Protocol

from streamweir.common.errors import GatewayError
from streamweir.common.validation_messages import format_suggestion
from streamweir.providers.json_schema.validator import list_validation_errors
from streamweir.stream import Tool, ToolCall
from streamweir.stream.messages import InputContent
from streamweir.stream.wire import JsonObject


class ProgressCallback(Protocol):
    async def __call__(self, progress: float, total: float | None, message: str | None) -> None: ...


# Returns a result's content and whether it is an error, or raises `GatewayError`.
ToolRunner = Callable[[JsonObject, ProgressCallback], Awaitable[tuple[InputContent, bool]]]


class ServerTool(NamedTuple):
    server: str
    tool: Tool
    run: ToolRunner


class ToolRegistry:
    def __init__(self, client_tools: Sequence[Tool], server_tools: Iterable[ServerTool]) -> None:
        self.runners: dict[str, ToolRunner] = {}
        self._tools_by_name = {tool.name: tool for tool in client_tools}
        for server, tool, run in server_tools:
            name = tool.name
            while name in self._tools_by_name:
                name = f"{server}__{name}"
            self._tools_by_name[name] = tool.model_copy(update={"name": name})
            self.runners[name] = run
        self.tools = list(self._tools_by_name.values())

    async def validate_call(self, call: ToolCall) -> None:
        """Raises `GatewayError` with a message for the model."""
        tool = self._tools_by_name.get(call.name)
        if tool is None:
            hint = (
                format_suggestion(call.name, self._tools_by_name, "The tools are")
                if self.tools
                else ""
            )
            raise GatewayError("not_found", f"There is no tool {call.name!r}. {hint}".strip())
        if tool.parameters:
            errors = await asyncio.to_thread(
                list_validation_errors, call.arguments, tool.parameters
            )
            if errors:
                message = f"The call was not run, because of its arguments: {'; '.join(errors)}"
                raise GatewayError("invalid_request", message)
