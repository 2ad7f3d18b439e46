"""One connection of the direct transport: its socket, TLS session and HTTP parser."""

import asyncio
import errno
import os
import ssl
from collections.abc import Callable
from typing import Any, Final, cast

import httptools

from streamweir.common.errors import GatewayError
from streamweir.providers.transport.compression import (
    Decompressor,
    UnsupportedEncodingError,
    create_decompressor,
)
from streamweir.providers.transport.http_common import DRAIN_TIMEOUT_SECONDS, describe_read_failure
from streamweir.providers.transport.response import HttpResponse
from streamweir.providers.transport.tls import TlsSession
from streamweir.stream import ErrorInfo

_MAX_HEADER_BYTES: Final = 512 * 1024
# If this many bytes arrive between two polls, the event loop reads instead, to keep the throughput.
_POLL_BYTES: Final = 32 * 1024
_PARSER_ERRORS: Final = (httptools.HttpParserError, httptools.HttpParserUpgrade)


class UpstreamConnection(asyncio.Protocol):
    __slots__ = (
        "_body_chunks",
        "_decompressor",
        "_descriptor",
        "_drain_timer",
        "_handshake",
        "_header_bytes",
        "_is_complete",
        "_is_reusable",
        "_loop",
        "_on_idle",
        "_parser",
        "_response",
        "_socket",
        "_tls",
        "is_paused",
        "on_body",
    )  # fmt: skip

    def __init__(self, on_idle: Callable[["UpstreamConnection"], None]) -> None:
        self._on_idle = on_idle
        # Cached, because `get_running_loop` makes a system call in Python 3.11.
        self._loop = asyncio.get_running_loop()
        self._socket: asyncio.Transport | None = None
        self._tls: TlsSession | None = None
        self._handshake: asyncio.Future[None] | None = None
        self._body_chunks: list[bytes] = []
        # The parser calls this for every chunk, and a built-in method is the cheapest callback.
        self.on_body = self._body_chunks.append
        self._parser: Any = httptools.HttpResponseParser(self)
        self._response: HttpResponse | None = None
        self._decompressor: Decompressor | None = None
        self._header_bytes = 0
        self.is_paused = self._is_complete = self._is_reusable = False
        self._drain_timer: asyncio.TimerHandle | None = None

    @property
    def is_open(self) -> bool:
        return self._socket is not None and not self._socket.is_closing()

    async def start_tls(self, context: ssl.SSLContext, host: str) -> None:
        """Raises `OSError` if the handshake fails."""
        self._get_open_socket()
        self._tls = tls = TlsSession(context, host.rstrip("."))
        self._handshake = self._loop.create_future()
        self.data_received(b"")
        await self._handshake
        self._handshake = None
        if not tls.is_established:
            raise tls.error or ConnectionResetError(errno.ECONNRESET, "closed in the handshake")

    def send(self, head: bytes, body: bytes) -> HttpResponse:
        transport = self._get_open_socket()
        self._response = response = HttpResponse(self, self._loop)
        self._is_complete, self._decompressor, self._header_bytes = False, None, 0
        transport.writelines(self._tls.encrypt(head, body) if self._tls else (head, body))
        return response

    def set_paused(self, is_paused: bool) -> None:
        if is_paused != self.is_paused and self._socket and not self._socket.is_closing():
            self.is_paused = is_paused
            (self._socket.pause_reading if is_paused else self._socket.resume_reading)()

    def read_socket(self) -> bool:
        """Reads once without the event loop. Returns False for 0 bytes or for `_POLL_BYTES`."""
        # The descriptor is closed only after `connection_lost`.
        if self._socket is None:
            return False
        try:
            data = os.read(self._descriptor, _POLL_BYTES)
        except BlockingIOError:
            return False
        except OSError as error:
            # The read has cleared the error, so the event loop would report a normal close.
            self._close_socket(error)
            return False
        if data:
            self.data_received(data)
        return 0 < len(data) < _POLL_BYTES

    def abort(self, may_finish: bool = False) -> None:
        if may_finish:
            self.set_paused(False)
            self._drain_timer = self._loop.call_later(DRAIN_TIMEOUT_SECONDS, self.abort)
        elif self._socket:
            self._socket.abort()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._socket = cast(asyncio.Transport, transport)
        self._descriptor = transport.get_extra_info("socket").fileno()

    def data_received(self, data: bytes) -> None:
        if (tls := self._tls) is None:
            self._parse_response(data)
            return
        plaintext, reply = tls.receive(data)
        if reply and self._socket:
            self._socket.write(reply)
        if self._handshake and tls.is_established:
            self._end_handshake()
        if plaintext:
            self._parse_response(plaintext)
        if tls.is_closed:
            self._close_socket(tls.error)

    def _parse_response(self, data: bytes) -> None:
        response, body_chunks = self._response, self._body_chunks
        if response is None:
            self.abort()
            return
        is_valid = True
        try:
            self._parser.feed_data(data)
        except _PARSER_ERRORS:
            is_valid = False
        if body_chunks:
            body = b"".join(body_chunks)
            body_chunks.clear()
            if self._decompressor:
                body = self._decompressor.decompress(body)
                if self._decompressor.has_failed:
                    is_valid = self._is_complete = False
            response.on_body(body)
        if self._is_complete:
            self._complete_response(is_valid)
        elif not is_valid or self._header_bytes > _MAX_HEADER_BYTES:
            self._end_response(
                describe_read_failure(response if response.status else None, is_invalid=True)
            )
            self.abort()
        elif not response.status:
            self._header_bytes += len(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._socket = self._parser = self._tls = None
        self._end_handshake()
        if response := self._response:
            is_framed = response.headers.keys() & {"content-length", "transfer-encoding"}
            if response.status and not is_framed and exc is None:
                self._end_response(None)
            else:
                self._end_response(
                    describe_read_failure(response if response.status else None, is_invalid=False)
                )

    def on_message_begin(self) -> None:
        if self._is_complete:
            raise httptools.HttpParserError("a response without a request")

    def on_header(self, name: bytes, value: bytes) -> None:
        if self._response and not self._response.status:
            self._response.headers[name.decode("latin-1").lower()] = value.decode("latin-1").strip()

    def on_headers_complete(self) -> None:
        response, status = self._response, self._parser.get_status_code()
        assert response is not None
        if status < 200:
            response.headers.clear()
            return
        response.on_head(status)
        if content_encoding := response.headers.get("content-encoding"):
            try:
                self._decompressor = create_decompressor(content_encoding)
            except UnsupportedEncodingError as error:
                # Only the body fails, so an error status keeps its meaning.
                self._end_response(
                    GatewayError("upstream_malformed", str(error), retryable=False).info
                )
                # Stops the parser, and `_parse_response` then closes the connection.
                raise

    def on_message_complete(self) -> None:
        self._is_complete = bool(self._response and self._response.status)
        self._is_reusable = self._parser.should_keep_alive()

    def _get_open_socket(self) -> asyncio.Transport:
        if self._socket is None or self._socket.is_closing():
            raise GatewayError("upstream_disconnected", "The connection was closed as it opened.")
        return self._socket

    def _end_handshake(self) -> None:
        if self._handshake and not self._handshake.done():
            self._handshake.set_result(None)

    def _close_socket(self, error: OSError | None) -> None:
        self.abort()
        self.connection_lost(error)

    def _complete_response(self, is_valid: bool) -> None:
        self._end_response(None)
        if self._socket is None:
            return
        # A provider may refuse a request while its body is still being sent.
        if is_valid and self._is_reusable and not self._socket.get_write_buffer_size():
            self.set_paused(False)
            self._on_idle(self)
        else:
            self.abort()

    def _end_response(self, failure: ErrorInfo | None) -> None:
        response, self._response = self._response, None
        if self._drain_timer:
            self._drain_timer.cancel()
            self._drain_timer = None
        if response:
            response.on_end(failure)
