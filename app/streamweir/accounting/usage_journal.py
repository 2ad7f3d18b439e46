"""Ledger rows on the local disk until the database has them, so that they survive `kill -9`.

A row holds running totals and a version, so replaying a file is idempotent and needs no lock,
even while its writer is alive.
"""

import logging
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

import msgspec

from streamweir.accounting.usage_totals import LedgerRow

# A live writer replaces its file after every database write, and those time out after 30 s.
_ORPHAN_AGE_SECONDS: Final = 60
_OPEN_FLAGS: Final = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND
_encode_rows: Final = msgspec.json.Encoder().encode_lines
_decode_row: Final = msgspec.json.Decoder(LedgerRow).decode
_log = logging.getLogger("streamweir")


class UsageJournal:
    """One process's append-only file of JSON lines, in a directory that processes share."""

    def __init__(self, directory: Path, writer: str) -> None:
        # Whether an appended row is missing from the file. `rewrite` resets it.
        self.has_failed = False
        self._directory = directory
        self._writer = writer
        self._file_count = 0
        self._descriptor: int | None = None
        self._paths: list[Path] = []
        self._has_logged_failure = False

    def append(self, rows: list[LedgerRow]) -> None:
        """No `fsync`: the page cache outlives the process."""
        if self.has_failed:
            return
        data = _encode_rows(rows)
        try:
            if self._descriptor is None:
                self._descriptor = self._create_file()
            while data:
                data = data[os.write(self._descriptor, data) :]
        except OSError as error:
            self.has_failed = True
            if not self._has_logged_failure:
                self._has_logged_failure = True
                _log.info("Cannot write the usage journal in %s: %s", self._directory, error)

    def rewrite(self, rows: list[LedgerRow]) -> None:
        """Replace the journal's content with `rows`. No file remains if `rows` is empty."""
        self.close()
        previous_paths, self._paths, self.has_failed = self._paths, [], False
        if rows:
            self.append(rows)
        if self.has_failed:
            # Keep the previous files, which have more rows than the partially written new file.
            self.close()
            previous_paths, self._paths = self._paths, previous_paths
        delete_files(previous_paths)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            with suppress(OSError):
                os.close(descriptor)

    def read_foreign_rows(self, min_age_seconds: float) -> tuple[list[LedgerRow], list[Path]]:
        """The latest rows of other processes, and the files to delete once those are stored."""
        latest: dict[tuple[str, int, str, str], LedgerRow] = {}
        orphans = []
        for path in self._list_foreign_files():
            with suppress(OSError):
                age_seconds = abs(time.time() - path.stat().st_mtime)
                if age_seconds < min_age_seconds:
                    continue
                for row in _parse_rows(path.read_bytes()):
                    key = (row.writer, row.day, row.key_name, row.model)
                    if key not in latest or latest[key].version < row.version:
                        latest[key] = row
                if age_seconds > _ORPHAN_AGE_SECONDS:
                    orphans.append(path)
        return list(latest.values()), orphans

    def _list_foreign_files(self) -> list[Path]:
        with suppress(OSError):
            paths = self._directory.glob("*.jsonl")
            return [path for path in paths if not path.name.startswith(self._writer)]
        return []

    def _create_file(self) -> int:
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._file_count += 1
        path = self._directory / f"{self._writer}-{self._file_count}.jsonl"
        descriptor = os.open(path, _OPEN_FLAGS, 0o600)
        self._paths.append(path)
        return descriptor


def _parse_rows(data: bytes) -> Iterator[LedgerRow]:
    for line in data.splitlines():
        # A full disk or a power failure can truncate the last line.
        with suppress(msgspec.DecodeError, UnicodeDecodeError):
            yield _decode_row(line)


def delete_files(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()
