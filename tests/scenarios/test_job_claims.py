"""A node that names a job which it does not hold affects none of that job's nodes."""

import pytest

from healthguard.core.decision import EndJobRequest
from healthguard.core.inputs import JobsFailed, JobsListed
from healthguard.core.rules import distinct
from healthguard.model.allocations import Allocation
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.model.samples import JobReport
from tests.core.cluster import Cluster
from tests.core.world import MINUTE, World, names

SLOW = "{name: slow, scope: job, when: step_time > 10, severity: page, action: cordon, clear: manual}"
SPREAD = "{name: spread, scope: job, xid: [13], distinct: nodes, count: 3, within: 10m, severity: page, action: cordon}"
REAL = ("gpu2", "gpu3")


class Site(World):
    """Each node has one GPU and a token of its own."""

    def __init__(self, rule=SLOW, scheduler="slurm"):
        super().__init__(Cluster(scheduler, names(4)), policy=f"rules: [{rule}]", max_out="100%")
        self.place()

    def place(self, *nodes, job=None):
        held = {node: [Allocation(node=node, job=job or Job("7"), count=1)] for node in nodes}
        self.apply(JobsListed(self.cluster.name, held, True))
        self.settle()

    def say(self, *nodes, job="7", token="", xid=None, **metrics):
        """With `job=None` the report says nothing about jobs. With `token=None` it comes without one."""
        for node in nodes:
            jobs = None if job is None else [Job(job)] if job else []
            report = Report(node, gpus=[Gpu(f"GPU-{node}", 0, signals={"util": 1}, jobs=jobs)])
            report.job_signals = {job or "7": metrics} if metrics else {}
            report.events = [Event(code=xid, index=0)] if xid else []
            report.token = node if token == "" else token
            self.apply(report)
        self.wait(10)

    def blamed(self):
        return {node for finding in self.findings() for node in finding.nodes or [finding.node]}


@pytest.mark.parametrize("scheduler", ["slurm", "k8s"])
@pytest.mark.parametrize("token", ["", None], ids=["with a token", "without"])
@pytest.mark.parametrize("restart", [False, True])
def test_a_job_id_that_was_named_before_the_job_started_brings_nothing_to_its_nodes(scheduler, token, restart):
    site = Site(scheduler=scheduler)
    site.say(*REAL, job=None)
    site.say("gpu1", token=token, step_time=99)
    assert site.out == {"gpu1"}
    if restart:
        site.restart()
    site.place(*REAL)
    for _ in range(2):
        site.say(*REAL, step_time=1)
        site.say("gpu1", token=token, step_time=99)
    assert site.blamed() == site.out == {"gpu1"}
    assert {write.node for write in site.writes} == {"gpu1"}


@pytest.mark.parametrize("token", ["", None], ids=["agents", "exporters"])
@pytest.mark.parametrize("first", [True, False])
@pytest.mark.parametrize("readable", [True, False])
def test_a_job_that_no_scheduler_has_confirmed_is_not_shared_with_another_token(token, first, readable):
    site = Site()
    if not readable:
        site.apply(JobsFailed("slurm"))
        site.wait(6 * MINUTE)
    if first:
        site.say("gpu1", step_time=99)
    for _ in range(2):
        site.say(*REAL, token=token, step_time=1)
        site.say("gpu1", step_time=99)
    site.place(*REAL)
    assert site.blamed() <= {"gpu1"} and {write.node for write in site.writes} == {"gpu1"}
    assert [gpu.node.name for gpu in site.core._engine.fleet.jobs["7"].gpus] == list(REAL)


def test_a_job_that_is_requeued_on_other_nodes_leaves_its_findings_behind():
    site = Site()
    site.say(*REAL, job=None)
    site.place("gpu1")
    site.say("gpu1", step_time=99)
    site.place()
    site.place(*REAL)
    site.say("gpu1", step_time=99)
    assert site.blamed() == site.out == {"gpu1"}


@pytest.mark.parametrize("case", ["scheduler", "named early", "scheduler down", "one token", "no token"])
def test_a_jobs_own_metric_still_reaches_all_its_nodes(case):
    site, token = Site(), {"one token": "rack", "no token": None}.get(case, "")
    if case == "named early":
        site.say(*REAL)
    if token == "":
        site.place(*REAL)
    site.say(*REAL, token=token)
    if case == "scheduler down":
        site.apply(JobsFailed("slurm"))
        site.wait(6 * MINUTE)
    site.say("gpu3", token=token, step_time=99)
    (finding,) = site.findings()
    assert finding.subject == "7" and site.out == set(REAL)
    site.restart()
    site.say(*REAL, token=token)
    assert [one.id for one in site.findings()] == [finding.id]


def test_a_node_that_names_a_job_cannot_have_it_ended():
    site = Site("{name: slow, scope: job, when: step_time > 10, severity: ticket, end_job: 1m}")
    site.say(*REAL, job=None)
    for turn in range(30):
        site.say("gpu1", step_time=99)
        if turn == 10:
            site.place(*REAL)
        assert not any(isinstance(request, EndJobRequest) for request in site.requests)
    assert site.blamed() == {"gpu1"}


def test_a_pods_metrics_go_to_its_job_though_another_node_named_the_pod_first():
    site = Site(scheduler="k8s")
    site.say("gpu2", job=None)
    site.say("gpu1", job="ml/rank-0")
    site.place("gpu2", job=Job("ml/train", pod="ml/rank-0"))
    site.apply(JobReport("ml/rank-0", {"step_time": 99}))
    site.wait(10)
    assert site.blamed() == {"gpu2"}


@pytest.mark.parametrize("when", ["before", "just left", "during", "after"])
def test_another_nodes_event_does_not_add_to_a_jobs_count(when):
    site = Site(SPREAD)
    site.say(*REAL, "gpu4", job=None)
    if when in ("before", "just left"):
        site.say("gpu1", xid=13 if when == "before" else None)
        site.say("gpu1", job="")
    site.place(*REAL, "gpu4")
    site.say(*REAL, job=None, xid=13)
    if when == "after":
        site.place()
    if when != "before":
        site.say("gpu1", job="" if when == "just left" else "7", xid=13)
    assert not site.findings()
    site.say("gpu4", job=None, xid=13)
    assert site.blamed() >= {*REAL, "gpu4"}


def test_a_node_that_names_many_jobs_does_not_push_out_another_jobs_count(monkeypatch):
    monkeypatch.setattr(distinct, "MAX_SPREADS", 4)
    site = Site(SPREAD)
    site.place(*REAL, "gpu4")
    site.say(*REAL, job=None, xid=13)
    for number in range(10):
        site.say("gpu1", job=f"other-{number}", xid=13)
    site.say("gpu4", job=None, xid=13)
    assert site.blamed() == {*REAL, "gpu4"}
