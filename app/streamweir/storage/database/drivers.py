"""The differences between SQLite and PostgreSQL: connection setup and write locking."""

import hashlib
import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final

from platformdirs import user_data_path

from streamweir.common.errors import ConfigError
from streamweir.settings import Settings
from streamweir.settings.accounting import SQLITE_PREFIX

if TYPE_CHECKING:
    from sqlalchemy import Connection

_LOCK_TIMEOUT_SECONDS: Final = 10
_INVALID_URL_MESSAGE: Final = (
    "`database_url` is not a PostgreSQL URL. If its password has special characters, "
    "percent-encode them, as in %40 for @."
)
# Without these timeouts, a connection to an unreachable server hangs for about 15 minutes.
_POSTGRES_DEFAULTS: Final = {
    "application_name": "streamweir",
    "connect_timeout": 5,
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "tcp_user_timeout": 20_000,
}


class SQLite:
    dialect = "sqlite"
    # Takes the write lock up front: upgrading a read transaction fails without waiting.
    begin_write_sql = "BEGIN IMMEDIATE"
    begin_read_sql = "BEGIN"
    lock_schema_sql = begin_write_sql
    has_revisions_sql = "SELECT count(*) FROM sqlite_master WHERE name = 'alembic_version'"
    error_types: tuple[type[Exception], ...] = (sqlite3.Error, OSError)
    # The subclasses of `error_types` that a statement's values cause.
    value_error_types: tuple[type[Exception], ...] = (sqlite3.IntegrityError, sqlite3.DataError)

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        self.location = str(self.path)
        self.journal_directory = self.path.with_name(f"{self.path.name}-usage")

    def connect(self) -> Any:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        # Open only a new file here: closing a file releases this process's SQLite locks on it.
        with suppress(FileExistsError):
            self.path.touch(mode=0o600, exist_ok=False)
        if not os.access(self.path, os.W_OK):
            raise PermissionError("the file is read-only")
        connection = sqlite3.connect(
            self.path, timeout=_LOCK_TIMEOUT_SECONDS, isolation_level=None, check_same_thread=False
        )
        _enable_write_ahead_log(connection)
        connection.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON")
        return connection


def _enable_write_ahead_log(connection: sqlite3.Connection) -> None:
    """Retry, because replicas start concurrently and this pragma ignores the busy timeout."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
    while True:
        try:
            connection.execute("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_BUSY or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


class PostgreSQL:
    dialect = "postgresql+psycopg"
    begin_write_sql: str | None = None
    begin_read_sql = "SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY"
    lock_schema_sql = "SELECT pg_advisory_xact_lock(hashtext('streamweir schema'))"
    has_revisions_sql = "SELECT to_regclass('alembic_version') IS NOT NULL"

    def __init__(self, url: str) -> None:
        try:
            import psycopg
        except ImportError:
            install_command = "pip install '.[postgres]'"
            raise ConfigError(
                f"`database_url` needs PostgreSQL's driver: {install_command}"
            ) from None
        # An unescaped @ or / makes part of the password the host or port, which errors show.
        if re.match(r"\w+://[^?]*[@/][^?]*@", url):
            raise ConfigError(_INVALID_URL_MESSAGE)
        try:
            url_options = psycopg.conninfo.conninfo_to_dict(url)
        except psycopg.Error as error:
            # All other psycopg messages may quote the password.
            if str(error).startswith("invalid URI query parameter"):
                raise ConfigError(f"`database_url` has an {str(error).strip()}.") from None
            raise ConfigError(_INVALID_URL_MESSAGE) from None
        self._options: dict[str, Any] = {**_POSTGRES_DEFAULTS, **url_options}
        self._connect = psycopg.connect
        self.error_types: tuple[type[Exception], ...] = (psycopg.Error, OSError, UnicodeError)
        self.value_error_types = (psycopg.IntegrityError, psycopg.DataError, UnicodeError)
        self.location = "in `database_url`"
        # One directory for each database, so that a journal is never replayed into another.
        identity = [url_options.get(name) for name in ("host", "port", "dbname", "user", "options")]
        digest = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        self.journal_directory = _get_user_data_directory() / f"postgresql-{digest}-usage"

    def connect(self) -> Any:
        # A pooler in transaction mode cannot keep prepared statements.
        return self._connect(**self._options, prepare_threshold=None)


Driver = SQLite | PostgreSQL


def create_driver(settings: Settings) -> Driver:
    if settings.database_url is None:
        return SQLite(_get_user_data_directory() / "streamweir.db")
    url = settings.database_url.get_secret_value()
    if url.startswith(SQLITE_PREFIX):
        return SQLite(Path(url.removeprefix(SQLITE_PREFIX)))
    return PostgreSQL(url)


def get_driver_error(error: BaseException) -> BaseException:
    """Returns the driver's exception if SQLAlchemy has wrapped one in `error`."""
    return getattr(error, "orig", None) or error


def describe_driver_error(error: BaseException) -> str:
    """Drops the later lines, in which PostgreSQL quotes the statement and its values."""
    return str(error).partition("\n")[0].rstrip(".")


@contextmanager
def raise_config_errors(driver: Driver, action: str, hint: str = "") -> Iterator[None]:
    """Converts a driver's error to `ConfigError`. `action` is a verb, such as "open"."""
    try:
        yield
    except Exception as error:
        if not isinstance(cause := get_driver_error(error), driver.error_types):
            raise
        message = f"Cannot {action} the database {driver.location}: {describe_driver_error(cause)}."
        raise ConfigError(f"{message} {hint}".rstrip()) from None


def configure_for_reports(connection: "Connection") -> None:
    """PostgreSQL's JIT, parallel workers and spills to disk cost more than a report's own work."""
    if connection.dialect.name == "postgresql":
        connection.exec_driver_sql(
            "SELECT set_config('jit', 'off', true), set_config('work_mem', '64MB', true), "
            "set_config('max_parallel_workers_per_gather', '0', true), "
            "set_config('random_page_cost', '1.1', true)"
        )


def get_data_directory(settings: Settings) -> Path:
    """The directory of the SQLite file, or the user's data directory with PostgreSQL."""
    driver = create_driver(settings)
    return driver.path.parent if isinstance(driver, SQLite) else _get_user_data_directory()


def _get_user_data_directory() -> Path:
    return user_data_path("streamweir", appauthor=False)
