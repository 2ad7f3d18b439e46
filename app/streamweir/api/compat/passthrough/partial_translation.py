"""Extracts what a hook can inspect from a body that translation rejects."""

from collections.abc import Callable, Iterator
from typing import Any, Final

from streamweir.api.compat.passthrough.rules import PassthroughRules
from streamweir.common.errors import GatewayError
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.stream.wire import JsonObject

_TEXT_FIELDS: Final = frozenset({"text", "content", "output", "parts", "source", "input"})


def translate_options(
    body: JsonObject,
    model: str,
    rules: PassthroughRules,
    translate_body: Callable[[JsonObject], CompatRequest],
) -> CompatRequest:
    """Translates `body` without its conversation, and without each field and tool that fails."""
    fields = {rules.conversation_field: rules.placeholder_conversation}
    if rules.model_field:
        fields[rules.model_field] = model

    def can_translate(added_fields: JsonObject) -> bool:
        try:
            translate_body(fields | added_fields)
        except GatewayError:
            return False
        return True

    # Tools come first, since a tool choice refers to them.
    tools = body["tools"] if type(body.get("tools")) is list else [body.get("tools")]
    tools = [tool for tool in tools if tool and can_translate({"tools": [tool]})]
    if tools and can_translate({"tools": tools}):
        fields["tools"] = tools
    for name, value in body.items():
        if name in rules.access.fields and name not in fields and can_translate({name: value}):
            fields[name] = value
    return translate_body(fields)


def build_text_messages(body: JsonObject, rules: PassthroughRules) -> list[JsonObject]:
    """Returns native messages with the text of a body that the translation rejects."""
    conversation = body.get(rules.conversation_field)
    messages = [
        {"role": "system", "content": text}
        for text in _iterate_text(body.get(rules.system_field))
        if not text.startswith(rules.volatile_prefixes)
    ]
    for item in conversation if type(conversation) is list else [conversation]:
        is_assistant = type(item) is dict and item.get("role") in ("assistant", "model")
        role = "assistant" if is_assistant else "user"
        messages.append({"role": role, "content": "\n".join(_iterate_text(item))})
    return [message for message in messages if message["content"]] or [
        {"role": "user", "content": ""}
    ]


def _iterate_text(value: Any) -> Iterator[str]:
    if type(value) is str:
        yield value
    elif type(value) is list:
        for item in value:
            yield from _iterate_text(item)
    elif type(value) is dict:
        for name, item in value.items():
            if name in _TEXT_FIELDS or (name == "data" and value.get("type") == "text"):
                yield from _iterate_text(item)
