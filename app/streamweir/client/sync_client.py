"""The blocking client. Each method runs the async method of the same name on blocking I/O."""

from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from typing import Any, Generic, Self, TypeVar

import httpx2

from streamweir.client.async_client import DEFAULT_MAX_ROUNDS, AsyncClient
from streamweir.client.options import IDLE_TIMEOUT_SECONDS, RESUME_TIMEOUT_SECONDS, ClientOptions
from streamweir.client.runs import AsyncRun, GuardFileSource
from streamweir.client.sessions import AsyncSession
from streamweir.client.streams import AsyncStream, EventReader
from streamweir.client.tools import Tools
from streamweir.client.transport import ClientTransport, SyncTransport, run_coroutine_sync
from streamweir.stream import AssistantMessage, AssistantTurn, ErrorInfo, Event, Message
from streamweir.stream.agent_events import AgentEnd, AgentEvent
from streamweir.stream.messages import InputContent
from streamweir.stream.models import ModelInfo
from streamweir.stream.responses import StreamCreated
from streamweir.stream.sessions import Compacted, SessionList, SessionView, ToolResult
from streamweir.stream.usage_report import UsageReport

EventT = TypeVar("EventT")


class _SyncEventReader(Generic[EventT]):
    def __init__(self, inner: EventReader[EventT]) -> None:
        self._inner = inner

    @property
    def id(self) -> str | None:
        return self._inner.id

    @property
    def message(self) -> AssistantTurn:
        return self._inner.message

    @property
    def text(self) -> str:
        return self._inner.text

    def next(self) -> EventT | None:
        return run_coroutine_sync(self._inner.next())

    def cancel(self) -> None:
        run_coroutine_sync(self._inner.cancel())

    def close(self) -> None:
        run_coroutine_sync(self._inner.close())

    def __enter__(self) -> Self:
        run_coroutine_sync(self._inner.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __iter__(self) -> Iterator[EventT]:
        try:
            while event := run_coroutine_sync(self._inner.next()):
                yield event
        finally:
            if not self._inner.is_entered:
                self.close()


class Stream(_SyncEventReader[Event]):
    """The blocking version of `AsyncStream`. `cancel` may be called from another thread."""

    _inner: AsyncStream

    @property
    def error(self) -> ErrorInfo | None:
        return self._inner.error

    def result(self) -> AssistantMessage:
        return run_coroutine_sync(self._inner.result())

    def texts(self) -> Iterator[str]:
        yield from (event.delta for event in self if event.type == "text_delta")
        self.raise_for_error()

    def raise_for_error(self) -> None:
        self._inner.raise_for_error()


class Run(_SyncEventReader[AgentEvent]):
    """The blocking version of `AsyncRun`."""

    _inner: AsyncRun

    @property
    def messages(self) -> list[Message]:
        return self._inner.messages

    def result(self) -> AgentEnd:
        return run_coroutine_sync(self._inner.result())

    def answer(self) -> str:
        return run_coroutine_sync(self._inner.answer())

    def steer(self, content: InputContent) -> None:
        run_coroutine_sync(self._inner.steer(content))

    def follow_up(self, content: InputContent) -> None:
        self._inner.follow_up(content)


class Session:
    """The blocking version of `AsyncSession`."""

    def __init__(self, inner: AsyncSession) -> None:
        self.id = inner.id
        self._inner = inner

    def prompt(self, content: InputContent) -> Run:
        return Run(self._inner.prompt(content))

    def ask(self, content: InputContent) -> str:
        return run_coroutine_sync(self._inner.ask(content))

    def send_results(self, results: Iterable[ToolResult | Mapping[str, Any]]) -> Run:
        return Run(self._inner.send_results(results))

    def view(self) -> SessionView:
        return run_coroutine_sync(self._inner.view())

    def update(self, **options: Any) -> SessionView:
        return run_coroutine_sync(self._inner.update(**options))

    def compact(self, instructions: str | None = None) -> Compacted:
        return run_coroutine_sync(self._inner.compact(instructions))

    def abort(self) -> None:
        run_coroutine_sync(self._inner.abort())

    def delete(self) -> None:
        run_coroutine_sync(self._inner.delete())


class _BlockingTransportClient(AsyncClient):
    def _create_transport(self, options: ClientOptions, http: Any) -> ClientTransport:
        return SyncTransport(http or httpx2.Client(**options.build_http_arguments()))


class Client:
    """The blocking version of `AsyncClient`. It is thread-safe."""

    def __init__(
        self,
        url: str | None = None,
        api_key: str | None = None,
        *,
        idle_timeout: float = IDLE_TIMEOUT_SECONDS,
        resume_timeout: float = RESUME_TIMEOUT_SECONDS,
        http: httpx2.Client | None = None,
    ) -> None:
        self._inner = _BlockingTransportClient(
            url,
            api_key,
            idle_timeout=idle_timeout,
            resume_timeout=resume_timeout,
            http=http,  # type: ignore[arg-type]
        )
        self.url = self._inner.url

    def stream(self, model: str, prompt: str | None = None, **fields: Any) -> Stream:
        return Stream(self._inner.stream(model, prompt, **fields))

    def complete(self, model: str, prompt: str | None = None, **fields: Any) -> AssistantMessage:
        return run_coroutine_sync(self._inner.complete(model, prompt, **fields))

    def create_stream(self, model: str, prompt: str | None = None, **fields: Any) -> StreamCreated:
        return run_coroutine_sync(self._inner.create_stream(model, prompt, **fields))

    def attach(self, stream_id: str) -> Stream:
        return Stream(self._inner.attach(stream_id))

    def models(self) -> list[ModelInfo]:
        return run_coroutine_sync(self._inner.models())

    def usage(self, since: date | None = None, until: date | None = None) -> UsageReport:
        return run_coroutine_sync(self._inner.usage(since, until))

    def create_session(
        self,
        model: str,
        *,
        tools: Tools | None = None,
        files: GuardFileSource | None = None,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
        **options: Any,
    ) -> Session:
        create = self._inner.create_session
        return Session(
            run_coroutine_sync(
                create(model, tools=tools, files=files, max_rounds=max_rounds, **options)
            )
        )

    def session(
        self,
        session_id: str,
        *,
        tools: Tools | None = None,
        files: GuardFileSource | None = None,
        max_rounds: int = DEFAULT_MAX_ROUNDS,
    ) -> Session:
        inner = self._inner.session(session_id, tools=tools, files=files, max_rounds=max_rounds)
        return Session(inner)

    def sessions(self, limit: int | None = None, cursor: str | None = None) -> SessionList:
        return run_coroutine_sync(self._inner.sessions(limit, cursor))

    def close(self) -> None:
        run_coroutine_sync(self._inner.close())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
