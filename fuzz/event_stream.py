"""Fuzzes the framing of AWS's binary event stream against botocore's decoder. Requires atheris.

python -m fuzz.event_stream -max_total_time=180
"""

import random
import struct
import sys
from contextlib import suppress
from zlib import crc32

import atheris
from botocore.eventstream import EventStreamBuffer, ParserError

from fuzz.engine import instrument_modules, run_fuzzer, split_chunks
from streamweir.common.errors import GatewayError
from streamweir.providers.adapters.bedrock_converse.framing import EventStreamFraming
from streamweir.stream import EventTooLargeError
from tests.support.converse_interactions_frames import encode_converse_exception
from tests.support.response_builders import TextSpec, ToolCallSpec, build_frames

MAX_FRAME_BYTES = 1024
# The decoder reads these events. The framing skips any other.
EVENT_TYPES = (
    "contentBlockStart",
    "contentBlockDelta",
    "contentBlockStop",
    "messageStop",
    "metadata",
)


def read_frames(chunks):
    """Returns the frames up to the first error, and how the body ended."""
    framing, frames = EventStreamFraming(MAX_FRAME_BYTES), []
    try:
        for chunk in chunks:
            frames.extend((frame.event, frame.data) for frame in framing.feed(chunk))
    except (GatewayError, EventTooLargeError) as error:
        return frames, type(error)
    return frames, framing.has_partial_frame


def read_reference_frames(body):
    buffer, frames = EventStreamBuffer(), []
    buffer.add_data(body)
    with suppress(ParserError, struct.error, KeyError, UnicodeDecodeError):
        for message in buffer:
            prelude, event_type = message.prelude, message.headers.get(":event-type")
            if prelude.total_length > MAX_FRAME_BYTES or prelude.payload_length < 0:
                break
            is_exception = isinstance(event_type, str) and event_type.endswith("Exception")
            if is_exception or message.headers.get(":message-type") in ("exception", "error"):
                frames.append("error")
            elif event_type in EVENT_TYPES:
                frames.append((event_type, message.payload.decode(errors="replace")))
    return frames


def check_framing(body):
    frames, ending = read_frames([body])
    # Any other body is text, which `fuzz.stream_decoding` covers.
    if body.startswith(b"\0"):
        assert read_frames(split_chunks(body)) == (frames, ending)
        frames = ["error" if frame[0] == "error" else frame for frame in frames]
        assert frames == read_reference_frames(body)


def repair_checksums(body):
    body, start = bytearray(body), 0
    while start + 12 <= len(body):
        struct.pack_into("!I", body, start + 8, crc32(body[start : start + 8]))
        end = start + struct.unpack_from("!I", body, start)[0]
        if not start + 16 <= end <= len(body):
            break
        struct.pack_into("!I", body, end - 4, crc32(body[start : end - 4]))
        start = end
    return bytes(body)


def mutate_body(body, max_size, seed):
    """Most mutations get valid checksums, so that they reach the code behind those checks."""
    body = atheris.Mutate(body, max_size)
    return repair_checksums(body) if random.Random(seed).random() < 0.9 else body


def main(*flags):
    frames = build_frames("bedrock-converse", TextSpec("안녕", "😀"), ToolCallSpec("go", "{}"))
    exception = encode_converse_exception("throttlingException", "No.", originalStatusCode=429)
    instrument_modules("bedrock_converse.framing")
    seeds = [b"".join(frames), frames[1] + exception, *frames]
    run_fuzzer(check_framing, seeds, mutate_body, flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
