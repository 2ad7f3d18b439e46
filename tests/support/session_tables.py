"""Reads a gateway's SQLite database directly."""

import sqlite3
from contextlib import closing

TABLES = ("sessions", "session_setups", "session_entries", "session_queue")


def read_session_rows(server):
    [path] = server.home.rglob("streamweir.db")
    with closing(sqlite3.connect(path)) as database:
        return {table: database.execute(f"SELECT * FROM {table}").fetchall() for table in TABLES}
