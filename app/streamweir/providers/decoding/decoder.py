"""The decoder base class: parses frames into events, and resolves the outcome of a response."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, Final, Generic, Literal, NamedTuple, TypeVar

import msgspec

from streamweir.common.errors import GatewayError
from streamweir.providers import error_classifier
from streamweir.providers.decoding.block_builder import BlockBuilder
from streamweir.providers.decoding.coercion import LenientJson
from streamweir.providers.decoding.frame_recorder import FrameRecorder
from streamweir.providers.decoding.framing import BodyObject, Frame, Framing, LargeFrame
from streamweir.providers.provider import ProviderToolHistory
from streamweir.providers.token_counts import TokenCounts
from streamweir.stream import ErrorCode, EventTooLargeError
from streamweir.stream.wire import JsonObject

StopOutcome = Literal["stop", "length"]
StopReasonMap = Mapping[str, StopOutcome | ErrorCode]
EventT = TypeVar("EventT")

_DONE_MARKER: Final = "[DONE]"


class TurnPause(NamedTuple):
    """The changes to a request that make the provider continue the turn that it paused."""

    # Whether the turn so far is appended to the conversation, with its `raw_stop_reason`.
    replays_content: bool
    # Top-level fields to add to the body.
    body_fields: JsonObject


class EventStruct(msgspec.Struct, gc=False):
    """The fields to read from a provider's JSON. Undeclared fields are skipped without decoding."""


def create_json_parser(event_type: type[EventT]) -> msgspec.json.Decoder[EventT]:
    # Not strict, since some hosts write a count as 12.0 or "12".
    return msgspec.json.Decoder(event_type, strict=False)


class Decoder(ABC, Generic[EventT]):
    """Decodes one response without I/O. Raises `GatewayError` if the response fails."""

    json_parser: msgspec.json.Decoder[EventT]
    stop_reasons: ClassVar[StopReasonMap]

    __slots__ = (
        "blocks",
        "counts",
        "framing",
        "has_refusal_text",
        "is_finished",
        "raw_stop_reason",
        "recorder",
        "response_id",
        "response_model",
        "stop_category",
        "stop_detail",
        "stop_sequence",
    )

    def __init__(self, blocks: BlockBuilder, framing: Framing) -> None:
        self.blocks = blocks
        self.framing = framing
        # Set for a passthrough attempt.
        self.recorder: FrameRecorder | None = None
        self.counts = TokenCounts()
        self.response_id: Any = None
        self.response_model: Any = None
        self.raw_stop_reason: str | None = None
        self.stop_sequence: Any = None
        self.stop_detail: str | None = None
        self.stop_category: Any = None
        # Whether the answer's text arrived in OpenAI's `refusal` field.
        self.has_refusal_text = False
        # Set by the provider's terminal event. The rest of the body is ignored.
        self.is_finished = False

    @property
    def is_content_complete(self) -> bool:
        """Whether the content is known to be complete, even if the connection breaks now."""
        return False

    def get_pause(self) -> TurnPause | None:
        """Returns how to continue the turn if the provider paused it. Its outcome is `length`."""
        return None

    @abstractmethod
    def on_event(self, event: EventT) -> None: ...

    @abstractmethod
    def convert_body(self, body: JsonObject) -> Sequence[JsonObject]:
        """Returns the events equivalent to one object of a JSON body: none if it is unknown."""

    def on_body_end(self, body: JsonObject) -> None:
        """Called once the events of `convert_body(body)` have been handled."""

    def enable_think_tags(self) -> None:
        """Decodes a leading `<think>` element as thinking, in the APIs where hosts send one."""

    def load_tool_history(self, history: ProviderToolHistory) -> None:
        """Called before the first event, if the request replays provider tool blocks."""

    def is_ignored(self, payload: Any) -> bool:
        """Whether `payload`, which failed validation, has an event type that is not handled."""
        return False

    def map_stop_reason(self, stop_reason: str) -> StopOutcome | ErrorCode:
        # Defaulting to "stop" would report a truncated response as complete.
        return self.stop_reasons.get(stop_reason, "upstream_error")

    def on_done_marker(self) -> None:
        self.is_finished = True

    def flush_pending(self) -> None:
        """Passes buffered content to `blocks`. Called after both success and failure."""

    def feed(self, chunk: bytes) -> None:
        try:
            if self.recorder is None:
                self.decode_frames(self.framing.feed(chunk))
            else:
                self.recorder.record_frames(self.framing.feed(chunk), self)
        except EventTooLargeError as error:
            raise _create_size_error(error) from None

    def close(self) -> None:
        """Handles the end of the body. A last frame of complete JSON needs no terminator."""
        had_partial_frame = self.framing.has_partial_frame
        try:
            frames = self.framing.close()
        except EventTooLargeError as error:
            raise _create_size_error(error) from None
        is_complete = bool(frames) and (
            frames[0].data.strip() == _DONE_MARKER or _try_parse_json(frames[0].data)
        )
        if is_complete and self.recorder:
            self.recorder.record_frames(frames, self)
        elif is_complete:
            self.decode_frames(frames)
        if self.is_finished:
            return
        self._raise_unframed_error()
        text = self.framing.unframed_text
        if text and (text[0] == "<" or _try_parse_json(text)) and not self.blocks.has_started:
            raise error_classifier.UnexpectedBodyError
        if had_partial_frame and not is_complete:
            raise _create_disconnect_error("inside an event")

    def resolve_outcome(self) -> StopOutcome:
        """Returns the outcome of a fully read response, or raises its `GatewayError`."""
        if self.blocks.stop_sequence:
            self.raw_stop_reason, self.stop_sequence = "stop_sequence", self.blocks.stop_sequence
            return "stop"
        if self.raw_stop_reason is None:
            raise _create_disconnect_error("before its stop reason")
        outcome = self.map_stop_reason(self.raw_stop_reason)
        if outcome == "stop" or outcome == "length":
            return outcome
        detail = f": {self.stop_detail}" if self.stop_detail else "."
        raise GatewayError(outcome, f"The provider stopped with `{self.raw_stop_reason}`{detail}")

    def _raise_unframed_error(self) -> None:
        if text := self.framing.unframed_text:
            _raise_if_error(_try_parse_json(text))

    def _on_body_object(self, text: str) -> None:
        document = _parse_document(text)
        events = self.convert_body(document.value)
        if not events:
            _raise_if_error(document.value)
            if not self.blocks.has_started:
                raise error_classifier.UnexpectedBodyError
        for event in events:
            self._on_payload(event, document)
        self.on_body_end(document.value)

    def decode_frames(self, frames: Iterable[Frame]) -> None:
        parse_json = self.json_parser.decode
        try:
            for frame in frames:
                if frame.event == "error":
                    raise error_classifier.classify_error_body(frame.data.encode(), None, {})
                if type(frame) is BodyObject:
                    self._on_body_object(frame.data)
                else:
                    try:
                        event = parse_json(
                            frame.encoded_data if type(frame) is LargeFrame else frame.data
                        )
                    except (msgspec.DecodeError, UnicodeDecodeError):
                        self._on_irregular_frame(frame)
                    else:
                        self.on_event(event)
                if self.is_finished:
                    return
        except RecursionError:
            raise _create_nesting_error() from None

    def _on_irregular_frame(self, frame: Frame) -> None:
        data = frame.data.strip()
        if data == _DONE_MARKER:
            self._raise_unframed_error()
            self.on_done_marker()
        # Some servers put the time of day in their pings.
        if data in (_DONE_MARKER, "") or frame.event == "ping":
            return
        document = _parse_document(data)
        for payload in document.value if isinstance(document.value, list) else [document.value]:
            if payload and not self.is_finished:
                self._on_payload(payload, document)

    def _on_payload(self, payload: Any, document: LenientJson) -> None:
        event_type: Any = self.json_parser.type
        try:
            parsed = msgspec.convert(document.coerce(payload, event_type), event_type, strict=False)
        except (msgspec.ValidationError, UnicodeEncodeError) as error:
            if isinstance(payload, dict) and payload.get("error"):
                raise error_classifier.classify_error_payload(payload) from None
            if not self.is_ignored(payload):
                message = f"The provider sent an event with an invalid structure: {error}."
                raise GatewayError("upstream_malformed", message) from None
        else:
            self.on_event(parsed)


def _parse_document(text: str) -> LenientJson:
    try:
        return LenientJson(text)
    except ValueError:
        message = "The provider sent an event that is not JSON."
        raise GatewayError("upstream_malformed", message) from None


def _try_parse_json(text: str) -> Any:
    """Returns None if `text` is not JSON."""
    try:
        return LenientJson(text).value
    except (ValueError, RecursionError):
        return None


def _raise_if_error(payload: Any) -> None:
    first = payload[0] if isinstance(payload, list) and payload else payload
    if isinstance(first, dict) and any(map(first.get, ("error", "message", "detail"))):
        raise error_classifier.classify_error_payload(payload)


def _create_nesting_error() -> GatewayError:
    return GatewayError("upstream_malformed", "The provider sent an event that nests too deeply.")


def _create_size_error(error: EventTooLargeError) -> GatewayError:
    return GatewayError("too_large", f"In the response, {error} (limits.upstream_event_bytes).")


def _create_disconnect_error(position: str) -> GatewayError:
    return GatewayError("upstream_disconnected", f"The provider's response ended {position}.")
