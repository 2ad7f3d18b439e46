"""The HTTP event source. It reconnects after a failure and delivers each event exactly once."""

import random
import time
from collections import deque
from contextlib import suppress
from typing import Final, Generic, TypeVar
from urllib.parse import quote

import httpx2

from streamweir.client.connection import NETWORK_ERRORS, GatewayConnection
from streamweir.client.errors import (
    ConnectionFailedError,
    RefusedError,
    StreamweirError,
    build_cancelled_before_start_error,
    build_connection_failed_error,
    build_malformed_response_error,
    build_truncated_stream_error,
)
from streamweir.client.transport import ClientResponse
from streamweir.stream import ServerSentEvent, SSEParser
from streamweir.stream.tolerant_parser import TolerantParser

EventT = TypeVar("EventT")

_INITIAL_BACKOFF_SECONDS: Final = 0.05
_MAX_BACKOFF_SECONDS: Final = 2.0
# A temporarily unavailable gateway may send one comment and disconnect, which is not progress.
_MIN_STABLE_CONNECTION_SECONDS: Final = 1.0
# Applies to each cleanup request, so that Ctrl-C does not hang when the network is down.
_CLEANUP_TIMEOUT_SECONDS: Final = 3.0


class ResumableConnection(Generic[EventT]):
    """An `EventSource`.

    `start` is the request that starts the stream, or the id of a running stream. The request is
    repeated only if it has an `Idempotency-Key`, and only until the id is known. `abort_path`
    replaces the default cancellation route. `close` cancels the stream only if `is_owner` is true.
    """

    def __init__(
        self,
        connection: GatewayConnection,
        event_parser: TolerantParser[EventT],
        start: httpx2.Request | str,
        *,
        is_owner: bool = True,
        abort_path: str | None = None,
    ) -> None:
        self.id = start if isinstance(start, str) else None
        self.is_finished = False
        self.is_cancelled = False
        self._connection = connection
        self._event_parser = event_parser
        self._frames: deque[ServerSentEvent] = deque()
        # The id of the last frame that was removed from `_frames`.
        self._last_event_id: str | None = None
        self._start = start
        self._is_owner = is_owner
        self._abort_path = abort_path
        self._can_resume = isinstance(start, str) or "idempotency-key" in start.headers
        self._may_be_running = self.id is not None
        self._start_error: StreamweirError | None = None
        self._response: ClientResponse | None = None
        self._sse_parser = SSEParser()
        self._opened_at = 0.0
        self._resume_deadline: float | None = None
        self._backoff_seconds = 0.0

    async def open(self) -> ClientResponse:
        while self._response is None:
            try:
                await self._connect()
            except (ConnectionFailedError, RefusedError) as error:
                await self._back_off_or_raise(error)
        return self._response

    def pop_event(self) -> EventT | None:
        """Skips event types that this version does not know."""
        while self._frames:
            frame = self._frames.popleft()
            try:
                event = self._event_parser.parse(frame.data)
            except ValueError as error:
                raise build_malformed_response_error("An event cannot be read.") from error
            self._last_event_id = frame.id
            if event is not None:
                return event
        return None

    async def fill_buffer(self) -> None:
        while not self._frames:
            response = self._response or await self.open()
            try:
                chunk = await response.read()
            except NETWORK_ERRORS as error:
                await self._back_off_or_raise(self._connection.build_connection_error(error))
                continue
            if not chunk:
                await self._back_off_or_raise(build_truncated_stream_error())
                continue
            self._frames.extend(self._sse_parser.feed(chunk))
            if self._resume_deadline is not None and self._has_progressed():
                self._resume_deadline, self._backoff_seconds = None, 0.0

    async def finish(self) -> None:
        self.is_finished = True
        if self._response:
            # The pool reuses a connection only if its response body was read to the end.
            with suppress(*NETWORK_ERRORS):
                await self._response.read()
        await self.close()

    async def cancel(self, timeout_seconds: float | None = None) -> None:
        """If `id` is not known yet, the stream is cancelled as soon as it is."""
        self.is_cancelled = True
        if self.id is None or self.is_finished:
            return
        method, path = "DELETE", f"/v1/streams/{quote(self.id, safe='')}"
        if self._abort_path:
            method, path = "POST", self._abort_path
        try:
            await self._connection.fetch_bytes(
                self._connection.build_request(method, path, timeout=timeout_seconds)
            )
        except RefusedError as error:
            # The gateway removes a non-resumable stream as soon as it ends.
            if error.error.code != "not_found":
                raise
        except ConnectionFailedError:
            # The reader may get the terminal event and close the client before this response.
            if not self.is_finished:
                raise

    async def close(self) -> None:
        """Cancels an owned, running stream. A later read reconnects for the remaining events."""
        connection = self._connection
        with connection.transport.shield():
            if self.close in connection.close_callbacks and self._is_owner and not self.is_finished:
                with suppress(StreamweirError):
                    await self._cancel_for_cleanup()
            connection.close_callbacks.discard(self.close)
            await self._disconnect()

    def _has_progressed(self) -> bool:
        """A ping counts. A partial frame does not, or it could be retried indefinitely."""
        is_stable = time.monotonic() - self._opened_at > _MIN_STABLE_CONNECTION_SECONDS
        return bool(self._frames) or (is_stable and not self._sse_parser.inside_event)

    async def _cancel_for_cleanup(self) -> None:
        self.is_cancelled = True
        start = self._start
        if self.id is None and self._may_be_running and self._can_resume:
            # No response was received, so only repeating the request yields the stream id.
            assert isinstance(start, httpx2.Request)
            start.extensions["timeout"] = httpx2.Timeout(_CLEANUP_TIMEOUT_SECONDS).as_dict()
            await self._send(start)
        await self.cancel(_CLEANUP_TIMEOUT_SECONDS)

    async def _connect(self) -> None:
        if self.id is not None:
            headers = {"last-event-id": self._last_event_id}
            query = {"id": self.id, "format": "events"}
            await self._send(
                self._connection.build_request("GET", "/v1/stream", query=query, headers=headers)
            )
            return
        if self.is_cancelled and not self._may_be_running:
            raise self._start_error or build_cancelled_before_start_error()
        assert isinstance(self._start, httpx2.Request)
        was_running, self._may_be_running = self._may_be_running, True
        try:
            await self._send(self._start)
        except (ConnectionFailedError, RefusedError) as error:
            if isinstance(error, RefusedError) or not error.was_sent:
                self._may_be_running, self._start_error = was_running, error
            raise
        if self.is_cancelled:
            await self.cancel()

    async def _send(self, request: httpx2.Request) -> None:
        if not self.is_cancelled:
            self._connection.close_callbacks.add(self.close)
        self._response = response = await self._connection.send(request)
        self._sse_parser, self._opened_at = SSEParser(), time.monotonic()
        if response.status == 204:
            raise StreamweirError(build_truncated_stream_error().error)
        if not response.headers.get("content-type", "").startswith("text/event-stream"):
            raise build_malformed_response_error(
                f"{self._connection.options.url} did not send an event stream."
            )
        self.id = self.id or response.headers.get("x-stream-id")

    async def _back_off_or_raise(self, error: ConnectionFailedError | RefusedError) -> None:
        await self._disconnect()
        if not (self._can_resume and self._may_be_running and error.error.retryable):
            raise error
        if self._resume_deadline is None:
            self._resume_deadline = time.monotonic() + self._connection.options.resume_timeout
        if time.monotonic() + self._backoff_seconds >= self._resume_deadline:
            # Skip the cancel request too: the gateway aborts a stream that has no reader.
            self._connection.close_callbacks.discard(self.close)
            raise build_connection_failed_error(
                f"The stream could not be resumed. {error}"
            ) from error
        await self._connection.transport.sleep(self._backoff_seconds * random.uniform(0.5, 1))
        self._backoff_seconds = min(
            max(self._backoff_seconds * 2, _INITIAL_BACKOFF_SECONDS), _MAX_BACKOFF_SECONDS
        )

    async def _disconnect(self) -> None:
        response, self._response = self._response, None
        self._frames.clear()
        if response:
            await response.close()
