"""Runs streams on three replicas with injected faults, and checks each result (Linux).

    python -m bench.chaos [--streams 10000] [--seed 1] [--kills 3] [--database-url URL]
    python -m bench.chaos --recovery

The provider resets connections, stalls and returns 429. Clients disconnect, resume on any replica,
read concurrently and cancel. The third replica gets SIGKILL several times, and is restarted after
all but the last. The seed determines the kill points and each stream's faults, but not the timing.
Afterwards the ledger must match what the provider served, and the resource counts of the other two
replicas must return to their values after the warm-up. Requires `redis-server` or `valkey-server`.

With `--recovery`, the provider instead cuts a fifth of all responses, and requests have two targets
and `recovery: "continue"`. Nothing is cancelled or killed, so 99.9% must end with the exact text.
"""

import argparse
import asyncio
import hashlib
import json
import math
import os
import random
import signal
import socket
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import psutil
import uvloop

from bench.chaos_client import Replica, StreamTrial
from bench.chaos_ledger import STREAMS_PER_MODEL, ServedUsage, compare_ledger
from bench.chaos_upstream import FaultyProvider
from bench.harness import BenchError, ServerProcess, find_free_port, run_server
from bench.servers import FAKE_KEY_VARIABLES
from bench.valkey import run_valkey

CONFIG_TEMPLATE = """
valkey_url = "valkey://127.0.0.1:{valkey}"
database_url = {database_url}
[retry]
base_delay = 0.05
[timeouts]
idle = 8
retention = 10
[providers.chaos]
api = "anthropic-messages"
base_url = "http://127.0.0.1:{provider}"
api_key_env = "UPSTREAM_KEY"
[providers.prefill]
api = "anthropic-messages"
base_url = "http://127.0.0.1:{provider}"
[catalog."prefill/*"]
prefill = true
"""
MIN_RECOVERED_SHARE = 0.999
IDLE_TIMEOUT_SECONDS = 45
# A killed replica's usage must reach the ledger within this time.
LEDGER_RECOVERY_SECONDS = 12
# The allowed growth of each count. Caches fill, and the allocator retains freed memory.
RESOURCE_TOLERANCES = {"sockets": 0, "tasks": 0, "logs": 0, "objects": 15_000, "MB": 20}

ResourceCounts = dict[str, int]


class GatewayProcess(NamedTuple):
    server: ServerProcess
    replica: Replica
    counts_file: Path

    async def count_resources(self, valkey_port: int) -> ResourceCounts:
        """Excludes the connections to Valkey, whose pool is bounded and stays open."""
        self.counts_file.unlink(missing_ok=True)
        os.kill(self.server.pid, signal.SIGUSR1)
        while not self.counts_file.exists():  # noqa: ASYNC110 (another process writes it)
            await asyncio.sleep(0.05)
        sockets = psutil.Process(self.server.pid).net_connections("tcp")
        return {
            "sockets": sum(connection.raddr[1:] != (valkey_port,) for connection in sockets),
            **json.loads(self.counts_file.read_text()),
            "MB": self.server.read_resident_bytes() // 2**20,
        }


@contextmanager
def run_gateway(config: str) -> Iterator[GatewayProcess]:
    command = [sys.executable, "-m", "bench.chaos_gateway", "serve", f"--port={find_free_port()}"]
    with tempfile.TemporaryDirectory() as directory:
        counts = Path(directory, "counts.json")
        env = FAKE_KEY_VARIABLES | {
            "PYTHONPATH": str(Path(__file__).parent.parent),
            "RESOURCE_COUNTS_PATH": str(counts),
        }
        with run_server(command, files={"streamweir.toml": config}, env=env) as server:
            os.sched_setaffinity(server.pid, os.sched_getaffinity(0))
            yield GatewayProcess(server, Replica(f"http://127.0.0.1:{server.port}"), counts)


class ChaosRun:
    def __init__(
        self,
        args: argparse.Namespace,
        start_gateway: Callable[[str], GatewayProcess],
        valkey_port: int,
    ) -> None:
        self.args, self.valkey_port = args, valkey_port
        self.warm_up_count = min(args.streams, 1000) // 2
        model_count = math.ceil((args.streams + self.warm_up_count) / STREAMS_PER_MODEL)
        self.served = ServedUsage(model_count)
        self.start_gateway = partial(start_gateway, format_keys(self.served.list_api_keys()))
        self.stable_gateways = [self.start_gateway(), self.start_gateway()]
        self.kill_target = self.start_gateway()
        self.replicas = [gateway.replica for gateway in (*self.stable_gateways, self.kill_target)]
        self.provider = FaultyProvider(self.served)
        self.delivered_streams: set[int] = set()
        self.kill_points = choose_kill_points(
            args.seed, args.streams, 0 if args.recovery else args.kills
        )
        self.last_kill_time = -math.inf
        self.restart_lock = asyncio.Lock()
        self.failures: list[str] = []

    async def run(self, listener: socket.socket) -> None:
        streams = self.args.streams
        await asyncio.start_server(self.provider.serve, sock=listener)
        await self._warm_up()
        before = await self._count_resources_when_idle()
        started = time.monotonic()
        outcomes = await self._run_streams(range(streams), self.replicas)
        print(f"{streams} streams in {time.monotonic() - started:.0f} s, seed {self.args.seed}")
        for outcome, count in outcomes.most_common():
            print(f"{count:>7}  {outcome}")
        if self.args.recovery:
            print(
                f"{self.provider.cut_count} of {self.provider.request_counts.total()} responses cut"
            )
            if outcomes["done"] < MIN_RECOVERED_SHARE * streams:
                self.failures.append(f"only {outcomes['done']} streams ended in done")
        else:
            print(f"SIGKILL at streams {self.kill_points}")
        await self._check_ledger()
        after = await self._count_resources_when_idle(before)
        for name, tolerance in RESOURCE_TOLERANCES.items():
            print(f"{name}: {before[name]} before, {after[name]} after")
            if after[name] > before[name] + tolerance:
                self.failures.append(f"{name} did not return to the baseline")
        if self.provider.open_request_count:
            self.failures.append(
                f"{self.provider.open_request_count} upstream requests are still open"
            )

    async def _warm_up(self) -> None:
        start = self.args.streams + self.warm_up_count
        await self._run_streams(range(self.args.streams, start), self.replicas)
        # A replica keeps totals for each model that it has served, which is no leak.
        target_count = self.served.model_count * (2 if self.args.recovery else 1)
        for gateway in self.stable_gateways:
            await self._run_streams(range(start, start + target_count), [gateway.replica])
            start += target_count
        # A replica imports a route's code at the first request for it.
        await self._fetch_usage_rows()

    async def _run_streams(self, stream_indexes: range, replicas: list[Replica]) -> Counter[str]:
        pending_indexes, finished = iter(stream_indexes), []

        async def run_worker(http: aiohttp.ClientSession) -> None:
            for stream_index in pending_indexes:
                if stream_index in self.kill_points:
                    await self._kill_replica(should_restart=stream_index != self.kill_points[-1])
                trial = StreamTrial(
                    self.args.seed, stream_index, self.served, http, replicas, self.args.recovery
                )
                try:
                    await trial.run()
                    finished.append(trial)
                except (TimeoutError, ExceptionGroup) as error:
                    self.failures.append(f"stream {stream_index}: {error!r}")
                if trial.is_delivered:
                    self.delivered_streams.add(stream_index)

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
            await asyncio.gather(*(run_worker(http) for _ in range(self.args.concurrency)))
        return Counter(map(self._classify_outcome, finished))

    async def _kill_replica(self, *, should_restart: bool) -> None:
        async with self.restart_lock:
            self.kill_target.replica.is_killed = True
            os.kill(self.kill_target.server.pid, signal.SIGKILL)
            self.last_kill_time = time.monotonic()
            self.replicas.remove(self.kill_target.replica)
            if should_restart:
                self.kill_target = await asyncio.to_thread(self.start_gateway)
                self.replicas.append(self.kill_target.replica)

    async def _fetch_usage_rows(self) -> list[dict[str, Any]]:
        usage_rows = []
        async with aiohttp.ClientSession(raise_for_status=True) as http:
            for api_key in self.served.list_api_keys():
                # A replica flushes its usage before it responds, so the last report is complete.
                for replica in self.replicas:
                    url = f"{replica.url}/v1/usage"
                    async with http.get(url, headers={"x-api-key": api_key}) as response:
                        report = await response.json()
                usage_rows += report["data"]
        return usage_rows

    async def _check_ledger(self) -> None:
        await asyncio.sleep(self.last_kill_time + LEDGER_RECOVERY_SECONDS - time.monotonic())
        usage_rows = await self._fetch_usage_rows()
        summary, failures = compare_ledger(usage_rows, self.served, self.delivered_streams)
        print(*summary, sep="\n")
        self.failures += failures

    def _classify_outcome(self, trial: StreamTrial) -> str:
        try:
            return trial.check_outcome(self.provider.request_counts[trial.stream_index])
        except AssertionError as error:
            self.failures.append(
                f"stream {trial.stream_index}: {error}\n{trial.primary_result.frames}"
            )
            return "wrong"

    async def _count_resources_when_idle(
        self, baseline: ResourceCounts | None = None
    ) -> ResourceCounts:
        """Sums the counts of the stable gateways, once their streams have expired."""
        deadline = time.monotonic() + IDLE_TIMEOUT_SECONDS
        while True:
            self.provider.close_idle_connections()
            await asyncio.sleep(1)
            parts = [
                await gateway.count_resources(self.valkey_port) for gateway in self.stable_gateways
            ]
            counts = {name: sum(part[name] for part in parts) for name in RESOURCE_TOLERANCES}
            is_idle = not counts["logs"] and counts["tasks"] <= (baseline or counts)["tasks"]
            if is_idle or time.monotonic() > deadline:
                return counts


def format_keys(api_keys: list[str]) -> str:
    return "".join(
        f'[keys.key-{index}]\nsha256 = "{hashlib.sha256(api_key.encode()).hexdigest()}"\n'
        for index, api_key in enumerate(api_keys)
    )


def choose_kill_points(seed: int, stream_count: int, kill_count: int) -> list[int]:
    """Picks a stream index near the middle of each equal part, which leaves time to restart."""
    generator = random.Random(f"{seed}/kills")
    return [
        int((index + generator.uniform(0.25, 0.75)) * stream_count / kill_count)
        for index in range(kill_count)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--streams", type=int, default=10_000)
    parser.add_argument("--concurrency", type=int, default=100)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--kills", type=int, default=3)
    parser.add_argument("--recovery", action="store_true")
    parser.add_argument("--database-url", help="An empty database. Default: a new SQLite file.")
    args = parser.parse_args()
    with ExitStack() as stack:
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        store = stack.enter_context(run_valkey())
        directory = stack.enter_context(tempfile.TemporaryDirectory())
        config = CONFIG_TEMPLATE.format(
            valkey=store.port,
            provider=listener.getsockname()[1],
            database_url=json.dumps(args.database_url or f"sqlite:///{directory}/chaos.db"),
        )
        chaos = ChaosRun(
            args, lambda keys: stack.enter_context(run_gateway(config + keys)), store.port
        )
        uvloop.run(chaos.run(listener))
    if chaos.failures:
        raise BenchError("\n".join([f"{len(chaos.failures)} failures:", *chaos.failures[:10]]))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
