"""Sessions: their logs, setups and queues."""

import sqlalchemy as sa
from alembic import op

revision = "0002"
down_revision = "0001"


def _build_session_id_column() -> sa.Column[str]:
    foreign_key = sa.ForeignKey("sessions.id", ondelete="CASCADE")
    return sa.Column("session_id", sa.Text, foreign_key, primary_key=True)


def upgrade() -> None:
    integer_columns = ("created_at", "updated_at", "entries", "context_from", "queued", "steered")
    op.create_table(
        "sessions",
        sa.Column("id", sa.Text, primary_key=True),
        sa.Column("owner", sa.Text, nullable=False),
        *(sa.Column(name, sa.BigInteger, nullable=False) for name in integer_columns),
        sa.Column("run_id", sa.Text),
        sa.Column("holder", sa.Text),
        sa.Column("lease_until", sa.Double),
        sa.Column("is_aborting", sa.Boolean, nullable=False),
        sa.Column("state", sa.LargeBinary, nullable=False),
    )
    op.create_index("sessions_by_owner", "sessions", ["owner", "created_at", "id"])
    op.create_index("sessions_by_holder", "sessions", ["holder"])
    op.create_table(
        "session_setups",
        _build_session_id_column(),
        sa.Column("options", sa.LargeBinary, nullable=False),
        sa.Column("files", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "session_entries",
        _build_session_id_column(),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("kind", sa.Text, nullable=False),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
    op.create_table(
        "session_queue",
        _build_session_id_column(),
        sa.Column("number", sa.BigInteger, primary_key=True),
        sa.Column("body", sa.LargeBinary, nullable=False),
    )
