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
from healthguard.core.rules.ingest.swaps import OtherUuid, SwapJudge, successor_of
from healthguard.model.findings import GpuIdentity
from healthguard.model.hardware import Replacement
from healthguard.model.identifiers import gpu_uuid, is_blank, uuid_key
from healthguard.model.report import Gpu, Job, Report, normal_pci
from healthguard.model.text import one_line

MAX_GPUS = 256
MAX_NAMED = 128
"""Events add no GPU to a node that has this many, so that wrong addresses leave room for the real GPUs."""
MAX_SPELLINGS = 4 * MAX_GPUS
MAX_REPLACEMENTS = 32
MAX_DETAILS = 64
_ZERO_ADDRESS = "0000:00:00"


def identity_of(
    uuid: str | None, index: int | None, pci: str | None, model: str | None = None, serial: str | None = None
) -> GpuIdentity:
    """An address in an unknown format is kept as it is, because it still tells one GPU from another."""
    pci = normal_pci(pci) or (None if is_blank(pci) else pci) if pci else None
    texts = gpu_uuid(uuid), pci, *(None if is_blank(text) else text for text in (model, serial))
    uuid, pci, model, serial = (one_line(text, 128) or None if text else None for text in texts)
    return GpuIdentity(uuid, index, pci, model, serial)


class GpuResolver:
    """Adds, merges, replaces and removes the fleet's GPUs and jobs, and keeps their findings in step with that.

    The rest of this package calls it, and so does the code that judges events or restores findings.
    """

    def __init__(self, fleet: Fleet, gpu_conditions: Conditions, findings: FindingSet, clearer: FindingClearer) -> None:
        self._fleet, self._gpu_conditions, self._findings, self._clearer = fleet, gpu_conditions, findings, clearer
        self._swaps = SwapJudge(fleet)

    def listed(self, node: Node, report: Report, now: float) -> list[tuple[GpuSubject, Gpu]]:
        """The subject of each GPU in a report. Known UUIDs go first, so a GPU that moved is not taken for a new one.

        An entry whose values may be another GPU's is returned as a copy without them.
        """
        matched: dict[GpuSubject, Gpu] = {}
        unknown: dict[GpuIdentity, Gpu] = {}
        nameless: list[tuple[int, Gpu]] = []
        for position, gpu in enumerate(report.gpus or ()):
            subject = node.by_uuid.get(gpu.uuid) if gpu.uuid else None
            if subject is None or subject in matched:
                identity = _listed_identity(node, gpu)
                if subject and identity.pci not in (None, subject.record.identity.pci):
                    # Two GPUs have one UUID, so it names neither.
                    identity, subject = replace(identity, uuid=None), None
                if subject:
                    matched[subject] = gpu
                elif _has_address(identity):
                    unknown[identity] = gpu
                else:
                    nameless.append((position, gpu))
                continue
            known = subject.record.identity
            if subject.record.unconfirmed is not None or self._swaps.challenges:
                self._swaps.confirm(subject, report, now)
            if not (
                subject.record.listed
                and gpu.index in (known.index, None)
                and gpu.pci in (known.pci, None)
                and gpu.model in (known.model, None)
                and gpu.serial in (known.serial, None)
            ):
                self._learn(subject, _listed_identity(node, gpu), now, listed=True)
            matched[subject] = gpu
        for identity, gpu in unknown.items():
            self._match_unknown(node, identity, gpu, report, matched, now)
        for position, gpu in nameless:
            if free := next((one for one in node.gpus if one.record.listed and one not in matched), None):
                matched[free] = gpu
            elif not any(one.record.identity.uuid for one in node.gpus):
                self._match_unknown(node, GpuIdentity(index=position), gpu, report, matched, now)
        by_row = self._fleet.subjects[GpuSubject.scope]
        return [(subject, gpu) for subject, gpu in matched.items() if by_row.get(subject.row) is subject]

    def is_settled(self, gpu: GpuSubject) -> bool:
        """False while the same report could mean something else at a later time."""
        return gpu.record.unconfirmed is None and gpu not in self._swaps.challenges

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
        self, node: Node, identity: GpuIdentity, entry: Gpu, report: Report, matched: dict[GpuSubject, Gpu], now: float
    ) -> None:
        """Adds an entry to `matched`, whose UUID is not known in this spelling."""
        uuid = identity.uuid
        gpu = node.by_uuid.get(uuid or "") or _find_by_address(node, identity, matched)
        if gpu is None and uuid:
            gpu = successor_of(node, uuid) or _at_same_index(node, identity, report)
            gpu = None if gpu in matched else gpu
        if gpu is None:
            # Each MIG slice of a GPU can have an entry of its own.
            is_slice = not uuid and any(identity.pci and identity.pci == one.record.identity.pci for one in matched)
            if len(node.gpus) < MAX_GPUS and not is_slice:
                matched[self._fleet.add_gpu(node, GpuRecord(identity, listed=True))] = entry
            return
        known = gpu_uuid(gpu.record.identity.uuid)
        if not uuid or not known or uuid_key(uuid) == uuid_key(known):
            self._learn(gpu, identity, now, listed=True)
            if uuid:
                self._swaps.confirm(gpu, report, now)
                if len(node.by_uuid) < MAX_SPELLINGS:
                    self._fleet.add_uuid(gpu, uuid)
        elif (other := self._swaps.judge(gpu, uuid, report, now)) is OtherUuid.REPLACEMENT:
            gpu = self._swap(gpu, identity, report, now)
        elif other is OtherUuid.CORRECTION:
            self._swaps.challenges.pop(gpu, None)
            self._fleet.forget_uuids(gpu)
            self._fleet.update_device(gpu, identity=replace(gpu.record.identity, uuid=None, serial=None))
            self._learn(gpu, identity, now, listed=True)
        elif other is OtherUuid.UNDECIDED:
            entry = Gpu(entry.uuid, entry.index, entry.pci, jobs=entry.jobs)
        matched[gpu] = entry

    def _swap(self, old: GpuSubject, identity: GpuIdentity, report: Report, now: float) -> GpuSubject:
        # A GPU of the same model at the same address should have the same links.
        known, record = old.record.identity, old.record
        is_alike = identity.model == known.model and (identity.pci == known.pci or not (identity.pci and known.pci))
        baselines = record.baselines if is_alike else {}
        record = GpuRecord(
            identity, listed=True, sources=record.sources, baselines=baselines, unconfirmed=record.unconfirmed
        )
        new = self.replace_gpu(old, self._fleet.add_gpu(old.node, record), now)
        self._swaps.confirm(new, report, now)
        return new

    def replace_gpu(self, old: GpuSubject, new: GpuSubject, now: float) -> GpuSubject:
        """Findings that waited for a repair move to the new GPU, which must be verified. All others clear."""
        replacements = [*old.node.record.replacements, Replacement(now, old.record.identity, new.record.identity)]
        self._fleet.update(old.node, replacements=replacements[-MAX_REPLACEMENTS:])
        record_past(self._fleet, old)
        since = self._swaps.running_since(old)
        for active in self._findings.of(old) if since is not None else ():
            # An event names only an address. If it came after the swap, it is the new GPU's fault.
            is_new = active.rule.events and active.finding.repaired is None and active.finding.last_seen >= (since or 0)
            if is_new and not self._findings.get(active.rule.name, new):
                self._findings.move(active, new)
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
            uuid=gpu_uuid(known.uuid) or reported.uuid,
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
        self._swaps.challenges.pop(gpu, None)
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


def _listed_identity(node: Node, gpu: Gpu) -> GpuIdentity:
    """An address of zeros is a blank for a GPU that is known at another address."""
    identity = identity_of(gpu.uuid, gpu.index, gpu.pci, gpu.model, gpu.serial)
    if identity.pci == _ZERO_ADDRESS and not any(one.record.identity.pci == _ZERO_ADDRESS for one in node.gpus):
        blank = replace(identity, pci=None)
        if _find_by_address(node, blank, ()):
            return blank
    return identity


def _at_same_index(node: Node, wanted: GpuIdentity, report: Report) -> GpuSubject | None:
    """A GPU of the same model and index, whose address is not in the report."""
    addresses = {normal_pci(gpu.pci) for gpu in report.gpus or () if gpu.pci}
    for gpu in node.gpus if wanted.index is not None else ():
        known = gpu.record.identity
        is_alike = (known.index, known.model) == (wanted.index, wanted.model)
        if is_alike and gpu.record.listed and known.uuid and known.pci not in addresses:
            return gpu
    return None


def _find_by_address(node: Node, wanted: GpuIdentity, taken: Container[GpuSubject]) -> GpuSubject | None:
    """Tries the UUID in any spelling, and then the PCI address.

    Indexes shift when a GPU is lost, so they are compared only if one side has no PCI address.
    """
    free = [(gpu, gpu.record.identity) for gpu in node.gpus if gpu not in taken]
    for gpu, known in free:
        if wanted.uuid and known.uuid and uuid_key(wanted.uuid) == uuid_key(known.uuid):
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
