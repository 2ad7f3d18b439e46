"""A client for a streamweir gateway, blocking or async. It resumes dropped streams by itself."""

from streamweir.client.async_client import AsyncClient
from streamweir.client.errors import (
    ConnectionFailedError,
    RefusedError,
    ResponseError,
    StreamweirError,
)
from streamweir.client.runs import AsyncRun
from streamweir.client.sessions import AsyncSession
from streamweir.client.streams import AsyncStream
from streamweir.client.sync_client import Client, Run, Session, Stream

__all__ = [
    "AsyncClient",
    "AsyncRun",
    "AsyncSession",
    "AsyncStream",
    "Client",
    "ConnectionFailedError",
    "RefusedError",
    "ResponseError",
    "Run",
    "Session",
    "Stream",
    "StreamweirError",
]
