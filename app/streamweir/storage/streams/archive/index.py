"""Locates saved streams on disk and erases them. All methods do blocking I/O.

The index covers the segments of every gateway that uses the directory, because a stopped gateway
cannot erase its own. No lock is needed: a segment is created atomically, and later only zeroed.
"""

import heapq
import logging
import os
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Final, NamedTuple

from streamweir.storage.streams.archive.segments import ParsedRecord, parse_records

SEGMENT_SUFFIX: Final = ".streams"
PARTIAL_SUFFIX: Final = ".partial"
# A partial segment of this age was left by a gateway that was killed while it saved.
_PARTIAL_MAX_AGE_SECONDS: Final = 30

_logger: Final = logging.getLogger("streamweir")


class Extent(NamedTuple):
    """One record's byte range in a segment."""

    file_name: str
    start: int
    end: int


class SegmentIndex:
    def __init__(self, directory: Path, retention: float) -> None:
        self._directory = directory
        self._retention = retention
        # For each known segment, the session (or None) of each record that is not yet erased.
        self._records_by_file: dict[str, dict[Extent, str | None]] = {}
        self._extents_by_session: dict[str, set[Extent]] = {}
        self._expiry_heap: list[tuple[float, Extent]] = []

    def list_new_segments(self) -> list[str]:
        """Also deletes stale partial segments."""
        try:
            file_names = sorted(path.name for path in self._directory.iterdir())
        except OSError:
            return []
        for file_name in self._records_by_file.keys() - file_names:
            if not self._records_by_file[file_name]:
                del self._records_by_file[file_name]
        for file_name in file_names:
            if file_name.endswith(PARTIAL_SUFFIX):
                with suppress(OSError):
                    path = self._directory / file_name
                    if time.time() - path.stat().st_mtime > _PARTIAL_MAX_AGE_SECONDS:
                        path.unlink()
        return [
            file_name
            for file_name in file_names
            if file_name.endswith(SEGMENT_SUFFIX) and file_name not in self._records_by_file
        ]

    def add_segment(self, file_name: str, *, is_own: bool) -> list[ParsedRecord]:
        """Returns its readable records. With `is_own`, erases everything else that it contains."""
        path = self._directory / file_name
        self._records_by_file[file_name] = {}
        try:
            modified_at, content = path.stat().st_mtime, path.read_bytes()
        except OSError as error:
            if not isinstance(error, FileNotFoundError):
                _logger.warning("Cannot read the saved streams in %s: %s", path, error.strerror)
            return []
        records = list(parse_records(content))
        for start, end, header, _ in records:
            self._add_extent(
                Extent(file_name, start, end), header.record.session, header.expires_at
            )
        unreadable_extents = _find_unreadable_extents(file_name, content, records)
        for extent in unreadable_extents:
            # Keep another gateway's unreadable records, which may be in a newer format.
            self._add_extent(extent, None, modified_at + self._retention)
        if is_own and unreadable_extents:
            message = "Discarding saved streams in %s that are corrupt or of a newer version."
            _logger.warning(message, path)
            self.erase_extents(unreadable_extents)
        elif not records and not unreadable_extents:
            self._overwrite_extents(file_name, [])
        return records

    def _add_extent(self, extent: Extent, session: str | None, expires_at: float) -> None:
        self._records_by_file[extent.file_name][extent] = session
        if session is not None:
            self._extents_by_session.setdefault(session, set()).add(extent)
        heapq.heappush(self._expiry_heap, (expires_at, extent))

    def erase_expired(self) -> None:
        now, expired = time.time(), []
        while self._expiry_heap and self._expiry_heap[0][0] <= now:
            expired.append(heapq.heappop(self._expiry_heap)[1])
        self.erase_extents(expired)

    def erase_session(self, session: str) -> None:
        self.erase_extents(list(self._extents_by_session.get(session, ())))

    def erase_extents(self, extents: Iterable[Extent]) -> None:
        extents_by_file = defaultdict(list)
        for extent in extents:
            sessions = self._records_by_file.get(extent.file_name, {})
            if extent not in sessions:
                continue
            extents_by_file[extent.file_name].append(extent)
            if (session := sessions.pop(extent)) is not None:
                self._extents_by_session[session].remove(extent)
                if not self._extents_by_session[session]:
                    del self._extents_by_session[session]
        for file_name, file_extents in extents_by_file.items():
            self._overwrite_extents(file_name, file_extents)

    def _overwrite_extents(self, file_name: str, extents: list[Extent]) -> None:
        """Deletes the file instead if it has no record left, or cannot be written."""
        path = self._directory / file_name
        if self._records_by_file[file_name]:
            with suppress(OSError):
                with path.open("r+b") as segment:
                    for _, start, end in extents:
                        segment.seek(start)
                        segment.write(bytes(end - start))
                return
        try:
            _delete_file(path)
        except OSError as error:
            _logger.error("Cannot erase the saved streams in %s: %s", path, error.strerror)


def _delete_file(path: Path) -> None:
    try:
        path.unlink(missing_ok=True)
    except OSError:
        # A read-only directory can contain a writable file.
        os.truncate(path, 0)


def _find_unreadable_extents(
    file_name: str, content: bytes, records: list[ParsedRecord]
) -> list[Extent]:
    """The ranges between `records` that are not all zeros."""
    starts = [0, *(record.end for record in records)]
    ends = [*(record.start for record in records), len(content)]
    return [
        Extent(file_name, start, end)
        for start, end in zip(starts, ends, strict=True)
        if content.count(0, start, end) < end - start
    ]
