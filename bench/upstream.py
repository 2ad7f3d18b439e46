"""A loopback mock of the provider APIs, fast enough not to limit a benchmark.

    python -m bench.upstream PORT [PEM]

With PEM, a file that contains a key and its certificate, it uses TLS. The request path selects
the API, and the model name selects the response:

    text-N-MS    N text deltas, MS milliseconds apart (0: as fast as the socket accepts them)
    tool-N-MS    one tool call whose arguments arrive in N deltas
    cjk-N-MS     N deltas of CJK text and emoji, on Chat Completions
    calls-N-MS   30 interleaved calls in N deltas, on Chat Completions
    image-N-MS   one image of N bytes, on any API but Anthropic's
"""

import asyncio
import re
import ssl
import sys
from functools import cache
from typing import Any

import httptools
import uvloop

from bench.mock_responses import CHAT_ONLY_GENERATORS, GENERATORS_BY_ENDPOINT, generate_image_frames

MODEL_PATTERN = re.compile(rb"(text|tool|cjk|calls|image)-(\d+)-(\d+)")
MODEL_FIELD_PATTERN = re.compile(rb'"model"\s*:\s*"' + MODEL_PATTERN.pattern)
OK_RESPONSE_HEAD = (
    b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
)
NOT_FOUND_RESPONSE = b"HTTP/1.1 404 Not Found\r\ncontent-length: 0\r\n\r\n"


@cache
def build_http_chunks(endpoint: str, deltas: int, kind: str) -> list[bytes]:
    if kind == "image":
        chunks = generate_image_frames(endpoint, deltas)
    elif kind in CHAT_ONLY_GENERATORS:
        chunks = CHAT_ONLY_GENERATORS[kind](deltas)
    else:
        chunks = GENERATORS_BY_ENDPOINT[endpoint](deltas, kind == "tool")
    return [b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in chunks]


class Connection(asyncio.Protocol):
    def connection_made(self, transport: Any) -> None:
        self.transport, self.parser = transport, httptools.HttpRequestParser(self)
        self.loop = asyncio.get_running_loop()
        self.chunks: list[bytes] = []
        self.is_paused = self.is_timer_pending = False

    def data_received(self, data: bytes) -> None:
        self.parser.feed_data(data)

    def on_message_begin(self) -> None:
        self.url, self.body = b"", bytearray()

    def on_url(self, url: bytes) -> None:
        self.url += url

    def on_body(self, body: bytes) -> None:
        self.body += body

    def on_message_complete(self) -> None:
        path = self.url.decode().partition("?")[0]
        endpoint = next(filter(path.endswith, GENERATORS_BY_ENDPOINT), None)
        model = MODEL_PATTERN.search(self.url) or MODEL_FIELD_PATTERN.search(self.body)
        if not endpoint or not model:
            self.transport.write(NOT_FOUND_RESPONSE)
            return
        self.chunks = build_http_chunks(endpoint, int(model[2]), model[1].decode())
        self.sent_count, self.interval = 0, int(model[3]) / 1000
        self.transport.write(OK_RESPONSE_HEAD)
        self.write_chunks()

    def write_chunks(self) -> None:
        self.is_timer_pending = False
        while self.chunks and not self.is_paused and not self.transport.is_closing():
            self.transport.write(self.chunks[self.sent_count])
            self.sent_count += 1
            if self.sent_count == len(self.chunks):
                self.chunks = []
                self.transport.write(b"0\r\n\r\n")
            elif self.interval:
                self.is_timer_pending = True
                self.loop.call_later(self.interval, self.write_chunks)
                return

    def pause_writing(self) -> None:
        self.is_paused = True

    def resume_writing(self) -> None:
        self.is_paused = False
        if not self.is_timer_pending:
            self.write_chunks()


async def serve(port: int, pem: str | None = None) -> None:
    loop, tls = asyncio.get_running_loop(), None
    if pem:
        tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        tls.load_cert_chain(pem)
    server = await loop.create_server(Connection, "127.0.0.1", port, backlog=16384, ssl=tls)
    await server.serve_forever()


if __name__ == "__main__":
    uvloop.run(serve(int(sys.argv[1]), *sys.argv[2:]))
