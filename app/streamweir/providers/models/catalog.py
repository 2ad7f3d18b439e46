"""Each model's rules: the bundled catalog, overridden by the host's rules and the operator's."""

import tomllib
from collections.abc import Mapping
from functools import cache, lru_cache
from importlib.resources import files
from typing import Any, ClassVar, Final, NamedTuple, Protocol, TypeVar

from streamweir.common.errors import ConfigError
from streamweir.common.name_patterns import matches_pattern
from streamweir.common.validation_messages import format_suggestion
from streamweir.providers.models.families import ParsedModelId, find_closest_model, parse_model_id
from streamweir.providers.models.hosts import Host
from streamweir.providers.provider import Provider, Target
from streamweir.settings import Settings
from streamweir.settings.catalog import ModelRules
from streamweir.settings.providers import Api
from streamweir.stream.messages import MediaKind
from streamweir.stream.request import ProviderToolType

# Clients choose model names, so every cache keyed by name must be bounded.
TARGET_CACHE_SIZE: Final = 1024

EntryT = TypeVar("EntryT")


class ApiModelRules(Protocol):
    """The part of `ProviderAdapter` that the catalog uses. The adapters import this module."""

    default_model_rules: ClassVar[ModelRules]
    supports_thinking_between_tools: ClassVar[bool]
    input_kinds: ClassVar[tuple[MediaKind, ...]]
    provider_tool_types: ClassVar[tuple[ProviderToolType, ...]]
    supports_tool_search: ClassVar[bool]
    vendor_host: ClassVar[str]

    def restrict_model_rules(self, rules: ModelRules, provider: Provider) -> ModelRules: ...


class _CatalogSection(NamedTuple):
    """One host's part of catalog.toml."""

    listed_ids: tuple[str, ...]
    # The families that this host is the vendor of.
    families: tuple[str, ...]
    rules: Mapping[ParsedModelId, ModelRules]
    # Whether its models behave the same wherever they are served.
    served_elsewhere: bool
    # If set, its rules apply on every provider with this API.
    served_by_api: Api | None

    def find_rules(self, model: ParsedModelId) -> ModelRules | None:
        closest_model = find_closest_model(model, self.rules)
        return self.rules[closest_model] if closest_model else None


def _parse_section(table: dict[str, Any]) -> _CatalogSection:
    rows, served_elsewhere = table.pop("rows"), table.pop("served_elsewhere", False)
    families = tuple(table.pop("families", ()))
    served_by_api = table.pop("served_by_api", None)
    listed_ids: list[str] = []
    rules: dict[ParsedModelId, ModelRules] = {}
    for row in rows:
        ids, unlisted_ids = row.pop("ids", []), row.pop("unlisted", [])
        listed_ids += ids
        rules |= dict.fromkeys(
            map(parse_model_id, ids + unlisted_ids), ModelRules.model_validate(table | row)
        )
    return _CatalogSection(tuple(listed_ids), families, rules, served_elsewhere, served_by_api)


@cache
def load_catalog_sections() -> Mapping[str, _CatalogSection]:
    text = files("streamweir.providers.models").joinpath("catalog.toml").read_text(encoding="utf-8")
    return {host: _parse_section(table) for host, table in tomllib.loads(text).items()}


@lru_cache(TARGET_CACHE_SIZE)
def find_model_vendor(model: str) -> str | None:
    """The known host that an id belongs to: the one that lists it, or else its family's."""
    family = parse_model_id(model).family
    for host, section in load_catalog_sections().items():
        if model in section.listed_ids or family in section.families:
            return host
    return None


def find_overrides(target: Target, table: Mapping[str, EntryT]) -> list[EntryT]:
    """The entries that match `target`, least specific first. A pattern may omit `provider/`."""
    qualified_name, model_name = str(target).lower(), target.model.lower()
    patterns = [
        pattern
        for pattern in table
        if matches_pattern(qualified_name if "/" in pattern else model_name, pattern.lower())
    ]
    patterns.sort(key=lambda pattern: ("*" not in pattern, len(pattern.replace("*", ""))))
    return [table[pattern] for pattern in patterns]


def _find_bundled_rules(target: Target) -> ModelRules | None:
    host, api = target.provider.host, target.provider.api
    if host.is_self_hosted:
        # Model names on a self-hosted server are arbitrary, so they cannot be looked up.
        return None
    sections, model_id = load_catalog_sections(), parse_model_id(target.model)
    host_sections = [sections[host.catalog_section]] if host.catalog_section else []
    shared_sections = [
        section
        for section in sections.values()
        if section.served_elsewhere or section.served_by_api == api
    ]
    for section in host_sections + shared_sections:
        if rules := section.find_rules(model_id):
            return rules
    return None


def _restrict_to_api(rules: ModelRules, target: Target, adapter: ApiModelRules) -> ModelRules:
    """Provider tools need the vendor's own API, model and host. An unknown host may be a proxy."""
    host = target.provider.host
    is_other_host = host.is_self_hosted or (
        bool(host.key_variables) and host.catalog_section != adapter.vendor_host
    )
    is_vendor = not is_other_host and find_model_vendor(target.model) in (adapter.vendor_host, None)
    tool_types = adapter.provider_tool_types if is_vendor else ()
    return rules.model_copy(
        update={
            "inputs": tuple(kind for kind in rules.inputs if kind in adapter.input_kinds),
            "provider_tools": tuple(name for name in rules.provider_tools if name in tool_types),
            "provider_tool_options": rules.provider_tool_options if tool_types else (),
            "tool_search": rules.tool_search and adapter.supports_tool_search and is_vendor,
        }
    )


def _restrict_to_provider(rules: ModelRules, target: Target, adapter: ApiModelRules) -> ModelRules:
    """Removes the capabilities that the model has, but not through `target.provider`."""
    provider = target.provider
    rules = adapter.restrict_model_rules(_restrict_to_api(rules, target, adapter), provider)
    if (rules.off_as == "between_tools" and not adapter.supports_thinking_between_tools) or (
        target.model.lower().startswith(provider.host.mandatory_reasoning_prefixes)
    ):
        efforts = tuple(effort for effort in rules.efforts if effort != "off")
        rules = rules.model_copy(update={"efforts": efforts, "thinks_by_default": True})
    return rules


def _resolve_like(model: str) -> ModelRules:
    host = find_model_vendor(model)
    if host and (rules := load_catalog_sections()[host].find_rules(parse_model_id(model))):
        return rules
    known_ids = [
        model_id for section in load_catalog_sections().values() for model_id in section.listed_ids
    ]
    raise ConfigError(
        f"`like` in `catalog` names {model!r}, which is of no known family. "
        + format_suggestion(model, known_ids, "The known models are")
    )


class Catalog:
    """Raises `ConfigError` if `like` in an entry of `settings.catalog` names an unknown model."""

    def __init__(self, settings: Settings, adapters: Mapping[Api, ApiModelRules]) -> None:
        self._adapters = adapters
        self._entries = settings.catalog
        self._rules_by_like = {
            entry.like: _resolve_like(entry.like) for entry in self._entries.values() if entry.like
        }
        self._get_cached_rules = lru_cache(TARGET_CACHE_SIZE)(self._resolve_rules)

    def get_rules(self, target: Target) -> ModelRules:
        """A target's capabilities and output limit. An unknown model gets its API's defaults."""
        return self._get_cached_rules(target)

    def list_models(self, host: Host) -> tuple[str, ...]:
        """The ids that a host is known to serve."""
        section = host.catalog_section
        return load_catalog_sections()[section].listed_ids if section else ()

    def has_model(self, target: Target) -> bool:
        """Whether the catalog or an override covers `target`, so its rules are not defaults."""
        overrides = find_overrides(target, self._entries)
        return bool(overrides or _find_bundled_rules(target))

    def _resolve_rules(self, target: Target) -> ModelRules:
        provider = target.provider
        entries = find_overrides(target, self._entries)
        like_rules = [self._rules_by_like[entry.like] for entry in entries if entry.like]
        base_rules = like_rules[-1] if like_rules else _find_bundled_rules(target)
        adapter = self._adapters[provider.api]
        rules = _restrict_to_provider(base_rules or adapter.default_model_rules, target, adapter)
        for layer in (provider.host.rules, *entries):
            explicit_fields = layer.model_dump(exclude_unset=True, exclude={"like"})
            rules = rules.model_copy(update=explicit_fields)
        return rules
