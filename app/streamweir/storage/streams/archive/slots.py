"""Distinguishes the gateways that share a data directory.

Each has a slot: a file that identifies the gateway and is locked while it runs. The names of its
segment files start with the slot's name.
"""

import hashlib
import os
import secrets
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, Final, NamedTuple, cast

from streamweir.settings import Settings

# A gateway releases its port before it has saved its streams, so its successor may have to wait.
_LOCK_TIMEOUT_SECONDS: Final = 15
_LOCK_POLL_SECONDS: Final = 0.05


class Slot(NamedTuple):
    name: str
    # Closing it releases the slot.
    lock_file: BinaryIO
    # Set for a new slot: the slot names of stopped gateways that differ only in their address. One
    # of them may be this gateway before a change of port.
    predecessor_names: list[str]


def acquire_slot(directory: Path, settings: Settings) -> Slot:
    address_digest = _compute_digest(f"{settings.host} {settings.port}")
    settings_digest = _compute_settings_digest(settings)
    # The name holds the address, so that a damaged slot file loses nothing.
    paths = sorted(directory.glob("*.slot"))
    same_settings = [path for path in paths if _read_settings_digest(path) == settings_digest]
    same_address = [path for path in paths if path.name.startswith(address_digest)]
    # Any number of gateways can run with port 0, and only their settings distinguish them.
    same_address.sort(key=lambda path: path not in same_settings)
    timeout = _LOCK_TIMEOUT_SECONDS if settings.port and is_persistence_enabled(settings) else 0
    predecessor_names = []
    if not (locked := _lock_first_available(same_address, timeout)):
        predecessor_names = [path.stem for path in same_settings if not _is_locked(path)]
        new_path = directory / f"{address_digest}-{secrets.token_hex(4)}.slot"
        locked = _lock_first_available([new_path], _LOCK_TIMEOUT_SECONDS)
    if locked is None:
        raise TimeoutError(f"cannot lock a slot file in {directory}")
    path, lock_file = locked
    with suppress(OSError):
        lock_file.write(settings_digest.encode())
    return Slot(path.stem, lock_file, predecessor_names)


def is_persistence_enabled(settings: Settings) -> bool:
    return settings.persist_streams and settings.valkey_url is None


def open_private_file(path: str, flags: int) -> int:
    """An `opener` for `open` that creates a missing file, accessible only to its owner."""
    return os.open(path, flags | os.O_CREAT, 0o600)


def _compute_digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()[:16]


def _compute_settings_digest(settings: Settings) -> str:
    values = settings.model_dump(exclude={"host", "port", "persist_streams"}, warnings=False)
    # The dump masks secrets.
    secret_values = [
        secret and secret.get_secret_value() for secret in (settings.api_key, settings.database_url)
    ]
    return _compute_digest(repr((values, secret_values)))


def _read_settings_digest(path: Path) -> str | None:
    with suppress(OSError, ValueError):
        return path.read_text(encoding="ascii")
    return None


def _lock_first_available(paths: list[Path], timeout: float) -> tuple[Path, BinaryIO] | None:
    deadline = time.monotonic() + timeout
    while True:
        for path in paths:
            if lock_file := _try_lock(path):
                return path, lock_file
        if not paths or time.monotonic() >= deadline:
            return None
        time.sleep(_LOCK_POLL_SECONDS)


def _is_locked(path: Path) -> bool:
    if lock_file := _try_lock(path):
        lock_file.close()
    return lock_file is None


def _try_lock(path: Path) -> BinaryIO | None:
    # A slot that has become read-only can still be locked, and its streams loaded.
    mode = "rb" if path.exists() and not os.access(path, os.W_OK) else "r+b"
    lock_file = cast(BinaryIO, open(path, mode, buffering=0, opener=open_private_file))  # noqa: SIM115
    try:
        if sys.platform == "win32":
            import msvcrt

            msvcrt.locking(lock_file.fileno(), msvcrt.LK_NBLCK, 1)
        else:
            import fcntl

            fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        lock_file.close()
        if isinstance(error, BlockingIOError | PermissionError):
            return None
        raise
    return lock_file
