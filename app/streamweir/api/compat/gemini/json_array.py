"""The form of a Gemini stream without `alt=sse`: one JSON array, written a chunk at a time."""

import sys

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from streamweir.api.streaming.sse_response import EventStreamResponse
from streamweir.stream.sse import SSEParser


def is_sse_requested(request: Request) -> bool:
    query: bytes = request.scope["query_string"]
    return query == b"alt=sse" or "sse" in map(request.query_params.get, ("alt", "$alt"))


def adapt_stream_response(request: Request, response: Response) -> Response:
    if isinstance(response, EventStreamResponse) and not is_sse_requested(request):
        return _JsonArrayResponse(response)
    return response


class _JsonArrayResponse(Response):
    def __init__(self, stream: Response) -> None:
        self.status_code, self.background = stream.status_code, None
        stream.headers["content-type"] = "application/json"
        self.raw_headers = stream.raw_headers
        self._stream = stream
        self._parser = SSEParser(max_event_bytes=sys.maxsize)
        self._is_started = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_converted(message: Message) -> None:
            if message["type"] == "http.response.body":
                body = self._convert_frames(message["body"], is_last=not message.get("more_body"))
                message = {**message, "body": body}
            await send(message)

        await self._stream(scope, receive, send_converted)

    def _convert_frames(self, frames: bytes, is_last: bool) -> bytes:
        items: list[bytes] = []
        for event in self._parser.feed(frames):
            items += b",\n" if self._is_started else b"[", event.data.encode()
            self._is_started = True
        if is_last:
            items.append(b"]" if self._is_started else b"[]")
        # A ping becomes whitespace.
        return b"".join(items) or b"\n"
