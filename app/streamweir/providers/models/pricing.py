"""Computes a response's cost: from `[prices]`, else the reported cost, else the list price."""

import time
from collections.abc import Callable, Hashable, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Final, TypeVar

from streamweir.common.errors import GatewayError
from streamweir.providers.models.catalog import TARGET_CACHE_SIZE, find_overrides
from streamweir.providers.models.price_list import PriceTable, Rates, find_price_list_entry
from streamweir.providers.models.price_variants import (
    STANDARD_VARIANT,
    VARIANT_FIELDS,
    PriceVariant,
    derive_account_default_variant,
    get_requested_variant,
    get_served_variant,
    is_regional_url,
)
from streamweir.providers.models.tool_fees import ToolFees
from streamweir.providers.provider import Target
from streamweir.providers.token_counts import TokenCounts
from streamweir.settings import Settings
from streamweir.settings.catalog import Price

_FREE: Final = Price(input=0, output=0)
# OpenRouter reports every response's cost, so a budget can use its unlisted models and routers.
# Until the cost arrives, they are priced like the most expensive current models.
_OPENROUTER_CEILING: Final = PriceTable.from_price(Price(input=30, output=180))
_NO_OPTIONS: Final[Mapping[str, Any]] = {}

T = TypeVar("T")


def _cache_for_minute(build: Callable[..., T]) -> Callable[..., T]:
    """Caches `build(*key, minute)`, since prices change with the time, at minute boundaries."""
    # With the minute in the key, the entries of past minutes would fill the cache.
    get_entry: Callable[..., list[Any]] = lru_cache(TARGET_CACHE_SIZE)(lambda *_: [None, None])

    def find_value(*key: Hashable) -> T:
        entry, minute = get_entry(*key), int(time.time() // 60)
        if entry[0] != minute:
            entry[:] = minute, build(*key, minute)
        value: T = entry[1]
        return value

    return find_value


class PriceCalculator:
    def __init__(self, settings: Settings) -> None:
        self._overrides = {"demo/*": _FREE, **settings.prices}
        self.has_budgets = any(key.has_budget for key in settings.keys.values())
        # For a provider whose `base_url` does not show its region.
        self._regional_providers = {
            name
            for name, provider in settings.providers.items()
            if provider.cloud == "vertex" and provider.region not in (None, "", "global")
        }
        # The surcharges that each provider last applied to a request that specified none.
        self._account_defaults: dict[str, PriceVariant] = {}
        self._find_entry = lru_cache(TARGET_CACHE_SIZE)(find_price_list_entry)
        self._find_table = _cache_for_minute(self._build_table)
        self._find_tool_fees = _cache_for_minute(self._build_tool_fees)

    def inherit_account_defaults(self, previous: "PriceCalculator") -> None:
        self._account_defaults = previous._account_defaults

    def compute_cost(
        self,
        target: Target,
        counts: TokenCounts,
        body: Mapping[str, Any] = _NO_OPTIONS,
        response_model: str | None = None,
    ) -> float | None:
        """Returns US dollars, or None if the price is unknown. `body` is the upstream request."""
        variant = STANDARD_VARIANT
        if not body.keys().isdisjoint(VARIANT_FIELDS):
            variant = get_requested_variant(body)
        if counts.service_tier or counts.speed or counts.inference_geo:
            variant = get_served_variant(counts, variant)
        table = self._find_table(target, variant)
        cost = self.get_tool_fees(target).compute_cost(counts) if counts.tool_calls else 0.0
        if table and counts.reported_cost is None and not (counts.iterations or counts.model):
            return round(cost + table.compute_cost(counts), 12)
        is_overridden = table is not None and table.list_price is None
        reported_cost = None if is_overridden else counts.reported_cost
        if reported_cost is not None and (counts.is_cost_final or not counts.is_estimated):
            return round(reported_cost, 12)
        if table is None:
            table = self._get_unlisted_table(target, variant, response_model)
        if table is None:
            return reported_cost
        for part in (counts, *counts.iterations):
            model_table = part.model and self._find_table(
                target._replace(model=part.model), variant
            )
            cost += (model_table or table).compute_cost(part)
        return round(max(cost, reported_cost or 0), 12)

    def record_served_variant(
        self, target: Target, counts: TokenCounts, body: Mapping[str, Any]
    ) -> None:
        """Records the account's default tier and region, so that later reservations cover them."""
        if not (self._account_defaults or counts.service_tier or counts.inference_geo):
            return
        is_tier_requested = body.get("service_tier", body.get("serviceTier", "auto")) != "auto"
        if counts.is_final and not is_tier_requested and "inference_geo" not in body:
            default = derive_account_default_variant(get_served_variant(counts, STANDARD_VARIANT))
            if default == STANDARD_VARIANT:
                self._account_defaults.pop(target.provider.name, None)
            else:
                self._account_defaults[target.provider.name] = default

    def get_rates(self, target: Target, prompt_tokens: int = 0) -> Rates | None:
        """Returns the current standard rates for a prompt of `prompt_tokens`."""
        table = self._find_table(target, STANDARD_VARIANT)
        return table.get_rates(prompt_tokens) if table else None

    def get_max_rates(
        self, target: Target, prompt_tokens: int = 0, body: Mapping[str, Any] = _NO_OPTIONS
    ) -> Rates | None:
        """Returns the rates to reserve at, or None if a key with a budget cannot use `target`."""
        default = self._account_defaults.get(target.provider.name, STANDARD_VARIANT)
        variant = get_requested_variant(body, default)
        table = self._find_table(target, variant) or self._get_unlisted_table(target, variant, None)
        return table.get_rates(prompt_tokens) if table else None

    def require_max_rates(
        self, target: Target, prompt_tokens: int = 0, body: Mapping[str, Any] = _NO_OPTIONS
    ) -> Rates:
        """Like `get_max_rates`, but raises `GatewayError` for a target without a price."""
        if (rates := self.get_max_rates(target, prompt_tokens, body)) is None:
            raise GatewayError(
                "permission",
                f"This key has a budget, and the price of {str(target)[:128]!r} is unknown. "
                "The operator can give one under [prices].",
            )
        return rates

    def get_tool_fees(self, target: Target) -> ToolFees:
        return self._find_tool_fees(target)

    def get_context_window(self, target: Target) -> int | None:
        """Returns the price list's value. Callers prefer a `context_window` from the catalog."""
        model = self._find_entry(target).model
        return model.context_window if model else None

    def _get_unlisted_table(
        self, target: Target, variant: PriceVariant, response_model: str | None
    ) -> PriceTable | None:
        """A router or a deployment name has no list price, but the model that answers may."""
        is_openrouter = self._find_entry(target).seller_id == "openrouter"
        if is_openrouter and target.model.endswith((":free", "openrouter/free")):
            return PriceTable.from_price(_FREE)
        table = None
        if response_model:
            table = self._find_table(Target(target.provider, response_model), variant)
        return table or (_OPENROUTER_CEILING if is_openrouter and self.has_budgets else None)

    def _build_tool_fees(self, target: Target, minute: int) -> ToolFees:
        timestamp = datetime.fromtimestamp(minute * 60, UTC)
        fees = self._find_entry(target).build_tool_fees(target.model, timestamp)
        if not (overrides := find_overrides(target, self._overrides)):
            return fees
        price = overrides[-1]
        # A model that the operator declares free has no fees by default.
        return (fees if price.input or price.output else ToolFees()).override(price.tool_fees)

    def _build_table(self, target: Target, variant: PriceVariant, minute: int) -> PriceTable | None:
        if overrides := find_overrides(target, self._overrides):
            return PriceTable.from_price(overrides[-1])
        provider = target.provider
        is_regional = (
            is_regional_url(provider.base_url) or provider.name in self._regional_providers
        )
        timestamp = datetime.fromtimestamp(minute * 60, UTC)
        return self._find_entry(target).build_table(timestamp, variant, is_regional)
