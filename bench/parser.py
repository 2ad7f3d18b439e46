"""Compares the SSE parser with those of httpx-sse and the Anthropic and OpenAI SDKs.

    make bench-parser

Each parses the same byte chunks into events with text `data`, without HTTP. Results are the
minimum CPU time of the rounds, and lower is better.
"""

import argparse
import codecs
import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import anthropic._streaming
import httpx_sse._decoders
import openai._streaming

from bench.mock_responses import generate_anthropic_frames, generate_chat_frames
from bench.table import Table
from streamweir.stream import SSEParser

DELTA_COUNT = 20_000

ParseFunction = Callable[[Iterable[bytes]], Iterable[Any]]


def parse_streamweir(chunks: Iterable[bytes]) -> Iterator[Any]:
    parser = SSEParser()
    for chunk in chunks:
        yield from parser.feed(chunk)


def parse_httpx_sse(chunks: Iterable[bytes]) -> Iterator[Any]:
    """What `EventSource.iter_sse` does with a response's bytes."""
    characters = codecs.getincrementaldecoder("utf-8")("replace")
    lines, events = httpx_sse._decoders.SSELineDecoder(), httpx_sse._decoders.SSEDecoder()
    for chunk in chunks:
        for line in lines.decode(characters.decode(chunk)):
            if (event := events.decode(line)) is not None:
                yield event


PARSERS: dict[str, ParseFunction] = {
    "streamweir": parse_streamweir,
    "httpx-sse": parse_httpx_sse,
    "anthropic": lambda chunks: anthropic._streaming.SSEDecoder().iter_bytes(iter(chunks)),
    "openai": lambda chunks: openai._streaming.SSEDecoder().iter_bytes(iter(chunks)),
}


class Case(NamedTuple):
    name: str
    chunk_size_label: str
    chunks: list[bytes]


def split_chunks(body: bytes, size: int) -> list[bytes]:
    return [body[offset : offset + size] for offset in range(0, len(body), size)]


def generate_small_event_cases() -> Iterator[Case]:
    for name, generate_frames in (
        ("Anthropic deltas", generate_anthropic_frames),
        ("Chat deltas", generate_chat_frames),
    ):
        chunks = list(generate_frames(DELTA_COUNT, False))
        yield Case(name, "one event", chunks)
        yield Case(name, "64 KB", split_chunks(b"".join(chunks), 64_000))


def generate_large_event_cases() -> Iterator[Case]:
    for megabytes in (3, 30):
        body = b"data: %b\n\n" % (b"x" * megabytes * 10**6)
        yield Case(f"A {megabytes} MB event", "1 KB", split_chunks(body, 1000))


def iterate_with_deadline(seconds: float, chunks: list[bytes]) -> Iterator[bytes]:
    deadline = time.process_time() + seconds
    for chunk in chunks:
        if time.process_time() > deadline:
            raise TimeoutError
        yield chunk


def measure_min_seconds(
    parse: ParseFunction, case: Case, rounds: int, timeout: float
) -> float | None:
    """Returns None if a first, unmeasured round exceeds `timeout` seconds of CPU time."""
    try:
        payloads = [event.data for event in parse(iterate_with_deadline(timeout, case.chunks))]
    except TimeoutError:
        return None
    if payloads != [event.data for event in parse_streamweir(case.chunks)]:
        raise SystemExit(f"The parsers disagree on: {case.name}")
    times = []
    for _ in range(rounds):
        started = time.process_time()
        for _event in parse(case.chunks):
            pass
        times.append(time.process_time() - started)
    return min(times)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--timeout", type=float, default=3, help="CPU seconds for one round")
    args = parser.parse_args()
    table = Table(["Input", "Chunk size", "Unit"], list(PARSERS))
    for cases, unit, per_second in (
        (generate_small_event_cases(), "µs an event", 1e6 / DELTA_COUNT),
        (generate_large_event_cases(), "ms", 1e3),
    ):
        for case in cases:
            times = [
                measure_min_seconds(parse, case, args.rounds, args.timeout)
                for parse in PARSERS.values()
            ]
            table.print_row(
                [case.name, case.chunk_size_label, unit],
                [seconds and seconds * per_second for seconds in times],
            )
    print(f"\nA dash stands for more than {args.timeout:g} s.")


if __name__ == "__main__":
    main()
