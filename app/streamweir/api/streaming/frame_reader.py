"""Encodes a log of kind `frames` for one reader. A frame's id is `STREAM:N`, for entry N."""

from collections.abc import Callable, Iterator

from streamweir.common.large_events import LARGE_EVENT_BYTES, slice_bytes
from streamweir.gateway.resumable import DRAINED_ERROR
from streamweir.storage.streams.event_log import LogBatch, StreamLog
from streamweir.storage.streams.frame_log import (
    add_frame_id,
    get_body_entries,
    join_frames,
    read_trailer,
    split_frames,
)
from streamweir.stream import ErrorInfo

# Receives the error and the body so far, and returns the protocol's error frames.
InterruptionEncoder = Callable[[ErrorInfo, bytes], bytes]


class StoredFrameEncoder:
    def __init__(
        self,
        log: StreamLog,
        encode_interruption: InterruptionEncoder,
        *,
        has_ids: bool,
        last_index: int = 0,
    ) -> None:
        """`last_index` is the last entry that the client has. Entry 0 is the response head."""
        self.first_index = last_index + 1
        self._log = log
        self._encode_interruption = encode_interruption
        self._has_ids = has_ids

    def encode_batch(self, batch: LogBatch) -> bytes | Iterator[bytes]:
        """With a large entry, the result is an iterator of small pieces."""
        first_index, entries, is_last = batch
        if not entries:
            # A drain ended this reader. Some SDKs take a stream that just stops for complete.
            return self._build_error_frames(DRAINED_ERROR)
        if is_last:
            entries = entries[:-1]
            if (trailer := read_trailer(self._log)) and trailer.interruption:
                error = ErrorInfo.model_validate(trailer.interruption)
                entries += split_frames(self._build_error_frames(error))
            skipped_count = max(self.first_index - first_index, 0)
            first_index, entries = first_index + skipped_count, entries[skipped_count:]
        if entries and max(map(len, entries)) > LARGE_EVENT_BYTES:
            return self._iter_pieces(entries, first_index)
        return self._encode_entries(entries, first_index)

    def encode_ping(self) -> bytes:
        """OpenAI's SDK fails on a blank line once it has seen an id, and Google's on a comment."""
        return b": ping\n" if self._has_ids else b"\n"

    def _encode_entries(self, entries: list[bytes], first_index: int) -> bytes:
        if self._has_ids:
            stream_id = self._log.record.id.encode()
            entries = [
                add_frame_id(entry, stream_id, index)
                for index, entry in enumerate(entries, first_index)
            ]
        return join_frames(entries)

    def _iter_pieces(self, entries: list[bytes], first_index: int) -> Iterator[bytes]:
        for index, entry in enumerate(entries, first_index):
            pieces = slice_bytes(entry)
            yield self._encode_entries([next(pieces, b"")], index)
            yield from (join_frames([piece]) for piece in pieces)

    def _build_error_frames(self, error: ErrorInfo) -> bytes:
        return self._encode_interruption(error, join_frames(get_body_entries(self._log)))
