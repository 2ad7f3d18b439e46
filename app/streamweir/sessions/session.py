"""A session in memory: the model's context, the prompt queue, and the unsaved changes."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Final, Literal

from pydantic import BaseModel, ConfigDict, Field

from streamweir.stream import (
    AssistantMessage,
    AssistantTurn,
    ErrorInfo,
    Message,
    ToolCall,
    ToolResultMessage,
    Usage,
    UserMessage,
)
from streamweir.stream.agent_events import DiscardReason
from streamweir.stream.sessions import (
    GuardFiles,
    PromptRequest,
    QueueMode,
    Rule,
    RunStatus,
    RunView,
    SessionOptions,
)
from streamweir.stream.wire import JsonObject, WireModel

EntryKind = Literal["message", "discarded", "checkpoint"]

INTERRUPTED_CALL_TEXT: Final = "Your message broke off, so this call was not run."
SUPERSEDED_CALL_TEXT: Final = "The user sent a new message, so this call was not run."
_UNFINISHED_CALL_TEXT: Final = (
    "The run ended before this call had a result. It may or may not have run."
)
_SUMMARY_TEMPLATE: Final = (
    "The earlier part of this conversation, summarized:\n<summary>\n{}\n</summary>"
)


class Checkpoint(WireModel):
    """The whole context after a compaction. A run reads no log entry that precedes it."""

    summary: str | None = None
    messages: list[Message]

    def build_model_messages(self) -> list[Message]:
        if self.summary is None:
            return self.messages
        return [UserMessage(content=_SUMMARY_TEMPLATE.format(self.summary)), *self.messages]


class DiscardedEntry(WireModel):
    reason: DiscardReason
    message: AssistantMessage


class Receipt(BaseModel):
    """Records a request or a tool result, so that a duplicate of it has no effect."""

    digest: str
    run_id: str


class SessionState(BaseModel):
    """Values derived from the whole log, saved with each append. An alias is the stored name."""

    model_config = ConfigDict(serialize_by_alias=True)

    model: str = ""
    has_pending_calls: bool = Field(default=False, alias="has_pending")
    usage: Usage = Field(default_factory=Usage)
    last_run: RunView | None = None
    turn_count: int = Field(default=0, alias="turns")
    # By rule name, the turn in which the rule last triggered.
    rule_trigger_turns: dict[str, int] = Field(default_factory=dict, alias="fired")
    # By rule name, the digest of the rule's definition when it last triggered.
    rule_trigger_digests: dict[str, str] = Field(default_factory=dict)
    # Reminders to add before the next model request.
    reminders: list[str] = Field(default_factory=list)
    # Attached files that a tool call has edited, so that their attached text is outdated.
    stale_files: set[str] = Field(default_factory=set)
    # Prompts up to this queue position predate a tool result, so their files may be outdated.
    stale_queue_position: int = Field(default=0, alias="overtaken")
    # By open call id, the attached files that the call edits.
    edited_paths: dict[str, list[str]] = Field(default_factory=dict, alias="edited")
    # By open call id, the arguments that the `before_tool` hook returned.
    changed_arguments: dict[str, JsonObject] = Field(default_factory=dict)
    # The newest tool results by call id, and the newest requests by idempotency key digest.
    result_receipts: dict[str, Receipt] = Field(default_factory=dict, alias="results")
    request_receipts: dict[str, Receipt] = Field(default_factory=dict, alias="requests")
    # The provider's last prompt token count minus the gateway's estimate, at least 0.
    token_estimate_error: int = Field(default=0, alias="uncounted")
    # After a failed compaction, only a context overflow starts another before this turn.
    next_compaction_turn: int = Field(default=0, alias="compacts_from")

    def record_rule_trigger(self, rule: Rule) -> None:
        self.rule_trigger_turns[rule.name] = self.turn_count
        self.rule_trigger_digests[rule.name] = _hash_rule(rule)

    def is_rule_active(self, rule: Rule) -> bool:
        """Return whether `rule` can trigger in this turn. A changed rule counts as a new one."""
        trigger_turn = self.rule_trigger_turns.get(rule.name)
        if trigger_turn is None or rule.action == "block":
            return True
        if rule.repeat and self.turn_count - trigger_turn >= rule.repeat:
            return True
        # State that was saved by an earlier version has no digests.
        return self.rule_trigger_digests.get(rule.name) not in (None, _hash_rule(rule))


def _hash_rule(rule: Rule) -> str:
    definition = [rule.pattern, sorted(rule.scope), rule.action, rule.reminder]
    return hashlib.blake2b(json.dumps(definition).encode(), digest_size=12).hexdigest()


@dataclass(slots=True)
class Session:
    id: str
    options: SessionOptions
    files: dict[str, str] = field(default_factory=dict)
    state: SessionState = field(default_factory=SessionState)
    summary: str | None = None
    messages: list[Message] = field(default_factory=list)
    # By id, the tool calls of the last assistant message that have no result.
    open_calls: dict[str, ToolCall] = field(default_factory=dict)
    # Queued prompts by position, loaded up to `last_queue_position`.
    queue: dict[int, PromptRequest] = field(default_factory=dict)
    last_queue_position: int = 0
    # Changes since the last save.
    unsaved_entries: list[tuple[EntryKind, WireModel]] = field(default_factory=list)
    dequeued_positions: list[int] = field(default_factory=list)
    is_setup_changed: bool = False
    # Messages whose events have not been emitted.
    unpublished_messages: list[Message] = field(default_factory=list)
    # The size of the rows from which the session was loaded.
    loaded_byte_count: int = 0
    # `files` and `state.stale_files` from before the last prompt, if it replaced them.
    replaced_files: tuple[dict[str, str], set[str]] | None = None

    def replay(self, entries: Iterable[Message | Checkpoint]) -> None:
        """Apply log `entries` to the context. Both loading and appending use this method."""
        for entry in entries:
            if isinstance(entry, Checkpoint):
                self.summary, self.messages, self.open_calls = entry.summary, [], {}
                self.replay(entry.messages)
            elif entry.role == "assistant":
                self.open_calls = {call.id: call for call in list_tool_calls(entry)}
                self.messages.append(_fill_missing_arguments(entry))
            else:
                if entry.role == "toolResult":
                    self.open_calls.pop(entry.tool_call_id, None)
                self.messages.append(entry)

    def mark_saved(self) -> None:
        self.unsaved_entries, self.dequeued_positions, self.is_setup_changed = [], [], False

    def build_checkpoint(self, messages: list[Message] | None = None) -> Checkpoint:
        """Return the current context, with `messages` in place of its own if provided."""
        messages = self.messages if messages is None else messages
        return Checkpoint.model_construct(summary=self.summary, messages=messages)

    def list_pending_calls(self) -> list[ToolCall]:
        """Return the open calls for the client, with any arguments that a hook changed."""
        changed_arguments = self.state.changed_arguments
        return [
            call.model_copy(update={"arguments": changed_arguments.get(call.id, call.arguments)})
            for call in self.open_calls.values()
        ]

    def add_message(self, message: Message) -> None:
        if message.role == "toolResult":
            state = self.state
            state.changed_arguments.pop(message.tool_call_id, None)
            edited_paths = state.edited_paths.pop(message.tool_call_id, ())
            if not message.is_error:
                state.stale_files.update(edited_paths)
                state.stale_queue_position = self.last_queue_position
        self.replay([message])
        self.unsaved_entries.append(("message", message))
        self.unpublished_messages.append(message)

    def discard_message(self, message: AssistantMessage, reason: DiscardReason) -> None:
        self.unsaved_entries.append(("discarded", DiscardedEntry(reason=reason, message=message)))

    def apply_checkpoint(self, checkpoint: Checkpoint) -> None:
        self.replay([checkpoint])
        self.unsaved_entries.append(("checkpoint", checkpoint))
        self.state.token_estimate_error = 0

    def fail_open_calls(self, reason: str) -> None:
        for call in list(self.open_calls.values()):
            self.add_message(build_error_result(call, reason))

    def add_reminders(self) -> None:
        reminders, self.state.reminders = self.state.reminders, []
        if reminders:
            tagged_reminders = (
                f"<system-reminder>\n{text}\n</system-reminder>" for text in reminders
            )
            self.add_message(UserMessage(content="\n".join(tagged_reminders)))

    def add_prompt(self, prompt: PromptRequest) -> None:
        self.fail_open_calls(SUPERSEDED_CALL_TEXT)
        self.add_reminders()
        self.replaced_files = (self.files, self.state.stale_files) if prompt.guard else None
        self.attach_files(prompt.guard)
        self.add_message(build_user_message(prompt))

    def remove_last_prompt(self) -> None:
        """Remove the prompt from the model's context, and restore the files that it replaced."""
        self.apply_checkpoint(self.build_checkpoint(self.messages[:-1]))
        if self.replaced_files:
            self.files, self.state.stale_files = self.replaced_files
            self.replaced_files, self.is_setup_changed = None, True

    def attach_files(self, guard: GuardFiles | None) -> None:
        if guard is not None:
            self.files, self.state.stale_files, self.is_setup_changed = guard.files, set(), True

    def list_queue_positions(self, mode: QueueMode) -> list[int]:
        return [position for position, prompt in self.queue.items() if prompt.mode == mode]

    def add_queued_prompts(self, positions: Iterable[int]) -> None:
        for position in positions:
            self.add_prompt(prompt := self.queue.pop(position))
            if prompt.guard and position <= self.state.stale_queue_position:
                self.attach_files(GuardFiles(files={}))
            self.dequeued_positions.append(position)

    def finalize_pending_work(self) -> None:
        """At the end of a run, fail the open calls and move queued prompts into the history."""
        self.fail_open_calls(_UNFINISHED_CALL_TEXT)
        self.add_queued_prompts(list(self.queue))

    def set_run_status(
        self, status: Literal["running"] | RunStatus, error: ErrorInfo | None
    ) -> None:
        assert self.state.last_run is not None
        changes = {"status": status, "error": error}
        self.state.last_run = self.state.last_run.model_copy(update=changes)


def list_tool_calls(message: AssistantTurn) -> list[ToolCall]:
    """Return the calls that need a result.

    In a complete message, a truncated call was superseded by the continuation that followed it.
    """
    blocks = [] if isinstance(message.content, str) else message.content
    is_complete = message.stop_reason in ("stop", "toolUse")
    return [
        block
        for block in blocks
        if block.type == "toolCall" and not (is_complete and block.arguments is None)
    ]


def _fill_missing_arguments(message: AssistantTurn) -> AssistantTurn:
    """Encoders drop a call with no `arguments` and its result, so give such a call `{}`."""
    if all(call.arguments is not None for call in list_tool_calls(message)):
        return message
    content = [
        block.model_copy(update={"arguments": {}, "raw_arguments": None})
        if isinstance(block, ToolCall) and block.arguments is None
        else block
        for block in message.content
    ]
    return message.model_copy(update={"content": content})


def build_user_message(prompt: PromptRequest) -> UserMessage:
    return UserMessage(content=prompt.prompt or prompt.content or "")


def build_error_result(call: ToolCall, reason: str) -> ToolResultMessage:
    return ToolResultMessage(
        tool_call_id=call.id, tool_name=call.name, content=reason, is_error=True
    )
