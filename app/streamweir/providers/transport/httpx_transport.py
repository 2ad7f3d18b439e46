"""The httpx2 transport: for proxies, unstreamed requests, and a client that the caller supplies."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import aclosing, suppress
from typing import Any, Final

import httpx2

from streamweir.common.errors import GatewayError
from streamweir.common.request_memory import release_encoded_body
from streamweir.providers.adapters.registry import build_headers
from streamweir.providers.provider import PreparedRequest, Target
from streamweir.providers.transport import BodyConsumer, UpstreamResponse, http_common
from streamweir.providers.transport.compression import UnsupportedEncodingError, create_decompressor
from streamweir.providers.transport.proxies import HttpOrigin, find_proxy_url, parse_origin

_UPLOAD_CHUNK_BYTES: Final = 256 * 1024
_POOL_LIMITS: Final = httpx2.Limits(
    max_connections=None, keepalive_expiry=http_common.IDLE_TIMEOUT_SECONDS
)
# httpx2 does not translate an `ssl.SSLError` that occurs after the handshake.
_REQUEST_ERRORS: Final = (httpx2.HTTPError, OSError)


class HttpxTransport:
    def __init__(self, connect_timeout: float, client: httpx2.AsyncClient | None) -> None:
        self._connect_timeout = connect_timeout
        # The attempt enforces the read timeouts, so a default of `client` must not apply.
        self._timeout = httpx2.Timeout(None, connect=connect_timeout)
        self._client = client
        # Used without `client`. Each has the address that it connects to: the origin or its proxy.
        self._pools: dict[HttpOrigin, tuple[httpx2.AsyncHTTPTransport, HttpOrigin]] = {}
        self._close_tasks: set[asyncio.Task[None]] = set()

    async def close(self) -> None:
        if self._close_tasks:
            await asyncio.wait(self._close_tasks)
        for pool, _ in list(self._pools.values()):
            await pool.aclose()

    async def open(
        self, target: Target, prepared: PreparedRequest, on_sent: Callable[[], None]
    ) -> UpstreamResponse:
        if signer := target.provider.signer:
            url, headers, body = await http_common.sign_request(signer, target.model, prepared)
        else:
            url = http_common.build_request_url(target, prepared.url_replacement)
            headers = build_headers(target.provider, prepared.headers)
            body = await http_common.encode_body(prepared)
        response = await self.send_request("POST", url, headers, body, on_sent)
        if response.status < 300:
            release_encoded_body()
        return response

    async def send_request(
        self,
        method: str,
        url: str,
        headers: Mapping[str, str],
        body: bytes = b"",
        on_sent: Callable[[], None] = lambda: None,
    ) -> UpstreamResponse:
        peer = origin = parse_origin(url)
        request = self._build_request(method, url, headers, body)
        try:
            async with asyncio.timeout(None) as deadline:
                tracer = _ConnectTracer(deadline, self._connect_timeout, on_sent)
                request.extensions["trace"] = tracer.on_trace_event
                if self._client:
                    response = await self._client.send(request, stream=True, follow_redirects=False)
                else:
                    pool, peer = await self._get_pool(origin)
                    response = await pool.handle_async_request(request)
        except _REQUEST_ERRORS as error:
            raise self._translate_error(error, peer) from None
        tracer.mark_sent()
        return _HttpxResponse(response, self._close_tasks)

    def _build_request(
        self, method: str, url: str, headers: Mapping[str, str], body: bytes
    ) -> httpx2.Request:
        headers = http_common.validate_headers(headers)
        content: bytes | AsyncIterator[bytes] = body
        if len(body) > _UPLOAD_CHUNK_BYTES:
            # The request lives as long as its response, but a finished generator frees `body`.
            content, headers["content-length"] = _iterate_slices(body), str(len(body))
        build = self._client.build_request if self._client else httpx2.Request
        extensions = {"timeout": self._timeout.as_dict()}
        try:
            return build(method, url, headers=headers, content=content, extensions=extensions)
        except httpx2.InvalidURL:
            message = "The provider's `base_url` does not form a valid URL."
            raise GatewayError("upstream_error", message, retryable=False) from None

    async def _get_pool(self, origin: HttpOrigin) -> tuple[httpx2.AsyncHTTPTransport, HttpOrigin]:
        if origin not in self._pools:
            pool_and_peer = await asyncio.to_thread(_create_pool, origin)
            self._pools.setdefault(origin, pool_and_peer)
        return self._pools[origin]

    def _translate_error(self, error: Exception, peer: HttpOrigin) -> GatewayError:
        """The text of `error` is not quoted, since it may contain a header or a URL."""
        if isinstance(error, httpx2.ProxyError) and (status := str(error)[:3]).isdecimal():
            proxy = "The proxy" if self._client else f"The proxy at {peer}"
            message = f"{proxy} answered {status}."
            return GatewayError("upstream_error", message, retryable=int(status) >= 500)
        if isinstance(error, httpx2.ConnectTimeout | TimeoutError):
            return http_common.create_connect_error(peer, TimeoutError(), self._connect_timeout)
        if isinstance(error, httpx2.ConnectError):
            cause = _find_os_error(error) or OSError()
            return http_common.create_connect_error(peer, cause, self._connect_timeout)
        if isinstance(error, httpx2.RemoteProtocolError | httpx2.NetworkError | OSError):
            is_invalid = isinstance(error, httpx2.RemoteProtocolError) and (
                "disconnected" not in str(error)
            )
            info = http_common.describe_read_failure(None, is_invalid=is_invalid)
            return GatewayError.from_info(info)
        message = f"The request to {peer} failed with {type(error).__name__}."
        return GatewayError("upstream_error", message)


class _ConnectTracer:
    """Applies one timeout to TCP, TLS and `CONNECT`. httpx2's own omits the `CONNECT` response."""

    def __init__(
        self, deadline: asyncio.Timeout, connect_timeout: float, on_sent: Callable[[], None]
    ) -> None:
        self._deadline = deadline
        self._connect_timeout = connect_timeout
        self._on_sent: Callable[[], None] | None = on_sent

    async def on_trace_event(self, name: str, info: Mapping[str, Any]) -> None:
        if self._on_sent is None or self._deadline.expired():
            return
        if name.endswith(".connect_tcp.started"):
            self._deadline.reschedule(asyncio.get_running_loop().time() + self._connect_timeout)
        elif (
            name.endswith(".send_request_headers.started") and info["request"].method != b"CONNECT"
        ):
            self._deadline.reschedule(None)
            self.mark_sent()

    def mark_sent(self) -> None:
        """Also called once the response arrives, because a mock transport emits no trace events."""
        on_sent, self._on_sent = self._on_sent, None
        if on_sent:
            on_sent()


class _HttpxResponse:
    def __init__(self, response: httpx2.Response, close_tasks: set[asyncio.Task[None]]) -> None:
        self.status = response.status_code
        self.headers = dict(response.headers.multi_items())
        self._response = response
        self._chunks = _iterate_body(response)
        self._close_tasks = close_tasks
        self._is_closed = False

    async def consume(self, consumer: BodyConsumer) -> bool:
        try:
            async for chunk in self._chunks:
                if consumer(chunk):
                    return True
        except UnsupportedEncodingError as error:
            raise GatewayError("upstream_malformed", str(error), retryable=False) from None
        except _REQUEST_ERRORS as error:
            is_invalid = isinstance(error, httpx2.DecodingError)
            info = http_common.describe_read_failure(self, is_invalid=is_invalid)
            raise GatewayError.from_info(info) from None
        return False

    def close(self, *, may_finish: bool = False) -> None:
        if not self._is_closed:
            self._is_closed = True
            task = asyncio.create_task(self._release_connection(may_finish))
            self._close_tasks.add(task)
            task.add_done_callback(self._close_tasks.discard)

    async def _release_connection(self, may_finish: bool) -> None:
        try:
            if may_finish:
                with suppress(GatewayError, TimeoutError):
                    async with asyncio.timeout(http_common.DRAIN_TIMEOUT_SECONDS):
                        await self.consume(lambda _: False)
        finally:
            with suppress(*_REQUEST_ERRORS):
                await self._chunks.aclose()
                await self._response.aclose()


def _create_pool(origin: HttpOrigin) -> tuple[httpx2.AsyncHTTPTransport, HttpOrigin]:
    """An explicit `proxy` keeps httpx2 from applying its own, narrower `NO_PROXY` rules."""
    tls, proxy, peer = http_common.load_tls_context(), None, origin
    if proxy_url := find_proxy_url(origin):
        try:
            peer = parse_origin(proxy_url)
            proxy = httpx2.Proxy(proxy_url, ssl_context=tls if peer.is_secure else None)
        except (KeyError, ValueError, httpx2.InvalidURL):
            message = "The proxy in the environment must be an http:// or https:// URL."
            raise GatewayError("upstream_error", message, retryable=False) from None
    return httpx2.AsyncHTTPTransport(verify=tls, limits=_POOL_LIMITS, proxy=proxy), peer


async def _iterate_slices(body: bytes) -> AsyncIterator[bytes]:
    for offset in range(0, len(body), _UPLOAD_CHUNK_BYTES):
        yield body[offset : offset + _UPLOAD_CHUNK_BYTES]


async def _iterate_body(response: httpx2.Response) -> AsyncGenerator[bytes, None]:
    """Decompresses as the direct transport does, with the same size limit."""
    if response.is_stream_consumed:
        # A mock transport or an event hook has already read and decoded the body.
        yield response.content
        return
    decompressor = create_decompressor(response.headers.get("content-encoding", ""))
    async with aclosing(response.aiter_raw()) as chunks:
        async for chunk in chunks:
            if data := decompressor.decompress(chunk) if decompressor else chunk:
                yield data
            if decompressor and decompressor.has_failed:
                raise httpx2.DecodingError("invalid compressed data")


def _find_os_error(error: BaseException | None) -> OSError | None:
    """Returns the error that httpx2, httpcore2 and anyio have wrapped."""
    while error and not (isinstance(error, OSError) and error.errno):
        if isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        else:
            error = error.__cause__ or error.__context__
    return error if isinstance(error, OSError) else None
