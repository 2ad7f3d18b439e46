"""Measures each interface at two input sizes, 1x and 10x, and memory under sustained load.

    python -m bench.sizes [--only TEXT] [--memory] [--valkey]

`stall` is the maximum health check latency while the large input is being served.
`peak` is the peak resident memory that the first large input adds.
"""

import argparse
import http.client
import json
import resource
import statistics
import threading
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlencode
from uuid import uuid4

import uvloop

from bench import load, servers
from bench.harness import BenchError, ServerProcess, configure_load_generator
from bench.table import Table
from bench.valkey import build_valkey_toml, run_valkey
from bench.workloads import WORKLOADS, Json, build_request_body

SHORT_MODEL = "bench/text-10-0"


class Case(NamedTuple):
    name: str
    size: int
    build_body: Callable[[int], Json]
    path: str = "/v1/stream"
    api: str = "anthropic-messages"
    method: str = "POST"
    headers: tuple[tuple[str, str], ...] = ()


def create_delta_body_builder(
    kind: str = "text", protocol: str = "native", **fields: object
) -> Callable[[int], Json]:
    return lambda delta_count: (
        build_request_body(protocol, f"bench/{kind}-{delta_count}-0", 0) | fields
    )


def create_history_body_builder(protocol: str = "native") -> Callable[[int], Json]:
    return lambda message_count: build_request_body(protocol, SHORT_MODEL, message_count // 2)


def build_fallback_request(message_count: int) -> Json:
    """The upstream returns 404 for the first model."""
    return create_history_body_builder()(message_count) | {
        "model": "bench/none",
        "fallbacks": [SHORT_MODEL],
    }


def build_short_messages(message_count: int) -> Json:
    turns = [{"role": role, "content": "A line of talk. " * 10} for role in ("assistant", "user")]
    return {"model": SHORT_MODEL, "messages": turns * (message_count // 2)}


def build_image_request(size: int) -> Json:
    block = {"type": "image", "mimeType": "image/png", "data": "AAAA" * (size // 4)}
    return {"model": SHORT_MODEL, "messages": [{"role": "user", "content": [block]}]}


def create_prompt_body_builder(unit: str, ending: str = "") -> Callable[[int], Json]:
    return lambda count: {"model": SHORT_MODEL, "prompt": unit * count + ending}


def build_blocks(count: int) -> Json:
    message = {"role": "user", "content": [{"type": "text", "text": "a"}] * (count // 5)}
    return {"model": SHORT_MODEL, "messages": [message] * 5}


def build_arguments(count: int) -> Json:
    rows = [[{"name": "A row of a table. " * 5}] * 100] * (count // 100)
    call = {"type": "toolCall", "id": "call_0", "name": "write", "arguments": {"rows": rows}}
    return {
        "model": SHORT_MODEL,
        "messages": [{"role": "assistant", "content": [call]}],
        "prompt": "Go.",
    }


def build_recursive_schema(count: int) -> Json:
    definitions = {
        f"node{n}": {"properties": {"next": {"$ref": f"#/$defs/node{(n + 1) % count}"}}}
        for n in range(count)
    }
    schema = {"properties": {"root": {"$ref": "#/$defs/node0"}}, "$defs": definitions}
    return {
        "model": SHORT_MODEL,
        "prompt": "Go.",
        "tools": [{"name": "walk", "parameters": schema}],
    }


def build_query_request(delta_count: int) -> Json:
    return {"model": f"bench/text-{delta_count}-0", "prompt": "Say something."}


def build_responses_request(delta_count: int) -> Json:
    return {"model": f"bench/text-{delta_count}-0", "input": "Say something.", "stream": True}


APIS = ("anthropic-messages", "openai-responses", "openai-chat", "google-generative-ai")
CHAT, MESSAGES, RESPONSES = "/v1/chat/completions", "/v1/messages", "/v1/responses"
IDEMPOTENCY_HEADERS = (("idempotency-key", "{unique_id}"),)
CASES = [
    *(Case(f"deltas from {api}", 10_000, create_delta_body_builder(), api=api) for api in APIS),
    Case("deltas of CJK and emoji", 10_000, create_delta_body_builder("cjk"), api="openai-chat"),
    Case(
        "deltas of 30 interleaved calls",
        9_000,
        create_delta_body_builder("calls"),
        api="openai-chat",
    ),
    Case("deltas as chunks", 10_000, create_delta_body_builder(format="chunks")),
    Case("deltas, coalesceMs=0", 10_000, create_delta_body_builder(coalesceMs=0)),
    Case("deltas by GET", 10_000, build_query_request, method="GET"),
    Case("deltas to /v1/complete", 10_000, create_delta_body_builder(), "/v1/complete"),
    Case(f"deltas to {CHAT}", 10_000, create_delta_body_builder(protocol="openai"), CHAT),
    Case(
        f"deltas to {MESSAGES}", 10_000, create_delta_body_builder(protocol="anthropic"), MESSAGES
    ),
    Case(f"deltas to {RESPONSES}", 10_000, build_responses_request, RESPONSES),
    Case(
        "deltas of a call (1 MB), previews",
        16_000,
        create_delta_body_builder("tool", partialArguments=True),
    ),
    Case(
        "the same, coalesceMs=0",
        16_000,
        create_delta_body_builder("tool", partialArguments=True, coalesceMs=0),
    ),
    *(
        Case(f"messages (20 MB) to {api}", 1_000, create_history_body_builder(), api=api)
        for api in APIS
    ),
    Case(f"messages (20 MB) at {CHAT}", 1_000, create_history_body_builder("openai"), CHAT),
    Case(
        f"messages (20 MB) at {MESSAGES}", 1_000, create_history_body_builder("anthropic"), MESSAGES
    ),
    Case("short messages (20 MB)", 10_000, build_short_messages),
    Case("messages (20 MB) to a fallback", 1_000, build_fallback_request),
    Case("bytes of image", 2_000_000, build_image_request),
    Case("bytes of image to openai-chat", 2_000_000, build_image_request, api="openai-chat"),
    *(
        Case(
            f"bytes of output image from {api}{label}",
            2_000_000,
            create_delta_body_builder("image", **fields),
            path,
            api,
        )
        for api in APIS[1:]
        for label, path, fields in (
            ("", "/v1/stream", {}),
            (" to /v1/complete", "/v1/complete", {}),
            (", resumable", "/v1/stream", {"resumable": True}),
        )
    ),
    *(
        Case(
            f"bytes of output image to {RESPONSES}, unstreamed{label}",
            2_000_000,
            lambda size: {"model": f"bench/image-{size}-0", "input": "Draw."},
            RESPONSES,
            APIS[3],
            headers=headers,
        )
        for label, headers in (("", ()), (", Idempotency-Key", IDEMPOTENCY_HEADERS))
    ),
    Case(f"short messages (20 MB) at {CHAT}", 10_000, build_short_messages, CHAT),
    Case(
        "short messages (20 MB) to count_tokens",
        10_000,
        build_short_messages,
        f"{MESSAGES}/count_tokens",
    ),
    Case(
        "short messages (20 MB), Idempotency-Key",
        10_000,
        build_short_messages,
        headers=IDEMPOTENCY_HEADERS,
    ),
    Case(
        "lines of one prompt (60 MB)",
        200_000,
        create_prompt_body_builder('print("A line of code.")\n\t'),
    ),
    Case("Korean words of one prompt (20 MB)", 100_000, create_prompt_body_builder("안녕하세 ")),
    Case("bytes of one prompt with an emoji", 2_000_000, create_prompt_body_builder("a", "😀")),
    Case("text blocks (8 MB)", 25_000, build_blocks),
    Case("objects in one call's arguments (20 MB)", 20_000, build_arguments),
    Case("recursive definitions (1 MB)", 1_400, build_recursive_schema, api=APIS[3]),
]


def connect(server: ServerProcess) -> closing[http.client.HTTPConnection]:
    return closing(http.client.HTTPConnection("127.0.0.1", server.port, timeout=120))


def measure_cpu_ms(server: ServerProcess, case: Case, path: str, body: bytes | None) -> float:
    before = server.read_cpu_seconds()
    with connect(server) as connection:
        headers = {name: value.format(unique_id=uuid4()) for name, value in case.headers}
        connection.request(case.method, path, body, headers)
        response = connection.getresponse()
        # In pieces, or this thread would hold the GIL and delay the health checks.
        while received := response.read(2**18):
            if response.status != 200 or b'"code"' in received:
                raise BenchError(f"{case.name}: {response.status} {received[-400:]!r}")
    return (server.read_cpu_seconds() - before) * 1e3


def measure_max_stall_ms(server: ServerProcess, work: Callable[[], object]) -> float:
    worker, max_seconds = threading.Thread(target=work), 0.0
    with connect(server) as connection:
        worker.start()
        while worker.is_alive():
            started = time.perf_counter()
            connection.request("GET", "/healthz")
            connection.getresponse().read()
            max_seconds = max(max_seconds, time.perf_counter() - started)
            time.sleep(0.002)
    return max_seconds * 1e3


def read_peak_bytes(server: ServerProcess) -> int:
    status = Path(f"/proc/{server.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


def create_sender(server: ServerProcess, case: Case, size: int) -> Callable[[], float]:
    fields = case.build_body(size)
    if case.method == "GET":
        return lambda: measure_cpu_ms(server, case, f"{case.path}?{urlencode(fields)}", None)
    body = json.dumps(fields).encode()
    return lambda: measure_cpu_ms(server, case, case.path, body)


def measure_cases(program: Path, upstream: int, only: str, config: str) -> None:
    table = Table(["Input", "Size"], ["CPU ms", "at 10 times", "growth", "stall ms", "peak MB"])
    for case in (case for case in CASES if only in case.name):
        variant = servers.Variant(api=case.api, config=config)
        with servers.run_gateway(program, variant, upstream) as target:
            idle_bytes = target.server.read_resident_bytes()
            small, large = (create_sender(target.server, case, case.size * n) for n in (1, 10))
            large()
            peak = (read_peak_bytes(target.server) - idle_bytes) / 2**20
            costs = [statistics.median(send() for _ in range(5)) for send in (small, large)]
            stall = statistics.median(measure_max_stall_ms(target.server, large) for _ in range(3))
        table.print_row([case.name, f"{case.size:,}"], [*costs, costs[1] / costs[0], stall, peak])


def get_file_descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[1]


def measure_memory(program: Path, upstream: int) -> None:
    table = Table(["Load"], ["MB resident"])
    with servers.run_gateway(program, servers.Variant(), upstream) as target:
        for request_count in range(40_000, 200_001, 40_000):
            uvloop.run(load.run_workload(target, WORKLOADS["short"]._replace(stream_count=40_000)))
            table.print_row(
                [f"{request_count:,} requests"], [target.server.read_resident_bytes() / 2**20]
            )
        idle = target.server.read_resident_bytes() / 2**20
        # Up to 10,000 streams, with two file descriptors each. Each lasts until all are open.
        held = (
            WORKLOADS["held"]
            .scale_by(min(5, (get_file_descriptor_limit() - 100) / 4000))
            ._replace(delta_count=30)
        )
        kb_per_stream = uvloop.run(load.measure_run(target, held))["KB a stream"]
        table.print_row(
            [f"{held.stream_count:,} open"], [idle + kb_per_stream * held.stream_count / 1024]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gateway", type=Path, default=Path(".venv/bin/streamweir"))
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--memory", action="store_true", help="measure memory instead")
    parser.add_argument("--valkey", action="store_true", help="store resumable streams in Valkey")
    args = parser.parse_args()
    configure_load_generator()
    with servers.run_upstream() as upstream, ExitStack() as stack:
        if args.memory:
            measure_memory(args.gateway, upstream.port)
        else:
            config = build_valkey_toml(stack.enter_context(run_valkey())) if args.valkey else ""
            measure_cases(args.gateway, upstream.port, args.only, config)


if __name__ == "__main__":
    main()
