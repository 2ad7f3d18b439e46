"""The lifecycle of runs: the lease, the task, abort and shutdown. A session has one at a time."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import Final, NamedTuple

from streamweir.common.errors import GatewayError
from streamweir.common.request_memory import reserve_stored_history, retain_request_memory
from streamweir.gateway.active_streams import CANCELLED_ERROR
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.hooks import EventHookWorker, Hook, HookContext, import_function
from streamweir.gateway.request_context import Caller, generate_id
from streamweir.sessions.agent.event_publisher import LogEventPublisher, NullEventPublisher
from streamweir.sessions.agent.loop import AgentLoop
from streamweir.sessions.agent.model_client import GatewayModelClient
from streamweir.sessions.compaction.compactor import Compactor
from streamweir.sessions.guardrails.factory import Guardrails, build_guardrails
from streamweir.sessions.options import check_model_support
from streamweir.sessions.persistence.database import SessionDatabase, SessionRow
from streamweir.sessions.persistence.journal import DatabaseJournal, encode_setup
from streamweir.sessions.persistence.leases import POLL_INTERVAL_SECONDS, LeaseManager
from streamweir.sessions.persistence.store import SessionStore, SessionTransaction
from streamweir.sessions.run import RunContext, RunEventPublisher, SessionHooks
from streamweir.sessions.run_control import RunControl
from streamweir.sessions.run_input import (
    DuplicateRequest,
    PromptInput,
    ToolResultsInput,
    build_session_busy_error,
)
from streamweir.sessions.session import Session, build_user_message
from streamweir.sessions.tools.mcp_servers import McpConnectionPool
from streamweir.sessions.tools.registry import ToolRegistry
from streamweir.settings.sessions import Sessions
from streamweir.storage.streams.event_log import StreamLog, StreamRecord
from streamweir.storage.streams.store import StreamStore
from streamweir.stream.sessions import Compacted, PromptQueued, PromptRequest, RunView

_STOP_TIMEOUT_SECONDS: Final = 10
# At shutdown, the time that the `on_event` hook has to handle its queued events.
_EVENT_HOOK_TIMEOUT_SECONDS: Final = 2


class _LeasedRun(NamedTuple):
    transaction: SessionTransaction
    guardrails: Guardrails
    # The session before the input was applied, for a rollback.
    previous_row: SessionRow
    previous_files: dict[str, str]


class _QueuedPrompt(NamedTuple):
    response: PromptQueued
    position: int


class RunManager:
    def __init__(
        self,
        gateway: Gateway,
        streams: StreamStore,
        database: SessionDatabase,
        leases: LeaseManager,
        store: SessionStore,
        mcp_pool: McpConnectionPool,
    ) -> None:
        hooks = gateway.snapshot.settings.hooks
        self.hooks = SessionHooks(
            *(Hook.from_settings(name, hooks) for name in SessionHooks._fields)
        )
        self._event_hook = (
            EventHookWorker(import_function(hooks.on_event)) if hooks.on_event else None
        )
        self._gateway = gateway
        self._streams = streams
        self._database = database
        self._leases = leases
        self._store = store
        self._mcp_pool = mcp_pool
        self._tasks: set[asyncio.Task[None]] = set()
        # By run id, a future that completes when the run has ended. Includes manual compactions.
        self._end_futures: dict[str, asyncio.Future[None]] = {}

    @property
    def _settings(self) -> Sessions:
        return self._gateway.snapshot.settings.sessions

    async def start_run(
        self,
        caller: Caller,
        session_id: str,
        run_input: PromptInput | ToolResultsInput,
        build_url: Callable[[StreamRecord], str],
    ) -> StreamLog | PromptQueued | DuplicateRequest:
        record = StreamRecord(
            generate_id(), caller.owner, generate_id(), kind="run", session=session_id
        )
        view = RunView(id=record.id, url=build_url(record), status="running")
        with ExitStack() as registration:
            control = registration.enter_context(self._register_run(record.id, caller))
            accept_input = partial(self._accept_input, caller, run_input, view)
            accepted = await self._store.run_write_transaction(
                session_id, caller.owner, accept_input
            )
            if isinstance(accepted, DuplicateRequest):
                return accepted
            if isinstance(accepted, _QueuedPrompt):
                self._notify_local_run(accepted)
                return accepted.response
            self._leases.start_renewing(record.id)
            log = await self._create_log(record, accepted)
            log.attach_producer(control.stop)
            hook_context = HookContext(caller.name, session_id)
            publisher = LogEventPublisher(log, self._event_hook, hook_context)
            run = self._create_context(caller, accepted.transaction, publisher, control)
            self._gateway.active_streams.set_model(record.id, run.session.options.model)
            load_tools = partial(self._load_tools, caller, run.session)
            loop = AgentLoop(run, accepted.guardrails, load_tools)
            task = asyncio.create_task(_execute_run(loop, publisher, registration.pop_all()))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)
            retain_request_memory(task)
            return log

    async def compact(self, caller: Caller, session_id: str, instructions: str | None) -> Compacted:
        run_id = generate_id()

        def acquire_lease(transaction: SessionTransaction) -> SessionTransaction:
            if transaction.is_running:
                raise build_session_busy_error()
            transaction.acquire_lease(run_id, self._leases)
            return transaction

        with self._register_run(run_id, caller) as control:
            transaction = await self._store.run_write_transaction(
                session_id, caller.owner, acquire_lease
            )
            self._leases.start_renewing(run_id)
            run = self._create_context(caller, transaction, NullEventPublisher(), control)
            session = run.session
            self._gateway.active_streams.set_model(run_id, session.options.model)
            try:
                reserve_stored_history(session.loaded_byte_count, len(session.messages))
                compactor = Compactor(run, session.options.tools or ())
                tokens_before = compactor.estimate_context_tokens()
                client = run.create_model_client(session.options.model, ())
                await compactor.run_manual_compaction(client, instructions)
            finally:
                await run.journal.save(session, release=True)
        tokens_after = compactor.estimate_context_tokens()
        return Compacted(tokens_before=tokens_before, tokens_after=tokens_after, usage=run.usage)

    async def abort_run(self, caller: Caller, session_id: str) -> None:
        """Return once the run has ended, so that the caller's next prompt is not rejected."""
        run_id = await self._store.find_active_run(session_id, caller.owner, abort=True)
        if run_id is None:
            return
        with suppress(TimeoutError):
            async with asyncio.timeout(_STOP_TIMEOUT_SECONDS):
                if control := self._leases.run_controls.get(run_id):
                    control.stop(CANCELLED_ERROR)
                    await asyncio.wait([self._end_futures[run_id]])
                    return
                # Another replica has the run, and reads the abort request from the database.
                while True:
                    await asyncio.sleep(POLL_INTERVAL_SECONDS / 4)
                    if await self._store.find_active_run(session_id, caller.owner) != run_id:
                        return

    async def close(self) -> None:
        """Stop all runs, and wait for each to store its partial message and release its lease."""
        await self._gateway.active_streams.drain(0)
        if self._end_futures:
            await asyncio.wait(self._end_futures.values(), timeout=_STOP_TIMEOUT_SECONDS)
        # A run that is blocked in a hook or on the database is recovered as after a crash.
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._event_hook:
            self._event_hook.close()
            await asyncio.to_thread(self._event_hook.join, _EVENT_HOOK_TIMEOUT_SECONDS)

    @contextmanager
    def _register_run(self, run_id: str, caller: Caller) -> Iterator[RunControl]:
        """Count the run as an active stream, so that an abort or a drain can stop it."""
        active_streams = self._gateway.active_streams
        active_streams.check_capacity()
        control = self._leases.run_controls[run_id] = RunControl()
        self._end_futures[run_id] = asyncio.get_running_loop().create_future()
        active_streams.add(run_id, caller, control.stop, "run")
        try:
            yield control
        finally:
            self._end_futures.pop(run_id).set_result(None)
            self._leases.remove_run(run_id)
            active_streams.remove(run_id)

    def _accept_input(
        self,
        caller: Caller,
        run_input: PromptInput | ToolResultsInput,
        view: RunView,
        transaction: SessionTransaction,
    ) -> _LeasedRun | _QueuedPrompt | DuplicateRequest:
        """Runs under the session's row lock, so `transaction.is_running` cannot change."""
        session = transaction.session
        previous_row, previous_files = transaction.row, session.files
        if duplicate := run_input.find_duplicate(session):
            return duplicate
        if isinstance(run_input, PromptInput):
            if isinstance(run_input.body.content, list):
                message = build_user_message(run_input.body)
                check_model_support(self._gateway, session.options, [message])
            if run_input.should_queue(session, transaction.is_running):
                return self._enqueue_prompt(transaction, run_input.body)
        if transaction.is_running:
            raise build_session_busy_error()
        self._mcp_pool.check_granted(caller, session.options.mcp_servers or ())
        guardrails = build_guardrails(session.options, self._settings.rules)
        run_input.apply(session, view.id)
        session.state.last_run = view
        transaction.acquire_lease(view.id, self._leases)
        transaction.write_session()
        return _LeasedRun(transaction, guardrails, previous_row, previous_files)

    def _enqueue_prompt(
        self, transaction: SessionTransaction, prompt: PromptRequest
    ) -> _QueuedPrompt:
        last_run, limit = transaction.session.state.last_run, self._settings.queued_messages
        assert last_run is not None
        assert prompt.mode is not None
        if transaction.row.run_id not in (None, last_run.id):
            raise GatewayError("conflict", "The session is being compacted.", retryable=True)
        if len(transaction.session.queue) >= limit:
            message = f"The session has {limit} queued messages (sessions.queued_messages)."
            raise GatewayError("rate_limit", message)
        transaction.enqueue_prompt(prompt)
        response = PromptQueued(id=last_run.id, url=last_run.url, mode=prompt.mode)
        return _QueuedPrompt(response, transaction.row.last_queue_position)

    def _notify_local_run(self, queued: _QueuedPrompt) -> None:
        """A run on another replica reads the `steer` position from the database instead."""
        control = self._leases.run_controls.get(queued.response.id)
        if control and queued.response.mode == "steer":
            control.steer(queued.position)

    async def _create_log(self, record: StreamRecord, leased: _LeasedRun) -> StreamLog:
        """Raises `GatewayError` after undoing the input, if memory or the stream store is full."""
        session = leased.transaction.session
        try:
            reserve_stored_history(session.loaded_byte_count, len(session.messages))
            return await self._streams.create(record)
        except GatewayError:
            previous_setup = encode_setup(replace(session, files=leased.previous_files))
            journal = DatabaseJournal(self._database, leased.transaction.row)
            await journal.rollback_run_start(leased.previous_row, previous_setup)
            raise

    def _create_context(
        self,
        caller: Caller,
        transaction: SessionTransaction,
        publisher: RunEventPublisher,
        control: RunControl,
    ) -> RunContext:
        journal = DatabaseJournal(self._database, transaction.row)
        create_client = partial(
            GatewayModelClient, self._gateway, caller, control.sleep, transaction.session.id
        )
        return RunContext(
            transaction.session, journal, publisher, create_client, control, self.hooks, caller.name
        )

    async def _load_tools(self, caller: Caller, session: Session) -> ToolRegistry:
        options = session.options
        server_tools = await self._mcp_pool.list_tools(caller.owner, options.mcp_servers or ())
        return ToolRegistry(options.tools or (), server_tools)


async def _execute_run(
    loop: AgentLoop, publisher: LogEventPublisher, registration: ExitStack
) -> None:
    with registration:
        await loop.run()
        await publisher.wait_for_backlog()
