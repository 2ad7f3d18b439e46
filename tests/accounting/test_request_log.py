"""The request log's writer: retention, limits, outages and repeated writes."""

import asyncio
import time
from collections import Counter

import pytest

from streamweir import open_runtime
from streamweir.accounting.attribution import NO_ATTRIBUTION
from streamweir.accounting.request_log import queries, records, writer
from streamweir.accounting.usage_totals import SECONDS_PER_DAY, ZERO_COUNTERS
from streamweir.client import RefusedError
from streamweir.common.errors import GatewayError
from streamweir.gateway.request_context import Caller
from streamweir.settings import Settings
from streamweir.settings.accounting import RequestLogSettings
from streamweir.storage.database.engine import open_database
from streamweir.stream.request_log import RequestLogQuery, StatsQuery


def run_with_log(database_url, run_scenario, **settings):
    async def main():
        async with open_database(Settings(database_url=database_url)) as database:
            request_log = writer.RequestLog(database, RequestLogSettings(**settings))
            try:
                await run_scenario(request_log)
            finally:
                await request_log.close()

    asyncio.run(main())


def build_records(count, category=records.OK, age_days=0, request_id="new"):
    started_at, caller = time.time() - age_days * SECONDS_PER_DAY, Caller("web", request_id)
    fields = (caller, NO_ATTRIBUTION, "p/m", None, None, ZERO_COUNTERS, [])
    return [
        records.RequestRecord(category, started_at - index, *fields, provider="p", model="m")
        for index in range(count)
    ]


async def read_entries(request_log):
    await request_log.flush()
    query = RequestLogQuery(limit=1000)
    return (await request_log.database.read(lambda db: queries.select_requests(db, query))).data


async def count_requests_in_stats(request_log):
    query = StatsQuery(period="30d")
    report = await request_log.database.read(
        lambda db: queries.select_stats(db, query, time.time())
    )
    return report.total.requests


def test_pruning_deletes_old_entries_and_refusals_evict_only_their_own_kind(database_url):
    async def run_scenario(request_log):
        request_log.add_requests(build_records(3, age_days=3, request_id="expired"))
        request_log.add_requests(build_records(20, age_days=1, request_id="call"))
        request_log.add_refusals(build_records(2, records.REFUSED, 1, "keyed"))
        request_log.add_refusals(build_records(200, records.REFUSED_WITHOUT_KEY, 0, "flood"))
        await request_log.flush()

        await request_log.prune()

        counts = Counter(entry.id for entry in await read_entries(request_log))
        assert counts == {"call": 20, "keyed": 2, "flood": 5}
        assert await count_requests_in_stats(request_log) == 23

    run_with_log(database_url, run_scenario, retention_days=2, max_entries=50)


def test_zero_retention_stores_statistics_but_no_entry(tmp_path):
    async def run_scenario(request_log):
        request_log.add_requests(build_records(3))

        assert await read_entries(request_log) == []
        assert await count_requests_in_stats(request_log) == 3

    run_with_log(f"sqlite:///{tmp_path}/test.db", run_scenario, retention_days=0)


@pytest.mark.parametrize("is_committed", [False, True])
def test_batch_counts_once_after_a_failed_write(database_url, monkeypatch, is_committed):
    async def run_scenario(request_log):
        write = request_log.database.write_sql

        async def fail_write(work):
            if is_committed:
                await write(work)
            raise GatewayError("unavailable", "The connection was lost.")

        request_log.add_requests(build_records(70))
        with monkeypatch.context() as patch, pytest.raises(GatewayError):  # noqa: PT012
            patch.setattr(request_log.database, "write_sql", fail_write)
            await request_log.flush()
        request_log.add_requests(build_records(1))

        assert len(await read_entries(request_log)) == 71
        assert await count_requests_in_stats(request_log) == 71

    run_with_log(database_url, run_scenario)


def test_full_refusal_queue_drops_no_request(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(writer, "_MAX_QUEUED_REFUSALS", 5)

    async def run_scenario(request_log):
        request_log.add_refusals(build_records(50, records.REFUSED))
        request_log.add_requests(build_records(10))

        outcomes = Counter(entry.outcome for entry in await read_entries(request_log))
        assert outcomes == {"ok": 10, "refused": 5}

    run_with_log(f"sqlite:///{tmp_path}/test.db", run_scenario)
    assert "45 entries lost" in caplog.text


def test_requests_in_process_are_attributed_and_logged(tmp_path):
    config = tmp_path / "streamweir.toml"
    config.write_text(f'database_url = "sqlite:///{tmp_path}/test.db"')

    async def main():
        async with open_runtime(config) as runtime:
            await runtime.stream("demo/echo", "Hi", user="ann", tags=["job"]).result()
            for model, fields in (("missing/model", {}), ("demo/echo", {"temperature": 9})):
                with pytest.raises(RefusedError):
                    await runtime.stream(model, "Hi", **fields).result()
            runtime.reporter.flush()
            return await read_entries(runtime.reporter.request_log)

    invalid, missing, answered = asyncio.run(main())

    assert (answered.user, answered.tags, answered.route) == ("ann", ["job"], None)
    assert (missing.error.code, missing.model) == ("not_found", "missing/model")
    assert invalid.error.message == "`temperature` should be less than or equal to 2."
