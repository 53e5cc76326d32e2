"""Ends a node's work for the findings that ask for it, within a deadline."""

from healthguard.core.fleet.subjects import ActiveFinding, GpuSlot, Node
from healthguard.core.options import RemediationOptions
from healthguard.core.remediation.drains import DrainTracker, in_words
from healthguard.core.remediation.reasons import reasons_of
from healthguard.core.remediation.store import RemediationStore
from healthguard.model.drains import SickGpu
from healthguard.model.durations import format_duration
from healthguard.model.findings import Action

MAX_ROUNDS = 3
"""Work that ignores our marks would come back for ever."""


def evicting_cases(node: Node) -> list[ActiveFinding]:
    return [
        active
        for active in reasons_of(node)
        if active.finding.action is Action.EVICT and active.finding.repaired is None
    ]


class Eviction:
    def __init__(self, records: RemediationStore, drains: DrainTracker, options: RemediationOptions) -> None:
        self._records, self._drains, self._options = records, drains, options

    def is_due(self, node: Node, now: float) -> bool:
        """Whether one is under way, or a finding or some work has come since the last."""
        remediation, cases = self._records.of(node), evicting_cases(node)
        if not cases or not node.record.schedulers:
            return False
        if any(active.finding.id not in remediation.evicted_for for active in cases):
            remediation.evictions = 0
            return True
        if remediation.evicting is not None:
            return True
        occupancy = self._drains.ask(node, now)
        new = tuple(name for name in occupancy.work if name not in remediation.spared)
        if new and remediation.evictions >= MAX_ROUNDS:
            self._records.ticket(node, "returning work", f"work keeps landing on it: {in_words(occupancy, new)}", now)
            return False
        return bool(new)

    def go_on(self, node: Node, now: float) -> str | None:
        """Returns what it waits for, or None once it is over."""
        remediation, cases = self._records.of(node), evicting_cases(node)
        if remediation.evicting is None:
            remediation.evicting = now
            self._records.note(node, "eviction ordered", now)
        occupancy = self._drains.ask(node, now, evict=True, only=_only(cases))
        waits_for = in_words(occupancy, occupancy.to_end)
        if not occupancy.to_end and not occupancy.error:
            self._records.note(node, "eviction done", now)
        elif self._records.overdue(remediation.evicting, self._options.evict_deadline, now):
            text = (
                f"the eviction gave up after {format_duration(self._options.evict_deadline)}, waiting for {waits_for}"
            )
            self._records.withdraw_ticket(node, now)
            self._records.ticket(node, "blocked eviction" if occupancy.blocked else "slow eviction", text, now)
        else:
            return waits_for
        remediation.evicted_for, remediation.spared = [active.finding.id for active in cases], list(occupancy.work)
        remediation.evictions += 1
        self.stop(node)
        return None

    def stop(self, node: Node) -> None:
        remediation = self._records.of(node)
        if remediation.evicting is not None:
            remediation.evicting = None
            self._records.unsaved.add(node.key)
            self._drains.drop(node.key)


def _only(cases: list[ActiveFinding]) -> tuple[SickGpu, ...]:
    """The GPUs to which an eviction is limited, if every finding that asks for it limits it."""
    gpus = [active.subject for active in cases if active.rule.gpu_only and isinstance(active.subject, GpuSlot)]
    if len(gpus) < len(cases):
        return ()
    return tuple(SickGpu(gpu.record.identity, gpu.record.minor, _named(gpu)) for gpu in dict.fromkeys(gpus))


def _named(gpu: GpuSlot) -> tuple[str, ...] | None:
    """Only telemetry's word: a scheduler knows its own, and an eviction must not rest on an index that was assumed."""
    jobs = None if gpu.jobs is None else gpu.reported
    return None if jobs is None else tuple(dict.fromkeys(job.pod or job.id for job in jobs))
