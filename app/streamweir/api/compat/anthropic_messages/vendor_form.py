"""Restores the exact form of a client's tools in a translated body for Anthropic's own API."""

from dataclasses import dataclass
from typing import Final

from streamweir.settings.catalog import ModelRules
from streamweir.stream.wire import JsonObject

TOOL_SEARCH_PREFIX: Final = "tool_search_tool_"


@dataclass(frozen=True, slots=True)
class VendorToolForm:
    # A definition with a `type` replaces the translated one, and any other extends it.
    fields_by_name: dict[str, JsonObject]
    search_tools: list[JsonObject]
    references_by_call_id: dict[str, list[str]]

    def __call__(self, body: JsonObject, rules: ModelRules) -> None:
        tools = [
            self._restore_tool(tool, rules)
            for tool in body.get("tools", ())
            if not tool.get("type", "").startswith(TOOL_SEARCH_PREFIX)
        ]
        search_tools = self.search_tools if rules.tool_search else []
        # The API requires one tool that is not deferred, so the gateway's tool search then stays.
        if all(tool.get("defer_loading") for tool in tools) and not (search_tools and tools):
            return
        body["tools"] = [*search_tools, *tools]
        if self.references_by_call_id and rules.tool_search:
            names = {tool.get("name") for tool in tools}
            body["messages"] = [self._restore_references(item, names) for item in body["messages"]]

    def _restore_tool(self, tool: JsonObject, rules: ModelRules) -> JsonObject:
        fields = self.fields_by_name.get(tool.get("name", ""), {})
        restored = dict(fields) if "type" in fields else tool | fields
        if not rules.tool_search:
            restored.pop("defer_loading", None)
        if restored.get("defer_loading"):
            # The API rejects a cache marker on a deferred tool.
            restored.pop("cache_control", None)
        elif "cache_control" in tool:
            restored["cache_control"] = tool["cache_control"]
        return restored

    def _restore_references(self, message: JsonObject, tool_names: set[str | None]) -> JsonObject:
        if message["role"] != "user" or isinstance(message["content"], str):
            return message
        content = []
        for block in message["content"]:
            names = self.references_by_call_id.get(block.get("tool_use_id"), ())
            references = [
                {"type": "tool_reference", "tool_name": name}
                for name in names
                if name in tool_names
            ]
            content.append(block | {"content": references} if references else block)
        return message | {"content": content}
