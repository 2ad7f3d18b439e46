"""The `tools` and `container` of a Messages request, and the references to them in its history."""

from datetime import UTC, datetime, timedelta
from typing import Any, Final

from streamweir.common.json_objects import omit_empty_fields
from streamweir.providers.adapters.anthropic_messages.blocks import CONTAINER_TYPE, create_signer
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.providers.provider import Provider
from streamweir.stream.request import ProviderTool
from streamweir.stream.wire import JsonObject

_TOOL_SEARCH: Final = {"type": "tool_search_tool_bm25_20251119", "name": "tool_search_tool_bm25"}
# Without `allowed_callers`, these filter their results in code and return them uncited.
_TOOLS: Final[dict[str, JsonObject]] = {
    "webSearch": {
        "type": "web_search_20260318",
        "name": "web_search",
        "allowed_callers": ["direct"],
    },
    "webFetch": {"type": "web_fetch_20260318", "name": "web_fetch", "allowed_callers": ["direct"]},
    "codeExecution": {"type": "code_execution_20260521", "name": "code_execution"},
}
_VERTEX_WEB_SEARCH: Final = {"type": "web_search_20250305", "name": "web_search"}
RESERVED_TOOL_NAMES: Final = frozenset(
    {tool["name"] for tool in (_TOOL_SEARCH, *_TOOLS.values())}
    | {"bash_code_execution", "text_editor_code_execution"}
)
_CONTAINER_EXPIRY_MARGIN: Final = timedelta(minutes=1)


def is_vertex(provider: Provider) -> bool:
    return bool(provider.signer) and provider.host.price_provider_id == "google"


def build_tools(plan: RequestPlan) -> list[JsonObject]:
    """The client's tools come last, so that a cache marker on the last one covers all."""
    tools: list[JsonObject] = [dict(_TOOL_SEARCH)] if plan.deferred_tools else []
    for tool in list(plan.provider_tools.values()):
        if tool.allowed_domains and tool.blocked_domains:
            plan.reject_provider_tool(
                tool.type, "cannot enforce both `allowedDomains` and `blockedDomains`"
            )
        elif tool.type in _TOOLS:
            tools.append(_encode_provider_tool(tool, plan))
    return tools + plan.build_tool_declarations("input_schema")


def find_container_id(plan: RequestPlan) -> str | None:
    """The container of the target's latest response that has one, unless it has expired."""
    for message in reversed(plan.request.messages or ()):
        if (
            message.role != "assistant"
            or isinstance(message.content, str)
            or not plan.history.is_from_target(message)
        ):
            continue
        for block in reversed(message.content):
            if block.type == "providerData" and block.name == CONTAINER_TYPE:
                value = create_signer(plan.target.provider).decode(block.signature) or {}
                is_usable = value.get("type") == CONTAINER_TYPE and not _has_expired(
                    value.get("expires_at")
                )
                return value.get("id") if is_usable else None
    return None


def _has_expired(expires_at: Any) -> bool:
    try:
        return datetime.fromisoformat(expires_at) < datetime.now(UTC) + _CONTAINER_EXPIRY_MARGIN
    except (TypeError, ValueError):
        return False


def _encode_provider_tool(tool: ProviderTool, plan: RequestPlan) -> JsonObject:
    is_legacy = tool.type == "webSearch" and is_vertex(plan.target.provider)
    definition = _VERTEX_WEB_SEARCH if is_legacy else _TOOLS[tool.type]
    return definition | omit_empty_fields(
        max_uses=tool.max_uses,
        allowed_domains=tool.allowed_domains,
        blocked_domains=tool.blocked_domains,
    )
