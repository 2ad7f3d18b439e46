"""The file format of saved streams. A segment file is a sequence of independent records:

    RS VERSION LENGTH CRC32 LF   the record separator (0x1E), then 2, 16 and 8 hexadecimal digits
    HEADER LF EVENT LF EVENT...  the payload, which LENGTH and CRC32 describe: lines of JSON

JSON never contains a raw RS, so parsing resumes at the next record after any damage. A record is
erased by overwriting it with zeros, which leaves the offsets of the others unchanged.
"""

import re
import zlib
from collections.abc import Iterator
from typing import Final, NamedTuple

import msgspec

from streamweir.storage.streams.event_log import StreamRecord

FORMAT_VERSION: Final = 1
_PREFIX: Final = re.compile(rb"\x1e%02x([0-9a-f]{16})([0-9a-f]{8})\n" % FORMAT_VERSION)


class StreamHeader(msgspec.Struct, frozen=True, gc=False):
    record: StreamRecord
    # Both in seconds since the epoch.
    finished_at: float
    expires_at: float


class SavedStream(NamedTuple):
    header: StreamHeader
    entries: list[bytes]


class ParsedRecord(NamedTuple):
    start: int
    end: int
    header: StreamHeader
    event_lines: bytes


_decode_header: Final = msgspec.json.Decoder(StreamHeader).decode


def encode_record(stream: SavedStream) -> bytes:
    payload = b"\n".join([msgspec.json.encode(stream.header), *stream.entries])
    return b"\x1e%02x%016x%08x\n%b" % (FORMAT_VERSION, len(payload), zlib.crc32(payload), payload)


def parse_records(segment: bytes) -> Iterator[ParsedRecord]:
    """Skips records that are erased, corrupt, truncated or of another version."""
    offset = 0
    while prefix := _PREFIX.search(segment, offset):
        offset = prefix.end()
        payload = segment[offset : offset + int(prefix[1], 16)]
        if zlib.crc32(payload) != int(prefix[2], 16):
            continue
        offset += len(payload)
        header_line, _, event_lines = payload.partition(b"\n")
        try:
            header = _decode_header(header_line)
        except ValueError:
            continue
        yield ParsedRecord(prefix.start(), offset, header, event_lines)
