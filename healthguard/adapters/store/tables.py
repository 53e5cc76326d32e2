"""The tables as the code expects them. A change here needs a migration, and a test checks that the two agree.

Documents are stored as JSON bytes. Only what a query filters or sorts by has a column of its own.
"""

from sqlalchemy import BigInteger, Column, Double, Index, Integer, LargeBinary, MetaData, Table, Text

from healthguard.adapters.store.keys import AnyText

metadata = MetaData()

records = Table(
    "records",
    metadata,
    Column("kind", Text, primary_key=True),
    Column("key", AnyText, primary_key=True),
    Column("body", LargeBinary, nullable=False),
)

findings = Table(
    "findings",
    metadata,
    Column("id", AnyText, primary_key=True),
    Column("node", AnyText),
    Column("cleared", Double),
    Column("body", LargeBinary, nullable=False),
    Index("findings_by_cleared", "cleared"),
    Index("findings_by_node", "node", "cleared"),
)

tickets = Table(
    "tickets",
    metadata,
    Column("channel", AnyText, primary_key=True),
    Column("key", AnyText, primary_key=True),
    Column("finished", Double),
    Column("body", LargeBinary, nullable=False),
    Index("tickets_by_finished", "finished"),
)

outbox = Table(
    "outbox",
    metadata,
    # SQLite numbers the rows itself only if the type is spelt INTEGER.
    Column("id", BigInteger().with_variant(Integer, "sqlite"), primary_key=True),
    Column("channel", AnyText, nullable=False),
    Column("key", AnyText, nullable=False),
    Column("status", Text, nullable=False),
    Column("revision", Integer, nullable=False),
    Column("time", Double, nullable=False),
    Column("outcome", Text, nullable=False),
    Column("cause", AnyText),
    Column("body", LargeBinary),
    Index("outbox_by_outcome", "outcome", "channel", "key"),
    sqlite_autoincrement=True,
)
