"""Databases written by a gateway at revision 0002, with the responses that it returned."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import psycopg

from tests.support.key_helpers import (
    COMPLETE_BODY,
    PRICES_TOML,
    build_auth_headers,
    build_key_toml,
    fetch_usage_report,
)
from tests.support.server import parse_events

DUMPS = Path(__file__).parent / "released_0002"
CONFIG = PRICES_TOML + build_key_toml("web", usd_per_day=50) + build_key_toml("ann")


def restore_dump(database_url):
    """Return the recorded responses."""
    dialect, _, location = database_url.partition("://")
    dump = (DUMPS / f"{dialect}.sql").read_text(encoding="utf-8")
    if dialect == "sqlite":
        with closing(sqlite3.connect(location[1:])) as connection:
            connection.executescript(dump)
    else:
        with psycopg.connect(database_url) as connection:
            connection.execute(dump)
    return json.loads((DUMPS / f"{dialect}.json").read_text(encoding="utf-8"))


def test_revision_0002_keeps_its_data_and_accepts_new_writes(start_gateway, database_url, upstream):
    recorded = restore_dump(database_url)

    gateway = start_gateway(CONFIG, STREAMWEIR_DATABASE_URL=database_url)

    for expected in recorded:
        body = gateway.http.get(
            expected["path"], headers=build_auth_headers(expected["key"])
        ).json()
        body.pop("budget", None)
        assert body == expected["body"]

    [paused_session] = [
        entry["body"] for entry in recorded if entry["body"].get("status") == "requires_action"
    ]
    results = [{"toolCallId": paused_session["pendingToolCalls"][0]["id"], "content": "4 °C"}]
    run = gateway.http.post(
        f"/v1/sessions/{paused_session['id']}/tool-results",
        json={"results": results},
        headers=build_auth_headers("web"),
    )
    assert parse_events(run.content)[-1]["status"] == "completed"

    model = upstream.add_script(COMPLETE_BODY).model
    gateway.fetch_events(model, build_auth_headers("ann"))
    assert [
        row["cost"] for row in fetch_usage_report(gateway, "ann")["data"] if row["model"] == model
    ] == [0.1]
