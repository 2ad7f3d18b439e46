"""Loads a session from its rows, and appends its changes to its log under a fencing check."""

from __future__ import annotations

from datetime import UTC, datetime
from functools import cache, lru_cache
from typing import TYPE_CHECKING, Final, NamedTuple

from pydantic import TypeAdapter

from streamweir.common.errors import GatewayError
from streamweir.common.json_fragments import parse_json_incrementally
from streamweir.common.offload import LARGE_BODY_BYTES, encode_incrementally, encode_model
from streamweir.sessions.persistence.database import SessionDatabase, SessionRow, SessionSetup
from streamweir.sessions.session import Checkpoint, Session, SessionState
from streamweir.stream import Message
from streamweir.stream.json_codec import loads
from streamweir.stream.sessions import PromptRequest, SessionOptions, SessionSummary

if TYPE_CHECKING:
    from streamweir.sessions.persistence.tables import SessionTables

LEASE_LOST_ERROR: Final = GatewayError(
    "unavailable",
    "The run lost the lease on its session, which was deleted or taken over by another replica.",
).info
_MAX_CACHED_OPTIONS_BYTES: Final = 64 * 1024

# Cached, because the sessions of one client usually have identical options.
_parse_cached_options = lru_cache(maxsize=64)(SessionOptions.model_validate_json)


@cache
def _get_message_adapter() -> TypeAdapter[Message]:
    return TypeAdapter(Message)


def _parse_message(body: bytes) -> Message:
    if len(body) < LARGE_BODY_BYTES:
        return _get_message_adapter().validate_json(body)
    return _get_message_adapter().validate_python(parse_json_incrementally(body))


def _parse_options(body: bytes) -> SessionOptions:
    return SessionOptions.model_validate(parse_json_incrementally(body))


def _parse_files(body: bytes) -> dict[str, str]:
    parse = loads if len(body) < LARGE_BODY_BYTES else parse_json_incrementally
    files: dict[str, str] = parse(body)
    return files


def load_session(tables: SessionTables, row: SessionRow, setup: SessionSetup) -> Session:
    """Reads only the entries from the last checkpoint on."""
    is_small = len(setup.options) <= _MAX_CACHED_OPTIONS_BYTES
    options = _parse_cached_options(setup.options) if is_small else _parse_options(setup.options)
    state = SessionState.model_validate_json(row.state)
    session = Session(
        row.id,
        options,
        _parse_files(setup.files),
        state,
        last_queue_position=row.last_queue_position,
    )
    entries = tables.read_context_entries(row) if row.entry_count else ()
    session.replay(
        Checkpoint.model_validate_json(body) if kind == "checkpoint" else _parse_message(body)
        for kind, body in entries
    )
    session.loaded_byte_count = sum(map(len, setup)) + sum(len(body) for _, body in entries)
    if row.last_queue_position:
        session.queue = _load_queue(tables, row.id, 0)
    return session


def load_history(tables: SessionTables, session_id: str) -> list[Message]:
    return [_parse_message(body) for body in tables.read_messages(session_id)]


def build_session_summary(row: SessionRow, is_running: bool) -> SessionSummary:
    state = SessionState.model_validate_json(row.state)
    requires_action = state.has_pending_calls and row.run_id is None
    return SessionSummary(
        id=row.id,
        status="running" if is_running else "requires_action" if requires_action else "idle",
        model=state.model,
        usage=state.usage,
        created_at=datetime.fromtimestamp(row.created_at / 1e6, UTC),
        updated_at=datetime.fromtimestamp(row.updated_at / 1e6, UTC),
    )


def encode_setup(session: Session) -> SessionSetup:
    return SessionSetup(encode_model(session.options), encode_incrementally(session.files))


def _load_queue(tables: SessionTables, session_id: str, after: int) -> dict[int, PromptRequest]:
    rows = tables.read_queue(session_id, after)
    return {position: PromptRequest.model_validate_json(body) for position, body in rows}


class SessionChanges(NamedTuple):
    """An encoded copy of a session's unsaved changes, which a worker thread can write safely."""

    entries: list[tuple[str, bytes]]
    state: bytes
    setup: SessionSetup | None
    dequeued_positions: list[int]

    @classmethod
    def from_session(cls, session: Session) -> SessionChanges:
        state = session.state
        state.model, state.has_pending_calls = session.options.model, bool(session.open_calls)
        return cls(
            [(kind, encode_model(entry)) for kind, entry in session.unsaved_entries],
            state.model_dump_json().encode(),
            encode_setup(session) if session.is_setup_changed else None,
            session.dequeued_positions,
        )

    def write(self, tables: SessionTables, row: SessionRow) -> SessionRow:
        """Return the updated row. Raises `GatewayError` if `row` is stale after a lost lease."""
        indexed_entries = enumerate(self.entries, row.entry_count)
        checkpoint_indexes = [index for index, (kind, _) in indexed_entries if kind == "checkpoint"]
        context_start_index = max(checkpoint_indexes, default=row.context_start_index)
        queue_position = tables.append_entries(row, self.entries, context_start_index, self.state)
        if queue_position is None:
            raise GatewayError.from_info(LEASE_LOST_ERROR)
        if self.setup:
            tables.update_setup(row.id, self.setup)
        if self.dequeued_positions:
            tables.dequeue_prompts(row.id, self.dequeued_positions)
        return row._replace(
            entry_count=row.entry_count + len(self.entries),
            context_start_index=context_start_index,
            last_queue_position=queue_position,
            state=self.state,
        )


def write_session(tables: SessionTables, row: SessionRow, session: Session) -> SessionRow:
    row = SessionChanges.from_session(session).write(tables, row)
    session.mark_saved()
    return row


class DatabaseJournal:
    """The `SessionJournal` of a run that holds the session's lease."""

    def __init__(self, database: SessionDatabase, row: SessionRow) -> None:
        self._database = database
        self._row = row

    async def save(self, session: Session, *, release: bool = False) -> bool:
        changes, known_position = SessionChanges.from_session(session), session.last_queue_position

        def write_changes(tables: SessionTables) -> tuple[SessionRow, dict[int, PromptRequest]]:
            row = changes.write(tables, self._row)
            if row.last_queue_position > known_position:
                return row, _load_queue(tables, row.id, known_position)
            if release:
                tables.release_lease(row.id)
            return row, {}

        self._row, new_prompts = await self._database.write(write_changes)
        session.mark_saved()
        session.queue |= new_prompts
        session.last_queue_position = self._row.last_queue_position
        return release and not new_prompts

    async def rollback_run_start(self, previous_row: SessionRow, setup: SessionSetup) -> None:
        """Undo the input of a run that failed to start, before it published any event."""

        def restore_session(tables: SessionTables) -> None:
            SessionChanges([], previous_row.state, setup, []).write(tables, self._row)
            tables.truncate_entries(previous_row)
            tables.release_lease(previous_row.id)

        await self._database.write(restore_session)
