"""Compares the Python client with the Anthropic and OpenAI SDKs, reading the same text.

    python -m bench.client

Each SDK reads its own API from the mock provider. The client reads a gateway in front of it, with
coalescing off. Results are the minimum CPU time of the reading process over the rounds.
"""

import argparse
import asyncio
import math
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import anthropic
import openai

from bench.harness import run_server
from bench.mock_responses import DELTA_MARKER
from bench.table import Table
from streamweir.client import AsyncClient, Client

MESSAGES = [{"role": "user", "content": "Go."}]
CONFIG = '[providers.bench]\napi = "anthropic-messages"\nbase_url = "{}"\n'
# Deltas, and milliseconds between them.
CASES = [(10_000, 0), (100_000, 0), (1000, 2)]

ReadFunction = Callable[[str], str]


def read_streamweir(client: Client, model: str) -> str:
    with client.stream(f"bench/{model}", "Go.", coalesce_ms=0) as stream:
        return "".join(stream.texts())


async def read_streamweir_async(client: AsyncClient, model: str) -> str:
    async with client.stream(f"bench/{model}", "Go.", coalesce_ms=0) as stream:
        return "".join([text async for text in stream.texts()])


# The SDKs' raw event streams. Their helpers, which also accumulate a message, are slower.
def read_anthropic(client: anthropic.Anthropic, model: str) -> str:
    events = client.messages.create(model=model, messages=MESSAGES, max_tokens=1, stream=True)
    return "".join(event.delta.text for event in events if event.type == "content_block_delta")


async def read_anthropic_async(client: anthropic.AsyncAnthropic, model: str) -> str:
    events = await client.messages.create(model=model, messages=MESSAGES, max_tokens=1, stream=True)
    return "".join(
        [event.delta.text async for event in events if event.type == "content_block_delta"]
    )


def read_openai(client: openai.OpenAI, model: str) -> str:
    chunks = client.chat.completions.create(model=model, messages=MESSAGES, stream=True)
    return "".join(choice.delta.content or "" for chunk in chunks for choice in chunk.choices)


async def read_openai_async(client: openai.AsyncOpenAI, model: str) -> str:
    chunks = await client.chat.completions.create(model=model, messages=MESSAGES, stream=True)
    return "".join(
        [choice.delta.content or "" async for chunk in chunks for choice in chunk.choices]
    )


@contextmanager
def open_readers() -> Iterator[dict[str, ReadFunction]]:
    upstream_command = [sys.executable, "-m", "bench.upstream", "0"]
    gateway_command = [sys.executable, "-m", "streamweir", "serve", "--port", "0"]
    with run_server(upstream_command, env={"PYTHONPATH": sys.path[0]}) as upstream:
        provider = f"http://127.0.0.1:{upstream.port}"
        files = {"streamweir.toml": CONFIG.format(provider)}
        with run_server(gateway_command, files=files) as gateway, asyncio.Runner() as runner:
            url = f"http://127.0.0.1:{gateway.port}"
            sdk = {"base_url": provider, "api_key": "fake"}

            def bind_to_loop(read: Callable[..., Any], client: object) -> ReadFunction:
                return lambda model: runner.run(read(client, model))

            yield {
                "Client": partial(read_streamweir, Client(url)),
                "Anthropic": partial(read_anthropic, anthropic.Anthropic(**sdk)),
                "OpenAI": partial(read_openai, openai.OpenAI(**sdk)),
                "AsyncClient": bind_to_loop(read_streamweir_async, AsyncClient(url)),
                "AsyncAnthropic": bind_to_loop(
                    read_anthropic_async, anthropic.AsyncAnthropic(**sdk)
                ),
                "AsyncOpenAI": bind_to_loop(read_openai_async, openai.AsyncOpenAI(**sdk)),
            }


def measure_microseconds_per_delta(read: ReadFunction, delta_count: int, interval_ms: int) -> float:
    started = time.process_time()
    text = read(f"text-{delta_count}-{interval_ms}")
    cpu_seconds = time.process_time() - started
    if text.count(DELTA_MARKER) != delta_count:
        raise SystemExit("A reader lost some of the text.")
    return cpu_seconds / delta_count * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    # The SDKs would read real keys and proxies.
    os.environ.clear()
    with open_readers() as readers:
        table = Table(["Deltas", "Sent"], list(readers))
        for delta_count, interval_ms in CASES:
            minimums = dict.fromkeys(readers, math.inf)
            for name, read in list(readers.items()) * rounds:
                minimums[name] = min(
                    minimums[name], measure_microseconds_per_delta(read, delta_count, interval_ms)
                )
            pace = f"{interval_ms} ms apart" if interval_ms else "at once"
            table.print_row([f"{delta_count:,}", pace], list(minimums.values()))
    print("\nMicroseconds of CPU a delta.")


if __name__ == "__main__":
    main()
