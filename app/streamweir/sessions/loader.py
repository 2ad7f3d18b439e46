"""Opens the session service at its first use, so that a gateway without sessions lacks its cost."""

from collections.abc import Container
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING

from streamweir.common.deferred_imports import import_in_thread
from streamweir.common.errors import GatewayError
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.resumable import ResumableStreams
from streamweir.settings import Configuration
from streamweir.storage.database.engine import Database

if TYPE_CHECKING:
    from streamweir.sessions.service import SessionService


class SessionLoader:
    def __init__(
        self, config: Configuration, gateway: Gateway, streams: ResumableStreams, database: Database
    ) -> None:
        self._arguments = config, gateway, streams, database
        self._service: SessionService | None = None
        self._stack = AsyncExitStack()
        self._is_closed = False

    async def load_service(self) -> "SessionService":
        module = await import_in_thread("streamweir.sessions.service")
        if self._service is None:
            if self._is_closed:
                raise GatewayError("unavailable", "The gateway is shutting down.")
            self._service = module.open_sessions(self._stack, *self._arguments)
        return self._service

    def close_connections(self, owners: Container[str]) -> None:
        if self._service:
            self._service.close_connections(owners)

    async def close(self) -> None:
        self._is_closed = True
        await self._stack.aclose()
