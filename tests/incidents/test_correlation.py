import pytest
from pydantic import ValidationError

from healthguard.adapters.notifiers.details import describe
from healthguard.config.sections import IncidentsSection
from healthguard.core.options import SWITCH_LABELS
from healthguard.model.report import Gpu, Port, Report
from healthguard.model.selector import Facts
from tests.core.cluster import Cluster
from tests.core.world import FATAL, HOUR, MINUTE, NOTED, RULES, WORN, World, names

PORT_RULES = """\
  - {name: port-errors, scope: port, when: errors > 9, clear: 1m, severity: ticket}
  - {name: port-down, scope: port, when: up == 0, clear: 1m, severity: ticket}
"""


def fleet(leaves="aaabbbcc"):
    world = World(Cluster("k8s", names(len(leaves))), policy=RULES + PORT_RULES, max_out="100%")
    for node, leaf in zip(names(len(leaves)), leaves, strict=True):
        world.cluster.edit(node, labels={SWITCH_LABELS[0]: f"leaf-{leaf}"})
    return world


def fail(world, node, **signals):
    world.core.apply(Report(node, ports=[Port("mlx5_0/1", signals, firmware="28.1")]), world.now)
    world.wait(MINUTE)


def tickets(world):
    return {",".join(one.nodes): one.summary for one in world.firing("tickets")}


@pytest.mark.parametrize("restart", [False, True])
def test_port_faults_under_one_switch_are_one_ticket_that_names_it(restart):
    world = fleet()
    fail(world, "gpu1", errors=50)
    fail(world, "gpu4", up=0)
    if restart:
        world.restart()
    fail(world, "gpu2", up=0)
    world.wait(HOUR)
    fail(world, "gpu3", errors=50)
    found = tickets(world)
    assert found.keys() == {"gpu1,gpu2,gpu3", "gpu4"}
    assert "The failing ports of gpu[1-3] share the leaf switch leaf-a." in found["gpu1,gpu2,gpu3"]
    assert "switch" not in found["gpu4"]
    assert world.status()["gpu4"].switch == "leaf-b"


def test_a_switch_is_named_only_for_the_nodes_that_share_it():
    world = fleet()
    for node in ("gpu1", "gpu4", "gpu7"):
        fail(world, node, up=0)
    assert "switch" not in tickets(world)["gpu1,gpu4,gpu7"]
    fail(world, "gpu5", up=0)
    assert "of gpu[4-5] share the leaf switch leaf-b." in tickets(world)["gpu1,gpu4,gpu5,gpu7"]


def test_gpu_faults_are_not_the_switchs():
    world = fleet()
    world.xid(WORN, "gpu1")
    world.xid(NOTED, "gpu2", "gpu3")
    world.wait(MINUTE)
    assert tickets(world).keys() == {"gpu1", "gpu2,gpu3"}
    assert "switch" not in str(tickets(world))


def test_the_configuration_goes_before_slurm_and_slurm_before_the_default_label():
    section = IncidentsSection(switch={"nodes": {"sw1": "gpu[1-2]"}, "feature": "leaf*", "label": "tor"})
    switches = section.compile(None).switches
    labels = {SWITCH_LABELS[1]: "usual"}
    assert switches.of(Facts("gpu1", labels, switches=("s0",))) == ["sw1"]
    assert switches.of(Facts("x", {"tor": "t"}, features=("ib", "leaf7"))) == ["t", "leaf7"]
    assert switches.of(Facts("x", labels, switches=("s0",))) == ["s0"]
    assert switches.of(Facts("x", labels)) == ["usual"]
    with pytest.raises(ValidationError, match="what names a leaf switch"):
        IncidentsSection(switch={})


def install(world, drivers):
    for node, driver in zip(names(len(drivers)), drivers, strict=True):
        gpus = [Gpu(f"GPU-{node}", 0, vbios="96.0")]
        world.core.apply(Report(node, versions={"driver": driver, "agent": "1"}, gpus=gpus), world.now)


@pytest.mark.parametrize(
    ("drivers", "said"),
    [("99955555", "All have driver 9, against 1 of 6 other nodes."), ("99999555", None), ("98555555", None)],
    ids=["rare", "usual", "not shared"],
)
@pytest.mark.parametrize("restart", [False, True])
def test_a_shared_version_is_named_only_if_the_rest_mostly_lack_it(drivers, said, restart):
    world = fleet()
    install(world, drivers)
    world.settle()
    if restart:
        world.restart()
    world.xid(FATAL, "gpu1", "gpu2")
    [page] = world.firing()
    assert said in page.summary if said else "All have" not in page.summary
    assert describe(page.findings[0], page)["versions"] == "driver 9, vbios 96.0"


def test_the_count_follows_an_upgrade():
    world = fleet()
    install(world, "99955555")
    world.xid(FATAL, "gpu1", "gpu2")
    install(world, "99999999")
    world.xid(FATAL, "gpu3")
    world.wait(MINUTE)
    [page] = world.firing()
    assert len(page.nodes) == 3
    assert "All have" not in page.summary


def test_a_ports_finding_has_its_firmware():
    world = fleet()
    install(world, "5")
    fail(world, "gpu1", up=0)
    assert world.findings()[0].evidence.versions == {"driver": "5", "nic_firmware": "28.1"}


def test_wiring_outlives_a_restart_and_a_source_that_does_not_know_it():
    world = fleet()
    world.report("gpu1", nvlink_peers=["nvswitch"], nic="mlx5_3")
    world.report("gpu1", vbios="96.0")
    world.settle()
    world.restart()
    [gpu] = world.status()["gpu1"].gpus
    assert (gpu.nvlink_peers, gpu.nic) == (["nvswitch"], "mlx5_3")
