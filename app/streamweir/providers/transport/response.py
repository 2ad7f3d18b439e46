"""A response of the direct transport. The parser callbacks of its connection fill it."""

import asyncio
import sys
from typing import TYPE_CHECKING, Final

from streamweir.common.errors import GatewayError
from streamweir.providers.transport import BodyConsumer
from streamweir.stream import ErrorInfo

if TYPE_CHECKING:
    from streamweir.providers.transport.connection import UpstreamConnection

# A consumer gets at most this much in one turn of the event loop, so that other streams can run.
_SLICE_BYTES: Final = 64 * 1024
# On Windows, a paused transport may still have a read in progress.
_CAN_POLL: Final = sys.platform != "win32"


class HttpResponse:
    """Stores a failure as `ErrorInfo`, since an exception's traceback would form a cycle."""

    __slots__ = (
        "_connection",
        "_consumer",
        "_failure",
        "_head_received",
        "_loop",
        "_unconsumed",
        "_waiter",
        "headers",
        "status",
    )  # fmt: skip

    def __init__(self, connection: "UpstreamConnection", loop: asyncio.AbstractEventLoop) -> None:
        self.status = 0
        self.headers: dict[str, str] = {}
        self._connection: UpstreamConnection | None = connection
        self._loop = loop
        self._head_received: asyncio.Future[bool] = self._loop.create_future()
        self._waiter = self._head_received
        self._consumer: BodyConsumer | None = None
        self._unconsumed: bytes | memoryview = b""
        self._failure: ErrorInfo | None = None

    async def read_head(self) -> None:
        try:
            await self._head_received
        except asyncio.CancelledError:
            self.close()
            raise
        if self._failure and not self.status:
            raise GatewayError.from_info(self._failure)

    async def consume(self, consumer: BodyConsumer) -> bool:
        while self._unconsumed or self._connection:
            if self._unconsumed:
                if len(self._unconsumed) >= _SLICE_BYTES:
                    await asyncio.sleep(0)
                if consumer(self._take_slice()):
                    return True
                continue
            assert self._connection is not None
            self._connection.set_paused(False)
            self._waiter, self._consumer = self._loop.create_future(), consumer
            try:
                if await self._waiter:
                    return True
            finally:
                self._waiter, self._consumer = self._head_received, None
        if self._failure:
            raise GatewayError.from_info(self._failure)
        return False

    def poll(self, should_continue: bool) -> bool:
        """Consumes what has arrived since the previous poll, if that returned True.

        After True, the event loop ignores the socket, and the caller must poll again.
        """
        connection = self._connection
        if connection is None or self._waiter.done() or not _CAN_POLL:
            return False
        if connection.is_paused and not (connection.read_socket() and self._connection):
            should_continue = False
        if self._connection and should_continue != connection.is_paused:
            connection.set_paused(should_continue)
        return should_continue

    def close(self, *, may_finish: bool = False) -> None:
        connection, self._connection = self._connection, None
        if connection:
            connection.abort(may_finish)

    def on_head(self, status: int) -> None:
        self.status = status
        if not self._head_received.done():
            self._head_received.set_result(True)

    def on_body(self, data: bytes) -> None:
        if self._consumer and not self._waiter.done():
            if len(data) > _SLICE_BYTES:
                self._waiter.set_result(False)
                self._buffer_body(data)
                return
            try:
                if self._consumer(data):
                    self._waiter.set_result(True)
            except Exception as error:
                self._waiter.set_exception(error)
        else:
            self._buffer_body(data)

    def _buffer_body(self, data: bytes) -> None:
        if self._connection:
            self._unconsumed = b"".join((self._unconsumed, data)) if self._unconsumed else data
            self._connection.set_paused(len(self._unconsumed) > _SLICE_BYTES)

    def _take_slice(self) -> bytes:
        view = memoryview(self._unconsumed)
        # An empty view would keep the whole buffer alive.
        self._unconsumed = view[_SLICE_BYTES:] or b""
        return bytes(view[:_SLICE_BYTES])

    def on_end(self, failure: ErrorInfo | None) -> None:
        self._connection, self._failure = None, failure
        if not self._waiter.done():
            self._waiter.set_result(False)
