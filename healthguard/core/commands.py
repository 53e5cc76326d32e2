"""Carries out what operators ask, ends silences and maintenance on time, and keeps the audit log.

A request is checked whole before anything changes.
"""

import heapq
import math
from collections.abc import Collection, Mapping

import msgspec

from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.planner.node_plan import Mode
from healthguard.core.planner.node_sync import NodeSync
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation.manager import RemediationManager
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.system_rules import HOLD, open_system_finding
from healthguard.model.commands import AuditEntry, Command, CommandEffect, CommandRequest, Override
from healthguard.model.errors import UserError
from healthguard.model.hosts import expand, fold
from healthguard.model.scheduling import Owner
from healthguard.model.text import one_line
from healthguard.model.timing import EPSILON

MAX_ENTRIES = 10_000
MAX_SECONDS = 366 * 86_400.0
PAUSE = "pause"
"""The key of the pause among the stored records. The others are entries of the log."""

_TAKES = {
    Command.HOLD: {"nodes"},
    Command.RELEASE: {"nodes"},
    Command.SILENCE: {"nodes", "seconds"},
    Command.MAINTENANCE: {"nodes", "seconds"},
    Command.ADOPT: {"reason_prefix"},
}


class OperatorCommands:
    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        node_sync: NodeSync,
        incidents: IncidentManager,
        lifecycle: RemediationManager,
        slurms: Collection[str],
    ) -> None:
        self._engine, self._planner, self._node_sync, self._incidents = engine, planner, node_sync, incidents
        self._fleet, self._remediation, self._slurms = engine.fleet, lifecycle, slurms
        self.kept: dict[str, AuditEntry | Override] = {}
        self.unsaved: set[str] = set()
        self._latest = 0
        self._ends = sorted(
            (override.until, key)
            for key, node in self._fleet.nodes.items()
            for override in (node.record.silence, node.record.maintenance)
            if override and override.until
        )

    def restore(self, records: Mapping[str, bytes]) -> None:
        for key, record in records.items():
            self.kept[key] = msgspec.json.decode(record, type=Override if key == PAUSE else AuditEntry)
        self._latest = max((entry.id for entry in self.log), default=0)
        self._planner.paused = self._incidents.paused = PAUSE in self.kept

    @property
    def pause(self) -> Override | None:
        override = self.kept.get(PAUSE)
        return override if isinstance(override, Override) else None

    @property
    def log(self) -> list[AuditEntry]:
        """The latest first."""
        return sorted((one for one in self.kept.values() if isinstance(one, AuditEntry)), key=lambda entry: -entry.id)

    def perform(self, command: Command, request: CommandRequest, who: str, now: float) -> tuple[AuditEntry, list[Node]]:
        """Raises UserError, having changed nothing."""
        _check(command, request)
        prefix = request.reason_prefix
        drains = self._drains(prefix) if prefix is not None else {}
        nodes = list(drains) if request.nodes is None else self._find(request.nodes)
        until = now + request.seconds if request.seconds is not None else None
        override = Override(one_line(who, 64) or "unknown", one_line(request.reason, 300), now, until)
        if command in (Command.PAUSE, Command.UNPAUSE):
            self._set_pause(override if command is Command.PAUSE else None)
        for node in nodes:
            if command is Command.HOLD:
                self._hold(node, override, f"held {override.by}")
            elif command is Command.RELEASE:
                self._release(node, override)
            elif command is Command.ADOPT and prefix and not self._planner.passive(node):
                scheduler, reason = drains[node]
                self._hold(node, override, f"{reason} (adopted {override.by})")
                self._planner.adopt(node.key, scheduler, prefix, now)
            elif until is not None:
                self._set_spell(command, node, override if until > now else None, now)
        self._latest += 1
        entry = self.kept[str(self._latest)] = AuditEntry(
            id=self._latest,
            time=now,
            command=command,
            who=override.who,
            why=override.why,
            nodes=one_line(fold(node.name for node in nodes), 4000),
            until=until,
            reason_prefix=prefix and one_line(prefix),
        )
        self.unsaved.add(str(entry.id))
        if self.kept.pop(oldest := str(entry.id - MAX_ENTRIES), None):
            self.unsaved.add(oldest)
        return entry, nodes

    def trace(self, entry: AuditEntry, token: str | None, address: str) -> AuditEntry:
        """Adds where a command came from."""
        entry = self.kept[str(entry.id)] = msgspec.structs.replace(entry, token=token, address=address)
        self.unsaved.add(str(entry.id))
        return entry

    def _find(self, hostlist: str) -> list[Node]:
        try:
            found = {name: self._fleet.find(name) for name in expand(hostlist)}
        except ValueError as error:
            raise UserError(str(error)) from None
        if unknown := [name for name, node in found.items() if node is None or not node.present]:
            raise UserError(f"no node is called {one_line(fold(unknown), 300)}, so nothing was changed")
        if not found:
            raise UserError(f"the hostlist '{hostlist}' names no host")
        return list(dict.fromkeys(node for node in found.values() if node))

    def _drains(self, prefix: str) -> dict[Node, tuple[str, str]]:
        """The scheduler and reason of each drain of someone else's that the prefix fits."""
        if not prefix.strip():
            raise UserError("the reason prefix is empty, and would fit every drain in the cluster")
        if (mode := self._planner.options.mode) is not Mode.ENFORCE:
            raise UserError(f"adopting a drain rewrites its reason, and in mode {mode} nothing is written to Slurm")
        if not self._slurms:
            raise UserError("only Slurm drains can be adopted, and no Slurm is configured")
        if unread := self._fleet.stale_schedulers.intersection(self._slurms):
            raise UserError(f"{min(unread)} cannot be read just now, so its drains are not known")
        return {
            self._fleet.nodes[key]: (scheduler, view.reason)
            for key, views in sorted(self._planner.views.items())
            for scheduler, view in views.items()
            if scheduler in self._slurms and view.stopped_by is Owner.OTHERS
            if view.reason and view.reason.startswith(prefix)
        }

    def _hold(self, node: Node, override: Override, summary: str) -> None:
        active = open_system_finding(self._engine.findings, HOLD, node, override.since)
        active.finding.summary = one_line(summary)
        self._engine.findings.update(active)
        node.record.hold = override
        self._fleet.unsaved.add(node.key)

    def _release(self, node: Node, override: Override) -> None:
        now, cases = override.since, list(node.findings.values())
        true = {active for active in cases if self._is_true(active, now)}
        self._node_sync.self_drains.release(node, now, [])
        for active in cases:
            if active.finding.cleared is None and active not in true:
                self._engine.findings.close(active, now, "")
            if active.finding.cleared is not None:
                active.finding.cleared_because = f"the node was released {override.by}"
        node.record.hold = None
        if released := [(active.rule.name, active.finding.opened) for active in cases if active.finding.action.out]:
            node.record.released = released
        self._planner.invalidate_writes(node.key)

    def _is_true(self, active: ActiveFinding, now: float) -> bool:
        if active.rule.events or not active.rule.when:
            return False
        verdict, _ = self._fleet.conditions[active.subject.scope].look(active.rule.when, active.subject.row, now)
        return bool(verdict.true[0])

    def _set_pause(self, override: Override | None) -> None:
        self.kept.pop(PAUSE, None)
        if override:
            self.kept[PAUSE] = override
        self.unsaved.add(PAUSE)
        self._incidents.paused = override is not None
        for key in self._planner.set_paused(override is not None):
            self._incidents.revise(key)

    def _set_spell(self, command: Command, node: Node, override: Override | None, now: float) -> None:
        self._fleet.unsaved.add(node.key)
        if override and override.until:
            heapq.heappush(self._ends, (override.until, node.key))
        if command is Command.MAINTENANCE:
            self._node_sync.set_maintenance(node, override, now)
            return
        node.record.silence = override
        for active in node.findings.values() if override is None else ():
            self._engine.findings.update(active)

    def next_deadline(self) -> float:
        return self._ends[0][0] if self._ends else math.inf

    def advance(self, now: float) -> None:
        while self.next_deadline() <= now + EPSILON:
            until, key = heapq.heappop(self._ends)
            if node := self._fleet.nodes.get(key):
                for command, override in (
                    (Command.SILENCE, node.record.silence),
                    (Command.MAINTENANCE, node.record.maintenance),
                ):
                    if override and override.until == until:
                        self._set_spell(command, node, None, now)

    def effect(self, command: Command, node: Node) -> CommandEffect:
        """What came of a request for one node. Ask after the next decision."""
        planner = self._planner
        if command is Command.SILENCE:
            words = ["silenced" if node.record.silence else "not silenced"]
        elif command is Command.MAINTENANCE:
            words = [f"in {planner.halted(node)}" if node.in_maintenance else "not in maintenance"]
        elif command is Command.RELEASE:
            words = ["released", *self._left_after_release(node)]
        elif command is Command.ADOPT and planner.passive(node):
            words = [f"not adopted: {planner.passive(node)}"]
        else:
            words = ["held" if command is Command.HOLD else "adopted", planner.describe(node)]
        return CommandEffect(node.name, node.key in planner.out and not planner.passive(node), "; ".join(words))

    def _left_after_release(self, node: Node) -> list[str]:
        planner, words = self._planner, []
        if resting := sorted({active.rule.name for active in node.findings.values() if active.finding.rests_until}):
            words.append(f"still true, and acts again after release_rest: {', '.join(resting)}")
        for scheduler, view in planner.views.get(node.key, {}).items():
            if view.stopped_by is Owner.OTHERS:
                reason = f" ({one_line(view.reason, 100)})" if view.reason else ""
                words.append(f"someone else's cordon or drain in {scheduler} stays{reason}")
        if attempt := self._remediation.outstanding(node):
            drained = f", and {attempt.scheduler} keeps it drained until then" if attempt.scheduler else ""
            words.append(f"the repair '{attempt.name}' was already ordered, so it may still run{drained}")
        plan = planner.plans.get(node.key)
        if plan and plan.written and (node.in_maintenance or planner.passive(node)):
            words.append(planner.describe(node))
        return words


def _check(command: Command, request: CommandRequest) -> None:
    for name in ("nodes", "seconds", "reason_prefix"):
        needed = name in _TAKES.get(command, ())
        if needed == (getattr(request, name) is None):
            raise UserError(f"{command} {'needs' if needed else 'takes no'} '{name}'")
    if request.seconds is not None and not 0 <= request.seconds <= MAX_SECONDS:
        raise UserError(f"{command} lasts from 0 seconds, which ends it, to 366 days")
