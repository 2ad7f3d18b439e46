"""A stored conversation on the gateway, whose tools can be this program's functions."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, Final

from streamweir.client.request_body import drop_none_values
from streamweir.client.runs import AsyncRun, SessionContext
from streamweir.client.tools import ClientToolRegistry
from streamweir.stream.messages import InputContent
from streamweir.stream.sessions import Compacted, SessionView, ToolResult

# The gateway sends no bytes until the model has generated the summary.
_COMPACTION_TIMEOUT_SECONDS: Final = 900


class AsyncSession:
    def __init__(self, session_id: str, context: SessionContext) -> None:
        self.id = session_id
        self._context = context
        self._connection = context.connection

    def prompt(self, content: InputContent) -> AsyncRun:
        """Returns the run for `content`. Reading the run executes the session's tool functions."""
        return AsyncRun(
            self._context, self._context.create_run_connection("prompt", content=content)
        )

    async def ask(self, content: InputContent) -> str:
        """Returns the run's final text. Raises `ResponseError` unless it completes."""
        return await self.prompt(content).answer()

    def send_results(self, results: Iterable[ToolResult | Mapping[str, Any]]) -> AsyncRun:
        """Submits the results of pending tool calls that have no registered function."""
        return AsyncRun(
            self._context,
            self._context.create_run_connection("tool-results", results=list(results)),
        )

    async def view(self) -> SessionView:
        """Returns the status, the full history, the usage and the pending tool calls."""
        request = self._connection.build_request("GET", self._context.path)
        return await self._connection.fetch_model(request, SessionView)

    async def update(self, **options: Any) -> SessionView:
        """Changes the model or other options between runs. None restores a default."""
        context = self._context
        if "tools" in options:
            context = replace(context, tool_registry=ClientToolRegistry(options["tools"]))
            options["tools"] = context.tool_registry.declarations or None
        request = self._connection.build_request("PATCH", context.path, options)
        view = await self._connection.fetch_model(request, SessionView)
        self._context = context
        return view

    async def compact(self, instructions: str | None = None) -> Compacted:
        path, body = (
            f"{self._context.path}/compact",
            drop_none_values({"instructions": instructions}),
        )
        request = self._connection.build_request(
            "POST", path, body, timeout=_COMPACTION_TIMEOUT_SECONDS
        )
        return await self._connection.fetch_model(request, Compacted)

    async def abort(self) -> None:
        """Aborts the session's run, even if another client started it."""
        request = self._connection.build_request("POST", f"{self._context.path}/abort")
        await self._connection.fetch_bytes(request)

    async def delete(self) -> None:
        await self._connection.fetch_bytes(
            self._connection.build_request("DELETE", self._context.path)
        )
