"""The usage ledger."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    counter_columns = (
        *("requests", "estimated", "unpriced", "nanodollars"),
        *("input", "output", "cache_read", "cache_write", "reasoning"),
    )
    op.create_table(
        "ledger",
        sa.Column("day", sa.Date, primary_key=True),
        sa.Column("key_name", sa.Text, primary_key=True),
        sa.Column("model", sa.Text, primary_key=True),
        sa.Column("writer", sa.Text, primary_key=True),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in counter_columns),
    )
