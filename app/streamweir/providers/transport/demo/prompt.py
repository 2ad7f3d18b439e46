"""Reads the request of a demo model."""

import re
from collections.abc import Mapping
from typing import Any, Final

from streamweir.stream.wire import JsonObject

# The limit for all string arguments of a call together. Each one is a copy of the prompt.
_MAX_ARGUMENT_CHARACTERS: Final = 100_000
_REMINDER_PATTERN: Final = re.compile(r"<system-reminder>.*</system-reminder>", re.DOTALL)
_SAMPLE_VALUES: Final[Mapping[str, Any]] = {
    "integer": 1,
    "number": 1,
    "boolean": True,
    "array": [],
    "object": {},
    "null": None,
}

DemoRequestBody = Mapping[str, Any]


def find_client_tool(body: DemoRequestBody) -> JsonObject | None:
    """Returns the first tool that the client runs, unless `tool_choice` forbids calls."""
    if body.get("tool_choice", {}).get("type") == "none":
        return None
    return next((tool for tool in body.get("tools", ()) if "input_schema" in tool), None)


def ends_with_tool_result(body: DemoRequestBody) -> bool:
    content = _select_current_content(body["messages"][-1]["content"])
    return isinstance(content, list) and content[0]["type"] == "tool_result"


def select_echo_text(user_text: str) -> str:
    """Returns only the reminder if there is one, since the prompt would violate the rule again."""
    _, tag, reminder = user_text.rpartition("<system-reminder>")
    if not (tag and reminder.endswith("</system-reminder>")):
        return user_text
    return f"I have been reminded: {reminder.removesuffix('</system-reminder>').strip()}"


def get_last_user_text(body: DemoRequestBody) -> str:
    last_message = next(
        (message for message in reversed(body["messages"]) if message["role"] == "user"), None
    )
    return extract_text(_select_current_content(last_message["content"])) if last_message else ""


def _select_current_content(content: str | list[JsonObject]) -> str | list[JsonObject]:
    """Returns the blocks that follow the last reminder, or all of `content` if there are none.

    A blocked prompt has no response, so it is merged with its reminder and the next prompt.
    Repeating it would trigger the rule in every later turn.
    """
    if isinstance(content, str):
        return content
    reminder_indexes = [
        index
        for index, block in enumerate(content[:-1])
        if _REMINDER_PATTERN.fullmatch(block.get("text", ""))
    ]
    return content[reminder_indexes[-1] + 1 :] if reminder_indexes else content


def extract_text(content: str | list[JsonObject]) -> str:
    if isinstance(content, str):
        return content
    texts = (
        extract_text(block.get("content", ""))
        if block["type"] == "tool_result"
        else block.get("text")
        for block in content
    )
    return "\n".join(filter(None, texts))


def build_sample_arguments(schema: JsonObject, text: str) -> JsonObject:
    """Uses `text` for each string property, and a sample value for each other property."""
    properties = schema.get("properties")
    if not properties or not isinstance(properties, dict):
        return {}
    text = text[: _MAX_ARGUMENT_CHARACTERS // len(properties)]
    return {
        name: _build_sample_value(field if isinstance(field, dict) else {}, text)
        for name, field in properties.items()
    }


def _build_sample_value(schema: JsonObject, text: str) -> Any:
    choices = schema.get("enum")
    if isinstance(choices, list) and choices:
        return choices[0]
    return schema.get("default", _SAMPLE_VALUES.get(str(schema.get("type")), text))
