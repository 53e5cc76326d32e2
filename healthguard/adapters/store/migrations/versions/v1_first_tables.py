"""Format 1: keyed records, findings, tickets and the outbox."""

from alembic import op
from sqlalchemy import BigInteger, Column, Double, Integer, LargeBinary, Text

revision = "1"
down_revision = None


def upgrade() -> None:
    op.create_table(
        "records",
        Column("kind", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_table(
        "findings",
        Column("id", Text, primary_key=True),
        Column("node", Text),
        Column("cleared", Double),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("findings_by_cleared", "findings", ["cleared"])
    op.create_index("findings_by_node", "findings", ["node", "cleared"])
    op.create_table(
        "tickets",
        Column("channel", Text, primary_key=True),
        Column("key", Text, primary_key=True),
        Column("finished", Double),
        Column("body", LargeBinary, nullable=False),
    )
    op.create_index("tickets_by_finished", "tickets", ["finished"])
    op.create_table(
        "outbox",
        Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
        Column("channel", Text, nullable=False),
        Column("key", Text, nullable=False),
        Column("status", Text, nullable=False),
        Column("revision", Integer, nullable=False),
        Column("time", Double, nullable=False),
        Column("outcome", Text, nullable=False),
        Column("cause", Text),
        Column("body", LargeBinary),
        sqlite_autoincrement=True,
    )
    op.create_index("outbox_by_outcome", "outbox", ["outcome", "channel", "key"])
