"""Takes idle nodes out for their scheduled checks, using only places that no sick node wants."""

from healthguard.core.fleet.subjects import Node
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.drains import FRESH, DrainTracker
from healthguard.core.remediation.reasons import keeps_out
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.rules import system_rules
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.scheduling import Owner

SEEK_EVERY = 60.0
"""How often the fleet is searched for nodes whose checks are due."""
CANDIDATES = 64


class ScheduledChecks:
    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        records: RemediationStore,
        drains: DrainTracker,
        options: RemediationOptions,
    ) -> None:
        self._engine, self._planner, self._records, self._drains = engine, planner, records, drains
        self._options = options
        self.checking: set[str] = set()
        self._candidates: dict[str, float] = {}
        """Nodes that are due and may be idle, with when they were chosen."""
        self._tried: dict[str, float] = {}
        self._sought: float | None = None

    def make_room(self, now: float) -> None:
        """Call before each plan. Calls checks off, so that the limit never refuses a node for their sake."""
        if not self.checking:
            return
        book, planner, nodes = self._engine.findings, self._planner, self._engine.fleet.nodes
        asking = (active for active in book.changed.values() if active.finding.cleared is None and keeps_out(active))
        wanting = planner.out | {node.key for active in asking for node in active.nodes if planner.is_managed(node.key)}
        for key in list(self.checking):
            crowded = len(wanting) > planner.limit or planner.exceeded(key, sick_only=False)
            active = book.get(system_rules.SCHEDULED_CHECK, nodes[key]) if key in nodes else None
            if active and not crowded and not planner.paused and key in wanting:
                continue
            if active:
                book.close(active, now, "it was called off")
            self.checking.discard(key)

    def start_due(self, disrupting: int, now: float) -> None:
        every, planner = self._options.check_every, self._planner
        if every is None:
            return
        if self._sought is None or now - self._sought >= min(SEEK_EVERY, every):
            self._sought = now
            self._seek(every, now)
        for key, chosen in list(self._candidates.items()):
            node = self._engine.fleet.nodes.get(key)
            occupancy = self._drains.ask(node, now) if node and self._fit(node, now) else None
            if occupancy and occupancy.error and now - chosen < SEEK_EVERY + FRESH:
                continue
            if node and occupancy and occupancy.empty:
                crowded = planner.exceeded(key, sick_only=False) or planner.groups.spare(key) == 0
                full = crowded or len(planner.out | self.checking) >= planner.limit
                if full or len(self.checking) + disrupting >= self._options.max_disrupting:
                    self._candidates[key] = now
                    continue
                system_rules.open_system_finding(self._engine.findings, system_rules.SCHEDULED_CHECK, node, now)
                self.checking.add(key)
            self._tried[key] = now
            del self._candidates[key]
            if key not in self._records.under_way:
                self._drains.drop(key)

    def _seek(self, every: float, now: float) -> None:
        """Those that were found busy go to the back, so that they keep no idle node waiting."""
        due = []
        for key in self._planner.managed - self._candidates.keys():
            node = self._engine.fleet.nodes[key]
            if not node.record.offers.checks:
                continue
            remediation = self._records.of(node)
            if remediation.checked is None:
                remediation.checked = now
                self._records.unsaved.add(key)
            if now - remediation.checked >= every and self._fit(node, now):
                due.append((self._tried.get(key, 0.0), remediation.checked, key))
        self._tried = {key: time for time, _, key in due if time}
        self._candidates |= {key: now for _, _, key in sorted(due)[: max(0, CANDIDATES - len(self._candidates))]}

    def _fit(self, node: Node, now: float) -> bool:
        """Whether a node is in ordinary service, with nobody's marks on it and its agent alive."""
        planner = self._planner
        views = planner.views.get(node.key, {}).values()
        return (
            node.key not in planner.plans
            and not (planner.paused or planner.passive(node) or planner.halted(node))
            and now - (node.reported or 0) < self._engine.timing.stale_after
            and all(view.stopped_by is Owner.NOBODY and not view.powered_down for view in views)
        )
