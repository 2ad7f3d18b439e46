"""Keeps a single gateway's finished streams in the data directory across a restart.

Streams are written once, at shutdown. They stay on disk after they are loaded, so that a crash or
another restart does not lose them. A disk error is logged and never stops the gateway.
"""

import asyncio
import logging
import os
import secrets
import stat
import sys
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Final, TypeVar

from streamweir.settings import Settings
from streamweir.storage.database.drivers import get_data_directory
from streamweir.storage.streams.archive.index import (
    PARTIAL_SUFFIX,
    SEGMENT_SUFFIX,
    Extent,
    SegmentIndex,
)
from streamweir.storage.streams.archive.segments import SavedStream, encode_record
from streamweir.storage.streams.archive.slots import (
    Slot,
    acquire_slot,
    is_persistence_enabled,
    open_private_file,
)

T = TypeVar("T")

DIRECTORY_NAME: Final = "retained-streams"
# A segment's disk space is freed only with its last stream, so segments are kept small.
_SEGMENT_BYTES: Final = 2**20
_SWEEP_INTERVAL_SECONDS: Final = 0.5

_logger: Final = logging.getLogger("streamweir")


class StreamArchive:
    def __init__(self, settings: Settings) -> None:
        self.is_enabled = is_persistence_enabled(settings)
        self._settings = settings
        self._directory = get_data_directory(settings) / DIRECTORY_NAME
        # One thread does all file access, in order.
        self._executor = ThreadPoolExecutor(1, thread_name_prefix="stream-archive")
        self._index = SegmentIndex(self._directory, settings.timeouts.retention)
        self._slot: Slot | None = None
        self._extents_by_stream_id: dict[str, Extent] = {}
        self._discarded_extents: list[Extent] = []
        self._sweep_task: asyncio.Task[None] | None = None

    async def load_streams(self) -> list[SavedStream]:
        """Returns what was saved, expired or not, and starts erasing streams as they expire."""
        streams = await self._run_in_thread(self._load_streams)
        self._sweep_task = asyncio.create_task(self._sweep_periodically())
        return streams

    def discard_stream(self, stream_id: str) -> None:
        """Marks the stream's saved copy, if there is one, for erasure by the next `sweep`."""
        if extent := self._extents_by_stream_id.pop(stream_id, None):
            self._discarded_extents.append(extent)

    async def sweep(self, session: str | None = None) -> None:
        """Erases the streams that are discarded, expired, or runs of `session`."""
        extents, self._discarded_extents = self._discarded_extents, []
        await asyncio.shield(self._run_in_thread(lambda: self._sweep(extents, session)))

    async def close(self, streams: Iterable[SavedStream]) -> None:
        """Saves those of `streams` that are not on disk yet."""
        if self._sweep_task:
            self._sweep_task.cancel()
        await self.sweep()
        if self.is_enabled:
            saved_ids = self._extents_by_stream_id
            unsaved = [stream for stream in streams if stream.header.record.id not in saved_ids]
            await self._run_in_thread(lambda: self._save_streams(unsaved))
        self._release_slot()
        self._executor.shutdown()

    def _run_in_thread(self, function: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._executor, function)

    async def _sweep_periodically(self) -> None:
        while True:
            await asyncio.sleep(_SWEEP_INTERVAL_SECONDS)
            await self.sweep()

    def _sweep(self, discarded_extents: list[Extent], session: str | None) -> None:
        try:
            _restrict_to_owner(self._directory)
        except OSError:
            return
        for file_name in self._index.list_new_segments():
            self._index.add_segment(file_name, is_own=False)
        self._index.erase_extents(discarded_extents)
        self._index.erase_expired()
        if session is not None:
            self._index.erase_session(session)

    def _acquire_slot(self) -> Slot:
        if self.is_enabled:
            self._directory.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._directory.mkdir(mode=0o700, exist_ok=True)
        _restrict_to_owner(self._directory)
        self._slot = self._slot or acquire_slot(self._directory, self._settings)
        return self._slot

    def _release_slot(self) -> None:
        if self._slot:
            self._slot.lock_file.close()
            self._slot = None

    def _load_streams(self) -> list[SavedStream]:
        try:
            slot = self._acquire_slot()
        except OSError as error:
            if self.is_enabled:
                message = "Resumable streams may not survive a restart: cannot use %s: %s"
                _logger.warning(message, self._directory, error.strerror or error)
            return []
        for path in self._directory.glob(f"{slot.name}.*{PARTIAL_SUFFIX}"):
            with suppress(OSError):
                path.unlink()
        if not self.is_enabled:
            self._erase_own_streams(slot)
            self._release_slot()
            return []
        if slot.predecessor_names:
            # Copied instead of moved: they may belong to another gateway that restarts later.
            self._save_streams(self._read_streams(slot.predecessor_names).values())
        return list(self._read_streams([slot.name]).values())

    def _read_streams(self, slot_names: list[str]) -> dict[str, SavedStream]:
        streams, self._extents_by_stream_id = {}, {}
        for file_name in self._index.list_new_segments():
            if file_name.partition(".")[0] in slot_names:
                for start, end, header, lines in self._index.add_segment(file_name, is_own=True):
                    streams[header.record.id] = SavedStream(header, lines.split(b"\n"))
                    self._extents_by_stream_id[header.record.id] = Extent(file_name, start, end)
        return streams

    def _erase_own_streams(self, slot: Slot) -> None:
        """Also erases the originals of streams that were copied from another slot."""
        own_ids = set(self._read_streams([slot.name, *slot.predecessor_names]))
        self._index = SegmentIndex(self._directory, self._settings.timeouts.retention)
        for file_name in self._index.list_new_segments():
            self._index.erase_extents(
                Extent(file_name, record.start, record.end)
                for record in self._index.add_segment(file_name, is_own=False)
                if record.header.record.id in own_ids
            )

    def _save_streams(self, streams: Iterable[SavedStream]) -> None:
        records, byte_count = [], 0
        for stream in streams:
            records.append(encode_record(stream))
            byte_count += len(records[-1])
            if byte_count >= _SEGMENT_BYTES:
                if not self._write_segment(records):
                    return
                records, byte_count = [], 0
        if records:
            self._write_segment(records)

    def _write_segment(self, records: list[bytes]) -> bool:
        """Returns whether it succeeded."""
        path = None
        try:
            name = f"{self._acquire_slot().name}.{secrets.token_hex(8)}"
            path = self._directory / (name + PARTIAL_SUFFIX)
            with open(path, "wb", opener=open_private_file) as segment:
                segment.write(b"".join(records))
            path.replace(path.with_suffix(SEGMENT_SUFFIX))
        except OSError as error:
            message = "Cannot save resumable streams in %s: %s"
            _logger.error(message, self._directory, error.strerror or error)
            if path:
                with suppress(OSError):
                    path.unlink()
            return False
        return True


def _restrict_to_owner(directory: Path) -> None:
    """The SQLite file, and so `directory`, may be where other users can write."""
    status = directory.stat()
    if not stat.S_ISDIR(status.st_mode):
        raise NotADirectoryError("it is not a directory")
    if sys.platform == "win32":
        return
    if {status.st_uid, directory.lstat().st_uid} - {os.geteuid(), 0}:
        raise PermissionError("it belongs to another user")
    if status.st_mode & 0o077:
        # On a read-only file system this fails, and the files' own modes still protect them.
        with suppress(OSError):
            directory.chmod(stat.S_IMODE(status.st_mode) & 0o700)
