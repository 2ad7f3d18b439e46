"""Ledgers of revisions 0002 and 0003 in the reports that later revisions added."""

import pytest
from sqlalchemy import NullPool, create_engine, text

from streamweir.settings import Settings
from streamweir.storage.database import migrations
from streamweir.storage.database.drivers import create_driver
from tests.storage.test_released_database import CONFIG, restore_dump
from tests.support.key_helpers import build_auth_headers

# The statement with which the release at revision 0002 writes, during a rolling upgrade.
RELEASED_UPSERT = """
    INSERT INTO ledger (day, key_name, model, writer, requests, estimated, unpriced, nanodollars,
        input, output, cache_read, cache_write, reasoning)
    SELECT max(day), 'old', 'p/m', 'writer', 1, 0, 0, 5, 1, 1, 0, 0, 0 FROM ledger WHERE true
    ON CONFLICT (day, key_name, model, writer) DO UPDATE SET requests = excluded.requests"""


@pytest.mark.parametrize("revision", ["0002", "0003"])
def test_earlier_ledger_is_whole_in_the_admin_report(start_gateway, database_url, revision):
    recorded = restore_dump(database_url)
    driver = create_driver(Settings(database_url=database_url))
    migrations.upgrade_schema(driver, revision)
    engine = create_engine(f"{driver.dialect}://", creator=driver.connect, poolclass=NullPool)
    with engine.begin() as connection:
        query = "SELECT min(day), max(day), sum(requests), sum(input) FROM ledger"
        since, until, request_count, input_count = connection.execute(text(query)).one()

    gateway = start_gateway(
        CONFIG, STREAMWEIR_DATABASE_URL=database_url, STREAMWEIR_ADMIN_KEY="secret-of-admin"
    )

    for expected in recorded:
        body = gateway.http.get(
            expected["path"], headers=build_auth_headers(expected["key"])
        ).json()
        body.pop("budget", None)
        assert body == expected["body"]
    with engine.begin() as connection:
        connection.execute(text(RELEASED_UPSERT))
    parameters = {"groupBy": "key,user,tag", "since": str(since), "until": str(until)}
    headers = build_auth_headers("admin")
    rows = gateway.http.get("/admin/usage", params=parameters, headers=headers).json()["data"]
    assert sum(row["requests"] for row in rows) == request_count + 1
    assert sum(row["input"] for row in rows) == input_count + 1
    assert {(row["user"], row["tag"]) for row in rows} == {(None, None)}
