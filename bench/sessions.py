"""Measures sessions: `python -m bench.sessions [rules] [paced] [history] [stalls]`."""

import asyncio
import json
import os
import statistics
import sys
import time
from pathlib import Path

import httpx2
import uvloop

from bench import servers
from bench.harness import LOAD_CORE
from bench.load import LoadClient, LoadTarget
from bench.sizes import measure_max_stall_ms
from bench.workloads import WORKLOADS, Json, Workload
from streamweir.sessions.agent.event_publisher import NullEventPublisher
from streamweir.sessions.guardrails.factory import build_guardrails
from streamweir.sessions.guardrails.stream_filter import GuardrailSink
from streamweir.sessions.session import Session
from streamweir.stream import TextDelta, TextStart, ToolCallDelta, ToolCallStart
from streamweir.stream.sessions import SessionOptions

ROUNDS = 3
PROGRAM = Path(sys.executable).with_name("streamweir")
RULE_PATTERNS = (
    r"\bforbidden_{n}\b",
    r"(?i)api[_-]?key_{n}\s*=\s*\S+",
    r"(?m)^import old_{n}$",
    r"console\.log{n}\([^)]*\)",
    r"TODO\({n}\).{{0,40}}later",
)
RULES = [
    {
        "name": f"rule {n}",
        "pattern": RULE_PATTERNS[n % len(RULE_PATTERNS)].format(n=n),
        "reminder": "Do not.",
    }
    for n in range(50)
]
LINE = "the api key = compute(forbidden, x); console.log(y) // TODO import old "


async def measure_rules() -> None:
    """Measures, in this process, the rule check of each 16-byte delta as a message grows."""
    options = SessionOptions.model_validate({"model": "m", "rules": RULES})
    deltas = [LINE[offset : offset + 16] for offset in range(0, 64, 16)] * 256
    start_events_by_type = {
        TextDelta: [TextStart(content_index=0)],
        ToolCallDelta: [
            ToolCallStart(content_index=0, id="a", name="write"),
            ToolCallDelta(content_index=0, delta='{"text": "'),
        ],
    }
    for delta_type, start_events in start_events_by_type.items():
        events, rounds = [delta_type(content_index=0, delta=delta) for delta in deltas], []
        for _ in range(ROUNDS):
            sink = GuardrailSink(
                Session("id", options), *build_guardrails(options, ()), NullEventPublisher()
            )
            sink.write(start_events)
            rounds.append([_measure_microseconds_per_event(sink, events) for _ in range(64)])
            assert not sink.triggered_rules
        for step in (2, 16, 64):
            cost = statistics.median(costs[step - 1] for costs in rounds)
            print(f"50 rules, {delta_type.__name__} at {step * 16:>4} KiB: {cost:5.1f} µs a delta")


def _measure_microseconds_per_event(sink: GuardrailSink, events: list) -> float:
    started = time.process_time()
    for event in events:
        sink.write([event])
    return (time.process_time() - started) / len(events) * 1e6


async def measure_paced(target: LoadTarget, http: httpx2.Client) -> None:
    full_workload, costs = (
        WORKLOADS["paced"],
        {"/v1/stream": [], "session": [], "with 50 rules": []},
    )
    for index in range(ROUNDS + 1):
        workload = full_workload if index else full_workload.build_warm_up()
        for name, samples in costs.items():
            requests = [target.encode_request(workload)] * workload.stream_count
            if name != "/v1/stream":
                options = {"rules": RULES} if "rules" in name else {}
                paths = [_create_session(http, workload, options) for _ in requests]
                requests = [_encode_prompt_request(target, path) for path in paths]
            seconds = await _measure_cpu_seconds(target, requests, workload)
            samples += (
                [seconds / workload.stream_count / workload.delta_count * 1e6] if index else []
            )
    for name, samples in costs.items():
        ratio = statistics.median(
            cost / baseline for cost, baseline in zip(samples, costs["/v1/stream"], strict=True)
        )
        print(f"paced, {name}: {statistics.median(samples):.1f} µs a delta, {ratio:.2f} times")


async def measure_history(target: LoadTarget, http: httpx2.Client) -> None:
    """Measures a short turn in sessions with equal context sizes and different log lengths."""
    workload, paths, costs = WORKLOADS["short"], {}, {}
    for count in (100, 10_000, 100_000):
        roles = ("user", "assistant")
        messages = [{"role": roles[n % 2], "content": "word " * 40} for n in range(count)]
        options = {"messages": messages, "compaction": {"keepRecentTokens": 2000}}
        paths[count] = _create_session(http, workload, options)
        http.post(f"{paths[count]}/compact").raise_for_status()
    for _ in range(ROUNDS * 10):
        for count, path in paths.items():
            seconds = await _measure_cpu_seconds(
                target, [_encode_prompt_request(target, path)], workload
            )
            costs.setdefault(count, []).append(seconds * 1e3)
    for count, samples in costs.items():
        print(f"a turn after {count:>7,} messages: {statistics.median(samples):.2f} CPU ms")


async def measure_stalls(target: LoadTarget, http: httpx2.Client) -> None:
    """Measures the maximum health check latency during each operation on a 20 MB session."""
    roles, model = ("user", "assistant"), f"bench/{WORKLOADS['short'].upstream_model}"

    def measure_step(
        name: str, method: str, path: str, body: Json | None = None
    ) -> httpx2.Response:
        content, responses = body and json.dumps(body), []
        request = http.build_request(method, path, content=content)
        stall_ms = measure_max_stall_ms(target.server, lambda: responses.append(http.send(request)))
        print(f"{count:>7,} messages, {name}: {stall_ms:.0f} ms")
        return responses[0].raise_for_status()

    for count in (10_000, 100_000):
        text = "word " * (4_000_000 // count)
        messages = [{"role": roles[n % 2], "content": text} for n in range(count)]
        created = measure_step(
            "create", "POST", "/v1/sessions", {"model": model, "messages": messages}
        )
        path = f"/v1/sessions/{created.json()['id']}"
        measure_step("read", "GET", path)
        measure_step("prompt", "POST", f"{path}/prompt", {"prompt": "Go on."})
        measure_step("change", "PATCH", path, {"compaction": {"contextWindow": 1_000_000}})
        measure_step("prompt and compact", "POST", f"{path}/prompt", {"prompt": "Go on."})
        measure_step("delete", "DELETE", path)


def _create_session(http: httpx2.Client, workload: Workload, options: Json) -> str:
    created = http.post(
        "/v1/sessions", json={"model": f"bench/{workload.upstream_model}", **options}
    )
    return f"/v1/sessions/{created.raise_for_status().json()['id']}"


def _encode_prompt_request(target: LoadTarget, path: str) -> bytes:
    body = '{"prompt": "Say something."}'
    head = f"host: 127.0.0.1:{target.server.port}\r\ncontent-length: {len(body)}"
    return f"POST {path}/prompt HTTP/1.1\r\n{head}\r\n\r\n{body}".encode()


async def _measure_cpu_seconds(
    target: LoadTarget, requests: list[bytes], workload: Workload
) -> float:
    async def read_stream(index: int, request: bytes) -> None:
        await asyncio.sleep(index / 500)
        create_connection = asyncio.get_running_loop().create_connection
        transport, client = await create_connection(LoadClient, "127.0.0.1", target.server.port)
        await client.measure_first_token_seconds(request, workload.delta_count)
        transport.close()

    before = target.server.read_cpu_seconds()
    await asyncio.gather(
        *(read_stream(*indexed_request) for indexed_request in enumerate(requests))
    )
    return target.server.read_cpu_seconds() - before


async def main(selected_names: list[str]) -> None:
    os.sched_setaffinity(0, {LOAD_CORE})
    if "rules" in selected_names:
        await measure_rules()
    with (
        servers.run_upstream() as upstream,
        servers.run_gateway(PROGRAM, servers.Variant(), upstream.port) as target,
        httpx2.Client(
            base_url=f"http://127.0.0.1:{target.server.port}", timeout=120, trust_env=False
        ) as http,
    ):
        for measurement in (measure_paced, measure_history, measure_stalls):
            if measurement.__name__.removeprefix("measure_") in selected_names:
                await measurement(target, http)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:] or ["rules", "paced", "history", "stalls"]))
