"""Runs `streamweir` with one general library in place of the code that bypasses it.

    python -m bench.library_substitution NAME serve ...

The substitutes support only what the workloads need: Anthropic's API, without failures.
"""

import sys
from unittest.mock import patch

import aiohttp
import anthropic
import httpx2
import msgspec
from httpx_aiohttp.httpx2 import AiohttpTransport
from sse_starlette import EventSourceResponse

from streamweir.api import outer_layers
from streamweir.api.routes import streams
from streamweir.cli import main
from streamweir.providers.transport.direct import DirectTransport


class IteratorResponse:
    """An `UpstreamResponse` that reads its body from an async iterator."""

    def __init__(self, chunks):
        self.status, self.headers, self._chunks = 200, {}, chunks

    async def consume(self, consumer):
        async for chunk in self._chunks:
            if consumer(chunk):
                if b"message_stop" in chunk:
                    # Reads to the end of the body, so that the connection can be reused.
                    await anext(self._chunks, None)
                return True
        return False

    def close(self, may_finish=False):
        pass


async def open_with_sdk(self, target, prepared, on_sent):
    on_sent()
    if not hasattr(self, "sdk"):
        transport = AiohttpTransport(limits=httpx2.Limits(max_connections=10_000))
        self.sdk = anthropic.AsyncAnthropic(
            api_key=target.provider.api_key,
            base_url=target.provider.base_url,
            http_client=httpx2.AsyncClient(transport=transport),
            max_retries=0,
            open_telemetry=False,
        )
    body = msgspec.json.encode(prepared.body)
    response = await self.sdk.post(
        "/v1/messages", content=body, cast_to=httpx2.Response, stream=True
    )
    return IteratorResponse(response.aiter_bytes())


async def open_with_aiohttp(self, target, prepared, on_sent):
    on_sent()
    if not hasattr(self, "session"):
        connector = aiohttp.TCPConnector(limit=0)
        self.session = aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout())
    url, body = f"{target.provider.base_url}/v1/messages", msgspec.json.encode(prepared.body)
    return IteratorResponse((await self.session.post(url, data=body)).content.iter_any())


def build_sse_starlette_response(source, encode, stream_id, ping_seconds, **_):
    async def generate_frames():
        try:
            while not source.is_finished:
                yield encode(await source.read_batch())
        finally:
            source.close()

    return EventSourceResponse(generate_frames(), ping=ping_seconds, sep="\n")


# The arguments of `patch.object`, which raises if the attribute has been renamed.
SUBSTITUTIONS = {
    "sdk": (DirectTransport, "open", open_with_sdk),
    "aiohttp": (DirectTransport, "open", open_with_aiohttp),
    "sse-starlette": (streams, "EventStreamResponse", build_sse_starlette_response),
    "fastapi": (outer_layers, "_DIRECT_ROUTERS", ()),
    "none": (DirectTransport, "open", DirectTransport.open),
}

if __name__ == "__main__":
    with patch.object(*SUBSTITUTIONS[sys.argv.pop(1)]):
        main()
