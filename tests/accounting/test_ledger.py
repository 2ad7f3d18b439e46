import sqlite3
from contextlib import closing
from datetime import UTC, datetime

import pytest

from tests.support.key_helpers import (
    API,
    COMPLETE_BODY,
    HANGING_REPLY,
    PRICES_TOML,
    RESPONSE_COST,
    build_auth_headers,
    build_key_toml,
    fetch_metric_samples,
    fetch_usage_report,
    get_status_and_error_code,
    hold_stream_open,
    read_log_entries,
)
from tests.support.response_builders import TextSpec, UsageSpec, build_stream_body
from tests.support.services import PostgresServer
from tests.support.upstream import build_error_reply, wait_until

CONFIG = "timeouts.drain = 0\n" + PRICES_TOML + build_key_toml("web", usd_per_day=0.25)
CONFIG += "".join(map(build_key_toml, ("ann", "bob", "odd", "many")))


@pytest.fixture(scope="module", params=["sqlite", "postgresql"])
def keyed_gateway(request, start_module_gateway):
    if request.param == "sqlite":
        return start_module_gateway(CONFIG)
    url = request.getfixturevalue("postgres").create_database()
    return start_module_gateway(CONFIG, STREAMWEIR_DATABASE_URL=url)


def test_a_key_sees_its_own_usage_by_day_and_model_and_no_price_is_not_zero(
    keyed_gateway, upstream
):
    priced = upstream.add_script(COMPLETE_BODY).model
    unpriced = upstream.add_script(
        build_stream_body("openai-chat", TextSpec("Hi.")), api="openai-chat"
    ).model
    for model in (
        priced,
        priced,
        priced,
        unpriced,
        upstream.add_script(build_error_reply(404)).model,
    ):
        keyed_gateway.fetch_events(model, build_auth_headers("ann"))

    report = fetch_usage_report(keyed_gateway, "ann")

    today = str(datetime.now(UTC).date())
    common_fields = {
        "day": today,
        "cacheRead": 0,
        "cacheWrite": 0,
        "reasoning": 0,
        "estimatedRequests": 0,
    }
    assert report["data"] == [
        {"model": priced, "requests": 3, "unpricedRequests": 0, "cost": 0.3, **common_fields}
        | {"input": 300, "output": 297, "totalTokens": 597},
        {"model": unpriced, "requests": 1, "unpricedRequests": 1, **common_fields}
        | {"input": 12, "output": 34, "totalTokens": 46},
    ]
    assert (report["total"]["cost"], report["total"]["totalTokens"]) == (0.3, 643)
    assert fetch_usage_report(keyed_gateway, "bob")["data"] == []
    assert fetch_usage_report(keyed_gateway, "ann", until="2020-01-31")["data"] == []
    assert (
        fetch_usage_report(keyed_gateway, "ann", since=today, until=today)["data"] == report["data"]
    )


@pytest.mark.parametrize(
    "query",
    ["since=yesterday", "since=2020-01-01", "since=9999-12-31", "key=ann", "until=2020-02-30"],
)
def test_an_invalid_date_range_is_a_400(keyed_gateway, query):
    response = keyed_gateway.http.get(f"/v1/usage?{query}", headers=build_auth_headers("bob"))
    assert get_status_and_error_code(response) == (400, "invalid_request")


def test_ledger_stores_a_model_name_with_nul_and_a_huge_count(keyed_gateway, upstream):
    huge_usage = build_stream_body(
        API, TextSpec("Hi."), counts=UsageSpec(input=10**9, output=10**9)
    )
    keyed_gateway.fetch_events(
        upstream.add_script(COMPLETE_BODY, name="a\x00b'; --").model, build_auth_headers("odd")
    )
    keyed_gateway.fetch_events(upstream.add_script(huge_usage).model, build_auth_headers("odd"))

    rows = fetch_usage_report(keyed_gateway, "odd")["data"]

    assert [row["requests"] for row in rows] == [1, 1]
    assert rows[0]["model"] == f"{API}/a\ufffdb'; --"
    assert rows[1]["output"] == 10**9


def test_distinct_model_rows_and_labels_are_bounded(keyed_gateway, upstream):
    for _ in range(230):
        keyed_gateway.fetch_events(
            upstream.add_script(COMPLETE_BODY).model, build_auth_headers("many")
        )

    report = fetch_usage_report(keyed_gateway, "many")
    samples = fetch_metric_samples(
        keyed_gateway, "streams_total", build_auth_headers("many"), key="many"
    )

    assert (len(report["data"]), report["total"]["requests"]) == (201, 230)
    assert len(samples) <= 201
    assert sum(sample.value for sample in samples) == 230


def test_a_budget_survives_a_restart_and_includes_aborted_streams(
    start_gateway, database_url, upstream
):
    model = upstream.add_script(COMPLETE_BODY, COMPLETE_BODY, HANGING_REPLY, COMPLETE_BODY).model
    first = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)
    for _ in range(2):
        first.fetch_events(model, build_auth_headers("web"))
    with hold_stream_open(first, model, "web"):
        first.process.terminate()
        first.process.wait(30)

    second = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)

    assert [
        second.post(model, headers=build_auth_headers("web")).status_code for _ in range(2)
    ] == [200, 429]
    total = fetch_usage_report(second, "web")["total"]
    assert (total["requests"], total["estimatedRequests"]) == (4, 1)


def test_usage_is_written_periodically_and_contains_no_content(start_gateway, upstream, tmp_path):
    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=f"sqlite:///{tmp_path}/a.db")
    fetch_usage_report(gateway, "web")
    gateway.fetch_events("demo/echo", build_auth_headers("web"), prompt="Confidential")

    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        wait_until(lambda: db.execute("SELECT * FROM ledger").fetchall())
        assert "Confidential" not in "".join(db.iterdump())


@pytest.fixture
def own_postgres():
    server = PostgresServer()
    yield server
    server.close()


def test_a_database_outage_stalls_no_stream_and_loses_no_usage(
    own_postgres, start_gateway, upstream
):
    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=own_postgres.create_database())
    model = upstream.add_script(COMPLETE_BODY).model
    gateway.fetch_events(model, build_auth_headers("web"))

    own_postgres.stop()
    statuses = [
        gateway.post(model, headers=build_auth_headers("ann")).status_code for _ in range(3)
    ]
    report = gateway.http.get("/v1/usage", headers=build_auth_headers("web"))
    own_postgres.start()

    assert statuses == [200, 200, 200]
    assert get_status_and_error_code(report) == (503, "unavailable")
    assert fetch_usage_report(gateway, "ann")["total"]["cost"] == pytest.approx(3 * RESPONSE_COST)
    assert [
        gateway.post(model, headers=build_auth_headers("web")).status_code for _ in range(3)
    ] == [200, 200, 429]


def test_unwritten_rows_are_logged_at_shutdown(start_gateway, upstream, tmp_path):
    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=f"sqlite:///{tmp_path}/a.db")
    fetch_usage_report(gateway, "web")

    with closing(sqlite3.connect(tmp_path / "a.db")) as db:
        db.execute("BEGIN IMMEDIATE")
        gateway.fetch_events(upstream.add_script(COMPLETE_BODY).model, build_auth_headers("web"))
        gateway.process.terminate()
        gateway.process.wait(30)

    [entry] = read_log_entries(gateway, level="error")
    assert '"nanodollars": 100000000' in entry["message"]
