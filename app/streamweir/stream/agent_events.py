"""The events of a session's run.

`POST /v1/sessions/{id}/prompt` and `/tool-results` stream them, and so does the run's `url`.
`POST /v1/sessions/{id}/abort` and `DELETE /v1/sessions/{id}` take no body and return 204.
"""

from typing import Annotated, Literal

from pydantic import Field

from streamweir.stream.errors import ErrorInfo
from streamweir.stream.events import CitationEvent, DeltaEvent, EndEvent, StartEvent
from streamweir.stream.messages import InputContent, Message, ToolCall, Usage
from streamweir.stream.sessions import RuleAction, RunStatus
from streamweir.stream.wire import JsonObject, Omittable, WireModel

BlockEvent = Annotated[
    StartEvent | DeltaEvent | EndEvent | CitationEvent, Field(discriminator="type")
]
DiscardReason = Literal["rule", "guard", "retry", "context_overflow", "not_stored"]
CompactionReason = Literal["threshold", "overflow", "manual"]


class AgentStart(WireModel):
    """The first event. `id` is the run's stream id, and `url` reads it again without a key."""

    type: Literal["agent_start"] = "agent_start"
    id: str
    url: str


class TurnStart(WireModel):
    """A turn is the messages that open it, one stored response, and its tool calls."""

    type: Literal["turn_start"] = "turn_start"


class TurnEnd(WireModel):
    type: Literal["turn_end"] = "turn_end"


class MessageStart(WireModel):
    """An assistant message starts empty, and ends in `message_end` or `message_discarded`."""

    type: Literal["message_start"] = "message_start"
    message: Message


class MessageUpdate(WireModel):
    """One block or citation event of the assistant message, as `/v1/stream` would send it."""

    type: Literal["message_update"] = "message_update"
    assistant_message_event: BlockEvent


class MessageEnd(WireModel):
    """The complete message, which has been stored."""

    type: Literal["message_end"] = "message_end"
    message: Message


class MessageDiscarded(WireModel):
    """Remove the partial assistant message. It gets no `message_end`."""

    type: Literal["message_discarded"] = "message_discarded"
    reason: DiscardReason


class ToolExecutionStart(WireModel):
    """The gateway executes this call. Calls for the client come in `agent_end` instead."""

    type: Literal["tool_execution_start"] = "tool_execution_start"
    tool_call_id: str
    tool_name: str
    arguments: JsonObject


class ToolExecutionUpdate(WireModel):
    """Progress, as an MCP server reports it."""

    type: Literal["tool_execution_update"] = "tool_execution_update"
    tool_call_id: str
    progress: float
    total: Omittable[float] = None
    message: Omittable[str] = None


class ToolExecutionEnd(WireModel):
    """`result` is the `content` of the tool-result message that follows."""

    type: Literal["tool_execution_end"] = "tool_execution_end"
    tool_call_id: str
    tool_name: str
    result: InputContent
    is_error: bool


class RuleTriggered(WireModel):
    """It omits the matched text, because the rule may exist to suppress it."""

    type: Literal["rule_triggered"] = "rule_triggered"
    name: str
    action: RuleAction
    scope: Literal["text", "thinking", "tool"]


class GuardTriggered(WireModel):
    """`message` is the text that is sent to the model."""

    type: Literal["guard_triggered"] = "guard_triggered"
    tool_call_id: str
    tool_name: str
    path: str
    reason: Literal["denied_path", "text_not_found"]
    message: str


class AutoRetryStart(WireModel):
    """`attempt` is the one that failed, counted from 1 over all of the message's targets."""

    type: Literal["auto_retry_start"] = "auto_retry_start"
    attempt: int
    max_attempts: int
    delay_ms: int
    error: ErrorInfo


class AutoRetryEnd(WireModel):
    """Comes once, after the last `auto_retry_start` of a message."""

    type: Literal["auto_retry_end"] = "auto_retry_end"
    success: bool


class AutoCompactionStart(WireModel):
    type: Literal["auto_compaction_start"] = "auto_compaction_start"
    reason: CompactionReason


class AutoCompactionEnd(WireModel):
    """The counts are estimates. With an `error`, no summary was made."""

    type: Literal["auto_compaction_end"] = "auto_compaction_end"
    tokens_before: int
    tokens_after: int
    error: Omittable[ErrorInfo] = None


class AgentEnd(WireModel):
    """The last event. `usage` covers every attempt and summary of the run."""

    type: Literal["agent_end"] = "agent_end"
    status: RunStatus
    pending_tool_calls: list[ToolCall]
    usage: Usage
    error: Omittable[ErrorInfo] = None


AgentEvent = Annotated[
    AgentStart
    | TurnStart
    | TurnEnd
    | MessageStart
    | MessageUpdate
    | MessageEnd
    | MessageDiscarded
    | ToolExecutionStart
    | ToolExecutionUpdate
    | ToolExecutionEnd
    | RuleTriggered
    | GuardTriggered
    | AutoRetryStart
    | AutoRetryEnd
    | AutoCompactionStart
    | AutoCompactionEnd
    | AgentEnd,
    Field(discriminator="type"),
]
