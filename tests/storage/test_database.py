import asyncio
import sqlite3
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from pydantic import ValidationError
from sqlalchemy import text

from streamweir.accounting import ledger_statements, ledger_table
from streamweir.accounting.usage_totals import LedgerRow, UsageCounters, epoch_day_to_date
from streamweir.common.errors import ConfigError, GatewayError
from streamweir.settings import Settings
from streamweir.storage.database import migrations
from streamweir.storage.database.drivers import create_driver
from streamweir.storage.database.engine import Database, open_database
from streamweir.storage.database.migrations.__main__ import generate_sqlite_schema
from tests.support.server import build_clean_environment, find_free_port, run_command

OPEN_DATABASE_PROGRAM = """
import asyncio, sys
from streamweir.settings import Settings
from streamweir.storage.database.engine import open_database

async def main():
    async with open_database(Settings(database_url=sys.argv[1])) as database:
        await database.read(lambda db: db.exec_driver_sql("SELECT * FROM ledger"))

if sys.argv[2:]:
    import alembic.command, psycopg
    print(flush=True)
    input()
asyncio.run(main())
print("alembic" in sys.modules)
"""


def run_write_transaction(url, work, write=Database.write):
    async def main():
        async with open_database(Settings(database_url=url)) as database:
            return await write(database, work)

    return asyncio.run(main())


@pytest.mark.parametrize("revision", [None, "0002"])
def test_concurrent_replicas_migrate_once_and_later_ones_skip_alembic(
    database_url, tmp_path, revision
):
    if revision:
        migrations.upgrade_schema(create_driver(Settings(database_url=database_url)), revision)
    command = [sys.executable, "-c", OPEN_DATABASE_PROGRAM, database_url]
    options = {"env": build_clean_environment(tmp_path), "stdout": subprocess.PIPE}
    replicas = [
        subprocess.Popen([*command, "wait"], stdin=subprocess.PIPE, **options) for _ in "1234"
    ]
    for replica in replicas:
        replica.stdout.readline()
    for replica in replicas:
        replica.stdin.write(b"\n")
        replica.stdin.flush()
    for replica in replicas:
        replica.communicate(timeout=60)

    assert [replica.returncode for replica in replicas] == [0] * 4
    revisions = run_write_transaction(
        database_url,
        lambda connection: connection.scalars(text("SELECT * FROM alembic_version")).all(),
    )
    assert revisions == migrations.list_revisions()[-1:]
    assert subprocess.run(command, check=True, **options).stdout == b"False\n"


def test_databases_in_one_process_can_migrate_concurrently(tmp_path):
    def read_revision(index):
        query = text("SELECT * FROM alembic_version")
        url = f"sqlite:///{tmp_path}/{index}.db"
        migrations.upgrade_schema(create_driver(Settings(database_url=url)), "0002")
        return run_write_transaction(url, lambda connection: connection.scalar(query))

    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(read_revision, range(8))) == {migrations.list_revisions()[-1]}


def test_the_migrations_build_the_table_that_the_code_uses(database_url):
    def compare_schemas(connection):
        only_ledger = {"include_name": lambda name, kind, _: kind != "table" or name == "ledger"}
        context = MigrationContext.configure(connection, opts=only_ledger)
        return compare_metadata(context, ledger_table.ledger.metadata)

    assert run_write_transaction(database_url, compare_schemas) == []


def test_a_row_that_is_written_twice_or_out_of_order_counts_once(database_url):
    day = epoch_day_to_date(20_000)

    def store_and_read(connection):
        writes = (("a", 1, 4), ("a", 3, 3), ("a", 3, 3), ("a", 2, 5), ("b", 1, 10))
        for writer, version, count in writes:
            counters = UsageCounters(requests=count, nanodollars=count)
            ledger_statements.upsert_rows(
                connection, [LedgerRow(writer, 20_000, "web", "m", version, counters)]
            )
        return ledger_statements.select_usage(connection, "web", day, day)

    [(_, _, counters)] = run_write_transaction(database_url, store_and_read, Database.write_sql)
    assert (counters.requests, counters.nanodollars) == (13, 13)


def test_sqlite_schema_file_is_the_result_of_the_migrations():
    assert migrations.SQLITE_SCHEMA_FILE.read_text() == generate_sqlite_schema()


@pytest.mark.parametrize(
    ("write", "method"), [(Database.write, "exec_driver_sql"), (Database.write_sql, "execute")]
)
def test_transaction_is_rolled_back_on_an_exception(database_url, write, method):
    def write_and_raise(connection):
        getattr(connection, method)("DELETE FROM api_key_state")
        raise KeyError

    def count_rows(connection):
        return connection.fetch_value("SELECT count(*) FROM api_key_state")

    with pytest.raises(KeyError):
        run_write_transaction(database_url, write_and_raise, write)
    assert run_write_transaction(database_url, count_rows, Database.read_sql) == 1


@pytest.mark.parametrize(
    ("write", "method"), [(Database.write, "exec_driver_sql"), (Database.write_sql, "execute")]
)
def test_rejected_values_are_not_an_outage(database_url, write, method):
    def execute_statement(statement):
        run_write_transaction(database_url, lambda db: getattr(db, method)(statement), write)

    with pytest.raises(GatewayError, match="database is unavailable"):
        execute_statement("DELETE FROM missing_table")
    with pytest.raises(Exception, match=r"(?i)unique constraint"):
        execute_statement("INSERT INTO api_key_state SELECT * FROM api_key_state")


def test_database_from_a_newer_release_is_rejected(database_url):
    run_write_transaction(
        database_url,
        lambda connection: connection.execute(
            text("UPDATE alembic_version SET version_num='9999'")
        ),
    )
    with pytest.raises(ConfigError, match="newer streamweir"):
        run_write_transaction(database_url, print)


def test_default_data_directory_is_private_to_its_owner(start_gateway):
    gateway = start_gateway()
    gateway.fetch_events("demo/echo")
    gateway.http.get("/v1/usage").raise_for_status()

    [database_file] = gateway.home.rglob("streamweir.db")
    paths = [database_file.parent, *database_file.parent.rglob("*")]
    assert {f"streamweir.db{suffix}" for suffix in ("", "-wal", "-shm")} <= {
        path.name for path in paths
    }
    modes = {path: stat.S_IMODE(path.stat().st_mode) for path in paths}
    assert modes == {path: 0o700 if path.is_dir() else 0o600 for path in paths}


def test_sqlite_enforces_foreign_keys(tmp_path):
    assert run_write_transaction(
        f"sqlite:///{tmp_path}/a.db",
        lambda connection: connection.scalar(text("PRAGMA foreign_keys")),
    )


@pytest.mark.parametrize(
    ("scheme", "query"),
    [
        ("postgres", ""),
        ("postgresql", "?sslmode=prefer&channel_binding=prefer&connect_timeout=9"),
        ("postgresql+asyncpg", "?ssl=disable"),
    ],
)
def test_common_postgresql_url_forms_are_accepted(postgres, scheme, query):
    url = (
        postgres.create_database().replace("postgresql://test", f" {scheme}://test:p%40ss") + query
    )
    assert run_write_transaction(url, lambda connection: connection.dialect.name) == "postgresql"


def test_sslmode_is_enforced(postgres):
    with pytest.raises(ConfigError, match="SSL"):
        run_write_transaction(postgres.create_database() + "?sslmode=require", print)


def test_missing_create_privilege_is_reported(postgres):
    url = postgres.create_database()
    run_write_transaction(
        postgres.create_database(),
        lambda connection: connection.execute(text("CREATE ROLE guest LOGIN")),
    )
    with pytest.raises(ConfigError, match="right to create tables"):
        run_write_transaction(url.replace("test@", "guest@"), print)


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/db", "Connection refused"),
        ("postgresql://me:hunter2%@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:a@hunter2@127.0.0.1:{port}/db", "%40"),
        ("postgresql://127.0.0.1:hunter2/x@127.0.0.1:{port}/db", "percent-encode"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/db?schema=public", "schema"),
        ("sqlite:///{directory}/notes.txt", "not a database"),
        ("sqlite:///{directory}/notes.txt/a.db", "notes.txt"),
        ("sqlite:///{directory}", "Cannot open the database"),
    ],
)
def test_open_error_names_the_cause_but_not_the_password(tmp_path, url, cause):
    (tmp_path / "notes.txt").write_text("Not a database. " * 20)

    with pytest.raises(ConfigError, match=cause) as error:
        run_write_transaction(url.format(port=find_free_port(), directory=tmp_path), print)

    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize("url", ["mysql://127.0.0.1/db", "sqlite://", "sqlite:///:memory:", "a.db"])
def test_unsupported_database_url_is_rejected(url):
    with pytest.raises(ValidationError, match="sqlite:///PATH"):
        Settings(database_url=url)


def test_a_missing_driver_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "psycopg", None)
    with pytest.raises(ConfigError, match=r"\.\[postgres\]"):
        create_driver(Settings(database_url="postgresql://127.0.0.1:1/db"))


def test_serve_stops_at_an_unusable_database_without_a_traceback(tmp_path):
    with closing(sqlite3.connect(tmp_path / "a.db")) as connection:
        connection.execute("CREATE TABLE alembic_version AS SELECT '9999' AS version_num")

    result = run_command(tmp_path, "serve", "--port", "0", STREAMWEIR_DATABASE_URL="sqlite:///a.db")

    assert "newer streamweir" in result.stderr
    assert "Traceback" not in result.stderr
    assert result.returncode == 2
