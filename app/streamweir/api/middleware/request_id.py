"""The request id, which correlates a response with its log line and its spans."""

import os
import re
from binascii import hexlify
from collections.abc import Awaitable
from itertools import chain
from typing import Final

from msgspec import Struct
from starlette.types import Message, Send

from streamweir.gateway.request_context import Caller
from streamweir.telemetry.metrics import Metrics

REQUEST_ID_HEADER: Final = b"x-request-id"
GATEWAY_REQUEST_ID_HEADER: Final = b"x-streamweir-request-id"
_VALID_ID_PATTERN: Final = re.compile(rb"[\w.:=-]{1,128}")
# Generated in batches of 256, which saves a system call per request.
_RANDOM_IDS: Final = chain.from_iterable(
    iter(lambda: hexlify(os.urandom(4096), " ", 16).split(), None)
)


def resolve_request_id(header_value: bytes | None) -> bytes:
    """Keeps a valid id from the client or a proxy, so that their logs use the same id."""
    if header_value and _VALID_ID_PATTERN.fullmatch(header_value):
        return header_value
    return next(_RANDOM_IDS)


class RequestIdSender(Struct):
    """An ASGI `send` that adds `x-request-id` to the response and records its status."""

    send: Send
    request_id: bytes
    metrics: Metrics
    caller: Caller | None = None
    # The status of the response, once it has started.
    status: int | None = None

    def __call__(self, message: Message) -> Awaitable[None]:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            if self.caller:
                self.caller.status = self.status
            headers = message["headers"]
            # A passthrough response has the provider's id, which its support asks for.
            is_taken = REQUEST_ID_HEADER in dict(headers)
            name = GATEWAY_REQUEST_ID_HEADER if is_taken else REQUEST_ID_HEADER
            message["headers"] = [*headers, (name, self.request_id)]
            if message["status"] >= 400:
                self.metrics.record_http_error(message["status"])
        return self.send(message)
