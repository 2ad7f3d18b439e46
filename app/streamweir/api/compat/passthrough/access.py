"""Applies a key's `allow_provider_state` and `provider_tools` to a forwarded body."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Final

from streamweir.api.compat.passthrough.outbound_request import OutboundRequest
from streamweir.common.errors import GatewayError
from streamweir.gateway.keys import KeyRegistry
from streamweir.gateway.state_grant import build_grant_error
from streamweir.providers.encoding.option_allowlist import OptionAllowlist
from streamweir.providers.models.model_tools import find_model_tools
from streamweir.providers.provider import Target
from streamweir.providers.requested_tools import find_requested_tools
from streamweir.providers.token_counts import parse_label, parse_object, parse_objects
from streamweir.stream.wire import JsonObject

# Returns True if a field's value needs `allow_provider_state`.
GrantCheck = Callable[[Any], bool]

_TOOL_VERSION: Final = re.compile(r"_(\d{8}|\d{4}_\d\d_\d\d)$")
_MAX_FIELDS_IN_WARNING: Final = 10


def is_never_restricted(_: Any) -> bool:
    return False


def is_set(value: Any) -> bool:
    """An empty object counts, since it can enable a feature with its default settings."""
    return value not in (None, False, "", [])


def is_private_url(value: Any) -> bool:
    """The provider would read a `gs:`, `s3:` or `file:` URL with the operator's permissions."""
    return isinstance(value, str) and not value[:8].lower().startswith(
        ("https://", "http://", "data:")
    )


def allow_values(*allowed_values: Any) -> GrantCheck:
    return lambda value: value is not None and value not in allowed_values


def classify_names(*, unrestricted: str = "", restricted: str = "") -> dict[str, GrantCheck]:
    """Both arguments are names separated by whitespace."""
    checks: dict[str, GrantCheck] = dict.fromkeys(unrestricted.split(), is_never_restricted)
    return checks | dict.fromkeys(restricted.split(), is_set)


def get_tool_types(tool: JsonObject) -> Iterable[str]:
    """Returns the tool's `type` without its version date. An untyped tool is the client's own."""
    tool_type = tool.get("type")
    return () if tool_type is None else (_TOOL_VERSION.sub("", str(tool_type)),)


@dataclass(frozen=True, kw_only=True)
class AccessTable:
    """Classifies the parts of an API's request by whether they need `allow_provider_state`."""

    # Top-level fields. Without the grant, a field that is not listed is dropped.
    fields: Mapping[str, GrantCheck]
    # Those of `fields` that agents send by default, and that are dropped rather than rejected.
    dropped_fields: frozenset[str] = frozenset()
    # Fields at any depth below the top level. A field that is not listed is unrestricted.
    nested_fields: Mapping[str, GrantCheck]
    # Tool types, whose check receives the tool. Without the grant, an unlisted type is an error.
    tools: Mapping[str, GrantCheck]
    get_tool_types: Callable[[JsonObject], Iterable[str]] = get_tool_types
    # The fields, at any depth, whose value is a tool or a list of tools.
    tool_fields: frozenset[str] = frozenset({"tools"})
    # Fields that hold the client's own data or the provider's earlier output, and are not searched.
    opaque_fields: frozenset[str] = frozenset()
    # Checks of whole objects, by their `type`.
    object_types: Mapping[str, GrantCheck] = field(default_factory=dict)
    # The types of objects that are not searched.
    opaque_types: tuple[str, ...] = ()
    # The types of tools that run the model in their `model` field.
    model_tools: frozenset[str] = frozenset()
    # Top-level fields that list such objects. Any other value lets the provider choose the models.
    model_list_fields: tuple[str, ...] = ()

    def iterate_objects(self, body: JsonObject) -> Iterator[tuple[str, str, JsonObject]]:
        """Yields each nested object, after the names of its top-level field and its own field."""
        opaque_fields = self.opaque_fields
        for root_name, root_value in body.items():
            pending = [] if root_name in opaque_fields else [(root_name, root_value)]
            while pending:
                name, value = pending.pop()
                if type(value) is list:
                    pending += [(name, item) for item in value]
                elif type(value) is dict and value.get("type") not in self.opaque_types:
                    yield root_name, name, value
                    for key, item in value.items():
                        if type(item) in (dict, list) and key not in opaque_fields:
                            pending.append((key, item))

    def list_restricted_parts(self, name: str, value: JsonObject) -> list[str]:
        """Describes the parts of `value`, an object in the field `name`, that need the grant."""
        parts = [
            f"the tool `{tool_type}`"
            for tool_type in self.list_tool_types(name, value)
            if self.tools.get(tool_type, is_never_restricted)(value)
        ]
        object_type = value.get("type")
        check = self.object_types.get(object_type) if type(object_type) is str else None
        if check and check(value):
            parts.append(f"`{object_type}`")
        for key in self.nested_fields.keys() & value.keys():
            if self.nested_fields[key](value[key]):
                parts.append(f"`{key}`")
        return parts

    def list_tool_types(self, name: str, value: JsonObject) -> Iterable[str]:
        """Returns none unless `value`, an object in the field `name`, is a tool."""
        return self.get_tool_types(value) if name in self.tool_fields else ()


def enforce_state_grant(
    outbound: OutboundRequest, table: AccessTable, allowlist: OptionAllowlist
) -> None:
    """For a key without the grant. The operator's `allow_options` applies to top-level fields."""
    body, dropped_names, checked_fields = outbound.body, [], {}
    for name, value in list(body.items()):
        check = table.fields.get(name)
        if check and not check(value):
            checked_fields[name] = value
        elif allowlist.filter_options({name: value}) == {name: value}:
            continue
        elif check and name not in table.dropped_fields:
            raise build_grant_error(f"`{name}`")
        elif body.pop(name) is not None:
            dropped_names.append(name)
    if dropped_names:
        names = ", ".join(f"`{name[:64]}`" for name in dropped_names[:_MAX_FIELDS_IN_WARNING])
        outbound.add_warning(f"Not sent to {outbound.target}: {names}.")
    for root_name, name, value in table.iterate_objects(checked_fields):
        if parts := table.list_restricted_parts(name, value):
            raise build_grant_error(f"{' or '.join(sorted(parts))} in `{root_name}`")
        for tool_type in table.list_tool_types(name, value):
            if tool_type not in table.tools:
                declared_type = str(value.get("type", tool_type))[:64]
                raise GatewayError(
                    "invalid_request",
                    f"A tool of type {declared_type!r} is not supported. An unknown tool is "
                    "forwarded only for a key with `allow_provider_state = true`.",
                )


def enforce_key_models(
    outbound: OutboundRequest, table: AccessTable, keys: KeyRegistry, key_name: str
) -> None:
    """Applies the key's `models` to the other models that the provider would run."""

    def find_forbidden_target(entry: Any) -> Target | None:
        # Only a pattern that allows all of the provider's models matches the name `*`.
        target = Target(
            outbound.target.provider, parse_label(parse_object(entry).get("model")) or "*"
        )
        return None if keys.can_use_model(key_name, str(target), [target]) else target

    body = outbound.body
    # Agents send these fields by default, so they are dropped rather than rejected.
    for name in filter(body.get, table.model_list_fields):
        entries = body[name] if type(body[name]) is list else [body[name]]
        if target := next(filter(None, map(find_forbidden_target, entries)), None):
            del body[name]
            outbound.add_warning(f"`{name}` was dropped: this key's `models` lacks {target}.")
    for _, name, value in table.iterate_objects(body) if table.model_tools else ():
        for tool_type in table.model_tools.intersection(table.list_tool_types(name, value)):
            if target := find_forbidden_target(value):
                raise GatewayError(
                    "permission",
                    f"The tool `{tool_type}` would run {target}, which this key's `models` lacks.",
                )


def enforce_provider_tools(
    outbound: OutboundRequest, table: AccessTable, keys: KeyRegistry, key_name: str
) -> None:
    """Drops a forbidden search tool, which agents offer in every request. Others are an error."""
    body, model_tools = outbound.body, set(find_model_tools(outbound.target))
    tools = parse_objects(body.get("tools"))

    def find_tool_names(tool: JsonObject) -> set[str]:
        return find_requested_tools(outbound.target, {"tools": [tool]}).keys() - model_tools

    def remove_search(tool: JsonObject) -> JsonObject:
        """An object without a `type` may hold several tools, one in each field."""
        parts = [tool] if "type" in tool else [{name: value} for name, value in tool.items()]
        kept_parts = (part for part in parts if find_tool_names(part) != {"webSearch"})
        return {name: value for part in kept_parts for name, value in part.items()}

    def is_search_chosen() -> bool:
        """`tool_choice`, or an entry of its `tools`, identifies a tool by its type or name."""
        choice = parse_object(body.get("tool_choice"))
        tools_by_name = {name: tool for tool in tools if (name := parse_label(tool.get("name")))}
        return any(
            "webSearch" in find_tool_names(tool)
            for entry in (choice, *parse_objects(choice.get("tools")))
            for tool in (entry, tools_by_name.get(parse_label(entry.get("name")) or "", {}))
        )

    if "webSearch" not in keys.by_name[key_name].provider_tools and not is_search_chosen():
        kept_tools = list(filter(None, map(remove_search, tools)))
        if kept_tools != tools:
            outbound.add_warning("`webSearch` was dropped: this key's `provider_tools` lacks it.")
            body["tools"] = kept_tools
            if not kept_tools:
                del body["tools"]
                body.pop("tool_choice", None)
    # A message can add tools too.
    for _, name, value in table.iterate_objects(body):
        if name in table.tool_fields:
            keys.check_tool_names(key_name, find_tool_names(value))
