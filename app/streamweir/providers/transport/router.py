"""Selects the transport for each request."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Final

from streamweir.common.deferred_imports import import_in_thread
from streamweir.providers.adapters.registry import build_headers
from streamweir.providers.provider import PreparedRequest, Provider, Target
from streamweir.providers.transport import Transport, UpstreamResponse
from streamweir.providers.transport.demo import DEMO_PROVIDER, DemoTransport
from streamweir.providers.transport.direct import DirectTransport
from streamweir.providers.transport.proxies import find_proxy_url, parse_origin

if TYPE_CHECKING:
    import httpx2

    from streamweir.providers.transport.httpx_transport import HttpxTransport

_HTTPX_TRANSPORT_MODULE: Final = "streamweir.providers.transport.httpx_transport"


class TransportRouter:
    """Streams use `DirectTransport`, unless they need a proxy or the caller's `http` client."""

    def __init__(self, connect_timeout: float, http: "httpx2.AsyncClient | None") -> None:
        self._connect_timeout = connect_timeout
        self._http = http
        self._direct = DirectTransport(connect_timeout)
        self._httpx: HttpxTransport | None = None
        self._by_base_url: dict[str, Transport] = {DEMO_PROVIDER.base_url: DemoTransport()}

    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        base_url = target.provider.base_url
        transport = self._by_base_url.get(base_url) or await self._select_transport(base_url)
        return await transport.open(target, prepared, on_sent)

    async def open_model_list(self, provider: Provider, url: str) -> UpstreamResponse:
        headers = build_headers(provider, {"accept": "application/json"})
        return await (await self._load_httpx_transport()).send_request("GET", url, headers)

    async def close(self) -> None:
        await self._direct.close()
        if self._httpx:
            await self._httpx.close()

    async def _select_transport(self, base_url: str) -> Transport:
        is_direct = self._http is None and find_proxy_url(parse_origin(base_url)) is None
        transport: Transport = self._direct if is_direct else await self._load_httpx_transport()
        self._by_base_url[base_url] = transport
        return transport

    async def _load_httpx_transport(self) -> "HttpxTransport":
        if self._httpx is None:
            # Importing httpx2 is slow, so it neither delays startup nor blocks the event loop.
            module = await import_in_thread(_HTTPX_TRANSPORT_MODULE)
            self._httpx = self._httpx or module.HttpxTransport(self._connect_timeout, self._http)
        return self._httpx


def create_transport(
    connect_timeout: float, http: "httpx2.AsyncClient | None" = None
) -> TransportRouter:
    """If `http` is given, it sends every HTTP request, and the caller must close it."""
    return TransportRouter(connect_timeout, http)
