"""Which GPU a report or an event means, when each source knows it by another of UUID, address and index."""

from collections.abc import Container

from msgspec.structs import replace

from healthguard.core.fleet.ecc_history import past_of
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import shared
from healthguard.core.fleet.subjects import GpuRecord, GpuSubject, JobSubject, Node
from healthguard.core.rules.clearing import FindingClearer
from healthguard.core.rules.findings import FindingSet
from healthguard.model.findings import GpuIdentity
from healthguard.model.hardware import Replacement
from healthguard.model.report import Gpu, Job, normal_pci
from healthguard.model.text import one_line

MAX_GPUS = 256
MAX_NAMED = 128
"""Events add no GPU to a node that has this many, so that stray addresses leave room for the real ones."""
MAX_SPELLINGS = 4 * MAX_GPUS
MAX_REPLACEMENTS = 32
MAX_DETAILS = 64


def identity_of(
    uuid: str | None, index: int | None, pci: str | None, model: str | None = None, serial: str | None = None
) -> GpuIdentity:
    """An address that is not in any known spelling still tells one GPU from another."""
    pci = pci and (normal_pci(pci) or pci)
    uuid, pci, model, serial = (one_line(text, 128) or None if text else None for text in (uuid, pci, model, serial))
    return GpuIdentity(uuid, index, pci, model, serial)


class GpuResolver:
    def __init__(self, fleet: Fleet, book: FindingSet, repairs: FindingClearer) -> None:
        self._fleet, self._findings, self._clearer = fleet, book, repairs

    def listed(self, node: Node, gpus: list[Gpu], now: float) -> list[tuple[GpuSubject, Gpu]]:
        """The slot of each GPU in a report. Known UUIDs are placed first, so that a GPU that moved is no stranger."""
        placed: dict[GpuSubject, Gpu] = {}
        strangers: dict[GpuIdentity, Gpu] = {}
        for gpu in gpus:
            slot = node.by_uuid.get(gpu.uuid) if gpu.uuid else None
            if slot is None:
                strangers[identity_of(gpu.uuid, gpu.index, gpu.pci, gpu.model, gpu.serial)] = gpu
                continue
            known = slot.record.identity
            if not (
                slot.record.listed
                and gpu.index in (known.index, None)
                and gpu.pci in (known.pci, None)
                and gpu.model in (known.model, None)
                and gpu.serial in (known.serial, None)
            ):
                self._learn(slot, identity_of(gpu.uuid, gpu.index, gpu.pci, gpu.model, gpu.serial), now, listed=True)
            placed[slot] = gpu
        for identity, gpu in strangers.items():
            if _has_address(identity) and (slot := self._seat(node, identity, placed, now)):
                placed[slot] = gpu
        seated = self._fleet.subjects[GpuSubject.scope]
        return [(slot, gpu) for slot, gpu in placed.items() if seated.get(slot.row) is slot]

    def named(self, node: Node, identity: GpuIdentity, now: float) -> GpuSubject | None:
        """The GPU that an event or a mark names, which no report may have listed yet."""
        if not _has_address(identity):
            return None
        slot = node.by_uuid.get(identity.uuid or "") or _in_place(node, identity, ())
        if slot is None:
            return self._add(node, GpuRecord(identity)) if len(node.gpus) < MAX_NAMED else None
        if not slot.record.identity.uuid or not slot.record.identity.pci:
            self._learn(slot, identity, now, listed=slot.record.listed)
        return slot

    def _add(self, node: Node, record: GpuRecord) -> GpuSubject | None:
        if len(node.gpus) >= MAX_GPUS:
            return None
        slot = self._fleet.add_gpu(node, record)
        self._fleet.cover(node)
        return slot

    def _seat(self, node: Node, identity: GpuIdentity, taken: Container[GpuSubject], now: float) -> GpuSubject | None:
        slot = node.by_uuid.get(identity.uuid or "") or _in_place(node, identity, taken)
        if slot is None:
            return self._add(node, GpuRecord(identity, listed=True))
        known = slot.record.identity
        if identity.uuid and known.uuid and _bare(identity.uuid) != _bare(known.uuid):
            return self._replace(slot, GpuRecord(identity, listed=True), now)
        self._learn(slot, identity, now, listed=True)
        if identity.uuid and len(node.by_uuid) < MAX_SPELLINGS:
            node.by_uuid[identity.uuid] = slot
        return slot

    def _replace(self, old: GpuSubject, record: GpuRecord, now: float) -> GpuSubject:
        """Another GPU fills the slot, and is expected to have the links that the slot had."""
        record.sources = list(old.record.sources)
        if record.identity.model == old.record.identity.model:
            record.baselines = dict(old.record.baselines)
        return self.succeed(old, self._fleet.add_gpu(old.node, record), now)

    def succeed(self, old: GpuSubject, new: GpuSubject, now: float) -> GpuSubject:
        """What waited for a repair has had one; all else was about the old GPU."""
        record = old.node.record
        swap = Replacement(now, old.record.identity, new.record.identity)
        record.replacements = [*record.replacements, swap][-MAX_REPLACEMENTS:]
        past_of(old)
        for active in self._findings.of(old):
            self._clearer.repair(active, now, "the GPU was replaced")
        for active in self._findings.of(old):
            if active.finding.repaired is None or self._findings.get(active.rule.name, new):
                self._findings.close(active, now, "the GPU was replaced")
            else:
                self._findings.move(active, new)
        self.remove(old, now)
        self._fleet.cover(new.node)
        return new

    def _learn(self, slot: GpuSubject, told: GpuIdentity, now: float, listed: bool) -> None:
        node, known = slot.node, slot.record.identity
        if told.index is not None:
            slot.index_told = now
        identity = replace(
            known,
            uuid=known.uuid or told.uuid,
            index=known.index if told.index is None else told.index,
            pci=told.pci or known.pci,
            model=told.model or known.model,
            serial=told.serial or known.serial,
        )
        if identity == known and slot.record.listed == listed:
            return
        slot.record.identity, slot.record.listed = identity, listed
        if identity.uuid:
            node.by_uuid[identity.uuid] = slot
        for twin in [other for other in node.gpus if other is not slot and _is_twin(other.record.identity, identity)]:
            self._merge(twin, slot, now)
        for active in self._findings.of(slot):
            self._findings.update(active)
        self._fleet.changed(slot)
        self._fleet.cover(slot)
        self._fleet.cover(node)

    def detail(self, slot: GpuSubject, gpu: Gpu, source: str) -> None:
        """Takes what only some sources know. Processes and the slices' memory are shown, and not stored."""
        record, mig, processes = slot.record, gpu.mig, gpu.processes
        slot.detailed_by = shared(source)
        if bool(mig) != bool(slot.mig):
            self._fleet.reassigned.data[slot.row] = True
        slot.mig, slot.processes = mig and mig[:MAX_DETAILS], processes and processes[:MAX_DETAILS]
        told = (
            record.minor if gpu.minor is None else gpu.minor,
            gpu.vbios or record.vbios,
            None if mig is None else len(mig),
        )
        if told != (record.minor, record.vbios, record.slices):
            record.minor, record.vbios, record.slices = told
            self._fleet.changed(slot)
        wiring = (gpu.nvlink_peers or [])[:MAX_DETAILS] or record.nvlink_peers, gpu.nic or record.nic
        if wiring != (record.nvlink_peers, record.nic):
            record.nvlink_peers, record.nic = wiring
            self._fleet.changed(slot)

    def _merge(self, twin: GpuSubject, slot: GpuSubject, now: float) -> None:
        """Two slots turn out to be one GPU. What either has handled stays handled."""
        for active in self._findings.of(twin):
            if self._findings.get(active.rule.name, slot):
                self._findings.close(active, now, "another finding tells of the same fault")
            else:
                self._findings.move(active, slot)
        kept, other = slot.record, twin.record
        kept.measured |= other.measured
        kept.sources = list(dict.fromkeys([*kept.sources, *other.sources]))
        kept.baselines = {**other.baselines, **kept.baselines}
        kept.last_xid, kept.xid_counts = kept.last_xid or other.last_xid, kept.xid_counts or other.xid_counts
        kept.log_lead, kept.counting = kept.log_lead or other.log_lead, {**other.counting, **kept.counting}
        self.remove(twin, now)

    def remove(self, slot: GpuSubject, now: float) -> None:
        self.assign(slot, None, now)
        self._fleet.leave(slot)

    def assign(self, slot: GpuSubject, jobs: list[Job] | None, now: float) -> None:
        """Notes which jobs hold a GPU. A job that holds none any more has ended."""
        before, slot.jobs = slot.jobs or [], jobs
        if before and jobs and not any(same_run(old, new) for old in before for new in jobs):
            self._fleet.conditions[slot.scope].change_hands(slot.row)
        for job in jobs or ():
            held = self._fleet.job(job)
            held.gpus[slot] = None
            if len(held.gpus) == 1 or _tells_more(job, held.job):
                held.job = job
                self._fleet.cover(held)
            for active in self._findings.of(held):
                self._findings.spread(active, slot.node)
        for job_id in {job.id for job in before} - {job.id for job in jobs or ()}:
            held = self._fleet.jobs[job_id]
            del held.gpus[slot]
            if not held.gpus:
                self._end(held, now, "its GPUs are no longer known" if jobs is None else "the job ended")
        self._fleet.regroup(slot, before, now)
        self._fleet.cover(slot)

    def end_missing_jobs(self, node: Node, now: float) -> None:
        """A job known only from a restored finding has ended once all its nodes have named their jobs without it."""
        for active in list(node.findings.values()):
            job = active.subject
            if not isinstance(job, JobSubject) or job.gpus or active.finding.cleared is not None:
                continue
            if all(any(gpu.jobs is not None for gpu in other.gpus) for other in active.nodes):
                self._end(job, now)

    def _end(self, job: JobSubject, now: float, because: str = "the job ended") -> None:
        for active in self._findings.of(job):
            self._findings.close(active, now, because)
        self._fleet.leave(job)


def same_run(one: Job, other: Job) -> bool:
    return one.id == other.id and (one.started is None or other.started in (None, one.started))


def _tells_more(job: Job, known: Job) -> bool:
    new, old = ((one.team, one.user, one.name, one.standby) for one in (job, known))
    return new != old and new.count(None) <= old.count(None)


def _has_address(identity: GpuIdentity) -> bool:
    return bool(identity.uuid or identity.pci or identity.index is not None)


def _bare(uuid: str) -> str:
    return uuid.lower().removeprefix("gpu-")


def _in_place(node: Node, told: GpuIdentity, taken: Container[GpuSubject]) -> GpuSubject | None:
    """Indexes shift when a GPU is lost, so they count only where an address is missing."""
    free = [(slot, slot.record.identity) for slot in node.gpus if slot not in taken]
    for slot, known in free:
        if told.uuid and known.uuid and _bare(told.uuid) == _bare(known.uuid):
            return slot
    for slot, known in free:
        if told.pci and told.pci == known.pci:
            return slot
    if told.index is None:
        return None
    indexed = [slot for slot, known in free if told.index == known.index and not (told.pci and known.pci)]
    return max(indexed, key=lambda slot: slot.index_told, default=None)


def _is_twin(partial: GpuIdentity, full: GpuIdentity) -> bool:
    """Whether a slot that was made from less than a UUID turns out to be this GPU."""
    if partial.uuid:
        return False
    return partial.pci == full.pci if partial.pci else partial.index == full.index
