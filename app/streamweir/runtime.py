"""The composition root: `open_runtime` builds every long-lived component and closes it again."""

import asyncio
import inspect
import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, get_args

from streamweir.accounting.accounts import AccountManager
from streamweir.accounting.admission import AdmissionController
from streamweir.accounting.ledger import Ledger
from streamweir.accounting.quotas import QuotaRegistry
from streamweir.accounting.request_log.writer import RequestLog
from streamweir.accounting.usage_reporter import UsageReporter
from streamweir.common.request_memory import RequestMemory
from streamweir.gateway.cluster_status import ClusterStatus
from streamweir.gateway.config_snapshot import ConfigSnapshot
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.hooks import Hook
from streamweir.gateway.keys import KeyRegistry
from streamweir.gateway.model_list import ModelListCache
from streamweir.gateway.resumable import ResumableStreams
from streamweir.gateway.routing import ModelRouter
from streamweir.live_configuration import LiveConfiguration
from streamweir.providers.encoding.translator import Translator
from streamweir.providers.loader import load_providers
from streamweir.providers.models.catalog import load_catalog_sections
from streamweir.providers.models.price_list import load_sellers
from streamweir.providers.models.pricing import PriceCalculator
from streamweir.providers.transport.router import create_transport
from streamweir.sessions.config_validation import check_session_settings
from streamweir.sessions.loader import SessionLoader
from streamweir.settings import Configuration, Settings, load_config
from streamweir.settings.loading import reload_config
from streamweir.storage.database.engine import open_database
from streamweir.storage.keys.follower import KeyFollower
from streamweir.storage.keys.records import KeyChangeReader
from streamweir.storage.keys.store import KeyStore
from streamweir.storage.streams.store import open_store
from streamweir.stream import AssistantMessage, Event, StreamRequest
from streamweir.stream.wire import WireModel
from streamweir.telemetry.metrics import Metrics
from streamweir.telemetry.tracing import open_tracer, resolve_tracing_endpoint

if TYPE_CHECKING:
    import httpx2

    from streamweir.client import AsyncStream

# The preload thread holds the GIL, so it starts once a server has had time to open its port.
_PRELOAD_DELAY_SECONDS: Final = 0.05


@dataclass(frozen=True, slots=True)
class Runtime:
    """A running gateway without a server. It belongs to the event loop that opened it."""

    gateway: Gateway
    resumable_streams: ResumableStreams
    sessions: SessionLoader
    model_list: ModelListCache
    admission: AdmissionController
    ledger: Ledger
    reporter: UsageReporter
    metrics: Metrics
    request_memory: RequestMemory
    live_config: LiveConfiguration
    key_store: KeyStore
    key_follower: KeyFollower
    cluster_status: ClusterStatus

    @property
    def snapshot(self) -> ConfigSnapshot:
        return self.gateway.snapshot

    async def reload(self, config: Configuration | None = None) -> list[str]:
        """Applies `config`, or else reads the TOML file, `.env` and the environment again.

        Returns the changed settings that need a restart. Raises `ConfigError` for an invalid
        configuration, and then changes nothing.
        """
        load = (lambda: config) if config else partial(reload_config, self.live_config.config)
        return await self.live_config.reload(load, build_config_snapshot)

    def stream(
        self, model: str, prompt: str | None = None, *, key_name: str | None = None, **fields: Any
    ) -> "AsyncStream":
        """Like `AsyncClient.stream`. `key_name` applies that key's limits and accounting."""
        # Imported here, because the server does not need the client.
        from streamweir.client import AsyncStream
        from streamweir.in_process import InProcessSource

        return AsyncStream(
            InProcessSource(self.gateway, self.resumable_streams, key_name, model, prompt, fields)
        )


def build_config_snapshot(config: Configuration) -> ConfigSnapshot:
    """Raises `ConfigError` for each error that can be found without opening a connection."""
    settings = config.settings
    router = ModelRouter(config, load_providers(config))
    translator, prices = Translator(settings), PriceCalculator(settings)
    keys = KeyRegistry(config, router, prices)
    check_session_settings(config)
    resolve_tracing_endpoint(config)
    hook = Hook.from_settings("before_request", settings.hooks)
    return ConfigSnapshot(settings, router, translator, prices, keys, hook)


@asynccontextmanager
async def open_runtime(
    config: Configuration | str | os.PathLike[str] | None = None,
    *,
    http: "httpx2.AsyncClient | None" = None,
) -> AsyncIterator[Runtime]:
    """`config` is the path of a TOML file. Without it, the settings are those of `serve`.

    If `http` is given, it sends every request to a provider. The runtime does not close it.
    On exit, open streams are aborted and all usage is written to the ledger.
    """
    if http is not None and not inspect.iscoroutinefunction(getattr(http, "send", None)):
        raise TypeError(f"`http` must be an httpx2.AsyncClient, not {type(http).__name__}.")
    if not isinstance(config, Configuration):
        config = load_config(None if config is None else Path(config))
    snapshot, settings = build_config_snapshot(config), config.settings
    async with AsyncExitStack() as stack:
        transport = create_transport(settings.timeouts.connect, http)
        stack.push_async_callback(transport.close)
        database = await stack.enter_async_context(open_database(settings))

        if tracer := open_tracer(config):
            stack.push_async_callback(asyncio.to_thread, tracer.close)
        ledger = Ledger(database, follows_spending=False)
        stack.push_async_callback(ledger.close)
        quotas = await _open_quotas(stack, settings, ledger)
        metrics = Metrics(name for names in snapshot.router.aliases.values() for name in names)
        request_log = RequestLog(database, settings.telemetry.request_log)
        stack.push_async_callback(request_log.close)
        reporter = UsageReporter(metrics, tracer, request_log)
        stack.callback(reporter.flush)
        accounts = AccountManager(ledger, reporter)
        stack.push_async_callback(accounts.close)
        admission = AdmissionController(quotas.by_name, accounts, reporter)

        gateway = Gateway(snapshot, transport, [admission], reporter.record_refusal)
        store = await open_store(settings, gateway.active_streams.abort)
        stack.push_async_callback(store.close)
        resumable_streams = ResumableStreams(gateway, store)
        sessions = SessionLoader(config, gateway, resumable_streams, database)
        stack.push_async_callback(sessions.close)
        if settings.sessions.retention_days:
            await sessions.load_service()
        model_list = stack.enter_context(closing(ModelListCache(transport)))
        key_store = KeyStore(database)
        live_config = LiveConfiguration(config, gateway, quotas, sessions, metrics, key_store)
        stack.push_async_callback(live_config.close)
        key_follower = await _follow_stored_keys(stack, settings, live_config)
        cluster_status = _open_cluster_status(stack, settings, gateway)
        loop = asyncio.get_running_loop()
        preload_timer = loop.call_later(
            _PRELOAD_DELAY_SECONDS, loop.run_in_executor, None, preload_request_path
        )
        stack.callback(preload_timer.cancel)

        stack.push_async_callback(gateway.active_streams.drain, 0)
        yield Runtime(
            gateway,
            resumable_streams,
            sessions,
            model_list,
            admission,
            ledger,
            reporter,
            metrics,
            RequestMemory(settings.limits.request_memory_bytes),
            live_config,
            key_store,
            key_follower,
            cluster_status,
        )


def preload_request_path() -> None:
    """Does ahead of time, on a thread, what the first stream would do on the event loop."""
    load_catalog_sections()
    event_types = get_args(get_args(Event)[0])
    models: list[type[WireModel]] = [StreamRequest, AssistantMessage, *event_types]
    for model in models:
        model.model_rebuild()
    load_sellers()


async def _open_quotas(stack: AsyncExitStack, settings: Settings, ledger: Ledger) -> QuotaRegistry:
    if not settings.valkey_url:
        return QuotaRegistry(ledger)
    # Imported here, because `redis` is slow to import.
    from streamweir.accounting.distributed_quota import open_quota_factory

    create_quota = await stack.enter_async_context(open_quota_factory(settings, ledger))
    return QuotaRegistry(ledger, create_quota)


async def _follow_stored_keys(
    stack: AsyncExitStack, settings: Settings, live_config: LiveConfiguration
) -> KeyFollower:
    reader = KeyChangeReader(settings)
    live_config.apply_key_changes(await asyncio.to_thread(reader.read_initial_keys))
    return stack.enter_context(closing(KeyFollower(reader, live_config.apply_key_changes)))


def _open_cluster_status(
    stack: AsyncExitStack, settings: Settings, gateway: Gateway
) -> ClusterStatus:
    cluster_status = ClusterStatus(gateway)
    if settings.valkey_url:
        from streamweir.storage.streams.valkey.peer_queries import PeerQueryChannel

        channel = PeerQueryChannel(settings, cluster_status.answer_query)
        stack.push_async_callback(channel.close)
        cluster_status.query_peers = channel.query_peers
    return cluster_status
