"""The one way by which a benchmark reaches into the core. What it measures always goes through the public way.

To fill the windows of 131,072 GPUs with reports would take most of an hour. Frames are faster, but they make the core
keep every node's last report, which would add to the memory that is measured. So the set-up writes to the tables.
"""

from healthguard.core.core import Core
from healthguard.core.rules.engine import RuleEngine


def engine_of(core: Core) -> RuleEngine:
    return core._engine


def unstored_records(core: Core) -> dict:
    """The records that the next decision will store, by kind and key."""
    return core._changes._records
