"""Measures Gemini's protocol, AG-UI and pi's against the native route.

    python -m bench.agent_protocols [--workloads paced agent burst] [--rounds 5] [--scale 1]

The provider has Anthropic's API, except for `gemini-passthrough` and for `native-to-gemini`, which
shows how much of that cost is Gemini's decoder. It fails above `bench.dialects.MAX_RATIO`.
"""

from dataclasses import dataclass, replace

from bench import servers
from bench.dialects import parse_arguments, report_ratios
from bench.load import LoadTarget
from bench.workloads import ASSISTANT_TEXT_BLOCK, TOOL_OUTPUT, Json, Workload, build_request_body

GEMINI_PATH = "/v1beta/models/{model}:streamGenerateContent?alt=sse"


def build_gemini_body(model: str, turn_count: int) -> Json:
    native = build_request_body("native", model, turn_count)
    prompt, *history = native["messages"]
    contents = [{"role": "user", "parts": [{"text": prompt["content"]}]}]
    for turn in history[::2]:
        call = turn["content"][1]
        identity = {"id": call["id"], "name": call["name"]}
        call_part = {"functionCall": identity | {"args": call["arguments"]}}
        result_part = {"functionResponse": identity | {"response": {"output": TOOL_OUTPUT}}}
        contents += [
            {"role": "model", "parts": [{"text": ASSISTANT_TEXT_BLOCK["text"]}, call_part]},
            {"role": "user", "parts": [result_part]},
        ]
    functions = [
        {"parametersJsonSchema": tool.pop("parameters"), **tool} for tool in native.get("tools", ())
    ]
    tools = {"tools": [{"functionDeclarations": functions}]} if functions else {}
    return {"contents": contents, "generationConfig": {"maxOutputTokens": 4096}, **tools}


def build_ag_ui_body(model: str, turn_count: int) -> Json:
    chat = build_request_body("openai", model, turn_count)
    names = {"tool_calls": "toolCalls", "tool_call_id": "toolCallId"}
    messages = [
        {"id": str(index), **{names.get(name, name): value for name, value in message.items()}}
        for index, message in enumerate(chat["messages"])
    ]
    return {
        "threadId": "thread",
        "runId": "run",
        "messages": messages,
        "tools": [tool["function"] for tool in chat.get("tools", ())],
        "forwardedProps": {"model": model, "maxTokens": 4096},
    }


def build_pi_body(model: str, turn_count: int) -> Json:
    native = build_request_body("native", model, turn_count)
    for message in native["messages"]:
        if message["role"] == "toolResult":
            message["content"] = [{"type": "text", "text": message["content"]}]
    provider, _, model_id = model.partition("/")
    return {
        "model": {"provider": provider, "id": model_id},
        "context": {"messages": native["messages"], "tools": native.get("tools", [])},
        # The native request has no cache markers either.
        "options": {"maxTokens": 4096, "cacheRetention": "none"},
    }


BODY_BUILDERS = {"gemini": build_gemini_body, "ag-ui": build_ag_ui_body, "pi": build_pi_body}


@dataclass(frozen=True)
class ProtocolTarget(LoadTarget):
    def build_body(self, model: str, workload: Workload) -> Json:
        return BODY_BUILDERS[self.protocol](model, workload.turn_count)


def main() -> None:
    args = parse_arguments(__doc__)
    with servers.run_upstream() as upstream:
        config = (
            f'[providers.gemini]\nbase_url = "http://127.0.0.1:{upstream.port}"\n'
            'api_key_env = "UPSTREAM_KEY"\n'
        )
        variant = servers.Variant(config=config)
        with servers.run_gateway(args.gateway, variant, upstream.port) as native:
            server, prefix = native.server, native.model_prefix
            targets = {
                "native": native,
                "gemini": ProtocolTarget(server, GEMINI_PATH, "gemini", prefix),
                "native-to-gemini": replace(native, model_prefix="gemini/"),
                "gemini-passthrough": ProtocolTarget(server, GEMINI_PATH, "gemini", "gemini/"),
                "ag-ui": ProtocolTarget(server, "/v1/ag-ui", "ag-ui", prefix),
                "pi": ProtocolTarget(server, "/api/stream", "pi", prefix),
            }
            report_ratios(targets, args)


if __name__ == "__main__":
    main()
