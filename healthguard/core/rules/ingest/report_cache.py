"""Spares the work on each GPU when a report says of them what the node's last one did, but for the readings.

A routine is kept only from a report that changed nothing. Any change to the node ends it, as does any other list of
GPUs, so a repeat leaves the engine just as the long way would.
"""

from operator import attrgetter
from typing import NamedTuple

import msgspec

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import CachedMatch, GpuSubject, Node
from healthguard.core.rules.ingest.identity import MAX_DETAILS
from healthguard.model.report import Gpu, Report

_LASTING = attrgetter(*(name for name in Gpu.__struct_fields__ if name not in ("signals", "processes")))
_ENCODER = msgspec.json.Encoder()


class GpuMatch(NamedTuple):
    """A report's GPUs, their slots, and whether it tells of each one's jobs."""

    gpus: list[Gpu]
    slots: list[GpuSubject]
    named: list[bool]


def digest_of(report: Report, gpus: list[Gpu]) -> int | None:
    """Python's keyed hash, as the text would take a kilobyte for each node. None for text that is no Unicode."""
    try:
        return hash(_ENCODER.encode((report.source, report.omits_free, list(map(_LASTING, gpus)))))
    except UnicodeError:
        return None


class ReportCache:
    def __init__(self, fleet: Fleet, stale_after: float) -> None:
        self._revision, self._stale_after = fleet.revision, stale_after

    def revision(self, node: Node) -> int:
        revision: int = self._revision.data.item(node.row)
        return revision

    def repeat(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> GpuMatch | None:
        """None if the report must go the long way."""
        routine, node.routine = node.routine, None
        if not routine or routine.revision != self.revision(node) or now - routine.time >= self._stale_after:
            return None
        if routine.digest != digest_of(report, gpus):
            return None
        if routine.detailed:
            for slot, gpu in zip(routine.slots, gpus, strict=True):
                slot.processes = gpu.processes and gpu.processes[:MAX_DETAILS]
        elif any(gpu.processes is not None for gpu in gpus):
            return None
        node.routine, routine.time = routine, now
        for word in routine.words:
            word.time = now
        return GpuMatch(gpus, routine.slots, routine.named)

    def keep(self, node: Node, report: Report, seating: GpuMatch, revision: int, now: float) -> None:
        """Call after the long way, with the revision from before it."""
        gpus, source = report.gpus or [], report.source or ""
        if revision != self.revision(node) or node.jobs_outdated or list(map(id, gpus)) != list(map(id, seating.gpus)):
            return
        detailed = {slot.detailed_by == source for slot in seating.slots}
        if len(detailed) != 1 or not all(_is_plain(*seat, source, now) for seat in zip(*seating, strict=True)):
            return
        if (digest := digest_of(report, gpus)) is not None:
            words = [word for slot in seating.slots for word in slot.words.values()]
            node.routine = CachedMatch(digest, revision, now, seating.slots, seating.named, words, detailed.pop())


def _is_plain(gpu: Gpu, slot: GpuSubject, named: bool, source: str, now: float) -> bool:
    """Whether neither time nor a reading can make the same word on this GPU mean more."""
    record = slot.record
    return (
        record.measured
        and slot.index_told < now
        and list(slot.words) == [source] * named
        and not (record.last_xid or record.xid_counts)
        and gpu.last_xid is None
        and gpu.xid_counts is None
    )
