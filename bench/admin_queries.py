"""Times the console's and the admin API's queries on a million requests of 10,000 keys.

    python -m bench.admin_queries [--databases sqlite postgresql] [--requests 1000000]

The requests are spread evenly over 30 days and over the keys, which is the worst case for the
rollups. Each key uses two of 12 models, and half of its requests have one of its two users.
"CPU ms" is the gateway's and PostgreSQL's CPU time, which a busy machine does not inflate.
"""

import argparse
import asyncio
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

import httpx2
import psutil
from sqlalchemy import Connection, Engine, text

from bench.harness import ServerProcess, find_free_port, run_server
from bench.table import Table
from streamweir.accounting.request_log.stats import BUCKET_HOURS
from streamweir.accounting.usage_rollup_task import build_missing_rollups
from streamweir.settings import Settings
from streamweir.storage.database.engine import open_database
from tests.support.services import PostgresServer

ADMIN_KEY = "an-admin-key-for-the-benchmark"
KEY_COUNT = 10_000
PERIOD_SECONDS = 30 * 86_400
LIMIT_MS = 300
DETAILS = (
    '["POST /v1/stream","stop",null,390,1240,[],[["bench","model",0,390,1240,200,'
    '"req_011CPzYvXkFh3mJq8sT2wLd9",null,null,[1,0,0,400000,100,60,0,0,0]]]]'
)
QUERIES = (
    *(f"stats?period={period}" for period in ("24h", "30d")),
    *(
        f"stats?period={period}&groupBy={dimension}"
        for period in ("24h", "30d")
        for dimension in ("key", "model", "user")
    ),
    "stats?period=90d&groupBy=key&orderBy=firstContentMs",
    "stats?period=30d&key=key-7",
    "requests",
    "requests?limit=1000",
    *(f"requests?{name}" for name in ("key=key-7", "user=user-7-1", "model=bench/model-3")),
    *(f"requests?{name}" for name in ("model=none", "tag=tag-3", "tag=none", "status=429")),
    *(f"requests?outcome={outcome}" for outcome in ("error", "admitted", "aborted")),
    "requests?code=timeout",
    "requests?model=bench/model-3&outcome=error",
    "requests?model=bench/model-3&key=key-7",
    "requests?model=bench/model-3&tag=none",
    "requests?id=request-5000",
    "requests/request-5000",
    *(f"usage?groupBy={name}" for name in ("key", "model", "user", "tag", "day")),
    *(f"usage?groupBy={names}" for names in ("day,model", "key,model", "user,model", "key,day")),
    *(f"usage?groupBy={names}" for names in ("key,user", "key,tag", "key,model,user,tag,day")),
    *(f"usage?groupBy=day,model&{name}" for name in ("key=key-7", "user=user-7-1", "tag=tag-3")),
    "usage?groupBy=key&format=csv",
    "keys",
)


def list_statements(dialect: str, request_count: int) -> list[str]:
    step = PERIOD_SECONDS * 10**9 // request_count
    first_sequence = int(time.time() - PERIOD_SECONDS) * 10**9
    epoch_day = "sequence / 86400000000000"
    if dialect == "sqlite":
        day, line_break = f"date({epoch_day} * 86400, 'unixepoch')", "char(10)"
    else:
        day, line_break = f"DATE '1970-01-01' + CAST({epoch_day} AS INTEGER)", "chr(10)"
    numbers = """WITH RECURSIVE numbers(n) AS
        (SELECT CAST(0 AS BIGINT) UNION ALL SELECT n + 1 FROM numbers WHERE n + 1 < {})"""
    dimensions = {"total": "''", "key": "key_name", "model": "model", "user": "user_id"}
    return [
        f"""INSERT INTO api_keys {numbers.format(KEY_COUNT)}
        SELECT 'id-' || n, 'key-' || n, 'digest-' || n, '{{}}', 0, NULL, NULL, 1 FROM numbers""",
        "UPDATE api_key_state SET version = 1, requires_key = TRUE",
        f"""INSERT INTO request_log {numbers.format(request_count)}
        SELECT {first_sequence} + n * {step},
            CASE WHEN n % 47 = 0 THEN 1 WHEN n % 53 = 0 THEN 3 ELSE 0 END,
            CASE WHEN n % 47 > 0 AND n % 53 = 0 THEN 429 ELSE 200 END,
            'request-' || n, 'stream-' || n, 'key-' || k,
            CASE WHEN r % 2 = 0 THEN 'user-' || k || '-' || (r / 2 % 2) END,
            'bench/model-' || ((k + r / 4 % 2) % 12), NULL,
            CASE WHEN r / 8 % 2 = 0 THEN {line_break} || 'tag-' || (k % 50) || {line_break} END,
            CASE WHEN n % 47 = 0 THEN 'overloaded' WHEN n % 53 = 0 THEN 'rate_limit' END,
            '{DETAILS}'
        FROM (SELECT n, n * 7919 % {KEY_COUNT} AS k, n * 2654435761 % 1000003 AS r
            FROM numbers) AS shuffled""",
        f"""INSERT INTO ledger
        SELECT {day}, key_name, model, '0123456789abcdef/' || min(sequence),
            count(*), 0, 0, count(*) * 400000, count(*) * 100, count(*) * 60, 0, 0, 0, 1,
            coalesce(user_id, ''), '["' || replace(coalesce(tags, ''), {line_break}, '') || '"]'
        FROM request_log WHERE category = 0 GROUP BY 1, 2, 3, user_id, tags""",
        *(
            f"""INSERT INTO request_stats
            SELECT {length}, sequence / 3600000000000 / {length} * {length}, '{dimension}',
                coalesce({column}, ''), count(*), count(code), 0, count(*) * 160,
                count(*) * 400000, count(*), count(*) * 390
            FROM request_log
            WHERE sequence > {int(time.time() - 2 * 86_400) * 10**9 if length == 1 else 0}
            GROUP BY 2, 4"""
            for length in BUCKET_HOURS
            for dimension, column in dimensions.items()
        ),
    ]


def insert_rows(connection: Connection, request_count: int) -> None:
    for statement in list_statements(connection.dialect.name, request_count):
        connection.execute(text(statement))


async def populate_database(url: str, request_count: int) -> None:
    async with open_database(Settings(database_url=url)) as database:
        # Not through `database.write`, which has a timeout.
        engine = await database.ensure_engine()
        with engine.begin() as connection:
            if database.is_local:
                connection.exec_driver_sql("PRAGMA cache_size = -500000")
                connection.exec_driver_sql("BEGIN")
            insert_rows(connection, request_count)
        vacuum_if_postgresql(engine)
        await build_missing_rollups(database)
        vacuum_if_postgresql(engine)


def vacuum_if_postgresql(engine: Engine) -> None:
    """Autovacuum does this while a real database fills."""
    with engine.connect() as connection:
        if connection.dialect.name == "postgresql":
            connection.execution_options(isolation_level="AUTOCOMMIT")
            connection.exec_driver_sql("VACUUM ANALYZE")


@contextmanager
def create_database(name: str) -> Iterator[str]:
    if name == "sqlite":
        with tempfile.TemporaryDirectory() as directory:
            yield f"sqlite:///{directory}/bench.db"
    else:
        with closing(PostgresServer()) as server:
            yield server.create_database()


def read_cpu_seconds(server: ServerProcess, postgres: psutil.Process | None) -> float:
    seconds = server.read_cpu_seconds()
    for process in [postgres, *postgres.children()] if postgres else ():
        with suppress(psutil.Error):
            seconds += sum(process.cpu_times()[:4])
    return seconds


def find_postgres_process(url: str) -> psutil.Process | None:
    port = httpx2.URL(url).port
    for connection in psutil.net_connections() if port else ():
        if connection.status == psutil.CONN_LISTEN and connection.laddr.port == port:
            return psutil.Process(connection.pid)
    return None


def measure_queries(name: str, url: str, run_count: int, table: Table) -> float:
    """Returns the median time of the slowest query, in milliseconds."""
    command = [sys.executable, "-m", "streamweir", "serve", f"--port={find_free_port()}"]
    env = {"STREAMWEIR_DATABASE_URL": url, "STREAMWEIR_ADMIN_KEY": ADMIN_KEY}
    headers, postgres = {"authorization": f"Bearer {ADMIN_KEY}"}, find_postgres_process(url)
    slowest_ms = 0.0
    with (
        run_server(command, env=env) as server,
        httpx2.Client(headers=headers, timeout=60, trust_env=False) as http,
    ):
        for query in QUERIES:
            query_url = f"http://127.0.0.1:{server.port}/admin/{query}"
            byte_count = len(http.get(query_url).raise_for_status().content)
            cpu_seconds = read_cpu_seconds(server, postgres)
            durations = [http.get(query_url).elapsed.total_seconds() for _ in range(run_count)]
            cpu_ms = (read_cpu_seconds(server, postgres) - cpu_seconds) * 1000 / run_count
            median_ms = statistics.median(durations) * 1000
            slowest_ms = max(slowest_ms, median_ms)
            table.print_row([name, query.ljust(52)], [median_ms, cpu_ms, byte_count / 1000])
    return slowest_ms


def main() -> None:
    engines = ["sqlite", "postgresql"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--databases", nargs="+", choices=engines, default=engines)
    parser.add_argument("--requests", type=int, default=1_000_000)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    table, slowest_ms = Table(["Database", "GET /admin/".ljust(52)], ["ms", "CPU ms", "kB"]), 0.0
    for name in args.databases:
        with create_database(name) as url:
            asyncio.run(populate_database(url, args.requests))
            slowest_ms = max(slowest_ms, measure_queries(name, url, args.runs, table))
    if slowest_ms > LIMIT_MS:
        sys.exit(f"The slowest query took {slowest_ms:.0f} ms. The limit is {LIMIT_MS} ms.")


if __name__ == "__main__":
    main()
