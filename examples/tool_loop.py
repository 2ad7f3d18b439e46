"""A tool loop with client-side message history.    python tool_loop.py [MODEL] [PROMPT]"""

import sys

from streamweir.client import Client
from streamweir.stream import Message, ToolCall, ToolResultMessage, UserMessage

MODEL = sys.argv[1] if len(sys.argv) > 1 else "demo/tools"
PROMPT = sys.argv[2] if len(sys.argv) > 2 else "How many words are in this question?"
MAX_TURNS = 10


def count_words(text: str) -> int:
    """Counts the words in a text."""
    return len(text.split())


TOOLS = {"count_words": count_words}


def execute_tool_call(call: ToolCall) -> ToolResultMessage:
    try:
        result = str(TOOLS[call.name](**call.arguments or {}))
    except Exception as error:
        # The tool name or arguments may be invalid. An error result lets the model retry.
        return ToolResultMessage(tool_call_id=call.id, content=repr(error), is_error=True)
    return ToolResultMessage(tool_call_id=call.id, content=result)


messages: list[Message] = [UserMessage(content=PROMPT)]
with Client() as client:
    for _ in range(MAX_TURNS):
        message = client.complete(MODEL, messages=messages, tools=TOOLS.values())
        # Append it unmodified, including signatures. The next turn can use any provider.
        messages.append(message)
        if message.stop_reason != "toolUse":
            print([block.text for block in message.content if block.type == "text"])
            break
        # With `recovery`, a call that was cut has no arguments, and its replacement follows it.
        messages += [
            execute_tool_call(block)
            for block in message.content
            if block.type == "toolCall" and block.arguments is not None
        ]
    else:
        sys.exit(f"No final response after {MAX_TURNS} turns.")
