"""A rule's `end_job`: warn, wait, and then decide that a job is to be ended.

The wait counts from the first message that warned of it. Whatever is in doubt spares the job. An ending keeps its place
among `max_disrupting` for a while after the job is gone, as a cancel takes only a moment.
"""

import math
from collections.abc import Callable, Container, Iterable, Mapping

import msgspec
from msgspec import Struct

from healthguard.core.fleet.subjects import ActiveFinding, JobSubject, jobs_of, nodes_of
from healthguard.core.incidents.findings import member_of
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.planner.planner import Planner
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.ingest.attribution import GpuOwner
from healthguard.model.messages import Delivery
from healthguard.model.report import Job
from healthguard.model.timing import EPSILON, Timestamp

HOLDS_PLACE = 600.0
RETRY_AFTER = 60.0


class JobTermination(Struct, kw_only=True):
    job: Job
    """As its scheduler gave it."""
    scheduler: str
    rule: str
    decided: Timestamp
    done: bool = False
    retry_at: Timestamp = 0.0


class JobTerminator:
    def __init__(
        self,
        engine: RuleEngine,
        planner: Planner,
        incidents: IncidentManager,
        most: int,
        note: Callable[[str, str], None],
    ) -> None:
        """`note` takes a node's name and a line for the log."""
        self._engine, self._planner, self._incidents, self._most, self._note = engine, planner, incidents, most, note
        self.kept: dict[str, JobTermination] = {}
        """By job id."""
        self.unsaved: set[str] = set()
        self.behind: Container[str] = ()
        """The channels whose messages do not get through."""
        self._cases: dict[str, ActiveFinding] = {}
        self._unwarned: dict[str, ActiveFinding] = {}
        self._looked = -math.inf

    def restore(self, records: Mapping[str, bytes]) -> None:
        self.kept = {key: msgspec.json.decode(record, type=JobTermination) for key, record in records.items()}

    def prepare(self, changed: Iterable[ActiveFinding], now: float) -> None:
        """Before messages are written, puts the time into the findings that have yet to warn."""
        for active in changed:
            finding = active.finding
            if finding.cleared is None and active.rule.end_job is not None and not finding.dry_run:
                self._cases[finding.id] = active
                if not finding.warned:
                    self._unwarned[finding.id] = active
            else:
                self._cases.pop(finding.id, None)
                self._unwarned.pop(finding.id, None)
                if finding.cleared is None:
                    finding.ends_job, finding.warned = None, {}
        for active in self._unwarned.values():
            finding, before = active.finding, active.finding.ends_job
            applies = any(not job.standby for job in finding.evidence.jobs)
            applies = applies and not any(map(self._planner.passive, active.nodes))
            finding.ends_job = now + (active.rule.end_job or 0) if applies else None
            if applies and before is None and finding.opened < now:
                self._incidents.revise(member_of(active))

    def note_warnings(self, deliveries: Iterable[Delivery], now: float) -> None:
        warned = set()
        for delivery in deliveries if self._unwarned else ():
            for told in delivery.message.findings if delivery.message.status == "firing" else ():
                if told.ends_job is not None and (active := self._unwarned.get(told.id)):
                    active.finding.warned = active.finding.warned | {delivery.channel: now}
                    self._engine.findings.unsaved[told.id] = active.finding
                    warned.add(told.id)
        for finding_id in warned:
            del self._unwarned[finding_id]

    def advance(self, now: float) -> None:
        if not (self._cases or self.kept) or now - self._looked < self._engine.timing.interval - EPSILON:
            return
        self._looked, jobs = now, self._engine.fleet.jobs
        for job_id, ending in list(self.kept.items()):
            lingers = ending.done and job_id in jobs and jobs[job_id].job.started == ending.job.started
            if now >= ending.decided + HOLDS_PLACE and not lingers:
                del self.kept[job_id]
                self.unsaved.add(job_id)
        if len(self.kept) >= self._most:
            return
        due = [active for active in self._cases.values() if self._is_due(active, now)]
        holders = self._engine.attribution.holders() if due else {}
        for active in sorted(due, key=lambda active: active.finding.ends_job or 0):
            for job in jobs_of(active.subject):
                if len(self.kept) >= self._most:
                    return
                if job.id not in self.kept and self._may_end(job.id, active.rule.name, holders, now):
                    holder = holders[job.id]
                    self.kept[job.id] = JobTermination(
                        job=holder.job, scheduler=holder.scheduler, rule=active.rule.name, decided=now
                    )
                    self.unsaved.add(job.id)
                    self._note(active.nodes[0].name, f"job {job.id} is to be ended, as rule {active.rule.name} warned")

    def to_carry_out(self, now: float) -> dict[str, JobTermination]:
        """The decisions that are still right. The caller stores them first, and then asks again."""
        waiting = {key: one for key, one in self.kept.items() if not one.done and now >= one.retry_at}
        holders = self._engine.attribution.holders() if waiting else {}
        return {
            key: one
            for key, one in waiting.items()
            if self._may_end(key, one.rule, holders, now) and holders[key].job.started == one.job.started
        }

    def carried_out(self, job_id: str, cause: str | None, now: float) -> None:
        if ending := self.kept.get(job_id):
            ending.done, ending.retry_at = cause is None, now + RETRY_AFTER
            ending.decided = now if ending.done else ending.decided
            self.unsaved.add(job_id)

    def _is_due(self, active: ActiveFinding, now: float) -> bool:
        finding = active.finding
        heard = [time for channel, time in finding.warned.items() if channel not in self.behind]
        if not heard or finding.ends_job is None or active.rule.end_job is None:
            return False
        return now >= max(finding.ends_job, min(heard) + active.rule.end_job) - EPSILON

    def _may_end(self, job_id: str, rule: str, holders: Mapping[str, GpuOwner], now: float) -> bool:
        job, holder = self._engine.fleet.jobs.get(job_id), holders.get(job_id)
        if self._planner.paused or not job or not holder or not holder.whole or holder.job.standby:
            return False
        if any(one.standby for gpu in job.gpus for one in gpu.jobs or () if one.id == job_id):
            return False
        if any(node.record.silence or node.in_maintenance or self._planner.passive(node) for node in nodes_of(job)):
            return False
        book = self._engine.findings
        cases = [book.get(rule, job)] if book.get(rule, job) else [book.get(rule, gpu) for gpu in job.gpus]
        if not all(active and self._holds(active, now) for active in cases):
            return False
        return any(active and self._is_due(active, now) and _names(active, job) for active in cases)

    def _holds(self, active: ActiveFinding, now: float) -> bool:
        """A finding stays open for a while after its job has gone back to work, so the condition is asked."""
        timers = self._engine.conditions[active.subject.scope].timers.get(active.rule.name)
        if not timers or active.finding.id not in self._cases or active.finding.rests_until is not None:
            return False
        return bool(timers.true_since.data[active.subject.row] <= now - (active.rule.end_job or 0) + EPSILON)


def _names(active: ActiveFinding, job: JobSubject) -> bool:
    """Whether the warning was about this run of this job, rather than an earlier holder of the GPU."""
    runs = {None, *(one.started for gpu in job.gpus for one in gpu.jobs or () if one.id == job.name)}
    return any(told.id == job.name and told.started in runs for told in active.finding.evidence.jobs)
