"""A version for each ledger row, whose totals can now decrease when an estimate is corrected."""

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"


def upgrade() -> None:
    # The default lets replicas of the previous release keep writing during a rolling upgrade.
    op.add_column("ledger", sa.Column("version", sa.BigInteger, nullable=False, server_default="0"))
