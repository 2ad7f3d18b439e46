"""The entries of a log of kind `frames`, which holds an HTTP response in an inbound protocol.

The first entry is a `ResponseHead`, and the last a `ResponseTrailer`. Those between concatenate to
the body, one SSE frame each. The bytes are stored because encoding is not repeatable: it generates
ids, and depends on how the events were batched.
"""

import io
from collections.abc import Iterable, Iterator
from typing import Final

import msgspec

from streamweir.storage.streams.event_log import StreamLog
from streamweir.stream.wire import JsonObject

# Valkey and the archive separate entries by line feeds. JSON never contains a raw unit separator.
_ESCAPED_LINE_FEED: Final = b"\x1f"
_FRAME_TERMINATOR: Final = _ESCAPED_LINE_FEED * 2


class ResponseHead(msgspec.Struct, omit_defaults=True, gc=False):
    is_streamed: bool = True
    status: int = 200
    headers: dict[str, str] = {}
    # Protocol-specific JSON that only a reconnecting client needs.
    replay_context: JsonObject | None = None


class ResponseTrailer(msgspec.Struct, omit_defaults=True, gc=False):
    # Whether the request failed before any content, so that its key may start another generation.
    is_early_failure: bool = False
    # The JSON of an `ErrorInfo` if the body is incomplete. Each reader encodes the error frame.
    interruption: JsonObject | None = None


_decode_head: Final = msgspec.json.Decoder(ResponseHead).decode
_decode_trailer: Final = msgspec.json.Decoder(ResponseTrailer).decode


def encode_entry(entry: ResponseHead | ResponseTrailer) -> bytes:
    return msgspec.json.encode(entry)


def escape_line_feeds(body: bytes) -> bytes:
    """Returns one entry, for any part of a body that has no SSE frames."""
    return body.replace(b"\n", _ESCAPED_LINE_FEED)


def split_frames(body: bytes) -> list[bytes]:
    """Returns an entry for each SSE frame in `body`, and one for any remaining bytes."""
    *frames, remainder = escape_line_feeds(body).split(_FRAME_TERMINATOR)
    entries = [frame + _FRAME_TERMINATOR for frame in frames]
    if remainder:
        entries.append(remainder)
    return entries


def iter_frame_entries(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Like `split_frames` for the joined `pieces`, without one call that copies a whole frame."""
    frame, carry = io.BytesIO(), b""
    for piece in pieces:
        *parts, rest = escape_line_feeds(carry + piece).split(_FRAME_TERMINATOR)
        for part in parts:
            frame.write(part + _FRAME_TERMINATOR)
            yield frame.getvalue()
            frame = io.BytesIO()
        # The last byte may be the first half of a terminator.
        frame.write(rest[:-1])
        carry = rest[-1:]
    frame.write(carry)
    if frame.tell():
        yield frame.getvalue()


def add_frame_id(entry: bytes, stream_id: bytes, index: int) -> bytes:
    """Leaves an entry that is not an SSE event unchanged, such as a part of a JSON array."""
    if not entry.startswith((b"data:", b"event:")):
        return entry
    return b"id: %b:%d\n%b" % (stream_id, index, entry)


def join_frames(entries: list[bytes]) -> bytes:
    return b"".join(entries).replace(_ESCAPED_LINE_FEED, b"\n")


def get_body_entries(log: StreamLog) -> list[bytes]:
    return log.entries[1 : len(log.entries) - log.is_finished]


def read_head(log: StreamLog) -> ResponseHead | None:
    """Returns None if the response has not started, or if its owner was lost before it did."""
    return _decode_head(log.entries[0]) if len(log.entries) > log.is_finished else None


def read_trailer(log: StreamLog) -> ResponseTrailer | None:
    return _decode_trailer(log.entries[-1]) if log.is_finished else None
