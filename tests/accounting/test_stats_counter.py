"""The limits on the names in the request log's statistics."""

from streamweir.accounting.attribution import MAX_USERS, OVERFLOW_NAME, Attribution
from streamweir.accounting.request_log.records import OK, RequestRecord
from streamweir.accounting.request_log.stats import StatsCounter
from streamweir.accounting.usage_totals import ZERO_COUNTERS
from streamweir.gateway.request_context import Caller


def test_users_of_refused_requests_do_not_displace_an_admitted_user():
    counter = StatsCounter()
    for index in range(2 * MAX_USERS):
        counter.count_refusal(0, "web", f"user-{index}")
    record = RequestRecord(
        OK, 0, Caller("web"), Attribution("ann"), "demo/echo", None, None, ZERO_COUNTERS, []
    )
    counter.count_requests([record])

    users = {user for *_, user in counter.pop_groups()}
    assert {"ann", OVERFLOW_NAME} <= users
    assert len(users) == MAX_USERS + 2
