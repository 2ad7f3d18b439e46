"""The direct HTTP/1.1 client, which passes each socket read straight to the decoder.

A general client wakes a task for every read, which is the largest cost of a delta. The
measurements are in docs/internals/performance.md.
"""

import asyncio
import math
import socket
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Mapping
from functools import lru_cache, partial
from typing import Final, NamedTuple
from urllib.parse import quote, urlsplit

import aiohappyeyeballs

from streamweir.common.errors import GatewayError
from streamweir.common.request_memory import release_encoded_body
from streamweir.providers.adapters.registry import build_headers
from streamweir.providers.provider import PreparedRequest, Target, UrlReplacement
from streamweir.providers.transport import UpstreamResponse, http_common
from streamweir.providers.transport.connection import UpstreamConnection
from streamweir.providers.transport.proxies import DEFAULT_PORTS, HttpOrigin, parse_origin
from streamweir.providers.transport.response import HttpResponse

_SWEEP_INTERVAL_SECONDS: Final = 5
_HAPPY_EYEBALLS_DELAY_SECONDS: Final = 0.25

# Oldest first, each with the time of its last use.
_IdleConnections = deque[tuple[UpstreamConnection, float]]


class RequestHead(NamedTuple):
    origin: HttpOrigin
    # The request line and the headers, without `content-length` and the final blank line.
    encoded: bytes


def build_request_head(url: str, headers: Mapping[str, str]) -> RequestHead:
    parts, origin = urlsplit(url), parse_origin(url)
    host = str(origin).removesuffix(f":{DEFAULT_PORTS[parts.scheme]}")
    path = quote(parts.path or "/", safe="/%:@!$&'()*+,;=") + f"?{parts.query}".removesuffix("?")
    lines = (f"{name}: {value}" for name, value in http_common.validate_headers(headers).items())
    head = "\r\n".join([f"POST {path} HTTP/1.1", f"host: {host}", *lines, ""])
    return RequestHead(origin, head.encode())


@lru_cache(maxsize=1024)
def _get_stream_head(
    target: Target, request_headers: tuple[tuple[str, str], ...], replacement: UrlReplacement | None
) -> RequestHead:
    headers = build_headers(target.provider, dict(request_headers))
    return build_request_head(http_common.build_request_url(target, replacement), headers)


class DirectTransport:
    """Pools its connections. The number of open streams bounds the size of the pool."""

    def __init__(self, connect_timeout: float) -> None:
        self._connect_timeout = connect_timeout
        self._loop = asyncio.get_running_loop()
        self._idle: defaultdict[HttpOrigin, _IdleConnections] = defaultdict(deque)
        # Cached until the next sweep, so that a burst of connections needs few DNS lookups.
        self._addresses: dict[HttpOrigin, list[aiohappyeyeballs.AddrInfoType]] = {}
        self._sweep_timer = self._loop.call_later(_SWEEP_INTERVAL_SECONDS, self._sweep_pool)

    async def close(self) -> None:
        self._sweep_timer.cancel()
        _close_idle_connections(self._idle.values())

    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        if signer := target.provider.signer:
            url, headers, body = await http_common.sign_request(signer, target.model, prepared)
            head = build_request_head(url, headers)
        else:
            head = _get_stream_head(
                target, tuple(prepared.headers.items()), prepared.url_replacement
            )
            body = await http_common.encode_body(prepared)
        response = await self.send_request(head, body, on_sent)
        if response.status < 300:
            release_encoded_body()
        return response

    async def send_request(
        self, head: RequestHead, body: bytes, on_sent: Callable[[], None]
    ) -> HttpResponse:
        connection = self._take_idle_connection(head.origin) or await self._connect(head.origin)
        response = connection.send(
            b"%bcontent-length: %d\r\n\r\n" % (head.encoded, len(body)), body
        )
        on_sent()
        try:
            await response.read_head()
        except GatewayError:
            # The idle connections may be dead too, and each would use up one retry.
            _close_idle_connections([self._idle[head.origin]])
            raise
        return response

    def _take_idle_connection(self, origin: HttpOrigin) -> UpstreamConnection | None:
        idle = self._idle[origin]
        while idle:
            connection, _ = idle.pop()
            if connection.is_open:
                return connection
        return None

    def _release_connection(self, origin: HttpOrigin, connection: UpstreamConnection) -> None:
        self._idle[origin].append((connection, self._loop.time()))

    def _sweep_pool(self) -> None:
        self._sweep_timer = self._loop.call_later(_SWEEP_INTERVAL_SECONDS, self._sweep_pool)
        self._addresses.clear()
        used_before = self._loop.time() - http_common.IDLE_TIMEOUT_SECONDS
        _close_idle_connections(self._idle.values(), used_before)

    async def _connect(self, origin: HttpOrigin) -> UpstreamConnection:
        connection = UpstreamConnection(partial(self._release_connection, origin))
        try:
            async with asyncio.timeout(self._connect_timeout):
                await self._open_socket(connection, origin)
        except BaseException as error:
            connection.abort()
            if isinstance(error, OSError):
                raise http_common.create_connect_error(
                    origin, error, self._connect_timeout
                ) from None
            raise
        return connection

    async def _open_socket(self, connection: UpstreamConnection, origin: HttpOrigin) -> None:
        tls = await asyncio.to_thread(http_common.load_tls_context) if origin.is_secure else None
        addresses = self._addresses.get(origin)
        if addresses is None:
            addresses = self._addresses[origin] = list(
                await self._loop.getaddrinfo(origin.host, origin.port, type=socket.SOCK_STREAM)
            )
        connected_socket = await aiohappyeyeballs.start_connection(
            addresses, happy_eyeballs_delay=_HAPPY_EYEBALLS_DELAY_SECONDS
        )
        await self._loop.create_connection(lambda: connection, sock=connected_socket)
        if tls:
            await connection.start_tls(tls, origin.host)


def _close_idle_connections(
    queues: Iterable[_IdleConnections], used_before: float = math.inf
) -> None:
    for idle in queues:
        while idle and idle[0][1] <= used_before:
            idle.popleft()[0].abort()
