"""A key's limits, enforced across replicas through Valkey."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Final

from streamweir.accounting.ledger import Ledger
from streamweir.accounting.quotas import (
    SHORT_RETRY_AFTER_MS,
    PeerUsage,
    Quota,
    QuotaFactory,
    QuotaRequest,
)
from streamweir.accounting.usage_totals import QuotaClaim, to_epoch_day
from streamweir.accounting.valkey_quota_store import ValkeyQuotaStore
from streamweir.common.errors import GatewayError, report_internal_error
from streamweir.common.tasks import cancel_tasks
from streamweir.settings import Settings
from streamweir.settings.accounting import Key
from streamweir.stream import ErrorInfo

_HEARTBEAT_INTERVAL_SECONDS: Final = 1
# A round trip costs as much as a quarter of a request, so a busy process batches its claims.
_BATCH_DELAY_SECONDS: Final = 0.004
# The change count at which the process is busy. One client causes only two changes: the end of one
# request and the start of the next.
_BUSY_CHANGE_COUNT: Final = 3


class DistributedQuota(Quota):
    """Publishes a claim that includes the pending requests, and reads the other replicas' claims.

    Both happen in one atomic step, so two replicas cannot both acquire the last slot.
    """

    def __init__(
        self,
        name: str,
        owner: str,
        key: Key,
        ledger: Ledger,
        on_change: Callable[["DistributedQuota"], None],
    ) -> None:
        super().__init__(name, key, ledger)
        # Claims are stored by owner, so that those of a deleted key do not count for a new one.
        self.owner = owner
        # If true, releases are published at once, since another replica may need the capacity.
        self.is_near_limit = True
        self._on_change = on_change
        self._pending_stream_count = self._pending_reservation = 0
        # The requests that wait for the next claim, and for the claim in flight.
        self._unsent_waiters: list[asyncio.Future[bool]] = []
        self._sent_waiters: list[asyncio.Future[bool]] = []

    def reduce_reservation(self, amount: int) -> None:
        super().reduce_reservation(amount)
        self._on_change(self)

    def build_claim(self) -> QuotaClaim:
        """Build a claim that includes all pending requests. `apply_peer_usage` wakes them."""
        self._sent_waiters += self._unsent_waiters
        self._unsent_waiters = []
        streams = self._stream_count + self._pending_stream_count
        requests = self._count_recent_requests() + self._pending_stream_count
        reserved = self._reserved_amount + self._pending_reservation
        day = to_epoch_day(time.time())
        spent = self._ledger.get_own_spending(self.name).get(day, 0)
        return QuotaClaim(streams, requests, reserved, day, spent)

    def apply_peer_usage(self, peers: PeerUsage | None) -> None:
        """`peers` is None if Valkey is unavailable."""
        self._peers = self._peers if peers is None else peers
        self.is_near_limit = self._is_half_used()
        waiters, self._sent_waiters = self._sent_waiters, []
        for waiter in waiters:
            if not waiter.done():
                waiter.set_result(peers is not None)

    def _is_half_used(self) -> bool:
        streams, _, reserved = self._sum_usage(self._peers)
        # One extra stream, so that a limit of one or two always counts as half used.
        streams += self._pending_stream_count + 1
        reserved += self._pending_reservation
        remaining_budget, _ = self._find_remaining_budget(to_epoch_day(time.time()))
        return 2 * streams >= self._max_streams or 2 * reserved >= remaining_budget

    async def _admit(self, request: QuotaRequest) -> None:
        if await self._try_acquire(request):
            # Retry once: a peer's claim may include an ended stream or a request it will reject.
            await asyncio.sleep(random.uniform(0.02, 0.1))
            if rejection := await self._try_acquire(request):
                raise GatewayError.from_info(rejection)

    async def _try_acquire(self, request: QuotaRequest) -> ErrorInfo | None:
        waiter = asyncio.get_running_loop().create_future()
        self._unsent_waiters.append(waiter)
        self._pending_stream_count += request.streams
        self._pending_reservation += request.reservation
        self._on_change(self)
        is_acquired = False
        try:
            if not await waiter:
                message = "This key's limits cannot be checked, because Valkey is unavailable."
                raise GatewayError("unavailable", message, retry_after_ms=SHORT_RETRY_AFTER_MS)
            rejection = self._check_limits(request, self._peers)
            if is_acquired := rejection is None:
                self._add_usage(request)
            return rejection
        finally:
            self._pending_stream_count -= request.streams
            self._pending_reservation -= request.reservation
            if not is_acquired:
                self._on_change(self)


class _ClaimPublisher:
    """Publishes the claims of all changed keys, with one round trip in flight at a time."""

    def __init__(self, store: ValkeyQuotaStore) -> None:
        self._store = store
        self._changed_quotas: set[DistributedQuota] = set()
        # The quotas whose last claim would expire while still in use, or was not delivered.
        self._heartbeat_quotas: set[DistributedQuota] = set()
        self._change_count = 0
        self._has_work = asyncio.Event()
        self._is_urgent = asyncio.Event()
        self._tasks = [
            asyncio.create_task(loop)
            for loop in (self._run_publish_loop(), self._run_heartbeat_loop())
        ]

    def mark_changed(self, quota: DistributedQuota) -> None:
        self._changed_quotas.add(quota)
        self._change_count += 1
        self._has_work.set()
        if quota.is_near_limit:
            self._is_urgent.set()

    async def close(self) -> None:
        await cancel_tasks(*self._tasks)
        if pending := self._changed_quotas | self._heartbeat_quotas:
            await self._exchange_claims(pending)
        await self._store.close()

    async def _run_publish_loop(self) -> None:
        while await self._has_work.wait():
            if self._change_count >= _BUSY_CHANGE_COUNT:
                with suppress(TimeoutError):
                    async with asyncio.timeout(_BATCH_DELAY_SECONDS):
                        await self._is_urgent.wait()
            self._is_urgent.clear()
            self._has_work.clear()
            changed, self._changed_quotas, self._change_count = self._changed_quotas, set(), 0
            await self._exchange_claims(changed)

    async def _run_heartbeat_loop(self) -> None:
        while True:
            await asyncio.sleep(_HEARTBEAT_INTERVAL_SECONDS)
            for quota in self._heartbeat_quotas:
                self.mark_changed(quota)

    async def _exchange_claims(self, quotas: Collection[DistributedQuota]) -> None:
        self._heartbeat_quotas.update(quotas)
        own_claims, peer_claims = {quota.owner: quota.build_claim() for quota in quotas}, {}
        try:
            peer_claims = await self._store.exchange_claims(own_claims)
        except Exception as exception:
            report_internal_error(exception)
            # Reconnect, since the connection may have unread replies.
            await self._store.close()
        for quota in quotas:
            claim, peers = own_claims[quota.owner], peer_claims.get(quota.owner)
            quota.apply_peer_usage(peers)
            if peers is not None and not (claim.streams or claim.requests):
                self._heartbeat_quotas.discard(quota)


@asynccontextmanager
async def open_quota_factory(settings: Settings, ledger: Ledger) -> AsyncIterator[QuotaFactory]:
    publisher = _ClaimPublisher(ValkeyQuotaStore(settings, ledger.writer_id))
    try:
        yield partial(DistributedQuota, ledger=ledger, on_change=publisher.mark_changed)
    finally:
        await publisher.close()
