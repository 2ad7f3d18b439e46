"""Checks at startup that the database is usable, and brings its schema to the latest revision."""

import secrets
from contextlib import closing
from typing import Any, Final

from streamweir.common.errors import ConfigError
from streamweir.storage.database import migrations
from streamweir.storage.database.drivers import Driver, SQLite, raise_config_errors

_WRITE_HINT: Final = (
    "It needs free space, and its user needs the right to create tables and to change their rows."
)


def prepare_database(driver: Driver) -> None:
    """Blocking. Raises `ConfigError` if the database is unusable."""
    with (
        raise_config_errors(driver, "open", "Check `database_url`."),
        closing(driver.connect()) as connection,
    ):
        revisions = _read_revisions(driver, connection)
        with raise_config_errors(driver, "write to", _WRITE_HINT):
            if not revisions and isinstance(driver, SQLite):
                migrations.create_sqlite_schema(connection)
                revisions = _read_revisions(driver, connection)
            if migrations.list_revisions()[-1] not in revisions:
                migrations.upgrade_schema(driver)
            _check_writable(driver, connection)


def _read_revisions(driver: Driver, connection: Any) -> set[str]:
    (has_revisions,) = connection.execute(driver.has_revisions_sql).fetchone()
    query = "SELECT version_num FROM alembic_version"
    revisions = {row[0] for row in connection.execute(query)} if has_revisions else set()
    connection.commit()
    if not revisions.issubset(migrations.list_revisions()):
        raise ConfigError(
            f"The database {driver.location} was written by a newer streamweir, or by another "
            "program. Upgrade streamweir, or change `database_url`."
        )
    return revisions


def _check_writable(driver: Driver, connection: Any) -> None:
    """Commits a write with no net effect, because a full or read-only database still opens."""
    writer = f"probe_{secrets.token_hex(8)}"
    if driver.begin_write_sql:
        connection.execute(driver.begin_write_sql)
    columns = connection.execute("SELECT * FROM ledger LIMIT 0").description
    primary_key = {"day": "'1970-01-01'", "key_name": "''", "model": "''", "writer": f"'{writer}'"}
    values = ", ".join(primary_key.get(column[0], "0") for column in columns)
    condition = f"day = '1970-01-01' AND writer = '{writer}'"
    connection.execute(f"INSERT INTO ledger VALUES ({values})")
    connection.execute(f"UPDATE ledger SET requests = 1 WHERE {condition}")
    connection.execute(f"DELETE FROM ledger WHERE {condition}")
    connection.commit()
