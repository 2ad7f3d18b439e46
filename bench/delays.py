"""Measures how long the gateway holds a provider's events: `python -m bench.delays`.

This process is both the provider and the client of one stream at a time, so one clock times the
write and the arrival of each event. On the busy worker, another process runs `paced` meanwhile.
"""

import asyncio
import multiprocessing
import statistics
import sys
import time
from collections import defaultdict
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any

import uvloop

from bench import load, servers, upstream
from bench.harness import configure_load_generator, find_free_port
from bench.table import Table
from bench.workloads import WORKLOADS

PROGRAM = Path(sys.executable).with_name("streamweir")
# One stream for each, so that the streams end at different times between two flushes.
DELTA_COUNTS = range(10, 35)
# The time at which the provider wrote each chunk of the current stream.
written_chunks: list[tuple[float, bytes]] = []


def count_deltas(data: bytes) -> int:
    lines = (line for line in data.split(b"\n") if load.DELTA_LINE.search(line))
    return sum(line.count(load.ENCODED_MARKERS[0]) for line in lines)


class TimedTransport:
    def __init__(self, transport: Any) -> None:
        self._transport, self.is_closing = transport, transport.is_closing

    def write(self, data: bytes) -> None:
        written_chunks.append((time.perf_counter(), data))
        self._transport.write(data)


class TimedProvider(upstream.Connection):
    def connection_made(self, transport: Any) -> None:
        super().connection_made(TimedTransport(transport))


class TimedClient(load.LoadClient):
    def __init__(self) -> None:
        self.delta_times: list[float] = []
        self.last_read_at = 0.0

    def on_body(self, body: bytes) -> None:
        self.last_read_at = time.perf_counter()
        self.delta_times += [self.last_read_at] * count_deltas(body)
        super().on_body(body)


async def measure_delays(target: load.LoadTarget, provider_port: int) -> dict[str, list[float]]:
    """Returns the delays in seconds, by kind of event."""
    loop, delays = asyncio.get_running_loop(), defaultdict(list)
    with closing(await loop.create_server(TimedProvider, "127.0.0.1", provider_port)):
        for delta_count in DELTA_COUNTS:
            written_chunks.clear()
            _, client = await loop.create_connection(TimedClient, "127.0.0.1", target.server.port)
            request = target.encode_request(WORKLOADS["paced"]._replace(delta_count=delta_count))
            await client.measure_first_token_seconds(request, delta_count)
            client.transport.close()
            write_times = [written_at for written_at, data in written_chunks if count_deltas(data)]
            pairs = zip(client.delta_times, write_times, strict=True)
            first, *later = (read_at - written_at for read_at, written_at in pairs)
            delays["first content"].append(first)
            delays["later deltas"] += later
            delays["end of stream"].append(client.last_read_at - written_chunks[-1][0])
    return delays


def run_background_load(target: load.LoadTarget) -> None:
    uvloop.run(load.run_workload(target, WORKLOADS["paced"]._replace(delta_count=2500)))


def main() -> None:
    configure_load_generator()
    table = Table(["Worker", "Event"], ["median ms", "p99 ms", "maximum ms"])
    for worker in ("idle", "busy"):
        port = find_free_port()
        provider_toml = servers.PROVIDER_TOML_TEMPLATE.replace(".bench", ".timed").format(
            api=servers.Variant.api, url=f"http://127.0.0.1:{port}"
        )
        with (
            servers.run_upstream() as background,
            servers.run_gateway(
                PROGRAM, servers.Variant(config=provider_toml), background.port
            ) as target,
        ):
            uvloop.run(load.run_workload(target, WORKLOADS["paced"].build_warm_up()))
            load_process = multiprocessing.Process(target=run_background_load, args=(target,))
            if worker == "busy":
                load_process.start()
                time.sleep(2)
            try:
                delays = uvloop.run(measure_delays(replace(target, model_prefix="timed/"), port))
            finally:
                if load_process.is_alive():
                    load_process.terminate()
        for event, seconds in delays.items():
            p99 = statistics.quantiles(seconds, n=100, method="inclusive")[-1]
            results = (statistics.median(seconds), p99, max(seconds))
            table.print_row([worker, event], [value * 1e3 for value in results])


if __name__ == "__main__":
    main()
