"""Translates the `tools` and `tool_choice` of a Messages request."""

import re
from collections.abc import Mapping
from typing import Any, Final, Literal

from streamweir.api.compat.anthropic_messages.client_tools import CLIENT_TOOLS, define_computer_tool
from streamweir.api.compat.anthropic_messages.vendor_form import TOOL_SEARCH_PREFIX, VendorToolForm
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.request_schema import (
    UNKNOWN_TOOL_MESSAGE,
    CacheableStruct,
    Name,
    RequestStruct,
    build_unsupported_type_error,
    collect_fields,
    require_field,
)
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

_VERSION_SUFFIX: Final = re.compile(r"_\d{8}$")
_TOOL_CHOICES: Final = {"auto": "auto", "none": "none", "any": "required"}
_PROVIDER_TOOL_TYPES: Final[Mapping[str, ProviderToolType]] = {
    "web_search": "webSearch",
    "web_fetch": "webFetch",
    "code_execution": "codeExecution",
}
# The fields that have no native form, so that only Anthropic's own API receives them.
_VENDOR_FIELDS: Final = (
    "input_examples",
    "eager_input_streaming",
    "user_location",
    "max_content_tokens",
    "citations",
    "use_cache",
)
_CLIENT_TOOL_FIELDS: Final = (
    "type",
    "name",
    "max_characters",
    "display_width_px",
    "display_height_px",
    "display_number",
    "enable_zoom",
)


class Tool(CacheableStruct):
    type: str | None = None
    name: Name | None = None
    description: str | None = None
    input_schema: JsonObject | None = None
    strict: bool | None = None
    allowed_callers: Any = None
    defer_loading: Any = None
    eager_input_streaming: Any = None
    input_examples: Any = None
    max_uses: int | None = None
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None
    user_location: Any = None
    max_content_tokens: Any = None
    citations: Any = None
    use_cache: Any = None
    max_characters: int | None = None
    display_width_px: int | None = None
    display_height_px: int | None = None
    display_number: int | None = None
    enable_zoom: bool | None = None


class ToolChoice(RequestStruct):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class ToolParser:
    """Adds tools to the builder, and records what only Anthropic's own API receives."""

    def __init__(self, builder: RequestBuilder) -> None:
        self._builder = builder
        self._provider_tool_types: dict[str, ProviderToolType] = {}
        self._vendor_fields: dict[str, JsonObject] = {}
        self._search_tools: list[JsonObject] = []
        self._references_by_call_id: dict[str, list[str]] = {}

    def parse_tool(self, tool: Tool) -> None:
        builder, name = self._builder, tool.name
        if tool.type in (None, "custom"):
            name = require_field(name, "name")
            builder.add_tool(
                name,
                tool.description,
                tool.input_schema,
                tool.strict,
                deferred=bool(tool.defer_loading),
            )
        else:
            name = self._parse_vendor_tool(tool, tool.type or "")
        builder.add_cache_marker(tool, ("tool", name))
        if tool.allowed_callers and tool.allowed_callers != ["direct"]:
            builder.warn_field_dropped("allowed_callers", "a tool")
        if fields := collect_fields(tool, _VENDOR_FIELDS):
            builder.warn_vendor_fields(fields, "a tool")
            self._add_vendor_fields(name, fields)
        if tool.defer_loading and name in builder.tools:
            self._add_vendor_fields(name, {"defer_loading": True})

    def parse_tool_choice(self, choice: ToolChoice) -> None:
        builder = self._builder
        builder.compat_options.disable_parallel_tool_calls = bool(choice.disable_parallel_tool_use)
        if mode := _TOOL_CHOICES.get(choice.type):
            builder.fields["toolChoice"] = mode
        elif choice.name in self._provider_tool_types and choice.name not in builder.tools:
            builder.require_provider_tool(self._provider_tool_types[choice.name])
        else:
            builder.fields["toolChoice"] = {"name": require_field(choice.name, "tool_choice.name")}

    def mark_tool_added(self, name: str) -> None:
        """A tool that a system message adds is visible without a search."""
        self._builder.mark_tool_loaded(name)
        self._vendor_fields.get(name, {}).pop("defer_loading", None)

    def record_references(self, call_id: str, names: list[str]) -> None:
        """Records a result of the client's own tool search, which consists of tool references."""
        self._references_by_call_id[call_id] = names

    def _parse_vendor_tool(self, tool: Tool, tool_type: str) -> str:
        """Returns the tool's name."""
        builder, family = self._builder, _VERSION_SUFFIX.sub("", tool_type)
        if provider_tool_type := _PROVIDER_TOOL_TYPES.get(family):
            self._provider_tool_types[tool.name or family] = provider_tool_type
            builder.add_provider_tool(
                provider_tool_type,
                max_uses=tool.max_uses,
                allowed_domains=tool.allowed_domains,
                blocked_domains=tool.blocked_domains,
            )
            return family
        if family.startswith(TOOL_SEARCH_PREFIX):
            # A target with deferred tools adds its own tool search.
            self._search_tools.append({"type": tool_type, "name": tool.name or family})
            return family
        definition = CLIENT_TOOLS.get(tool_type) or CLIENT_TOOLS.get(family)
        if family == "computer":
            definition = define_computer_tool(
                tool_type, (tool.display_width_px, tool.display_height_px), bool(tool.enable_zoom)
            )
        if definition is None:
            raise build_unsupported_type_error("A tool", tool_type, UNKNOWN_TOOL_MESSAGE)
        name = require_field(tool.name, "name")
        builder.add_tool(name, *definition, strict=None, deferred=bool(tool.defer_loading))
        self._add_vendor_fields(name, collect_fields(tool, _CLIENT_TOOL_FIELDS))
        return name

    def _add_vendor_fields(self, name: str, fields: JsonObject) -> None:
        self._vendor_fields.setdefault(name, {}).update(fields)

    def build_vendor_form(self) -> VendorToolForm | None:
        if not self._vendor_fields:
            return None
        return VendorToolForm(self._vendor_fields, self._search_tools, self._references_by_call_id)
