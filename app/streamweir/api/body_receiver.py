"""Receives and decompresses a body, within `limits.request_bytes` and the request memory."""

import asyncio
import sys
import zlib
from collections import deque
from collections.abc import Iterator
from typing import Any, Final

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message

from streamweir.api.dependencies import REQUEST_STATE_KEY, RequestState
from streamweir.common.errors import GatewayError
from streamweir.common.request_memory import MemoryReservation, estimate_body_memory

# Memory is reserved for `Content-Length` for this long, and then only for the received bytes.
_DECLARED_LENGTH_SECONDS: Final = 1
# A shorter body takes less memory than its connection, and is counted once it is parsed.
SMALL_BODY_BYTES: Final = 4096
# Smaller chunks are joined, since each has a fixed overhead.
_MIN_CHUNK_BYTES: Final = 4096

_DECOMPRESSOR_INPUT_BYTES: Final = 32 * 1024
_DECOMPRESSOR_OUTPUT_BYTES: Final = 256 * 1024
# Each gzip member or zstd frame needs a new decompressor, and may be only a few bytes long.
_MAX_MEMBERS: Final = 10_000
# 8 MiB, the maximum for HTTP (RFC 9659).
_ZSTD_WINDOW_LOG: Final = 23
_ENCODING_BY_SIGNATURE: Final = {b"\x1f\x8b": "gzip", b"\x28\xb5": "zstd"}


class ReceivedBody:
    __slots__ = ("_max_bytes", "_reservation", "chunks", "length")

    def __init__(self, reservation: MemoryReservation, max_bytes: int) -> None:
        self.chunks: deque[bytes] = deque()
        self.length = 0
        self._reservation = reservation
        self._max_bytes = max_bytes

    async def receive(
        self, request: Request, declared_length: int, encoding: str, message: Message | None
    ) -> None:
        """`message` is the first ASGI message, if the caller has already received it."""
        self._check_length(declared_length)
        decompressor = _create_decompressor(encoding) if encoding else None
        timer = None
        if declared_length >= SMALL_BODY_BYTES:
            await self._reservation.acquire(estimate_body_memory(declared_length))
            timer = asyncio.get_running_loop().call_later(
                _DECLARED_LENGTH_SECONDS, self._shrink_reservation
            )
        state: RequestState = request.scope[REQUEST_STATE_KEY]
        wire_length, has_more = 0, True
        try:
            while has_more:
                if message is None:
                    state.is_awaiting_body = True
                    message = await request.receive()
                    state.is_awaiting_body = False
                if message["type"] == "http.disconnect":
                    raise ClientDisconnect
                data, has_more = message.get("body", b""), message.get("more_body", False)
                message = None
                if decompressor is None:
                    self._append(data)
                    continue
                wire_length += len(data)
                self._check_length(wire_length)
                for output in decompressor.decompress(data):
                    self._append(output)
                    await asyncio.sleep(0)
        finally:
            if timer:
                timer.cancel()
        if decompressor:
            decompressor.check_complete()
        else:
            check_uncompressed(self.chunks[0])

    def _append(self, data: bytes) -> None:
        self.length += len(data)
        self._check_length(self.length)
        if self.length >= SMALL_BODY_BYTES:
            self._reservation.resize(max(estimate_body_memory(self.length), self._reservation.size))
        if self.chunks and len(self.chunks[-1]) < _MIN_CHUNK_BYTES:
            self.chunks[-1] += data
        else:
            self.chunks.append(data)

    def _shrink_reservation(self) -> None:
        self._reservation.resize(estimate_body_memory(self.length))

    def _check_length(self, length: int) -> None:
        if length > self._max_bytes:
            message = f"The body is larger than the limit of {self._max_bytes} bytes"
            raise GatewayError("too_large", f"{message} (limits.request_bytes).")


class _Decompressor:
    def __init__(self, encoding: str) -> None:
        self._encoding = encoding
        self._member: Any = None
        self._member_count = 0
        self._error_type: type[Exception] = zlib.error

    def decompress(self, data: bytes) -> Iterator[bytes]:
        """Yields after each step, even one without output, so that the caller can yield too."""
        for start in range(0, len(data), _DECOMPRESSOR_INPUT_BYTES):
            pending, has_output = data[start : start + _DECOMPRESSOR_INPUT_BYTES], False
            while pending or has_output:
                member = self._member = self._member or self._create_member()
                try:
                    output = member.decompress(pending, _DECOMPRESSOR_OUTPUT_BYTES)
                except self._error_type as error:
                    message = f"The body is not valid {self._encoding} ({error})."
                    raise GatewayError("invalid_request", message) from None
                if member.eof:
                    self._member, pending, has_output = None, member.unused_data, False
                else:
                    # zlib returns the input that it has not used, and zstd buffers it.
                    pending, has_output = getattr(member, "unconsumed_tail", b""), bool(output)
                yield output

    def check_complete(self) -> None:
        if self._member:
            raise GatewayError("invalid_request", f"The body's {self._encoding} data is truncated.")

    def _create_member(self) -> Any:
        self._member_count += 1
        if self._member_count > _MAX_MEMBERS:
            message = f"The body has more than {_MAX_MEMBERS} {self._encoding} members."
            raise GatewayError("too_large", message)
        if self._encoding == "gzip":
            return zlib.decompressobj(zlib.MAX_WBITS | 16)
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        self._error_type = zstd.ZstdError
        window_log_max = zstd.DecompressionParameter.window_log_max
        return zstd.ZstdDecompressor(options={window_log_max: _ZSTD_WINDOW_LOG})


def _create_decompressor(content_encoding: str) -> _Decompressor | None:
    """None if the `Content-Encoding` header names no compression."""
    names = [name.strip() for name in content_encoding.lower().split(",")]
    match [name for name in names if name not in ("", "identity")]:
        case []:
            return None
        case ["gzip" | "x-gzip"]:
            return _Decompressor("gzip")
        case ["zstd"]:
            return _Decompressor("zstd")
    message = f"Content-Encoding {content_encoding[:64]!r} is not supported. Use gzip or zstd."
    raise GatewayError("invalid_request", message)


def check_uncompressed(first_chunk: bytes) -> None:
    if encoding := _ENCODING_BY_SIGNATURE.get(first_chunk[:2]):
        message = f"The body is compressed. Send it with `Content-Encoding: {encoding}`."
        raise GatewayError("invalid_request", message)
