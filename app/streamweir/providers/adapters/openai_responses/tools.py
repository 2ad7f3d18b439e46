"""The `tools` of a Responses request, and the fields that its provider tools need."""

from typing import Final

from streamweir.common.json_objects import omit_empty_fields
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

# The API omits these parts of an item unless the request includes them.
_INCLUDED_OUTPUTS: Final = {
    "webSearch": "web_search_call.action.sources",
    "codeExecution": "code_interpreter_call.outputs",
}


def add_tools(body: JsonObject, plan: RequestPlan) -> None:
    tools = _build_functions(plan)
    if plan.deferred_tools:
        tools.append({"type": "tool_search"})
    if plan.provider_tools:
        _check_web_fetch(plan)
        tools += _build_provider_tools(plan)
        _add_call_limit(body, plan)
        if outputs := list(filter(None, map(_INCLUDED_OUTPUTS.get, plan.provider_tools))):
            body["include"] = outputs
    if tools:
        body["tools"] = tools


def _build_functions(plan: RequestPlan) -> list[JsonObject]:
    # Without `strict`, the API uses strict mode wherever the schema allows it.
    tools = [
        {"type": "function", "strict": False, **tool}
        for tool in plan.build_tool_declarations("parameters")
    ]
    if plan.use_provider_strict_default:
        for tool, requested_tool in zip(tools, plan.request.tools or (), strict=True):
            if requested_tool.strict is None:
                del tool["strict"]
    return tools


def _check_web_fetch(plan: RequestPlan) -> None:
    """Opening a page is an action of `web_search`, which also runs billed searches."""
    search, fetch = plan.provider_tools.get("webSearch"), plan.provider_tools.get("webFetch")
    if fetch is None:
        return
    if search is None:
        plan.reject_provider_tool("webFetch", "opens pages only as a part of `webSearch`")
    elif fetch.allowed_domains and set(fetch.allowed_domains) != set(search.allowed_domains or ()):
        # Dropping `webFetch` alone would leave pages open to `web_search` without the list.
        for tool_type in ("webFetch", "webSearch"):
            plan.reject_provider_tool(
                tool_type, "needs the same `allowedDomains` for `webSearch` and `webFetch`"
            )


def _build_provider_tools(plan: RequestPlan) -> list[JsonObject]:
    tools: list[JsonObject] = []
    if search := plan.provider_tools.get("webSearch"):
        filters = omit_empty_fields(
            allowed_domains=search.allowed_domains, blocked_domains=search.blocked_domains
        )
        tools.append(omit_empty_fields(type="web_search", filters=filters))
    if "codeExecution" in plan.provider_tools:
        tools.append({"type": "code_interpreter", "container": {"type": "auto"}})
    if "imageGeneration" in plan.provider_tools:
        tools.append({"type": "image_generation"})
    return tools


def _add_call_limit(body: JsonObject, plan: RequestPlan) -> None:
    limits = [tool.max_uses for tool in plan.provider_tools.values() if tool.max_uses]
    if not limits or "maxUses" not in plan.rules.provider_tool_options:
        return
    body["max_tool_calls"] = min(limits)
    if len(plan.provider_tools) > 1 or plan.deferred_tools:
        plan.add_warning(
            f"`maxUses` limits all provider tools to {min(limits)} calls together",
            "has no limit for a single tool",
        )
