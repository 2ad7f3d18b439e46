"""Everything that is derived from the configuration, as one immutable value."""

from dataclasses import dataclass

from streamweir.gateway.hooks import Hook
from streamweir.gateway.keys import KeyRegistry
from streamweir.gateway.routing import ModelRouter
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.provider import Target
from streamweir.settings import Settings


@dataclass(frozen=True, slots=True, eq=False)
class ConfigSnapshot:
    """A request keeps the snapshot that admitted it until it ends.

    Only the stored keys in `keys` change. After each change a copy replaces the snapshot, which
    invalidates whatever is cached by its identity.

    Each member owns its caches. State that must outlive a snapshot (connection pools, quota
    counters, cooldowns, stores) belongs to the runtime and is keyed by name.
    """

    settings: Settings
    router: ModelRouter
    translator: Translator
    prices: PriceCalculator
    keys: KeyRegistry
    before_request_hook: Hook | None

    def get_context_window(self, target: Target) -> int | None:
        """From the catalog, or else from the price list."""
        rules = self.translator.catalog.get_rules(target)
        return rules.context_window or self.prices.get_context_window(target)
