"""The keys of a rule, its scopes, and changes of policy."""

import pytest

from healthguard.core.rules import restore
from healthguard.model.findings import Action
from healthguard.model.report import Event, Job, Port
from healthguard.model.scheduling import MARK_VERSION, Mark
from healthguard.model.selector import Facts
from healthguard.model.signals import Registry, Scope, Signal, Unit
from tests.rules.rig import Rig, gpu, policy, xid


def test_count_is_per_gpu_and_outlives_a_restart():
    rig = Rig(policy("xid: [13, 31], count: 3, within: 1m, clear: 1m"))
    rig.log(xid(13, 0), xid(31, 0), xid(13, 1), xid(13, 2))
    assert not rig.findings
    rig.restart()
    rig.log(xid(13, 0))
    assert rig.finding.count == 3
    rig.run(60)
    assert not rig.findings


def test_in_the_node_scope_events_of_all_gpus_add_up():
    rig = Rig(policy("scope: node, xid: 13, count: 2, within: 1m"))
    rig.log(xid(13, 0), xid(13, 1))
    assert rig.finding.subject == "n1"


def test_an_sxid_is_about_the_node():
    rig = Rig(policy("xid: ['sxid:20034']"))
    rig.log(Event("sxid", code=20034, pci="0000:05:00"), Event("sxid", code=20034, pci="0000:06:00"))
    assert (rig.finding.scope, rig.finding.count) == (Scope.NODE, 2)


def test_an_event_counts_only_while_its_guard_is_known_true():
    rig, counts = Rig(policy("xid: 13, when: util > 0.5")), []
    for util in (None, 0, 1, 0, 1):
        rig.send(gpu(util=util), events=[xid(13)])
        counts.append(sum(finding.count for finding in rig.findings))
    assert counts == [0, 0, 1, 1, 2]


@pytest.mark.parametrize("trigger", ["when: lost", "xid: 79"])
@pytest.mark.parametrize("key", ["match", "exclude"])
@pytest.mark.parametrize(
    "selector", ["nodes: 'n[1-1]'", "model: '*h100'", "team: vision", "labels: {pool: train}", "partition: batch"]
)
def test_selectors_decide_where_findings_open(trigger, key, selector):
    rig = Rig(policy(f"{trigger}, {key}: {{{selector}}}"))
    node = rig.engine.fleet.add_node("n1")
    node.facts = Facts("n1", {"pool": "train"}, ("batch",))
    rig.send(gpu(jobs=[Job("1", "vision")], lost=1), events=[xid(79)])
    rig.send(gpu(model="A100", lost=1), events=[xid(79)], node="n2")
    assert rig.finding.node == ("n1" if key == "match" else "n2")


def test_a_dry_run_finding_is_marked_as_one():
    rig = Rig(policy("when: lost, action: cordon, dry_run: true"))
    rig.send(gpu(lost=1))
    assert rig.finding.dry_run and rig.finding.action is Action.CORDON


def test_a_finding_explains_itself():
    rig = Rig(policy("when: temperature > 90 or power > 900"))
    rig.send(gpu(3, jobs=[Job("4711")], temperature=97))
    assert rig.finding.summary == "GPU 3: temperature > 90 or power > 900 (temperature = 97)"
    assert rig.finding.evidence.values == {"temperature": 97, "power": None}
    assert rig.finding.evidence.jobs == [Job("4711")]


def test_a_site_check_opens_and_clears():
    rig = Rig(policy("scope: node, when: check.scratch >= 2, clear: 20s"))
    rig.send(signals={"check.scratch": 2, "check.other": 0})
    assert rig.finding.subject == "n1"
    rig.run(30, signals={"check.scratch": 1})
    assert not rig.findings


def test_a_configured_signal_works_in_a_window_of_the_port_scope():
    registry = Registry([Signal("flaps", Scope.PORT, Unit.COUNTER)])
    rig = Rig(policy("scope: port, when: 'increase(flaps[5m]) > 2'", registry=registry))
    for count in (10, 13):
        rig.run(10, ports=[Port("ib0", {"flaps": 50}), Port("ib1", {"flaps": count})])
    assert rig.finding.subject == "ib1"


def test_a_source_that_omits_free_gpus_frees_them_only_once_it_has_named_a_job():
    rig = Rig(policy("when: not allocated"))
    rig.send(gpu(0), gpu(1), omits_free=True)
    assert not rig.findings
    rig.send(gpu(0, jobs=[Job("1")]), gpu(1), omits_free=True)
    assert rig.finding.subject == "GPU-1"


@pytest.fixture
def job_rig():
    rig = Rig(policy("scope: job, when: gpus >= 1, action: cordon, match: {nodes: 'n[1-2]'}"))
    for node in ("n1", "n2"):
        rig.send(gpu(jobs=[Job("7")]), node=node)
    return rig


@pytest.mark.parametrize("restart", [False, True])
def test_a_jobs_finding_covers_all_its_nodes_and_ends_with_it(job_rig, restart):
    if restart:
        job_rig.restart()
    job_rig.send(gpu(jobs=[]), node="n1")
    assert (job_rig.finding.node, job_rig.finding.nodes) == (None, ["n1", "n2"])
    job_rig.send(gpu(jobs=[]), node="n2")
    assert not job_rig.findings and not job_rig.engine.fleet.jobs


def rebuilt(old):
    rig = Rig(old.engine.policy)
    for node in old.engine.fleet.nodes.values():
        mark = Mark(MARK_VERSION, "c", tuple(restore.to_mark(case.finding) for case in node.findings.values()))
        restore.rebuild(rig.engine, rig.engine.fleet.add_node(node.name), mark, rig.now)
    return rig


def test_marks_on_several_nodes_rebuild_one_job_finding(job_rig):
    assert rebuilt(job_rig).finding.nodes == ["n1", "n2"]


def test_a_mark_is_rebuilt_before_the_model_that_its_rule_matches_is_known():
    rig = Rig(policy("xid: 79, action: cordon, match: {model: '*H100*'}"))
    rig.send(gpu(), events=[xid(79)])
    assert rebuilt(rig).finding.subject == "GPU-0"


def test_a_reload_keeps_windows_and_timers():
    rig, rule = Rig(policy("when: 'avg(util[2m]) > 0.5', for: 1m")), "when: 'avg(util[2m]) > 0.5', for: 1m"
    rig.run(110, gpu(util=1))
    rig.engine.set_policy(policy(f"{rule}, action: cordon"), rig.now)
    rig.run(10, gpu(util=1))
    assert rig.out


@pytest.mark.parametrize(
    ("rule", "actions"),
    [("when: lost, action: taint", [Action.TAINT]), ("when: lost, exclude: {nodes: n1}", []), ("xid: 79", [])],
)
def test_a_reload_gives_findings_the_new_terms_or_retires_them(rule, actions):
    rig = Rig(policy("when: lost"))
    rig.send(gpu(lost=1))
    rig.engine.set_policy(policy(rule), rig.now)
    rig.run(20, gpu(lost=1))
    assert [finding.action for finding in rig.findings] == actions


def test_a_rule_that_becomes_manual_stops_a_soak():
    rig = Rig(policy("xid: 79"))
    rig.log(xid(79), boot_id="a")
    rig.run(60, gpu(), boot_id="b")
    rig.engine.set_policy(policy("xid: 79, clear: manual"), rig.now)
    rig.run(700, gpu(), boot_id="b")
    assert rig.findings
