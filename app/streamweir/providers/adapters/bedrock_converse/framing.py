"""AWS's binary event stream, in which each frame has a prelude, headers, a payload and a CRC.

botocore parses the headers, and the result is cached. Its `EventStreamBuffer` is not used: it
parses the headers of every frame, and copies the rest of its buffer after each one.
"""

from collections.abc import Iterator, Sequence
from struct import Struct
from struct import error as StructError
from typing import Final, NamedTuple
from zlib import crc32

from streamweir.common.errors import GatewayError
from streamweir.providers.decoding.coercion import format_json
from streamweir.providers.decoding.framing import Frame, SseFraming
from streamweir.stream import EventTooLargeError
from streamweir.stream.json_codec import loads

# The frame's length, the headers' length and the CRC of those two.
_unpack_prelude: Final = Struct("!III").unpack_from
_unpack_checksum: Final = Struct("!I").unpack_from
_PRELUDE_BYTES: Final = 12
_CHECKSUM_BYTES: Final = 4
_MIN_FRAME_BYTES: Final = _PRELUDE_BYTES + _CHECKSUM_BYTES
_MAX_HEADER_BYTES: Final = 128 * 1024
# Text starts with a tab or a higher byte. As the start of a frame, that would mean over 150 MB.
_MIN_TEXT_BYTE: Final = 9
_CHECKSUM_FAULT: Final = "that does not match its checksum"
_ERROR_TYPE_HEADERS: Final = (":exception-type", ":error-code", ":event-type")
_EVENT_TYPES: Final = frozenset(
    {"contentBlockStart", "contentBlockDelta", "contentBlockStop", "messageStop", "metadata"}
)
# The length of the head of a `contentBlockDelta` frame: its prelude and its headers.
_DELTA_HEAD_BYTES: Final = 99
_MAX_CACHED_HEAD_BYTES: Final = 256
_MAX_CACHE_ENTRIES: Final = 4096


class _FrameHead(NamedTuple):
    """A verified prelude and its headers. The offsets are from the start of the frame."""

    payload_start: int
    payload_end: int
    frame_end: int
    checksum: int
    # Empty for an event that the decoder does not read.
    event_type: str


# Frames of one type and length have the same head, so most need only the payload's checksum.
_head_cache: Final[dict[bytes, _FrameHead]] = {}


class EventStreamFraming:
    """Verifies both checksums of each frame. A body that is text goes to `SseFraming`."""

    __slots__ = ("_buffer", "_has_frames", "_max_frame_bytes", "_required_bytes", "_text_framing")

    def __init__(self, max_event_bytes: int) -> None:
        self._max_frame_bytes = max_event_bytes
        # The start of an incomplete frame, and the length at which to parse it again.
        self._buffer = bytearray()
        self._required_bytes = 0
        self._has_frames = False
        self._text_framing: SseFraming | None = None

    @property
    def has_partial_frame(self) -> bool:
        return self._text_framing.has_partial_frame if self._text_framing else bool(self._buffer)

    @property
    def unframed_text(self) -> str:
        return self._text_framing.unframed_text if self._text_framing else ""

    @property
    def is_single_json_object(self) -> bool:
        return self._text_framing is not None and self._text_framing.is_single_json_object

    def feed(self, chunk: bytes) -> Iterator[Frame]:
        if not self._has_frames:
            if not chunk:
                return
            if self._text_framing or chunk[0] >= _MIN_TEXT_BYTE:
                self._text_framing = self._text_framing or SseFraming(self._max_frame_bytes)
                yield from self._text_framing.feed(chunk)
                return
            self._has_frames = True
        elif self._buffer:
            self._buffer += chunk
            if len(self._buffer) < self._required_bytes:
                return
            chunk, self._buffer = bytes(self._buffer), bytearray()
        start, length, max_frame_bytes = 0, len(chunk), self._max_frame_bytes
        while start < length:
            head = _head_cache.get(chunk[start : start + _DELTA_HEAD_BYTES])
            if head is None and (head := self._parse_head(chunk, start)) is None:
                break
            payload_start, payload_end, frame_end, checksum, event_type = head
            if frame_end > max_frame_bytes:
                raise self._create_size_error()
            if start + frame_end > length:
                self._required_bytes = frame_end
                break
            payload = chunk[start + payload_start : start + payload_end]
            if crc32(payload, checksum) != _unpack_checksum(chunk, start + payload_end)[0]:
                raise _create_frame_error(_CHECKSUM_FAULT)
            if event_type == "error":
                header_section = chunk[start + _PRELUDE_BYTES : start + payload_start]
                yield Frame(_format_error(_parse_headers(header_section), payload), event_type)
            elif event_type:
                yield Frame(payload.decode("utf-8", "replace"), event_type)
            start += frame_end
        if start < length:
            self._buffer += memoryview(chunk)[start:]

    def close(self) -> Sequence[Frame]:
        return self._text_framing.close() if self._text_framing else ()

    def _parse_head(self, chunk: bytes, start: int) -> _FrameHead | None:
        """Returns None, and sets `_required_bytes`, if the frame at `start` is incomplete."""
        self._required_bytes = _PRELUDE_BYTES
        if len(chunk) - start < _PRELUDE_BYTES:
            return None
        frame_bytes, header_bytes, prelude_checksum = _unpack_prelude(chunk, start)
        if crc32(chunk[start : start + _PRELUDE_BYTES - _CHECKSUM_BYTES]) != prelude_checksum:
            raise _create_frame_error("whose prelude does not match its checksum")
        if frame_bytes > self._max_frame_bytes:
            raise self._create_size_error()
        if header_bytes > min(frame_bytes - _MIN_FRAME_BYTES, _MAX_HEADER_BYTES):
            raise _create_frame_error("with an invalid length of headers")
        self._required_bytes = frame_bytes
        if len(chunk) - start < frame_bytes:
            return None
        data = chunk[start : start + _PRELUDE_BYTES + header_bytes]
        if (head := _head_cache.get(data)) is None:
            payload_end = frame_bytes - _CHECKSUM_BYTES
            # Corrupt headers must not be parsed or cached.
            checksum = crc32(memoryview(chunk)[start : start + payload_end])
            if checksum != _unpack_checksum(chunk, start + payload_end)[0]:
                raise _create_frame_error(_CHECKSUM_FAULT)
            event_type = _find_event_type(data[_PRELUDE_BYTES:])
            head = _FrameHead(len(data), payload_end, frame_bytes, crc32(data), event_type)
            if len(_head_cache) >= _MAX_CACHE_ENTRIES:
                _head_cache.clear()
            if len(data) <= _MAX_CACHED_HEAD_BYTES:
                _head_cache[data] = head
        return head

    def _create_size_error(self) -> EventTooLargeError:
        return EventTooLargeError(f"a frame exceeds {self._max_frame_bytes} bytes")


def _find_event_type(header_section: bytes) -> str:
    """Returns "error" for an exception, and "" for an event that the decoder does not read."""
    headers = _parse_headers(header_section)
    event_type = headers.get(":event-type", "")
    if headers.get(":message-type") in ("exception", "error") or event_type.endswith("Exception"):
        return "error"
    return event_type if event_type in _EVENT_TYPES else ""


def _parse_headers(header_section: bytes) -> dict[str, str]:
    """Returns the headers whose values are strings."""
    from botocore.eventstream import EventStreamHeaderParser, ParserError

    try:
        headers = EventStreamHeaderParser().parse(header_section)
    except (ParserError, StructError, KeyError, UnicodeDecodeError):
        raise _create_frame_error("with invalid headers") from None
    return {name: value for name, value in headers.items() if isinstance(value, str)}


def _format_error(headers: dict[str, str], payload: bytes) -> str:
    """Returns a JSON error body for `error_classifier`."""
    try:
        fields = loads(payload)
    except (ValueError, RecursionError):
        fields = None
    fields = fields if isinstance(fields, dict) else {"message": payload.decode(errors="replace")}
    messages = (fields.get("message"), fields.get("Message"), fields.get("originalMessage"))
    texts = [text for text in (headers.get(":error-message"), *messages) if isinstance(text, str)]
    return format_json(
        {
            "type": next(filter(None, map(headers.get, _ERROR_TYPE_HEADERS)), None),
            "message": " ".join(dict.fromkeys(filter(None, texts))),
            "status_code": fields.get("originalStatusCode"),
        }
    )


def _create_frame_error(fault: str) -> GatewayError:
    return GatewayError("upstream_malformed", f"The provider sent an event stream frame {fault}.")
