"""The ledger after `kill -9`, and while the database cannot be written."""

import asyncio
import resource
import sqlite3
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress
from types import SimpleNamespace

import httpx2
import psycopg
import pytest

from streamweir.accounting.ledger import Ledger
from streamweir.accounting.usage_totals import UsageCounters
from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    PRICES_TOML,
    RESPONSE_COST,
    build_auth_headers,
    build_key_toml,
    fetch_usage_report,
    get_status_and_error_code,
    hold_stream_open,
)
from tests.support.response_builders import TextSpec, UsageSpec, build_frames
from tests.support.server import GATEWAY_COMMAND, build_clean_environment, run_command
from tests.support.upstream import HANG, Reply, build_error_reply, wait_until

CONFIG = PRICES_TOML + build_key_toml("web", usd_per_day=0.25) + build_key_toml("unlimited")
# 100 input tokens, and 1,200 bytes of text, which are about 300 output tokens.
LONG_ANSWER = build_frames(API, TextSpec("word " * 240), counts=UsageSpec(input=100, output=250))
PARTIAL_COST = pytest.approx(0.301, rel=0.1)


def connect_database(database_url):
    if database_url.startswith("sqlite"):
        path = database_url.removeprefix("sqlite:///")
        return closing(sqlite3.connect(path, isolation_level=None))
    return psycopg.connect(database_url, autocommit=True)


def query_totals(database_url):
    """Requests and US dollars, read as an operator reads them."""
    with connect_database(database_url) as connection:
        query = "SELECT coalesce(sum(requests), 0), coalesce(sum(nanodollars), 0) FROM ledger"
        request_count, nanodollars = connection.execute(query).fetchone()
    return int(request_count), int(nanodollars) / 1e9


def kill_gateway(gateway):
    gateway.process.kill()
    gateway.process.wait()


@contextmanager
def reject_ledger_writes(database_url):
    if database_url.startswith("sqlite"):
        trigger = "BEFORE INSERT ON ledger BEGIN SELECT json('not JSON'); END"
        drop_statement = "DROP TRIGGER reject"
    else:
        trigger = "BEFORE INSERT ON ledger EXECUTE FUNCTION suppress_redundant_updates_trigger()"
        drop_statement = "DROP TRIGGER reject ON ledger"
    with connect_database(database_url) as connection:
        connection.execute(f"CREATE TRIGGER reject {trigger}")
        yield
        connection.execute(drop_statement)


def test_requests_that_finished_just_before_a_kill_are_in_the_ledger_after_the_restart(
    start_gateway, database_url, upstream
):
    model = upstream.add_script(COMPLETE_BODY).model
    statuses = []
    for index in range(4):
        gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
        attribution = {"user": f"user-{index}", "tags": ["a", "b"]} if index else {}
        response = gateway.post(model, headers=build_auth_headers("web"), **attribution)
        statuses.append(response.status_code)
        kill_gateway(gateway)

    assert statuses == [200, 200, 200, 429]
    assert query_totals(database_url) == (3, pytest.approx(3 * RESPONSE_COST))


def test_another_replica_shows_every_response_that_a_killed_one_finished(
    start_gateway, database_url, upstream
):
    killed, live_replica = (
        start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url) for _ in "12"
    )
    script, finished, client_count = upstream.add_script(COMPLETE_BODY), [], 8

    def request_until_killed():
        with suppress(httpx2.TransportError):
            while len(finished) < 5000:
                finished.append(
                    killed.fetch_events(script.model, build_auth_headers("unlimited"))[-1]["type"]
                )

    with ThreadPoolExecutor(client_count) as pool:
        for _ in range(client_count):
            pool.submit(request_until_killed)
        wait_until(lambda: len(finished) > 100, 60)
        kill_gateway(killed)

    assert set(finished) == {"done"}
    wait_until(lambda: query_totals(database_url)[0] >= len(finished), 12)
    assert fetch_usage_report(live_replica, "unlimited")["total"]["requests"] <= len(
        script.requests
    )


def test_an_open_stream_is_charged_after_a_kill(start_gateway, database_url, upstream):
    model = upstream.add_script(Reply(*LONG_ANSWER[:3], HANG)).model
    first = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
    fetch_usage_report(first, "web")
    with hold_stream_open(first, model, "web"):
        wait_until(lambda: query_totals(database_url) == (1, PARTIAL_COST))
        kill_gateway(first)

    second = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)

    assert get_status_and_error_code(second.post(model, headers=build_auth_headers("web"))) == (
        429,
        "quota",
    )
    total = fetch_usage_report(second, "web")["total"]
    assert (total["estimatedRequests"], total["cost"]) == (1, PARTIAL_COST)


def test_a_killed_replicas_open_stream_counts_against_the_budget_through_valkey(
    start_gateway, redis, upstream
):
    killed, live_replica = (start_gateway(CONFIG, STREAMWEIR_VALKEY_URL=redis.url) for _ in "12")
    model = upstream.add_script(Reply(*LONG_ANSWER[:3], HANG)).model

    def is_budget_spent():
        return not live_replica.post(model, headers=build_auth_headers("web")).json()["error"][
            "retryable"
        ]

    with hold_stream_open(killed, model, "web"):
        wait_until(is_budget_spent)
        kill_gateway(killed)

    assert fetch_usage_report(live_replica, "web")["budget"]["spentToday"] == PARTIAL_COST


def test_the_final_usage_replaces_the_checkpoint(start_gateway, database_url, upstream):
    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
    fetch_usage_report(gateway, "web")
    finish, reject = threading.Event(), threading.Event()
    answered = upstream.add_script(Reply(*LONG_ANSWER[:3], finish, *LONG_ANSWER[3:]))
    rejected = upstream.add_script(build_error_reply(400))
    rejected.replies[0].before_headers = reject

    with ThreadPoolExecutor() as pool:
        pool.submit(gateway.fetch_events, answered.model, build_auth_headers("web"))
        pool.submit(gateway.fetch_events, rejected.model, build_auth_headers("unlimited"))
        wait_until(lambda: query_totals(database_url)[0] == 2)
        finish.set()
        reject.set()

    report = fetch_usage_report(gateway, "web")
    assert report["total"]["estimatedRequests"] == 0
    assert report["total"]["cost"] == report["budget"]["spentToday"] == 0.251
    assert fetch_usage_report(gateway, "unlimited")["data"] == []
    assert query_totals(database_url) == (1, 0.251)


def test_usage_that_the_database_rejected_survives_a_kill(start_gateway, database_url, upstream):
    first = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
    fetch_usage_report(first, "web")
    with reject_ledger_writes(database_url):
        first.fetch_events(upstream.add_script(COMPLETE_BODY).model, build_auth_headers("web"))
        assert get_status_and_error_code(
            first.http.get("/v1/usage", headers=build_auth_headers("web"))
        ) == (503, "unavailable")
        kill_gateway(first)
        start = run_command(
            first.home, "serve", "--port", "0", STREAMWEIR_DATABASE_URL=database_url
        )

    second = start_gateway(CONFIG, home=first.home, STREAMWEIR_DATABASE_URL=database_url)

    assert start.returncode == 2
    assert "Cannot write to the database" in start.stderr
    assert fetch_usage_report(second, "web")["budget"]["spentToday"] == RESPONSE_COST


def test_budgets_are_refused_while_usage_cannot_be_stored(start_gateway, database_url, upstream):
    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
    fetch_usage_report(gateway, "web")
    model = upstream.add_script(COMPLETE_BODY).model
    if database_url.startswith("sqlite"):
        # A file in place of the journal's directory makes the journal fail, as a full disk does.
        open(database_url.removeprefix("sqlite:///") + "-usage", "x").close()  # noqa: PTH123

    with reject_ledger_writes(database_url):
        gateway.fetch_events(model, build_auth_headers("web"))
        wait_until(lambda: gateway.http.get("/readyz").status_code == 503)
        assert get_status_and_error_code(
            gateway.post(model, headers=build_auth_headers("web"))
        ) == (503, "unavailable")
        assert gateway.post(model, headers=build_auth_headers("unlimited")).status_code == 200
        assert gateway.post("demo/echo", headers=build_auth_headers("web")).status_code == 200

    wait_until(lambda: gateway.http.get("/readyz").status_code == 200)
    assert gateway.post(model, headers=build_auth_headers("web")).status_code == 200
    assert fetch_usage_report(gateway, "web")["total"]["cost"] == 2 * RESPONSE_COST


def test_a_budget_is_refused_at_once_when_usage_exists_only_in_memory(
    start_gateway, database_url, upstream, tmp_path
):
    # A file in place of the journal's directory, or of its parent, makes the journal fail.
    (blocking_file := tmp_path / "test.db-usage").touch()
    gateway = start_gateway(
        CONFIG, STREAMWEIR_DATABASE_URL=database_url, XDG_DATA_HOME=str(blocking_file)
    )
    fetch_usage_report(gateway, "web")
    model = upstream.add_script(COMPLETE_BODY).model

    with reject_ledger_writes(database_url):
        statuses = [
            gateway.post(model, headers=build_auth_headers("web")).status_code for _ in range(3)
        ]

    assert statuses == [200, 503, 503]
    wait_until(lambda: query_totals(database_url) == (1, RESPONSE_COST))
    wait_until(lambda: gateway.post(model, headers=build_auth_headers("web")).status_code == 200)


def test_wait_for_commit_includes_a_write_in_progress(tmp_path):
    async def run_scenario():
        write_started, write_finished = asyncio.Event(), asyncio.Event()

        async def write_rows(_):
            write_started.set()
            await write_finished.wait()

        database = SimpleNamespace(is_local=False, journal_directory=tmp_path, write_sql=write_rows)
        ledger = Ledger(database, follows_spending=False)
        ledger.add(0, "web", "provider", "model", UsageCounters(requests=1))
        ledger.save()
        await write_started.wait()
        waiter = asyncio.create_task(ledger.wait_for_commit())
        await asyncio.sleep(0)
        assert not waiter.done()
        write_finished.set()
        await waiter
        await ledger.close()

    asyncio.run(run_scenario())


def test_a_read_only_postgresql_stops_the_start(postgres, tmp_path):
    url = postgres.create_database() + "?options=-c%20default_transaction_read_only%3Don"

    result = run_command(tmp_path, "serve", "--port", "0", STREAMWEIR_DATABASE_URL=url)

    assert result.returncode == 2
    assert "read-only transaction" in result.stderr


def test_a_sqlite_database_that_cannot_grow_stops_the_start(start_gateway):
    first = start_gateway(CONFIG)
    fetch_usage_report(first, "web")
    first.stop()

    result = subprocess.run(
        [*GATEWAY_COMMAND, "serve", "--port", "0"],
        cwd=first.home,
        env=build_clean_environment(first.home),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1024, 1024)),
        capture_output=True,
        text=True,
        timeout=60,
    )

    assert result.returncode == 2
    assert "streamweir.db" in result.stderr
