"""Measures the time to the first token with and without a hedge.

    python -m bench.hedging [--requests 2000] [--hedge-after-ms 300]

The provider's first token takes 5 s for a seeded 5% of its requests, and 50 ms for the rest.
"""

import argparse
import asyncio
import random
import socket
import statistics
import sys
import time
from pathlib import Path

import aiohttp
import uvloop
from aiohttp import web

from bench import servers
from bench.harness import BenchError
from bench.mock_responses import encode_named_frame
from bench.table import Table

SLOW_SHARE, SLOW_SECONDS, USUAL_SECONDS = 0.05, 5, 0.05
CONCURRENCY = 40
RESPONSE_BODY = b"".join(
    [
        encode_named_frame("message_start", message={"usage": {"input_tokens": 10}}),
        encode_named_frame(
            "content_block_start", index=0, content_block={"type": "text", "text": "Hello."}
        ),
        encode_named_frame("message_delta", delta={"stop_reason": "end_turn"}),
        encode_named_frame("message_stop"),
    ]
)


class SlowProvider:
    def __init__(self) -> None:
        self.request_count = 0
        self._random = random.Random(1)

    async def handle_request(self, request: web.BaseRequest) -> web.Response:
        await request.read()
        self.request_count += 1
        await asyncio.sleep(SLOW_SECONDS if self._random.random() < SLOW_SHARE else USUAL_SECONDS)
        return web.Response(body=RESPONSE_BODY, content_type="text/event-stream")


async def measure_first_tokens(port: int, request_count: int, delay_ms: int | None) -> list[float]:
    """Returns each request's milliseconds to its first text."""
    body = {"model": "bench/first", "fallbacks": ["bench/second"], "prompt": "Hello."}
    indexes, durations = iter(range(request_count)), []

    async def send_requests(http: aiohttp.ClientSession) -> None:
        for _ in indexes:
            started = time.monotonic()
            async with http.post("/v1/stream", json=body | {"hedgeAfterMs": delay_ms}) as response:
                await response.content.readuntil(b'"text_delta"')
                durations.append((time.monotonic() - started) * 1000)
                if b'"type":"done"' not in await response.content.read():
                    raise BenchError("A stream did not end in `done`.")

    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        await asyncio.gather(*(send_requests(http) for _ in range(CONCURRENCY)))
    return durations


async def compare_delays(listener: socket.socket, port: int, args: argparse.Namespace) -> None:
    provider = SlowProvider()
    runner = web.ServerRunner(web.Server(provider.handle_request, handler_cancellation=True))
    await runner.setup()
    await web.SockSite(runner, listener).start()
    table = Table(["hedgeAfterMs"], ["p50 ms", "p99 ms", "extra requests %"])
    for delay_ms in (None, args.hedge_after_ms):
        provider.request_count = 0
        durations = await measure_first_tokens(port, args.requests, delay_ms)
        percentiles = statistics.quantiles(durations, n=100)
        extra_percent = (provider.request_count / args.requests - 1) * 100
        table.print_row([str(delay_ms)], [percentiles[49], percentiles[98], extra_percent])
    await runner.cleanup()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    parser.add_argument("--requests", type=int, default=2000)
    parser.add_argument("--hedge-after-ms", type=int, default=300)
    args = parser.parse_args()
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        servers.run_gateway(args.gateway, servers.Variant(), listener.getsockname()[1]) as target,
    ):
        uvloop.run(compare_delays(listener, target.server.port, args))


if __name__ == "__main__":
    try:
        main()
    except BenchError as error:
        sys.exit(str(error))
