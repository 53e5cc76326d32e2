"""What the engine does as a node's maintenance begins and ends.

Maintenance is a grace without an end, so no `when` rule opens and no baseline is learnt. Reports are still taken in.
"""

import math

from healthguard.core.fleet.subjects import Node
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.signals import Scope


def begin(engine: RuleEngine, node: Node) -> None:
    grace = float(engine.fleet.tables[Scope.NODE].grace.data[node.row])
    node.grace_owed = max(node.grace_owed, grace) if grace < math.inf else node.grace_owed
    engine.fleet.set_grace(node, math.inf)


def end(engine: RuleEngine, node: Node, now: float) -> None:
    """Nothing that was measured or counted meanwhile speaks for or against the node."""
    engine.fleet.wipe(node)
    engine.fleet.set_grace(node, max(now, node.grace_owed))
    engine.clearer.count_afresh(node)
    engine.staleness.restart(now, node)
    for active in node.findings.values():
        active.healthy_since = None
