"""The session tables and their statements. It imports SQLAlchemy, so import it off the event loop.

Content is stored as bytes, because PostgreSQL's `text` cannot hold NUL. Each statement is built
once. An `INSERT` or `UPDATE` also sets every column that its parameters name.
"""

from collections.abc import Sequence
from typing import Any, Final

from sqlalchemy import (
    BigInteger,
    Boolean,
    Column,
    Connection,
    Double,
    LargeBinary,
    MetaData,
    Table,
    Text,
    bindparam,
    func,
    select,
    tuple_,
)
from sqlalchemy.ext.compiler import compiles
from sqlalchemy.sql.expression import FunctionElement

from streamweir.sessions.persistence.database import SessionRow, SessionSetup, get_time_microseconds

_MAX_IDS_PER_STATEMENT: Final = 500

# The migrations create these tables, with their keys and indexes.
_metadata: Final = MetaData()
_sessions: Final = Table(
    "sessions",
    _metadata,
    Column("id", Text),
    Column("owner", Text),
    Column("created_at", BigInteger),
    Column("updated_at", BigInteger),
    Column("entries", BigInteger, key="entry_count"),
    Column("context_from", BigInteger, key="context_start_index"),
    Column("queued", BigInteger, key="last_queue_position"),
    Column("steered", BigInteger, key="steer_position"),
    Column("run_id", Text),
    Column("holder", Text),
    Column("lease_until", Double),
    Column("is_aborting", Boolean),
    Column("state", LargeBinary),
)
_setups: Final = Table(
    "session_setups",
    _metadata,
    Column("session_id", Text),
    Column("options", LargeBinary),
    Column("files", LargeBinary),
)
_entries: Final = Table(
    "session_entries",
    _metadata,
    Column("session_id", Text),
    Column("number", BigInteger, key="entry_index"),
    Column("kind", Text),
    Column("body", LargeBinary),
)
_queue: Final = Table(
    "session_queue",
    _metadata,
    Column("session_id", Text),
    Column("number", BigInteger, key="position"),
    Column("body", LargeBinary),
)


class _DatabaseTime(FunctionElement[float]):
    """Unix time by the database's clock. Leases use it, so replicas' clocks need not agree."""

    type = Double()
    inherit_cache = True


@compiles(_DatabaseTime, "sqlite")
def _compile_sqlite_time(*_: Any, **__: Any) -> str:
    return "((julianday('now') - 2440587.5) * 86400)"


@compiles(_DatabaseTime, "postgresql")
def _compile_postgresql_time(*_: Any, **__: Any) -> str:
    return "date_part('epoch', clock_timestamp())"


_SESSION_ID: Final = bindparam("session", type_=Text)
_IS_OWNED: Final = _sessions.c.owner == bindparam("key_name")
_IS_HELD: Final = _sessions.c.holder == bindparam("holder_id")
_LEASE_DEADLINE: Final = _DatabaseTime() + bindparam("lease_seconds", type_=Double)

_INSERT_SESSION: Final = _sessions.insert().values(
    entry_count=0, context_start_index=0, last_queue_position=0, steer_position=0, is_aborting=False
)
_SELECT_ROWS: Final = select(
    *(
        _sessions.c.lease_until > _DatabaseTime() if name == "is_leased" else _sessions.c[name]
        for name in SessionRow._fields
    )
).where(_IS_OWNED)
_SELECT_SESSION: Final = (
    _SELECT_ROWS.add_columns(_setups.c.options, _setups.c.files)
    .join_from(_sessions, _setups, _setups.c.session_id == _sessions.c.id)
    .where(_sessions.c.id == _SESSION_ID)
)
_LOCK_SESSION: Final = _SELECT_SESSION.with_for_update()
_SELECT_PAGE: Final = (
    _SELECT_ROWS.where(
        tuple_(_sessions.c.created_at, _sessions.c.id)
        < tuple_(bindparam("before", type_=BigInteger), _SESSION_ID)
    )
    .order_by(_sessions.c.created_at.desc(), _sessions.c.id.desc())
    .limit(bindparam("limit"))
)
_UPDATE_SESSION: Final = _sessions.update().where(_sessions.c.id == _SESSION_ID)
_UPDATE_SESSION_IF_CURRENT: Final = _UPDATE_SESSION.where(
    _sessions.c.entry_count == bindparam("expected_entry_count"),
    func.coalesce(_sessions.c.run_id, "") == bindparam("expected_run_id"),
).returning(_sessions.c.last_queue_position)
_DELETE_SESSION: Final = _sessions.delete().where(_sessions.c.id == _SESSION_ID)
_IS_IDLE: Final = (_sessions.c.updated_at < bindparam("before")) & (
    _sessions.c.run_id.is_(None) | (_sessions.c.lease_until < _DatabaseTime())
)
_SELECT_IDLE: Final = select(_sessions.c.id).where(_IS_IDLE).limit(bindparam("limit"))
# `_IS_IDLE` is repeated, because PostgreSQL rechecks only the outer condition after a lock wait.
_DELETE_IDLE: Final = (
    _sessions.delete()
    .where(_IS_IDLE, _sessions.c.id.in_(_SELECT_IDLE.correlate(None)))
    .returning(_sessions.c.id)
)

_ACQUIRE_LEASE: Final = _UPDATE_SESSION.values(lease_until=_LEASE_DEADLINE)
_RELEASE_LEASE: Final = _UPDATE_SESSION.values(
    run_id=None, holder=None, lease_until=None, steer_position=0, is_aborting=False
)
_RENEW_LEASES: Final = (
    _sessions.update()
    .where(_IS_HELD, _sessions.c.run_id.in_(bindparam("run_ids", expanding=True)))
    .values(lease_until=_LEASE_DEADLINE)
    .returning(_sessions.c.run_id)
)
_SELECT_CONTROL_REQUESTS: Final = select(
    _sessions.c.run_id, _sessions.c.is_aborting, _sessions.c.steer_position
).where(_IS_HELD, _sessions.c.is_aborting | (_sessions.c.steer_position > 0))

_INSERT_SETUP: Final = _setups.insert()
_UPDATE_SETUP: Final = _setups.update().where(_setups.c.session_id == _SESSION_ID)

_IS_FROM_INDEX: Final = (_entries.c.session_id == _SESSION_ID) & (
    _entries.c.entry_index >= bindparam("start_index")
)
_INSERT_ENTRIES: Final = _entries.insert()
_SELECT_CONTEXT: Final = (
    select(_entries.c.kind, _entries.c.body)
    .where(_IS_FROM_INDEX, _entries.c.kind != "discarded")
    .order_by(_entries.c.entry_index)
)
_SELECT_MESSAGES: Final = (
    select(_entries.c.body)
    .where(_entries.c.session_id == _SESSION_ID, _entries.c.kind == "message")
    .order_by(_entries.c.entry_index)
)
_DELETE_ENTRIES: Final = _entries.delete().where(_IS_FROM_INDEX)

_INSERT_PROMPT: Final = _queue.insert()
_SELECT_PROMPTS: Final = (
    select(_queue.c.position, _queue.c.body)
    .where(_queue.c.session_id == _SESSION_ID, _queue.c.position > bindparam("after"))
    .order_by(_queue.c.position)
)
_DELETE_PROMPT: Final = _queue.delete().where(
    _queue.c.session_id == _SESSION_ID, _queue.c.position == bindparam("queue_position")
)


class SessionTables:
    """The session tables within one transaction. Every write first locks the session's row."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._execute = connection.execute

    def insert_session(self, session_id: str, owner: str, setup: SessionSetup) -> SessionRow:
        now = get_time_microseconds()
        self._execute(
            _INSERT_SESSION,
            {"id": session_id, "owner": owner, "created_at": now, "updated_at": now, "state": b""},
        )
        self._execute(_INSERT_SETUP, {"session_id": session_id, **setup._asdict()})
        return SessionRow(session_id, now, now, 0, 0, 0, None, None, None, b"")

    def find_session(
        self, session_id: str, owner: str, *, lock: bool
    ) -> tuple[SessionRow, SessionSetup] | None:
        statement = _LOCK_SESSION if lock else _SELECT_SESSION
        row = self._execute(statement, {"session": session_id, "key_name": owner}).first()
        return (SessionRow._make(row[:-2]), SessionSetup._make(row[-2:])) if row else None

    def list_sessions(self, owner: str, before: tuple[int, str], limit: int) -> list[SessionRow]:
        """Return the newest rows whose `(created_at, id)` is less than `before`."""
        parameters = {"key_name": owner, "before": before[0], "session": before[1], "limit": limit}
        return [SessionRow._make(row) for row in self._execute(_SELECT_PAGE, parameters)]

    def read_context_entries(self, row: SessionRow) -> Sequence[Any]:
        """Return `(kind, body)` from the last checkpoint on, without discarded messages."""
        parameters = {"session": row.id, "start_index": row.context_start_index}
        return self._execute(_SELECT_CONTEXT, parameters).all()

    def read_messages(self, session_id: str) -> list[bytes]:
        # Fetched one by one, so that a long history does not hold the GIL in one call.
        return list(self._execute(_SELECT_MESSAGES, {"session": session_id}).scalars())

    def append_entries(
        self,
        row: SessionRow,
        entries: Sequence[tuple[str, bytes]],
        context_start_index: int,
        state: bytes,
    ) -> int | None:
        """Return the session's `last_queue_position`.

        Writes nothing and returns None if `row.run_id` or `row.entry_count` is stale.
        """
        parameters = {
            "session": row.id,
            "expected_entry_count": row.entry_count,
            "expected_run_id": row.run_id or "",
            "updated_at": get_time_microseconds(),
            "entry_count": row.entry_count + len(entries),
            "context_start_index": context_start_index,
            "state": state,
        }
        position: int | None = self._execute(_UPDATE_SESSION_IF_CURRENT, parameters).scalar()
        if position is not None and entries:
            entry_rows = [
                {"session_id": row.id, "entry_index": index, "kind": kind, "body": body}
                for index, (kind, body) in enumerate(entries, row.entry_count)
            ]
            self._execute(_INSERT_ENTRIES, entry_rows)
        return position

    def truncate_entries(self, row: SessionRow) -> None:
        """Delete the entries from `row.entry_count` on, and restore `row.updated_at`."""
        self._execute(_DELETE_ENTRIES, {"session": row.id, "start_index": row.entry_count})
        self._update_session(row.id, entry_count=row.entry_count, updated_at=row.updated_at)

    def update_setup(self, session_id: str, setup: SessionSetup) -> None:
        self._execute(_UPDATE_SETUP, {"session": session_id, **setup._asdict()})

    def enqueue_prompt(
        self, session_id: str, position: int, body: bytes, *, is_steer: bool
    ) -> None:
        self._execute(
            _INSERT_PROMPT, {"session_id": session_id, "position": position, "body": body}
        )
        self._update_session(session_id, last_queue_position=position)
        if is_steer:
            self._update_session(session_id, steer_position=position)

    def read_queue(self, session_id: str, after: int) -> Sequence[Any]:
        """Return `(position, body)` for each prompt whose position is greater than `after`."""
        return self._execute(_SELECT_PROMPTS, {"session": session_id, "after": after}).all()

    def dequeue_prompts(self, session_id: str, positions: Sequence[int]) -> None:
        rows = [{"session": session_id, "queue_position": position} for position in positions]
        self._execute(_DELETE_PROMPT, rows)

    def acquire_lease(self, session_id: str, run_id: str, holder: str, seconds: float) -> None:
        self._execute(
            _ACQUIRE_LEASE,
            {"session": session_id, "run_id": run_id, "holder": holder, "lease_seconds": seconds},
        )

    def release_lease(self, session_id: str) -> None:
        self._execute(_RELEASE_LEASE, {"session": session_id})

    def renew_leases(self, holder: str, run_ids: Sequence[str], seconds: float) -> set[str]:
        """Return the ids of the runs that still hold their lease."""
        renewed_ids: set[str] = set()
        for offset in range(0, len(run_ids), _MAX_IDS_PER_STATEMENT):
            batch = run_ids[offset : offset + _MAX_IDS_PER_STATEMENT]
            parameters = {"holder_id": holder, "run_ids": batch, "lease_seconds": seconds}
            renewed_ids.update(self._execute(_RENEW_LEASES, parameters).scalars())
        return renewed_ids

    def request_abort(self, session_id: str) -> None:
        self._update_session(session_id, is_aborting=True)

    def read_control_requests(self, holder: str) -> Sequence[Any]:
        """Return `(run_id, is_aborting, steer_position)` for each run with an abort or `steer`."""
        return self._execute(_SELECT_CONTROL_REQUESTS, {"holder_id": holder}).all()

    def delete_session(self, session_id: str) -> None:
        self._execute(_DELETE_SESSION, {"session": session_id})

    def delete_idle_sessions(self, before: int, limit: int) -> Sequence[str]:
        """Delete sessions with no live run and `updated_at < before`, and return their ids."""
        return self._execute(_DELETE_IDLE, {"before": before, "limit": limit}).scalars().all()

    def truncate_wal(self) -> None:
        """SQLite overwrites deleted rows, but its write-ahead log still holds copies of them."""
        if self._connection.dialect.name == "sqlite":
            self._connection.exec_driver_sql("PRAGMA wal_checkpoint(TRUNCATE)").close()

    def _update_session(self, session_id: str, **values: int) -> None:
        self._execute(_UPDATE_SESSION, {"session": session_id, **values})
