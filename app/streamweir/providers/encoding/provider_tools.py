"""Selects the `providerTools` and the deferred tools of a request that a target can serve."""

from collections.abc import Collection, Iterator

from streamweir.providers.encoding.history import NormalizedHistory
from streamweir.settings.catalog import ModelRules
from streamweir.stream import NamedTool, StreamRequest
from streamweir.stream.request import ProviderTool


def find_rejection_reason(tool: ProviderTool, rules: ModelRules, has_functions: bool) -> str | None:
    """The result continues a sentence whose subject is the model."""
    if tool.type not in rules.provider_tools:
        return "has no such tool"
    if has_functions and not rules.mixes_tools:
        return "cannot combine it with `tools`"
    domain_lists = {"allowedDomains": tool.allowed_domains, "blockedDomains": tool.blocked_domains}
    for option, domains in domain_lists.items():
        if domains and option not in rules.provider_tool_options:
            return f"cannot enforce `{option}`"
    return None


def select_deferred_tools(request: StreamRequest, history: NormalizedHistory) -> Collection[str]:
    """Omits a tool that is forced or that another model called, since no search has loaded it."""
    names = {tool.name for tool in request.tools or () if tool.deferred}
    if names:
        names.difference_update(_iter_foreign_call_names(request, history))
        if isinstance(request.tool_choice, NamedTool):
            names.discard(request.tool_choice.name)
    return names


def _iter_foreign_call_names(request: StreamRequest, history: NormalizedHistory) -> Iterator[str]:
    for message in request.messages or ():
        if (
            message.role == "assistant"
            and not isinstance(message.content, str)
            and not history.is_from_target(message)
        ):
            yield from (block.name for block in message.content if block.type == "toolCall")
