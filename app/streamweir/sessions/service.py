"""The session operations that the routes call, and the assembly of their components."""

import asyncio
from collections.abc import Callable, Container
from contextlib import AsyncExitStack, suppress
from typing import Final

from streamweir.common.errors import GatewayError
from streamweir.common.tasks import cancel_tasks
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.hooks import HookContext
from streamweir.gateway.request_context import Caller, generate_id
from streamweir.gateway.resumable import ResumableStreams
from streamweir.sessions.options import (
    apply_patch,
    build_session,
    check_model_support,
    check_options,
)
from streamweir.sessions.persistence.database import SessionDatabase
from streamweir.sessions.persistence.leases import LeaseManager
from streamweir.sessions.persistence.store import SessionStore, SessionTransaction
from streamweir.sessions.run_input import (
    DuplicateRequest,
    PromptInput,
    ToolResultsInput,
    build_session_busy_error,
)
from streamweir.sessions.run_manager import RunManager
from streamweir.sessions.session import Session
from streamweir.sessions.tools.executor import apply_after_tool_hook
from streamweir.sessions.tools.mcp_servers import McpConnectionPool
from streamweir.settings import Configuration
from streamweir.storage.database.engine import Database
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.stream import ToolCall, ToolResultMessage, UserMessage
from streamweir.stream.sessions import (
    Compacted,
    CreateSession,
    PatchSession,
    PromptQueued,
    SessionList,
    SessionQuery,
    SessionView,
)

_PLACEHOLDER_PROMPT: Final = UserMessage(content="?")
_SECONDS_PER_DAY: Final = 86_400
_MAX_RETENTION_INTERVAL_SECONDS: Final = 600


class SessionService:
    def __init__(
        self,
        gateway: Gateway,
        streams: ResumableStreams,
        store: SessionStore,
        run_manager: RunManager,
        mcp_pool: McpConnectionPool,
    ) -> None:
        self._run_manager = run_manager
        self._store = store
        self._gateway = gateway
        self._streams = streams.store
        self._mcp_pool = mcp_pool

    async def create(self, caller: Caller, body: CreateSession) -> str:
        session = await asyncio.to_thread(build_session, generate_id(), body)
        await asyncio.to_thread(self._validate_session, caller, session)
        await self._store.create(caller.owner, session)
        return session.id

    async def list_sessions(self, caller: Caller, query: SessionQuery) -> SessionList:
        return await self._store.list_sessions(caller.owner, query)

    async def get_view(self, caller: Caller, session_id: str) -> SessionView:
        return await self._store.run_read_transaction(
            session_id, caller.owner, SessionTransaction.build_view
        )

    async def patch(self, caller: Caller, session_id: str, body: PatchSession) -> SessionView:
        def apply_to_session(transaction: SessionTransaction) -> Session:
            if transaction.is_running:
                raise build_session_busy_error()
            apply_patch(transaction.session, body)
            return transaction.session

        def apply_and_write(transaction: SessionTransaction) -> None:
            apply_to_session(transaction)
            transaction.write_session()

        # Validation can be slow, so it runs on a copy, outside the write lock.
        session = await self._store.run_read_transaction(session_id, caller.owner, apply_to_session)
        await asyncio.to_thread(self._validate_session, caller, session)
        await self._store.run_write_transaction(session_id, caller.owner, apply_and_write)
        return await self.get_view(caller, session_id)

    async def delete(self, caller: Caller, session_id: str) -> None:
        await self._run_manager.abort_run(caller, session_id)
        await self._store.delete(session_id, caller.owner)
        await self._streams.erase_session(session_id)

    async def start_run(
        self,
        caller: Caller,
        session_id: str,
        run_input: PromptInput | ToolResultsInput,
        build_url: Callable[[StreamRecord], str],
    ) -> StreamLog | PromptQueued | None:
        """Return None for a duplicate request if the original run's log has expired."""
        if isinstance(run_input, ToolResultsInput) and self._run_manager.hooks.after_tool:
            await self._apply_result_hook(caller, session_id, run_input)
        started = await self._run_manager.start_run(caller, session_id, run_input, build_url)
        if not isinstance(started, DuplicateRequest):
            return started
        # The original request may hold the lease but not have created its log yet.
        for _ in range(10):
            log = await self._streams.find(started.run_id)
            if log or await self._store.find_active_run(session_id, caller.owner) != started.run_id:
                break
            await asyncio.sleep(0.05)
        return log

    async def abort_run(self, caller: Caller, session_id: str) -> None:
        await self._run_manager.abort_run(caller, session_id)

    async def compact(self, caller: Caller, session_id: str, instructions: str | None) -> Compacted:
        return await self._run_manager.compact(caller, session_id, instructions)

    def close_connections(self, owners: Container[str]) -> None:
        """Closes the MCP connections of keys that were removed."""
        self._mcp_pool.retire_connections(owners)

    async def run_retention_loop(self, retention_days: float) -> None:
        retention_seconds = retention_days * _SECONDS_PER_DAY
        while True:
            with suppress(GatewayError):
                await self._store.delete_idle_sessions(
                    retention_seconds, self._streams.erase_session
                )
            await asyncio.sleep(
                min(max(retention_seconds / 10, 0.1), _MAX_RETENTION_INTERVAL_SECONDS)
            )

    def _validate_session(self, caller: Caller, session: Session) -> None:
        options = session.options
        self._mcp_pool.check_granted(caller, options.mcp_servers or ())
        check_options(options, self._gateway.snapshot.settings.sessions.rules)
        check_model_support(self._gateway, options, [*session.messages, _PLACEHOLDER_PROMPT])

    async def _apply_result_hook(
        self, caller: Caller, session_id: str, run_input: ToolResultsInput
    ) -> None:
        def list_new_results(
            transaction: SessionTransaction,
        ) -> list[tuple[ToolCall, ToolResultMessage]]:
            if run_input.find_duplicate(transaction.session):
                return []
            if transaction.is_running:
                raise build_session_busy_error()
            return run_input.list_new_results(transaction.session)

        hook, context = self._run_manager.hooks.after_tool, HookContext(caller.name, session_id)
        for call, result in await self._store.run_read_transaction(
            session_id, caller.owner, list_new_results
        ):
            run_input.reviewed_results[call.id] = await apply_after_tool_hook(
                hook, call, result, context
            )


def open_sessions(
    stack: AsyncExitStack,
    config: Configuration,
    gateway: Gateway,
    streams: ResumableStreams,
    database: Database,
) -> SessionService:
    """Closing `stack` ends the runs and closes the components."""
    settings, session_database = config.settings.sessions, SessionDatabase(database)
    stack.push_async_callback(session_database.close)
    mcp_pool = McpConnectionPool(config, gateway)
    stack.push_async_callback(mcp_pool.close)
    leases = LeaseManager(session_database, settings.lease)
    store = SessionStore(session_database, leases)
    run_manager = RunManager(gateway, streams.store, session_database, leases, store, mcp_pool)
    service = SessionService(gateway, streams, store, run_manager, mcp_pool)
    stack.push_async_callback(cancel_tasks, asyncio.create_task(leases.run_renewal_loop()))
    if settings.retention_days:
        task = asyncio.create_task(service.run_retention_loop(settings.retention_days))
        stack.push_async_callback(cancel_tasks, task)
    stack.push_async_callback(run_manager.close)
    return service
