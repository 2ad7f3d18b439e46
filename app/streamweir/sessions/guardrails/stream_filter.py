"""Checks each event of a streaming assistant message against the guardrails, then publishes it."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Final, Literal, assert_never

from streamweir.common.errors import GatewayError
from streamweir.sessions.guardrails.edit_guard import (
    AttachedFiles,
    EditChecker,
    EditGuard,
    EditRejectedError,
)
from streamweir.sessions.guardrails.json_tokenizer import JsonTokenizer
from streamweir.sessions.guardrails.rules import RuleMatcher, RuleSet
from streamweir.sessions.run import RunEventPublisher, TerminalEventSink
from streamweir.sessions.session import Session
from streamweir.stream import AssistantTurn, ErrorInfo, Event, ProviderToolCall, ToolCallStart
from streamweir.stream.agent_events import (
    BlockEvent,
    GuardTriggered,
    MessageStart,
    RuleTriggered,
)
from streamweir.stream.events import EndEvent, StartEvent
from streamweir.stream.json_codec import dumps
from streamweir.stream.sessions import Rule

_MESSAGE_START: Final = MessageStart(message=AssistantTurn(content=[]))
_INTERRUPTED_ERROR: Final = GatewayError("aborted", "A rule or the guard stopped the message.").info


@dataclass(slots=True)
class _BlockState:
    scope: Literal["text", "thinking", "tool"]
    matcher: RuleMatcher | None
    call: ToolCallStart | None = None
    tokenizer: JsonTokenizer | None = None
    edit_checker: EditChecker | None = None
    search_timer: asyncio.TimerHandle | None = None


# For the events that no rule applies to. Without a matcher, it is never modified.
_UNCHECKED_BLOCK: Final = _BlockState("tool", None)


class GuardrailSink(TerminalEventSink):
    """After a rule or the guard interrupts the message, no further block event is published."""

    def __init__(
        self,
        session: Session,
        rule_set: RuleSet,
        guard: EditGuard | None,
        publisher: RunEventPublisher,
    ) -> None:
        super().__init__()
        self.is_interrupted = False
        self.triggered_rules: list[Rule] = []
        self.guard_event: GuardTriggered | None = None
        # Set if a check itself failed, which ends the run.
        self.error: ErrorInfo | None = None
        # By call id, the attached files that the call edits.
        self.edited_paths: dict[str, list[str]] = {}
        self._session = session
        self._rule_set = rule_set
        self._guard = guard
        self._publisher = publisher
        self._active_indexes = {
            index for index, rule in enumerate(rule_set.rules) if session.state.is_rule_active(rule)
        }
        self._files: AttachedFiles | None = None
        self._blocks: dict[int, _BlockState] = {}
        # Citations split a sentence into several text blocks, so adjacent ones share a matcher.
        # This is the last one that ended, until the next event shows whether the text continues.
        self._ended_text_block: _BlockState | None = None
        # (event, matcher, byte_count): held in order until `matcher` has cleared `byte_count`.
        self._held_events: deque[tuple[BlockEvent, RuleMatcher | None, int]] = deque()

    def write(self, events: list[Event]) -> None:
        for event in events:
            if event.type == "start":
                self._publisher.publish([_MESSAGE_START])
            elif event.type == "done" or event.type == "error":
                self._finish_ended_text()
                for block in self._blocks.values():
                    _cancel_search_timer(block)
                super().write(events)
            elif not self.is_interrupted:
                try:
                    self._check_event(event)
                except GatewayError as error:
                    self._interrupt_with_error(error)

    def _check_event(self, event: BlockEvent) -> None:
        if event.type == "citation":
            # It may quote the text, so it waits behind any held event.
            self._publish_or_hold(event, _UNCHECKED_BLOCK)
            return
        index = event.content_index
        if event.type == "text_delta" or event.type == "thinking_delta":
            matcher = (block := self._blocks[index]).matcher
            if matcher and (matched := matcher.feed(event.delta)):
                self._trigger_rules(matched, block)
        elif event.type == "toolcall_delta":
            self._check_arguments(block := self._blocks[index], event.delta)
        elif isinstance(event, StartEvent):
            block = self._blocks[index] = self._open_block(event)
        elif isinstance(event, EndEvent):
            self._close_block(block := self._blocks[index], event)
        else:
            assert_never(event)
        if not self.is_interrupted:
            self._publish_or_hold(event, block)

    def _publish_or_hold(self, event: BlockEvent, block: _BlockState) -> None:
        matcher = block.matcher
        if not (matcher or self._held_events):
            self._publisher.publish_message_update(event)
            return
        self._held_events.append((event, matcher, matcher.fed_byte_count if matcher else 0))
        self._publish_cleared_events()
        if not (matcher and matcher.is_search_pending):
            _cancel_search_timer(block)
        elif block.search_timer is None:
            # Without the timer, a pause in the stream would keep the held events back.
            block.search_timer = self.terminal_event.get_loop().call_later(
                matcher.search_delay, self._run_search, block, matcher.search
            )

    def _run_search(self, block: _BlockState, search: Callable[[], Sequence[int]]) -> None:
        _cancel_search_timer(block)
        try:
            if not self.is_interrupted:
                self._trigger_rules(search(), block)
        except GatewayError as error:
            self._interrupt_with_error(error)
        self._publish_cleared_events()

    def _publish_cleared_events(self) -> None:
        while self._held_events and not self.is_interrupted:
            event, matcher, byte_count = self._held_events[0]
            if matcher and matcher.cleared_byte_count < byte_count:
                return
            self._held_events.popleft()
            self._publisher.publish_message_update(event)

    def _open_block(self, start: StartEvent) -> _BlockState:
        if start.type == "text_start":
            block, self._ended_text_block = self._ended_text_block, None
            return block or _BlockState(
                "text", self._rule_set.create_matcher(self._active_indexes, "text")
            )
        self._finish_ended_text()
        if start.type == "block_start":
            return _UNCHECKED_BLOCK
        if start.type == "thinking_start":
            return _BlockState(
                "thinking", self._rule_set.create_matcher(self._active_indexes, "thinking")
            )
        if start.type == "toolcall_start":
            return self._open_tool_call(start)
        assert_never(start)

    def _open_tool_call(self, start: ToolCallStart) -> _BlockState:
        matcher = self._rule_set.create_matcher(self._active_indexes, "tool", f"tool:{start.name}")
        edit_checker = None
        if self._guard and self._guard.is_guarded_tool(start.name):
            session = self._session
            self._files = self._files or AttachedFiles(session.files, session.state.stale_files)
            edit_checker = EditChecker(self._guard, self._files)
        tokenizer = JsonTokenizer() if matcher or edit_checker else None
        return _BlockState("tool", matcher, start, tokenizer, edit_checker)

    def _finish_ended_text(self) -> None:
        block, self._ended_text_block = self._ended_text_block, None
        if block and block.matcher:
            self._run_search(block, block.matcher.finish)

    def _check_provider_call(self, call: ProviderToolCall) -> None:
        matcher = self._rule_set.create_matcher(self._active_indexes, "tool", f"tool:{call.name}")
        if matcher:
            block = _BlockState("tool", matcher, tokenizer=JsonTokenizer())
            self._check_arguments(block, dumps(call.arguments or {}))

    def _close_block(self, block: _BlockState, end: EndEvent) -> None:
        if end.type == "text_end":
            self._finish_ended_text()
            self._ended_text_block = block
        elif end.block.type == "providerToolCall":
            self._check_provider_call(end.block)
        elif block.matcher:
            self._trigger_rules(block.matcher.finish(), block)
        # A truncated call never runs, and a continuation may generate it again.
        is_complete_call = end.type == "toolcall_end" and end.block.arguments is not None
        if (
            is_complete_call
            and block.call
            and block.edit_checker
            and block.edit_checker.edited_paths
        ):
            self.edited_paths[block.call.id] = sorted(block.edit_checker.edited_paths)
            block.edit_checker.files.invalidate(block.edit_checker.edited_paths)

    def _check_arguments(self, block: _BlockState, delta: str) -> None:
        matcher, edit_checker = block.matcher, block.edit_checker
        try:
            for fragment in block.tokenizer.feed(delta) if block.tokenizer else ():
                if matcher:
                    self._trigger_rules(
                        (matcher.finish if fragment.is_last else matcher.feed)(fragment.text), block
                    )
                if edit_checker and not self.is_interrupted:
                    edit_checker.feed(fragment)
        except EditRejectedError as rejection:
            assert block.call is not None
            # The guard's message quotes the arguments, so the rules must see them first.
            if matcher:
                self._trigger_rules(matcher.finish(), block)
            if not self.is_interrupted:
                self._trigger_guard(rejection, block.call)

    def _trigger_rules(self, rule_indexes: Sequence[int], block: _BlockState) -> None:
        for index in rule_indexes:
            self.triggered_rules.append(rule := self._rule_set.rules[index])
            event = RuleTriggered(name=rule.name, action=rule.action, scope=block.scope)
            self._publisher.publish([event])
            if rule.action != "remind":
                self._interrupt()

    def _trigger_guard(self, rejection: EditRejectedError, call: ToolCallStart) -> None:
        self.guard_event = GuardTriggered(
            tool_call_id=call.id,
            tool_name=call.name,
            path=rejection.path,
            reason=rejection.reason,
            message=f"Your call of `{call.name}` on {rejection.path!r} was stopped: {rejection}. "
            "Nothing in that message was run.",
        )
        self._publisher.publish([self.guard_event])
        self._interrupt()

    def _interrupt_with_error(self, error: GatewayError) -> None:
        self.error = error.info
        self._interrupt()

    def _interrupt(self) -> None:
        self.is_interrupted = True
        # Deferred, because the generation may be inside its call to `write`.
        self.terminal_event.get_loop().call_soon(self.abort_attempt, _INTERRUPTED_ERROR)


def _cancel_search_timer(block: _BlockState) -> None:
    if block.search_timer:
        block.search_timer.cancel()
        block.search_timer = None
