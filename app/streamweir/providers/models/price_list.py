"""The price list bundled with genai-prices: finding a model, and its prices at one time."""

import re
from contextlib import suppress
from datetime import datetime
from typing import TYPE_CHECKING, Any, Final, NamedTuple

from streamweir.providers.models.catalog import find_model_vendor
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.models.price_variants import (
    REGIONAL_MULTIPLIER,
    PriceVariant,
    get_unlisted_multiplier,
    has_regional_surcharge,
)
from streamweir.providers.models.tool_fees import ToolFees, build_tool_fees
from streamweir.providers.provider import Provider, Target
from streamweir.providers.token_counts import TokenCounts
from streamweir.settings.catalog import Price

if TYPE_CHECKING:
    from genai_prices.types import ModelInfo, ModelPrice
    from genai_prices.types import Provider as Seller

# These vendors' weights are closed, so an unknown host of their models is a proxy for the vendor.
_CLOSED_MODEL_VENDORS: Final = ("anthropic", "openai", "gemini", "xai")
_TOOL_VENDORS: Final = ("anthropic", "openai", "gemini")
# The APIs that have one seller, whatever proxy or private endpoint they are reached through.
_SELLERS_BY_API: Final = {"bedrock-converse": "aws"}
# The list has no unit for OpenAI's 12-hour cache writes. These are multiples of the input price.
_LONG_WRITE_MULTIPLIER: Final = 2
_LONG_WRITE_MULTIPLIER_BY_MODEL: Final = {"gpt-6.1-terra": 2.5}
_MODALITIES: Final = ("audio", "image", "video")


class Rates(NamedTuple):
    """US dollars per million tokens, and per request."""

    input: float
    output: float
    cache_read: float
    cache_write: float
    cache_write_long: float
    reasoning: float
    request: float = 0
    # The highest rates for audio, image and video tokens, where the list has any.
    max_media_input: float = 0
    max_media_output: float = 0


def convert_price(price: Price) -> Rates:
    def get_first_defined(*prices: float | None) -> float:
        return next(rate for rate in prices if rate is not None)

    return Rates(
        price.input,
        price.output,
        get_first_defined(price.cache_read, price.input),
        get_first_defined(price.cache_write, price.input),
        get_first_defined(price.cache_write_long, price.cache_write, price.input),
        price.output,
    )


class PriceTable(NamedTuple):
    """The prices of one model in one variant."""

    # (threshold, rates for a prompt of more tokens than that), in descending order of threshold.
    tiers: tuple[tuple[int, Rates], ...]
    # None if the prices come from the operator's `[prices]` table.
    list_price: "ModelPrice | None" = None
    # Applies to token prices. `tiers` already includes it, and `list_price` does not.
    multiplier: float = 1

    @classmethod
    def from_price(cls, price: Price) -> "PriceTable":
        return cls(((-1, convert_price(price)),))

    def get_rates(self, prompt_tokens: int) -> Rates:
        for threshold, rates in self.tiers:
            if prompt_tokens > threshold:
                return rates
        raise AssertionError("The last tier has the threshold -1.")

    def compute_cost(self, counts: TokenCounts) -> float:
        """Returns the cost of `counts` in US dollars, without iterations and tool fees."""
        tiers, output, long_surcharge = self.tiers, counts.output or 0, 0.0
        rates = tiers[0][1] if len(tiers) == 1 else self.get_rates(counts.prompt_total)
        if counts.cache_write_long:
            long_writes = min(counts.cache_write_long, counts.cache_write)
            long_surcharge = long_writes * (rates.cache_write_long - rates.cache_write) / 1e6
        if counts.units and self.list_price is not None:
            return self._compute_itemized_cost(self.list_price, counts) + long_surcharge
        # The library's calculation gives the same result, but is much slower.
        reasoning = min(counts.reasoning, output) if counts.reasoning else 0
        microdollars = (
            (counts.input or 0) * rates.input
            + counts.cache_read * rates.cache_read
            + counts.cache_write * rates.cache_write
            + (output - reasoning) * rates.output
            + reasoning * rates.reasoning
        )
        return microdollars / 1e6 + long_surcharge + rates.request

    def _compute_itemized_cost(self, list_price: "ModelPrice", counts: TokenCounts) -> float:
        from genai_prices.types import Usage

        totals = {
            "input_tokens": counts.prompt_total,
            "output_tokens": counts.output or 0,
            "cache_read_tokens": counts.cache_read,
            "cache_write_tokens": counts.cache_write,
        }
        price = None
        # The library rejects a breakdown that contradicts the totals.
        with suppress(ValueError):
            price = list_price.calc_price(Usage(**totals, **_build_breakdown(counts)))
        price = price or list_price.calc_price(Usage(**totals))
        token_cost = float(price["input_price"] + price["output_price"])
        return float(price["total_price"]) + token_cost * (self.multiplier - 1)


def _build_breakdown(counts: TokenCounts) -> dict[str, int]:
    """Returns the modality counts, with the overlaps that the library needs to be explicit."""
    units, output = counts.units, counts.output or 0
    breakdown = {
        "output_reasoning_tokens": min(counts.reasoning or 0, output),
        "output_citation_tokens": units.get("output_citation_tokens", 0),
    }
    uncached_remaining = counts.input or 0
    for modality in _MODALITIES:
        total = min(units.get(f"input_{modality}_tokens", 0), counts.prompt_total)
        cached_key = f"cache_{modality}_read_tokens"
        cached = max(min(units.get(cached_key, 0), total), total - uncached_remaining)
        uncached_remaining -= total - cached
        breakdown[f"input_{modality}_tokens"], breakdown[cached_key] = total, cached
        output_key = f"output_{modality}_tokens"
        breakdown[output_key] = min(units.get(output_key, 0), output)
    return breakdown


class PriceListEntry(NamedTuple):
    seller_id: str
    # None if the seller's price list lacks the model.
    model: "ModelInfo | None"
    # The seller whose tool fees apply if `seller_id` is empty.
    proxied_seller_id: str = ""

    def build_tool_fees(self, model_name: str, timestamp: datetime) -> ToolFees:
        if self.model is None:
            return build_tool_fees(self.seller_id or self.proxied_seller_id, model_name.lower(), {})
        list_prices = vars(self.model.get_prices(timestamp))
        return build_tool_fees(self.seller_id, self.model.id, list_prices)

    def build_table(
        self, timestamp: datetime, variant: PriceVariant, is_regional_endpoint: bool
    ) -> PriceTable | None:
        if (model := self.model) is None:
            return None
        context = variant.build_price_context()
        list_price = model.get_prices(timestamp, context)
        prices = {name: price for name, price in vars(list_price).items() if price is not None}
        if prices and not prices.keys() & {"input_mtok", "output_mtok"}:
            # Priced by the hour or the page. A model with no prices at all is free.
            return None
        multiplier = 1.0
        for key, value in context.items():
            if not any(entry.when.get(key) == value for entry in model.price_variants or ()):
                multiplier *= get_unlisted_multiplier(self.seller_id, model.id, value)
        if (variant.is_regional or is_regional_endpoint) and has_regional_surcharge(model.id):
            multiplier *= REGIONAL_MULTIPLIER
        long_write_multiplier = _LONG_WRITE_MULTIPLIER_BY_MODEL.get(
            model.id, _LONG_WRITE_MULTIPLIER
        )
        thresholds = {
            tier.start for price in prices.values() for tier in getattr(price, "tiers", ())
        }
        tiers = tuple(
            (threshold, _build_rates(threshold, prices, long_write_multiplier, multiplier))
            for threshold in sorted({-1, *thresholds}, reverse=True)
        )
        return PriceTable(tiers, list_price, multiplier)


def _find_proxied_seller(provider: Provider) -> str:
    """An unknown host that runs a vendor's tools is a proxy, so it has that vendor's fees."""
    if provider.host.key_variables:
        return ""
    vendor_hosts = (HOSTS[vendor] for vendor in _TOOL_VENDORS)
    return next((host.price_provider_id for host in vendor_hosts if host.api == provider.api), "")


def load_sellers() -> "list[Seller]":
    """The first call imports the price list, which takes about 60 ms."""
    # First, because `from . import types` in `data_snapshot` would initialize the whole package.
    import genai_prices.types  # noqa: F401
    from genai_prices.data_snapshot import get_snapshot

    return get_snapshot().providers


def find_price_list_entry(target: Target) -> PriceListEntry:
    if target.provider.host.is_self_hosted:
        return PriceListEntry("", None)
    # Not `calc_price`, whose cache of model names is unbounded.
    sellers = load_sellers()
    provider = target.provider
    seller_id = provider.host.price_provider_id or _SELLERS_BY_API.get(provider.api, "")
    # An ARN of a model or a system inference profile ends with its id.
    model_name = target.model.rpartition("/")[2] if target.model[:4] == "arn:" else target.model
    # OpenRouter's suffix for a search changes no token price.
    model_name = model_name.removesuffix(":online")
    if "{suffix}" in seller_id:
        model_name, _, suffix = model_name.partition(":")
        seller_id = seller_id.replace("{suffix}", suffix)
    if not seller_id:
        url = provider.base_url
        seller_id = next((entry.id for entry in sellers if re.match(entry.api_pattern, url)), "")
    if not seller_id and (vendor := find_model_vendor(target.model)) in _CLOSED_MODEL_VENDORS:
        seller_id = HOSTS[vendor].price_provider_id
    seller = next((entry for entry in sellers if entry.id == seller_id), None)
    model = seller.find_model(model_name, all_providers=sellers) if seller else None
    return PriceListEntry(seller_id, model, _find_proxied_seller(provider))


def _build_rates(
    threshold: int, prices: dict[str, Any], long_write_multiplier: float, multiplier: float
) -> Rates:
    """Returns the rates for a prompt of more than `threshold` tokens."""

    def get_rate(name: str, factor: float = multiplier) -> float | None:
        price = prices.get(name)
        tier_prices = [
            tier.price for tier in getattr(price, "tiers", ()) if tier.start <= threshold
        ]
        price = tier_prices[-1] if tier_prices else getattr(price, "base", price)
        return None if price is None else float(price) * factor

    input_rate, write_rate = get_rate("input_mtok") or 0, get_rate("cache_write_mtok")
    # A long cache write has a surcharge only if a short one has.
    default_long_write_rate = (
        max(write_rate, input_rate * long_write_multiplier)
        if write_rate and write_rate > input_rate
        else None
    )
    price = Price(
        input=input_rate,
        output=get_rate("output_mtok") or 0,
        cache_read=get_rate("cache_read_mtok"),
        cache_write=write_rate,
        cache_write_long=get_rate("cache_write_1h_mtok") or default_long_write_rate,
    )
    reasoning = get_rate("output_reasoning_mtok")
    return convert_price(price)._replace(
        reasoning=price.output if reasoning is None else reasoning,
        request=(get_rate("requests_kcount", 1) or 0) / 1000,
        max_media_input=max(get_rate(f"input_{name}_mtok") or 0 for name in _MODALITIES),
        max_media_output=max(get_rate(f"output_{name}_mtok") or 0 for name in _MODALITIES),
    )
