"""Grouped usage and monthly spending, compared with sums over the charges themselves."""

import asyncio
import itertools
import random
import time
from collections import Counter

from sqlalchemy import text

from streamweir.accounting import attribution, ledger, usage_queries
from streamweir.accounting.attribution import Attribution
from streamweir.accounting.ledger import Ledger
from streamweir.accounting.peer_spending import PeerSpending
from streamweir.accounting.usage_rollup_task import (
    SMALL_LEDGER_ROW_COUNT,
    build_missing_rollups,
    maintain_rollups,
)
from streamweir.accounting.usage_segments import UsageSelection
from streamweir.accounting.usage_totals import UsageCounters, epoch_day_to_date, to_epoch_day
from streamweir.settings import Settings
from streamweir.storage.database.engine import open_database

DIMENSIONS = ("day", "key", "user", "model", "tag")


def get_today():
    return to_epoch_day(time.time())


def run_with_ledger(database_url, run_scenario):
    async def main():
        async with open_database(Settings(database_url=database_url)) as database:
            usage_ledger = Ledger(database, follows_spending=False)
            try:
                await run_scenario(usage_ledger)
            finally:
                await usage_ledger.close()

    asyncio.run(main())


async def store_charges(usage_ledger, charges):
    for day, key, user, model, tags, amount in charges:
        change = UsageCounters(requests=1, nanodollars=amount)
        usage_ledger.add(day, key, "p", model, change, Attribution(user, tags))
    usage_ledger.save()
    await usage_ledger.flush()


def generate_charges(generator, count):
    return [
        (
            get_today() - generator.randrange(10),
            generator.choice(["", "web", "Web", "bot"]),
            generator.choice(["", "ann", "Zoë", 'a"b']),
            generator.choice("mn"),
            generator.choice([(), ("x",), ("x", 'y"é')]),
            generator.randrange(1, 1000),
        )
        for _ in range(count)
    ]


def sum_charges(charges, selection):
    sums, needs_tag = Counter(), "tag" in (*selection.dimensions, *selection.filters)
    for day, key, user, model, tags, amount in charges:
        for tag in (tags if needs_tag else ()) or ("",):
            row = dict(
                zip(DIMENSIONS, (epoch_day_to_date(day), key, user, f"p/{model}", tag), strict=True)
            )
            if day in selection.days and selection.filters.items() <= row.items():
                sums[tuple(row[name] for name in selection.dimensions)] += amount
    return sums


def select_all_pages(connection, selection):
    rows, cursor = usage_queries.select_usage_page(connection, selection, None)
    while cursor is not None:
        page, cursor = usage_queries.select_usage_page(connection, selection, cursor)
        rows += page
    sums = {tuple(row[: len(selection.dimensions)]): row.nanodollars for row in rows}
    assert len(sums) == len(rows)
    return sums


def test_every_grouping_equals_the_charges_with_and_without_rollups(database_url, monkeypatch):
    monkeypatch.setattr(usage_queries, "_WINDOW_ROW_COUNT", 6)
    monkeypatch.setattr(usage_queries, "_MIN_PAGE_ROW_COUNT", 3)
    generator, charges, today = random.Random(1), [], get_today()
    all_filters = [{"key": "web"}, {"user": ""}, {"model": "p/m"}, {"tag": "x"}, {}, {}, {}]

    def check_groupings(connection):
        for size in range(1, 6):
            for dimensions in itertools.combinations(DIMENSIONS, size):
                days = range(today - generator.randrange(4, 12), today + generator.randrange(-3, 2))
                selection = UsageSelection(dimensions, generator.choice(all_filters), days)
                assert select_all_pages(connection, selection) == sum_charges(charges, selection)
                total = usage_queries.select_usage_total(connection, selection).nanodollars
                assert (
                    total == sum_charges(charges, UsageSelection((), selection.filters, days))[()]
                )

    async def run_scenario(usage_ledger):
        database = usage_ledger.database
        charges.extend(generate_charges(generator, 50))
        await store_charges(usage_ledger, charges)
        await build_missing_rollups(database)
        assert await database.read(lambda db: db.scalar(text("SELECT count(*) FROM usage_rollups")))
        await database.read(check_groupings)
        # As the journal of a crashed process would, after the rollups were built.
        late_ledger, late_charges = Ledger(database, False), generate_charges(generator, 2)
        charges.extend(late_charges)
        await store_charges(late_ledger, late_charges)
        await late_ledger.close()
        await database.read(check_groupings)

    run_with_ledger(database_url, run_scenario)


def test_rollups_are_built_once_the_ledger_is_large(database_url):
    def count_segments(connection):
        return connection.fetch_value("SELECT count(*) FROM usage_segments")

    async def run_scenario(usage_ledger):
        database, day, segment_counts = usage_ledger.database, get_today() - 2, []
        for indexes in (range(SMALL_LEDGER_ROW_COUNT), [SMALL_LEDGER_ROW_COUNT]):
            await store_charges(
                usage_ledger, [(day, f"k{index}", "", "m", (), 1) for index in indexes]
            )
            await maintain_rollups(database)
            segment_counts.append(await database.read_sql(count_segments))
        assert segment_counts[0] == 0 < segment_counts[1]

    run_with_ledger(database_url, run_scenario)


def test_names_beyond_a_key_s_limits_are_counted_as_other(tmp_path, monkeypatch):
    monkeypatch.setattr(attribution, "MAX_USERS", 2)
    monkeypatch.setattr(attribution, "MAX_TAGS", 1)
    monkeypatch.setattr(ledger, "_MAX_ROWS", 4)
    today = get_today()
    charges = [(today, "flood", f"u{index}", "m", (f"t{index}",), 1) for index in range(10)]
    charges += [(today, "flood", "u0", model, (), 10) for model in "abc"]
    charges += [(today, "web", "u9", "m", ("t9",), 100)]

    async def run_scenario(usage_ledger):
        await store_charges(usage_ledger, charges)
        selection = UsageSelection(("key", "user", "tag"), {}, range(today, today + 1))
        assert await usage_ledger.database.read(lambda db: select_all_pages(db, selection)) == {
            ("flood", "u0", "t0"): 1,
            ("flood", "u0", ""): 10,
            ("flood", "u1", "(other)"): 1,
            ("flood", "(other)", "(other)"): 28,
            ("web", "u9", "t9"): 100,
        }

    run_with_ledger(f"sqlite:///{tmp_path}/test.db", run_scenario)


def test_peer_spending_includes_the_rows_of_each_user(database_url):
    today = get_today()

    async def run_scenario(peer):
        await store_charges(peer, [(today, "web", user, "m", (), 5) for user in ("", "a", "b")])
        reader = Ledger(peer.database, follows_spending=True)
        await store_charges(reader, [(today, "web", "a", "m", (), 7)])
        await reader.query_usage("web", *[epoch_day_to_date(today)] * 2)
        await reader.close()

        assert reader.get_peer_spending(today, "web") == {peer.writer_id: 15}
        assert reader.get_own_spending("web") == {today: 7}

    run_with_ledger(database_url, run_scenario)


def test_month_spending_lasts_past_midnight_but_not_into_the_next_month():
    async def read_spending(days):
        return {"web": {"peer": len(days)}}

    # 30 January 1970.
    spending, day = PeerSpending(read_spending), 29
    asyncio.run(spending.refresh(day))

    totals = [spending.get_month(day + offset, "web") for offset in range(3)]
    assert totals == [{"peer": 30}, {"peer": 30}, {}]
    asyncio.run(spending.refresh(day + 2))
    assert spending.get_month(day + 2, "web") == {"peer": 1}
