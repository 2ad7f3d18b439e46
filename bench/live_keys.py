"""Measures the admin routes with 10,000 stored keys, and how long each one delays open streams.

    python -m bench.live_keys [--database-url postgresql://...]

The database must be empty. A paced stream is read during each operation. `longest gap` is the
longest interval between two of its reads, which is 20 ms on an idle machine.
"""

import argparse
import asyncio
import os
import signal
import statistics
import sys
import tempfile
import time
from collections.abc import Awaitable, Callable
from functools import partial
from itertools import pairwise
from typing import Any

import httpx2
from sqlalchemy import Connection

from bench import servers
from bench.harness import BenchError, ServerProcess, find_free_port, run_server
from bench.table import Table
from streamweir.settings import Settings
from streamweir.settings.accounting import hash_key
from streamweir.storage.database.engine import open_database
from streamweir.storage.keys import table
from streamweir.storage.keys.records import KeyRecord

ADMIN_KEY = "the-admin-key-of-the-benchmark"
KEY_SETTINGS = '{"models":["bench/*"],"requests_per_minute":600,"concurrent_streams":5}'
RUN_COUNT = 15
# Long enough for a reload to finish after its signal.
RELOAD_SECONDS = 0.3
PACED_BODY = {"model": "bench/text-5000-20", "prompt": "Hello.", "coalesceMs": 0}

Operation = Callable[[int], Awaitable[Any]]


async def insert_keys(database_url: str, key_count: int) -> None:
    def insert_records(connection: Connection) -> None:
        version, now = table.increment_version(connection), time.time()
        for name in (f"key-{index}" for index in range(key_count)):
            digest = hash_key(name.encode())
            record = KeyRecord(name, name, digest, KEY_SETTINGS, now, now + 86_400, None)
            table.insert_record(connection, record, version)

    async with open_database(Settings.model_validate({"database_url": database_url})) as database:
        await asyncio.to_thread(run_transaction, await database.ensure_engine(), insert_records)


def run_transaction(engine: Any, work: Callable[[Connection], None]) -> None:
    """Unlike `Database.write`, it has no timeout."""
    with engine.begin() as connection:
        if connection.dialect.name == "sqlite":
            connection.exec_driver_sql("BEGIN")
        work(connection)


async def record_read_times(client: httpx2.AsyncClient, read_times: list[float]) -> None:
    headers = {"authorization": "Bearer key-0"}
    while True:
        async with client.stream(
            "POST", "/v1/stream", json=PACED_BODY, headers=headers
        ) as response:
            async for _ in response.raise_for_status().aiter_raw():
                read_times.append(time.monotonic())


async def measure_operations(server: ServerProcess) -> None:
    url, headers = f"http://127.0.0.1:{server.port}", {"authorization": f"Bearer {ADMIN_KEY}"}
    async with httpx2.AsyncClient(base_url=url, headers=headers, trust_env=False) as client:

        async def call_admin(method: str, path: str, body: Any, index: int) -> None:
            body = {"name": f"new-{index}"} if path == "/keys" and method == "POST" else body
            response = await client.request(method, f"/admin{path.format(index)}", json=body)
            response.raise_for_status()

        async def reload_config(_: int) -> None:
            os.kill(server.pid, signal.SIGHUP)
            await asyncio.sleep(RELOAD_SECONDS)

        operations: dict[str, Operation] = {
            "list all keys": partial(call_admin, "GET", "/keys", None),
            "list 50 keys": partial(call_admin, "GET", "/keys?limit=50&search=key-{}", None),
            "create": partial(call_admin, "POST", "/keys", None),
            "change": partial(call_admin, "PATCH", "/keys/new-{}", {"usdPerMonth": 5}),
            "rotate": partial(call_admin, "POST", "/keys/new-{}/rotate", None),
            "revoke": partial(call_admin, "DELETE", "/keys/new-{}", None),
            "list streams": partial(call_admin, "GET", "/streams", None),
            "provider health": partial(call_admin, "GET", "/providers", None),
            "reload": reload_config,
        }
        read_times: list[float] = []
        reader = asyncio.create_task(record_read_times(client, read_times))
        await operations["list all keys"](0)
        results = Table(["Operation"], ["median ms", "max ms", "CPU ms", "longest gap"])
        for name, operation in operations.items():
            await asyncio.sleep(0.1)
            del read_times[:-1]
            durations, cpu_seconds = [], server.read_cpu_seconds()
            for index in range(RUN_COUNT):
                started_at = time.monotonic()
                await operation(index)
                durations.append((time.monotonic() - started_at) * 1e3)
            cpu_ms = (server.read_cpu_seconds() - cpu_seconds) * 1e3 / RUN_COUNT
            await asyncio.sleep(0.1)
            if reader.done():
                raise BenchError(f"The stream failed: {reader.exception()}")
            gap_ms = max(later - earlier for earlier, later in pairwise(read_times)) * 1e3
            latencies = [statistics.median(durations), max(durations)]
            is_timed = operation is not reload_config
            results.print_row([name], [*(latencies if is_timed else [None] * 2), cpu_ms, gap_ms])
        reader.cancel()
        await asyncio.wait([reader])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--database-url", help="Default: a temporary SQLite file.")
    parser.add_argument("--keys", type=int, default=10_000)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, servers.run_upstream() as upstream:
        database_url = args.database_url or f"sqlite:///{directory}/keys.db"
        asyncio.run(insert_keys(database_url, args.keys))
        url = f"http://127.0.0.1:{upstream.port}"
        config = servers.PROVIDER_TOML_TEMPLATE.format(api="anthropic-messages", url=url)
        variables = {"STREAMWEIR_ADMIN_KEY": ADMIN_KEY, "STREAMWEIR_DATABASE_URL": database_url}
        command = [sys.executable, "-m", "streamweir", "serve", f"--port={find_free_port()}"]
        with run_server(
            command, files={"streamweir.toml": config}, env=servers.FAKE_KEY_VARIABLES | variables
        ) as server:
            asyncio.run(measure_operations(server))


if __name__ == "__main__":
    main()
