"""One request to a compatible route, and the encoding of its response."""

from collections.abc import Callable, Iterator

from starlette.responses import Response

from streamweir.api.compat.large_files import LargeFileSplicer
from streamweir.api.compat.response_encoder import ResponseEncoder, encode_json, is_failure
from streamweir.api.responses import PiecewiseJsonResponse, build_json_response
from streamweir.common.errors import GatewayError
from streamweir.common.large_events import is_large_message
from streamweir.gateway.generation import Generation
from streamweir.gateway.request_context import RequestContext
from streamweir.providers.decoding.frame_recorder import ForwardedFrames
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.stream import Error, ErrorInfo, Event
from streamweir.stream.block_kinds import DELTA_EVENT_TYPES
from streamweir.stream.events import TerminalEvent

_CONTENT_EVENT_TYPES = frozenset({*DELTA_EVENT_TYPES, ForwardedFrames.type})


def has_content(events: list[Event]) -> bool:
    """Whether `events` end the time in which a failure can still be an HTTP status."""
    return any(event.type in _CONTENT_EVENT_TYPES for event in events)


def get_client_error(terminal: Error) -> ErrorInfo:
    """Clears `retryable` if tokens were billed, because the SDKs retry automatically."""
    if terminal.message.usage.total_tokens:
        return terminal.error.model_copy(update={"retryable": False})
    return terminal.error


class Exchange:
    """A translated request. `PassthroughExchange` extends it to forwarded responses."""

    def __init__(
        self, request: CompatRequest, encoder: ResponseEncoder | None, is_streamed: bool
    ) -> None:
        self.request = request
        self.encoder = encoder
        self.is_streamed = is_streamed

    def bind(self, context: RequestContext, generation: Generation) -> None:
        """Call this once the generation has started, before any other method."""
        encoder = self.encoder
        assert encoder is not None
        encoder.id, encoder.generation = context.id, generation
        encoder.is_prewarm = self.request.extras.is_prewarm

    @property
    def encode_frames(self) -> Callable[[list[Event]], bytes]:
        """The function that encodes a batch. Keeping it saves a call for each batch."""
        encoder = self.encoder
        assert encoder is not None
        return encoder.encode_prewarm_frames if encoder.is_prewarm else encoder.encode_frames

    @property
    def encode_frame_pieces(self) -> Callable[[list[Event]], bytes | Iterator[bytes]]:
        """Like `encode_frames`, for a response that can write a large file in pieces."""
        encoder = self.encoder
        assert encoder is not None
        return self.encode_frames if encoder.is_prewarm else encoder.encode_frame_pieces

    def encode_ping(self) -> bytes:
        assert self.encoder is not None
        return self.encoder.encode_ping()

    def get_response_headers(self) -> dict[str, str]:
        return {}

    def commit_status(self) -> None:
        """Called if the status 200 is sent before any content, so the next batch keeps it alive."""

    def is_failure(self, terminal: TerminalEvent) -> bool:
        """Whether `terminal` is an HTTP error, if no status has been sent yet."""
        return isinstance(terminal, Error) and is_failure(terminal)

    def build_response(self, terminal: TerminalEvent) -> Response:
        """For an unstreamed request, or a failure before content. May raise `GatewayError`."""
        if isinstance(terminal, Error) and self.is_failure(terminal):
            raise GatewayError.from_info(get_client_error(terminal))
        encoder = self.encoder
        assert encoder is not None
        splicer = LargeFileSplicer() if is_large_message(terminal.message) else None
        message = splicer.replace_message_files(terminal.message) if splicer else terminal.message
        body = encode_json(encoder.encode_full_response(encoder.trim_message(message)))
        if splicer:
            return PiecewiseJsonResponse(splicer.iter_pieces(body))
        return build_json_response(body)
