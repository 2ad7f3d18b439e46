"""Sends requests to the gateway, and translates their failures to the client's exceptions."""

from collections.abc import Awaitable, Callable, Mapping
from typing import Any, Final, TypeVar

import httpx2

from streamweir.client.errors import (
    ConnectionFailedError,
    RefusedError,
    StreamweirError,
    build_aborted_error,
    build_connection_failed_error,
    build_malformed_response_error,
)
from streamweir.client.options import ClientOptions
from streamweir.client.request_body import drop_none_values, encode_body
from streamweir.client.transport import ClientResponse, ClientTransport
from streamweir.stream import ErrorInfo
from streamweir.stream.responses import ErrorBody
from streamweir.stream.tolerant_parser import TolerantParser

T = TypeVar("T")

NETWORK_ERRORS: Final = (httpx2.TransportError, httpx2.DecodingError)
_CONNECT_ERRORS: Final = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)


class GatewayConnection:
    def __init__(self, options: ClientOptions, transport: ClientTransport) -> None:
        self.options = options
        self.transport = transport
        # The `close` method of each stream that has started and not ended.
        self.close_callbacks: set[Callable[[], Awaitable[None]]] = set()

    def build_request(
        self,
        method: str,
        path: str,
        body: Mapping[str, Any] | None = None,
        *,
        query: Mapping[str, Any] | None = None,
        headers: Mapping[str, str | None] | None = None,
        timeout: float | None = None,
    ) -> httpx2.Request:
        """Entries of `query` and `headers` whose value is None are omitted."""
        all_headers = {**self.options.headers, **drop_none_values(headers or {})}
        content = None
        if body is not None:
            content = encode_body(body)
            all_headers["content-type"] = "application/json"
        return self.transport.http.build_request(
            method,
            self.options.url + path,
            content=content,
            params=drop_none_values(query or {}),
            headers=all_headers,
            timeout=timeout or self.options.idle_timeout,
        )

    async def send(self, request: httpx2.Request) -> ClientResponse:
        """Returns a 2xx response with its body unread, or raises `StreamweirError`."""
        if self.transport.http.is_closed:
            raise StreamweirError(build_aborted_error("The client is closed."))
        try:
            response = await self.transport.send(request)
        except NETWORK_ERRORS as error:
            raise self.build_connection_error(error) from error
        if response.status >= 300:
            raise self._build_status_error(response.status, await self.read_body(response))
        return response

    async def fetch_bytes(self, request: httpx2.Request) -> bytes:
        return await self.read_body(await self.send(request))

    async def fetch_model(self, request: httpx2.Request, model: type[T]) -> T:
        value = _parse_body(await self.fetch_bytes(request), model)
        if value is None:
            raise build_malformed_response_error(
                f"{self.options.url} sent a response that cannot be parsed."
            )
        return value

    async def read_body(self, response: ClientResponse) -> bytes:
        chunks = []
        try:
            while chunk := await response.read():
                chunks.append(chunk)
        except NETWORK_ERRORS as error:
            raise self.build_connection_error(error) from error
        return b"".join(chunks)

    def build_connection_error(self, error: Exception) -> ConnectionFailedError:
        cause = (str(error) or type(error).__name__).rstrip(".")
        if isinstance(error, _CONNECT_ERRORS):
            return build_connection_failed_error(
                f"Cannot reach {self.options.url}: {cause}.", was_sent=False
            )
        return build_connection_failed_error(
            f"The connection to {self.options.url} broke: {cause}."
        )

    async def close(self) -> None:
        with self.transport.shield():
            for close in list(self.close_callbacks):
                await close()
            await self.transport.close()

    def _build_status_error(self, status: int, body: bytes) -> RefusedError | ConnectionFailedError:
        if error_body := _parse_body(body, ErrorBody):
            return RefusedError(error_body.error, status)
        message = f"{self.options.url} returned status {status} without a gateway error body."
        if status in (502, 503, 504):
            # A proxy lost its connection to the gateway, which may have received the request.
            return build_connection_failed_error(message)
        return RefusedError(ErrorInfo(code="unavailable", message=message, retryable=False), status)


def _parse_body(body: bytes, model: type[T]) -> T | None:
    try:
        return TolerantParser[T](model).parse(body)
    except ValueError:
        return None
