"""Keeps a machine's remediation while its node is away, and takes it along when the machine gets another name."""

from collections.abc import Mapping

from msgspec.structs import replace

from healthguard.core.fleet.subjects import Node
from healthguard.core.planner.planner import Planner
from healthguard.core.remediation import eviction
from healthguard.core.remediation.context import NodeContext, Wait
from healthguard.core.remediation.drains import DrainTracker
from healthguard.core.remediation.store import MAX_HISTORY, RemediationStore
from healthguard.model.findings import STALLED
from healthguard.model.repairs import Purpose


def is_away(context: NodeContext) -> bool:
    """Whether the node has left its schedulers while it was out. It has not returned to service."""
    record = context.node.record
    return record.removed is not None and any(finding.action.out for finding in record.retired)


def wait_for_return(context: NodeContext) -> Wait:
    """The node keeps its step and its attempts. The step's timeout starts again when it is back."""
    key = context.node.key
    eviction.stop(context)
    context.drains.stop_asking(key)
    context.store.suspended_at[key] = context.now
    context.store.offer_again(key)
    return Wait("a scheduler to list it again")


class RepairHistory:
    """What `NodeSync` may do with the remediation records."""

    def __init__(self, store: RemediationStore, drains: DrainTracker, planner: Planner, remember: float) -> None:
        self.remember = remember
        self._store, self._drains, self._planner = store, drains, planner

    def has_past(self, key: str) -> bool:
        return key in self._store.records and bool(self._store.records[key].past_faults)

    def move(self, key: str, to: str) -> None:
        """Sets a record aside under a key that no node has. Its faults still count for their GPUs."""
        if key in self._store.records:
            self._drains.stop_asking(key)
            self._store.set_aside(key, to)
            self._planner.pin(key, False)
            self._planner.write_status.set_deeds(key, "", False)

    def copy(self, key: str, to: str, findings: Mapping[str, str]) -> None:
        """Gives a node the attempts for the findings that it has inherited. `findings` has the new id for each old."""
        source = self._store.records.get(key)
        if source is None or to in self._store.in_progress:
            return
        if not (faults := [findings[old] for old in source.faults if old in findings]):
            return
        record = self._store.edit(to)
        record.earlier_attempts = (record.earlier_attempts + record.attempts)[-MAX_HISTORY:]
        repairs = (attempt for attempt in source.attempts if attempt.purpose is Purpose.REPAIR)
        record.attempts = [
            replace(one, ok=False, note="the node was removed before it gave an outcome")
            if one.ok is None
            else replace(one)
            for one in repairs
        ]
        record.faults, record.checks_only, record.checks_from = faults, False, len(record.attempts)
        record.relapses, record.step_to_skip = source.relapses, source.step_to_skip
        record.attempts_unknown = source.attempts_unknown

    def open_ticket(self, node: Node, cause: str, text: str, now: float) -> None:
        """Tells people that the node needs them. The ticket ends when the node moves on."""
        self._store.edit(node.key).ticket_cause = cause
        self._store.open_ticket(node, STALLED, cause, text, now)

    def forget_attempts(self) -> None:
        """The database is older than the marks, so more may have been tried than its records say."""
        for key in self._store.in_progress:
            self._store.edit(key).attempts_unknown = True
