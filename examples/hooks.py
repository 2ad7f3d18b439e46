"""All five hooks. To enable them, list them in streamweir.toml:

[hooks]
before_request = "examples/hooks.py:cap_output"
before_tool = "examples/hooks.py:confine_tools"
after_tool = "examples/hooks.py:redact_secrets"
before_compact = "examples/hooks.py:protect_pinned"
on_event = "examples/hooks.py:audit"
"""

import re
from pathlib import Path

from streamweir.gateway.hooks import HookContext, Refusal
from streamweir.stream import Message, StreamRequest, ToolCall, ToolResultMessage
from streamweir.stream.agent_events import AgentEvent
from streamweir.stream.wire import JsonObject

MAX_TOKENS = 2000
MAX_ROWS = 100
SECRET_PATTERN = re.compile(r"sk-[A-Za-z0-9_-]{16,}")


async def cap_output(request: StreamRequest, context: HookContext) -> StreamRequest:
    """Limit `max_tokens` to MAX_TOKENS on every route."""
    max_tokens = min(request.max_tokens or MAX_TOKENS, MAX_TOKENS)
    return request.model_copy(update={"max_tokens": max_tokens})


async def confine_tools(call: ToolCall, context: HookContext) -> JsonObject | None:
    """Reject delete tools, and cap the `limit` argument at MAX_ROWS."""
    if call.name.startswith("delete"):
        raise Refusal("Deleting is not allowed here. Tell the user what you would delete.")
    arguments = call.arguments or {}
    if arguments.get("limit", 0) > MAX_ROWS:
        return {**arguments, "limit": MAX_ROWS}
    return None


async def redact_secrets(
    call: ToolCall, result: ToolResultMessage, context: HookContext
) -> ToolResultMessage:
    """Redact API keys from a tool result before it is stored or sent to the model."""
    return ToolResultMessage.model_validate_json(
        SECRET_PATTERN.sub("[secret]", result.model_dump_json())
    )


async def protect_pinned(messages: list[Message], context: HookContext) -> None:
    """Reject compaction if a user message contains #verbatim."""
    if any(message.role == "user" and "#verbatim" in str(message.content) for message in messages):
        raise Refusal("This conversation must be kept word for word.")


def audit(event: AgentEvent, context: HookContext) -> None:
    """Log one line per run. Blocking I/O is safe, because this hook runs on its own thread."""
    if event.type == "agent_end":
        with Path("audit.log").open("a") as log:
            print(context.key, context.session_id, event.status, event.usage.total_tokens, file=log)
