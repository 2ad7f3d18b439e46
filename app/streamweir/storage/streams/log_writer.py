"""Appends entries to a log in order, and builds the large ones in a thread."""

import asyncio
from collections import deque
from collections.abc import Iterable, Sequence

from streamweir.common.offload import encode_model
from streamweir.storage.streams.event_log import StreamLog
from streamweir.stream.wire import WireModel


class LogWriter:
    __slots__ = ("_backlog", "backlog_task", "log")

    def __init__(self, log: StreamLog) -> None:
        self.log = log
        # The batches that wait for a thread or must follow one that does, each with `last`.
        self._backlog: deque[tuple[Iterable[bytes], bool]] | None = None
        # None if every entry so far is in the log.
        self.backlog_task: asyncio.Task[None] | None = None

    def append(self, entries: Iterable[bytes], *, last: bool = False) -> None:
        """Unless `entries` is a list, it is consumed in a thread."""
        if self._backlog is not None:
            self._backlog.append((entries, last))
        elif isinstance(entries, list):
            self.log.append(entries, last=last)
        else:
            self._backlog = deque([(entries, last)])
            self.backlog_task = asyncio.create_task(self._append_backlog(self._backlog))

    def append_events(self, events: Sequence[WireModel], *, is_large: bool, last: bool) -> None:
        entries = map(encode_model, events) if is_large else [event.to_json() for event in events]
        self.append(entries, last=last)

    async def _append_backlog(self, backlog: deque[tuple[Iterable[bytes], bool]]) -> None:
        while backlog:
            batch, last = backlog.popleft()
            entries = batch if isinstance(batch, list) else await asyncio.to_thread(list, batch)
            # A shutdown may have finished the log in the meantime.
            if entries and not self.log.is_finished:
                self.log.append(entries, last=last)
        self._backlog = self.backlog_task = None
