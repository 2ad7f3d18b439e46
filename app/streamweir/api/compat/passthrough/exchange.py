"""Encodes the response to a request whose attempts may be forwarded or translated."""

from collections.abc import Callable, Iterator
from typing import Any, Final

from starlette.responses import Response

from streamweir.api.compat.exchange import Exchange, get_client_error
from streamweir.api.compat.passthrough.rules import PassthroughRules, parse_json_object
from streamweir.api.compat.passthrough.source import accepts_passthrough
from streamweir.api.compat.response_encoder import (
    COMMENT_PING,
    ResponseEncoder,
    build_sdk_error_headers,
    encode_json,
)
from streamweir.api.responses import build_json_response
from streamweir.common.large_events import slice_if_large
from streamweir.gateway.generation import Generation
from streamweir.gateway.request_context import RequestContext
from streamweir.gateway.signature_origins import SignatureOrigins
from streamweir.providers.decoding.frame_recorder import (
    ForwardedFrames,
    FrameRecorder,
    encode_sse_frames,
)
from streamweir.providers.decoding.framing import Frame
from streamweir.providers.encoding.compat_options import CompatRequest
from streamweir.providers.encoding.passthrough_request import get_request_source
from streamweir.providers.token_counts import parse_object
from streamweir.stream import Error, Event, SSEParser
from streamweir.stream.events import TerminalEvent
from streamweir.stream.json_codec import dumps

# The codes that the gateway derives from a complete response, whose stop reason reports them.
_STOP_REASON_CODES: Final = frozenset({"content_filter", "malformed_tool_call", "upstream_error"})
# The provider rejected the operator's key, and its own status would blame the caller's.
_CREDENTIAL_CODES: Final = frozenset({"authentication", "permission"})


class PassthroughExchange(Exchange):
    """Sends nothing but pings until content shows which attempt answers, and in which mode."""

    def __init__(
        self,
        request: CompatRequest,
        encoder: ResponseEncoder | None,
        is_streamed: bool,
        rules: PassthroughRules,
        signature_origins: SignatureOrigins,
        create_encoder: Callable[[], ResponseEncoder],
        build_error_response: Callable[..., Response],
    ) -> None:
        super().__init__(request, encoder, is_streamed)
        self._rules = rules
        self._signature_origins = signature_origins
        self._create_encoder = create_encoder
        self._build_error_response = build_error_response
        self._translation: Exchange | None = None
        # The `start` event, until the translation has encoded it.
        self._start_events: list[Event] = []
        # The `opening_event` that the client has received, which may be from a failed attempt.
        self._opening_frame: Frame | None = None
        self._has_forwarded = self._is_ping_due = False

    def bind(self, context: RequestContext, generation: Generation) -> None:
        self._context, self._generation = context, generation
        self._may_forward = get_request_source(context.request) is not None and any(
            accepts_passthrough(target, self._rules) for target in context.targets
        )
        if not self._may_forward:
            super().bind(context, generation)

    @property
    def encode_frames(self) -> Callable[[list[Event]], bytes]:
        return self._encode_batch if self._may_forward else super().encode_frames

    @property
    def encode_frame_pieces(self) -> Callable[[list[Event]], bytes | Iterator[bytes]]:
        return self._encode_pieces if self._may_forward else super().encode_frame_pieces

    def get_response_headers(self) -> dict[str, str]:
        recorder, target = self._generation.decoder.recorder, self._generation.target
        return self._rules.select_response_headers(
            recorder.response_headers if recorder else {}, target
        )

    def commit_status(self) -> None:
        self._is_ping_due = True

    def is_failure(self, terminal: TerminalEvent) -> bool:
        return super().is_failure(terminal) and not self._is_response_complete(terminal)

    def build_response(self, terminal: TerminalEvent) -> Response:
        recorder, headers = self._generation.decoder.recorder, self.get_response_headers()
        if isinstance(terminal, Error) and self.is_failure(terminal):
            return self._build_failure_response(terminal, recorder, headers)
        if not (recorder and recorder.first_frame and self._is_response_complete(terminal)):
            return self._get_translation().build_response(terminal)
        self._record_signatures(terminal)
        text = recorder.first_frame.data
        if warnings := terminal.message.warnings:
            text = _add_warnings(text, warnings, None)
        return build_json_response(text.encode(), 200, headers)

    def _encode_pieces(self, events: list[Event]) -> bytes | Iterator[bytes]:
        first_event: Any = events[0]
        if self._has_forwarded and len(events) == 1 and type(first_event) is ForwardedFrames:
            frames = first_event.encoded or first_event.delta.encode()
        else:
            frames = self._encode_batch(events)
        return slice_if_large(frames)

    def _encode_batch(self, events: list[Event]) -> bytes:
        if events[0].type == "start":
            self._start_events, events = events[:1], events[1:]
        if not events:
            return self.encode_ping() if self._is_ping_due else b""
        recorder, is_error = self._generation.decoder.recorder, events[-1].type == "error"
        # The gateway turns some HTTP errors into an empty response, which has no frames to forward.
        if not (recorder and recorder.is_forwarding and (recorder.first_frame or is_error)):
            return self._encode_translated(events)
        batch: list[Any] = events
        frames = b"".join(
            [
                event.encoded or event.delta.encode()
                for event in batch
                if type(event) is ForwardedFrames
            ]
        )
        frames = frames and self._remove_repeated_opening(frames)
        if isinstance(terminal := events[-1], TerminalEvent):
            frames += self._encode_end(terminal, recorder)
        return frames

    def _remove_repeated_opening(self, frames: bytes) -> bytes:
        """Returns `frames` without an `opening_event` if a ping has already sent one."""
        if not self._has_forwarded:
            self._has_forwarded, recorder = True, self._generation.decoder.recorder
            if self._opening_frame is None:
                self._opening_frame = recorder.first_frame if recorder else None
            elif frames.startswith(f"event: {self._rules.opening_event}\n".encode()):
                return frames.partition(b"\n\n")[2]
        return frames

    def _encode_translated(self, events: list[Event]) -> bytes:
        opening_frames = self._start_translation()
        return opening_frames + self._get_translation().encode_frames(events)

    def _start_translation(self) -> bytes:
        """Returns the translation's first frames, unless an opening frame was already sent."""
        start_events, self._start_events = self._start_events, []
        frames = self._get_translation().encode_frames(start_events) if start_events else b""
        if self._opening_frame or not frames:
            return b""
        self._opening_frame = next(iter(SSEParser().feed(frames)), None)
        return frames

    def _get_translation(self) -> Exchange:
        if self._translation is None:
            encoder = self.encoder or self._create_encoder()
            self._translation = Exchange(self.request, encoder, self.is_streamed)
            self._translation.bind(self._context, self._generation)
        return self._translation

    def encode_ping(self) -> bytes:
        if not self._may_forward:
            return super().encode_ping()
        recorder, opening_event = self._generation.decoder.recorder, self._rules.opening_event
        if opening_event is None:
            return self._rules.encode_ping(None, None)
        if not (recorder and recorder.is_forwarding):
            return self._start_translation() or self._get_translation().encode_ping()
        if self._opening_frame:
            return self._rules.encode_ping(self._opening_frame, recorder.last_frame)
        frame = recorder.first_frame
        if frame is None or frame.event != opening_event:
            return COMMENT_PING
        self._opening_frame = frame
        return encode_sse_frames([frame])

    def _is_response_complete(self, terminal: TerminalEvent) -> bool:
        """Whether the provider's frames are a whole response, even if its content is an error."""
        decoder = self._generation.decoder
        recorder = decoder.recorder
        if not (recorder and recorder.is_forwarding and recorder.first_frame):
            return False
        return bool(decoder.raw_stop_reason and not recorder.failure_frames) and (
            terminal.type == "done"
            or decoder.is_finished
            or terminal.error.code in _STOP_REASON_CODES
        )

    def _encode_end(self, terminal: TerminalEvent, recorder: FrameRecorder) -> bytes:
        self._record_signatures(terminal)
        if isinstance(terminal, Error) and not self._is_response_complete(terminal):
            return self._encode_failure(terminal, recorder)
        rules, frames = self._rules, list(recorder.withheld_frames)
        if warnings := terminal.message.warnings:
            for index, frame in reversed(list(enumerate(frames))):
                if rules.warnings_event in (None, frame.event):
                    data = _add_warnings(frame.data, warnings, rules.warnings_parent)
                    frames[index] = Frame(data, frame.event)
                    break
        closing_frame = b"" if self._generation.decoder.is_finished else rules.closing_frame
        return self._remove_repeated_opening(encode_sse_frames(frames)) + closing_frame

    def _encode_failure(self, terminal: Error, recorder: FrameRecorder) -> bytes:
        rules, redact = self._rules, self._generation.target.provider.redact
        opening_frames = b""
        if rules.opening_event and self._opening_frame is None:
            opening_frames = self._start_translation()
        reported_frames = [
            Frame(redact(frame.data), frame.event)
            for frame in recorder.failure_frames
            if rules.is_failure_event(parse_json_object(frame.data))
        ]
        last_frame = reported_frames[-1] if reported_frames else recorder.last_frame
        return (
            opening_frames
            + encode_sse_frames(reported_frames)
            + rules.encode_failure(
                terminal.error, self._opening_frame, last_frame, bool(reported_frames)
            )
        )

    def _record_signatures(self, terminal: TerminalEvent) -> None:
        provider_name = self._generation.target.provider.name
        self._signature_origins.record_content(provider_name, terminal.message.content)

    def _build_failure_response(
        self, terminal: Error, recorder: FrameRecorder | None, headers: dict[str, str]
    ) -> Response:
        """Has the provider's own status and body, if that is an error in the protocol's format."""
        error = get_client_error(terminal)
        text = recorder.error_body.decode(errors="replace") if recorder else ""
        body = parse_json_object(self._generation.target.provider.redact(text))
        details, response = parse_object(body.get("error")), self._build_error_response(error)
        is_forwarded = 400 <= (error.status or 0) < 600 and error.code not in _CREDENTIAL_CODES
        if not (is_forwarded and isinstance(message := details.get("message"), str)):
            response.headers.update(headers)
            return response
        # The gateway may add a hint, an earlier target's error, or the context overflow phrase.
        gateway_message = parse_json_object(bytes(response.body))["error"]["message"]
        if message in gateway_message:
            details["message"] = gateway_message
        headers |= build_sdk_error_headers(error)
        return build_json_response(encode_json(body), error.status or 502, headers)


def _add_warnings(text: str, warnings: list[str], parent_name: str | None) -> str:
    """Returns the JSON object `text` with `warnings`, at its top level or in `parent_name`."""
    event = parse_json_object(text)
    parent = event.get(parent_name) if parent_name else event
    if not (parent and isinstance(parent, dict)):
        return text
    parent["warnings"] = warnings
    return dumps(event)
