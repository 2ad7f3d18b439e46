"""The variants of a model's list price: the service tier, the speed and the region."""

import re
from collections.abc import Mapping
from typing import Any, Final, NamedTuple

from streamweir.providers.token_counts import TokenCounts

REGIONAL_MULTIPLIER: Final = 1.1
# The request fields that `get_requested_variant` reads.
VARIANT_FIELDS: Final = frozenset({"service_tier", "serviceTier", "speed", "inference_geo"})
_PREMIUM_TIERS: Final = ("priority", "fast", "ultrafast")
_DISCOUNT_TIERS: Final = ("flex", "batch")
# These values do not identify the tier that served the request.
_UNSPECIFIED_TIERS: Final = ("", "auto", "unspecified")
_GLOBAL_GEOS: Final = ("global", "not_available")
_REGIONAL_URL: Final = re.compile(
    r"https://([a-z]+\.api\.openai\.com|[\w-]+-aiplatform\.googleapis\.com"
    r"|aiplatform\.\w+\.rep\.googleapis\.com)([:/]|$)"
)
# List ids with a regional surcharge: Claude from 4.5, GPT from 5.4, and stable Gemini from 3.
_SURCHARGED_MODEL: Final = re.compile(
    r"claude-[a-z]+-(4-[5-9]|[5-9])|gpt-(5\.[4-9]|[6-9])|gemini-(?![12]|pro|flash|.*preview)"
)


class PriceVariant(NamedTuple):
    # Empty for the standard tier.
    service_tier: str = ""
    is_fast: bool = False
    # Whether `inference_geo` names a region.
    is_regional: bool = False

    def build_price_context(self) -> dict[str, str]:
        """Returns the `price_context` of genai-prices."""
        context = {"speed": "fast"} if self.is_fast else {}
        if self.service_tier:
            key = "processing" if self.service_tier == "batch" else "service_tier"
            context[key] = self.service_tier
        return context


STANDARD_VARIANT: Final = PriceVariant()


def get_requested_variant(
    body: Mapping[str, Any], default: PriceVariant = STANDARD_VARIANT
) -> PriceVariant:
    """Returns the most expensive variant that may serve `body`, given the account's `default`."""
    tier = body.get("service_tier") or body.get("serviceTier")
    speed, geo = body.get("speed"), body.get("inference_geo")
    if not (tier or speed or geo):
        return default
    tier = _normalize_tier(tier)
    if tier in _UNSPECIFIED_TIERS:
        tier = default.service_tier
    return PriceVariant(
        tier if tier in _PREMIUM_TIERS else "",
        speed == "fast",
        geo not in _GLOBAL_GEOS if geo else default.is_regional,
    )


def get_served_variant(counts: TokenCounts, requested: PriceVariant) -> PriceVariant:
    """Returns the variant that the response reports, with `requested` for what it omits."""
    if not (counts.service_tier or counts.speed or counts.inference_geo):
        return requested
    tier = _normalize_tier(counts.service_tier)
    if tier in _UNSPECIFIED_TIERS:
        tier = requested.service_tier
    geo = counts.inference_geo
    return PriceVariant(
        tier if tier in _PREMIUM_TIERS or tier in _DISCOUNT_TIERS else "",
        counts.speed == "fast" if counts.speed else requested.is_fast,
        geo not in _GLOBAL_GEOS if geo else requested.is_regional,
    )


def derive_account_default_variant(served: PriceVariant) -> PriceVariant:
    """Returns the surcharges in `served` that a provider account can apply by default."""
    if served is STANDARD_VARIANT:
        return served
    tier = served.service_tier if served.service_tier in _PREMIUM_TIERS else ""
    return PriceVariant(tier, is_regional=served.is_regional)


def _normalize_tier(tier: Any) -> str:
    # Converse wraps the name in an object.
    tier = tier.get("type") if isinstance(tier, dict) else tier
    return tier.lower().removeprefix("service_tier_") if isinstance(tier, str) else ""


def get_unlisted_multiplier(seller_id: str, model_id: str, context_value: str) -> float:
    """Returns the price multiplier of a tier or speed that the model's list entry lacks."""
    if context_value == "priority" and "claude" in model_id:
        # Anthropic's priority tier is prepaid capacity, with no surcharge per token.
        return 1
    if seller_id == "google" and context_value in ("priority", "flex"):
        return 1.8 if context_value == "priority" else 0.5
    return {"priority": 2, "fast": 2, "ultrafast": 6}.get(context_value, 1)


def is_regional_url(base_url: str) -> bool:
    return _REGIONAL_URL.match(base_url) is not None


def has_regional_surcharge(model_id: str) -> bool:
    """Bedrock's regional profiles never match: the list has separate entries for them."""
    return _SURCHARGED_MODEL.match(model_id) is not None
