"""The working values of one evaluation of one incident."""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from healthguard.core.incidents.findings import IncidentFinding, IncidentFindings
from healthguard.core.incidents.incident import Incident
from healthguard.model.findings import Severity

RETURN_CHECK_EVERY = 2.0
"""How often an incident whose resolve waits for a node to be back looks again."""


@dataclass
class IncidentEvaluation:
    incident: Incident
    findings: IncidentFindings
    entries: Callable[[], Collection[IncidentFinding]]
    """Gives its open findings. The limit's incident has none of its own, so it lists them only when they are needed."""
    level: Severity
    """The highest level of its open findings. The incident's severity can stay above this for `resolve_after`."""
    now: float
    deadline: float = math.inf

    def again_at(self, time: float) -> None:
        self.deadline = min(self.deadline, time)
