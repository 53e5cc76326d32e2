"""Format 2: the same tables, with more fields in their records.

Each new field has a default, so no row has to change. The number is raised so that a healthguard which does not know
those fields refuses the database. It would drop them, and could then return a node that is not repaired.
"""

revision = "2"
down_revision = "1"


def upgrade() -> None:
    pass
