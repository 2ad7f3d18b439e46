"""Publishes a run's events to its stream log and to the `on_event` hook."""

from collections.abc import Sequence
from typing import Final

from streamweir.common.large_events import has_large_event, is_large_message
from streamweir.gateway.hooks import EventHookWorker, HookContext
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.log_writer import LogWriter
from streamweir.stream import AssistantMessage
from streamweir.stream.agent_events import AgentEvent, BlockEvent, MessageUpdate

# The JSON of a `MessageUpdate`, so that no model is constructed for each delta.
_MESSAGE_UPDATE_TEMPLATE: Final = b'{"type":"message_update","assistantMessageEvent":%b}'


class LogEventPublisher:
    def __init__(
        self, log: StreamLog, event_hook: EventHookWorker | None, context: HookContext
    ) -> None:
        self._writer = LogWriter(log)
        self._event_hook = event_hook
        self._context = context

    def publish(self, events: Sequence[AgentEvent]) -> None:
        is_large, is_last = any(map(_is_large_agent_event, events)), events[-1].type == "agent_end"
        self._writer.append_events(events, is_large=is_large, last=is_last)
        if self._event_hook:
            for event in events:
                self._event_hook.submit(event, self._context)

    def publish_message_update(self, event: BlockEvent) -> None:
        if self._event_hook or has_large_event([event]):
            self.publish([MessageUpdate(assistant_message_event=event)])
        else:
            self._writer.append([_MESSAGE_UPDATE_TEMPLATE % event.to_json()])

    async def wait_for_backlog(self) -> None:
        """Returns when every published event is in the log."""
        if self._writer.backlog_task:
            await self._writer.backlog_task


class NullEventPublisher:
    def publish(self, events: Sequence[AgentEvent]) -> None:
        pass

    def publish_message_update(self, event: BlockEvent) -> None:
        pass


def _is_large_agent_event(event: AgentEvent) -> bool:
    if event.type == "message_update":
        return has_large_event([event.assistant_message_event])
    message = event.message if event.type == "message_end" else None
    return isinstance(message, AssistantMessage) and is_large_message(message)
