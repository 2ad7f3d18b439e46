"""Finds the provider tools that a request lets the provider run.

It reads the outgoing body, so the result also covers `providerOptions` and passthrough requests.
"""

import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from streamweir.providers.adapters import ProviderAdapter
from streamweir.providers.adapters.registry import ADAPTERS
from streamweir.providers.models.model_tools import find_model_tools
from streamweir.providers.provider import Target
from streamweir.providers.token_counts import parse_count, parse_object, parse_objects

# Each matches the start of a tool's type or field name, in lowercase and without underscores.
# They are not per API, because a compatible host may accept another vendor's tools.
_TOOL_PATTERNS: Final = {
    "webSearch": re.compile(
        r"(web|google|enterpriseweb|exaai|parallelai|browser|x|live)search|googlemaps|novagrounding"
    ),
    "webFetch": re.compile(r"webfetch|urlcontext|webextractor|visitwebsite"),
    "codeExecution": re.compile(r"codeexecution|(nova)?codeinterpreter"),
    "imageGeneration": re.compile(r"imagegeneration"),
    "file_search": re.compile(r"filesearch"),
}
_SEARCH_FIELDS: Final = ("web_search_options", "search_parameters", "enable_search")


def find_requested_tools(target: Target, body: Mapping[str, Any]) -> dict[str, int | None]:
    """Returns each tool's name, and the limit on its uses if the body has one."""
    shared_limit = parse_count(body.get("max_tool_calls")) or None
    limits: dict[str, int | None] = dict.fromkeys(find_model_tools(target), shared_limit)
    for name, options in _iter_body_tools(ADAPTERS[target.provider.api], body):
        parameters = parse_object(options.get("parameters")) or options
        limit = parse_count(parameters.get("max_uses")) or shared_limit
        previous_limit = limits.get(name, 0)
        limits[name] = None if limit is None or previous_limit is None else limit + previous_limit
    return limits


def _iter_body_tools(
    adapter: ProviderAdapter, body: Mapping[str, Any]
) -> Iterator[tuple[str, dict[str, Any]]]:
    for tool in adapter.list_provider_tools(body):
        fields = (field for field, value in tool.items() if value is not None)
        for name in filter(None, set(map(_match_tool_name, (tool.get("type"), *fields)))):
            yield name, tool
    # Compatible hosts accept these extensions on more than one API.
    has_web_plugin = any(plugin.get("id") == "web" for plugin in parse_objects(body.get("plugins")))
    if has_web_plugin or any(body.get(field) not in (None, False) for field in _SEARCH_FIELDS):
        yield "webSearch", {}
    if any(str(modality).lower() == "image" for modality in adapter.list_output_modalities(body)):
        yield "imageGeneration", {}


def _match_tool_name(identifier: Any) -> str | None:
    if type(identifier) is not str:
        return None
    # OpenRouter prefixes its tool types.
    identifier = identifier.rpartition(":")[2].lower().replace("_", "")
    return next((name for name, form in _TOOL_PATTERNS.items() if form.match(identifier)), None)
