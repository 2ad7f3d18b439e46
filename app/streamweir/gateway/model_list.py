"""The available models: aliases, and each provider's own list or else the catalog's."""

import asyncio
import re
import time
from typing import Final, NamedTuple

from streamweir.common.errors import GatewayError
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.routing import ModelRouter
from streamweir.providers.model_discovery import fetch_model_ids
from streamweir.providers.provider import Provider, Target
from streamweir.providers.transport.router import TransportRouter
from streamweir.stream.models import ModelInfo, ModelPrice

_CACHE_TTL_SECONDS: Final = 300
_RETRY_INTERVAL_SECONDS: Final = 15
_FETCH_TIMEOUT_SECONDS: Final = 20
# A slower provider's list is omitted from this response, and included in the next.
_WAIT_TIMEOUT_SECONDS: Final = 2
_DATE_SUFFIX: Final = re.compile(r"-\d{4}-?\d\d-?\d\d$")


class ModelListEntry(NamedTuple):
    info: ModelInfo
    targets: list[Target]


class ModelListCache:
    def __init__(self, transport: TransportRouter) -> None:
        self._transport = transport
        self._router: ModelRouter | None = None
        self._entries: dict[Provider, list[ModelListEntry]] = {}
        self._alias_entries: list[ModelListEntry] = []
        self._aliases_expire_at = 0.0
        self._expires_at: dict[Provider, float] = {}
        self._fetch_tasks: set[asyncio.Task[None]] = set()

    def close(self) -> None:
        for task in self._fetch_tasks:
            task.cancel()

    async def list_entries(self, snapshot: ConfigSnapshot) -> list[ModelListEntry]:
        """For a provider that is unavailable, this returns its last list instead of failing."""
        providers, now = snapshot.router.providers.values(), time.monotonic()
        if snapshot.router is not self._router:
            # A reload replaces every `Provider`, and may change their prices and capabilities.
            self._router, self._entries, self._expires_at = snapshot.router, {}, {}
            self._aliases_expire_at = now
        if self._aliases_expire_at <= now:
            # A price can depend on the date and the time of day.
            self._alias_entries = _build_alias_entries(snapshot)
            self._aliases_expire_at = now + _CACHE_TTL_SECONDS
        entries, alias_entries = self._entries, self._alias_entries
        for provider in providers:
            if provider not in self._entries:
                self._entries[provider] = _build_provider_entries(snapshot, provider, None)
            if can_list_models(provider) and self._expires_at.get(provider, 0) <= now:
                self._expires_at[provider] = now + _FETCH_TIMEOUT_SECONDS + _RETRY_INTERVAL_SECONDS
                task = asyncio.create_task(self._refresh_entries(snapshot, provider, entries))
                self._fetch_tasks.add(task)
                task.add_done_callback(self._fetch_tasks.discard)
        if self._fetch_tasks:
            await asyncio.wait(self._fetch_tasks, timeout=_WAIT_TIMEOUT_SECONDS)
        provider_entries = [entry for provider in providers for entry in entries[provider]]
        return alias_entries + provider_entries

    async def _refresh_entries(
        self,
        snapshot: ConfigSnapshot,
        provider: Provider,
        entries: dict[Provider, list[ModelListEntry]],
    ) -> None:
        expires_at = self._expires_at
        try:
            async with asyncio.timeout(_FETCH_TIMEOUT_SECONDS):
                model_ids = await fetch_model_ids(self._transport, provider)
        except (GatewayError, TimeoutError):
            expires_at[provider] = time.monotonic() + _RETRY_INTERVAL_SECONDS
        else:
            entries[provider] = await asyncio.to_thread(
                _build_provider_entries, snapshot, provider, model_ids
            )
            expires_at[provider] = time.monotonic() + _CACHE_TTL_SECONDS


def can_list_models(provider: Provider) -> bool:
    return not (provider.static_model_ids or provider.is_implicit or provider.signer)


def _build_alias_entries(snapshot: ConfigSnapshot) -> list[ModelListEntry]:
    entries = []
    for alias in snapshot.router.aliases:
        try:
            targets = snapshot.router.resolve_model(alias)
        except GatewayError:
            continue
        update = {"id": alias, "owned_by": "streamweir", "targets": list(map(str, targets))}
        info = _build_model_info(snapshot, targets[0]).model_copy(update=update)
        entries.append(ModelListEntry(info, targets))
    return entries


def _build_provider_entries(
    snapshot: ConfigSnapshot, provider: Provider, listed_ids: list[str] | None
) -> list[ModelListEntry]:
    """`listed_ids` is None until the provider has returned a list."""
    catalog = snapshot.translator.catalog
    model_ids = list(provider.static_model_ids or catalog.list_models(provider.host))
    if listed_ids is not None:
        # Anthropic lists some models only with a date suffix, and accepts the undated alias.
        available = {*listed_ids, *(_DATE_SUFFIX.sub("", model_id) for model_id in listed_ids)}
        model_ids = [model_id for model_id in model_ids if model_id in available]
        model_ids += sorted(listed_ids)
    targets = (Target(provider, model_id) for model_id in dict.fromkeys(model_ids))
    return [ModelListEntry(_build_model_info(snapshot, target), [target]) for target in targets]


def _build_model_info(snapshot: ConfigSnapshot, target: Target) -> ModelInfo:
    catalog, rates = snapshot.translator.catalog, snapshot.prices.get_rates(target)
    rules, is_known = catalog.get_rules(target), catalog.has_model(target)
    efforts = () if rules.thinking == "none" else rules.efforts
    return ModelInfo(
        id=str(target),
        owned_by=target.provider.name,
        context_window=snapshot.get_context_window(target),
        max_output_tokens=rules.output_limit,
        inputs=["text", *rules.inputs] if is_known else None,
        reasoning=list(efforts) if is_known else None,
        price=ModelPrice.model_validate(rates, from_attributes=True) if rates else None,
    )
