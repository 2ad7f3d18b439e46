"""Builds a session's model requests, and sends them through the gateway as single attempts."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Final

from pydantic import ValidationError

from streamweir.common.errors import GatewayError, UnsupportedRequestError
from streamweir.common.validation_messages import list_validation_issues
from streamweir.gateway.event_dispatcher import EventSink
from streamweir.gateway.gateway import Gateway
from streamweir.gateway.generation import Generation
from streamweir.gateway.request_context import Caller
from streamweir.providers.provider import Target
from streamweir.stream import Message, StreamRequest, Tool
from streamweir.stream.request import RequestOptions
from streamweir.stream.sessions import SessionOptions

_FORWARDED_OPTIONS: Final = tuple(RequestOptions.model_fields.keys() - {"tools", "resumable"})


def build_model_request(
    options: SessionOptions,
    messages: Sequence[Message],
    tools: Sequence[Tool],
    *,
    is_prompted: bool,
) -> StreamRequest:
    """Raises `GatewayError` if `options` conflict with each other or with `tools`."""
    values = {name: getattr(options, name) for name in _FORWARDED_OPTIONS}
    if not is_prompted and options.tool_choice != "none":
        # If every turn forced a tool call, the run could never complete.
        values["tool_choice"] = None
    try:
        # `messages` are already valid, and validating a long history would block the event loop.
        request = StreamRequest(**values, messages=list(messages[:1]), tools=list(tools) or None)
    except ValidationError as error:
        issue = list_validation_issues(error, StreamRequest, values)[0]
        raise GatewayError("invalid_request", f"The session {issue.message}") from None
    return request.model_copy(update={"messages": list(messages)})


class GatewayModelClient:
    """The `ModelClient` of a real run. `sleep` waits for each backoff delay."""

    def __init__(
        self,
        gateway: Gateway,
        caller: Caller,
        sleep: Callable[[float], Awaitable[None]],
        session_id: str,
        model: str,
        fallbacks: Sequence[str],
    ) -> None:
        router = gateway.snapshot.router
        targets = router.resolve_targets(model, fallbacks, session_id.encode())
        self.attempts = gateway.create_attempt_iterator(targets, sleep)
        self.attempts.is_balanced = router.is_balanced(model)
        self._gateway = gateway
        self._caller = caller
        self._first_target = targets[0]

    def get_context_window(self) -> int | None:
        return self._gateway.snapshot.get_context_window(self.attempts.target)

    async def start_attempt(self, request: StreamRequest, sink: EventSink) -> Generation:
        context = await self.attempts.select_target(
            lambda target: self._gateway.admit(
                self._caller, request, target=target, alternates=self.attempts.list_fallbacks()
            ),
            self._can_skip,
        )
        return self._gateway.start_generation(context, sink)

    def _can_skip(self, target: Target, error: GatewayError) -> bool:
        is_invalid_fallback = target != self._first_target and error.info.code == "invalid_request"
        return is_invalid_fallback or isinstance(error, UnsupportedRequestError)
