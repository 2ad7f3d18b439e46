"""API keys that are managed at run time."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.create_table(
        "api_keys",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("name", sa.Text, nullable=False),
        sa.Column("sha256", sa.Text, nullable=False),
        sa.Column("settings", sa.Text, nullable=False),
        sa.Column("created_at", sa.Double, nullable=False),
        sa.Column("expires_at", sa.Double),
        sa.Column("deleted_at", sa.Double),
        sa.Column("version", sa.BigInteger, nullable=False),
    )
    is_present = sa.text("deleted_at IS NULL")
    op.create_index(
        "api_keys_by_name",
        "api_keys",
        ["name"],
        unique=True,
        sqlite_where=is_present,
        postgresql_where=is_present,
    )
    op.create_index("api_keys_by_version", "api_keys", ["version"])
    state = op.create_table(
        "api_key_state",
        sa.Column("id", sa.Integer, primary_key=True, autoincrement=False),
        sa.Column("version", sa.BigInteger, nullable=False),
        sa.Column("purged_version", sa.BigInteger, nullable=False),
        sa.Column("requires_key", sa.Boolean, nullable=False),
    )
    op.bulk_insert(state, [{"id": 1, "version": 0, "purged_version": 0, "requires_key": False}])
