"""Log output: one JSON or text line per entry, written to stderr by a background thread.

Components log to the `streamweir` logger. Only the server calls `configure_logging`; a program
that embeds a runtime attaches its own handlers.
"""

import json
import logging
import os
import queue
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from logging.handlers import QueueHandler, QueueListener
from typing import Any, Final

import msgspec
from msgspec.structs import asdict

from streamweir.settings import Settings
from streamweir.stream.json_codec import repair_surrogates

_MAX_QUEUED_RECORDS: Final = 1000
_FLUSH_TIMEOUT_SECONDS: Final = 2
# A pipe write up to this size is atomic, so the lines of several workers do not interleave.
_ATOMIC_WRITE_BYTES: Final = 4096
# These libraries log whole messages and URLs with query strings, even at level `warning`.
_SILENCED_LOGGERS: Final = ("mcp", "client", "httpx2", "httpcore2")
_MILLISECOND_SUFFIXES: Final = [f".{milliseconds:03}Z" for milliseconds in range(1000)]
_JSON_ENCODER: Final = msgspec.json.Encoder()

_logger: Final = logging.getLogger("streamweir")
# Without any handler, `logging` prints warnings to the stderr of an embedding program.
_logger.addHandler(logging.NullHandler())


class LogEntry(msgspec.Struct, gc=False):
    """One log line. Subclasses add fields."""

    time: str
    level: str
    message: str


@dataclass(frozen=True, slots=True)
class _EntryBatch:
    """The message of a record that carries several entries. Other formatters get JSON lines."""

    entries: Sequence[LogEntry]

    def __str__(self) -> str:
        return _encode_json_lines(self.entries)


def write_log_entries(entries: Sequence[LogEntry]) -> None:
    """Log `entries` at level `info` as one record, which is far cheaper than one record each."""
    if entries:
        _logger.info(_EntryBatch(entries))


def format_timestamp(timestamp: float) -> str:
    return _format_second(int(timestamp)) + _MILLISECOND_SUFFIXES[int(timestamp % 1 * 1000)]


@lru_cache(maxsize=4)
def _format_second(epoch_seconds: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(epoch_seconds))


def _encode_ascii_json(value: Any) -> str:
    """Escape non-ASCII characters, so that no value can break a line or control a terminal."""
    return json.dumps(value, separators=(",", ":"))


def _encode_json_lines(entries: Sequence[LogEntry]) -> str:
    lines = _JSON_ENCODER.encode_lines(entries)
    if lines.isascii():
        return lines[:-1].decode()
    return "\n".join(_encode_ascii_json(asdict(entry)) for entry in entries)


def _encode_text_lines(entries: Sequence[LogEntry]) -> str:
    return "\n".join(map(_encode_text_line, entries))


def _encode_text_line(entry: LogEntry) -> str:
    _, _, _, *extra_fields = asdict(entry).items()
    pairs = (f"{name}={_encode_ascii_json(value)}" for name, value in extra_fields)
    lines = (line if line.isprintable() else ascii(line) for line in entry.message.splitlines())
    return " ".join([entry.time, entry.level.upper(), "\n    ".join(lines), *pairs])


class _EntryFormatter(logging.Formatter):
    def __init__(self, encode_lines: Callable[[Sequence[LogEntry]], str]) -> None:
        super().__init__()
        self._encode_lines = encode_lines

    def format(self, record: logging.LogRecord) -> str:
        if isinstance(record.msg, _EntryBatch):
            return self._encode_lines(record.msg.entries)
        message = repair_surrogates(record.getMessage())
        if record.exc_info and (exception_type := record.exc_info[0]):
            # The exception's message is omitted, because it may quote a prompt or a key.
            frames = "".join(traceback.format_tb(record.exc_info[2]))
            message += f"\nTraceback of {exception_type.__name__}:\n{frames}"
        entry = LogEntry(format_timestamp(record.created), record.levelname.lower(), message)
        return self._encode_lines([entry])


class _DroppingQueueHandler(QueueHandler):
    """Never blocks: while the queue is full, lines are dropped and later reported as a count."""

    queue: "queue.Queue[logging.LogRecord]"
    _dropped_line_count = 0

    def enqueue(self, record: logging.LogRecord) -> None:
        lines = record.msg
        if self._dropped_line_count:
            message = f"{self._dropped_line_count} lines were dropped: the log was not being read."
            warning = logging.makeLogRecord({"msg": message, "levelname": "WARNING"})
            record.msg = f"{self.format(warning)}\n{lines}"
        try:
            super().enqueue(record)
            self._dropped_line_count = 0
        except queue.Full:
            self._dropped_line_count += lines.count("\n") + 1

    def flush(self) -> None:
        """`logging` calls this at exit. `QueueListener.stop` would wait forever on a full pipe."""
        with self.queue.all_tasks_done:
            self.queue.all_tasks_done.wait_for(
                lambda: not self.queue.unfinished_tasks, _FLUSH_TIMEOUT_SECONDS
            )


class _StderrHandler(logging.Handler):
    """Writes preformatted records without holding any lock.

    On a full pipe, `StreamHandler` would block while it holds its own lock and that of
    `sys.stderr`, and the interpreter needs both in order to exit.
    """

    def __init__(self, max_write_bytes: int) -> None:
        super().__init__()
        self._max_write_bytes = max_write_bytes

    def handle(self, record: logging.LogRecord) -> bool:
        data, start = f"{record.msg}\n".encode(), 0
        with suppress(OSError):
            while start < len(data):
                # Each write ends at a line boundary, even if one line exceeds the limit.
                last_newline = data.rfind(b"\n", start, start + self._max_write_bytes)
                end = max(last_newline, data.index(b"\n", start)) + 1
                start += os.write(sys.stderr.fileno(), data[start:end])
        return True


def configure_logging(settings: Settings) -> None:
    """Replace the root logger's handlers. This affects the whole process."""
    log_format = settings.telemetry.log_format
    is_text = log_format == "text" or (log_format == "auto" and sys.stderr.isatty())
    handler = _DroppingQueueHandler(queue.Queue(_MAX_QUEUED_RECORDS))
    handler.setFormatter(_EntryFormatter(_encode_text_lines if is_text else _encode_json_lines))
    max_write_bytes = _ATOMIC_WRITE_BYTES if settings.workers > 1 else sys.maxsize
    QueueListener(handler.queue, _StderrHandler(max_write_bytes)).start()
    # The root level stays at `warning`: below it, libraries log requests and their bodies.
    logging.basicConfig(handlers=[handler], force=True)
    _logger.setLevel(settings.log_level.upper())
    for name in _SILENCED_LOGGERS:
        logging.getLogger(name).setLevel(logging.CRITICAL)
