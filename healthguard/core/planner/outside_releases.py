"""Decides whether someone who removes our cordon or drain has released the node.

No scheduler says who removed a mark. So a removal is judged by what it goes with, such as a reboot or a driver install,
and then by the setting `outside_release`. After a removal that is no release, the planner puts the mark back.
"""

from enum import StrEnum

from msgspec.structs import replace

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.options import OutsideRelease
from healthguard.core.planner.node_plan import LastView, NodePlan, RefusedRemoval
from healthguard.core.planner.planner import Planner
from healthguard.core.planner.reboot_window import RebootWindow
from healthguard.core.planner.self_drains import RELEASED, SAME_ACTION, LiftedDrain, SelfDrainAdopter
from healthguard.core.planner.stale_writes import StaleWriteDetector
from healthguard.core.planner.writes import MAX_MARKED, confirm
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import UndoList, UndoLog
from healthguard.model.commands import AuditEntry, Command
from healthguard.model.findings import HOLD, SCHEDULED_CHECK, UNREADABLE_MARK, Action
from healthguard.model.scheduling import NodeView, Owner, Wording
from healthguard.model.text import one_line, utc

WAS_RELEASED = " was released from outside: "
"""What follows the node's name in a sentence of `Planner.released`."""
NOT_REPAIRED = "the fault was not repaired"
INSIST_WITHIN = 600.0
ALWAYS_AUDITED = 5
AUDIT_EVERY = 3600.0
"""After `ALWAYS_AUDITED` refusals, a node gets one entry in this time, so that a tool cannot fill the log."""


class _Cause(StrEnum):
    """What a removal goes with, as far as the core itself sees. Schedulers name more, in `NodeView.automation`."""

    REBOOT = "a reboot"
    POWER = "a power-down or a wake"
    NEW_OBJECT = "a node that was created again"
    MAINTENANCE = "maintenance"


class _Doubt(StrEnum):
    """Why a removal is no release, although no work is known to go with it."""

    REBOOTED = "the first removal after a reboot is no release"
    WIPED = "our note went with it, as when the scheduler loses its state"
    REPLACED = "another cordon or drain had replaced ours, and lifting that is no release"


class OutsideReleases:
    """Owns the fields `last_views` and `refused` of the node plans. `NodeSync` gives it each node view."""

    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        self_drains: SelfDrainAdopter,
        stale_writes: StaleWriteDetector,
        undo: UndoLog,
    ) -> None:
        self._engine, self._planner, self._self_drains, self._stale_writes = engine, planner, self_drains, stale_writes
        self._setting, self._window = planner.options.outside_release, RebootWindow(engine, undo)
        self._losing_marks = planner.options.schedulers_that(lambda can: can.can_lose_marks)
        self.entries = UndoList[AuditEntry](undo)
        """For the audit log, which takes them at each decision and gives them their ids."""

    def take(self, scheduler: str, node: Node, view: NodeView, now: float) -> None:
        """Judges the removal of our cordon or drain, or of a drain that we were adopting, if the view shows one."""
        self.notice_reboot(node, now)
        if lifted := self._self_drains.take_lifted(node):
            self._self_drain_lifted(scheduler, node, view, lifted, now)
        if (plan := self._planner.edit(node.key)) is None:
            return
        before = plan.last_views.get(scheduler, LastView())
        was_ours = before.cordoned or before.replaced or scheduler in plan.confirmed
        prefix = plan.adopting.get(scheduler)
        if prefix and not (view.stopped_by is Owner.OTHERS and (view.reason or "").startswith(prefix)):
            del plan.adopting[scheduler]
            if view.stopped_by is Owner.NOBODY:
                self._judge(
                    scheduler, node, view, [one for one in node.findings.values() if one.rule.name != HOLD], now
                )
        elif scheduler in plan.confirmed and view.stopped_by is not Owner.US:
            self._cordon_gone(scheduler, node, view, plan, now)
        elif (before.cordoned or before.tainted) and view.stopped_by is Owner.NOBODY and not lifted:
            self._unconfirmed_mark_gone(scheduler, node, view, plan, now)
        elif before.replaced and view.stopped_by is Owner.NOBODY and not lifted:
            self._their_stop_gone(scheduler, node, view, plan, now)
        self._remember(scheduler, node, view, plan, was_ours, now)

    def decides(self, node: Node) -> bool:
        """Whether a cordon or drain that is gone from this node has yet to be judged here, or to be put back."""
        plan = self._planner.plans.get(node.key)
        return plan is not None and (bool(plan.confirmed) or (plan.refused is not None and not plan.refused.put_back))

    # The kinds of removal.

    def _cordon_gone(self, scheduler: str, node: Node, view: NodeView, plan: NodePlan, now: float) -> None:
        confirmed = plan.confirmed.pop(scheduler)
        self._planner.invalidate_writes(node.key)
        if view.stopped_by is Owner.OTHERS or self._stale_writes.lifted_late(scheduler, node.key, view, now):
            return
        # Another controller, whose mark we cannot read, has returned its node. We must not take it out again.
        cleaned_up = not view.marked and [one.rule.name for one in _wanting_out(node)] == [UNREADABLE_MARK]
        cause: str | None = None if cleaned_up or confirmed.same_boot(view, node) else _Doubt.REBOOTED
        cause = _Doubt.WIPED if not cleaned_up and self._was_wiped(scheduler, view, plan) else cause
        cause = _Cause.NEW_OBJECT if confirmed.uid != view.uid else cause
        self._judge(scheduler, node, view, _not_in_mark(node, view), now, cause, insists=cleaned_up)

    def _was_wiped(self, scheduler: str, view: NodeView, plan: NodePlan) -> bool:
        """A person who resumes a node leaves our note on it. So if that went too, the scheduler may have lost both."""
        had_mark = not plan.last_views.get(scheduler, LastView()).bare
        return had_mark and not view.marked and scheduler in self._losing_marks

    def _self_drain_lifted(self, scheduler: str, node: Node, view: NodeView, lifted: LiftedDrain, now: float) -> None:
        self._planner.plan_for(node.key, now).confirmed.pop(scheduler, None)
        unseen = [active for active in node.findings.values() if active not in lifted.seen]
        if lifted.was_released:
            self._self_drains.release(node, now, unseen)
        cause = _Doubt.REBOOTED if lifted.rebooted else None
        if lifted.was_released or self._judge(scheduler, node, view, unseen, now, cause):
            self._self_drains.remove_mark_later(scheduler, node)
        else:
            self._planner.found_mark(node.key, scheduler, view.action, now, within_limit=True)

    def _unconfirmed_mark_gone(self, scheduler: str, node: Node, view: NodeView, plan: NodePlan, now: float) -> None:
        """These removals are never a release. Our own writes are not among them, as they also remove the mark."""
        if not plan.action.out or view.mark is None or view.action is Action.AVOID:
            return
        if plan.last_views[scheduler].cordoned:
            if self._goes_with(scheduler, node, view, plan):
                self._judge(scheduler, node, view, [], now)
        # The taints of single GPUs also lapse when a device is renamed.
        elif view.action is Action.NONE and not any(active.rule.gpu_only for active in _wanting_out(node)):
            self._refuse(scheduler, node, "removing a taint is no release", now, how="run", mark="taint")

    def _their_stop_gone(self, scheduler: str, node: Node, view: NodeView, plan: NodePlan, now: float) -> None:
        """Whoever lifts it expects the node to return, and may never have seen our reason."""
        if plan.action.out and not (plan.action is Action.TAINT and view.action.out):
            self._judge(scheduler, node, view, [], now, _Doubt.REPLACED)

    def _remember(self, scheduler: str, node: Node, view: NodeView, plan: NodePlan, was_ours: bool, now: float) -> None:
        last = LastView(
            cordoned=view.stopped_by is Owner.US,
            tainted=view.action is Action.TAINT,
            automation=_automation(view),
            last_automation=view.last_automation,
            bare=view.stopped_by is Owner.US and view.mark is None,
            replaced=was_ours and view.stopped_by is Owner.OTHERS and plan.action.out,
        )
        if last == LastView():
            plan.last_views.pop(scheduler, None)
        else:
            plan.last_views[scheduler] = last
        if plan.refused and plan.refused.scheduler == scheduler and view.action.out and view.mark:
            shown = view.stopped_by is not Owner.NOBODY or plan.action is Action.TAINT
            plan.refused = replace(plan.refused, put_back=plan.refused.put_back or shown)
        # A mark that cannot be read gets no write, so no write confirms it.
        if view.unreadable and view.stopped_by is Owner.US and not node.in_maintenance:
            plan.confirmed.setdefault(scheduler, confirm(node, view, now))

    # The judgement.

    def _judge(
        self,
        scheduler: str,
        node: Node,
        view: NodeView,
        unseen: list[ActiveFinding],
        now: float,
        cause: str | None = None,
        insists: bool = False,
    ) -> bool:
        """Releases the node, or has the mark put back. Returns whether it has released the node."""
        self._planner.invalidate_writes(node.key)
        plan = self._planner.plan_for(node.key, now)
        if cause := self._goes_with(scheduler, node, view, plan) or cause:
            why = cause if isinstance(cause, _Doubt) else f"its removal went with {cause}"
            self._refuse(scheduler, node, why, now, how=self._how_after(cause))
        elif insists or self._setting is OutsideRelease.FIRST or self._is_second(scheduler, plan.refused, now):
            self._release(scheduler, node, unseen, now)
            return True
        elif self._setting is OutsideRelease.NEVER:
            self._refuse(scheduler, node, "outside_release is never", now, how="run")
        else:
            how = f"remove it again within 10 minutes (by {utc(now + INSIST_WITHIN, '%H:%M')} UTC), or run"
            self._refuse(scheduler, node, "one removal is no release", now, how=how, counts=True)
        return False

    def _goes_with(self, scheduler: str, node: Node, view: NodeView, plan: NodePlan) -> str | None:
        """The work that explains the removal without a person. It may have ended between the last two views."""
        if node.in_maintenance:
            return _Cause.MAINTENANCE
        before = plan.last_views.get(scheduler, LastView())
        running = (*map(_automation, self._planner.views[node.key].values()), before.automation)
        has_run = view.last_automation if view.last_automation != before.last_automation else None
        return next(filter(None, (*running, has_run)), None)

    def _is_second(self, scheduler: str, first: RefusedRemoval | None, now: float) -> bool:
        if self._setting is not OutsideRelease.SECOND or not first or not first.put_back:
            return False
        # One script can remove both marks, and a scheduler that is polled shows that later than the other.
        other_action = scheduler == first.scheduler or now - first.time > self._engine.timing.interval + SAME_ACTION
        return scheduler in first.counts_in and other_action and now - first.time <= INSIST_WITHIN

    def _how_after(self, cause: str) -> str:
        """How to insist. A power-down or a tool's work may last, and no removal counts until it has ended."""
        ends_soon = cause in (*_Doubt, _Cause.REBOOT, _Cause.NEW_OBJECT, _Cause.MAINTENANCE)
        if self._setting is OutsideRelease.NEVER or not ends_soon:
            return "run"
        return f"remove it {'again' if self._setting is OutsideRelease.FIRST else 'twice more'}, or run"

    def _refuse(
        self, scheduler: str, node: Node, why: str, now: float, *, how: str, counts: bool = False, mark: str = ""
    ) -> None:
        planner = self._planner
        if planner.passive(node) or not _wanting_out(node):
            return
        plan = planner.plan_for(node.key, now)
        times, audited = (plan.refused.times + 1, plan.refused.audited) if plan.refused else (1, now)
        if times <= ALWAYS_AUDITED or now - audited >= AUDIT_EVERY:
            audited, again = now, f" ({times} removals so far)" if times > 1 else ""
            self._audit(Command.PUT_BACK, scheduler, node, f"{self._removed(scheduler, mark)}, but {why}{again}", now)
        # A scheduler that could not be read may have lost its mark in the same action.
        watched = [one for one in plan.confirmed if one not in self._engine.fleet.stale_schedulers]
        notice = f"Put back: {why}. To insist, {how}: healthguard release {node.name}"
        plan.refused = RefusedRemoval(now, scheduler, notice, times, audited, [scheduler, *watched] if counts else [])
        planner.invalidate_writes(node.key)
        if not node.in_maintenance:
            planner.outcome_changed(node.key)

    def _release(self, scheduler: str, node: Node, unseen: list[ActiveFinding], now: float) -> None:
        seen = [active for active in _wanting_out(node) if active not in unseen]
        what = f"{self._removed(scheduler)}; {_state_of(seen, node)}"
        self.release(node, unseen, now, f"{RELEASED} from outside: {what}")
        self._planner.plan_for(node.key, now).refused = None
        if seen:
            self._planner.plan_for(node.key, now).released = f"It{WAS_RELEASED}{what}"
            self._audit(Command.RELEASE, scheduler, node, what, now)
            self._planner.released[node.key] = f"{node.name}{WAS_RELEASED}{what}."
        if _wanting_out(node):
            self._refuse(scheduler, node, "a newer fault keeps it out", now, how="run")

    def release(self, node: Node, unseen: list[ActiveFinding], now: float, because: str = RELEASED) -> None:
        """Releases the node, without a judgement. A replay calls this for each release that was recorded."""
        self._window.open(node, [active for active in node.findings.values() if active not in unseen], now)
        self._self_drains.release(node, now, unseen, because)

    def notice_reboot(self, node: Node, now: float) -> None:
        """Takes a release back if it turns out that the node was rebooting. Call it when a boot may have been seen."""
        if self._window.take_back(node, now):
            scheduler = next(iter(node.record.schedulers), "")
            self._refuse(scheduler, node, "its removal went with a reboot", now, how=self._how_after(_Cause.REBOOT))

    def confirm_release(self, node: Node) -> None:
        """A person has run `release`, so no reboot takes an earlier release back."""
        self._window.close(node)

    def _removed(self, scheduler: str, mark: str = "") -> str:
        mark = mark or self._planner.options.wording.get(scheduler, Wording()).stop
        return f"our {mark} was removed in {scheduler}"

    def _audit(self, command: Command, scheduler: str, node: Node, why: str, now: float) -> None:
        who, why = f"someone in {scheduler}", one_line(why, 300)
        self.entries.append(AuditEntry(id=0, time=now, command=command, who=who, why=why, nodes=node.name))


def _automation(view: NodeView) -> str | None:
    return _Cause.POWER.value if view.powered_down else view.automation


def _wanting_out(node: Node) -> list[ActiveFinding]:
    return [
        active
        for active in node.findings.values()
        if active.finding.action.out and not active.finding.dry_run and active.finding.rests_until is None
    ]


def _state_of(released: list[ActiveFinding], node: Node) -> str:
    """What people must know about a node that goes back into service with these findings."""
    faults = [active.finding for active in released if active.rule.name not in (HOLD, SCHEDULED_CHECK)]
    if unrepaired := sorted({finding.rule for finding in faults if finding.repaired is None}):
        state = f"{NOT_REPAIRED} ({', '.join(unrepaired)})"
    else:
        state = "the repair was not verified" if faults else "no fault was known"
    lacks_gpu = any(gpu.record.missing is not None for gpu in node.gpus)
    return state + (", and a missing GPU is no longer expected" if lacks_gpu else "")


def _not_in_mark(node: Node, view: NodeView) -> list[ActiveFinding]:
    """The findings that want the node out and are not in its mark. They may have opened after the person acted."""
    if view.mark is None or len(view.mark.findings) >= MAX_MARKED:
        return []
    marked = {(finding.rule, finding.opened) for finding in view.mark.findings}
    wanting_out = (active for active in node.findings.values() if active.finding.action.out)
    return [active for active in wanting_out if (active.finding.rule, active.finding.opened) not in marked]
