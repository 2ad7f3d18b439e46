"""Translates the `tools` and `tool_choice` of a Responses request."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Final, NamedTuple

from msgspec import field

from streamweir.api.compat.openai_common import Grammar, ToolMode, add_custom_tool, restrict_tools
from streamweir.api.compat.openai_responses.client_tools import CLIENT_TOOLS, get_client_tool_name
from streamweir.api.compat.request_builder import RequestBuilder
from streamweir.api.compat.request_schema import (
    NO_FILES_MESSAGE,
    UNKNOWN_TOOL_MESSAGE,
    CacheableStruct,
    Name,
    RequestStruct,
    build_unsupported_error,
    build_unsupported_type_error,
    collect_fields,
    require_field,
)
from streamweir.settings.catalog import ModelRules
from streamweir.stream.request import ProviderToolType
from streamweir.stream.wire import JsonObject

TOOL_SEARCH: Final = "tool_search"
_PROVIDER_TOOL_TYPES: Final[Mapping[str, ProviderToolType]] = {
    "web_search": "webSearch",
    "code_interpreter": "codeExecution",
    "image_generation": "imageGeneration",
}
# The options that have no native form, so that only a Responses provider receives them.
_VENDOR_FIELDS: Final = (
    "external_web_access",
    "search_context_size",
    "search_content_types",
    "image_settings",
    "user_location",
    "action",
    "background",
    "input_fidelity",
    "model",
    "moderation",
    "output_compression",
    "output_format",
    "quality",
    "size",
)


class DeclaredTool(NamedTuple):
    """A tool's name, namespace and type as the client declared them."""

    name: str
    namespace: str | None = None
    type: str = "function"


class _Filters(RequestStruct):
    allowed_domains: list[str] | None = None
    blocked_domains: list[str] | None = None


class Tool(CacheableStruct, kw_only=True):
    # The tools in an `mcp_list_tools` item have no type.
    type: str = ""
    name: Name | None = None
    description: str | None = None
    parameters: dict[str, object] | None = None
    strict: bool | None = None
    execution: str | None = None
    format: Grammar | None = None
    is_async: Any = field(default=None, name="async")
    allowed_callers: Any = None
    defer_loading: Any = None
    output_schema: Any = None
    tools: "list[Tool] | None" = None
    filters: _Filters | None = None
    container: str | JsonObject | None = None
    environment: str | JsonObject | None = None
    display_width: int | None = None
    display_height: int | None = None
    input_image_mask: Any = None
    external_web_access: Any = None
    search_context_size: Any = None
    search_content_types: Any = None
    image_settings: Any = None
    user_location: Any = None
    action: Any = None
    background: Any = None
    input_fidelity: Any = None
    model: Any = None
    moderation: Any = None
    output_compression: Any = None
    output_format: Any = None
    quality: Any = None
    size: Any = None


class ToolChoice(RequestStruct):
    type: str
    name: str | None = None
    namespace: str | None = None
    mode: ToolMode | None = None
    tools: "list[ToolChoice] | None" = None


def flatten_tool_name(name: str, namespace: str | None) -> str:
    # `functions` is the default namespace.
    if not namespace or namespace == "functions":
        return name
    return f"{namespace.removesuffix('__')}__{name}"


def _get_tool_family(tool_type: str) -> str:
    """Maps the preview and dated types of web search to the current one."""
    return "web_search" if tool_type.startswith("web_search") else tool_type


class ToolParser:
    def __init__(self, builder: RequestBuilder) -> None:
        self.declared_tools: dict[str, DeclaredTool] = {}
        self._builder = builder
        self._vendor_fields: dict[str, JsonObject] = {}

    def parse_tool(self, tool: Tool, namespace: str | None = None) -> list[str]:
        """Returns the names sent to the model. A repeated tool replaces its earlier declaration."""
        builder = self._builder
        if tool.type == "namespace":
            return self._parse_namespace(tool)
        if tool.type in ("function", "custom"):
            declaration = DeclaredTool(require_field(tool.name, "name"), namespace, tool.type)
        elif tool.type == TOOL_SEARCH and tool.execution == "client":
            declaration = DeclaredTool(TOOL_SEARCH, type=tool.type)
        else:
            return self._parse_vendor_tool(tool)
        name = flatten_tool_name(declaration.name, declaration.namespace)
        self.declared_tools[name] = declaration
        if tool.type == "custom":
            add_custom_tool(builder, name, tool.description, tool.format)
        else:
            strict = tool.strict if tool.type == "function" else False
            builder.add_tool(name, tool.description, tool.parameters, strict)
        if tool.defer_loading:
            builder.tools[name]["deferred"] = True
        builder.add_cache_marker(tool, ("tool", name))
        if tool.is_async:
            builder.warn_field_dropped("async", "a tool")
        if tool.allowed_callers and tool.allowed_callers != ["direct"]:
            builder.warn_field_dropped("allowed_callers", "a tool")
        if tool.output_schema:
            builder.warn_field_dropped("output_schema", "a tool")
        return [name]

    def parse_tool_choice(self, choice: ToolMode | ToolChoice | None) -> None:
        builder = self._builder
        if not isinstance(choice, ToolChoice):
            builder.fields["toolChoice"] = choice
        elif choice.type == "allowed_tools":
            allowed = choice.tools or ()
            types = {_PROVIDER_TOOL_TYPES.get(_get_tool_family(tool.type)) for tool in allowed}
            for tool_type in builder.provider_tools.keys() - types:
                del builder.provider_tools[tool_type]
            restrict_tools(builder, set(map(_get_chosen_tool_name, allowed)), choice.mode)
        elif provider_tool_type := _PROVIDER_TOOL_TYPES.get(_get_tool_family(choice.type)):
            builder.require_provider_tool(provider_tool_type)
        else:
            builder.fields["toolChoice"] = {"name": _get_chosen_tool_name(choice)}

    def _parse_namespace(self, namespace: Tool) -> list[str]:
        members = namespace.tools or ()
        names = [name for member in members for name in self.parse_tool(member, namespace.name)]
        if namespace.description and names:
            # Only the first member has the namespace's description, which can be long.
            first_tool = self._builder.tools[names[0]]
            note = f"About the tools of the namespace {namespace.name}: {namespace.description}"
            first_tool["description"] = "\n\n".join(filter(None, (first_tool["description"], note)))
        return names

    def _parse_vendor_tool(self, tool: Tool) -> list[str]:
        family = _get_tool_family(tool.type)
        if family in _PROVIDER_TOOL_TYPES:
            self._parse_provider_tool(tool, family)
            return []
        if tool.type == TOOL_SEARCH:
            # A target with deferred tools adds its own tool search.
            return []
        name = get_client_tool_name(tool.type)
        if name is None:
            raise build_unsupported_type_error("A tool", tool.type, UNKNOWN_TOOL_MESSAGE)
        if isinstance(tool.environment, dict) and tool.environment.get("type") != "local":
            raise build_unsupported_error(
                "A shell with a hosted `environment`", "Use `code_interpreter` or a local shell."
            )
        description, parameters = CLIENT_TOOLS[name].definition
        if tool.display_width:
            description += f" The display is {tool.display_width} by {tool.display_height} pixels."
        self.declared_tools[name] = DeclaredTool(name, type=tool.type)
        self._builder.add_tool(name, description, parameters, strict=False)
        return [name]

    def _parse_provider_tool(self, tool: Tool, family: str) -> None:
        builder, filters = self._builder, tool.filters or _Filters()
        if isinstance(tool.container, str) or (tool.container or {}).get("file_ids"):
            raise build_unsupported_error("A `container` id or file id", NO_FILES_MESSAGE)
        if tool.input_image_mask:
            raise build_unsupported_error("`input_image_mask`", "It requires passthrough.")
        builder.add_provider_tool(
            _PROVIDER_TOOL_TYPES[family],
            allowed_domains=filters.allowed_domains,
            blocked_domains=filters.blocked_domains,
        )
        if fields := collect_fields(tool, _VENDOR_FIELDS):
            builder.warn_vendor_fields(fields, "a tool")
            self._vendor_fields[family] = fields
            builder.compat_options.restore_vendor_form = partial(
                _restore_tool_fields, self._vendor_fields
            )


def _restore_tool_fields(
    fields_by_type: dict[str, JsonObject], body: JsonObject, _: ModelRules
) -> None:
    if tools := body.get("tools"):
        body["tools"] = [tool | fields_by_type.get(tool["type"], {}) for tool in tools]


def _get_chosen_tool_name(choice: ToolChoice) -> str:
    if choice.type in ("function", "custom"):
        return flatten_tool_name(require_field(choice.name, "tool_choice.name"), choice.namespace)
    return get_client_tool_name(choice.type) or choice.type
