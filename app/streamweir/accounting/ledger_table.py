"""The ledger's tables, for the reports. Importing this loads SQLAlchemy."""

from sqlalchemy import BigInteger, Column, Date, Index, Integer, MetaData, Table, Text

from streamweir.accounting.usage_totals import COUNTER_FIELDS

ledger = Table(
    "ledger",
    MetaData(),
    Column("day", Date, primary_key=True),
    Column("key_name", Text, primary_key=True),
    Column("model", Text, primary_key=True),
    Column("writer", Text, primary_key=True),
    *(Column(name, BigInteger, nullable=False) for name in COUNTER_FIELDS),
    Column("version", BigInteger, nullable=False, server_default="0"),
    Column("user_id", Text, nullable=False, server_default=""),
    # A JSON array.
    Column("tags", Text, nullable=False, server_default='[""]'),
    Index("ledger_by_key", "key_name", "day"),
    Index("ledger_by_user", "user_id", "day"),
)
# The segments whose rollups are complete.
usage_segments = Table("usage_segments", MetaData(), Column("id", Integer, primary_key=True))
usage_rollups = Table(
    "usage_rollups",
    MetaData(),
    Column("segment_id", Integer, primary_key=True),
    Column("grouping_id", Integer, primary_key=True),
    *(Column(name, Text, primary_key=True) for name in ("key_name", "user_id", "model", "tag")),
    *(Column(name, BigInteger, nullable=False) for name in COUNTER_FIELDS),
)
