"""Decides whether two nodes that name the same job really share it.

A job's findings act on all its nodes, and any node can write any job id in its report. So each job has a witness, which
is who says where it runs: a scheduler, telemetry that came without a token, or one token. A node joins a job only with
the same witness. Otherwise it gets a job of its own, `ID@NODE`, which is judged apart. A better witness takes the id
over, and nothing that was measured or found under the old witness goes with it.
"""

from collections.abc import Callable, Mapping

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import SCHEDULER, TELEMETRY, JobSubject, Node
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.model.report import storable_text

_RANKS = {SCHEDULER: 2, TELEMETRY: 1}


def outranks(witness: str, other: str) -> bool:
    return _RANKS.get(witness, 0) > _RANKS.get(other, 0)


class JobClaims:
    """Owns the jobs' `witness` and the nodes' `claims`. `JobAttribution` calls `admit`, sets jobs, then `note`."""

    def __init__(
        self, fleet: Fleet, findings: FindingSet, gpu_resolver: GpuResolver, is_placed: Callable[[Node, str], bool]
    ) -> None:
        """`is_placed` says whether a scheduler has a job on a node."""
        self._fleet, self._findings, self._gpu_resolver, self._is_placed = fleet, findings, gpu_resolver, is_placed

    def admit(self, node: Node, witnesses: Mapping[str, str], now: float) -> tuple[dict[str, str], list[Node]]:
        """Takes the witness of each job on a node.

        Returns a new id for each job that the node may not join, and the other nodes that must be matched again.
        """
        renamed, displaced = {}, list[Node]()
        for job_id, witness in witnesses.items():
            job, name = self._fleet.jobs.get(job_id), job_id
            if job and self._is_taken_over(job, node, witness):
                displaced += self._end(job, now)
                continue
            while job and not self._may_join(job, node, witness):
                name = renamed[job_id] = storable_text(f"{name}@{node.key}")
                job = self._fleet.jobs.get(name)
        return renamed, [other for other in dict.fromkeys(displaced) if other is not node]

    def note(self, node: Node, witnesses: Mapping[str, str]) -> None:
        """`witnesses` has the ids that the jobs have now."""
        undo, claims = self._fleet.undo, {}
        for job_id, witness in witnesses.items():
            if (job := self._fleet.jobs.get(job_id)) is None:
                continue
            if job.witness != witness and (outranks(witness, job.witness) or all(g.node is node for g in job.gpus)):
                undo.set_attributes(job, {"witness": witness})
            if job.witness not in _RANKS:
                claims[job_id] = job.witness
        if node.claims:
            # An event can still count for a job that has just left its GPU.
            former = {job.id for gpu in node.gpus for job in gpu.former_jobs} - witnesses.keys()
            claims |= {job_id: token for job_id, token in node.claims.items() if job_id in former}
        if claims != (node.claims or {}):
            undo.set_attributes(node, {"claims": claims or None})

    def _may_join(self, job: JobSubject, node: Node, witness: str) -> bool:
        """A node that has the job already keeps it, because telemetry lags and a scheduler can become unreadable."""
        if witness == job.witness or outranks(witness, job.witness) or self._has(node, job):
            return True
        return witness == TELEMETRY and not any(self._is_placed(gpu.node, job.name) for gpu in job.gpus)

    def _has(self, node: Node, job: JobSubject) -> bool:
        return any(gpu in job.gpus for gpu in node.gpus) or any(
            active.finding.id in node.findings for active in self._findings.of(job)
        )

    def _is_taken_over(self, job: JobSubject, node: Node, witness: str) -> bool:
        """Whether this witness shows that the job was so far known from nodes on which it does not run."""
        if outranks(witness, job.witness) and any(
            other is not node and not self._is_placed(other, job.name) for other in job.related_nodes()
        ):
            return True
        if witness != SCHEDULER or any(self._is_placed(gpu.node, job.name) for gpu in job.gpus):
            return False
        blamed = (other for active in self._findings.of(job) for other in active.nodes)
        return not any(self._is_placed(other, job.name) for other in blamed)

    def _end(self, job: JobSubject, now: float) -> list[Node]:
        """Returns the nodes that had it."""
        nodes = job.related_nodes()
        for active in self._findings.of(job):
            self._findings.close(active, now, "the job turned out to run on other nodes")
        for gpu in list(job.gpus):
            self._gpu_resolver.assign(gpu, [other for other in gpu.jobs or () if other.id != job.name], now)
        if not nodes:
            self._fleet.remove(job)
        return nodes
