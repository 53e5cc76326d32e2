"""The reply to a report, and what becomes of a drain that a node wrote on the strength of it."""

import pytest

from healthguard.model.directive import BY_NODE
from healthguard.model.findings import Action, Severity
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event, Gpu, Report
from healthguard.model.scheduling import MARK_VERSION, Mark, MarkedFinding, Owner
from healthguard.model.selector import Selector
from healthguard.model.signals import Scope
from tests.core.cluster import Cluster
from tests.core.world import FATAL, World, names

POLICY = """
version: 1
xid_classes: {fatal: [13]}
rules:
  - {name: plain, xid: [fatal], severity: page, action: cordon}
  - {name: by-model, xid: [92], severity: page, action: cordon, match: {model: "*H100*"}}
  - {name: elsewhere, xid: [92], severity: page, action: cordon, exclude: {nodes: gpu1}}
  - {name: trial, xid: [92], severity: page, action: cordon, dry_run: true}
  - {name: counted, xid: [92], count: 2, within: 1h, severity: page, action: cordon}
  - {name: guarded, xid: [92], when: util > 0, severity: page, action: cordon}
  - {name: mild, xid: [92], severity: ticket, action: avoid}
  - {name: left, when: left_behind, severity: ticket, action: cordon}
"""


def on_slurm(**terms):
    return World(Cluster("slurm", names(4), drains=True), **terms)


def directive(world, name):
    return world.directive(name)


def agent_reports(world, name, *codes, boot_id="boot-1"):
    events = [Event(code=code, index=0) for code in codes]
    report = Report(name, boot_id, source="agent", gpus=[Gpu(f"GPU-{name}", 0)], events=events)
    world.apply(report)
    world.settle()


def drains_itself(world, name):
    finding = MarkedFinding("fatal", Scope.GPU, f"GPU-{name}", Severity.PAGE, Action.CORDON, world.now, "boot-1")
    mark = Mark(MARK_VERSION, "default", (finding,), {BY_NODE: "boot-1"})
    world.cluster.edit(name, stopped_by=Owner.US, mark=mark)


def test_the_table_has_the_rules_that_the_node_can_apply_alone():
    world = on_slurm(policy=POLICY)
    assert [trigger.rule for trigger in world.directive("gpu1").triggers] == ["plain", "left"]
    gpus = [Gpu("GPU-a", 0, model="NVIDIA H100"), Gpu("GPU-b", 1, model="NVIDIA A10")]
    world.core._engine.ingest(Report("gpu1", gpus=gpus), world.now)
    told = world.directive("gpu1")
    assert {one.rule: one.gpus for one in told.triggers} == {"plain": None, "by-model": ("GPU-a",), "left": None}
    assert told.xid_classes == (("xid", 13, "fatal"),)
    world.reload("{version: 1, rules: [{name: mild, xid: [92], severity: ticket}]}")
    assert world.directive("gpu1").triggers == ()


def test_the_mode_is_the_nodes_own():
    world = on_slurm(enforce_on=Selector(nodes=HostSet("gpu1")))
    world.report("stranger")
    assert [directive(world, name).mode for name in ("gpu1", "gpu2", "stranger")] == ["enforce", "notify", "notify"]


def test_orders_overrides_and_a_limit_shared_with_another_scheduler():
    world = World(Cluster("slurm", names(3), drains=True), Cluster("kubernetes", ["k1"]))
    for name in ("k1", "gpu1", "gpu2"):
        world.xid(FATAL, name)
    out, kept = directive(world, "gpu1"), directive(world, "gpu2")
    assert out.out and out.max_out == 1 and out.causes[0].shown and "Xid 79" in out.reason
    assert kept.over_limit and not kept.out and directive(world, "k1").slurm_name is None


def test_a_drain_from_a_boot_that_has_yet_to_report_is_one_finding_with_its_event():
    world = on_slurm()
    world.cluster.edit("gpu1", boot=0)
    agent_reports(world, "gpu1", boot_id="boot-0")
    world.crash()
    world.cluster.edit("gpu1", boot=2)
    finding = MarkedFinding("fatal", Scope.GPU, "GPU-gpu1", Severity.PAGE, Action.CORDON, world.now, "boot-2")
    world.cluster.edit("gpu1", stopped_by=Owner.US, mark=Mark(MARK_VERSION, "default", (finding,), {BY_NODE: "boot-2"}))
    world.start()
    assert world.out == {"gpu1"}
    agent_reports(world, "gpu1", FATAL, boot_id="boot-2")
    (found,) = world.findings()
    assert found.summary.startswith("GPU 0: Xid 79") and found.repaired is None and world.opened() == 1


def test_drains_that_nodes_wrote_do_not_stretch_the_limit():
    world = on_slurm()
    for name in names(3):
        drains_itself(world, name)
    world.settle()
    assert world.out == {"gpu1", "gpu2"}


@pytest.mark.parametrize("story", ["unseen", "adopted", "ordered"])
def test_an_event_that_arrives_after_a_persons_resume_is_old_news(story):
    world = on_slurm()
    agent_reports(world, "gpu1", *[FATAL] * (story == "ordered"))
    if story != "adopted":
        world.crash()
    if story != "ordered":
        drains_itself(world, "gpu1")
    if story == "adopted":
        world.settle()
    world.cluster.uncordon("gpu1")
    world.settle() if story == "adopted" else world.start()
    agent_reports(world, "gpu1", FATAL)
    agent_reports(world, "gpu1")
    assert not world.out and not world.findings() and world.cluster["gpu1"].mark is None
    agent_reports(world, "gpu1", FATAL)
    assert world.out == {"gpu1"}
