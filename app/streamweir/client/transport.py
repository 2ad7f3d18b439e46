"""The client's I/O, with a blocking and an async implementation of one interface.

The rest of the client consists of coroutines that await only this interface. The blocking
implementation never suspends, so `run_coroutine_sync` needs no event loop and no thread.
"""

import inspect
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Generator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import anyio
import httpx2

T = TypeVar("T")


class ClientResponse(NamedTuple):
    status: int
    headers: httpx2.Headers
    # Returns b"" at the end of the body.
    read: Callable[[], Awaitable[bytes]]
    close: Callable[[], Awaitable[None]]


class ClientTransport(Protocol):
    @property
    def http(self) -> httpx2.Client | httpx2.AsyncClient: ...

    async def send(self, request: httpx2.Request) -> ClientResponse: ...

    async def sleep(self, seconds: float) -> None: ...

    async def call_function(self, function: Callable[[], Any]) -> Any:
        """Runs one of the user's functions."""

    def shield(self) -> AbstractContextManager[object]:
        """Shields cleanup code from the cancellation of its task."""

    async def close(self) -> None: ...


class AsyncTransport:
    def __init__(self, http: httpx2.AsyncClient) -> None:
        self.http = http

    async def send(self, request: httpx2.Request) -> ClientResponse:
        response = await self.http.send(request, stream=True)
        body: AsyncGenerator[bytes] = response.aiter_bytes()

        async def close() -> None:
            # `aclose` raises `RuntimeError` if another task is reading the generator.
            with suppress(RuntimeError):
                await body.aclose()
            await response.aclose()

        return ClientResponse(
            response.status_code, response.headers, lambda: anext(body, b""), close
        )

    async def sleep(self, seconds: float) -> None:
        await anyio.sleep(seconds)

    async def call_function(self, function: Callable[[], Any]) -> Any:
        # A blocking function must not block the loop. An async one just returns its coroutine.
        value = await anyio.to_thread.run_sync(function, abandon_on_cancel=True)
        return await value if inspect.isawaitable(value) else value

    def shield(self) -> AbstractContextManager[object]:
        return anyio.CancelScope(shield=True)

    async def close(self) -> None:
        await self.http.aclose()


class SyncTransport:
    def __init__(self, http: httpx2.Client) -> None:
        self.http = http

    async def send(self, request: httpx2.Request) -> ClientResponse:
        response = self.http.send(request, stream=True)
        body = cast(Generator[bytes], response.iter_bytes())

        async def read() -> bytes:
            return next(body, b"")

        async def close() -> None:
            # `close` raises `ValueError` if another thread is reading the generator.
            with suppress(ValueError):
                body.close()
            response.close()

        return ClientResponse(response.status_code, response.headers, read, close)

    async def sleep(self, seconds: float) -> None:
        time.sleep(seconds)  # noqa: ASYNC251

    async def call_function(self, function: Callable[[], Any]) -> Any:
        value = function()
        if not inspect.isawaitable(value):
            return value
        # Use another thread, because in a notebook the current one already runs an event loop.
        with anyio.from_thread.start_blocking_portal() as portal:
            return portal.call(lambda: value)

    def shield(self) -> AbstractContextManager[object]:
        return nullcontext()

    async def close(self) -> None:
        self.http.close()


def run_coroutine_sync(coroutine: Coroutine[Any, Any, T]) -> T:
    """Runs a coroutine that does I/O only through a `SyncTransport`, and returns its result."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        value: T = stop.value
        return value
    raise RuntimeError("a coroutine of the blocking client was suspended")
