"""Quota behaviour over minutes and days, with a fake clock."""

import asyncio
from collections import Counter
from datetime import UTC, datetime
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from streamweir.accounting import quotas
from streamweir.accounting.distributed_quota import DistributedQuota
from streamweir.accounting.usage_totals import (
    NANODOLLARS_PER_DOLLAR,
    SECONDS_PER_DAY,
    QuotaClaim,
    to_epoch_day,
)
from streamweir.common.errors import GatewayError
from streamweir.settings.accounting import Key


class FakeLedger:
    is_loaded, is_unwritable = True, False

    def __init__(self):
        self.own_spending = Counter()

    def get_own_spending(self, key_name):
        return self.own_spending

    def get_peer_spending(self, day, key_name):
        return {}

    get_month_spending = get_peer_spending


def build_quota(ledger=None, **limits):
    return quotas.Quota("web", Key(sha256="0" * 64, **limits), ledger or FakeLedger())


def try_acquire(quota, reservation=1):
    try:
        asyncio.run(quota.acquire(reservation))
    except GatewayError:
        return False
    return True


def settle_call(quota, ledger, reservation, cost, day):
    ledger.own_spending[day] += cost
    quota.release(reservation)


def set_clock(monkeypatch, seconds):
    clock = SimpleNamespace(time=lambda: seconds, monotonic=lambda: seconds)
    monkeypatch.setattr(quotas, "time", clock)


@given(st.lists(st.integers(0, 40), max_size=30))
def test_a_request_is_rejected_exactly_when_the_rate_window_is_full(monkeypatch, gaps):
    quota, now, admitted = build_quota(requests_per_minute=3), 0, []
    for gap in gaps:
        set_clock(monkeypatch, now := now + gap)
        is_under_limit = sum(admitted_at > now - 60 for admitted_at in admitted) < 3
        assert try_acquire(quota, 0) == is_under_limit
        admitted += [now] * is_under_limit


def test_a_budget_renews_at_midnight_and_open_streams_keep_their_reservations(monkeypatch):
    ledger = FakeLedger()
    quota, midnight = build_quota(ledger, usd_per_day=1), 20_000 * SECONDS_PER_DAY
    set_clock(monkeypatch, midnight - 1)
    assert try_acquire(quota)
    assert try_acquire(quota, NANODOLLARS_PER_DOLLAR)
    settle_call(quota, ledger, 1, NANODOLLARS_PER_DOLLAR, to_epoch_day(midnight - 1))

    set_clock(monkeypatch, midnight)
    assert not try_acquire(quota)
    settle_call(quota, ledger, NANODOLLARS_PER_DOLLAR, 5, to_epoch_day(midnight))
    assert try_acquire(quota)
    assert quota.get_spending(to_epoch_day(midnight)) == 5


@pytest.mark.parametrize(("year", "month", "day_count"), [(2027, 12, 31), (2028, 2, 29)])
def test_a_monthly_budget_sums_the_days_and_renews_on_the_first(
    monkeypatch, year, month, day_count
):
    ledger, start = FakeLedger(), datetime(year, month, 1, tzinfo=UTC).timestamp()
    quota, first_day = build_quota(ledger, usd_per_day=1, usd_per_month=2), to_epoch_day(start)
    ledger.own_spending.update(dict.fromkeys([first_day - 1, first_day], NANODOLLARS_PER_DOLLAR))
    set_clock(monkeypatch, start)
    assert "(usd_per_day)" in quota.precheck_limits(is_paid=True).message
    set_clock(monkeypatch, start + SECONDS_PER_DAY)
    assert quota.precheck_limits(is_paid=True) is None

    ledger.own_spending[first_day + 1] = NANODOLLARS_PER_DOLLAR
    rejection = quota.precheck_limits(is_paid=True)
    assert "$2 for this month (usd_per_month)" in rejection.message
    assert rejection.retry_after_ms == (day_count - 1) * SECONDS_PER_DAY * 1000
    set_clock(monkeypatch, start + day_count * SECONDS_PER_DAY - 1)
    assert not try_acquire(quota)
    set_clock(monkeypatch, start + day_count * SECONDS_PER_DAY)
    assert try_acquire(quota)


@given(st.lists(st.tuples(st.integers(1, 60), st.floats(0, 1), st.booleans()), max_size=25))
def test_overlapping_streams_exceed_the_budget_by_less_than_one_response(monkeypatch, steps):
    set_clock(monkeypatch, 0)
    ledger, open_requests, costs = FakeLedger(), [], [0]
    quota = build_quota(ledger, usd_per_day=100 / NANODOLLARS_PER_DOLLAR)
    for reservation, cost_fraction, ends_oldest in steps:
        if try_acquire(quota, reservation):
            costs.append(int(reservation * cost_fraction))
            open_requests.append((reservation, costs[-1], 0))
        if ends_oldest and open_requests:
            settle_call(quota, ledger, *open_requests.pop(0))
    assert sum(costs) < 100 + costs[-1]


@pytest.mark.parametrize(
    ("limits", "streams", "reserved", "expected"),
    [
        ({"concurrent_streams": 2}, 0, 0, True),
        ({"concurrent_streams": 100}, 10, 0, False),
        ({"concurrent_streams": 100}, 60, 0, True),
        ({"usd_per_day": 1}, 60, NANODOLLARS_PER_DOLLAR // 10, False),
        ({"usd_per_day": 1}, 60, NANODOLLARS_PER_DOLLAR // 2, True),
        ({"requests_per_minute": 100}, 60, 0, False),
    ],
)
def test_a_key_is_near_a_limit_once_the_replicas_hold_half(limits, streams, reserved, expected):
    key = Key(sha256="0" * 64, **limits)
    quota = DistributedQuota("web", "web", key, FakeLedger(), lambda _: None)
    quota.apply_peer_usage(
        {"other": QuotaClaim(streams, requests=0, reserved=reserved, day=0, spent=0)}
    )
    assert quota.is_near_limit == expected
