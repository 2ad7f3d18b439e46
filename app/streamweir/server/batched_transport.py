"""Postpones the small writes to clients until the end of the event loop's iteration.

Writes to one client merge into one system call. The system calls for all clients then run
consecutively, which is cheaper than alternating with the interpreter, since each evicts the
other from the processor's caches.
"""

import asyncio
from typing import Final

# More bytes than this are written immediately, so that the transport's flow control applies.
_MAX_PENDING_BYTES: Final = 16 * 1024


class WriteBatch:
    """The transports of one worker that have pending data."""

    __slots__ = ("transports",)

    def __init__(self) -> None:
        self.transports: list[BatchedTransport] = []

    def flush(self) -> None:
        transports, self.transports = self.transports, []
        for transport in transports:
            transport.flush()


class BatchedTransport:
    """The part of `asyncio.Transport` that uvicorn uses."""

    __slots__ = ("_batch", "_loop", "_pending", "_transport", "is_paused")

    def __init__(
        self, transport: asyncio.Transport, batch: WriteBatch, loop: asyncio.AbstractEventLoop
    ) -> None:
        self._transport = transport
        self._batch = batch
        self._loop = loop
        self._pending = b""
        # Whether the transport's write buffer has exceeded its high-water mark.
        self.is_paused = False

    def write(self, data: bytes) -> None:
        if len(data) + len(self._pending) > _MAX_PENDING_BYTES:
            self.flush()
            if not self._transport.is_closing():
                self._transport.write(data)
        elif self._pending:
            self._pending += data
        else:
            self._pending, batch = data, self._batch
            if not batch.transports:
                self._loop.call_soon(batch.flush)
            batch.transports.append(self)

    def write_chunk(self, body: bytes) -> None:
        """Writes `body` in HTTP's chunked encoding, in which an empty chunk would end the body."""
        if body:
            self.write(b"%x\r\n%b\r\n" % (len(body), body))

    def flush(self) -> None:
        data, self._pending = self._pending, b""
        if data and not self._transport.is_closing():
            self._transport.write(data)

    def close(self) -> None:
        self.flush()
        self._transport.close()

    def abort(self) -> None:
        self._transport.abort()

    def is_closing(self) -> bool:
        return self._transport.is_closing()

    def get_write_buffer_size(self) -> int:
        return self._transport.get_write_buffer_size()
