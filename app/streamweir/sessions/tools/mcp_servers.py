"""Connections to the operator's MCP servers. Each key has its own, opened on first use."""

import asyncio
import logging
import sys
from collections.abc import AsyncIterator, Container, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Final

from streamweir.common.deferred_imports import import_in_thread
from streamweir.common.errors import GatewayError
from streamweir.common.validation_messages import format_suggestion
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.keys import REVOKED_KEY_ERROR
from streamweir.gateway.request_context import Caller
from streamweir.providers.transport.proxies import find_proxy_url, parse_origin
from streamweir.sessions.tools.mcp_results import convert_mcp_result, repair_response
from streamweir.sessions.tools.registry import ProgressCallback, ServerTool
from streamweir.settings import Configuration
from streamweir.settings.sessions import McpServer
from streamweir.stream import Tool
from streamweir.stream.messages import InputContent
from streamweir.stream.wire import JsonObject

if TYPE_CHECKING:
    from mcp import Client
    from mcp.types import CallToolResult

_CLOSE_TIMEOUT_SECONDS: Final = 5
_MAX_RECONNECTS_PER_CALL: Final = 2
_log = logging.getLogger("streamweir")


class McpConnectionPool:
    def __init__(self, config: Configuration, gateway: Gateway) -> None:
        self._gateway = gateway
        self._settings = config.settings
        self._variables = config.variables
        self._connections: dict[tuple[str, str], _Connection] = {}
        # Includes retired connections, which are no longer in `_connections`.
        self._connections_by_task: dict[asyncio.Task[None], _Connection] = {}

    def check_granted(self, caller: Caller, names: Sequence[str]) -> None:
        key = self._gateway.snapshot.keys.by_name.get(caller.name)
        if key is None and caller.name:
            raise GatewayError.from_info(REVOKED_KEY_ERROR)
        configured = self._settings.mcp_servers
        for name in names:
            if key is not None and name not in key.mcp_servers:
                granted = ", ".join(key.mcp_servers) or "none"
                message = f"This key may not use the MCP server {name!r}. It may use: {granted}."
                raise GatewayError("permission", message)
            if name not in configured:
                hint = "The operator has configured none (mcp_servers)."
                hint = (
                    format_suggestion(name, configured, "The servers are") if configured else hint
                )
                raise GatewayError("invalid_request", f"There is no MCP server {name!r}. {hint}")

    async def list_tools(self, owner: str, names: Sequence[str]) -> list[ServerTool]:
        if names and not self._connections:
            # The import can take seconds, so it must not count towards a server's timeout.
            await import_in_thread("mcp")
        tool_lists = await asyncio.gather(
            *(self._list_server_tools(owner, name) for name in dict.fromkeys(names))
        )
        return [tool for tools in tool_lists for tool in tools]

    def retire_connections(self, owners: Container[str]) -> None:
        for owner, name in list(self._connections):
            if owner in owners:
                self._connections.pop((owner, name)).retire()

    async def close(self) -> None:
        for connection in self._connections_by_task.values():
            connection.close()
        if self._connections_by_task:
            await asyncio.wait(set(self._connections_by_task), timeout=_CLOSE_TIMEOUT_SECONDS)

    def _ensure_connection(self, owner: str, name: str) -> "_Connection":
        connection = self._connections.get((owner, name))
        if connection is None or connection.is_retired:
            connection = _Connection(self._settings.mcp_servers[name], self._variables)
            self._connections[owner, name] = connection
            self._connections_by_task[connection.task] = connection
            connection.task.add_done_callback(self._connections_by_task.pop)
        return connection

    async def _list_server_tools(self, owner: str, name: str) -> list[ServerTool]:
        while True:
            connection = self._ensure_connection(owner, name)
            was_open = connection.is_open
            try:
                timeout = self._settings.mcp_servers[name].timeout
                async with asyncio.timeout(timeout), connection.acquire_client() as client:
                    tools = await _fetch_tools(client, self._gateway.snapshot.settings.limits.tools)
                call_server = partial(self._call_tool, owner, name)
                return [ServerTool(name, tool, partial(call_server, tool.name)) for tool in tools]
            except Exception as error:
                connection.retire()
                # A server that has restarted since the last run needs only a new connection.
                if not was_open:
                    _log.warning(
                        "The MCP server %s failed to list its tools: %s",
                        name,
                        _get_error_type_name(error),
                    )
                    message = f"The MCP server {name!r} did not list its tools."
                    raise GatewayError("unavailable", message) from None

    async def _call_tool(
        self, owner: str, name: str, tool: str, arguments: JsonObject, progress: ProgressCallback
    ) -> tuple[InputContent, bool]:
        server = self._settings.mcp_servers[name]
        try:
            async with asyncio.timeout(server.timeout):
                result = await self._call_with_reconnect(owner, name, tool, arguments, progress)
        except TimeoutError:
            message = f"The tool timed out after {server.timeout:g} s."
            raise GatewayError("timeout", message) from None
        except GatewayError:
            raise
        except Exception as error:
            if _is_error_response(error):
                return str(error)[: server.result_bytes], True
            _log.warning(
                "The MCP server %s failed in a call: %s", name, _get_error_type_name(error)
            )
            message = (
                f"The connection to the MCP server {name!r} was lost. "
                "The call may or may not have run."
            )
            raise GatewayError("unavailable", message) from None
        return convert_mcp_result(result, server.result_bytes), bool(result.is_error)

    async def _call_with_reconnect(
        self, owner: str, name: str, tool: str, arguments: JsonObject, progress: ProgressCallback
    ) -> "CallToolResult":
        """Repeat a call only after a 404 for its session, which means that it was not run."""
        from mcp import SessionNotFoundError

        for _ in range(1 + _MAX_RECONNECTS_PER_CALL):
            connection = self._ensure_connection(owner, name)
            try:
                async with connection.acquire_client() as client:
                    return await client.call_tool(tool, arguments, progress_callback=progress)
            except SessionNotFoundError:
                connection.retire()
            except Exception as error:
                if not _is_error_response(error):
                    connection.retire()
                raise
        message = "The tool's server returned 404 for each new session. The call was not run."
        raise GatewayError("unavailable", message)


def _is_error_response(error: Exception) -> bool:
    """Whether the server answered with a JSON-RPC error, so that the connection still works."""
    from mcp import MCPError
    from mcp.types import CONNECTION_CLOSED

    return isinstance(error, MCPError) and error.code != CONNECTION_CLOSED


async def _fetch_tools(client: "Client", max_tools: int) -> list[Tool]:
    tools: list[Tool] = []
    cursor = None
    while len(tools) <= max_tools:
        page = await client.list_tools(cursor=cursor)
        tools += [
            Tool(name=tool.name, description=tool.description, parameters=tool.input_schema)
            for tool in page.tools
        ]
        if not (cursor := page.next_cursor):
            return tools
    raise OverflowError


def _get_error_type_name(error: BaseException) -> str:
    """The error's message is not logged, because it may quote arguments or a token."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return type(error).__name__


class _Connection:
    """Runs the SDK's client in its own task, since one task must both enter and exit it."""

    def __init__(self, server: McpServer, variables: Mapping[str, str]) -> None:
        # A retired connection gets no new requests.
        self.is_retired = self._is_closed = False
        self._active_request_count = 0
        self._server = server
        self._variables = variables
        self._client: Client | None = None
        self._error: Exception = ConnectionError()
        self._connect_finished = asyncio.Event()
        self.task = asyncio.create_task(self._run_client())

    @property
    def is_open(self) -> bool:
        return self._client is not None

    @asynccontextmanager
    async def acquire_client(self) -> AsyncIterator["Client"]:
        self._active_request_count += 1
        try:
            await self._connect_finished.wait()
            if self._client is None:
                raise self._error
            yield self._client
        finally:
            self._active_request_count -= 1
            if self.is_retired:
                self.retire()

    def retire(self) -> None:
        """Close after the requests in flight end, so that each gets its own response."""
        self.is_retired = True
        if not self._active_request_count:
            self.close()

    def close(self) -> None:
        if not self._is_closed:
            self.is_retired = self._is_closed = True
            self.task.cancel()

    async def _run_client(self) -> None:
        try:
            from mcp import Client
            from mcp.client import CacheConfig

            async with AsyncExitStack() as stack:
                transport = await self._create_transport(stack)
                client = Client(
                    transport,
                    validate_tool_results=False,
                    middleware=[repair_response],
                    # Middleware would otherwise turn the cache off.
                    cache=CacheConfig(),
                )
                self._client = await stack.enter_async_context(client)
                self._connect_finished.set()
                await asyncio.Future()
        except Exception as error:
            self._error = error
        finally:
            self._client = None
            self.is_retired = self._is_closed = True
            self._connect_finished.set()

    async def _create_transport(self, stack: AsyncExitStack) -> Any:
        import httpx2
        from mcp import StdioServerParameters, stdio_client
        from mcp.client.streamable_http import streamable_http_client

        server, variables = self._server, self._variables
        if server.command:
            # The SDK adds only HOME, PATH and similar variables, so no provider key is passed.
            env = {name: variables[name] for name in server.pass_env} | _unwrap_secrets(server.env)
            program, *args = server.command + server.args
            parameters = StdioServerParameters(command=program, args=args, env=env, cwd=server.cwd)
            stderr: Any = sys.stderr if server.show_stderr else asyncio.subprocess.DEVNULL
            return stdio_client(parameters, stderr)
        headers = _unwrap_secrets(server.headers)
        if server.token_env:
            headers["authorization"] = f"Bearer {variables[server.token_env]}"
        limits = httpx2.Limits(max_connections=None)
        proxy_url = find_proxy_url(parse_origin(str(server.url)))
        # With an explicit transport, httpx2 does not apply its own reading of `NO_PROXY`.
        transport = await asyncio.to_thread(
            httpx2.AsyncHTTPTransport, limits=limits, proxy=proxy_url
        )
        http_client = httpx2.AsyncClient(headers=headers, timeout=None, transport=transport)
        await stack.enter_async_context(http_client)
        return streamable_http_client(
            str(server.url), http_client=http_client, keep_open_on_network_error=True
        )


def _unwrap_secrets(secrets: Mapping[str, Any]) -> dict[str, str]:
    return {name: secret.get_secret_value() for name, secret in secrets.items()}
