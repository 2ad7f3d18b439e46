"""Records a passthrough attempt's frames, which the client receives in place of native events."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Final

from msgspec import Struct

from streamweir.common.errors import GatewayError
from streamweir.providers.decoding.framing import BodyObject, Frame, LargeFrame
from streamweir.stream import Coalescer, Event
from streamweir.stream.events import DeltaEvent

if TYPE_CHECKING:
    from streamweir.providers.decoding.decoder import Decoder

# No content block has this index, and the coalescer uses -1 for "no block".
_FORWARDED_INDEX: Final = -2


class ForwardedFrames(Struct, gc=False):
    """An internal event with complete SSE frames. It has a delta's fields, so it is coalesced."""

    type: ClassVar[str] = "forwarded_frames"
    content_index: int
    delta: str
    # Replaces `delta` in frames that are sent without coalescing.
    encoded: bytes = b""


def encode_sse_frames(frames: Iterable[Frame]) -> bytes:
    """Copies the data of a large frame only once."""
    parts: list[bytes | memoryview] = []
    for frame in frames:
        if frame.event != "message":
            parts.append(f"event: {frame.event}\n".encode())
        if type(frame) is LargeFrame:
            parts += b"data: ", frame.encoded_data, b"\n\n"
        else:
            parts += b"data: ", frame.data.replace("\n", "\ndata: ").encode(), b"\n\n"
    return b"".join(parts)


class FrameRecorder:
    """Replaces the coalescer of one attempt's `BlockBuilder`, and pushes frames instead of events.

    Frames are withheld until a block starts, since the attempt may still be retried or lose to a
    hedge. They are withheld again from the stop reason on, since the usage must be stored first.
    The response encoder sends what remains in `withheld_frames` with the terminal event.
    """

    __slots__ = (
        "_coalescer", "_is_first_delta_pending", "_is_streamed", "_is_urgent", "_remaining_bytes",
        "error_body", "failure_frames", "first_frame", "is_forwarding", "last_frame",
        "response_headers", "withheld_frames",
    )  # fmt: skip

    def __init__(self, coalescer: Coalescer, max_withheld_bytes: int, *, is_streamed: bool) -> None:
        self._coalescer: Any = coalescer
        self._remaining_bytes = max_withheld_bytes
        self._is_streamed = is_streamed
        self._is_urgent = self._is_first_delta_pending = False
        # False if the provider streamed an unstreamed request or the reverse. Then the client
        # receives a translated response.
        self.is_forwarding = True
        self.withheld_frames: list[Frame] = []
        # The frame for which the decoder raised an error, and those after it in the same read.
        self.failure_frames: list[Frame] = []
        self.first_frame: Frame | None = None
        # The last frame that was pushed to the coalescer.
        self.last_frame: Frame | None = None
        self.response_headers: dict[str, str] = {}
        # The body of a response with an error status.
        self.error_body = b""

    def redirect_events(self, sink: Any) -> None:
        """`sink` has the `push` and `push_delta` methods of a coalescer."""
        self._coalescer = sink

    def push(self, event: Event) -> None:
        if self.is_forwarding:
            self._is_urgent = self._is_first_delta_pending = True
        else:
            self._coalescer.push(event)

    def push_delta(self, delta_class: type[DeltaEvent], index: int, text: str) -> None:
        if self._is_first_delta_pending:
            self._is_urgent, self._is_first_delta_pending = True, False
        elif not self.is_forwarding:
            self._coalescer.push_delta(delta_class, index, text)

    def record_frames(self, frames: Iterable[Frame], decoder: "Decoder[Any]") -> None:
        """Passes each frame to `decoder`, and then forwards or withholds it."""
        iterator = iter(frames)
        for frame in iterator:
            if self.first_frame is None:
                self.first_frame = frame
                self.is_forwarding = (type(frame) is not BodyObject) == self._is_streamed
            try:
                decoder.decode_frames((frame,))
            except GatewayError:
                self.failure_frames = [frame, *iterator]
                raise
            if decoder.is_finished or not (self.is_forwarding and decoder.blocks.has_started):
                self._withhold_frame(frame)
                if decoder.is_finished:
                    return
            elif decoder.raw_stop_reason is not None:
                # Gemini may send more content after a stop reason, so only one frame waits.
                self._forward_withheld_frames()
                self.withheld_frames.append(frame)
            elif (
                self._is_urgent
                or self.withheld_frames
                or type(frame) is not Frame
                or "\n" in (data := frame.data)
            ):
                self.withheld_frames.append(frame)
                self._forward_withheld_frames()
            else:
                # The path of most deltas, which makes no further call of its own.
                self.last_frame, name = frame, frame.event
                self._coalescer.push_delta(
                    ForwardedFrames,
                    _FORWARDED_INDEX,
                    f"data: {data}\n\n"
                    if name == "message"
                    else f"event: {name}\ndata: {data}\n\n",
                )

    def _forward_withheld_frames(self) -> None:
        if frames := self.withheld_frames:
            self.withheld_frames, self.last_frame, self._is_urgent = [], frames[-1], False
            self._coalescer.push(ForwardedFrames(_FORWARDED_INDEX, "", encode_sse_frames(frames)))

    def _withhold_frame(self, frame: Frame) -> None:
        if not self.is_forwarding:
            return
        if self._remaining_bytes < 0:
            message = "The response has too many events without content (limits.response_bytes)."
            raise GatewayError("too_large", message)
        data = frame.encoded_data if type(frame) is LargeFrame else frame.data
        self._remaining_bytes -= len(data) + len(frame.event)
        self.withheld_frames.append(frame)
