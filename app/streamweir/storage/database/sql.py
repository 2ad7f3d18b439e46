"""Plain SQL on a driver's connection, for the statements that every gateway runs.

SQLAlchemy takes 0.15 s and 13 MB to import, so only sessions, stored keys and reports use it.
"""

import sqlite3
from collections.abc import Iterable, Sequence
from typing import Any


class SqlConnection:
    """Statements have `?` placeholders, and must be valid in both SQLite and PostgreSQL."""

    def __init__(self, connection: Any) -> None:
        self.is_postgresql = not isinstance(connection, sqlite3.Connection)
        self._cursor = connection.cursor()

    def execute(self, statement: str, parameters: Sequence[object] = ()) -> int:
        """Returns the number of changed rows."""
        self._cursor.execute(self._convert_placeholders(statement), parameters)
        return int(self._cursor.rowcount)

    def execute_many(self, statement: str, rows: Iterable[Sequence[object]]) -> None:
        self._cursor.executemany(self._convert_placeholders(statement), rows)

    def fetch_rows(self, query: str, parameters: Sequence[object] = ()) -> list[Any]:
        self.execute(query, parameters)
        return list(self._cursor.fetchall())

    def fetch_value(self, query: str, parameters: Sequence[object] = ()) -> Any:
        """Returns the first column of the first row, or None if there is no row."""
        rows = self.fetch_rows(query, parameters)
        return rows[0][0] if rows else None

    def _convert_placeholders(self, statement: str) -> str:
        return statement.replace("?", "%s") if self.is_postgresql else statement


def format_placeholders(count: int) -> str:
    """Returns a parenthesized list, for `VALUES` or `IN`."""
    return f"({','.join('?' * count)})"
