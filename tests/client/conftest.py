import asyncio
import inspect
import os

import pytest

from streamweir.client import AsyncClient, AsyncRun, AsyncSession, AsyncStream, Client
from tests.support.fault_proxy import FaultProxy


@pytest.fixture(autouse=True)
def _clear_streamweir_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("STREAMWEIR_")]:
        monkeypatch.delenv(name)


class SyncAdapter:
    """Wraps an async client object in the blocking interface, so that tests cover both clients."""

    def __init__(self, inner, runner):
        self._inner, self._runner = inner, runner

    def __getattr__(self, name):
        value = getattr(self._inner, name)
        return (
            (lambda *args, **kwargs: self._resolve_value(value(*args, **kwargs)))
            if callable(value)
            else value
        )

    def __enter__(self):
        return self._resolve_value(self._inner.__aenter__())

    def __exit__(self, *exception_info):
        self._resolve_value(self._inner.__aexit__(*exception_info))

    def __iter__(self):
        events = aiter(self._inner)
        try:
            while event := self._resolve_value(anext(events, None)):
                yield event
        finally:
            self._resolve_value(events.aclose())

    def _resolve_value(self, value):
        if inspect.isawaitable(value):
            value = self._runner.run(_await_value(value))
        is_async = isinstance(value, AsyncClient | AsyncStream | AsyncRun | AsyncSession)
        return SyncAdapter(value, self._runner) if is_async or inspect.isasyncgen(value) else value


async def _await_value(value):
    return await value


@pytest.fixture(params=["blocking", "async"])
def create_client(request):
    clients = []
    with asyncio.Runner() as runner:

        def create(*arguments, **options):
            if request.param == "blocking":
                clients.append(Client(*arguments, **options))
            else:
                clients.append(SyncAdapter(AsyncClient(*arguments, **options), runner))
            return clients[-1]

        yield create
        for client in clients:
            client.close()


@pytest.fixture
def client(create_client, gateway):
    return create_client(gateway.url)


@pytest.fixture
def start_fault_proxy(gateway):
    proxies = []

    def start(*faults, target=gateway):
        proxies.append(FaultProxy(target.port, faults))
        return proxies[-1]

    yield start
    for proxy in proxies:
        proxy.close()
