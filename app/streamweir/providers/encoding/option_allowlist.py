"""Validates and merges `providerOptions`: the fields that a client adds to the provider's body.

This is an allowlist because the APIs keep gaining fields that read stored data, run billed tools,
or change the model, the price or the number of choices.
"""

from collections.abc import Iterable, Mapping
from typing import Any, Final

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.common.validation_messages import format_suggestion
from streamweir.providers.encoding.parameters import RequestPlan
from streamweir.stream.wire import JsonObject

# The sibling fields that an option requires, if its parent object is not in the body yet.
_REQUIRED_SIBLINGS: Final[Mapping[str, JsonObject]] = {
    "tool_choice.disable_parallel_tool_use": {"type": "auto"},
}


def drop_unsupported_options(body: JsonObject, plan: RequestPlan) -> None:
    """Removes the allowed options that the model would reject in this request.

    It checks field names and not the API, since `allow_options` can admit any field on any API.
    """
    if "top_k" in body and not plan.check_sampling_parameter("top_k"):
        del body["top_k"]
    _drop_penalties(body, plan)
    if isinstance(choice := body.get("tool_choice"), dict) and choice.get("type") == "none":
        body["tool_choice"] = {"type": "none"}
    thinking = body.get("thinking")
    if not isinstance(thinking, dict) or "display" not in thinking:
        return
    if thinking.get("type") not in ("adaptive", "enabled"):
        plan.add_warning("`thinking.display` was dropped", "does not reason in this request")
        if thinking_type := body.pop("thinking").get("type"):
            body["thinking"] = {"type": thinking_type}


def _drop_penalties(body: JsonObject, plan: RequestPlan) -> None:
    for name in ("presence_penalty", "frequency_penalty"):
        if name in body and not plan.rules.penalties:
            plan.add_warning(f"`{name}` was dropped", "does not accept penalties")
            del body[name]
        elif name in body and not plan.check_sampling_parameter(name):
            del body[name]
    if plan.rules.penalties or not isinstance(config := body.get("generationConfig"), dict):
        return
    config = body["generationConfig"] = dict(config)
    for name in ("presencePenalty", "frequencyPenalty"):
        if name in config:
            plan.add_warning(f"`{name}` was dropped", "does not accept penalties")
            del config[name]
    if not config:
        del body["generationConfig"]


class OptionAllowlist:
    """The entry `a` allows a field, `a.b` a nested field, and `a=b` one value of a field."""

    def __init__(self, provider_name: str, entries: Iterable[str]) -> None:
        self._provider_name = provider_name
        self._entries = dict.fromkeys(entries)

    def merge_options(self, body: JsonObject, options: JsonObject, prefix: str = "") -> JsonObject:
        """Returns `body` merged with `options`. Raises `GatewayError` for a disallowed option."""
        body = dict(body)
        for name, value in options.items():
            path = prefix + name
            current_value = body.get(name)
            if "." in name or "=" in name:
                raise self._build_error(path, "Write a nested field as a nested object.")
            if self._is_allowed(path, value):
                body[name] = self._merge_value(current_value, value, path)
                body = _REQUIRED_SIBLINGS.get(path, {}) | body
            elif isinstance(value, dict) and self._find_entries(f"{path}."):
                nested_fields = current_value if isinstance(current_value, dict) else {}
                if value:
                    body[name] = self.merge_options(nested_fields, value, f"{path}.")
            else:
                raise self._build_error(path, self._format_hint(path))
        return body

    def filter_options(self, options: JsonObject, prefix: str = "") -> JsonObject:
        """Returns the subset of `options` that `merge_options` accepts."""
        allowed_options = {}
        for name, value in options.items():
            path = prefix + name
            if "." in name or "=" in name:
                continue
            if self._is_allowed(path, value):
                allowed_options[name] = value
            elif (
                isinstance(value, dict)
                and self._find_entries(f"{path}.")
                and (nested_fields := self.filter_options(value, f"{path}."))
            ):
                allowed_options[name] = nested_fields
        return allowed_options

    def _merge_value(self, base: Any, value: Any, path: str) -> Any:
        """Extends a list in `base`, such as `tools`, since replacing it would discard its items."""
        if isinstance(base, dict) and isinstance(value, dict):
            return base | {
                name: self._merge_value(base.get(name), member, f"{path}.{name}")
                for name, member in value.items()
            }
        if not _contains_list_items(base):
            return value
        if not (isinstance(base, list) and isinstance(value, list)):
            expected_type = "a list" if isinstance(base, list) else "an object"
            raise GatewayError(
                "invalid_request",
                f"`providerOptions.{self._provider_name}.{path[:100]}` must be {expected_type}, "
                "because it would replace a list that the gateway built.",
            )
        encoded_items = {msgspec.json.encode(item, order="sorted") for item in base}
        return base + [
            item for item in value if msgspec.json.encode(item, order="sorted") not in encoded_items
        ]

    def _is_allowed(self, path: str, value: Any) -> bool:
        if path in self._entries:
            return True
        value_text = str(value).lower() if isinstance(value, bool) else value
        return isinstance(value_text, str) and f"{path}={value_text}" in self._entries

    def _find_entries(self, prefix: str) -> list[str]:
        return [entry for entry in self._entries if entry.startswith(prefix)]

    def _format_hint(self, path: str) -> str:
        if nested_entries := self._find_entries(f"{path}=") + self._find_entries(f"{path}."):
            return f"Allowed: {', '.join(nested_entries)}."
        return format_suggestion(path, self._entries, "Allowed")

    def _build_error(self, path: str, hint: str) -> GatewayError:
        return GatewayError(
            "invalid_request",
            f"`providerOptions.{self._provider_name}.{path[:100]}` is not allowed. {hint} "
            "The operator can add a field to `allow_options` "
            f"under [providers.{self._provider_name}].",
        )


def _contains_list_items(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_contains_list_items, value.values()))
    return isinstance(value, list) and bool(value)


def deep_merge(base: Any, override: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(override, dict)):
        return override
    return base | {name: deep_merge(base.get(name), value) for name, value in override.items()}
