"""The whole gateway in this process, with providers in memory, and the checks of its responses."""

import asyncio
import json
import logging
import re
import tempfile
import tomllib
from collections import Counter

import httpx2

from streamweir.api.app import create_app
from streamweir.runtime import open_runtime
from streamweir.settings import Configuration, Settings
from tests.support.grammar import assert_event_grammar
from tests.support.key_helpers import build_key_toml
from tests.support.request_factory import PROVIDERS

MODEL = "$MODEL"
# Each protocol's path, and the last frame of its stream.
PROTOCOLS = {
    "native": ("/v1/stream", r"done|error"),
    "chat": ("/v1/chat/completions", r"\[DONE\]|error"),
    "responses": ("/v1/responses", r"response\.(completed|incomplete|failed)"),
    "messages": ("/v1/messages", r"message_stop|error"),
    "gemini": (f"/v1beta/models/{MODEL}:streamGenerateContent?alt=sse", None),
    "ui": ("/v1/ui/chat", r"\[DONE\]"),
    "ag-ui": ("/v1/ag-ui", r"RUN_FINISHED|RUN_ERROR"),
    "pi": ("/api/stream", r"done|error"),
    "embeddings": ("/v1/embeddings", None),
}
# The start, delta and end frames of a block, and the field that identifies the block.
BLOCK_FRAME_TYPES = [
    ("content_block_start", "content_block_delta", "content_block_stop", "index"),
    (
        "response.output_item.added",
        "response.output_text.delta",
        "response.output_item.done",
        "output_index",
    ),
    ("text-start", "text-delta", "text-end", "id"),
    ("reasoning-start", "reasoning-delta", "reasoning-end", "id"),
    ("TEXT_MESSAGE_START", "TEXT_MESSAGE_CONTENT", "TEXT_MESSAGE_END", "messageId"),
    ("REASONING_START", "REASONING_MESSAGE_CONTENT", "REASONING_END", "messageId"),
    ("TOOL_CALL_START", "TOOL_CALL_ARGS", "TOOL_CALL_END", "toolCallId"),
    ("text_start", "text_delta", "text_end", "contentIndex"),
    ("thinking_start", "thinking_delta", "thinking_end", "contentIndex"),
]
SUCCESS_FRAME_TYPES = {"message_stop", "response.completed", "finish", "RUN_FINISHED", "done"}
KEYS_TOML = (
    build_key_toml("unrestricted", allow_provider_state=True)
    + build_key_toml("restricted", provider_tools=[])
    + build_key_toml("budget", usd_per_day=10**6, provider_tools=["webSearch"])
)


class InMemoryGateway(logging.Handler):
    """It is a log handler, because the gateway logs an unexpected exception instead of raising."""

    def __init__(self, provider_names):
        super().__init__(logging.ERROR)
        self._status_counts = Counter()
        logger = logging.getLogger("streamweir")
        logger.handlers, logger.propagate = [self], False
        providers = {name: _build_provider_settings(name) for name in provider_names}
        settings = Settings(
            providers=providers,
            prices={"*": {"input": 1, "output": 1}},
            retry={"max_attempts": 3, "base_delay": 0, "max_delay": 0, "cooldown": 0},
            database_url=f"sqlite:///{tempfile.mkdtemp(prefix='streamweir-fuzz-')}/gateway.db",
            **tomllib.loads(KEYS_TOML),
        )
        http = httpx2.AsyncClient(transport=httpx2.MockTransport(self._respond))
        self._runtime = open_runtime(Configuration(settings, {"FUZZ_KEY": "fake-key"}), http=http)
        self._run = asyncio.new_event_loop().run_until_complete
        self._app = create_app(self._run(self._runtime.__aenter__()))

    def emit(self, record):
        self._logged_errors.append(record.getMessage())

    def post(self, path, body, model, responses, key="unrestricted"):
        """`responses` has each attempt's chunks, and the last repeats. Returns status and text."""
        self._logged_errors, self._responses, self.provider_bodies = [], responses, []
        path, _, query = path.replace(MODEL, model).partition("?")
        headers = {"content-type": "application/json", "authorization": f"Bearer secret-of-{key}"}
        scope = {
            "type": "http",
            "method": "POST",
            "path": path,
            "query_string": query.encode(),
            "headers": [(name.encode(), value.encode()) for name, value in headers.items()],
        }
        start, *parts = self._run(
            self._call_app(scope, body.replace(MODEL.encode(), model.encode()))
        )
        for message in self._logged_errors:
            source_line = "".join(re.findall(r'\w+\.py", line \d+', message)[-1:])
            raise AssertionError(f"{source_line}: {model} {path}\n{message[:50]}{message[-1200:]}")
        text = b"".join(part.get("body", b"") for part in parts).decode()
        assert start["status"] != 500, text
        assert "The gateway failed unexpectedly" not in text, text
        self._status_counts[start["status"]] += 1
        # Shows whether the mutations get past validation.
        if self._status_counts.total() % 1000 == 0:
            print(
                f"#{self._status_counts.total()} statuses: {dict(self._status_counts)}", flush=True
            )
        return start["status"], text

    async def _call_app(self, scope, body):
        received, sent = asyncio.Queue(), []
        received.put_nowait({"type": "http.request", "body": body})

        async def send(message):
            sent.append(message)

        await asyncio.wait_for(self._app(scope, received.get, send), 30)
        return sent

    async def _respond(self, request):
        self.provider_bodies.append(parse_strict_json((await request.aread()).decode()))
        chunks = self._responses[min(len(self.provider_bodies), len(self._responses)) - 1]

        async def iterate_chunks():
            for chunk in chunks:
                await asyncio.sleep(0)
                yield chunk

        return httpx2.Response(200, content=iterate_chunks())


def _build_provider_settings(name):
    provider = PROVIDERS[name]
    return {"api": provider.api, "base_url": "http://127.0.0.1:9", "api_key_env": "FUZZ_KEY"}


def parse_strict_json(text):
    def reject_constant(name):
        raise AssertionError(f"JSON has no {name}")

    value = json.loads(text, parse_constant=reject_constant)
    # Raises for a lone surrogate.
    json.dumps(value, ensure_ascii=False).encode()
    return value


def check_response(protocol, text, is_forwarded=False):
    """Asserts that `text` is JSON or a well-formed stream. Returns the body or the payloads."""
    if not text.startswith(("data: ", "event: ", "id: ", ":", "retry: ")):
        return parse_strict_json(text)
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    # Passthrough forwards a provider's malformed frames too.
    if is_forwarded:
        return []
    payloads = [{"type": line} if line == "[DONE]" else parse_strict_json(line) for line in lines]
    types = [payload.get("type", "error" if "error" in payload else "") for payload in payloads]
    if protocol == "native":
        if types[0] == "start":
            assert_event_grammar(payloads)
    elif last_type := PROTOCOLS[protocol][1]:
        assert re.fullmatch(last_type, types[-1]), f"{protocol} last frame: {types}"
        assert types.count(types[-1]) == 1, f"{protocol} repeated last frame: {types}"
        _check_block_frames(payloads, is_complete=not SUCCESS_FRAME_TYPES.isdisjoint(types))
    return payloads


def _check_block_frames(payloads, is_complete):
    for start_type, delta_type, end_type, id_field in BLOCK_FRAME_TYPES:
        frame_counts = Counter()
        for payload in payloads:
            if (frame_type := payload.get("type")) in (start_type, delta_type, end_type):
                block_id = payload[id_field]
                counts = frame_counts[start_type, block_id], frame_counts[end_type, block_id]
                assert counts == (frame_type != start_type, 0), f"{frame_type}: {payloads}"
                frame_counts[frame_type, block_id] += 1
        totals = Counter(payload.get("type") for payload in payloads)
        assert not is_complete or totals[start_type] == totals[end_type], f"{end_type}: {payloads}"
