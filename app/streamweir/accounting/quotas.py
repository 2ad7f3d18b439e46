"""One key's limits: its request rate, its concurrent streams and its budgets."""

import math
import sys
import time
from calendar import monthrange
from collections import deque
from collections.abc import Callable, Mapping
from typing import Final

from msgspec import Struct

from streamweir.accounting.ledger import Ledger
from streamweir.accounting.usage_totals import (
    RATE_WINDOW_SECONDS,
    SECONDS_PER_DAY,
    QuotaClaim,
    epoch_day_to_date,
    get_month_start,
    to_epoch_day,
    to_nanodollars,
)
from streamweir.common.errors import GatewayError
from streamweir.settings.accounting import Key
from streamweir.stream import ErrorInfo

PeerUsage = Mapping[str, QuotaClaim]

_NO_PEERS: Final[PeerUsage] = {}
SHORT_RETRY_AFTER_MS: Final = 1000
_LEDGER_UNWRITABLE: Final = GatewayError(
    "unavailable",
    "This key has a budget, and the gateway cannot write usage to its database.",
    retry_after_ms=SHORT_RETRY_AFTER_MS,
).info


class QuotaRequest(Struct, frozen=True, gc=False):
    """What a new request, or a further attempt of an admitted one, adds to a key's totals."""

    streams: int
    # In nanodollars, in addition to `already_reserved`.
    reservation: int
    already_reserved: int = 0


class Quota:
    """A key's limits within one process. Amounts are in nanodollars."""

    def __init__(self, name: str, key: Key, ledger: Ledger) -> None:
        self.name = name
        self._ledger = ledger
        self._peers = _NO_PEERS
        self._stream_count = self._reserved_amount = 0
        self._request_times: deque[float] = deque()
        self.set_limits(key)

    def set_limits(self, key: Key) -> None:
        """Keeps the counters."""
        self.has_budget = key.has_budget
        self._key = key
        self._daily_budget = to_nanodollars(key.usd_per_day)
        self._monthly_budget = to_nanodollars(key.usd_per_month)
        self._max_requests = key.requests_per_minute or sys.maxsize
        self._max_streams = key.concurrent_streams or sys.maxsize
        self._has_rate_limit = key.requests_per_minute is not None

    async def acquire(self, reservation: int) -> None:
        """Acquire a stream slot and `reservation`, or raise `GatewayError` and acquire nothing."""
        await self._acquire(QuotaRequest(1, reservation))

    async def increase_reservation(self, current: int, total: int) -> None:
        """Increase a reservation from `current` to `total`, or raise `GatewayError`."""
        await self._acquire(QuotaRequest(0, total - current, current))

    def precheck_limits(self, *, is_paid: bool) -> ErrorInfo | None:
        """The error that `acquire` would raise now, regardless of other replicas' usage."""
        return self._check_limits(QuotaRequest(1, int(is_paid and self.has_budget)), _NO_PEERS)

    def reduce_reservation(self, amount: int) -> None:
        self._reserved_amount -= amount

    def release(self, reservation: int) -> None:
        self._stream_count -= 1
        self.reduce_reservation(reservation)

    def get_spending(self, day: int) -> int:
        """The sum over all processes. For a peer, the higher of its ledger rows and its claim."""
        stored = self._ledger.get_peer_spending(day, self.name)
        own_spending = self._ledger.get_own_spending(self.name).get(day, 0)
        return own_spending + sum(stored.values()) + self._sum_unstored_spending(day, stored)

    def get_month_spending(self, day: int) -> int:
        """Like `get_spending`, for the UTC month of `day`."""
        ledger, first_day = self._ledger, get_month_start(day)
        spent = sum(ledger.get_month_spending(day, self.name).values())
        for own_day, amount in ledger.get_own_spending(self.name).items():
            spent += amount if own_day >= first_day else 0
        return spent + self._sum_unstored_spending(day, ledger.get_peer_spending(day, self.name))

    def _sum_unstored_spending(self, day: int, stored: Mapping[str, int]) -> int:
        """What the peers' claims for `day` have in addition to their ledger rows."""
        spent = 0
        for writer, claim in self._peers.items():
            if claim.day == day:
                spent += max(claim.spent - stored.get(writer, 0), 0)
        return spent

    def _find_remaining_budget(self, day: int) -> tuple[float, str]:
        """Returns the lower of the two budgets' remainders, and the name of its setting."""
        remaining, setting = math.inf, "usd_per_day"
        if self._key.usd_per_day is not None:
            remaining = self._daily_budget - self.get_spending(day)
        if self._key.usd_per_month is not None:
            monthly_remainder = self._monthly_budget - self.get_month_spending(day)
            # If both are exhausted, the month determines when the key can be used again.
            if monthly_remainder <= max(remaining, 0):
                return monthly_remainder, "usd_per_month"
        return remaining, setting

    def _build_exhausted_budget_error(self, setting: str, now: float) -> ErrorInfo:
        day = to_epoch_day(now)
        if setting == "usd_per_day":
            reset_day, period, reset_text = day + 1, "today", "Days begin"
        else:
            date = epoch_day_to_date(day)
            reset_day = get_month_start(day) + monthrange(date.year, date.month)[1]
            period, reset_text = "this month", "Months begin on the 1st"
        message = (
            f"This key has spent its ${getattr(self._key, setting):.12g} for {period} ({setting}). "
            f"{reset_text} at 00:00 UTC."
        )
        retry_after_ms = math.ceil((reset_day * SECONDS_PER_DAY - now) * 1000)
        return GatewayError("quota", message, retry_after_ms=retry_after_ms).info

    async def _acquire(self, request: QuotaRequest) -> None:
        if request.reservation and not self._ledger.is_loaded:
            await self._ledger.load()
        if rejection := self._check_limits(request, _NO_PEERS):
            raise GatewayError.from_info(rejection)
        await self._admit(request)

    async def _admit(self, request: QuotaRequest) -> None:
        self._add_usage(request)

    def _add_usage(self, request: QuotaRequest) -> None:
        self._stream_count += request.streams
        self._reserved_amount += request.reservation
        if request.streams and self._has_rate_limit:
            self._request_times.append(time.monotonic())

    def _count_recent_requests(self) -> int:
        requests, window_start = self._request_times, time.monotonic() - RATE_WINDOW_SECONDS
        while requests and requests[0] <= window_start:
            requests.popleft()
        return len(requests)

    def _sum_usage(self, peers: PeerUsage) -> tuple[int, int, int]:
        """The streams, recent requests and reservations of this process and of `peers`."""
        streams, requests, reserved = (
            self._stream_count,
            self._count_recent_requests(),
            self._reserved_amount,
        )
        for claim in peers.values():
            streams += claim.streams
            requests += claim.requests
            reserved += claim.reserved
        return streams, requests, reserved

    def _check_limits(self, request: QuotaRequest, peers: PeerUsage) -> ErrorInfo | None:
        """Returns the error, since an exception in a variable would form a reference cycle."""
        now = time.time()
        streams, requests, reserved = self._sum_usage(peers)
        remaining_budget, setting = math.inf, ""
        # A request with no reservation is for a free model, and needs no budget.
        if request.reservation:
            remaining_budget, setting = self._find_remaining_budget(to_epoch_day(now))
        if remaining_budget <= 0:
            return self._build_exhausted_budget_error(setting, now)
        if request.reservation and self._ledger.is_unwritable:
            return _LEDGER_UNWRITABLE
        if request.streams and requests >= (limit := self._max_requests):
            message = f"This key may make {limit} requests a minute (requests_per_minute)."
            age = time.monotonic() - self._request_times[0] if self._request_times else 0
            retry_after_ms = math.ceil((RATE_WINDOW_SECONDS - age) * 1000)
            return GatewayError("rate_limit", message, retry_after_ms=retry_after_ms).info
        if request.streams and streams >= (limit := self._max_streams):
            message = f"This key may have {limit} streams open (concurrent_streams)."
            return GatewayError("rate_limit", message, retry_after_ms=SHORT_RETRY_AFTER_MS).info
        # The request's own reservation is excluded, so that a small budget admits one request.
        if reserved - request.already_reserved >= remaining_budget:
            message = (
                f"This key's open streams could spend the rest of its budget ({setting}). Wait "
                "for one to end. With a lower `maxTokens`, more of them fit at once."
            )
            return GatewayError(
                "quota", message, retryable=True, retry_after_ms=SHORT_RETRY_AFTER_MS
            ).info
        return None


# Creates the quota for a key's name, its `Caller.owner` and its settings.
QuotaFactory = Callable[[str, str, Key], Quota]


class QuotaRegistry:
    """The quotas of the current keys. A quota outlives a reload and a change of its limits."""

    def __init__(self, ledger: Ledger, create_quota: QuotaFactory | None = None) -> None:
        # A key without limits has no quota.
        self.by_name: dict[str, Quota] = {}
        # Whether any key has had a budget.
        self.has_budgets = False
        self._ledger = ledger
        self._create_quota = create_quota or (lambda name, _, key: Quota(name, key, ledger))
        self._owners: dict[str, str] = {}

    def set_limits(self, name: str, owner: str | None, key: Key | None) -> None:
        """`owner` and `key` are None for a key that was removed."""
        if not (owner and key and key.is_limited):
            self.by_name.pop(name, None)
            self._owners.pop(name, None)
            return
        if self._owners.get(name) == owner:
            self.by_name[name].set_limits(key)
        else:
            self.by_name[name], self._owners[name] = self._create_quota(name, owner, key), owner
        if key.has_budget:
            self.has_budgets = True
            self._ledger.follow_spending()
