"""Ends jobs for the rules that have `end_job`: it warns, waits, and then asks the job's scheduler to end it.

The wait begins with the first message that carried the warning. If anything is uncertain, the job is not ended.
"""

import math
from collections.abc import Iterable, Mapping

from msgspec import Struct, field

from healthguard.core.changes import ChangeSet
from healthguard.core.decision import EndJobRequest
from healthguard.core.fleet.subjects import ActiveFinding, JobSubject
from healthguard.core.incidents.findings import member_of
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.inputs import EndJobAnswered, NotifiersFailing
from healthguard.core.planner.planner import Planner
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.ingest.attribution import GpuOwner
from healthguard.core.undo import Undoable, UndoDict
from healthguard.model.messages import Delivery
from healthguard.model.records import RecordKind
from healthguard.model.report import Job
from healthguard.model.text import one_line
from healthguard.model.timing import EPSILON, Timestamp

KEEP_FOR = 600.0
"""A termination counts toward `max_disrupting` for this long. Cancelling takes a moment, which would limit nothing."""
RETRY_AFTER = 60.0


class JobTermination(Struct, kw_only=True):
    job: Job = field(name="job")
    """As its scheduler gave it."""
    scheduler: str = field(name="scheduler")
    rule: str = field(name="rule")
    decided: Timestamp = field(name="decided")
    """When it was decided. Once it is done, when that was."""
    done: bool = field(default=False, name="done")
    retry_at: Timestamp = field(default=0.0, name="retry_at")

    def is_pending(self, now: float) -> bool:
        return not self.done and now >= self.retry_at


class JobTerminator(Undoable):
    """Owns the `JobTermination` records.

    At each step, `Core` calls `prepare_warnings` before the incidents make their messages, and `advance` after that.
    """

    def __init__(
        self, engine: RuleEngine, planner: Planner, incidents: IncidentManager, max_disrupting: int, changes: ChangeSet
    ) -> None:
        super().__init__(undo := changes.undo)
        self._engine, self._planner, self._incidents, self._changes = engine, planner, incidents, changes
        self._max_disrupting = max_disrupting
        self._table = changes.table(RecordKind.ENDING, JobTermination)
        self.terminations = self._table.view
        """By job id, to read."""
        self._failing_notifiers = frozenset[str]()
        self._findings = UndoDict[str, ActiveFinding](undo)
        """By id: the open findings whose rules end jobs."""
        self._unwarned = UndoDict[str, ActiveFinding](undo)
        """Those that no message has warned about yet."""
        self._advanced = -math.inf

    # A step.

    def prepare_warnings(self, changed: Iterable[ActiveFinding], now: float) -> None:
        """Sets `ends_job` in each finding that has not been warned about, so that its next message is the warning."""
        findings = self._engine.findings
        for active in changed:
            finding = active.finding
            if finding.cleared is None and active.rule.end_job is not None and not finding.dry_run:
                self._findings[finding.id] = active
                if not finding.warned:
                    self._unwarned[finding.id] = active
            else:
                self._findings.pop(finding.id, None)
                self._unwarned.pop(finding.id, None)
                if finding.cleared is None and (finding.ends_job is not None or finding.warned):
                    findings.store(active, ends_job=None, warned={})
        for active in self._unwarned.values():
            finding, before = active.finding, active.finding.ends_job
            applies = any(not job.standby for job in finding.evidence.jobs)
            applies = applies and not any(map(self._planner.passive, active.nodes))
            findings.set_unstored(active, ends_job=now + (active.rule.end_job or 0) if applies else None)
            if applies and before is None and finding.opened < now:
                self._incidents.revise(member_of(active))

    def advance(self, deliveries: Iterable[Delivery], now: float) -> None:
        """Notes the warnings among this step's messages. Once in each interval, decides which jobs to end."""
        if self._unwarned:
            self._note_warnings(deliveries, now)
        if (self._findings or self.terminations) and now - self._advanced >= self._engine.timing.interval - EPSILON:
            self._advanced = now
            self._forget_old(now)
            self._decide(now)

    def _note_warnings(self, deliveries: Iterable[Delivery], now: float) -> None:
        warned = set()
        for delivery in deliveries:
            for sent in delivery.message.findings if delivery.message.status == "firing" else ():
                if sent.ends_job is not None and (active := self._unwarned.get(sent.id)):
                    self._engine.findings.store(active, warned=active.finding.warned | {delivery.channel: now})
                    warned.add(sent.id)
        for finding_id in warned:
            del self._unwarned[finding_id]

    def _forget_old(self, now: float) -> None:
        """A job that is still listed after it was ended keeps its record, so that it is not ended twice."""
        jobs = self._engine.fleet.jobs
        for job_id, one in list(self.terminations.items()):
            still_listed = one.done and job_id in jobs and jobs[job_id].job.started == one.job.started
            if now >= one.decided + KEEP_FOR and not still_listed:
                del self._table[job_id]

    def _decide(self, now: float) -> None:
        if len(self.terminations) >= self._max_disrupting:
            return
        due = [active for active in self._findings.values() if self._wait_is_over(active, now)]
        owners = self._engine.attribution.owners() if due else {}
        for active in sorted(due, key=lambda active: active.finding.ends_job or 0):
            rule = active.rule.name
            for job in active.subject.related_jobs():
                if len(self.terminations) >= self._max_disrupting:
                    return
                if job.id not in self.terminations and self._may_end(job.id, rule, owners, now):
                    owner = owners[job.id]
                    self._table[job.id] = JobTermination(
                        job=owner.job, scheduler=owner.scheduler, rule=rule, decided=now
                    )
                    text = f"job {job.id} is to be ended, as rule {rule} warned"
                    self._changes.remediation_log.append((active.nodes[0].name, text))

    # Requests, and what comes of them.

    def open_requests(self, now: float) -> list[EndJobRequest]:
        pending = ((job_id, one) for job_id, one in self.terminations.items() if one.is_pending(now))
        return [EndJobRequest(one.scheduler, job_id, one.job, one.rule) for job_id, one in pending]

    def start(self, request: EndJobRequest, now: float) -> bool:
        """Returns whether it is still right to end this job, and whether it is still the same run of it."""
        termination = self.terminations.get(request.job_id)
        if not termination or not termination.is_pending(now):
            return False
        owners = self._engine.attribution.owners()
        may_end = self._may_end(request.job_id, termination.rule, owners, now)
        if not may_end or owners[request.job_id].job.started != termination.job.started:
            return False
        if not termination.retry_at:
            self._tell(request, "healthguard has ordered the end of job {}")
        return True

    def answered(self, answer: EndJobAnswered, now: float) -> None:
        if termination := self._table.find(answer.request.job_id):
            termination.done, termination.retry_at = answer.error is None, now + RETRY_AFTER
            if termination.done:
                termination.decided = now
            failed = "" if termination.done else f": {one_line(answer.error or '', 300)}"
            self._tell(answer.request, f"healthguard {'could NOT end' if failed else 'ended'} job {{}}", failed)

    def _tell(self, request: EndJobRequest, words: str, why: str = "") -> None:
        """Puts the words in the findings that the job is ended for. Their messages and `status` show them."""
        text = words.format(one_line(request.job_id, 100)) + why
        for active in self._findings.values():
            is_about = any(job.id == request.job_id for job in active.finding.evidence.jobs)
            if is_about and active.rule.name == request.rule and text != active.finding.job_outcome:
                self._engine.findings.store(active, job_outcome=text)
                self._incidents.revise(member_of(active))

    def notifiers_failing(self, failing: NotifiersFailing, now: float) -> None:
        self._failing_notifiers = failing.channels

    # Whether a job may be ended.

    def _wait_is_over(self, active: ActiveFinding, now: float) -> bool:
        """A warning does not count while its notifier is failing, because it may not have arrived."""
        finding = active.finding
        warnings = [time for notifier, time in finding.warned.items() if notifier not in self._failing_notifiers]
        if not warnings or finding.ends_job is None or active.rule.end_job is None:
            return False
        return now >= max(finding.ends_job, min(warnings) + active.rule.end_job) - EPSILON

    def _may_end(self, job_id: str, rule: str, owners: Mapping[str, GpuOwner], now: float) -> bool:
        """A rule that judges GPUs must be true for every GPU of the job."""
        job, owner = self._engine.fleet.jobs.get(job_id), owners.get(job_id)
        if self._planner.paused or not job or not owner or not owner.whole or owner.job.standby:
            return False
        if any(one.standby for gpu in job.gpus for one in gpu.jobs or () if one.id == job_id):
            return False
        nodes = job.related_nodes()
        if any(node.record.silence or node.in_maintenance or self._planner.passive(node) for node in nodes):
            return False
        get = self._engine.findings.get
        findings = [get(rule, job)] if get(rule, job) else [get(rule, gpu) for gpu in job.gpus]
        if not all(active and self._is_still_true(active, now) for active in findings):
            return False
        return any(active and self._wait_is_over(active, now) and _is_about(active, job) for active in findings)

    def _is_still_true(self, active: ActiveFinding, now: float) -> bool:
        """A finding stays open for a while after its job has gone back to work, so this looks at its condition."""
        timers = self._engine.conditions[active.subject.scope].timers.get(active.rule.name)
        if not timers or active.finding.id not in self._findings or active.finding.rests_until is not None:
            return False
        return bool(timers.true_since.data[active.subject.row] <= now - (active.rule.end_job or 0) + EPSILON)


def _is_about(active: ActiveFinding, job: JobSubject) -> bool:
    """Whether the warning named this run of this job, and not a job that had the GPU before."""
    starts = {None, *(one.started for gpu in job.gpus for one in gpu.jobs or () if one.id == job.name)}
    return any(named.id == job.name and named.started in starts for named in active.finding.evidence.jobs)
