"""Compares the marks on a node with the database, and decides which of the two is the later.

A controller stores a decision before it writes it, so its own database is never behind the marks. A restored backup
is, and so is a lost database or a replica that was late. A saved copy of a Node is the other way round: its marks are
older than the database.
"""

from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.records import Listing
from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.planner.machines import is_made_again, listing_of, set_listing
from healthguard.core.planner.node_plan import acting_findings
from healthguard.core.planner.planner import Planner
from healthguard.core.planner.writes import MAX_MARKED
from healthguard.core.remediation.absence import RepairHistory
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import Undoable, UndoSet
from healthguard.model.directive import BY_NODE
from healthguard.model.findings import Action, Finding, strongest
from healthguard.model.identifiers import same_boot
from healthguard.model.records import RecordKind
from healthguard.model.scheduling import Mark, MarkedFinding, NodeView, Owner

ENDED_SINCE = "the marks on the node show that it had ended; the database was older than they are"
UNREAD_KEY = "unread"
"""The key of a stored list: the schedulers that have not been read since the database was found to be behind."""


class MarkReconciler(Undoable):
    """Owns each node's `Listing.marked`, and what is known of the database's age. `NodeSync` gives it the views."""

    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        history: RepairHistory,
        was_watched: Callable[[float], bool],
        changes: ChangeSet,
        now: float,
    ) -> None:
        """`was_watched` says whether the database has all that was decided at a time."""
        super().__init__(changes.undo)
        self._engine, self._planner, self._history, self._changes = engine, planner, history, changes
        self._was_watched, self._started = was_watched, now
        self.unread = UndoSet(changes.undo, planner.options.schedulers)
        """The schedulers whose first list is still to come."""
        self._is_behind = False
        if stored := changes.stored.records.get(RecordKind.TIMER, {}).get(UNREAD_KEY):
            self._wait_for(self.unread.intersection(msgspec.json.decode(stored, type=list[str])))

    # A scheduler's first list.

    def begin_list(self, scheduler: str, nodes: Iterable[tuple[Node | None, NodeView]]) -> None:
        """One node can show that the database is behind, and that decides how the others are read."""
        if any(self._is_later(scheduler, node, view) for node, view in nodes):
            self._wait_for(self.unread - {scheduler})
            self._history.forget_attempts()

    def end_list(self, scheduler: str, now: float) -> None:
        """The nodes that are really out have their slots. All others that the database had out must queue again."""
        self.unread.discard(scheduler)
        planner = self._planner
        if self._is_behind:
            self._wait_for(self.unread & planner.never_read)
        for key, plan in list(planner.plans.items()) if planner.lost_database else ():
            views = planner.views.get(key, {})
            elsewhere = any(action.out for name, action in plan.written.items() if name != scheduler)
            if plan.action.out and scheduler in views and not views[scheduler].action.out and not elsewhere:
                planner.requeue(key, scheduler, views[scheduler].action, now)
            planner.replan(key)

    def _wait_for(self, schedulers: set[str]) -> None:
        """Their marks cannot be counted yet, so no node gets a slot. This must outlast a restart."""
        planner = self._planner
        self._is_behind = planner.lost_database = True
        if planner.is_limited:
            planner.never_read.update(schedulers)
        self._changes.put(RecordKind.TIMER, UNREAD_KEY, msgspec.json.encode(sorted(schedulers)) if schedulers else None)

    def _is_later(self, scheduler: str, node: Node | None, view: NodeView) -> bool:
        """Whether a controller has written to this node after the database's last decision."""
        mark = self._our_mark(view)
        if node is None:
            return mark is not None and not all(self._was_watched(one.opened) for one in mark.findings)
        seen = self._last_seen(scheduler, node)
        if mark is None:
            return view.called_healthy is True and bool(self._lifted(scheduler, node, view, seen))
        if self._unknown(scheduler, node, view, mark, seen) or self._is_lowered(scheduler, node, view, mark, seen):
            return True
        return any(_relapsed(*one, seen) or _repaired(*one, seen) for one in _still_open(node, mark))

    # One node.

    def is_copy(self, scheduler: str, node: Node | None, view: NodeView) -> bool:
        """Whether marks that no plan explains are from a saved copy, and not from a database that we do not have."""
        made_again = node is not None and is_made_again(listing_of(node, scheduler), view)
        return view.mark is not None and (made_again or scheduler not in self.unread)

    def catch_up(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Takes over what a later controller has decided about the node. Call it for the scheduler's first list."""
        seen, mark, findings = self._last_seen(scheduler, node), self._our_mark(view), self._engine.findings
        if mark is None:
            self._close(scheduler, node, self._lifted(scheduler, node, view, seen), now)
            return
        unknown = self._unknown(scheduler, node, view, mark, seen)
        lowered = self._is_lowered(scheduler, node, view, mark, seen)
        relapsed = [one for one in _still_open(node, mark) if _relapsed(*one, seen)]
        repaired = [one[0] for one in _still_open(node, mark) if _repaired(*one, seen)]
        if lowered or any(one.opened >= seen.marked_at for one in unknown):
            self._close(scheduler, node, self._dropped(node, view, seen), now)
        if lowered and (plan := self._planner.edit(node.key)):
            plan.confirmed.pop(scheduler, None)
        if unknown or relapsed:
            boots = self._advance_boots(node, mark, now)
            for active, marked in relapsed:
                findings.store(active, last_seen=now)
                findings.update(active, repaired=None, boot_id=marked.boot_id)
            restore.rebuild(self._engine, node, replace(mark, findings=tuple(unknown), boots=boots), now)
        for active in repaired:
            self._engine.clearer.repair(active, now, "its mark says that it was repaired")

    def rebuild(self, scheduler: str, node: Node, view: NodeView, mark: Mark, now: float) -> None:
        """Opens the findings of a mark that no plan explains, except those that are known to have ended."""
        record = node.record
        ended = {*record.released, *((one.rule, one.opened) for former in record.former for one in former.findings)}
        is_copy = scheduler not in self.unread
        findings = tuple(
            one
            for one in mark.findings
            if not self._was_watched(one.opened)
            and (one.rule, one.opened) not in ended
            and not (is_copy and record.boots.is_over(one.boot_id))
        )
        if findings:
            shown = record.boots.shown
            boots = {name: one for name, one in mark.boots.items() if name not in shown or one != view.boot_id}
            restore.rebuild(self._engine, node, replace(mark, findings=findings, boots=boots), now)

    def note(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Stores which findings the node's mark has, so that a later start can tell what has changed since."""
        listing, mark = listing_of(node, scheduler), self._our_mark(view)
        if (marked := mark.findings if mark else ()) != listing.marked:
            set_listing(self._engine, node, replace(listing, marked=marked, marked_at=now if marked else 0.0))

    def _our_mark(self, view: NodeView) -> Mark | None:
        mark = view.mark
        return mark if mark and mark.cluster == self._planner.options.cluster and BY_NODE not in mark.boots else None

    def _last_seen(self, scheduler: str, node: Node) -> Listing:
        """A database of the first release has no listings. Its confirmed cordon says which findings were marked."""
        listing, plan = listing_of(node, scheduler), self._planner.plans.get(node.key)
        if listing.marked or not plan or not (confirmed := plan.confirmed.get(scheduler)):
            return listing
        marked = (one for one in acting_findings(node) if one.action is not Action.NONE)
        findings = tuple(restore.to_mark(one) for one in marked if one.opened <= confirmed.since)
        return replace(listing, uid=confirmed.uid, marked=findings, marked_at=confirmed.since)

    def _unknown(self, scheduler: str, node: Node, view: NodeView, mark: Mark, seen: Listing) -> list[MarkedFinding]:
        """The mark's findings that opened while this database was not in use."""
        findings = [*(one.finding for one in node.findings.values()), *node.record.retired]
        findings += [one for former in node.record.former for one in former.findings]
        known = {*node.record.released, *(name for one in findings for name in _names_in_marks(one))}
        known.update((one.rule, one.opened) for one in seen.marked)
        unknown = [one for one in mark.findings if (one.rule, one.opened) not in known]
        plan = self._planner.plans.get(node.key)
        written = plan.written.get(scheduler) if plan else None
        if written is not None and written.rank >= view.action.rank and not seen.marked and not self._is_behind:
            # This may be our own last write, for a finding that has cleared since.
            return []
        return [one for one in unknown if not self._was_watched(one.opened)]

    def _is_lowered(self, scheduler: str, node: Node, view: NodeView, mark: Mark, seen: Listing) -> bool:
        """Whether a controller has lifted our cordon or drain, and left a weaker mark. A person leaves the mark."""
        plan = self._planner.plans.get(node.key)
        if not plan or scheduler not in plan.confirmed or view.stopped_by is not Owner.NOBODY:
            return False
        before, after = (strongest(one.action for one in findings) for findings in (seen.marked, mark.findings))
        return not is_made_again(seen, view) and (view.action is Action.AVOID or after.rank < before.rank)

    def _dropped(self, node: Node, view: NodeView, seen: Listing) -> list[ActiveFinding]:
        """The open findings that were in the node's mark, and are not now."""
        marked = view.mark.findings if view.mark else ()
        if is_made_again(seen, view) or node.in_maintenance or len(marked) >= MAX_MARKED:
            return []
        dropped = {(one.rule, one.opened) for one in seen.marked} - {(one.rule, one.opened) for one in marked}
        return [
            active
            for active in node.findings.values()
            if active.finding.node and not dropped.isdisjoint(_names_in_marks(active.finding))
            if node.reported is None or active.finding.last_seen < self._started
        ]

    def _lifted(self, scheduler: str, node: Node, view: NodeView, seen: Listing) -> list[ActiveFinding]:
        """The findings that a later controller has cleared, if it has returned the node and left nothing behind.

        Marks can also be wiped, as when a scheduler loses its state. So a fault stays open unless something shows more.
        """
        plan = self._planner.plans.get(node.key)
        if not seen.marked or not plan or plan.action is Action.NONE or view.marked or view.called_healthy is False:
            return []
        dropped = self._dropped(node, view, seen)
        if view.called_healthy or self._is_behind:
            return dropped
        return [] if view.powered_down else [one for one in dropped if self._could_have_returned(one, scheduler, view)]

    def _could_have_returned(self, active: ActiveFinding, scheduler: str, view: NodeView) -> bool:
        """Whether the finding has had the time to clear, or a repair and the time to verify that."""
        finding, boots = active.finding, active.nodes[0].record.boots
        if not isinstance(active.rule.clear, str):
            # If its condition is still true, it opens again.
            return self._started - finding.last_seen >= active.rule.clear
        repaired = finding.repaired if (finding.repaired or self._started) < self._started else None
        if view.booted_at and view.booted_at - self._engine.fleet.skew > finding.last_seen:
            repaired = view.booted_at - self._engine.fleet.skew
        elif view.boot_id and boots.shown.get(scheduler, view.boot_id) != view.boot_id:
            repaired = finding.last_seen
        is_due = repaired is not None and self._started - repaired >= self._engine.timing.soak
        return active.rule.clear == "repair" and is_due

    def _close(self, scheduler: str, node: Node, ended: list[ActiveFinding], now: float) -> None:
        for active in ended:
            self._engine.findings.close(active, now, ENDED_SINCE)
        if ended and (plan := self._planner.edit(node.key)):
            plan.confirmed.pop(scheduler, None)
            self._planner.invalidate_writes(node.key)

    def _advance_boots(self, node: Node, mark: Mark, now: float) -> dict[str, str]:
        """The mark's boots came after the stored ones. Returns those of the sources that have spoken since."""
        heard = {*self._planner.options.schedulers.keys() - self.unread, *([] if node.reported is None else [REPORTS])}
        stored = node.record.boots.shown.keys() - heard
        for source in sorted(stored.intersection(mark.boots)):
            self._engine.reboots.see_boot(node, source, mark.boots[source], now)
        return {source: boot_id for source, boot_id in mark.boots.items() if source not in stored}


def _names_in_marks(finding: Finding) -> list[tuple[str, float]]:
    """A mark names a finding by its rule and its opening time. The rule may have been renamed since."""
    return [(rule, finding.opened) for rule in (finding.rule, finding.first_rule) if rule]


def _still_open(node: Node, mark: Mark) -> list[tuple[ActiveFinding, MarkedFinding]]:
    marked = {(one.rule, one.opened, one.subject): one for one in mark.findings}
    found = (
        (one, marked.get((one.rule.name, one.finding.opened, one.finding.subject))) for one in node.findings.values()
    )
    return [(active, one) for active, one in found if one and active.rule.clear == "repair"]


def _as_seen(marked: MarkedFinding, seen: Listing) -> MarkedFinding | None:
    same = (
        one
        for one in seen.marked
        if (one.rule, one.opened, one.subject) == (marked.rule, marked.opened, marked.subject)
    )
    return next(same, None)


def _relapsed(active: ActiveFinding, marked: MarkedFinding, seen: Listing) -> bool:
    """Whether the mark shows the fault again, after a repair that the database has seen no end of."""
    finding, before = active.finding, _as_seen(marked, seen)
    if marked.repaired:
        return False
    known_boots = finding.boot_id, before.boot_id if before else None, *active.nodes[0].record.boots.past
    if marked.boot_id and not any(same_boot(marked.boot_id, known) for known in known_boots):
        return True
    return bool(before and before.repaired and finding.repaired is not None and finding.repaired <= seen.marked_at)


def _repaired(active: ActiveFinding, marked: MarkedFinding, seen: Listing) -> bool:
    """Whether the mark shows a repair that the database has not seen, such as a GPU reset."""
    finding, before = active.finding, _as_seen(marked, seen)
    is_new = before is not None and marked.repaired and not before.repaired
    return is_new and finding.repaired is None and finding.last_seen <= seen.marked_at
