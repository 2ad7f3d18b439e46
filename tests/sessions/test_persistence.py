"""The stored form of a session's state, and the group commit."""

import asyncio
import json
import subprocess
import sys

import pytest

from streamweir.sessions.persistence.database import (
    SessionDatabase,
    SessionSetup,
    get_time_microseconds,
)
from streamweir.sessions.session import SessionState
from streamweir.settings import Settings
from streamweir.storage.database.engine import open_database
from tests.support.server import build_clean_environment

SETUP = SessionSetup(b"{}", b"{}")
RELEASED_STATE = {
    "has_pending": True,
    "turns": 3,
    "fired": {"rule": 2},
    "overtaken": 4,
    "edited": {"call": ["a.py"]},
    "results": {"call": {"digest": "a", "run_id": "first"}},
    "requests": {"key": {"digest": "b", "run_id": "second"}},
    "uncounted": 5,
    "compacts_from": 6,
}


@pytest.fixture
def run_with_database(database_url, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))

    async def open_and_call(function):
        async with open_database(Settings(database_url=database_url)) as database:
            return await function(SessionDatabase(database))

    return lambda function: asyncio.run(open_and_call(function))


def list_session_ids(tables):
    return sorted(row.id for row in tables.list_sessions("owner", (2**62, ""), 10))


def test_state_is_read_and_written_with_released_field_names():
    state = SessionState.model_validate_json(json.dumps(RELEASED_STATE))

    assert (state.turn_count, state.next_compaction_turn) == (3, 6)
    assert json.loads(state.model_dump_json()).items() >= RELEASED_STATE.items()


@pytest.mark.parametrize("session_ids", [["invalid"], ["a", "invalid", "b"]])
def test_failed_write_is_rolled_back_without_affecting_concurrent_writes(
    run_with_database, session_ids
):
    async def write_concurrently(database):
        async def insert_session(session_id):
            def insert_and_validate(tables):
                tables.insert_session(session_id, "owner", SETUP)
                if session_id == "invalid":
                    raise LookupError

            await database.write(insert_and_validate)

        await database.read(list_session_ids)
        outcomes = await asyncio.gather(*map(insert_session, session_ids), return_exceptions=True)
        return outcomes, await database.read(list_session_ids)

    outcomes, stored_ids = run_with_database(write_concurrently)

    assert isinstance(outcomes.pop(session_ids.index("invalid")), LookupError)
    assert not any(outcomes)
    assert stored_ids == [session_id for session_id in session_ids if session_id != "invalid"]


def test_idle_deletion_respects_limit_and_skips_live_leases(run_with_database):
    def delete_in_batches(tables):
        for session_id in ("idle", "expired", "running"):
            tables.insert_session(session_id, "owner", SETUP)
        tables.acquire_lease("expired", "first", "holder", -60)
        tables.acquire_lease("running", "second", "holder", 60)
        before = get_time_microseconds() + 1
        return [tables.delete_idle_sessions(before, 1) for _ in range(3)]

    batches = run_with_database(lambda database: database.write(delete_in_batches))

    assert sorted(batches) == [[], ["expired"], ["idle"]]


def test_importing_the_service_does_not_import_sqlalchemy(tmp_path):
    source = "import sys, streamweir.sessions.service; sys.exit('sqlalchemy' in sys.modules)"

    subprocess.run(
        [sys.executable, "-c", source], env=build_clean_environment(tmp_path), check=True
    )
