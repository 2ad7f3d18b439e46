"""Times `Translator.prepare` for each API, from a one-line request to 10,000 messages.

Run it with `python bench/history.py`. Each result is the best of 15 rounds, in microseconds of CPU.
"""

import gc
import time
import timeit
from functools import partial

from streamweir.providers.encoding.translator import Translator
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.provider import Provider, Target
from streamweir.settings import Settings
from streamweir.stream import StreamRequest

SIZES = (0, 100, 200, 1000, 10_000)
MODELS = (
    "anthropic/claude-sonnet-5-6",
    "openai/gpt-6-sol",
    "gemini/gemini-3.8-flash",
    "openrouter/qwen/qwen3.8-27b",
)


def build_agent_request(size: int) -> StreamRequest:
    """A prompt and `size` messages of a coding agent's tool use, with its 20 tools."""
    field = {"type": "string", "description": "What this field is for. " * 3}
    schema = {"type": "object", "properties": dict.fromkeys(("path", "old", "new", "note"), field)}
    tools = [
        {"name": f"tool_{index}", "description": "Does one thing. " * 10, "parameters": schema}
        for index in range(20 if size else 0)
    ]
    messages: list[dict[str, object]] = [{"role": "user", "content": "Say something."}]
    for index in range(size // 2):
        call_id, arguments = f"call_{index}", {"path": f"src/{index}.py"}
        call = {"type": "toolCall", "id": call_id, "name": "tool_1", "arguments": arguments}
        messages += [
            {"role": "assistant", "content": [{"type": "text", "text": "Reading it."}, call]},
            {"role": "toolResult", "toolCallId": call_id, "content": "x = f(x, 'y')\n" * 250},
        ]
    return StreamRequest.model_validate(
        {"model": "any/model", "messages": messages, "tools": tools, "maxTokens": 4096}
    )


def main() -> None:
    translator = Translator(Settings())
    print(f"{'messages':22}" + "".join(f"{size or 1:>10,}" for size in SIZES))
    for name, _, model in (model_id.partition("/") for model_id in MODELS):
        host = HOSTS[name]
        target = Target(Provider(name, host.api, "http://127.0.0.1", host), model)
        row = f"{host.api:22}"
        for size in SIZES:
            prepare = partial(translator.prepare, build_agent_request(size), target)
            call_count = max(5000 // (size + 5), 1)
            best = min(
                timeit.repeat(prepare, gc.enable, time.process_time, repeat=15, number=call_count)
            )
            row += f"{best / call_count * 1e6:>10,.0f}"
        print(row)


if __name__ == "__main__":
    main()
