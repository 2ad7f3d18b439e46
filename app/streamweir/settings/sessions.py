"""Settings for sessions, MCP servers and hooks."""

import shlex
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, ByteSize, Field, HttpUrl, SecretStr, model_validator

from streamweir.settings.base import SettingsSection
from streamweir.settings.limits import Count, PositiveNumber, Size
from streamweir.stream.sessions import Rule


def _split_command(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


class McpServer(SettingsSection):
    """An MCP server for [sessions](sessions.md). Set either `command` or `url`."""

    command: Annotated[list[str], Field(min_length=1), BeforeValidator(_split_command)] | None = (
        None
    )
    """The program to start, with any arguments, as a list or one string."""
    args: list[str] = Field(default=[])
    """Further arguments for `command`."""
    cwd: str | None = None
    """The program's working directory."""
    env: dict[str, SecretStr] = Field(default={})
    """Variables to set for the program."""
    pass_env: list[str] = Field(default=[])
    """Variables that the program inherits, besides `HOME`, `LOGNAME`, `PATH`, `SHELL`, `TERM` and
    `USER`."""
    show_stderr: bool = False
    """Whether the program's standard error, which may contain tool arguments, goes to the
    gateway's."""
    url: HttpUrl | None = None
    """The URL of a Streamable HTTP server."""
    headers: dict[str, SecretStr] = Field(default={})
    """Headers to send to `url`."""
    token_env: str | None = None
    """The variable that holds a bearer token for `url`."""
    timeout: PositiveNumber = 60
    """Seconds for one tool call, or for connecting and listing the tools."""
    result_bytes: Size = ByteSize(2**20)
    """A larger tool result is truncated, with a note."""

    @model_validator(mode="after")
    def _validate_transport(self) -> Self:
        if (self.command is None) == (self.url is None):
            raise ValueError("give either a `command` or a `url`")
        return self


class Sessions(SettingsSection):
    """Settings for all [sessions](sessions.md)."""

    rules: list[Rule] = Field(default=[])
    """[Stream rules](stream-rules.md) for every session, in addition to the session's own."""
    retention_days: PositiveNumber | None = None
    """Days after its last change at which a session is deleted. Unset keeps sessions."""
    lease: Annotated[PositiveNumber, Field(ge=1)] = 10
    """Seconds after which an unresponsive replica loses its runs and can no longer write to
    them."""
    queued_messages: Count = 100
    """The number of messages that may wait in one session (429)."""


class Hooks(SettingsSection):
    """Each [hook](hooks.md) is a function, named as `module:name` or `path/to/file.py:name`."""

    before_request: str | None = None
    """Called before each model call, on every route."""
    before_tool: str | None = None
    """Called before each tool call of a session."""
    after_tool: str | None = None
    """Called with each tool result of a session."""
    before_compact: str | None = None
    """Called before a session is compacted."""
    on_event: str | None = None
    """Called with each event of a session run."""
    timeout: PositiveNumber = 10
    """Seconds for one call of a hook."""
