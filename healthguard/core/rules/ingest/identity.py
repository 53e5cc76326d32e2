"""Finds the GPU that a report or an event means. Sources name a GPU by its UUID, its PCI address or its index."""

from collections.abc import Container

from msgspec.structs import replace

from healthguard.core.fleet.ecc_history import record_past
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared
from healthguard.core.fleet.records import GpuRecord
from healthguard.core.fleet.subjects import GpuSubject, JobSubject, Node, same_run
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.conditions import Conditions
from healthguard.core.rules.findings import FindingSet
from healthguard.model.findings import GpuIdentity
from healthguard.model.hardware import Replacement
from healthguard.model.report import Gpu, Job, normal_pci
from healthguard.model.text import one_line

MAX_GPUS = 256
MAX_NAMED = 128
"""Events add no GPU to a node that has this many, so that wrong addresses leave room for the real GPUs."""
MAX_SPELLINGS = 4 * MAX_GPUS
MAX_REPLACEMENTS = 32
MAX_DETAILS = 64


def identity_of(
    uuid: str | None, index: int | None, pci: str | None, model: str | None = None, serial: str | None = None
) -> GpuIdentity:
    """An address in an unknown format is kept as it is, because it still tells one GPU from another."""
    pci = pci and (normal_pci(pci) or pci)
    uuid, pci, model, serial = (one_line(text, 128) or None if text else None for text in (uuid, pci, model, serial))
    return GpuIdentity(uuid, index, pci, model, serial)


class GpuResolver:
    """Adds, merges, replaces and removes the fleet's GPUs and jobs, and keeps their findings in step with that.

    The rest of this package calls it, and so does the code that judges events or restores findings.
    """

    def __init__(self, fleet: Fleet, gpu_conditions: Conditions, findings: FindingSet, clearer: FindingClearer) -> None:
        self._fleet, self._gpu_conditions, self._findings, self._clearer = fleet, gpu_conditions, findings, clearer

    def listed(self, node: Node, gpus: list[Gpu], now: float) -> list[tuple[GpuSubject, Gpu]]:
        """The subject of each GPU in a report. Known UUIDs go first, so a GPU that moved is not taken for a new one."""
        matched: dict[GpuSubject, Gpu] = {}
        unknown: dict[GpuIdentity, Gpu] = {}
        for gpu in gpus:
            subject = node.by_uuid.get(gpu.uuid) if gpu.uuid else None
            if subject is None:
                unknown[identity_of(gpu.uuid, gpu.index, gpu.pci, gpu.model, gpu.serial)] = gpu
                continue
            known = subject.record.identity
            if not (
                subject.record.listed
                and gpu.index in (known.index, None)
                and gpu.pci in (known.pci, None)
                and gpu.model in (known.model, None)
                and gpu.serial in (known.serial, None)
            ):
                self._learn(subject, identity_of(gpu.uuid, gpu.index, gpu.pci, gpu.model, gpu.serial), now, listed=True)
            matched[subject] = gpu
        for identity, gpu in unknown.items():
            if _has_address(identity) and (subject := self._match_unknown(node, identity, matched, now)):
                matched[subject] = gpu
        by_row = self._fleet.subjects[GpuSubject.scope]
        return [(subject, gpu) for subject, gpu in matched.items() if by_row.get(subject.row) is subject]

    def named(self, node: Node, identity: GpuIdentity, now: float) -> GpuSubject | None:
        """The GPU that an event or a mark names. It is added if no report has listed it."""
        if not _has_address(identity):
            return None
        gpu = node.by_uuid.get(identity.uuid or "") or _find_by_address(node, identity, ())
        if gpu is None:
            return self._fleet.add_gpu(node, GpuRecord(identity)) if len(node.gpus) < MAX_NAMED else None
        if not gpu.record.identity.uuid or not gpu.record.identity.pci:
            self._learn(gpu, identity, now, listed=gpu.record.listed)
        return gpu

    def _match_unknown(
        self, node: Node, identity: GpuIdentity, taken: Container[GpuSubject], now: float
    ) -> GpuSubject | None:
        gpu = node.by_uuid.get(identity.uuid or "") or _find_by_address(node, identity, taken)
        if gpu is None:
            return self._fleet.add_gpu(node, GpuRecord(identity, listed=True)) if len(node.gpus) < MAX_GPUS else None
        known = gpu.record.identity
        if identity.uuid and known.uuid and _bare(identity.uuid) != _bare(known.uuid):
            # Another GPU is at this address. If it is of the same model, it should have the same links.
            baselines = gpu.record.baselines if identity.model == known.model else {}
            record = GpuRecord(identity, listed=True, sources=gpu.record.sources, baselines=baselines)
            return self.replace_gpu(gpu, self._fleet.add_gpu(node, record), now)
        self._learn(gpu, identity, now, listed=True)
        if identity.uuid and len(node.by_uuid) < MAX_SPELLINGS:
            self._fleet.add_uuid(gpu, identity.uuid)
        return gpu

    def replace_gpu(self, old: GpuSubject, new: GpuSubject, now: float) -> GpuSubject:
        """Findings that waited for a repair move to the new GPU, which must be verified. All others clear."""
        replacements = [*old.node.record.replacements, Replacement(now, old.record.identity, new.record.identity)]
        self._fleet.update(old.node, replacements=replacements[-MAX_REPLACEMENTS:])
        record_past(self._fleet, old)
        for active in self._findings.of(old):
            self._clearer.repair(active, now, "the GPU was replaced")
        for active in self._findings.of(old):
            if active.finding.repaired is None or self._findings.get(active.rule.name, new):
                self._findings.close(active, now, "the GPU was replaced")
            else:
                self._findings.move(active, new)
        self.remove(old, now)
        self._fleet.facts_changed(new.node)
        return new

    def _learn(self, gpu: GpuSubject, reported: GpuIdentity, now: float, listed: bool) -> None:
        """Adds what a source says to the GPU's identity."""
        node, known = gpu.node, gpu.record.identity
        if reported.index is not None:
            gpu.index_seen_at = now
        identity = replace(
            known,
            uuid=known.uuid or reported.uuid,
            index=known.index if reported.index is None else reported.index,
            pci=reported.pci or known.pci,
            model=reported.model or known.model,
            serial=reported.serial or known.serial,
        )
        if identity == known and gpu.record.listed == listed:
            return
        self._fleet.update_device(gpu, identity=identity, listed=listed)
        if identity.uuid:
            self._fleet.add_uuid(gpu, identity.uuid)
        for other in [one for one in node.gpus if one is not gpu and _is_same_gpu(one.record.identity, identity)]:
            self._merge(other, gpu, now)
        for active in self._findings.of(gpu):
            self._findings.update(active)
        self._fleet.facts_changed(gpu)
        self._fleet.facts_changed(node)

    def take_details(self, subject: GpuSubject, gpu: Gpu, source: str) -> None:
        """Takes what only some sources report. The processes and the MIG slices are shown, but not stored."""
        record, mig, processes = subject.record, gpu.mig, gpu.processes
        subject.details_source = shared(source)
        if bool(mig) != bool(subject.mig):
            self._fleet.reassigned.data[subject.row] = True
        subject.mig, subject.processes = mig and mig[:MAX_DETAILS], processes and processes[:MAX_DETAILS]
        minor, slices = record.minor if gpu.minor is None else gpu.minor, None if mig is None else len(mig)
        vbios, nic = gpu.vbios or record.vbios, gpu.nic or record.nic
        peers = (gpu.nvlink_peers or [])[:MAX_DETAILS] or record.nvlink_peers
        if (minor, vbios, slices, peers, nic) != (
            record.minor,
            record.vbios,
            record.slices,
            record.nvlink_peers,
            record.nic,
        ):
            self._fleet.update_device(subject, minor=minor, vbios=vbios, slices=slices, nvlink_peers=peers, nic=nic)

    def _merge(self, duplicate: GpuSubject, gpu: GpuSubject, now: float) -> None:
        """Two subjects turn out to be one GPU. An Xid that either of them has seen must not count as new."""
        for active in self._findings.of(duplicate):
            if self._findings.get(active.rule.name, gpu):
                self._findings.close(active, now, "another finding tells of the same fault")
            else:
                self._findings.move(active, gpu)
        kept, other = gpu.record, duplicate.record
        self._fleet.update_device(
            gpu,
            measured=kept.measured or other.measured,
            sources=list(dict.fromkeys([*kept.sources, *other.sources])),
            baselines={**other.baselines, **kept.baselines},
        )
        self._fleet.update_counts(
            gpu,
            last_xid=kept.last_xid or other.last_xid,
            xid_counts=kept.xid_counts or other.xid_counts,
            log_lead=kept.log_lead or other.log_lead,
            counting={**other.counting, **kept.counting},
        )
        self.remove(duplicate, now)

    def remove(self, gpu: GpuSubject, now: float) -> None:
        self.assign(gpu, None, now)
        self._fleet.remove(gpu)

    def assign(self, gpu: GpuSubject, jobs: list[Job] | None, now: float) -> None:
        """Sets which jobs hold a GPU. A job that no longer holds any GPU has ended."""
        if gpu.jobs and jobs and not any(same_run(old, new) for old in gpu.jobs for new in jobs):
            self._gpu_conditions.restart_allocation_timers(gpu.row)
        ended = self._fleet.set_jobs(gpu, jobs, now)
        for job in jobs or ():
            for active in self._findings.of(self._fleet.jobs[job.id]):
                self._findings.add_node(active, gpu.node)
        for subject in ended:
            self._end(subject, now, "its GPUs are no longer known" if jobs is None else "the job ended")

    def end_missing_jobs(self, node: Node, now: float) -> None:
        """A job that is known only from a restored finding has ended once all its nodes list their jobs without it."""
        for active in list(node.findings.values()):
            job = active.subject
            if not isinstance(job, JobSubject) or job.gpus or active.finding.cleared is not None:
                continue
            if all(any(gpu.jobs is not None for gpu in other.gpus) for other in active.nodes):
                self._end(job, now, "the job ended")

    def _end(self, job: JobSubject, now: float, because: str) -> None:
        for active in self._findings.of(job):
            self._findings.close(active, now, because)
        self._fleet.remove(job)


def _has_address(identity: GpuIdentity) -> bool:
    return bool(identity.uuid or identity.pci or identity.index is not None)


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _find_by_address(node: Node, wanted: GpuIdentity, taken: Container[GpuSubject]) -> GpuSubject | None:
    """Tries the UUID in any spelling, and then the PCI address.

    Indexes shift when a GPU is lost, so they are compared only if one side has no PCI address.
    """
    free = [(gpu, gpu.record.identity) for gpu in node.gpus if gpu not in taken]
    for gpu, known in free:
        if wanted.uuid and known.uuid and _bare(wanted.uuid) == _bare(known.uuid):
            return gpu
    for gpu, known in free:
        if wanted.pci and wanted.pci == known.pci:
            return gpu
    if wanted.index is None:
        return None
    indexed = [gpu for gpu, known in free if wanted.index == known.index and not (wanted.pci and known.pci)]
    return max(indexed, key=lambda gpu: gpu.index_seen_at, default=None)


def _is_same_gpu(partial: GpuIdentity, full: GpuIdentity) -> bool:
    """Whether a subject that was added without a UUID turns out to be this GPU."""
    if partial.uuid:
        return False
    return partial.pci == full.pci if partial.pci else partial.index == full.index
