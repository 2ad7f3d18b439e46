"""The bodies of the session routes. A run's events are in `agent_events`."""

from datetime import datetime
from typing import Annotated, Any, Final, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from streamweir.stream.errors import ErrorInfo
from streamweir.stream.messages import (
    Conversation,
    InputContent,
    Message,
    ToolCall,
    Usage,
    UserMessage,
)
from streamweir.stream.request import Name, RequestOptions
from streamweir.stream.wire import DefaultIfNull, NotBoolean, Omittable, WireModel, coerce_to_list

RuleAction = Literal["retry", "remind", "block"]
QueueMode = Literal["steer", "followUp"]
RunStatus = Literal["completed", "requires_action", "aborted", "failed", "limit_reached"]
SessionStatus = Literal["idle", "running", "requires_action"]

_MAX_INT32: Final = 2**31 - 1

Count = Annotated[int, Field(ge=1, le=_MAX_INT32), NotBoolean]
Names = Annotated[
    list[Name],
    Field(max_length=256),
    BeforeValidator(coerce_to_list, json_schema_input_type=Name | list[Name]),
    DefaultIfNull,
]
Scope = Annotated[str, Field(pattern=r"^(text|thinking|tool|tool:.+)$", max_length=512)]


class Rule(WireModel):
    """A pattern that is matched against the model's output. It costs no tokens until it matches."""

    name: Name
    pattern: Annotated[str, Field(min_length=1, max_length=4096, description="In RE2 syntax.")]
    reminder: Annotated[str, Field(min_length=1, description="Sent to the model on a match.")]
    scope: Annotated[
        list[Scope],
        Field(min_length=1, max_length=16),
        BeforeValidator(coerce_to_list, json_schema_input_type=Scope | list[Scope]),
        DefaultIfNull,
    ] = Field(default=["text", "tool"], description="`text`, `thinking`, `tool` or `tool:NAME`.")
    action: Annotated[RuleAction, DefaultIfNull] = "retry"
    repeat: Omittable[Count] = Field(
        default=None, description="Turns after which it may fire again. By default it fires once."
    )


class GuardFiles(WireModel):
    """The `guard` of a prompt or of tool results. It replaces all the files attached so far."""

    files: dict[str, str] = Field(description="The current text of each file, by its path.")


class Guard(WireModel):
    """Rejects an edit that cannot succeed while its arguments are still streaming."""

    deny_paths: Names = Field(
        default=[], description="As in `.gitignore`: `.env`, `secrets/`, `*.pem`."
    )
    files: Omittable[dict[str, str]] = Field(
        default=None, description="Each file's text, by its path."
    )
    tools: Names = Field(
        default=["*edit*", "*write*", "*patch*", "*replace*", "*create*"],
        description="The tools that edit. `*` matches any text, and case is ignored.",
    )
    path_fields: Names = Field(default=["path", "file_path", "filePath", "file", "filename"])
    old_text_fields: Names = Field(
        default=["oldText", "old_text", "oldString", "old_string", "old_str"]
    )
    diff_fields: Names = Field(default=["diff", "patch", "input"])


class Compaction(WireModel):
    """How a conversation is kept within the model's window. Sizes are in tokens."""

    enabled: Annotated[bool, DefaultIfNull] = True
    context_window: Omittable[Annotated[int, Field(ge=256, le=_MAX_INT32), NotBoolean]] = Field(
        default=None, description="By default, the model's own."
    )
    reserve_tokens: Omittable[Count] = None
    keep_recent_tokens: Omittable[Count] = None
    model: Omittable[Name] = Field(
        default=None, description="Writes summaries instead of the session's model."
    )


def _coerce_boolean_to_compaction(value: Any) -> Any:
    return {"enabled": value} if isinstance(value, bool) else value


class SessionOptions(RequestOptions):
    """All session fields except the conversation."""

    format: Annotated[Literal["events"], DefaultIfNull] = "events"
    mcp_servers: Omittable[Names] = Field(
        default=None, description="Names that the operator configured."
    )
    rules: Omittable[Annotated[list[Rule], Field(max_length=256, fail_fast=True)]] = None
    guard: Omittable[Guard] = None
    compaction: Omittable[
        Annotated[
            Compaction,
            BeforeValidator(
                _coerce_boolean_to_compaction, json_schema_input_type=Compaction | bool
            ),
        ]
    ] = None
    max_turns: Annotated[Count, DefaultIfNull] = Field(
        default=25, description="The maximum number of turns in one run."
    )


class CreateSession(SessionOptions):
    """The body of `POST /v1/sessions`. `messages` and `prompt` are stored; no run starts."""

    prompt: Omittable[str] = None
    messages: Omittable[Conversation] = None


class SessionCreated(WireModel):
    """The response of `POST /v1/sessions`, with status 201."""

    id: str


class PatchSession(SessionOptions):
    """The body of `PATCH /v1/sessions/{id}`. It returns a `SessionView`.

    Each field that is given replaces the session's, and null restores its default.
    """

    model: Omittable[Name] = None  # type: ignore[assignment]
    coalesce_ms: Omittable[Annotated[int, Field(ge=0, le=1000), NotBoolean]] = None  # type: ignore[assignment]
    partial_arguments: Omittable[bool] = None  # type: ignore[assignment]
    max_turns: Omittable[Count] = None  # type: ignore[assignment]


class PromptRequest(WireModel):
    """The body of `POST /v1/sessions/{id}/prompt`. It streams a run, as `AgentEvent`s.

    During a run it is a 409 or, with a `mode`, a 202 `PromptQueued`. A `followUp` is also queued
    while calls are pending. Otherwise `mode` has no effect.
    """

    prompt: Omittable[str] = None
    content: Omittable[InputContent] = None
    mode: Omittable[QueueMode] = None
    guard: Omittable[GuardFiles] = None

    @model_validator(mode="after")
    def _check_single_message(self) -> Self:
        if bool(self.prompt) == bool(self.content):
            raise ValueError("give either a `prompt` or `content`")
        if isinstance(content := self.prompt or self.content, str) and content.isspace():
            raise ValueError("the message is blank")
        return self


class PromptQueued(WireModel):
    """The 202 of `POST /v1/sessions/{id}/prompt`. `id` and `url` are those of the last run."""

    id: str
    url: str
    mode: QueueMode


class ToolResult(WireModel):
    tool_call_id: str
    content: InputContent
    is_error: Omittable[bool] = None


class ToolResultsRequest(WireModel):
    """The body of `POST /v1/sessions/{id}/tool-results`. It streams a run, as `AgentEvent`s.

    While other calls are pending, that run ends at once as `requires_action`. A repeat streams
    the first one's run again, or is a 204 once that has expired.
    """

    results: Annotated[list[ToolResult], Field(min_length=1, fail_fast=True)]
    guard: Omittable[GuardFiles] = None


class CompactRequest(WireModel):
    """The body of `POST /v1/sessions/{id}/compact`. The body may be left out."""

    instructions: Omittable[str] = Field(
        default=None, description="What the summary should focus on."
    )


class Compacted(WireModel):
    """The response of `POST /v1/sessions/{id}/compact`. `usage` is the summary's."""

    tokens_before: int
    tokens_after: int
    usage: Usage


class RunView(WireModel):
    """`url` reads the run's events, until its retention period expires."""

    id: str
    url: str
    status: Literal["running"] | RunStatus
    error: Omittable[ErrorInfo] = None


class SessionSummary(WireModel):
    """`usage` covers every attempt and summary of every run."""

    id: str
    status: SessionStatus
    model: str
    usage: Usage
    created_at: datetime
    updated_at: datetime


class SessionView(SessionSummary):
    """The response of `GET` and `PATCH /v1/sessions/{id}`.

    `messages` is the full history, compacted or not, without discarded attempts. `summary` is
    sent to the model instead of the older messages. `options` leaves out `guard.files`.
    `queued` holds the `steer` and `followUp` messages that still wait.
    """

    messages: list[Message]
    pending_tool_calls: list[ToolCall]
    options: SessionOptions
    summary: Omittable[str] = None
    queued: Omittable[list[UserMessage]] = None
    last_run: Omittable[RunView] = None


class SessionQuery(WireModel):
    """The query of `GET /v1/sessions`."""

    limit: Annotated[int, Field(ge=1, le=200)] = 50
    cursor: Omittable[str] = Field(
        default=None, description="The `nextCursor` of the previous page."
    )


class SessionList(WireModel):
    """The response of `GET /v1/sessions`, newest first. The last page has no `nextCursor`."""

    data: list[SessionSummary]
    next_cursor: Omittable[str] = None
