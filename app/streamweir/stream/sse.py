"""An incremental server-sent events parser whose output is independent of chunk boundaries."""

import re
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator

import msgspec

DEFAULT_MAX_EVENT_BYTES = 256 * 2**20

# Searching bytes for an integer is several times faster than for a one-byte string.
_CR, _LF = b"\r\n"
# Larger than one socket read, so such input is most likely one very long line.
_LARGE_BYTES = 512 * 1024
_BARE_CR = re.compile(rb"\r(?!\n)")
_COMMENT_OR_BLANK = re.compile(rb"^(?::.*)?\n", re.MULTILINE)


class ServerSentEvent(msgspec.Struct, frozen=True, gc=False):
    """As in `EventSource`, `id` is the last one seen so far, and `event` defaults to "message"."""

    data: str
    event: str = "message"
    id: str = ""
    retry: int | None = None


class EventTooLargeError(ValueError):
    """An event exceeded `max_event_bytes`. The parser is unusable afterwards."""


class SSEParser:
    """An incremental parser, in linear time and bounded memory.

    `on_stray_line` is called with each line that is neither a comment nor a field of the format.
    `max_event_bytes` counts an event's lines, excluding complete comment lines.
    `create_large_event` builds an event from its name and its undecoded data, if that is one very
    long line.
    """

    __slots__ = (
        "_buffer", "_create_large_event", "_line_start", "_max_event_bytes", "_on_stray_line",
        "_prefix_to_skip", "last_event_id", "retry",
    )  # fmt: skip

    def __init__(
        self,
        *,
        max_event_bytes: int = DEFAULT_MAX_EVENT_BYTES,
        on_stray_line: Callable[[str], object] | None = None,
        create_large_event: Callable[[str, memoryview], ServerSentEvent] | None = None,
    ) -> None:
        self._create_large_event = create_large_event
        self.last_event_id = ""
        self.retry: int | None = None
        self._max_event_bytes = max_event_bytes
        self._on_stray_line = on_stray_line
        # The incomplete event: its complete lines without comments, then one partial line.
        self._buffer = bytearray()
        self._line_start = 0
        # Skipped if the next chunk starts with it: the stream's BOM, or the LF after a CR.
        self._prefix_to_skip = BOM_UTF8

    @property
    def inside_event(self) -> bool:
        """Whether an incomplete event is buffered. Comments do not count."""
        return bool(self._buffer) and not self._buffer.startswith(b":")

    def feed(self, chunk: bytes) -> list[ServerSentEvent]:
        """Returns the events that `chunk` completes.

        Events that precede an oversized event are still returned, and the next call raises.
        """
        if self._prefix_to_skip or _CR in chunk:
            chunk = self._normalize_chunk(chunk)
        buffered_bytes = len(self._buffer)
        if buffered_bytes + len(chunk) > self._max_event_bytes:
            return self._feed_near_limit(chunk)
        if not buffered_bytes and chunk[-2:] == b"\n\n":
            return self._parse_blocks(chunk)
        if _LF in chunk:
            return self._append_chunk(chunk)
        self._buffer += chunk
        return []

    def close(self) -> list[ServerSentEvent]:
        """Returns the last event if no blank line terminated it.

        A client that will resume must not call this: the frame may be truncated.
        """
        self._check_size()
        return self._append_chunk(b"\n\n")

    def _normalize_chunk(self, chunk: bytes) -> bytes:
        """Removes a leading BOM, and converts all line endings to LF."""
        if self._prefix_to_skip == BOM_UTF8:
            self._buffer += chunk
            if len(self._buffer) < len(BOM_UTF8) and BOM_UTF8.startswith(self._buffer):
                return b""
            chunk, self._buffer = bytes(self._buffer), bytearray()
        if not chunk:
            return chunk
        prefix, self._prefix_to_skip = self._prefix_to_skip, b"\n" if chunk[-1] == _CR else b""
        chunk = chunk.removeprefix(prefix)
        if not _BARE_CR.search(chunk):
            # Replacing a single byte is several times faster than replacing CRLF.
            return chunk.replace(b"\r", b"")
        return chunk.replace(b"\r\n", b"\n").replace(b"\r", b"\n")

    def _feed_near_limit(self, chunk: bytes) -> list[ServerSentEvent]:
        """Feeds line by line, so that the limit does not depend on chunk boundaries."""
        events: list[ServerSentEvent] = []
        for line in chunk.splitlines(keepends=True):
            remaining_bytes = self._max_event_bytes - len(self._buffer)
            if len(line) > remaining_bytes:
                self._buffer += line[: remaining_bytes + 1]
                break
            events += self._append_chunk(line)
        if not events:
            self._check_size()
        return events

    def _check_size(self) -> None:
        if len(self._buffer) > self._max_event_bytes:
            raise EventTooLargeError(f"an event is larger than {self._max_event_bytes} bytes")

    def _append_chunk(self, chunk: bytes) -> list[ServerSentEvent]:
        buffer, events = self._buffer, []
        # Only new bytes are searched, and a blank line may begin in the last old one.
        search_start = len(buffer) - 1 if buffer else 0
        buffer += chunk
        if (blank_line_offset := buffer.rfind(b"\n\n", search_start)) >= 0:
            # Copy the short remainder instead of the complete blocks, which may be large.
            blocks, buffer = buffer, buffer[blank_line_offset + 2 :]
            del blocks[blank_line_offset + 2 :]
            self._buffer = buffer
            self._line_start = search_start = 0
            is_large = len(blocks) >= _LARGE_BYTES
            events = self._parse_large_blocks(blocks) if is_large else self._parse_blocks(blocks)
        # Discard comments, because keep-alives may continue indefinitely without a blank line.
        if (end := buffer.rfind(b"\n", search_start) + 1) > self._line_start:
            fields = _COMMENT_OR_BLANK.sub(b"", buffer[self._line_start : end])
            buffer[self._line_start : end] = fields
            self._line_start += len(fields)
        return events

    def _parse_large_blocks(self, blocks: bytearray) -> list[ServerSentEvent]:
        """Only the first block can be very long, since the others arrived in a single read."""
        start = blocks.find(b"data:", 0, _LARGE_BYTES)
        end = blocks.find(_LF, max(start, 0))
        is_line_start = start == 0 or (start > 0 and blocks[start - 1] == _LF)
        is_only_data = blocks.startswith(b"\n\n", end) and b"data" not in blocks[: max(start, 0)]
        if not (self._create_large_event and is_line_start and is_only_data):
            return self._parse_blocks(blocks)
        first, *others = self._parse_blocks(blocks[:start] + b"data:" + blocks[end:])
        start += len(b"data: " if blocks.startswith(b"data: ", start) else b"data:")
        return [self._create_large_event(first.event, memoryview(blocks)[start:end]), *others]

    def _parse_blocks(self, blocks: bytes | bytearray) -> list[ServerSentEvent]:
        """Parses complete blocks, so no character is split and no field outlives the call."""
        events = []
        data: str | None = None
        more_data: list[str] = []
        name = ""
        is_short = len(blocks) < _LARGE_BYTES
        for line in (
            blocks.decode("utf-8", "replace").split("\n") if is_short else _iterate_lines(blocks)
        ):
            if not line:
                if data is not None:
                    if more_data:
                        data, more_data = "\n".join([data, *more_data]), []
                    events.append(
                        ServerSentEvent(data, name or "message", self.last_event_id, self.retry)
                    )
                    data = None
                name = ""
                continue
            # The two usual prefixes are tried first, which is faster than splitting the line.
            if (value := line.removeprefix("data: ")) == line:
                if (value := line.removeprefix("event: ")) != line:
                    name = value
                    continue
                field, _, value = line.partition(":")
                value = value.removeprefix(" ")
                if field == "event":
                    name = value
                    continue
                if field != "data":
                    self._handle_other_field(field, value, line)
                    continue
            if data is None:
                data = value
            else:
                more_data.append(value)
        return events

    def _handle_other_field(self, field: str, value: str, line: str) -> None:
        if field == "id":
            if "\0" not in value:
                self.last_event_id = value
        elif field == "retry":
            if value.isascii() and value.isdigit() and len(value) < 19:
                self.retry = int(value)
        elif field and self._on_stray_line:
            self._on_stray_line(line)


def _iterate_lines(blocks: bytes | bytearray) -> Iterator[str]:
    """Faster than `str.split`, which scans by character and copies the input again."""
    view, start = memoryview(blocks), 0
    while (end := blocks.find(_LF, start)) >= 0:
        yield str(view[start:end], "utf-8", "replace")
        start = end + 1
