"""The keys in the database, and the reader with which a process follows their changes."""

import logging
import math
import time
from contextlib import AbstractContextManager, closing, suppress
from typing import Any, Final, NamedTuple

import msgspec

from streamweir.settings import Settings
from streamweir.settings.accounting import Key
from streamweir.storage.database.drivers import PostgreSQL, create_driver, raise_config_errors

# How long the streams of an expired key may continue.
EXPIRY_GRACE_SECONDS: Final = 3600
_FIRST_REVISION: Final = "0004"
_logger = logging.getLogger("streamweir")


class KeyRecord(msgspec.Struct, frozen=True, gc=False):
    """A row of `api_keys`. Unlike `name`, `id` is never reused. Times are Unix seconds."""

    id: str
    name: str
    sha256: str
    # A JSON object with the fields of `Key` that were set, except `sha256`.
    settings: str
    created_at: float
    expires_at: float | None
    deleted_at: float | None

    @property
    def revoked_at(self) -> float:
        """When the key's streams end."""
        return min(
            self.deleted_at or math.inf, (self.expires_at or math.inf) + EXPIRY_GRACE_SECONDS
        )

    def has_expired(self, now: float) -> bool:
        return self.expires_at is not None and self.expires_at <= now

    def decode_settings(self) -> dict[str, Any]:
        return msgspec.json.decode(self.settings, type=dict[str, Any])


class StoredKey(NamedTuple):
    record: KeyRecord
    # None if the key was deleted, or if this release cannot enforce its settings.
    key: Key | None


class KeyChanges(NamedTuple):
    keys: list[StoredKey]
    # If true, a key that `keys` lacks no longer exists.
    is_full_list: bool
    # Whether the database has ever had a key.
    requires_key: bool


class KeyChangeReader:
    """Blocking. It uses the driver directly, so that a gateway need not import SQLAlchemy."""

    def __init__(self, settings: Settings) -> None:
        self._driver = create_driver(settings)
        self.error_types = self._driver.error_types
        self._stream_retention = settings.timeouts.retention
        self._connection: Any = None
        self._has_tables = False
        self._version = 0

    def read_initial_keys(self) -> KeyChanges:
        """Raises `ConfigError`, because a gateway that cannot read its keys must not start."""
        with self.raise_config_errors():
            return self.read_changes() or KeyChanges([], is_full_list=True, requires_key=False)

    def raise_config_errors(self) -> AbstractContextManager[None]:
        return raise_config_errors(self._driver, "read the keys in")

    def read_changes(self) -> KeyChanges | None:
        """Returns None if nothing changed since the last call. Raises one of `error_types`."""
        try:
            return self._query_changes()
        except self.error_types:
            self.close()
            raise

    def close(self) -> None:
        connection, self._connection = self._connection, None
        if connection:
            with suppress(*self.error_types):
                connection.close()

    def read_state(self) -> tuple[int, int, bool]:
        """Returns the version, the highest version of a purged row, and `requires_key`."""
        if not self._check_tables():
            return 0, 0, False
        [(version, purged_version, requires_key)] = self._fetch_rows(
            "SELECT version, purged_version, requires_key FROM api_key_state"
        )
        return version, purged_version, bool(requires_key)

    def _query_changes(self) -> KeyChanges | None:
        version, purged_version, requires_key = self.read_state()
        if version == self._version:
            return None
        # A lower version means that the database was restored from a backup.
        is_full_list = not (0 < self._version < version and purged_version <= self._version)
        # The two drivers have different placeholders, and these values are numbers.
        condition = f"version > {self._version:d}"
        if is_full_list:
            oldest = int(time.time() - min(self._stream_retention, 1e9)) - EXPIRY_GRACE_SECONDS
            condition = f"coalesce(deleted_at, expires_at, {oldest:d}) >= {oldest:d}"
        columns = ", ".join(KeyRecord.__struct_fields__)
        rows = self._fetch_rows(f"SELECT {columns} FROM api_keys WHERE {condition}")
        self._version = version
        keys = [_parse_key(KeyRecord(*row)) for row in rows]
        return KeyChanges(keys, is_full_list, requires_key)

    def _check_tables(self) -> bool:
        """The settings are validated before the schema is created or migrated."""
        if not self._has_tables and self._fetch_rows(self._driver.has_revisions_sql)[0][0]:
            revisions = self._fetch_rows("SELECT version_num FROM alembic_version")
            self._has_tables = any(revision >= _FIRST_REVISION for (revision,) in revisions)
        return self._has_tables

    def _fetch_rows(self, query: str) -> list[Any]:
        if self._connection is None:
            self._connection = self._driver.connect()
            if isinstance(self._driver, PostgreSQL):
                self._connection.autocommit = True
        return list(self._connection.execute(query).fetchall())


def has_had_stored_keys(settings: Settings) -> bool:
    """Blocking. Raises `ConfigError` if the database cannot be read."""
    with closing(KeyChangeReader(settings)) as reader, reader.raise_config_errors():
        return reader.read_state()[2]


def _parse_key(record: KeyRecord) -> StoredKey:
    if record.deleted_at is not None:
        return StoredKey(record, None)
    try:
        return StoredKey(record, Key(**record.decode_settings(), sha256=record.sha256))
    except (ValueError, msgspec.DecodeError):
        _logger.error("The key %r is refused: this release cannot read its settings.", record.name)
        return StoredKey(record, None)
