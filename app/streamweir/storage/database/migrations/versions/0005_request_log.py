"""Users and tags in the ledger, its rollups, and the request log with its statistics."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    _extend_ledger()
    _create_usage_rollups()
    _create_request_log()
    _create_request_stats()


def _build_counter_columns(names: str) -> list[sa.Column[int]]:
    return [sa.Column(name, sa.BigInteger, nullable=False) for name in names.split()]


def _extend_ledger() -> None:
    # The primary key stays, so that replicas of the previous release can keep writing.
    op.add_column("ledger", sa.Column("user_id", sa.Text, nullable=False, server_default=""))
    op.add_column("ledger", sa.Column("tags", sa.Text, nullable=False, server_default='[""]'))
    op.create_index("ledger_by_key", "ledger", ["key_name", "day"])
    op.create_index("ledger_by_user", "ledger", ["user_id", "day"])


def _create_usage_rollups() -> None:
    op.create_table(
        "usage_segments",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
    )
    op.create_table(
        "usage_rollups",
        sa.Column("segment_id", sa.Integer, primary_key=True),
        sa.Column("grouping_id", sa.Integer, primary_key=True),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("key_name", "user_id")),
        *(sa.Column(name, sa.Text, primary_key=True) for name in ("model", "tag")),
        *_build_counter_columns("requests estimated unpriced nanodollars"),
        *_build_counter_columns("input output cache_read cache_write reasoning"),
        sqlite_with_rowid=False,
    )


def _create_request_log() -> None:
    # On SQLite only INTEGER makes the column the row id, which every index already ends with.
    sequence_type = sa.BigInteger().with_variant(sa.Integer, "sqlite")
    optional_texts = ("stream_id", "key_name", "user_id", "model", "alias", "tags", "code")
    op.create_table(
        "request_log",
        sa.Column("sequence", sequence_type, primary_key=True, autoincrement=False),
        sa.Column("category", sa.SmallInteger, nullable=False),
        sa.Column("status", sa.SmallInteger),
        sa.Column("request_id", sa.Text, nullable=False),
        *(sa.Column(name, sa.Text) for name in optional_texts),
        sa.Column("details", sa.Text, nullable=False),
    )
    suffix = [] if op.get_bind().dialect.name == "sqlite" else ["sequence"]
    op.create_index("request_log_by_request_id", "request_log", ["request_id", "category", *suffix])
    op.create_index("request_log_by_category", "request_log", ["category", *suffix])
    conditions = {name: f"{name} IS NOT NULL" for name in optional_texts}
    for name, condition in (conditions | {"status": "status <> 200"}).items():
        # A tag is searched for within the column, so its index is a narrow copy to scan.
        columns = ["sequence", name] if name == "tags" else [name, *suffix]
        where = sa.text(condition)
        op.create_index(
            f"request_log_by_{name}",
            "request_log",
            columns,
            sqlite_where=where,
            postgresql_where=where,
        )


def _create_request_stats() -> None:
    op.create_table(
        "request_stats",
        sa.Column("hour_count", sa.Integer, primary_key=True),
        sa.Column("first_hour", sa.Integer, primary_key=True),
        sa.Column("dimension", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, primary_key=True),
        *_build_counter_columns("requests errors refusals tokens nanodollars"),
        *_build_counter_columns("first_content_count first_content_ms"),
        sqlite_with_rowid=False,
    )
