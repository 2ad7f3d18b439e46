"""Creates, changes and deletes the keys in the database."""

import secrets
import time
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, Final

import msgspec
from msgspec.structs import replace

from streamweir.common.errors import GatewayError
from streamweir.settings.accounting import KEY_NAME_PATTERN
from streamweir.storage.database.engine import Database
from streamweir.storage.keys.records import KeyRecord

if TYPE_CHECKING:
    from sqlalchemy import Connection

# How long the row and the sessions of a deleted or expired key are kept.
_ENDED_KEY_RETENTION_SECONDS: Final = 7 * 86_400
_PURGE_BATCH_SIZE: Final = 50


def _import_table() -> ModuleType:
    """Call it in the database's thread, where importing SQLAlchemy does not block the loop."""
    from streamweir.storage.keys import table

    return table


class KeyStore:
    def __init__(self, database: Database) -> None:
        self._database = database

    async def list_records(self, name: str | None = None) -> list[KeyRecord]:
        if name is not None and not KEY_NAME_PATTERN.fullmatch(name):
            return []
        return list(await self._database.read(lambda db: _import_table().select_records(db, name)))

    async def create(
        self, name: str, sha256: str, settings: Mapping[str, Any], expires_at: float | None
    ) -> None:
        """Replaces an expired key with `name`. Raises `conflict` for an active one."""

        def insert_record(connection: "Connection") -> None:
            table, now = _import_table(), time.time()
            version = table.increment_version(connection)
            for previous in table.select_records(connection, name):
                if not previous.has_expired(now):
                    raise GatewayError("conflict", f"There is already a key named `{name}`.")
                table.update_record(connection, replace(previous, deleted_at=now), version)
            key_id, text = secrets.token_hex(8), encode_settings(settings)
            record = KeyRecord(key_id, name, sha256, text, now, expires_at, None)
            table.insert_record(connection, record, version)

        await self._database.write(insert_record)

    async def update(self, name: str, change: Callable[[KeyRecord], KeyRecord]) -> KeyRecord | None:
        """Returns the result of `change`, or None if there is no key with `name`."""

        def update_record(connection: "Connection") -> KeyRecord | None:
            table = _import_table()
            version = table.increment_version(connection)
            for record in map(change, table.select_records(connection, name)):
                table.update_record(connection, record, version)
                return record
            return None

        is_valid_name = KEY_NAME_PATTERN.fullmatch(name)
        return await self._database.write(update_record) if is_valid_name else None

    async def clear_key_requirement(self) -> None:
        """Lets a gateway start without keys again. Raises `conflict` while a key is active."""

        def clear_requirement(connection: "Connection") -> None:
            table, now = _import_table(), time.time()
            version = table.increment_version(connection)
            for record in table.select_records(connection):
                if not record.has_expired(now):
                    message = f"The key `{record.name}` is active. Revoke every stored key first."
                    raise GatewayError("conflict", message)
                table.update_record(connection, replace(record, deleted_at=now), version)
            table.set_requires_key(connection, is_required=False)

        await self._database.write(clear_requirement)

    async def purge_ended_keys(self) -> None:
        database, before = self._database, time.time() - _ENDED_KEY_RETENTION_SECONDS
        while await database.read(lambda db: _import_table().has_ended_keys(db, before)):
            await database.write(
                lambda db: _import_table().purge_keys(db, before, _PURGE_BATCH_SIZE)
            )


def encode_settings(settings: Mapping[str, Any]) -> str:
    """Omits a null, which selects the setting's default."""
    values = {name: value for name, value in settings.items() if value is not None}
    return msgspec.json.encode(values).decode()
