"""Applies a reloaded configuration, and changes of the stored keys, to a running gateway."""

import asyncio
import logging
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from typing import Final

from streamweir.accounting.quotas import QuotaRegistry
from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.common.tasks import cancel_tasks
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.keys import KeyRegistry
from streamweir.sessions.loader import SessionLoader
from streamweir.settings import Configuration
from streamweir.settings.accounting import format_owner
from streamweir.settings.reloading import plan_reload
from streamweir.storage.keys.records import KeyChanges, StoredKey
from streamweir.storage.keys.store import KeyStore
from streamweir.telemetry.metrics import Metrics

_CLEANUP_INTERVAL_SECONDS: Final = 60
_logger = logging.getLogger("streamweir")


class LiveConfiguration:
    """Each change is applied in one step of the event loop, so no request sees part of it."""

    def __init__(
        self,
        config: Configuration,
        gateway: Gateway,
        quotas: QuotaRegistry,
        sessions: SessionLoader,
        metrics: Metrics,
        key_store: KeyStore,
    ) -> None:
        self.config = config
        self._gateway = gateway
        self._quotas = quotas
        self._sessions = sessions
        self._metrics = metrics
        self._key_store = key_store
        self._stored_keys: dict[str, StoredKey] = {}
        self._has_stored_keys = False
        self._reload_lock = asyncio.Lock()
        self._publish_snapshot(gateway.snapshot, dict.fromkeys(gateway.snapshot.keys.by_name))
        self._cleanup_task = asyncio.create_task(self._run_cleanup_loop())

    async def close(self) -> None:
        await cancel_tasks(self._cleanup_task)

    async def reload(
        self,
        load: Callable[[], Configuration],
        build_snapshot: Callable[[Configuration], ConfigSnapshot],
    ) -> list[str]:
        """Returns the changed settings that need a restart. Both functions run on a thread."""
        async with self._reload_lock:
            config, restart_settings = plan_reload(self.config, await asyncio.to_thread(load))
            if restart_settings:
                # Logged first, because it explains an error about a setting that was not applied.
                _logger.warning(
                    "These changed settings need a restart: %s.", ", ".join(restart_settings)
                )
            snapshot = await asyncio.to_thread(build_snapshot, config)
            self.config, previous = config, self._gateway.snapshot
            snapshot.prices.inherit_account_defaults(previous.prices)
            snapshot.keys.inherit_stored_keys(previous.keys)
            self._metrics.add_configured_models(chain(*snapshot.router.aliases.values()))
            names = previous.keys.configured.keys() | snapshot.keys.configured.keys()
            self._update_keys(previous.keys, snapshot, names)
        _logger.info("The configuration was reloaded.")
        return restart_settings

    def apply_key_changes(self, changes: KeyChanges) -> None:
        snapshot, stored_keys, now = self._gateway.snapshot, self._stored_keys, time.time()
        self._has_stored_keys |= changes.requires_key
        snapshot.keys.requires_key |= changes.requires_key
        names = {stored.record.name for stored in changes.keys}
        if changes.is_full_list:
            names.update(stored_keys)
            stored_keys.clear()
        for stored in changes.keys:
            record = stored.record
            if stored.key and record.deleted_at is None and record.revoked_at > now:
                stored_keys[record.name] = stored
                continue
            # Its tokens are refused even if this process has never had the key.
            self._gateway.active_streams.revoke_owners([format_owner(record.name, record.id)])
            if (current := stored_keys.get(record.name)) and current.record.id == record.id:
                del stored_keys[record.name]
        self._update_keys(snapshot.keys, replace(snapshot), names)

    def _update_keys(
        self, previous: KeyRegistry, snapshot: ConfigSnapshot, names: Iterable[str]
    ) -> None:
        previous_owners = {name: previous.find_owner(name) for name in names}
        for name in previous_owners:
            stored = self._stored_keys.get(name)
            snapshot.keys.set_stored_key(name, stored)
            if stored and name in snapshot.keys.configured:
                _logger.warning("The stored key `%s` is shadowed by the configuration's.", name)
        self._publish_snapshot(snapshot, previous_owners)

    def _publish_snapshot(
        self, snapshot: ConfigSnapshot, previous_owners: dict[str, str | None]
    ) -> None:
        """`previous_owners` has the name of each key that may have changed."""
        keys, active_streams = snapshot.keys, self._gateway.active_streams
        removed_owners = set()
        for name, previous_owner in previous_owners.items():
            owner = keys.find_owner(name)
            self._quotas.set_limits(name, owner, keys.by_name.get(name))
            if owner:
                active_streams.revoked_owners.pop(owner, None)
            if previous_owner and previous_owner != owner:
                removed_owners.add(previous_owner)
        if self._has_stored_keys:
            for provider in snapshot.router.providers.values():
                provider.fallback_signing_secret.discard_if_guessable()
        snapshot.prices.has_budgets |= self._quotas.has_budgets
        self._gateway.snapshot = snapshot
        self._metrics.expiring_key_names = keys.expiry_by_name
        active_streams.capacity = snapshot.settings.limits.open_streams
        if removed_owners:
            active_streams.revoke_owners(removed_owners)
            active_streams.abort_revoked_streams()
            self._sessions.close_connections(removed_owners)

    async def _run_cleanup_loop(self) -> None:
        while True:
            await asyncio.sleep(_CLEANUP_INTERVAL_SECONDS)
            try:
                await self.remove_ended_keys()
            except Exception as error:
                report_internal_error(error)

    async def remove_ended_keys(self) -> None:
        """Bounds the memory and the rows that short-lived keys occupy."""
        snapshot, now = self._gateway.snapshot, time.time()
        self._gateway.active_streams.expire_revoked_owners(snapshot.settings.timeouts.retention)
        if ended := [key for key in self._stored_keys.values() if key.record.revoked_at <= now]:
            self.apply_key_changes(KeyChanges(ended, is_full_list=False, requires_key=True))
        if self._has_stored_keys:
            with suppress(GatewayError):
                await self._key_store.purge_ended_keys()
