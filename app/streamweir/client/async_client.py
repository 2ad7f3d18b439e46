"""The async client. The blocking client wraps it."""

from datetime import date
from typing import Any, Final, Self
from urllib.parse import quote

import httpx2

from streamweir.client.connection import GatewayConnection
from streamweir.client.options import (
    IDLE_TIMEOUT_SECONDS,
    RESUME_TIMEOUT_SECONDS,
    ClientOptions,
    build_auth_headers,
    resolve_gateway_url,
)
from streamweir.client.request_body import build_stream_body, drop_none_values
from streamweir.client.resumable_connection import ResumableConnection
from streamweir.client.runs import GuardFileSource, SessionContext
from streamweir.client.sessions import AsyncSession
from streamweir.client.streams import EVENT_PARSER, AsyncStream
from streamweir.client.tools import ClientToolRegistry, Tools
from streamweir.client.transport import AsyncTransport, ClientTransport
from streamweir.stream import AssistantMessage, Event
from streamweir.stream.models import ModelInfo, ModelList
from streamweir.stream.responses import StreamCreated
from streamweir.stream.sessions import SessionCreated, SessionList
from streamweir.stream.usage_report import UsageReport

DEFAULT_MAX_ROUNDS: Final = 25


class AsyncClient:
    """`url` defaults to `STREAMWEIR_URL` or local port 8000, and `api_key` to `STREAMWEIR_API_KEY`.

    A connection that receives nothing for `idle_timeout` seconds is treated as dropped, and
    reconnection is attempted for `resume_timeout` seconds. `close` also closes `http`.
    """

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        idle_timeout: float = IDLE_TIMEOUT_SECONDS,
        resume_timeout: float = RESUME_TIMEOUT_SECONDS,
        http: httpx2.AsyncClient | None = None,
    ) -> None:
        options = ClientOptions(
            resolve_gateway_url(url), build_auth_headers(api_key), idle_timeout, resume_timeout
        )
        self.url = options.url
        self._connection = GatewayConnection(options, self._create_transport(options, http))

    def stream(self, model: str, prompt: str | None = None, **fields: Any) -> AsyncStream:
        """Returns a stream that starts when entered or first read. `fields` are request fields."""
        request = self._build_stream_request("/v1/stream", model, prompt, fields)
        return AsyncStream(ResumableConnection[Event](self._connection, EVENT_PARSER, request))

    async def complete(
        self, model: str, prompt: str | None = None, **fields: Any
    ) -> AssistantMessage:
        """Returns the final message. Raises `ResponseError` after an `error` event."""
        stream = self.stream(model, prompt, **fields)
        message = await stream.result()
        stream.raise_for_error()
        return message

    async def create_stream(
        self, model: str, prompt: str | None = None, **fields: Any
    ) -> StreamCreated:
        """Starts a stream that another client can read from `url` without an API key."""
        request = self._build_stream_request("/v1/streams", model, prompt, fields)
        created = await self._connection.fetch_model(request, StreamCreated)
        # `created.url` repeats the path prefix of `self.url` if the gateway is mounted, but not
        # if a proxy strips the prefix.
        query = created.url.partition("?")[2]
        return StreamCreated(id=created.id, url=f"{self.url}/v1/stream?{query}")

    def attach(self, stream_id: str) -> AsyncStream:
        """Reads a resumable stream from its start. Closing it does not cancel it."""
        return AsyncStream(
            ResumableConnection[Event](self._connection, EVENT_PARSER, stream_id, is_owner=False)
        )

    async def models(self) -> list[ModelInfo]:
        """Returns the models that the API key may use."""
        request = self._connection.build_request("GET", "/v1/models")
        return (await self._connection.fetch_model(request, ModelList)).data

    async def usage(self, since: date | None = None, until: date | None = None) -> UsageReport:
        """Returns the API key's token usage and cost, by day and model."""
        query = {"since": since, "until": until}
        request = self._connection.build_request("GET", "/v1/usage", query=query)
        return await self._connection.fetch_model(request, UsageReport)

    async def create_session(
        self,
        model: str,
        *,
        tools: Tools | None = None,
        files: GuardFileSource | None = None,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
        **options: Any,
    ) -> AsyncSession:
        """`files` supplies the current file contents to the edit guard before every round.

        A prompt gets at most `max_rounds` rounds of calls to the functions among `tools`.
        """
        tools = list(tools or ())
        options = {"guard": {} if files else None, **options}
        body = drop_none_values(
            {"model": model, "tools": ClientToolRegistry(tools).declarations or None, **options}
        )
        request = self._connection.build_request("POST", "/v1/sessions", body)
        created = await self._connection.fetch_model(request, SessionCreated)
        return self.session(created.id, tools=tools, files=files, max_rounds=max_rounds)

    def session(
        self,
        session_id: str,
        *,
        tools: Tools | None = None,
        files: GuardFileSource | None = None,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> AsyncSession:
        """Returns an existing session. `tools` supplies the functions for its declared tools."""
        path = f"/v1/sessions/{quote(session_id, safe='')}"
        context = SessionContext(
            self._connection, path, ClientToolRegistry(tools), files, max_rounds
        )
        return AsyncSession(session_id, context)

    async def sessions(self, limit: int | None = None, cursor: str | None = None) -> SessionList:
        """Returns one page of the API key's sessions, newest first."""
        query = {"limit": limit, "cursor": cursor}
        request = self._connection.build_request("GET", "/v1/sessions", query=query)
        return await self._connection.fetch_model(request, SessionList)

    async def close(self) -> None:
        """Cancels all running streams and closes all connections."""
        await self._connection.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    def _create_transport(self, options: ClientOptions, http: Any) -> ClientTransport:
        return AsyncTransport(http or httpx2.AsyncClient(**options.build_http_arguments()))

    def _build_stream_request(
        self, path: str, model: str, prompt: str | None, fields: dict[str, Any]
    ) -> httpx2.Request:
        body, idempotency_key = build_stream_body(model, prompt, fields)
        headers = {"idempotency-key": idempotency_key}
        return self._connection.build_request("POST", path, body, headers=headers)
