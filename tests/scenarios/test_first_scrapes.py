"""An exporter's first scrape of a node, and nodes that have no exporter, with the whole core around them."""

import pytest
from msgspec.structs import replace

from healthguard.core.inputs import NodesListed
from healthguard.model.report import Gpu, Report
from healthguard.model.scheduling import NodeView
from tests.core.cluster import Cluster, Machine
from tests.core.world import MINUTE, World, names
from tests.rules.rig import builtin

WORKING = {"util": 0.9, "ecc_uncorrectable": 0}


def scrape(world, name, xid):
    gpu = Gpu(f"GPU-{name}", 0, signals=WORKING, last_xid=xid)
    world.apply(Report(name, source="exporter", omits_free=True, gpus=[gpu]))
    world.settle()


def made_at(monkeypatch, time):
    view = Machine.view
    monkeypatch.setattr(Machine, "view", lambda machine: replace(view(machine), created_at=time))


@pytest.fixture
def world():
    return World(Cluster("k8s", names(4)), policy=builtin())


@pytest.mark.parametrize(("age", "rule"), [(10 * MINUTE, "fatal-xid"), (600 * MINUTE, "degrading-xid")])
def test_an_xid_is_new_on_a_node_that_was_just_made(world, monkeypatch, age, rule):
    made_at(monkeypatch, world.now - age)
    world.cluster.nodes["new"] = Machine("new")
    world.cluster.observer.changed(world.cluster["new"].view())
    scrape(world, "new", 119)
    assert world.rules("new") == {rule}


def test_at_the_first_start_no_node_is_new(world, monkeypatch):
    made_at(monkeypatch, world.now - MINUTE)
    world.lose_database()
    scrape(world, "gpu1", 48)
    assert world.rules("gpu1") == {"degrading-xid"}


def test_nor_is_one_in_the_first_list_of_a_recorded_scheduler(world):
    view = NodeView(name="old", gpus=1, created_at=world.now - MINUTE)
    world.apply(NodesListed("recorded", [view], complete=False))
    scrape(world, "old", 48)
    assert world.rules("old") == {"degrading-xid"}


def test_an_xid_is_new_after_a_reboot(world):
    world.reboot("gpu1")
    scrape(world, "gpu1", 119)
    assert world.out == {"gpu1"}


def test_after_a_lost_database_the_marks_xid_gets_no_ticket_that_says_the_gpu_works(world):
    scrape(world, "gpu1", 0)
    scrape(world, "gpu1", 119)
    world.lose_database()
    scrape(world, "gpu1", 119)
    assert (world.out, world.rules("gpu1")) == ({"gpu1"}, {"fatal-xid"})


@pytest.mark.parametrize(("gpus", "rules"), [(0, set()), (8, {"silent-telemetry"})])
def test_a_node_that_hands_its_gpus_to_vms_is_not_silent(world, gpus, rules):
    world.cluster.edit("gpu1", gpus=gpus, labels={"nvidia.com/gpu.workload.config": "vm-passthrough"})
    world.wait(20 * MINUTE)
    assert world.rules("gpu1") == rules


def test_a_finding_names_the_failed_watch_though_another_source_reports_too(world):
    failed = Gpu("GPU-1", 0, signals={"vendor_unhealthy": 1}, notes={"vendor_unhealthy": "watch MEM"})
    for _ in range(4):
        world.apply(Report("gpu1", source="exporter", omits_free=True, gpus=[failed]))
        world.apply(Report("gpu1", source="agent", gpus=[Gpu("GPU-1", 0, signals=WORKING)]))
        world.wait(MINUTE)
    (finding,) = world.findings("gpu1")
    assert finding.summary.endswith(": watch MEM")
