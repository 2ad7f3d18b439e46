"""The state that the parts of one run share, and the interfaces that they depend on."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from streamweir.gateway.event_dispatcher import EventSink
from streamweir.gateway.hooks import Hook, HookContext
from streamweir.gateway.retries import AttemptIterator
from streamweir.sessions.run_control import RunControl
from streamweir.sessions.session import Session
from streamweir.stream import ErrorInfo, Event, StreamRequest, ToolResultMessage, Usage
from streamweir.stream.agent_events import (
    AgentEvent,
    BlockEvent,
    MessageDiscarded,
    MessageEnd,
    MessageStart,
    ToolExecutionEnd,
)
from streamweir.stream.events import TerminalEvent


class RunEventPublisher(Protocol):
    def publish(self, events: Sequence[AgentEvent]) -> None: ...

    def publish_message_update(self, event: BlockEvent) -> None:
        """Publish `event` wrapped in a `message_update`."""


class AttemptHandle(Protocol):
    """The part of the gateway's `Generation` that a run uses."""

    @property
    def is_thinking_omitted(self) -> bool: ...

    def abort(self, error: ErrorInfo) -> None: ...


class AttemptResult(NamedTuple):
    terminal: TerminalEvent
    # Whether the provider rejected the replayed thinking, so that the gateway sent none.
    is_thinking_omitted: bool


class TerminalEventSink:
    """An `EventSink` that keeps only the terminal event."""

    def __init__(self) -> None:
        self.terminal_event: asyncio.Future[TerminalEvent] = (
            asyncio.get_running_loop().create_future()
        )
        # Set only while the attempt is running.
        self.attempt: AttemptHandle | None = None

    def write(self, events: list[Event]) -> None:
        last = events[-1]
        if (last.type == "done" or last.type == "error") and not self.terminal_event.done():
            self.terminal_event.set_result(last)

    async def wait_for_capacity(self) -> None:
        """Return at once: a run's readers apply no backpressure."""

    def abort_attempt(self, error: ErrorInfo) -> None:
        if self.attempt:
            self.attempt.abort(error)


class ModelClient(Protocol):
    """Sends the attempts for one message to a model and its fallbacks."""

    attempts: AttemptIterator

    def get_context_window(self) -> int | None:
        """Return the context window of the current target, if it is known."""

    async def start_attempt(self, request: StreamRequest, sink: EventSink) -> AttemptHandle:
        """Raises `GatewayError` if `request` is not admitted."""


class SessionJournal(Protocol):
    async def save(self, session: Session, *, release: bool = False) -> bool:
        """Store the session's changes and load newly queued prompts. Raises `GatewayError`.

        With `release`, also release the lease unless a prompt has been queued meanwhile.
        Returns whether the lease was released.
        """


class SessionHooks(NamedTuple):
    before_tool: Hook | None = None
    after_tool: Hook | None = None
    before_compact: Hook | None = None


@dataclass(slots=True)
class RunContext:
    session: Session
    journal: SessionJournal
    publisher: RunEventPublisher
    create_model_client: Callable[[str, Sequence[str]], ModelClient]
    control: RunControl = field(default_factory=RunControl)
    hooks: SessionHooks = field(default_factory=SessionHooks)
    key_name: str = ""
    usage: Usage = field(default_factory=Usage)
    # Events wait here while the session has unsaved entries, so none reports an unstored change.
    _outbox: list[AgentEvent] = field(default_factory=list, init=False)

    @property
    def hook_context(self) -> HookContext:
        return HookContext(self.key_name, self.session.id)

    @property
    def has_pending_steer(self) -> bool:
        is_unread = self.control.steer_position > self.session.last_queue_position
        return is_unread or bool(self.session.list_queue_positions("steer"))

    def emit_events(self, *events: AgentEvent) -> None:
        """Publish the events of new messages and then `events`, once the session is saved."""
        for message in self.session.unpublished_messages:
            if message.role != "assistant":
                self._outbox.append(MessageStart(message=message))
            self._outbox.append(MessageEnd(message=message))
        self.session.unpublished_messages.clear()
        self._outbox += events
        if self._outbox and not self.session.unsaved_entries:
            ready_events, self._outbox = self._outbox, []
            self.publisher.publish(ready_events)

    def add_tool_result(self, result: ToolResultMessage, end_event: ToolExecutionEnd) -> None:
        """Add `result` to the session, and withhold `end_event` until it is saved."""
        self.emit_events()
        self._outbox.append(end_event)
        self.session.add_message(result)

    async def commit(self) -> None:
        if self.session.unsaved_entries:
            await self.journal.save(self.session)
        self.emit_events()

    def discard_unsaved_messages(self) -> None:
        """After a failed commit, withdraw the events that would report its messages as stored."""
        withheld_events, self._outbox = self._outbox, []
        for event in withheld_events:
            if event.type == "message_end" and event.message.role == "assistant":
                self._outbox.append(MessageDiscarded(reason="not_stored"))
            elif event.type not in ("message_start", "message_end"):
                self._outbox.append(event)
        self.session.mark_saved()
        self.session.unpublished_messages.clear()

    async def call_model(
        self, client: ModelClient, request: StreamRequest, sink: TerminalEventSink
    ) -> AttemptResult:
        """Run one attempt, and add its usage to the run and the session even if it fails."""
        control = self.control

        def abort_if_stopped() -> None:
            if control.stop_error:
                sink.abort_attempt(control.stop_error)

        control.raise_if_stopped()
        attempt = sink.attempt = await control.run_cancellable(client.start_attempt(request, sink))
        with control.register_listener(abort_if_stopped):
            terminal = await sink.terminal_event
        # The attempt references its sink, so this cycle would keep the whole history alive.
        sink.attempt = None
        self.usage += terminal.message.usage
        self.session.state.usage += terminal.message.usage
        return AttemptResult(terminal, attempt.is_thinking_omitted)
