"""Skips the work on each GPU when a report differs from the node's last one only in its signal values.

A match is cached only from a report that changed nothing. Any change to the node, or any other list of GPUs, drops it.
So a cached report leaves the engine exactly as the full path would.
"""

from operator import attrgetter
from typing import NamedTuple

import msgspec

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import CachedMatch, GpuSubject, Node
from healthguard.core.rules.ingest.identity import MAX_DETAILS
from healthguard.model.report import Gpu, Report

_STABLE_FIELDS = attrgetter(*(name for name in Gpu.__struct_fields__ if name not in ("signals", "processes")))
_ENCODER = msgspec.json.Encoder()


class GpuMatch(NamedTuple):
    """A report's GPUs, the subject of each, and whether the report says which jobs hold it."""

    gpus: list[Gpu]
    subjects: list[GpuSubject]
    names_jobs: list[bool]


def digest_of(report: Report, gpus: list[Gpu]) -> int | None:
    """Python's keyed hash, because the text itself would take a kilobyte for each node. None for invalid Unicode."""
    try:
        return hash(_ENCODER.encode((report.source, report.omits_free, list(map(_STABLE_FIELDS, gpus)))))
    except UnicodeError:
        return None


class ReportCache:
    """Owns each node's `cached_match`. Only `ReportIngest` calls it."""

    def __init__(self, fleet: Fleet, stale_after: float) -> None:
        self._revision, self._stale_after = fleet.revision, stale_after

    def revision(self, node: Node) -> int:
        revision: int = self._revision.data.item(node.row)
        return revision

    def get(self, node: Node, report: Report, gpus: list[Gpu], now: float) -> GpuMatch | None:
        """Returns None if the report must take the full path. Otherwise it also updates the processes and the times."""
        cached, node.cached_match = node.cached_match, None
        if not cached or cached.revision != self.revision(node) or now - cached.time >= self._stale_after:
            return None
        if cached.digest != digest_of(report, gpus):
            return None
        if cached.has_details:
            for subject, gpu in zip(cached.subjects, gpus, strict=True):
                subject.processes = gpu.processes and gpu.processes[:MAX_DETAILS]
        elif any(gpu.processes is not None for gpu in gpus):
            return None
        node.cached_match, cached.time = cached, now
        for reported in cached.reported_jobs:
            reported.time = now
        return GpuMatch(gpus, cached.subjects, cached.names_jobs)

    def put(self, node: Node, report: Report, match: GpuMatch, revision: int, now: float) -> None:
        """Call it after the full path, with the node's revision from before."""
        gpus, source = report.gpus or [], report.source or ""
        if revision != self.revision(node) or node.jobs_outdated or list(map(id, gpus)) != list(map(id, match.gpus)):
            return
        has_details = {subject.details_source == source for subject in match.subjects}
        if len(has_details) != 1 or not all(_can_skip(*one, source, now) for one in zip(*match, strict=True)):
            return
        if (digest := digest_of(report, gpus)) is not None:
            jobs = [reported for subject in match.subjects for reported in subject.jobs_by_source.values()]
            node.cached_match = CachedMatch(
                digest, revision, now, match.subjects, match.names_jobs, jobs, has_details.pop()
            )


def _can_skip(gpu: Gpu, subject: GpuSubject, names_jobs: bool, source: str, now: float) -> bool:
    """Whether this GPU has no Xid gauge and no second source of jobs, so that an unchanged report can skip it."""
    record = subject.record
    return (
        record.measured
        and subject.index_seen_at < now
        and list(subject.jobs_by_source) == [source] * names_jobs
        and not (record.last_xid or record.xid_counts)
        and gpu.last_xid is None
        and gpu.xid_counts is None
    )
