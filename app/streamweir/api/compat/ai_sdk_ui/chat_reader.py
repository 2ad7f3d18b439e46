"""Reads a chat's log for one connection, and marks it as delivered before the response ends."""

from collections.abc import Iterator
from itertools import chain
from typing import Final

from streamweir.api.compat.ai_sdk_ui.chat_streams import ChatStreams
from streamweir.api.compat.ai_sdk_ui.chunks import encode_error_frames
from streamweir.api.compat.ai_sdk_ui.replay import encode_earlier_steps
from streamweir.api.streaming.frame_reader import StoredFrameEncoder
from streamweir.common.large_events import LARGE_EVENT_BYTES
from streamweir.storage.streams.event_log import StreamLog
from streamweir.storage.streams.frame_log import read_head

# A response up to this size never waits for its reader, so its last write needs no confirmation.
_WRITE_BUFFER_BYTES: Final = 64 * 1024


class ChatReader:
    """A `BatchSource` of encoded frames."""

    __slots__ = (
        "_byte_count",
        "_encoder",
        "_is_flushed",
        "_is_replay",
        "_reader",
        "_streams",
        "is_finished",
        "log",
    )

    def __init__(self, streams: ChatStreams, log: StreamLog, *, is_replay: bool) -> None:
        self.is_finished = self._is_flushed = False
        self.log = log
        self._streams = streams
        self._is_replay = is_replay
        self._byte_count = 0
        self._encoder = StoredFrameEncoder(
            log, lambda error, _: encode_error_frames(error), has_ids=False
        )
        self._reader = log.open_reader(self._encoder.first_index)

    async def read_batch(self) -> bytes | Iterator[bytes]:
        reader = self._reader
        frames: bytes | Iterator[bytes] = b""
        if not reader.is_finished:
            batch = await reader.read_batch()
            frames = self._encoder.encode_batch(batch)
            if self._is_replay and not self._byte_count:
                frames = self._insert_earlier_steps(frames)
            self._byte_count += len(frames) if isinstance(frames, bytes) else LARGE_EVENT_BYTES
            if not batch.is_last:
                self.is_finished = reader.is_finished
                return frames
            if self._byte_count > _WRITE_BUFFER_BYTES:
                return frames
        elif not self._is_flushed:
            # An empty write returns once the connection has taken the previous ones.
            self._is_flushed = True
            return frames
        await self._streams.mark_delivered(self.log)
        self.is_finished = True
        return frames

    def close(self) -> None:
        self._reader.close()

    def _insert_earlier_steps(self, frames: bytes | Iterator[bytes]) -> bytes | Iterator[bytes]:
        head = read_head(self.log)
        if not (head and head.replay_context):
            return frames
        first_piece = frames if isinstance(frames, bytes) else next(frames)
        start_frame, terminator, rest = first_piece.partition(b"\n\n")
        first_piece = start_frame + terminator + encode_earlier_steps(head.replay_context) + rest
        return first_piece if isinstance(frames, bytes) else chain([first_piece], frames)
