"""Decides what it means when a report shows another UUID in a known GPU's place.

GPUs are not swapped in a running machine. So it is a replacement only after a reboot. Where nothing shows a node's
boots, it is one if the node was silent in between and the change lasts.
"""

from enum import Enum, auto
from typing import NamedTuple

from healthguard.core.fleet.boots import AGENT, REPORTS
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import GpuSubject, Node
from healthguard.core.undo import UndoDict
from healthguard.model.identifiers import is_blank, uuid_key
from healthguard.model.report import Report
from healthguard.model.signals import Scope

LASTS = 60.0
"""How long another UUID must be the only one in its place, where no reboot shows that it can be a replacement."""


class OtherUuid(Enum):
    REPLACEMENT = auto()
    CORRECTION = auto()
    """It is the same GPU, and the UUID that was known for it came from a worse source."""
    SAME_GPU = auto()
    """The UUID is wrong, but the values are the known GPU's."""
    UNDECIDED = auto()
    """The values may be another GPU's, so they are not taken. The known GPU is not missing."""


class _Challenge(NamedTuple):
    """Since when no report has shown a GPU's own UUID in its place."""

    since: float
    follows_silence: bool


class SwapJudge:
    """Only `GpuResolver` calls it."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet, self._table = fleet, fleet.tables[Scope.GPU]
        self.challenges = UndoDict[GpuSubject, _Challenge](fleet.undo)

    def confirm(self, gpu: GpuSubject, report: Report, now: float) -> None:
        """A report shows the GPU's own UUID. Just after a reboot, an exporter may still show the boot before."""
        self.challenges.pop(gpu, None)
        if (rebooted := gpu.record.unconfirmed) is None or not _is_best_source(gpu, report):
            return
        if _is_of_this_boot(report) or now - rebooted >= self._table.stale_after:
            self._fleet.update_device(gpu, unconfirmed=None)

    def judge(self, gpu: GpuSubject, uuid: str, report: Report, now: float) -> OtherUuid:
        stale_after, listed = self._table.stale_after, self._table.listed_at.at(gpu.row)
        is_lagging = successor_of(gpu.node, uuid) is not None and not _is_of_this_boot(report)
        is_trusted = _is_best_source(gpu, report) and not is_lagging
        has_rebooted = gpu.record.unconfirmed is not None or _is_left_from_earlier_boot(gpu)
        if has_rebooted and is_trusted:
            return OtherUuid.REPLACEMENT
        if gpu not in self.challenges:
            self.challenges[gpu] = _Challenge(now, follows_silence=now - listed >= stale_after)
        challenge = self.challenges[gpu]
        if has_rebooted or (challenge.follows_silence and not self._shows_boots(gpu.node, now)):
            lasts = now - challenge.since >= (min(LASTS, stale_after) if is_trusted else stale_after)
            return OtherUuid.REPLACEMENT if lasts else OtherUuid.UNDECIDED
        if report.source == AGENT and not _has_agent(gpu) and not challenge.follows_silence:
            return OtherUuid.CORRECTION
        return OtherUuid.UNDECIDED if is_lagging else OtherUuid.SAME_GPU

    def running_since(self, gpu: GpuSubject) -> float | None:
        """Since when a replacement has been in the GPU's place, if that is known."""
        challenge = self.challenges.get(gpu)
        return gpu.record.unconfirmed or (challenge.since if challenge else None)

    def _shows_boots(self, node: Node, now: float) -> bool:
        boots, heard = node.record.boots, node.boot_heard
        if heard and now - heard.last < self._table.stale_after:
            return True
        return bool(node.record.schedulers) and (boots.started is not None or bool(boots.shown.keys() - {REPORTS}))


def successor_of(node: Node, uuid: str) -> GpuSubject | None:
    """The GPU that is now in the place of one that was replaced."""
    key, successor = uuid_key(uuid), None
    for replacement in node.record.replacements:
        if replacement.old.uuid and replacement.new.uuid and uuid_key(replacement.old.uuid) == key:
            key, successor = uuid_key(replacement.new.uuid), replacement.new.uuid
    return node.by_uuid.get(successor) if successor else None


def _has_agent(gpu: GpuSubject) -> bool:
    return AGENT in gpu.record.sources or (Scope.GPU, AGENT) in gpu.node.device_lists


def _is_best_source(gpu: GpuSubject, report: Report) -> bool:
    return report.source == AGENT or not _has_agent(gpu)


def _is_of_this_boot(report: Report) -> bool:
    """A report of a boot that is over does not get this far."""
    return report.source == AGENT or not is_blank(report.boot_id)


def _is_left_from_earlier_boot(gpu: GpuSubject) -> bool:
    """Whether the GPU is known only from the marks of a lost database, and its node has rebooted since."""
    findings = [active.finding for active in gpu.node.findings.values() if active.subject is gpu]
    is_repaired = all(one.repaired is not None or gpu.node.record.boots.is_over(one.boot_id) for one in findings)
    return not gpu.record.listed and is_repaired
