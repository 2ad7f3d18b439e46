"""The statements that list and change stored keys. Importing this loads SQLAlchemy."""

from msgspec import structs
from sqlalchemy import ColumnElement, Connection, column, func, select, table

from streamweir.settings.accounting import format_owner
from streamweir.storage.keys.records import KeyRecord

_keys = table("api_keys", *map(column, (*KeyRecord.__struct_fields__, "version")))
_state = table("api_key_state", *map(column, ("version", "purged_version", "requires_key")))
_sessions = table("sessions", column("owner"))
_SELECT_RECORDS = select(*(_keys.c[name] for name in KeyRecord.__struct_fields__))
_IS_PRESENT = _keys.c.deleted_at.is_(None)


def increment_version(connection: Connection) -> int:
    """Also locks the state row, so that versions are committed in order."""
    statement = _state.update().values(version=_state.c.version + 1).returning(_state.c.version)
    return int(connection.execute(statement).scalar_one())


def select_records(connection: Connection, name: str | None = None) -> list[KeyRecord]:
    """Returns the keys that were not deleted: all of them, or the one with `name`."""
    query = _SELECT_RECORDS.where(_IS_PRESENT)
    if name is not None:
        query = query.where(_keys.c.name == name)
    return [KeyRecord(*row) for row in connection.execute(query).all()]


def insert_record(connection: Connection, record: KeyRecord, version: int) -> None:
    connection.execute(_keys.insert().values(**structs.asdict(record), version=version))
    set_requires_key(connection, is_required=True)


def update_record(connection: Connection, record: KeyRecord, version: int) -> None:
    statement = _keys.update().where(_keys.c.id == record.id)
    connection.execute(statement.values(**structs.asdict(record), version=version))


def set_requires_key(connection: Connection, *, is_required: bool) -> None:
    connection.execute(_state.update().values(requires_key=is_required))


def has_ended_keys(connection: Connection, before: float) -> bool:
    return connection.execute(select(_keys.c.id).where(_has_ended(before))).first() is not None


def purge_keys(connection: Connection, before: float, limit: int) -> None:
    """Deletes up to `limit` keys that ended before `before`, and their sessions."""
    purged_version = connection.execute(
        select(_state.c.purged_version).with_for_update()
    ).scalar_one()
    query = select(_keys.c.id, _keys.c.name, _keys.c.version).where(_has_ended(before))
    if not (rows := connection.execute(query.limit(limit)).all()):
        return
    ids, owners = [row.id for row in rows], [format_owner(row.name, row.id) for row in rows]
    connection.execute(_sessions.delete().where(_sessions.c.owner.in_(owners)))
    connection.execute(_keys.delete().where(_keys.c.id.in_(ids)))
    purged_version = max(purged_version, *(row.version for row in rows))
    connection.execute(_state.update().values(purged_version=purged_version))


def _has_ended(before: float) -> ColumnElement[bool]:
    return func.coalesce(_keys.c.deleted_at, _keys.c.expires_at) < before
