"""Splits a response body into frames, in linear time. Each frame holds one JSON event."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, Final, Protocol

from streamweir.stream import EventTooLargeError, ServerSentEvent, SSEParser

_SSE_FIELD_PREFIXES: Final = (b"data:", b"event:")
_MAX_UNFRAMED_CHARACTERS: Final = 64 * 1024
_STRUCTURAL_BYTE: Final = re.compile(rb'["{}]')
_STRING_CONTENT: Final = re.compile(rb'[^"\\]*(?:\\.[^"\\]*)*', re.DOTALL)
_SEPARATORS: Final = re.compile(rb"[\s,\[\]]*")
_LINE_END: Final = re.compile(rb"[\r\n]")
_QUOTE, _OPENING_BRACE, _COLON = b'"{:'


# `data` is the JSON text, and `event` is the frame's name. A frame named "error" ends the response.
Frame = ServerSentEvent


class BodyObject(Frame, frozen=True, gc=False):
    """One object of a plain JSON body, which the decoder converts to events."""


class LargeFrame(Frame, frozen=True, gc=False):
    """A frame whose JSON is parsed from its bytes. As text, one emoji would quadruple them."""

    encoded_data: memoryview = memoryview(b"")

    def __getattribute__(self, name: str) -> Any:
        if name == "data":
            return str(self.encoded_data, "utf-8", "replace")
        return super().__getattribute__(name)


def _create_large_frame(name: str, encoded_data: memoryview) -> LargeFrame:
    return LargeFrame("", name, encoded_data=encoded_data)


class Framing(Protocol):
    """The framing of one response. Raises `EventTooLargeError` for a frame above its size limit."""

    @property
    def has_partial_frame(self) -> bool:
        """Whether the bytes so far end inside a frame."""

    @property
    def unframed_text(self) -> str:
        """Text that arrived outside any frame. It may be an error body."""

    @property
    def is_single_json_object(self) -> bool:
        """Whether the body so far is exactly one JSON object: a response that was not streamed."""

    def feed(self, chunk: bytes) -> Iterable[Frame]:
        """Returns the frames that `chunk` completes."""

    def close(self) -> Sequence[Frame]:
        """Returns the last frame, if only its terminator is missing."""


# The argument is `limits.upstream_event_bytes`.
FramingFactory = Callable[[int], Framing]


class SseFraming:
    """Server-sent events, or the JSON body of a host that ignores `stream: true`.

    The first bytes of the body select the format, because hosts mislabel the content type.
    """

    def __init__(self, max_event_bytes: int) -> None:
        self._max_event_bytes = max_event_bytes
        self._unframed = unframed = _UnframedLines()
        self._sse = SSEParser(
            max_event_bytes=max_event_bytes,
            on_stray_line=unframed.append,
            create_large_event=_create_large_frame,
        )
        self._json_body: JsonBodyParser | None = None

    @property
    def has_partial_frame(self) -> bool:
        return self._sse.inside_event or bool(self._json_body and self._json_body.buffer)

    @property
    def unframed_text(self) -> str:
        return self._unframed.text

    @property
    def is_single_json_object(self) -> bool:
        body = self._json_body
        return body is not None and body.object_count == 1 and not body.is_array

    def feed(self, chunk: bytes) -> Iterable[Frame]:
        if self._json_body or not chunk.startswith(_SSE_FIELD_PREFIXES):
            return self._feed_json_body(chunk)
        return self._switch_to_sse(chunk)

    def close(self) -> Sequence[Frame]:
        return self._sse.close()

    def _feed_json_body(self, chunk: bytes) -> Iterator[Frame]:
        parser = self._json_body = self._json_body or JsonBodyParser(self._max_event_bytes)
        yield from map(BodyObject, parser.feed(chunk))
        if not parser.is_json:
            self._json_body = None
            yield from self._switch_to_sse(bytes(parser.buffer))

    def _switch_to_sse(self, chunk: bytes) -> Iterable[Frame]:
        # Later chunks go straight to the parser, which saves one call for each delta.
        self.feed = self._sse.feed  # type: ignore[method-assign]
        return self.feed(chunk)


class _UnframedLines:
    """Collects errors sent as plain JSON lines, or in an SSE field named `error`."""

    text = ""

    def append(self, line: str) -> None:
        if len(self.text) < _MAX_UNFRAMED_CHARACTERS:
            self.text += line[:_MAX_UNFRAMED_CHARACTERS].removeprefix("error:").strip()


class ObjectScanner:
    """Scans a growing buffer that starts with a JSON object. It does not validate the object."""

    __slots__ = ("_depth", "_end", "_is_in_string", "_offset")

    def __init__(self) -> None:
        self._offset = self._depth = 0
        self._is_in_string = False
        self._end: int | None = None

    def find_end(self, buffer: bytearray) -> int | None:
        """Returns the offset after the closing brace, or None if it has not arrived."""
        offset = self._offset
        while self._end is None:
            if self._is_in_string:
                content = _STRING_CONTENT.match(buffer, offset)
                offset = content.end() if content else offset
                if offset == len(buffer) or buffer[offset] != _QUOTE:
                    break
                self._is_in_string, offset = False, offset + 1
            match = _STRUCTURAL_BYTE.search(buffer, offset)
            if match is None:
                offset = len(buffer)
                break
            byte, offset = buffer[match.start()], match.end()
            if byte == _QUOTE:
                self._is_in_string = True
            else:
                self._depth += 1 if byte == _OPENING_BRACE else -1
                if self._depth == 0:
                    self._end = offset
        self._offset = offset
        return self._end


class JsonBodyParser:
    """Splits a body of one JSON object, an array of objects or JSON lines into its objects.

    At the first byte that belongs to none of these, `is_json` becomes False and `buffer` holds
    the unparsed bytes. Whitespace and SSE comments, which hosts send as keep-alives, are skipped.
    """

    __slots__ = (
        "_is_in_comment",
        "_max_object_bytes",
        "_scanner",
        "buffer",
        "is_array",
        "is_json",
        "object_count",
    )

    def __init__(self, max_object_bytes: int) -> None:
        self.buffer = bytearray()
        self.is_json = True
        self.is_array = False
        self.object_count = 0
        self._max_object_bytes = max_object_bytes
        self._scanner: ObjectScanner | None = None
        self._is_in_comment = False

    def feed(self, chunk: bytes) -> Iterator[str]:
        """Yields the text of each object that `chunk` completes."""
        buffer = self.buffer
        buffer += chunk
        while scanner := self._scanner or self._skip_to_object():
            end = scanner.find_end(buffer)
            if (end or len(buffer)) > self._max_object_bytes:
                raise EventTooLargeError(f"a JSON object exceeds {self._max_object_bytes} bytes")
            if end is None:
                self._scanner = scanner
                return
            text = str(memoryview(buffer)[:end], errors="replace")
            del buffer[:end]
            self._scanner = None
            self.object_count += 1
            yield text

    def _skip_to_object(self) -> ObjectScanner | None:
        buffer = self.buffer
        while buffer:
            if self._is_in_comment:
                line_end = _LINE_END.search(buffer)
                self._is_in_comment = line_end is None
                del buffer[: line_end.end() if line_end else None]
            elif buffer[0] == _OPENING_BRACE:
                return ObjectScanner()
            elif buffer[0] == _COLON:
                self._is_in_comment = True
            elif buffer.startswith(BOM_UTF8):
                del buffer[: len(BOM_UTF8)]
            elif (separators := _SEPARATORS.match(buffer)) and separators.end():
                self.is_array |= b"[" in separators[0]
                del buffer[: separators.end()]
            else:
                self.is_json = BOM_UTF8.startswith(buffer)
                break
        return None
