"""Iterates over the typed events of a stream, which come over HTTP or from the same process."""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import Final, Generic, Protocol, Self, TypeVar

from streamweir.client.errors import ResponseError
from streamweir.stream import (
    Accumulator,
    AssistantMessage,
    AssistantTurn,
    Error,
    ErrorInfo,
    Event,
    Text,
)
from streamweir.stream.events import TerminalEvent
from streamweir.stream.tolerant_parser import TolerantParser

EventT = TypeVar("EventT")
EventT_co = TypeVar("EventT_co", covariant=True)

EVENT_PARSER: Final = TolerantParser[Event](Event)


class EventSource(Protocol[EventT_co]):
    """The events of one stream, each exactly once. Failures are raised as `StreamweirError`."""

    # None until the gateway has accepted the request.
    id: str | None
    is_finished: bool
    is_cancelled: bool

    async def open(self) -> object:
        """Starts the stream unless it has been started."""

    def pop_event(self) -> EventT_co | None:
        """Returns the next buffered event, or None if the buffer is empty."""

    async def fill_buffer(self) -> None:
        """Opens the stream if necessary, and waits for more events."""

    async def finish(self) -> None:
        """Called after the terminal event. Sets `is_finished` and releases all resources."""

    async def cancel(self) -> None:
        """Aborts the generation, now or as soon as it starts. The terminal event still follows."""

    async def close(self) -> None:
        """Cancels a running generation that this source started, and releases all resources."""


class EventReader(ABC, Generic[EventT]):
    """The iteration, cancellation and cleanup that streams and session runs share."""

    def __init__(self, source: EventSource[EventT]) -> None:
        self._source = source
        self._accumulator = Accumulator()
        # Replaces the accumulated message once that is complete.
        self._final_message: AssistantTurn | None = None
        self.is_entered = False

    @property
    def id(self) -> str | None:
        """The stream's id, or None until the gateway has accepted the request."""
        return self._source.id

    @property
    def message(self) -> AssistantTurn:
        """The partial assistant message, or else the last complete one."""
        return self._final_message or self._accumulator.message()

    @property
    def text(self) -> str:
        """The text of `message`."""
        if not self._final_message:
            return self._accumulator.text()
        content = self._final_message.content
        return "".join(block.text for block in content if isinstance(block, Text))

    async def next(self) -> EventT | None:
        """Returns the next event, or None after the last. An interruption cancels the stream."""
        try:
            while not self._source.is_finished or await self._open_next_source():
                source = self._source
                while (event := source.pop_event()) is None:
                    await source.fill_buffer()
                if self._record_event(event):
                    await source.finish()
                return event
        except BaseException:
            await self.close()
            raise
        return None

    async def cancel(self) -> None:
        """Aborts the generation. The stream continues to its terminal event."""
        await self._source.cancel()

    async def close(self) -> None:
        """Releases the connection, and cancels a generation that this client started."""
        await self._source.close()

    async def __aenter__(self) -> Self:
        self.is_entered = True
        try:
            if not self._source.is_finished:
                await self._source.open()
        except BaseException:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def __aiter__(self) -> AsyncIterator[EventT]:
        try:
            while event := await self.next():
                yield event
        finally:
            # Outside a `with` block, nothing else would close the stream.
            if not self.is_entered:
                await self.close()

    async def _read_to_end(self) -> None:
        while await self.next():
            pass

    @abstractmethod
    def _record_event(self, event: EventT) -> bool:
        """Updates the reader's state, and returns whether `event` is the terminal event."""

    async def _open_next_source(self) -> bool:
        """Returns whether the finished source has been replaced with a new one."""
        return False


class AsyncStream(EventReader[Event]):
    """One model response."""

    def __init__(self, source: EventSource[Event]) -> None:
        super().__init__(source)
        self._terminal: TerminalEvent | None = None

    @property
    def error(self) -> ErrorInfo | None:
        """Set once the stream has ended with an `error` event."""
        return self._terminal.error if isinstance(self._terminal, Error) else None

    async def result(self) -> AssistantMessage:
        """Reads the remaining events and returns the message of the `done` or `error` event."""
        await self._read_to_end()
        assert self._terminal
        return self._terminal.message

    async def texts(self) -> AsyncIterator[str]:
        """Yields the text deltas. Raises `ResponseError` after an `error` event."""
        async for event in self:
            if event.type == "text_delta":
                yield event.delta
        self.raise_for_error()

    def raise_for_error(self) -> None:
        """Raises `ResponseError` after an `error` event, unless `cancel` caused it."""
        if self.error and not (self._source.is_cancelled and self.error.code == "aborted"):
            raise ResponseError(self.error, self.message)

    def _record_event(self, event: Event) -> bool:
        if event.type == "done" or event.type == "error":
            self._terminal, self._final_message = event, event.message
            return True
        self._accumulator.push(event)
        return False
