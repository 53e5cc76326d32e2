"""Each node's remediation record, and the history of faults, which follows a GPU from node to node."""

import hashlib

from msgspec.structs import replace

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.moved_gpus import came_from
from healthguard.core.fleet.subjects import ActiveFinding, GpuSubject, Node
from healthguard.core.options import RemediationOptions
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.system_rules import open_system_finding
from healthguard.core.undo import UndoDict, UndoSet
from healthguard.model.records import RecordKind
from healthguard.model.remediation import Attempt, PastFault, Remediation, RemediationLogEntry, Step
from healthguard.model.repairs import Purpose
from healthguard.model.text import one_line

MAX_LOG = 100
MAX_HISTORY = 50
SHARE_TICKET_WITHIN = 3600.0
"""Nodes that get stuck for the same cause share a ticket, if each follows the last within this time."""


class RemediationStore:
    """Keeps the `Remediation` records, and the sets of node keys that go with them. Only this package changes them."""

    def __init__(
        self, engine: RuleEngine, options: RemediationOptions, cluster: str, changes: ChangeSet, now: float
    ) -> None:
        self._engine, self._options, self._cluster, self._changes = engine, options, cluster, changes
        self._started, undo = now, changes.undo
        self._table = changes.table(RecordKind.JOURNEY, Remediation)
        self.records = self._table.view
        """By node key, to read. To change one, use `edit`."""
        self.in_progress = UndoSet[str](undo)
        """The nodes that have gone out and are not back."""
        self.disrupting = UndoSet[str](undo)
        """The nodes that are being evicted or repaired. They count toward `max_disrupting`."""
        self.checking = UndoSet[str](undo)
        """The nodes that are out, or about to be, for scheduled checks."""
        self.waking = UndoSet[str](undo)
        """The nodes whose schedulers are being asked to wake them."""
        self.unstarted = UndoSet[str](undo)
        """The nodes whose running attempt has been ordered, but has not had its `StartRequest`."""
        self.interrupted_checks = UndoSet[str](undo)
        """The nodes whose check was left out of a directive. The agent then stops the check, and sends no outcome."""
        # These two can change at every visit. They are kept here, so that a node that only waits causes no write.
        self.waits_for = UndoDict[str, str](undo)
        self.suspended_at = UndoDict[str, float](undo)
        """When each node was last seen in a pause or maintenance."""
        self.handed_at = UndoDict[str, float](undo)
        """When a directive first named each node's running attempt."""
        self.woken_at = UndoDict[str, float](undo)
        """When each node's scheduler was last asked to wake it."""
        self._latest_tickets = UndoDict[str, tuple[str, float]](undo)
        """By cause: the key of the latest ticket, and when a node last joined it."""
        self._nodes_by_gpu = UndoDict[str, frozenset[str]](undo)
        """By UUID: the nodes whose records have a past fault of that GPU."""
        for key, record in self.records.items():
            if record.step not in (None, Step.BACK):
                self.in_progress.add(key)
                self.offer_again(key)
                if record.running and record.running.held_back:
                    self.unstarted.add(key)
            self._index_gpus(key)

    def edit(self, key: str) -> Remediation:
        """The node's record, to change. It is made if there is none."""
        if key not in self.records:
            self._table[key] = Remediation()
        return self._table[key]

    def log(self, node: Node, text: str, now: float) -> None:
        record, text = self.edit(node.key), one_line(text)
        record.log = [*record.log[1 - MAX_LOG :], RemediationLogEntry(now, text)]
        self._changes.remediation_log.append((node.name, text))

    def is_overdue(self, since: float, timeout: float, now: float) -> bool:
        """A timeout that began before this controller did waits until the nodes have had time to report again."""
        settled = since >= self._started or now >= self._started + self._engine.timing.stale_after
        return now - since >= timeout and settled

    def is_past_probation(self, record: Remediation, now: float) -> bool:
        return record.step is Step.BACK and now - record.since >= self._options.probation

    def open_ticket(self, node: Node, rule: str, cause: str, text: str, now: float) -> None:
        """Opens a system finding outside the node's own incident, because the node's page would hide a ticket."""
        active = open_system_finding(self._engine.findings, rule, node, now, one_line(text), self._cluster)
        key, last_joined = self._latest_tickets.get(cause) or self._stored_ticket(active, cause)
        if key and now - last_joined < SHARE_TICKET_WITHIN and active.finding.opened == now:
            self._engine.findings.store(active, incident=key)
        if active.finding.incident:
            self._latest_tickets[cause] = active.finding.incident, now
        self.log(node, text, now)

    def _stored_ticket(self, new: ActiveFinding, cause: str) -> tuple[str | None, float]:
        """The latest open ticket for this cause from before a restart, and when a node last joined it."""
        alike = []
        for key in self.in_progress & self._engine.fleet.nodes.keys():
            other = self._engine.findings.get(new.rule.name, self._engine.fleet.nodes[key])
            if other and other is not new and cause in (other.rule.name, self.records[key].ticket_cause):
                alike.append((other.finding.incident, other.finding.opened))
        return max(alike, key=lambda one: (one[1], one[0] or ""), default=(None, 0.0))

    # Attempts.

    def add_attempt(
        self,
        node: Node,
        purpose: Purpose,
        name: str,
        now: float,
        gpus: tuple[str, ...] = (),
        scheduler: str | None = None,
    ) -> None:
        record = self.edit(node.key)
        record.attempt_count += 1
        seed = f"{self._cluster} {node.key} {name} {now!r} {record.attempt_count}"
        attempt_id = hashlib.sha256(seed.encode()).hexdigest()[:16]
        record.attempts.append(Attempt(attempt_id, purpose, name, now, gpus, node.record.boots.current(), scheduler))
        self.unstarted.add(node.key)
        self.log(node, f"{purpose} '{name}' ordered", now)

    def offer_again(self, key: str) -> None:
        """Makes the agent's running attempt wait for a new `StartRequest`, after a restart or during a pause.

        This is safe because an agent runs each id at most once. A scheduler does not, so it is never asked twice.
        """
        if (attempt := self.records[key].running) and not attempt.scheduler:
            self.unstarted.add(key)
            if attempt.purpose is Purpose.CHECK:
                self.interrupted_checks.add(key)

    def finish_attempt(self, node: Node, ok: bool, note: str, now: float) -> None:
        attempt = self.edit(node.key).attempts[-1]
        attempt.ok, attempt.note = ok, one_line(note)
        outcome = ("passed" if attempt.purpose is Purpose.CHECK else "done") if ok else "failed"
        self._attempt_ended(node, f"{attempt.purpose} '{attempt.name}' {outcome}{': ' if note else ''}{note}", now)

    def forget_attempt(self, node: Node, why: str, now: float) -> None:
        """Removes the running attempt, so that it is ordered again with a new id."""
        attempt = self.edit(node.key).attempts.pop()
        self._attempt_ended(node, f"{attempt.purpose} '{attempt.name}' {why}", now)

    def _attempt_ended(self, node: Node, text: str, now: float) -> None:
        self.unstarted.discard(node.key)
        self.interrupted_checks.discard(node.key)
        self.handed_at.pop(node.key, None)
        self.log(node, text, now)

    # The history of faults.

    def add_past_fault(self, node: Node, cured: list[ActiveFinding], now: float) -> None:
        """Remembers the faults that a repair has just cured, except those of a GPU that has been replaced."""
        if not (faults := [active for active in cured if not _was_replaced(node, active)]):
            return
        record = self.edit(node.key)
        rules = sorted({active.rule.name for active in faults})
        gpus = {active.subject.record.identity.uuid for active in faults if isinstance(active.subject, GpuSubject)}
        repairs = [attempt.name for attempt in record.attempts if attempt.purpose is Purpose.REPAIR and attempt.ok]
        past_fault = PastFault(now, rules, sorted(filter(None, gpus)), repairs[-1] if repairs else None)
        record.past_faults = [*record.past_faults[1 - MAX_HISTORY :], past_fault]
        self._index_gpus(node.key)

    def _index_gpus(self, key: str) -> None:
        for uuid in {uuid for past_fault in self.records[key].past_faults for uuid in past_fault.gpus}:
            self._nodes_by_gpu[uuid] = self._nodes_by_gpu.get(uuid, frozenset()) | {key}

    def past_faults(self, node: Node, now: float) -> list[PastFault]:
        """The recent faults of the node itself, and of its present GPUs in any node. The oldest is first."""
        keys = {node.key}.union(*(self._nodes_by_gpu.get(uuid, ()) for uuid in node.by_uuid))
        found = [
            one
            for key in sorted(keys)
            if key in self.records
            for one in self.records[key].past_faults
            if now - one.time < self._options.remember and self._counts_for(node, key, one)
        ]
        return sorted(found, key=lambda one: one.time)

    def _counts_for(self, node: Node, key: str, fault: PastFault) -> bool:
        """`key` is that of the node in which the fault was."""
        gpus = [node.by_uuid[uuid] for uuid in fault.gpus if uuid in node.by_uuid]
        if key == node.key:
            return bool(gpus) or not fault.gpus
        return any(came_from(self._engine.fleet.nodes.get(key), gpu, fault.time) for gpu in gpus)

    def forget_old_nodes(self, now: float) -> None:
        """Deletes the record of a node that is gone, once the history of its GPUs no longer counts."""
        gone = self.records.keys() - self._engine.fleet.nodes.keys()
        if not (old := [key for key in gone if now - self.records[key].since >= self._options.remember]):
            return
        for key in old:
            self._delete(key)
        self._nodes_by_gpu.clear()
        for key in self.records:
            self._index_gpus(key)

    def set_aside(self, key: str, under: str) -> None:
        """Moves a record to a key that no node has, because its machine has left the node."""
        self._table[under] = replace(self.records[key], step=None, evicting_since=None)
        self._delete(key)
        self._index_gpus(under)

    def _delete(self, key: str) -> None:
        del self._table[key]
        for keys in (self.in_progress, self.disrupting, self.waking, self.unstarted, self.interrupted_checks):
            keys.discard(key)
        self.checking.discard(key)
        for by_key in (self.waits_for, self.suspended_at, self.handed_at, self.woken_at):
            by_key.pop(key, None)


def gpu_replaced_since(node: Node, time: float) -> bool:
    return any(replacement.time > time for replacement in node.record.replacements)


def _was_replaced(node: Node, active: ActiveFinding) -> bool:
    """A finding's evidence keeps the identity of the GPU that failed, even after another GPU has taken its place."""
    if not isinstance(active.subject, GpuSubject):
        return gpu_replaced_since(node, active.finding.last_seen)
    at_fault = active.finding.evidence.gpu
    return bool(at_fault and at_fault.uuid and at_fault.uuid != active.subject.record.identity.uuid)
