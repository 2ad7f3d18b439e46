"""Resolves a request's model name or alias to its targets, and to the alias's routing policy."""

from collections.abc import Mapping, Sequence
from typing import Final, NamedTuple

from streamweir.common.errors import GatewayError
from streamweir.common.validation_messages import find_closest_name, format_suggestion
from streamweir.gateway.balancing import compute_affinity_key, order_by_weight
from streamweir.providers.loader import format_enable_hint
from streamweir.providers.models.catalog import find_model_vendor
from streamweir.providers.models.hosts import HOSTS
from streamweir.providers.provider import Provider, Target
from streamweir.settings import Configuration
from streamweir.stream import StreamRequest


class RoutingPolicy(NamedTuple):
    # Whether a response is continued after a failure.
    continues: bool = False
    hedge_after_ms: int | None = None
    is_balanced: bool = False


_DEFAULT_POLICY: Final = RoutingPolicy()


class ModelRouter:
    def __init__(self, config: Configuration, providers: Mapping[str, Provider]) -> None:
        self.providers = providers
        self.aliases = {name: alias.targets for name, alias in config.settings.models.items()}
        self._policies = {
            name: RoutingPolicy(
                alias.recovery == "continue", alias.hedge_after_ms, bool(alias.weights)
            )
            for name, alias in config.settings.models.items()
        }
        self._weights = {
            name: _sum_weights(alias.targets, alias.weights)
            for name, alias in config.settings.models.items()
            if alias.weights
        }
        for name, targets in self.aliases.items():
            for target in targets:
                self._check_alias_target(config, name, target)

    def resolve_policy(self, request: StreamRequest) -> RoutingPolicy:
        """The request's own fields override the defaults of the alias that it names."""
        policy = self._policies.get(request.model.strip(), _DEFAULT_POLICY)
        if request.recovery is not None:
            policy = policy._replace(continues=request.recovery == "continue")
        if request.hedge_after_ms is not None:
            policy = policy._replace(hedge_after_ms=request.hedge_after_ms)
        return policy

    def is_balanced(self, model: str) -> bool:
        return model.strip() in self._weights

    def route_request(self, request: StreamRequest) -> list[Target]:
        fallbacks, affinity_key = request.fallbacks or (), None
        if not fallbacks and request.model.strip() not in self.aliases:
            return self.resolve_model(request.model)
        if self._weights and any(map(self.is_balanced, (request.model, *fallbacks))):
            affinity_key = compute_affinity_key(request)
        return self.resolve_targets(request.model, fallbacks, affinity_key)

    def resolve_targets(
        self, model: str, fallbacks: Sequence[str] = (), affinity_key: bytes | None = None
    ) -> list[Target]:
        """The targets in the order of their attempts, without duplicates.

        `affinity_key` identifies the conversation. Without it, an alias's weights do not apply.
        """
        targets = [
            target
            for name in (model, *fallbacks)
            for target in self.resolve_model(name, affinity_key)
        ]
        return list(dict.fromkeys(targets))

    def resolve_model(self, model: str, affinity_key: bytes | None = None) -> list[Target]:
        model = model.strip()
        if model not in self.aliases:
            return [self._parse_target(model if "/" in model else self._add_provider_prefix(model))]
        # Unconfigured providers are omitted, so that one file serves machines with different keys.
        names = self.aliases[model]
        if affinity_key is not None and model in self._weights:
            names = order_by_weight(self._weights[model], affinity_key)
        configured_names = [name for name in names if name.partition("/")[0] in self.providers]
        return [self._parse_target(name) for name in configured_names or names[:1]]

    def _add_provider_prefix(self, model: str) -> str:
        """Prefix a bare model id with its vendor, or with a provider that has the same catalog."""
        vendor = None if model in self.providers else find_model_vendor(model)
        if vendor is None:
            return model
        section = HOSTS[vendor].catalog_section
        equivalent_names = (
            name
            for name, provider in self.providers.items()
            if provider.host.catalog_section == section
        )
        return f"{vendor if vendor in self.providers else next(equivalent_names, vendor)}/{model}"

    def _parse_target(self, name: str) -> Target:
        provider_name, _, model = name.partition("/")
        provider = self.providers.get(provider_name)
        if provider is None or not model:
            raise GatewayError("not_found", self._explain_unknown_model(name))
        if provider.static_model_ids and model not in provider.static_model_ids:
            hint = format_suggestion(model, provider.static_model_ids, "Its models are")
            raise GatewayError("not_found", f"`{provider.name}` has no model {model!r}. {hint}")
        return Target(provider, model)

    def _explain_unknown_model(self, name: str) -> str:
        provider, slash, _ = name.partition("/")
        available = f"Providers here: {', '.join(self.providers)}."
        if provider in self.providers:
            return f"Name a model after the provider, as in `{provider}/MODEL`."
        if not slash:
            aliases = format_suggestion(name, self.aliases, "Aliases here") if self.aliases else ""
            return f"{name!r} is not an alias or `provider/model`. {available} {aliases}".strip()
        if provider in HOSTS:
            return f"The provider `{provider}` is not configured. {format_enable_hint(provider)}"
        closest_name = find_closest_name(provider, [*self.providers, *HOSTS])
        hint = f" Did you mean `{closest_name}`?" if closest_name else ""
        return f"There is no provider {provider!r}.{hint} {available}"

    def _check_alias_target(self, config: Configuration, alias: str, target: str) -> None:
        provider, _, model = target.partition("/")
        if model and provider in HOSTS:
            return
        try:
            self._parse_target(target)
        except GatewayError as error:
            message = f"contains {target!r}, but each must be `provider/model`. {error}"
            raise config.build_config_error("models", alias, "targets", text=message) from None


def _sum_weights(targets: Sequence[str], weights: Sequence[float]) -> dict[str, float]:
    """A target that is listed twice has the sum of its weights."""
    totals = dict.fromkeys(targets, 0.0)
    for target, weight in zip(targets, weights, strict=True):
        totals[target] += weight
    return totals
