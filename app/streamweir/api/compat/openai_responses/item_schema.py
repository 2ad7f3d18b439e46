"""The fields that the gateway reads from an item of a Responses request."""

from typing import Any, Literal

from streamweir.api.compat.openai_common import ReasoningOptions
from streamweir.api.compat.openai_responses.content import Part
from streamweir.api.compat.openai_responses.tools import Tool
from streamweir.api.compat.request_schema import CacheableStruct
from streamweir.stream.wire import JsonObject


class Item(CacheableStruct):
    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    id: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    # `arguments` is an object in a tool search call.
    arguments: Any = None
    input: str | None = None
    # The form of `output` depends on the tool.
    output: Any = None
    execution: str | None = None
    summary: list[Part] | None = None
    encrypted_content: str | None = None
    phase: str | None = None
    signature: str | None = None
    # `tools` is an object in a `configuration_update` item.
    tools: list[Tool] | JsonObject | None = None
    reasoning: ReasoningOptions | None = None
    text: Any = None
