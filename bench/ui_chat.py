"""Measures `useChat`'s route against the native route.

    python -m bench.ui_chat [--workloads paced agent burst] [--rounds 5] [--scale 1]

Each chat request has its own chat id, so each stores its stream. The method and the limit are those
of `bench.dialects`.
"""

from dataclasses import replace

from bench import servers
from bench.dialects import parse_arguments, report_ratios
from bench.workloads import ASSISTANT_TEXT_BLOCK, HISTORY_BUILDERS, TOOL_OUTPUT, TOOL_SCHEMA, Json


def build_ui_history(
    tool_calls: dict[str, Json], tools: list[Json]
) -> tuple[list[Json], list[Json], Json]:
    """`useChat` keeps all the steps of a tool loop in one message, which the response continues."""
    parts = []
    for call_id, arguments in tool_calls.items():
        call = {"type": "tool-tool_1", "toolCallId": call_id, "input": arguments}
        result = {"state": "output-available", "output": TOOL_OUTPUT}
        parts += [{"type": "step-start"}, ASSISTANT_TEXT_BLOCK, call | result]
    messages = [{"id": "1", "role": "user", "parts": [{"type": "text", "text": "Say something."}]}]
    if parts:
        messages.append({"id": "2", "role": "assistant", "parts": parts})
    definitions = [{**tool, "parameters": TOOL_SCHEMA} for tool in tools]
    return [], definitions, {"messages": messages, "maxTokens": 4096, "trigger": "submit-message"}


def main() -> None:
    args = parse_arguments(__doc__)
    HISTORY_BUILDERS["ui"] = build_ui_history
    with (
        servers.run_upstream() as upstream,
        servers.run_gateway(args.gateway, servers.Variant(), upstream.port) as native,
    ):
        # Without an `id` in the body, the gateway generates one.
        chat = replace(native, path="/v1/ui/chat", protocol="ui")
        report_ratios({"native": native, "useChat": chat}, args)


if __name__ == "__main__":
    main()
