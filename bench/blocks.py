"""Measures responses with many blocks, citations or sources, at two sizes, on every route.

    python -m bench.blocks [--only TEXT] [--routes TEXT] [--size 300]

Each figure is the gateway's CPU time for one response of `--size` items, or of 10 times as many.
A growth near 10 is linear. A `replay` row sends the unstreamed response back as history.
"""

import argparse
import json
import tempfile
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from bench.harness import BenchError, ServerProcess
from bench.table import Table
from bench.workloads import Json
from tests.support import provider_tool_streams as streams
from tests.support.cited_responses import DONE_FRAME, encode_gemini_ending
from tests.support.response_builders import (
    TextSpec,
    ThinkingSpec,
    ToolCallSpec,
    build_stream_body,
    encode_chat_chunk,
    encode_gemini_chunk,
)
from tests.support.server import GatewayProcess
from tests.support.ui_chat import build_chat_body
from tests.support.upstream import APIS, MockUpstream

ANTHROPIC, RESPONSES, CHAT, GEMINI = APIS
SENTENCE = "서울은 맑음 😀, and a claim of ordinary length. "
USER_MESSAGE = {"role": "user", "content": "Go."}


def build_url(index: int) -> str:
    return f"https://a.test/{index}"


def build_annotations(count: int) -> list[Json]:
    return [
        {
            "url": build_url(index),
            "title": "A page",
            "start_index": index * len(SENTENCE),
            "end_index": (index + 1) * len(SENTENCE),
        }
        for index in range(count)
    ]


def build_anthropic_citations(count: int) -> bytes:
    citations = (streams.WEB_CITATION | {"url": build_url(index)} for index in range(count))
    blocks = [streams.build_text(SENTENCE, citation) for citation in citations]
    return streams.build_anthropic_body([streams.SEARCH_CALL, streams.SEARCH_RESULT, *blocks])


def build_responses_citations(count: int) -> bytes:
    annotations = [{"type": "url_citation", **fields} for fields in build_annotations(count)]
    item = streams.build_message_item((SENTENCE * count, annotations))
    return streams.build_responses_body([streams.SEARCH_ITEM, item])


def build_chat_citations(count: int) -> bytes:
    annotations = [
        {"type": "url_citation", "url_citation": fields} for fields in build_annotations(count)
    ]
    text = encode_chat_chunk({"content": SENTENCE}) * count
    return text + encode_chat_chunk({"annotations": annotations}, "stop") + DONE_FRAME


def build_gemini_citations(count: int) -> bytes:
    size = len(SENTENCE.encode())
    grounding = {
        "webSearchQueries": ["weather"],
        "groundingChunks": [{"web": {"uri": build_url(index)}} for index in range(count)],
        "groundingSupports": [
            {
                "segment": {"startIndex": n * size, "endIndex": (n + 1) * size, "text": SENTENCE},
                "groundingChunkIndices": [n],
            }
            for n in range(count)
        ],
    }
    text = encode_gemini_chunk({"text": SENTENCE}) * count
    return text + encode_gemini_ending(groundingMetadata=grounding)


def build_anthropic_searches(count: int) -> bytes:
    blocks = []
    for index in range(count // 3):
        page, call_id = streams.SEARCH_RESULT["content"][0], f"srvtoolu_{index}"
        blocks += [
            streams.build_server_call("web_search", call_id, query=f"query {index}"),
            streams.build_server_result("web_search", call_id, [page | {"url": build_url(index)}]),
            streams.build_text(SENTENCE, streams.WEB_CITATION | {"url": build_url(index)}),
        ]
    return streams.build_anthropic_body(blocks)


def build_responses_searches(count: int) -> bytes:
    items = []
    for index in range(count // 3):
        annotations = [{"type": "url_citation", **build_annotations(1)[0], "url": build_url(index)}]
        items += [
            streams.REASONING_ITEM | {"id": f"rs_{index}"},
            streams.SEARCH_ITEM | {"id": f"ws_{index}"},
            streams.build_message_item((SENTENCE, annotations), item_id=f"msg_{index}"),
        ]
    return streams.build_responses_body(items)


def create_block_builder(api: str) -> Callable[[int], bytes]:
    pair = ThinkingSpec(SENTENCE, signature="c2ln"), TextSpec(SENTENCE)
    return lambda count: build_stream_body(api, *pair * (count // 2))


def create_call_builder(api: str) -> Callable[[int], bytes]:
    return lambda count: build_stream_body(
        api, *(ToolCallSpec("read", '{"path":', f'"{n}"}}', id=f"call_{n}") for n in range(count))
    )


class Case(NamedTuple):
    name: str
    api: str
    build_response: Callable[[int], bytes]


CASES = [
    Case("citations", ANTHROPIC, build_anthropic_citations),
    Case("citations", RESPONSES, build_responses_citations),
    Case("citations", CHAT, build_chat_citations),
    Case("citations", GEMINI, build_gemini_citations),
    Case("search blocks", ANTHROPIC, build_anthropic_searches),
    Case("search blocks", RESPONSES, build_responses_searches),
    *(Case("thinking and text blocks", api, create_block_builder(api)) for api in APIS),
    *(Case("tool calls", api, create_call_builder(api)) for api in APIS),
]


class Route(NamedTuple):
    path: str
    fields: Json
    # Takes the unstreamed response, and returns the request fields that send it back.
    build_history: Callable[[Any], Json] | None = None


def create_history_builder(get_message: Callable[[Any], Json]) -> Callable[[Any], Json]:
    return lambda response: {"messages": [USER_MESSAGE, get_message(response), USER_MESSAGE]}


PROMPT = {"messages": [USER_MESSAGE]}
MESSAGES_FIELDS = {**PROMPT, "max_tokens": 4096}
GEMINI_TURN = {"role": "user", "parts": [{"text": "Go."}]}
GEMINI_PATH = "/v1beta/models/{model}:"
ROUTES = {
    "stream": Route("/v1/stream", PROMPT),
    "chunks": Route("/v1/stream", {**PROMPT, "format": "chunks"}),
    "resumable": Route("/v1/stream", {**PROMPT, "resumable": True}),
    "complete": Route("/v1/complete", PROMPT, create_history_builder(lambda body: body)),
    "Messages": Route("/v1/messages", {**MESSAGES_FIELDS, "stream": True}),
    "Messages, unstreamed": Route(
        "/v1/messages",
        MESSAGES_FIELDS,
        create_history_builder(lambda body: {"role": "assistant", "content": body["content"]}),
    ),
    "Responses": Route("/v1/responses", {"input": "Go.", "stream": True}),
    "Responses, unstreamed": Route(
        "/v1/responses",
        {"input": "Go."},
        lambda body: {"input": [USER_MESSAGE, *body["output"], USER_MESSAGE]},
    ),
    "Chat": Route("/v1/chat/completions", {**PROMPT, "stream": True}),
    "Chat, unstreamed": Route(
        "/v1/chat/completions",
        PROMPT,
        create_history_builder(lambda body: body["choices"][0]["message"]),
    ),
    "Gemini": Route(f"{GEMINI_PATH}streamGenerateContent?alt=sse", {"contents": [GEMINI_TURN]}),
    "Gemini, unstreamed": Route(
        f"{GEMINI_PATH}generateContent",
        {"contents": [GEMINI_TURN]},
        lambda body: {"contents": [GEMINI_TURN, body["candidates"][0]["content"], GEMINI_TURN]},
    ),
    "useChat": Route("/v1/ui/chat", {"messages": build_chat_body("")["messages"]}),
    "AG-UI": Route(
        "/v1/ag-ui?model={model}",
        {"threadId": "t", "runId": "r", "messages": [{"id": "m", **USER_MESSAGE}]},
    ),
    "pi": Route("/api/stream", {"context": PROMPT}),
}


def send_request(
    gateway: GatewayProcess, route: Route, model: str, fields: Json
) -> tuple[float, bytes]:
    """Returns the gateway's CPU time in ms, and the response body."""
    server = ServerProcess(gateway.port, gateway.process.pid, 0)
    body = route.fields | fields
    if "context" in body:
        body["model"] = dict(zip(("provider", "id"), model.split("/"), strict=True))
    elif "{model}" not in route.path:
        body["model"] = model
    before = server.read_cpu_seconds()
    response = gateway.http.post(route.path.format(model=model), json=body, timeout=300)
    if response.status_code != 200 or b'"retryable"' in response.content:
        raise BenchError(f"{route.path}: {response.status_code} {response.text[-400:]}")
    return (server.read_cpu_seconds() - before) * 1e3, response.content


def measure_route(
    gateway: GatewayProcess, name: str, models: list[str], short_model: str
) -> Iterator[tuple[str, Sequence[float]]]:
    """Yields the label of each row, and its time for each of `models`."""
    route = ROUTES[name]
    send_request(gateway, route, short_model, {})
    times, bodies = zip(*(send_request(gateway, route, model, {}) for model in models), strict=True)
    yield name, times
    if route.build_history:
        histories = (route.build_history(json.loads(body)) for body in bodies)
        times = [send_request(gateway, route, short_model, history)[0] for history in histories]
        yield f"{name}, replay", times


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="run the cases whose name contains this text")
    parser.add_argument("--routes", default="", help="use the routes whose name contains this text")
    parser.add_argument("--size", type=int, default=300)
    args = parser.parse_args()
    table = Table(["Response".ljust(50), "Route".ljust(32)], ["CPU ms", "at 10 times", "growth"])
    with ExitStack() as stack:
        home = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        upstream = stack.enter_context(closing(MockUpstream()))
        gateway = GatewayProcess(home, upstream.build_providers_toml())
        stack.callback(gateway.stop)
        for case in CASES:
            if args.only not in (name := f"{case.name} from {case.api}"):
                continue
            bodies = [case.build_response(size) for size in (args.size, args.size * 10)]
            bodies.append(build_stream_body(case.api, TextSpec("Hi.")))
            *models, short = (upstream.add_script(body, api=case.api).model for body in bodies)
            for route_name in (route_name for route_name in ROUTES if args.routes in route_name):
                for label, (small, large) in measure_route(gateway, route_name, models, short):
                    table.print_row(
                        [name.ljust(50), label.ljust(32)], [small, large, large / small]
                    )


if __name__ == "__main__":
    main()
