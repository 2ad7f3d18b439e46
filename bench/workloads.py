"""The workloads, and their request bodies in each inbound protocol."""

import json
from typing import Any, NamedTuple

Json = dict[str, Any]


class Workload(NamedTuple):
    unit: str  # the reported measurement: a key in the result of `load.measure_run`
    concurrency: int
    stream_count: int
    delta_count: int
    interval_ms: int = 0
    turn_count: int = 0
    kind: str = "text"

    @property
    def upstream_model(self) -> str:
        """The model name for which the upstream returns this workload's response."""
        return f"{self.kind}-{self.delta_count}-{self.interval_ms}"

    def scale_by(self, factor: float) -> "Workload":
        streams = max(1, round(self.stream_count * factor))
        # Paced streams are all open at once.
        concurrency = streams if self.interval_ms else self.concurrency
        return self._replace(stream_count=streams, concurrency=concurrency)

    def build_warm_up(self) -> "Workload":
        return self._replace(concurrency=4, stream_count=20, delta_count=10, interval_ms=0)


WORKLOADS = {
    # Interactive chat: 50 deltas a second.
    "paced": Workload("CPU µs a delta", 400, 400, 250, interval_ms=20),
    "short": Workload("CPU ms a request", 16, 800, 10),
    # 400 KB of tool history, and 20 tools.
    "agent": Workload("CPU ms a request", 4, 100, 10, turn_count=100),
    # A very fast model.
    "burst": Workload("CPU µs a delta", 4, 20, 2000),
    # A file written through a tool call.
    "tool": Workload("CPU µs a delta", 4, 8, 5000, kind="tool"),
    "single": Workload("ms to first token", 1, 300, 1),
    "held": Workload("KB a stream", 2000, 2000, 8, interval_ms=1000),
}

FIELD_SCHEMA = {"type": "string", "description": "What this field is for. " * 3}
TOOL_SCHEMA = {
    "type": "object",
    "required": ["path"],
    "properties": dict.fromkeys(("path", "old", "new", "note"), FIELD_SCHEMA),
}
ASSISTANT_TEXT_BLOCK = {"type": "text", "text": "Reading it."}
TOOL_OUTPUT = "x = compute(x, 'quoted')\n" * 150


def build_native_history(
    tool_calls: dict[str, Json], tools: list[Json]
) -> tuple[list[Json], list[Json], Json]:
    history = []
    for call_id, arguments in tool_calls.items():
        call = {"type": "toolCall", "id": call_id, "name": "tool_1", "arguments": arguments}
        history += [
            {"role": "assistant", "content": [ASSISTANT_TEXT_BLOCK, call]},
            {
                "role": "toolResult",
                "toolCallId": call_id,
                "toolName": "tool_1",
                "content": TOOL_OUTPUT,
            },
        ]
    return history, [{**tool, "parameters": TOOL_SCHEMA} for tool in tools], {"maxTokens": 4096}


def build_chat_history(
    tool_calls: dict[str, Json], tools: list[Json]
) -> tuple[list[Json], list[Json], Json]:
    history = []
    for call_id, arguments in tool_calls.items():
        function = {"name": "tool_1", "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        history += [
            {"role": "assistant", "content": ASSISTANT_TEXT_BLOCK["text"], "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": TOOL_OUTPUT},
        ]
    functions = [
        {"type": "function", "function": {**tool, "parameters": TOOL_SCHEMA}} for tool in tools
    ]
    return history, functions, {"max_tokens": 4096, "stream": True}


def build_messages_history(
    tool_calls: dict[str, Json], tools: list[Json]
) -> tuple[list[Json], list[Json], Json]:
    history = []
    for call_id, arguments in tool_calls.items():
        call = {"type": "tool_use", "id": call_id, "name": "tool_1", "input": arguments}
        result = {"type": "tool_result", "tool_use_id": call_id, "content": TOOL_OUTPUT}
        history += [
            {"role": "assistant", "content": [ASSISTANT_TEXT_BLOCK, call]},
            {"role": "user", "content": [result]},
        ]
    definitions = [{**tool, "input_schema": TOOL_SCHEMA} for tool in tools]
    return history, definitions, {"max_tokens": 4096, "stream": True}


# Each returns the history, the tools and the other fields of a request.
HISTORY_BUILDERS = {
    "native": build_native_history,
    "openai": build_chat_history,
    "anthropic": build_messages_history,
}


def build_request_body(protocol: str, model: str, turn_count: int) -> Json:
    tool_calls = {f"call_{n}": {"path": f"src/{n}.py"} for n in range(turn_count)}
    tool_definitions = [
        {"name": f"tool_{n}", "description": "Does one thing well. " * 10}
        for n in range(20 if turn_count else 0)
    ]
    history, tools, fields = HISTORY_BUILDERS[protocol](tool_calls, tool_definitions)
    messages = [{"role": "user", "content": "Say something."}, *history]
    return {"model": model, "messages": messages, **fields, **({"tools": tools} if tools else {})}
