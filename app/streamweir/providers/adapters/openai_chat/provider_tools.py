"""Encodes `providerTools` in the dialects of the Chat Completions hosts."""

from typing import Final

from streamweir.common.json_objects import omit_empty_fields
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.providers.models.catalog import find_model_vendor
from streamweir.providers.models.model_tools import find_model_tools
from streamweir.stream.request import ProviderTool
from streamweir.stream.wire import JsonObject

# OpenRouter's tool types, and the name of each one's list of blocked domains.
_SERVER_TOOLS: Final = {
    "webSearch": ("openrouter:web_search", "excluded_domains"),
    "webFetch": ("openrouter:web_fetch", "blocked_domains"),
    "imageGeneration": ("openrouter:image_generation", ""),
}


def build_provider_tool_fields(plan: RequestPlan) -> JsonObject:
    """Returns the body fields. A `tools` list in them is added to the request's functions."""
    if plan.chat.provider_tools == "server_tools":
        return _build_server_tool_fields(plan)
    if plan.chat.provider_tools != "web_search_options":
        # These hosts have no tools to declare: some of their models run tools by default.
        model_tools = find_model_tools(plan.target)
        for tool_type, tool in list(plan.provider_tools.items()):
            if tool_type not in model_tools:
                plan.reject_provider_tool(tool_type, "has no such tool")
            elif tool_type == "webFetch" and (tool.allowed_domains or tool.blocked_domains):
                plan.reject_provider_tool(tool_type, "cannot limit it to domains")
    if (search := plan.provider_tools.get("webSearch")) is None:
        return {}
    match plan.chat.provider_tools:
        case "search_domain_filter":
            return _build_domain_filter(search, plan)
        case "search_settings":
            domains = omit_empty_fields(
                include_domains=search.allowed_domains, exclude_domains=search.blocked_domains
            )
            return omit_empty_fields(search_settings=domains)
        case _:
            return {} if plan.tool_choice == "none" else {"web_search_options": {}}


def _build_server_tool_fields(plan: RequestPlan) -> JsonObject:
    for tool_type in plan.provider_tools.keys() - _SERVER_TOOLS.keys():
        plan.reject_provider_tool(tool_type, "has no such tool")
    fields: JsonObject = {}
    for tool in () if plan.tool_choice == "none" else plan.provider_tools.values():
        if tool.type == "imageGeneration" and _may_output_images(plan):
            fields["modalities"] = ["image", "text"]
            continue
        host_type, blocked_field = _SERVER_TOOLS[tool.type]
        parameters = omit_empty_fields(max_uses=tool.max_uses, allowed_domains=tool.allowed_domains)
        if tool.blocked_domains:
            parameters[blocked_field] = tool.blocked_domains
        fields.setdefault("tools", []).append(
            omit_empty_fields(type=host_type, parameters=parameters)
        )
    return fields


def _may_output_images(plan: RequestPlan) -> bool:
    """A known text model calls the host's image tool instead."""
    is_image_model = "imageGeneration" in find_model_tools(plan.target)
    return is_image_model or find_model_vendor(plan.target.model) is None


def _build_domain_filter(search: ProviderTool, plan: RequestPlan) -> JsonObject:
    if plan.tool_choice == "none":
        return {"disable_search": True}
    if search.allowed_domains and search.blocked_domains:
        # The model would search even without the tool, so it cannot be dropped.
        raise plan.build_unsupported_error(
            "providerTools: webSearch",
            "cannot enforce both `allowedDomains` and `blockedDomains`",
            "Remove one of them",
        )
    blocked_entries = [f"-{domain}" for domain in search.blocked_domains or ()]
    return omit_empty_fields(search_domain_filter=search.allowed_domains or blocked_entries)
