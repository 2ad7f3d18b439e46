"""Builds the ledger's rollups in the background, once their days have ended."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Final

from streamweir.accounting.ledger_statements import has_more_rows_than
from streamweir.accounting.usage_segments import Segment
from streamweir.accounting.usage_totals import to_epoch_day
from streamweir.common.errors import GatewayError
from streamweir.storage.database.engine import Database

if TYPE_CHECKING:
    from sqlalchemy import Connection

_FIRST_DELAY_SECONDS: Final = 10
_INTERVAL_SECONDS: Final = 600
# Far more than the duration of a ledger write, plus the difference between replicas' clocks.
_CLOSING_DELAY_SECONDS: Final = 1800
# Between two segments, so that SQLite's other writers get the lock.
_PAUSE_SECONDS: Final = 0.2
# A report reads this many rows in a few milliseconds, so rollups are not worth loading SQLAlchemy.
SMALL_LEDGER_ROW_COUNT: Final = 5000


async def run_rollup_loop(database: Database) -> None:
    await asyncio.sleep(_FIRST_DELAY_SECONDS)
    while True:
        with suppress(GatewayError):
            await maintain_rollups(database)
        await asyncio.sleep(_INTERVAL_SECONDS)


async def maintain_rollups(database: Database) -> None:
    if await database.read_sql(lambda db: has_more_rows_than(db, SMALL_LEDGER_ROW_COUNT)):
        await build_missing_rollups(database, _PAUSE_SECONDS)


async def build_missing_rollups(database: Database, pause_seconds: float = 0) -> None:
    for segment in await database.read(_list_missing_segments):
        await database.write(partial(_insert_rollups, segment))
        await asyncio.sleep(pause_seconds)


# These run in the database's thread, where importing SQLAlchemy does not block the event loop.
def _list_missing_segments(connection: "Connection") -> list[Segment]:
    from streamweir.accounting.usage_queries import list_missing_segments

    return list_missing_segments(connection, to_epoch_day(time.time() - _CLOSING_DELAY_SECONDS))


def _insert_rollups(segment: Segment, connection: "Connection") -> None:
    from streamweir.accounting.usage_queries import insert_rollups

    insert_rollups(connection, segment)
