"""The session repository. It checks ownership, and recovers a session whose run has crashed."""

from __future__ import annotations

import re
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Final, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.sessions.persistence import journal
from streamweir.sessions.persistence.database import (
    SessionDatabase,
    SessionRow,
    SessionSetup,
    get_time_microseconds,
)
from streamweir.sessions.persistence.leases import LeaseManager
from streamweir.sessions.session import Session, build_user_message
from streamweir.stream.sessions import PromptRequest, SessionList, SessionQuery, SessionView

if TYPE_CHECKING:
    from streamweir.sessions.persistence.tables import SessionTables

T = TypeVar("T")

_ID_PATTERN: Final = re.compile(r"[\w-]{1,64}", re.ASCII)
_CURSOR_PATTERN: Final = re.compile(rf"([0-9]{{1,18}})\.({_ID_PATTERN.pattern})", re.ASCII)
_CRASH_ERROR: Final = GatewayError("unavailable", "The gateway stopped during the run.").info
_DELETE_BATCH_SIZE: Final = 100


@dataclass(slots=True)
class SessionTransaction:
    """A session within a transaction. While it `is_running`, only its run may write it."""

    tables: SessionTables
    row: SessionRow
    session: Session

    @property
    def is_running(self) -> bool:
        return self.row.run_id is not None

    def write_session(self) -> None:
        self.row = journal.write_session(self.tables, self.row, self.session)

    def acquire_lease(self, run_id: str, leases: LeaseManager) -> None:
        self.tables.acquire_lease(self.row.id, run_id, leases.holder, leases.duration_seconds)
        self.row = self.row._replace(run_id=run_id)

    def enqueue_prompt(self, prompt: PromptRequest) -> None:
        is_steer = prompt.mode == "steer"
        self.row = row = self.row._replace(last_queue_position=self.row.last_queue_position + 1)
        self.tables.enqueue_prompt(
            row.id, row.last_queue_position, prompt.to_json(), is_steer=is_steer
        )

    def recover_from_crash(self) -> None:
        session, last_run = self.session, self.session.state.last_run
        # If the ids differ, a manual compaction held the lease, and it has written nothing.
        if last_run and last_run.id == self.row.run_id:
            session.finalize_pending_work()
            session.set_run_status("failed", _CRASH_ERROR)
            session.unpublished_messages.clear()
            self.write_session()
        self.tables.release_lease(self.row.id)
        self.row = self.row._replace(run_id=None)

    def build_view(self) -> SessionView:
        session = self.session
        return SessionView(
            **dict(journal.build_session_summary(self.row, self.is_running)),
            messages=journal.load_history(self.tables, session.id),
            pending_tool_calls=[] if self.is_running else session.list_pending_calls(),
            options=session.options,
            summary=session.summary,
            queued=[build_user_message(prompt) for prompt in session.queue.values()] or None,
            last_run=session.state.last_run,
        )


class _RecoveryRequiredError(Exception):
    """A read transaction found a crashed run, which only a write transaction can recover."""


class SessionStore:
    """Each `function` runs in a worker thread. An exception from it rolls back its writes."""

    def __init__(self, database: SessionDatabase, leases: LeaseManager) -> None:
        self._database = database
        self._leases = leases

    async def create(self, owner: str, session: Session) -> None:
        def insert_session(tables: SessionTables) -> None:
            session.is_setup_changed = False
            row = tables.insert_session(session.id, owner, journal.encode_setup(session))
            journal.write_session(tables, row, session)

        await self._database.write(insert_session)

    async def run_write_transaction(
        self, session_id: str, owner: str, function: Callable[[SessionTransaction], T]
    ) -> T:
        return await self._database.write(
            lambda tables: function(self._load_session(tables, session_id, owner, lock=True))
        )

    async def run_read_transaction(
        self, session_id: str, owner: str, function: Callable[[SessionTransaction], T]
    ) -> T:
        try:
            return await self._database.read(
                lambda tables: function(self._load_session(tables, session_id, owner))
            )
        except _RecoveryRequiredError:
            return await self.run_write_transaction(session_id, owner, function)

    async def list_sessions(self, owner: str, query: SessionQuery) -> SessionList:
        before = (2**62, "")
        if query.cursor:
            if not (match := _CURSOR_PATTERN.fullmatch(query.cursor)):
                raise GatewayError("invalid_request", "`cursor` is not a page's `nextCursor`.")
            before = int(match[1]), match[2]
        rows = await self._database.read(
            lambda tables: tables.list_sessions(owner, before, query.limit + 1)
        )
        rows, extra_rows = rows[: query.limit], rows[query.limit :]
        return SessionList(
            data=[
                journal.build_session_summary(row, self._leases.has_live_run(row)) for row in rows
            ],
            next_cursor=f"{rows[-1].created_at}.{rows[-1].id}" if extra_rows else None,
        )

    async def find_active_run(
        self, session_id: str, owner: str, *, abort: bool = False
    ) -> str | None:
        """Return the id of the session's run on any replica. With `abort`, ask it to stop."""

        def find_run_id(tables: SessionTables) -> str | None:
            row, _ = _require_session(tables, session_id, owner, lock=abort)
            if not self._leases.has_live_run(row):
                return None
            if abort:
                tables.request_abort(session_id)
            return row.run_id

        return await (self._database.write if abort else self._database.read)(find_run_id)

    async def delete(self, session_id: str, owner: str) -> None:
        await self._database.write(
            lambda tables: tables.delete_session(
                _require_session(tables, session_id, owner, lock=True)[0].id
            )
        )
        await self._database.read(lambda tables: tables.truncate_wal())

    async def delete_idle_sessions(
        self, idle_seconds: float, on_deleted: Callable[[str], Awaitable[None]]
    ) -> None:
        before, has_deleted = max(get_time_microseconds() - int(idle_seconds * 1e6), 0), False
        while session_ids := await self._database.write(
            lambda tables: tables.delete_idle_sessions(before, _DELETE_BATCH_SIZE)
        ):
            has_deleted = True
            for session_id in session_ids:
                # The rows are already deleted, so one failure must not skip the other ids.
                with suppress(GatewayError):
                    await on_deleted(session_id)
        if has_deleted:
            await self._database.read(lambda tables: tables.truncate_wal())

    def _load_session(
        self, tables: SessionTables, session_id: str, owner: str, lock: bool = False
    ) -> SessionTransaction:
        row, setup = _require_session(tables, session_id, owner, lock)
        has_crashed = row.run_id is not None and not self._leases.has_live_run(row)
        if has_crashed and not lock:
            raise _RecoveryRequiredError
        transaction = SessionTransaction(tables, row, journal.load_session(tables, row, setup))
        if has_crashed:
            transaction.recover_from_crash()
        return transaction


def _require_session(
    tables: SessionTables, session_id: str, owner: str, lock: bool
) -> tuple[SessionRow, SessionSetup]:
    is_valid_id = _ID_PATTERN.fullmatch(session_id)
    if is_valid_id and (rows := tables.find_session(session_id, owner, lock=lock)):
        return rows
    message = "There is no such session: it was deleted, has expired, or belongs to another key."
    raise GatewayError("not_found", message)
