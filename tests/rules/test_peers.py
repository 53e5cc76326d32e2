"""Peers, jobs, `distinct` and summaries, by example. test_against_reference.py has the properties."""

import numpy as np
import pytest

from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.core.queries.status import node_fields
from healthguard.features.explain.rules import idle_rules
from healthguard.model.report import Job, Report
from healthguard.model.signals import Scope
from tests.rules.rig import START, Rig, gpu, policy, xid

A, B = [Job("a")], [Job("b")]
SLOW = "when: 'sm_clock < 0.8 * median(sm_clock by job)'"
BAD_JOB = "scope: job, xid: [13, 31], distinct: nodes, count: 3, within: 10m"
BAD_GPU = "xid: [13, 31], distinct: jobs, count: 2, within: 1d"


def clocks(*values):
    return [gpu(number, jobs=A, sm_clock=value) for number, value in enumerate(values)]


def test_a_straggler_is_named_with_its_peers_and_its_reason():
    rig = Rig(policy(SLOW + ", summary: '{sm_clock} against {median(sm_clock by job)} MHz: {throttle_reason}'"))
    rig.send(*clocks(1900, 1980), gpu(2, jobs=A, sm_clock=900, throttle_thermal=1, throttle_power_cap=1))
    assert rig.finding.summary == "GPU 2: 900 against 1900 MHz: thermal slowdown, power cap"
    assert rig.finding.evidence.values == {"sm_clock": 900, "median(sm_clock by job)": 1900}


@pytest.mark.parametrize("third", [{"jobs": B}, {"jobs": A + B}, {"jobs": []}, {"jobs": A, "model": "NVIDIA A100"}])
def test_two_peers_are_too_few(third):
    rig = Rig(policy(SLOW))
    rig.run(30, *clocks(1900, 100), gpu(2, sm_clock=1900, **third))
    assert rig.findings == []


def test_peers_wait_for_the_step_and_are_pending_meanwhile():
    rig = Rig(policy(SLOW))
    rig.send(*clocks(1900, 1900, 1900))
    rig.now += 1
    rig.send(*clocks(1900, 1900, 900))
    conditions = rig.engine.conditions[Scope.GPU]
    assert rig.findings == []
    assert [change.row for change in conditions.pending(np.array([2]), rig.now)] == [2]
    assert list(conditions.pending(np.array([], np.intp), rig.now)) == []
    rig.run(10)
    assert rig.finding.subject == "GPU-2"


def test_a_gpu_reads_its_job():
    rig = Rig(policy("when: 'job.gpus >= 2 and job.age > 30'"))
    gpus = gpu(0, jobs=A), gpu(1, jobs=A), gpu(2, jobs=B), gpu(3, jobs=[])
    rig.run(20, *gpus)
    assert rig.findings == []
    rig.run(40, *gpus)
    assert sorted(finding.subject for finding in rig.findings) == ["GPU-0", "GPU-1"]


def test_a_job_has_one_finding_with_medians_and_the_time_held():
    summary = "{gpus * held | hours} GPU-hours, {mean(util) | percent}, {sum(memory_used) | bytes}, {step_time}"
    rig = Rig(policy(f"scope: job, when: 'all(util < 0.1)', for: 30m, summary: '{summary}'"), interval=60)
    rig.run(1860, *(gpu(n, jobs=A, util=util, memory_used=2**30) for n, util in enumerate([0, 0.01, 0.05])))
    assert rig.finding.summary == "job a: 1.5 GPU-hours, 2%, 3 GiB, unknown"
    assert rig.finding.evidence.values == {"median(util)": 0.01}


@pytest.mark.parametrize("when", ["all(util < 0.1)", "any(util < 0.1)", "mean(util) < 0.1", "not all(util > 0.5)"])
@pytest.mark.parametrize("planned", [False, True])
def test_grace_or_maintenance_on_one_node_makes_a_job_unknown(when, planned):
    rig = Rig(policy(f"scope: job, when: '{when}'"))
    for node in ("n1", "n2"):
        rig.engine.ingest(Report(node, gpus=[gpu(jobs=A, util=0)]), rig.now)
    if planned:
        rig.engine.begin_maintenance(rig.node)
    else:
        rig.engine.fleet.give_grace(rig.node, rig.now + 60)
    rig.run(50)
    assert rig.findings == []
    rig.run(20)
    assert rig.rules == ([] if planned else ["r0"])


def test_a_summary_keeps_a_window_that_its_condition_does_not_read():
    left = "{(memory_total - memory_used) / slope(memory_used[5m]) | duration}"
    rig = Rig(policy(f"when: 'memory_used >= 6000', summary: 'full in {left} ({{throttle_reason}})'"))
    for step in range(61):
        rig.run(10, gpu(memory_used=100 * step, memory_total=42_000))
    assert rig.finding.summary == "GPU 0: full in 1h (no reason given)"


def test_a_snapshot_has_pending_findings_for_peers_and_jobs():
    slow = "when: 'avg(sm_clock[5m]) < 0.8 * median(avg(sm_clock[5m]) by job) and job.age > 600'"
    rig = Rig(policy(slow, "scope: job, when: 'all(avg(sm_clock[5m]) > 1)', for: 1h, summary: '{held | duration}'"))
    rig.send(*clocks(1900, 1900, 900))
    (fields,) = node_fields(rig.engine, [rig.node], rig.now, detail=True)
    assert [finding.subject for finding in fields["pending"]] == ["GPU-2", "a"]
    assert fields["pending"][1].summary == "job a: 1h"


def test_explain_says_why_a_job_is_unknown():
    rules = policy("scope: job, when: 'all(sm_clock > 1)'")
    rig, core = Rig(rules), Core(rules, CoreOptions(), START)
    rig.engine = core._engine
    rig.send(*clocks(1900, 1900), gpu(2, jobs=A))
    (idle,) = idle_rules(core.queries, rig.node.key, rig.now)
    assert "one of its GPUs" in idle.text


def crash(rig, jobs, *nodes, code=13):
    for node in nodes:
        rig.send(gpu(jobs=jobs), node=node)
    for node in nodes:
        rig.log(xid(code), node=node)


def test_one_xid_on_three_nodes_blames_the_job():
    rig = Rig(policy(BAD_JOB))
    crash(rig, A, "n1", "n1", "n2")
    crash(rig, A, "n3", code=31)
    crash(rig, B, "n4")
    assert rig.findings == []
    crash(rig, A, "n3")
    assert (rig.finding.subject, rig.finding.nodes) == ("a", ["n1", "n2", "n3"])
    assert "on 3 nodes within 10m" in rig.finding.summary
    rig.run(610)
    crash(rig, A, "n1", "n2")
    assert rig.findings == []
    crash(rig, A, "n3")
    assert rig.rules == ["r0"]


@pytest.mark.parametrize(("wait", "rules"), [(30, ["r0"]), (200, [])])
def test_an_event_belongs_to_a_job_that_ended_moments_ago(wait, rules):
    rig, nodes = Rig(policy(BAD_JOB)), ["n1", "n2", "n3"]
    for jobs in (A, []):
        for node in nodes:
            rig.send(gpu(jobs=jobs), node=node)
    rig.run(wait)
    crash(rig, [], *nodes)
    rig.run(20)
    assert rig.rules == rules
    assert all(finding.nodes == nodes for finding in rig.findings)


def test_one_xid_from_two_jobs_blames_the_gpu_across_a_restart():
    rig = Rig(policy(BAD_GPU, BAD_JOB))
    crash(rig, A, "n1", "n1")
    crash(rig, [Job("c"), Job("d")], "n1")
    assert rig.findings == []
    rig.restart()
    crash(rig, B, "n1")
    assert (rig.finding.rule, rig.finding.subject) == ("r0", "GPU-0")


def test_a_blamed_job_does_not_count_against_its_gpus():
    rig = Rig(policy(BAD_GPU, BAD_JOB))
    crash(rig, A, "n1")
    crash(rig, B, "n1", "n2", "n3", "n1")
    assert rig.rules == ["r1"]
    crash(rig, [Job("c")], "n2")
    assert rig.rules == ["r1"]
