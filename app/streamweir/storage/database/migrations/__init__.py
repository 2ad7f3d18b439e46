"""Schema migrations. Each revision is `versions/NUMBER_subject.py`, with NUMBER as its id."""

import sqlite3
import threading
from pathlib import Path
from typing import Final

from streamweir.storage.database.drivers import Driver, SQLite

_MIGRATIONS_DIRECTORY: Final = Path(__file__).parent
# The result of all revisions. `python -m streamweir.storage.database.migrations` generates it.
SQLITE_SCHEMA_FILE: Final = _MIGRATIONS_DIRECTORY / "sqlite_schema.sql"
# Alembic's `context` and `op` are process globals, and two runtimes may migrate at the same time.
_alembic_lock = threading.Lock()


def list_revisions() -> list[str]:
    """Oldest first. Read from file names, so that a current schema never imports Alembic."""
    return sorted(
        path.name.partition("_")[0] for path in _MIGRATIONS_DIRECTORY.glob("versions/[0-9]*.py")
    )


def create_sqlite_schema(connection: sqlite3.Connection) -> None:
    """Does nothing if another process was first. Alembic would cost 0.3 s and 20 MB for this."""
    with connection:
        connection.execute(SQLite.lock_schema_sql)
        if not connection.execute(SQLite.has_revisions_sql).fetchone()[0]:
            for statement in SQLITE_SCHEMA_FILE.read_text().split(";\n"):
                connection.execute(statement)


def upgrade_schema(driver: Driver, revision: str = "head") -> None:
    """Holds the schema lock, so that concurrent replicas migrate only once."""
    with _alembic_lock:
        from alembic import command
        from alembic.config import Config
        from sqlalchemy import NullPool, create_engine

        engine = create_engine(f"{driver.dialect}://", creator=driver.connect, poolclass=NullPool)
        with engine.begin() as connection:
            connection.exec_driver_sql(driver.lock_schema_sql)
            config = Config(attributes={"connection": connection})
            config.set_main_option("script_location", str(_MIGRATIONS_DIRECTORY).replace("%", "%%"))
            command.upgrade(config, revision)
