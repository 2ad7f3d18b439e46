"""Divides `limits.store_bytes` among the API keys that have streams in the store.

A key's fair share is the capacity divided by the number of those keys. It may exceed its share
while there is free space, and only a key above its share loses a stream or is refused one.
"""

from collections import Counter, OrderedDict
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Final
from weakref import WeakSet

from streamweir.storage.streams.event_log import StreamLog

# New streams are refused before the store is full, so that the live ones can finish.
_ADMISSION_THRESHOLD: Final = 0.8


@dataclass(slots=True, eq=False)
class _KeyUsage:
    total_bytes: int = 0
    finished_bytes: int = 0
    live_logs: set[StreamLog] = field(default_factory=set)
    # Oldest first.
    finished_logs: OrderedDict[StreamLog, None] = field(default_factory=OrderedDict)

    @property
    def live_bytes(self) -> int:
        return self.total_bytes - self.finished_bytes


class FairShares:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._total_bytes = 0
        self._usage_by_key: dict[str, _KeyUsage] = {}
        # Removed from the store, but kept in memory by a reader that has not reached the end.
        self._pinned_logs: WeakSet[StreamLog] = WeakSet()

    @property
    def is_over_capacity(self) -> bool:
        return self._total_bytes > self._capacity

    def add_log(self, log: StreamLog) -> None:
        owner = log.record.owner
        if owner not in self._usage_by_key:
            self._usage_by_key[owner] = _KeyUsage()
        self._usage_by_key[owner].live_logs.add(log)
        self.record_growth(log, log.size)

    def record_growth(self, log: StreamLog, added_bytes: int) -> bool:
        """Returns `is_over_capacity`, which saves a call for each delta."""
        usage = self._usage_by_key[log.record.owner]
        usage.total_bytes += added_bytes
        self._total_bytes += added_bytes
        if log.is_finished:
            usage.live_logs.remove(log)
            usage.finished_logs[log] = None
            usage.finished_bytes += log.size
        return self._total_bytes > self._capacity

    def remove_finished_log(self, log: StreamLog) -> None:
        usage = self._usage_by_key[log.record.owner]
        del usage.finished_logs[log]
        usage.total_bytes -= log.size
        usage.finished_bytes -= log.size
        self._total_bytes -= log.size
        if not usage.total_bytes:
            del self._usage_by_key[log.record.owner]
        if log.reader_count:
            self._pinned_logs.add(log)

    def can_admit(self, owner: str) -> bool:
        """False if `owner` and the store are both near their limits in unevictable bytes."""
        pinned_bytes: Counter[str] = Counter()
        for log in self._pinned_logs:
            if log.reader_count:
                pinned_bytes[log.record.owner] += log.size
        own_usage = self._usage_by_key.get(owner)
        own_live_bytes = own_usage.live_bytes if own_usage else 0
        share = self._capacity / (len(self._usage_by_key) + (own_usage is None))
        if own_live_bytes + pinned_bytes[owner] <= share * _ADMISSION_THRESHOLD:
            return True
        other_keys_bytes = sum(
            max(usage.live_bytes, min(usage.total_bytes, share))
            for usage in self._usage_by_key.values()
            if usage is not own_usage
        )
        unevictable_bytes = own_live_bytes + other_keys_bytes + pinned_bytes.total()
        return unevictable_bytes <= self._capacity * _ADMISSION_THRESHOLD

    def select_log_to_evict(self, exempt_log: StreamLog | None) -> StreamLog | None:
        """The oldest finished stream of the largest key that has one and exceeds its share."""
        if not self.is_over_capacity:
            return None
        share = self._capacity / len(self._usage_by_key)
        candidates = [
            usage
            for usage in self._usage_by_key.values()
            if usage.total_bytes > share
            and next(iter(usage.finished_logs), exempt_log) is not exempt_log
        ]
        if not candidates:
            return None
        return next(iter(max(candidates, key=attrgetter("total_bytes")).finished_logs))

    def select_logs_to_abort(self) -> list[StreamLog]:
        """Select the largest live streams of the largest keys, to free what eviction cannot."""
        if not self.is_over_capacity:
            return []
        share = self._capacity / len(self._usage_by_key)
        remaining_bytes = {
            usage: usage.live_bytes if usage.total_bytes > share else usage.total_bytes
            for usage in self._usage_by_key.values()
        }
        excess_bytes = sum(remaining_bytes.values()) - self._capacity
        sorted_logs: dict[_KeyUsage, list[StreamLog]] = {}
        selected_logs = []
        while excess_bytes > 0:
            # The sum exceeds the capacity, so the largest key is above its share in live bytes.
            usage = max(remaining_bytes, key=remaining_bytes.__getitem__)
            if usage not in sorted_logs:
                sorted_logs[usage] = sorted(usage.live_logs, key=attrgetter("size"))
            selected_logs.append(log := sorted_logs[usage].pop())
            remaining_bytes[usage] -= log.size
            excess_bytes -= log.size
        return selected_logs
