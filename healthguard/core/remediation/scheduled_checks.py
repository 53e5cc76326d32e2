"""Runs active checks on idle nodes every `check_every`, using only the slots that no sick node wants.

`CheckScheduler` picks a node and opens the finding `scheduled-check`, which takes the node out. The functions are the
conditions and actions for that node in the transition table.
"""

from healthguard.core.fleet.subjects import Node
from healthguard.core.options import RemediationOptions
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation import verification
from healthguard.core.remediation.context import CALLED_OFF, NodeContext, Wait, keeps_out
from healthguard.core.remediation.drains import FRESH_FOR, DrainTracker
from healthguard.core.remediation.store import RemediationStore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.system_rules import FAILED_CHECK, SCHEDULED_CHECK, open_system_finding
from healthguard.core.undo import Undoable, UndoDict, UndoLog
from healthguard.model.scheduling import Owner

SEARCH_EVERY = 60.0
"""How often the fleet is searched for nodes whose checks are due."""
MAX_CANDIDATES = 64


def is_why_out(context: NodeContext) -> bool:
    """Whether the node is out for its scheduled checks, and for nothing else."""
    return len(context.reasons) == 1 and context.reasons[0].rule.name == SCHEDULED_CHECK


def must_give_way(context: NodeContext) -> bool:
    """Whether the node was out for its checks, and now has a real reason to be out."""
    if len(context.reasons) < 2 or verification.is_repaired(context):
        return False
    return any(active.rule.name == SCHEDULED_CHECK for active in context.reasons)


def call_off(context: NodeContext) -> Wait:
    verification.cancel_checks(context)
    return Wait("its findings to clear")


def begin(context: NodeContext) -> Wait:
    verification.start_over(context)
    return Wait("its scheduled checks")


def run(context: NodeContext) -> Wait | None:
    record = context.record
    # After a restart, this is how the scheduler of checks learns of the node again.
    context.store.checking.add(context.node.key)
    verification.note_interrupted_check(context)
    if record.failed_check:
        return None
    if _is_reserved(context.planner, context.node) or context.claim():
        verification.cancel_checks(context)
    elif not record.running and context.drains.ask(context.node, context.now).work:
        context.close_finding(SCHEDULED_CHECK, "a job came first")
    elif reason := verification.run_checks(context):
        return Wait(reason, context.options.verifying_timeout)
    else:
        _finish(context)
    return None


def _is_reserved(planner: Planner, node: Node) -> bool:
    """No setting lets a scheduled check take a reserved node from its owner."""
    return any(view.reservation for view in planner.views.get(node.key, {}).values())


def has_failed(context: NodeContext) -> bool:
    return is_why_out(context) and context.record.failed_check is not None


def keep_out(context: NodeContext) -> Wait:
    failed = context.record.failed_check
    assert failed
    text = f"the check '{failed.name}' failed: {failed.note}"
    open_system_finding(context.engine.findings, FAILED_CHECK, context.node, context.now, text)
    _finish(context)
    return Wait("a person to repair it")


def _finish(context: NodeContext) -> None:
    context.edit().checked_at = context.now
    context.close_finding(SCHEDULED_CHECK, "its checks ran")


class CheckScheduler(Undoable):
    """Decides which nodes go out for their checks, and when they must give way. `RemediationManager` calls it."""

    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        store: RemediationStore,
        drains: DrainTracker,
        options: RemediationOptions,
        undo: UndoLog,
    ) -> None:
        super().__init__(undo)
        self._engine, self._planner, self._store, self._drains, self._options = engine, planner, store, drains, options
        self._candidates = UndoDict[str, float](undo)
        """The nodes that are due and may be idle, with the time when each was chosen."""
        self._tried = UndoDict[str, float](undo)
        """When each node that is due last stopped being a candidate."""
        self._searched: float | None = None

    def free_slots(self, now: float) -> None:
        """Calls checks off, so that the limit never refuses a node because of them. Call it before each plan."""
        if not (checking := self._store.checking):
            return
        findings, planner, nodes = self._engine.findings, self._planner, self._engine.fleet.nodes
        new = (active for active in findings.changed.values() if active.finding.cleared is None and keeps_out(active))
        sick = (node for active in new for node in active.nodes if planner.is_managed(node.key))
        want_out = planner.in_slots | {node.key for node in sick if planner.needs_slot(node)}
        for key in sorted(checking):
            no_slot = len(want_out) > planner.limit or planner.exceeded(key, sick_only=False)
            active = findings.get(SCHEDULED_CHECK, nodes[key]) if key in nodes else None
            if active and not no_slot and not planner.paused and key in want_out:
                continue
            if active:
                findings.close(active, now, CALLED_OFF)
            checking.discard(key)

    def start_due(self, now: float) -> None:
        """Asks the schedulers whether each candidate is idle, and takes out those that are while there is room."""
        if (every := self._options.check_every) is None:
            return
        if self._searched is None or now - self._searched >= min(SEARCH_EVERY, every):
            self._searched = now
            self._choose_candidates(every, now)
        for key, chosen in list(self._candidates.items()):
            node = self._engine.fleet.nodes.get(key)
            status = self._drains.ask(node, now) if node and self._can_be_checked(node, now) else None
            if status and status.error and now - chosen < SEARCH_EVERY + FRESH_FOR:
                continue
            if node and status and status.empty:
                if not self._has_room(key):
                    self._candidates[key] = now
                    continue
                open_system_finding(self._engine.findings, SCHEDULED_CHECK, node, now)
                self._store.checking.add(key)
            self._tried[key] = now
            # This removes it in a way that keeps the order of the candidates after an exception.
            self._undo.save(self._candidates)
            del self._candidates[key]
            if key not in self._store.in_progress:
                self._drains.stop_asking(key)

    def _has_room(self, key: str) -> bool:
        planner, checking = self._planner, self._store.checking
        return (
            not planner.exceeded(key, sick_only=False)
            and planner.groups.spare(key) != 0
            and len(planner.in_slots | checking) < planner.limit
            and len(checking) + len(self._store.disrupting) < self._options.max_disrupting
        )

    def _choose_candidates(self, every: float, now: float) -> None:
        """Nodes that were found busy come last, so that they keep no idle node waiting."""
        due = []
        for key in self._planner.managed - self._candidates.keys():
            node = self._engine.fleet.nodes[key]
            if not node.record.offers.checks:
                continue
            record = self._store.records.get(key)
            if record is None or (checked_at := record.checked_at) is None:
                checked_at = self._store.edit(key).checked_at = now
            if now - checked_at >= every and self._can_be_checked(node, now):
                due.append((self._tried.get(key, 0.0), checked_at, key))
        self._tried = UndoDict(self._undo, {key: tried for tried, _, key in due if tried})
        room = max(0, MAX_CANDIDATES - len(self._candidates))
        self._candidates.update({key: now for _, _, key in sorted(due)[:room]})

    def _can_be_checked(self, node: Node, now: float) -> bool:
        """Whether the node is in normal service, nobody has marked or reserved it, and its agent is alive."""
        planner = self._planner
        views = planner.views.get(node.key, {}).values()
        return (
            node.key not in planner.plans
            and not (planner.paused or planner.passive(node) or planner.halted(node) or _is_reserved(planner, node))
            and now - (node.reported or 0) < self._engine.timing.stale_after
            and all(view.stopped_by is Owner.NOBODY and not view.powered_down for view in views)
        )
