"""The API keys, and the models and provider tools that each one may use."""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Final, get_args

from streamweir.common.errors import GatewayError
from streamweir.common.name_patterns import matches_pattern
from streamweir.common.validation_messages import format_suggestion
from streamweir.gateway.routing import ModelRouter
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.models.catalog import TARGET_CACHE_SIZE
from streamweir.providers.models.model_tools import find_model_tools
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.provider import Target
from streamweir.providers.requested_tools import find_requested_tools
from streamweir.settings import Configuration, Settings
from streamweir.settings.accounting import (
    DEFAULT_KEY_NAME,
    KEY_NAME_HINT,
    KEY_NAME_PATTERN,
    Key,
    format_owner,
    hash_key,
)
from streamweir.storage.keys.records import StoredKey
from streamweir.stream import StreamRequest
from streamweir.stream.request import ProviderToolType

PROVIDER_TOOL_TYPES: Final = frozenset(get_args(ProviderToolType))
REVOKED_KEY_ERROR: Final = GatewayError("authentication", "The key was revoked.").info


class KeyRegistry:
    """The keys of one configuration, and the stored keys, which change in place."""

    def __init__(self, config: Configuration, router: ModelRouter, prices: PriceCalculator) -> None:
        """Raises `ConfigError` for duplicate keys, invalid names and unknown grants."""
        self.configured = get_configured_keys(config.settings)
        _validate_keys(config, self.configured)
        self.by_name: dict[str, Key] = {}
        self.names_by_hash: dict[str, str] = {}
        # These three have only the keys to which they apply. An expiry is a Unix time.
        self.ids_by_name: dict[str, str] = {}
        self.expiry_by_name: dict[str, float] = {}
        self._forbidden_tools: dict[str, frozenset[str]] = {}
        for name, key in self.configured.items():
            self._add_key(name, key)
        # Both stay true after the last key is removed, so that a removal never opens a gateway.
        self.requires_key = config.had_keys or bool(self.by_name)
        self.requires_admin_key = config.had_admin_key or bool(config.settings.admin_key)
        admin_key = config.settings.admin_key
        self.admin_hash = hash_key(admin_key.get_secret_value().encode()) if admin_key else None
        if self.admin_hash in self.names_by_hash:
            message = "is also a caller's key. Set it to a different value."
            raise config.build_config_error("admin_key", text=message)
        self._router = router
        self._prices = prices
        self._resolve_allowed_model = lru_cache(TARGET_CACHE_SIZE)(self._resolve_model_for_key)

    def set_stored_key(self, name: str, stored: StoredKey | None) -> None:
        """Adds, replaces or removes the stored key `name`, unless a configured key shadows it."""
        if name in self.configured:
            return
        self._remove_key(name)
        if stored and stored.key:
            self._add_key(name, stored.key)
            self.ids_by_name[name] = stored.record.id
            if stored.record.expires_at is not None:
                self.expiry_by_name[name] = stored.record.expires_at

    def inherit_stored_keys(self, previous: "KeyRegistry") -> None:
        """Adds the stored keys of `previous` that this registry's configuration does not shadow."""
        self.requires_key |= previous.requires_key
        # Copied whole, because adding 10,000 keys one by one blocks the event loop for 15 ms.
        self.by_name, self.names_by_hash = previous.by_name.copy(), previous.names_by_hash.copy()
        self.ids_by_name = previous.ids_by_name.copy()
        self.expiry_by_name = previous.expiry_by_name.copy()
        self._forbidden_tools = previous._forbidden_tools.copy()
        for name in previous.configured.keys() | self.configured.keys():
            self._remove_key(name)
        for name, key in self.configured.items():
            self._add_key(name, key)

    def find_owner(self, key_name: str) -> str | None:
        """Returns the `Caller.owner` of the key's requests, or None if there is no such key."""
        if key_name not in self.by_name:
            return None
        return format_owner(key_name, self.ids_by_name.get(key_name, ""))

    def check_expiry(self, key_name: str) -> None:
        if (expiry := self.expiry_by_name.get(key_name)) and expiry <= time.time():
            expired_at = datetime.fromtimestamp(int(expiry), UTC).isoformat()
            raise GatewayError("authentication", f"The key expired at {expired_at}.")

    def can_use_model(self, key_name: str, model: str, targets: Sequence[Target]) -> bool:
        """Whether the key may request `model`, which resolves to `targets`."""
        key = self.by_name.get(key_name)
        if key is None:
            return not key_name
        forbidden = self._forbidden_tools.get(key_name)
        if forbidden and not forbidden.isdisjoint(find_model_tools(targets[0])):
            return False
        is_priced = not key.has_budget or all(map(self._prices.get_max_rates, targets))
        return is_priced and self._is_model_allowed(key, model, targets)

    def check_models(self, key_name: str, request: StreamRequest, first_target: Target) -> None:
        """Raise a `permission` error unless the key's list has the model and each fallback."""
        allowed_targets = self._resolve_allowed_model(key_name, request.model)
        for fallback in request.fallbacks or ():
            allowed_targets += self._resolve_allowed_model(key_name, fallback)
        # A session's attempt has an explicit target, which need not be one of the request's.
        if first_target not in allowed_targets:
            self._resolve_allowed_model(key_name, str(first_target))

    def restrict_provider_tools(self, key_name: str, request: StreamRequest) -> StreamRequest:
        """Returns `request` without the forbidden tools that are optional in it.

        Raises a `permission` error for any other tool that the key may not use.
        """
        if not (forbidden := self._forbidden_tools.get(key_name)) or not request.provider_tools:
            return request
        names = [tool.type for tool in request.provider_tools if tool.type in forbidden]
        if not (names and isinstance(request, CompatRequest)):
            self.check_tool_names(key_name, names)
            return request
        extras = request.extras
        optional_tools = extras.optional_provider_tools
        self.check_tool_names(key_name, [name for name in names if name not in optional_tools])
        warnings = [
            f"`{name}` was dropped: this key's `provider_tools` lacks it." for name in names
        ]
        tools = [tool for tool in request.provider_tools if tool.type not in forbidden]
        if request.tool_choice == "required" and not (tools or request.tools):
            self.check_tool_names(key_name, names)
        extras = replace(extras, warnings=[*extras.warnings, *warnings])
        return request.model_copy(update={"provider_tools": tools or None, "extras": extras})

    def check_body_tools(self, key_name: str, target: Target, body: Mapping[str, Any]) -> None:
        """Raises a `permission` error if `target` could run a forbidden tool for `body`."""
        if key_name in self._forbidden_tools:
            self.check_tool_names(key_name, find_requested_tools(target, body))

    def check_tool_names(self, key_name: str, names: Iterable[str]) -> None:
        for name in names:
            if name in self._forbidden_tools.get(key_name, ()):
                allowed_tools = ", ".join(self.by_name[key_name].provider_tools) or "none"
                raise GatewayError(
                    "permission",
                    f"This key may not use `{name}`, which this request or its model would run. "
                    f"Its `provider_tools`: {allowed_tools}.",
                )

    def _add_key(self, name: str, key: Key) -> None:
        self.by_name[name] = key
        self.names_by_hash.setdefault(key.sha256, name)
        if "provider_tools" in key.model_fields_set and (
            forbidden := PROVIDER_TOOL_TYPES.difference(key.provider_tools)
        ):
            self._forbidden_tools[name] = forbidden

    def _remove_key(self, name: str) -> None:
        if (key := self.by_name.pop(name, None)) is None:
            return
        if self.names_by_hash.get(key.sha256) == name:
            del self.names_by_hash[key.sha256]
        for values in (self.ids_by_name, self.expiry_by_name, self._forbidden_tools):
            values.pop(name, None)
        self._resolve_allowed_model.cache_clear()

    def _resolve_model_for_key(self, key_name: str, model: str) -> tuple[Target, ...]:
        key, targets = self.by_name[key_name], tuple(self._router.resolve_model(model))
        if not self._is_model_allowed(key, model, targets):
            allowed_models = ", ".join(key.models or ()) or "none"
            message = f"This key may not use {model[:128]!r}. Its models: {allowed_models}."
            raise GatewayError("permission", message)
        return targets

    def _is_model_allowed(self, key: Key, model: str, targets: Sequence[Target]) -> bool:
        """A listed alias allows its targets only in a request that names the alias."""
        if key.models is None:
            return True
        model = model.strip()
        if model in self._router.aliases and _matches_any_pattern(model, key.models):
            return True
        return all(_matches_any_pattern(str(target), key.models) for target in targets)


def get_configured_keys(settings: Settings) -> Mapping[str, Key]:
    """The keys by name, including the one in `api_key`."""
    if settings.api_key is None:
        return settings.keys
    digest = hash_key(settings.api_key.get_secret_value().encode())
    # Clients read the same variable, so setting it must not remove a listed key's limits.
    if any(key.sha256 == digest for key in settings.keys.values()):
        return settings.keys
    default_key = Key(
        sha256=digest,
        mcp_servers=list(settings.mcp_servers),
        metrics_by_key=True,
        allow_provider_state=True,
    )
    return {DEFAULT_KEY_NAME: default_key, **settings.keys}


def find_unknown_grant(
    settings: Settings, models: Sequence[str] | None, mcp_servers: Sequence[str] | None
) -> tuple[str, str] | None:
    """Returns the name of a key's setting that refers to nothing in `settings`, and a message."""
    aliases, servers = settings.models, settings.mcp_servers
    for model in models or ():
        if model not in aliases and "/" not in model and "*" not in model:
            hint = format_suggestion(model, aliases, "Aliases") if aliases else ""
            message = f"contains {model!r}, which is not an alias or `provider/model`. {hint}"
            return "models", message.strip()
    for name in mcp_servers or ():
        if name not in servers:
            hint = format_suggestion(name, servers, "The servers are") if servers else ""
            message = f"contains {name!r}, which is not in [mcp_servers]. {hint}"
            return "mcp_servers", message.strip()
    return None


def _validate_keys(config: Configuration, keys: Mapping[str, Key]) -> None:
    if DEFAULT_KEY_NAME in config.settings.keys and keys is not config.settings.keys:
        message = "has the name that is reserved for the key in `api_key`. Rename it."
        raise config.build_config_error("keys", DEFAULT_KEY_NAME, text=message)
    names_by_hash: dict[str, str] = {}
    for name, key in keys.items():
        if not KEY_NAME_PATTERN.fullmatch(name):
            raise config.build_config_error("keys", text=f"contains {name!r}, but {KEY_NAME_HINT}.")
        if (first_name := names_by_hash.setdefault(key.sha256, name)) != name:
            message = f"duplicates that of `{first_name}`. Create a key with `streamweir keys new`."
            raise config.build_config_error("keys", name, "sha256", text=message)
        if issue := find_unknown_grant(config.settings, key.models, key.mcp_servers):
            raise config.build_config_error("keys", name, issue[0], text=issue[1])


def _matches_any_pattern(name: str, patterns: Sequence[str]) -> bool:
    return name in patterns or any(matches_pattern(name, pattern) for pattern in patterns)
