"""Examples. The requests work on any gateway, since they name the `demo` provider."""

from collections.abc import Mapping, Sequence
from typing import Any, Final

from streamweir.common.errors import GatewayError, get_error_status
from streamweir.stream import ChunkProjection, StreamChunk, StreamRequest, sessions
from streamweir.stream import agent_events as agent
from streamweir.stream import events as event
from streamweir.stream.messages import (
    AssistantMessage,
    AssistantTurn,
    Citation,
    ProviderToolCall,
    Text,
    Thinking,
    Timing,
    ToolCall,
    Usage,
)
from streamweir.stream.responses import ErrorBody, StreamCreated
from streamweir.stream.wire import JsonObject, WireModel

EXAMPLE_STREAM_ID: Final = "Zk3v9QxT1b7mWc0aYh2LsA"

_URL: Final = f"/v1/stream?id={EXAMPLE_STREAM_ID}&token=q8Jt0sVn4eXr6uBd1yHk7w"
_CHAT_REQUEST: Final = {"model": "demo/echo", "messages": [{"role": "user", "content": "Hello"}]}
_WEATHER_TOOL: Final = {
    "name": "get_weather",
    "description": "Today's weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}},
}

# By body type or, for a body in a vendor's format, by operation id.
EXAMPLE_REQUESTS: Final[Mapping[Any, Mapping[str, JsonObject]]] = {
    StreamRequest: {
        "prompt": {"model": "demo/echo", "prompt": "Say hello in three languages."},
        "tools": {"model": "demo/tools", "prompt": "Oslo", "tools": [_WEATHER_TOOL]},
        "conversation": {
            "model": "demo/echo",
            "systemPrompt": "Answer briefly.",
            "messages": [
                {"role": "user", "content": "Name a river."},
                {"role": "assistant", "content": "The Glomma."},
                {"role": "user", "content": "And another?"},
            ],
            "maxTokens": 200,
        },
    },
    sessions.CreateSession: {"tools": {"model": "demo/tools", "tools": [_WEATHER_TOOL]}},
    sessions.PatchSession: {"instructions": {"systemPrompt": "Answer briefly.", "maxTurns": 10}},
    sessions.PromptRequest: {"prompt": {"prompt": "Oslo"}},
    sessions.ToolResultsRequest: {
        "result": {"results": [{"toolCallId": "call_1", "content": "4 degrees, light rain"}]}
    },
    sessions.CompactRequest: {"instructions": {"instructions": "Keep every file name."}},
    "chatCompletions": {"prompt": _CHAT_REQUEST},
    "responses": {"prompt": {"model": "demo/echo", "input": "Hello"}},
    "messages": {"prompt": {**_CHAT_REQUEST, "max_tokens": 200}},
    "countTokens": {"prompt": _CHAT_REQUEST},
}

_THINKING: Final = Thinking(thinking="I need the forecast.")
_TEXT: Final = Text(text="Let me look.")
_TOOL_CALL: Final = ToolCall(id="call_1", name="get_weather", arguments={"city": "Oslo"})
_SEARCH_CALL: Final = ProviderToolCall(id="search_1", name="webSearch", arguments={"query": "Oslo"})
_MESSAGE: Final = AssistantMessage(
    content=[_THINKING, _TEXT, _TOOL_CALL],
    provider="demo",
    api="anthropic-messages",
    model="tools",
    stop_reason="toolUse",
    usage=Usage(input=42, output=18, total_tokens=60),
    timing=Timing(first_content_ms=310, total_ms=920, attempts=1),
)
_EVENTS: Final[Sequence[event.Event]] = (
    event.Start(id=EXAMPLE_STREAM_ID, model="demo/tools"),
    event.ThinkingStart(content_index=0),
    event.ThinkingDelta(content_index=0, delta=_THINKING.thinking),
    event.ThinkingEnd(content_index=0, block=_THINKING),
    event.TextStart(content_index=1),
    event.TextDelta(content_index=1, delta=_TEXT.text),
    event.TextEnd(content_index=1, block=_TEXT),
    event.ToolCallStart(content_index=2, id=_TOOL_CALL.id, name=_TOOL_CALL.name),
    event.ToolCallDelta(content_index=2, delta='{"city": "Oslo"}'),
    event.ToolCallEnd(content_index=2, block=_TOOL_CALL),
    event.Done(reason="toolUse", message=_MESSAGE),
)
_project_to_chunks: Final = ChunkProjection()

# One response for each frame type.
EXAMPLE_STREAMS: Final[Mapping[Any, Sequence[Any]]] = {
    event.Event: _EVENTS,
    StreamChunk: [chunk for source in _EVENTS for chunk in _project_to_chunks(source)],
    agent.AgentEvent: (
        agent.AgentStart(id=EXAMPLE_STREAM_ID, url=_URL),
        agent.TurnStart(),
        agent.MessageStart(message=AssistantTurn(content=[])),
        *(agent.MessageUpdate.model_validate({"assistantMessageEvent": e}) for e in _EVENTS[1:-1]),
        agent.MessageEnd(message=_MESSAGE),
        agent.TurnEnd(),
        agent.AgentEnd(
            status="requires_action", pending_tool_calls=[_TOOL_CALL], usage=_MESSAGE.usage
        ),
    ),
}

_ERRORS: Final = (
    GatewayError("invalid_request", "`model` is required."),
    GatewayError("authentication", "The key is not one of this gateway's."),
    GatewayError("permission", "This key may not use 'demo/tools'."),
    GatewayError("not_found", "There is no such stream."),
    GatewayError("conflict", "This Idempotency-Key was used with another request."),
    GatewayError("too_large", "`tools` has 2000 items, and the limit is 1024 (limits.tools)."),
    GatewayError("rate_limit", "This key has too many streams open.", retry_after_ms=1000),
    GatewayError("aborted", "The stream was cancelled."),
    GatewayError("upstream_disconnected", "The response was truncated.", provider="demo"),
    GatewayError("unavailable", "The gateway is shutting down.", retry_after_ms=1000),
    GatewayError("timeout", "The provider sent no data within the timeout.", provider="demo"),
)
EXAMPLE_ERRORS: Final = {
    get_error_status(error.info): ErrorBody(error=error.info) for error in _ERRORS
}

# Each value becomes the example in the schema of its type.
EXAMPLE_VALUES: Final[Sequence[WireModel]] = (
    *(value for stream in EXAMPLE_STREAMS.values() for value in stream),
    event.BlockStart(content_index=0, block_type=_SEARCH_CALL.type),
    event.BlockEnd(content_index=0, block=_SEARCH_CALL),
    event.CitationEvent(
        citation=Citation(url="https://example.com/oslo", content_index=2, start=0, end=14)
    ),
    _MESSAGE,
    StreamCreated(id=EXAMPLE_STREAM_ID, url=_URL),
    event.Error(
        reason="error",
        error=EXAMPLE_ERRORS[502].error,
        message=_MESSAGE.model_copy(update={"content": [_THINKING], "stop_reason": "error"}),
    ),
    EXAMPLE_ERRORS[400],
)
