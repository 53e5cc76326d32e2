"""Nodes that are short of GPUs or ports from their first report, and the healthy nodes that look like them."""

import numpy as np
import pytest
from msgspec.structs import replace

from healthguard.config.policies import load_policy
from healthguard.core.fleet import expected
from healthguard.core.fleet.offers import offer_of
from healthguard.core.rules import restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import MigSlice, Port, Report
from healthguard.model.scheduling import NodeView
from healthguard.model.signals import Registry, Scope, Signal, Unit
from tests.rules.rig import Rig, gpu, policy, port, xid

SLURM = {"gpus": 8, "whole_gpus": 8, "gpus_configured": True}


class Nodes(Rig):
    """The nodes n1, n2 and so on, each of which repeats its report every 100 s."""

    def __init__(self, *sizes, rules=None, **fields):
        super().__init__(rules, interval=100)
        self.reports = {}
        for number, size in enumerate(sizes, 1):
            self.reports[f"n{number}"] = Report(f"n{number}", **fields)
            self.resize(f"n{number}", size)

    def resize(self, name, size):
        self.change(name, gpus=[replace(gpu(number), uuid=f"GPU-{name}-{number}") for number in range(size)])

    def change(self, name, **fields):
        self.reports[name] = replace(self.reports[name], **fields)

    def offer(self, *names, **fields):
        fleet = self.engine.fleet
        for name in names or self.reports:
            view = NodeView(name=name, **fields)
            fleet.set_offer(fleet.find(name) or fleet.add_node(name), offer_of({"slurm": view}, view.labels))

    def wait(self, seconds=800):
        for _ in range(seconds // 100):
            self.now += 100
            for report in self.reports.values():
                self.engine.ingest(report, self.now)
            self.advance()
        return sorted((finding.node, finding.rule) for finding in self.findings)

    def keep_only_n1(self):
        for name in self.reports.keys() - {"n1"}:
            restore.forget(self.engine, self.engine.fleet.find(name), self.now)
            del self.reports[name]

    def release(self):
        self.engine.clearer.release(self.node, self.now)


def short(count, rule="gpu-count-low"):
    return [(f"n{number}", rule) for number in range(1, count + 1)]


@pytest.mark.parametrize(
    ("sizes", "blamed"),
    [
        ([7, 8, 8, 8], 1),
        ([7, 8, 8], 0),
        ([7, 7, *[8] * 6], 2),
        ([7, 7, *[8] * 5], 0),
        ([3, 4, 4, 4, *[8] * 5], 1),
        ([6, 8, 8, 8], 1),
        ([6, 6, *[8] * 12], 0),
        ([4, 2, 1, *[8] * 12], 0),
        ([8, 10, 10, 10], 0),
        ([3, 0, 8, 8, 8], 0),
    ],
)
def test_similar_nodes(sizes, blamed):
    nodes = Nodes(*sizes)
    assert (nodes.wait(), nodes.out) == (short(blamed), False)


@pytest.mark.parametrize(
    ("sizes", "source", "view", "found"),
    [
        ([7], "exporter", SLURM, short(1, "absent-gpu-offered")),
        ([4, 8], "agent", SLURM, short(1, "absent-gpu-offered")),
        ([0, 8], "agent", SLURM, short(1, "absent-gpu-offered")),
        ([7, 8], "agent", {"gpus": 8}, short(1, "absent-gpu-offered")),
        # The source may list only some GPUs, or the count may include shares.
        ([4, 8], "exporter", SLURM, short(1)),
        ([7], "agent", {"gpus": 8}, short(1)),
        ([8], "exporter", {"gpus": 10, "whole_gpus": 10}, short(1)),
        ([7, 7, 7, 8], "agent", SLURM, short(3)),
        ([7, 7, 7], "agent", SLURM, []),
        ([4, 4, 4, 8, 8, 8, 8], "exporter", SLURM, []),
        ([4], "agent", {"gpus": 16}, []),
        ([8], "agent", {"gpus": 10, "gpus_sliced": True}, []),
        ([8], "agent", {"gpus": 4, "whole_gpus": 4}, []),
        # No job would get the GPU that is not there.
        ([7], "agent", {"gpus": 8, "whole_gpus": 8, "withheld_gpus": 1}, short(1)),
        ([7], "agent", {"gpus": 32, "whole_gpus": 8, "withheld_gpus": 4}, short(1)),
        ([4], "agent", {"gpus": 4, "labels": {"karpenter.k8s.aws/instance-gpu-count": "8"}}, short(1)),
        ([2], "agent", {"labels": {"nvidia.com/gpu.count": "14", "nvidia.com/mig.config": "all-1g.5gb"}}, []),
        ([8], "agent", {"labels": {"nvidia.com/gpu.count": "many"}}, []),
    ],
)
def test_a_scheduler(sizes, source, view, found):
    nodes = Nodes(*sizes, source=source)
    nodes.offer(**view)
    assert nodes.wait(1100) == found


@pytest.mark.parametrize(
    ("view", "summary"),
    [
        ({"gpus": 7}, "has 7 of 8 GPUs: 3 similar nodes have 8"),
        ({"labels": {"nvidia.com/gpu.count": "8"}}, "has 7 of 8 GPUs: its label nvidia.com/gpu.count says 8"),
        ({"gpus": 8, "withheld_gpus": 1}, "has 7 of 8 GPUs: its scheduler, slurm, says 8"),
        (SLURM, "has 7 of 8 GPUs: slurm would hand out 8"),
    ],
)
def test_the_finding_says_where_the_number_came_from(view, summary):
    nodes = Nodes(7, 8, 8, 8)
    nodes.offer("n1", **view)
    nodes.wait()
    assert nodes.finding.summary == summary
    nodes.resize("n1", 8)
    assert (nodes.wait(), nodes.node.notes, nodes.node.record.baselines) == ([], {}, {})


def test_nodes_of_another_model_do_not_show_that_a_list_is_incomplete():
    nodes = Nodes(4, 8, 8, source="agent")
    nodes.change("n1", gpus=[gpu(number, model="AMD Instinct MI300A") for number in range(4)])
    nodes.offer(**SLURM)
    assert (nodes.wait(), nodes.out) == (short(1), False)


def test_a_fleet_that_is_too_large_for_one_interval(monkeypatch):
    monkeypatch.setattr(expected, "MAX_AT_ONCE", 2)
    assert Nodes(8, 8, 8, 8, 7).wait(1300) == [("n5", "gpu-count-low")]


def test_a_short_node_does_not_become_the_norm():
    nodes = Nodes(7, 8, 8, 8)
    nodes.wait()
    nodes.keep_only_n1()
    nodes.restart()
    assert nodes.wait(2000) == short(1)
    nodes.resize("n1", 8)
    assert nodes.wait(500) == []


def test_a_node_stays_out_when_others_turn_out_as_short_and_returns_when_its_gres_is_corrected():
    nodes = Nodes(7, 8, 8, 8)
    nodes.offer(**SLURM)
    nodes.wait()
    nodes.keep_only_n1()
    nodes.reports |= {name: report for name, report in Nodes(7, 7, 7).reports.items() if name != "n1"}
    nodes.offer(**SLURM)
    assert nodes.wait() == short(1, "absent-gpu-offered")
    nodes.offer("n1", gpus=7, whole_gpus=7, gpus_configured=True)
    assert ("n1", "absent-gpu-offered") not in nodes.wait() and not nodes.out


def test_a_count_that_a_person_has_configured_beats_similar_nodes():
    nodes = Nodes(7, 8, 8, 8)
    assert nodes.wait() == short(1)
    nodes.offer("n1", gpus=7, whole_gpus=7, gpus_configured=True)
    assert nodes.wait() == []


def test_nothing_clears_after_a_restart_until_the_scheduler_has_been_read():
    nodes = Nodes(7)
    nodes.offer(**SLURM)
    nodes.engine.fleet.update(nodes.node, schedulers={"slurm": "n1"})
    nodes.wait()
    nodes.restart()
    assert nodes.wait(1500) == short(1, "absent-gpu-offered")


@pytest.mark.parametrize("first", [7, 8])
def test_a_release_accepts_the_count_until_the_node_has_more(first):
    nodes = Nodes(first, 8, 8, 8)
    nodes.offer(**SLURM)
    nodes.wait(100)
    nodes.resize("n1", 7)
    assert nodes.wait() == short(1, "absent-gpu-offered" if first == 7 else "gpu-missing")
    nodes.release()
    assert nodes.wait(100) == []
    nodes.restart()
    nodes.offer(**SLURM)
    assert nodes.wait() == []
    nodes.resize("n1", 8)
    assert (nodes.wait(200), nodes.node.record.baselines) == ([], {})


def test_a_gpu_that_only_an_event_names_is_not_counted_again():
    nodes = Nodes(7, 8, 8, 8)
    nodes.log(xid(79, 7))
    assert nodes.wait() == short(1, "fatal-xid")


def test_a_gpu_that_leaves_during_the_first_boot_is_found():
    nodes = Nodes(8, 8, 8, 8)
    nodes.change("n1", uptime=10)
    nodes.wait(100)
    nodes.change("n1", uptime=None)
    nodes.resize("n1", 7)
    assert nodes.wait(1000) == short(1)


def test_a_partial_source_a_last_short_list_and_a_source_without_gpus_blame_nobody():
    nodes = Nodes(8, 7, 8, 8, 8, 8, source="agent")
    nodes.offer(**SLURM)
    nodes.change("n3", gpus=None, ports=[port(0)])
    nodes.wait(100)
    del nodes.reports["n2"]
    nodes.resize("n1", 7)
    nodes.change("n1", source="exporter")
    assert nodes.wait() == []


@pytest.mark.parametrize(("source", "blamed"), [("agent", 1), ("exporter", 0)])
def test_only_the_agent_is_expected_to_list_every_gpu_under_mig(source, blamed):
    nodes = Nodes(7, 8, 8, 8, source=source)
    nodes.change("n1", gpus=[replace(one, mig=[MigSlice(1)]) for one in nodes.reports["n1"].gpus])
    assert nodes.wait() == short(blamed)


def test_a_device_plugin_that_restarts_withholds_nothing_for_long():
    nodes = Nodes(8)
    nodes.offer(gpus=8, whole_gpus=8, withheld_gpus=8)
    nodes.wait(300)
    nodes.offer(gpus=0, withheld_gpus=0)
    assert nodes.wait(1000) == []


def test_a_policy_can_give_the_numbers_and_a_report_cannot():
    rules = policy("scope: node, when: gpu_count < 8", "scope: node, when: ports_up < 2")
    nodes = Nodes(4, 8, 8, rules=rules, signals={"gpu_count": 8, "ports_up": 2}, ports=[port(0), port(1)])
    nodes.change("n2", ports=[port(0), port(1, up=0)])
    nodes.change("n3", ports=[port(0), Port("mlx5_1/1", {"ignored": 1})])
    assert nodes.wait(100) == [("n1", "r0"), ("n2", "r1")]


def test_a_sites_own_signal_says_how_many_gpus_to_expect():
    registry = Registry([Signal("gpu_count_expected", Scope.NODE, Unit.NUMBER)])
    nodes = Nodes(4, 8, rules=load_policy([], registry=registry), signals={"gpu_count_expected": 8})
    assert nodes.wait() == short(1)
    assert nodes.finding.summary == "has 4 of 8 GPUs: the site's signal gpu_count_expected says so"


@pytest.mark.parametrize("gpus", [None, []])
def test_a_failed_driver_is_one_finding_and_the_node_stays_out_until_every_gpu_is_back(gpus):
    nodes = Nodes(8, 8, 8, 8, source="agent")
    nodes.offer(**SLURM)
    nodes.wait(100)
    nodes.change("n1", gpus=gpus, signals={"driver_failed": 1})
    assert nodes.wait(1500) == short(1, "driver-failed")
    nodes.change("n1", signals={"driver_failed": 0})
    nodes.resize("n1", 7)
    assert all(nodes.wait(100) and nodes.out for _ in range(8))
    assert nodes.rules == ["gpu-missing"]
    nodes.resize("n1", 8)
    assert nodes.wait(500) == []


def with_ports(first, count=5):
    nodes = Nodes(*[1] * count, ports=[*map(port, range(4)), port(4, up=0)])
    nodes.change("n1", ports=first)
    return nodes


ONE_DOWN, ONE_LESS = [port(0, up=0), *map(port, (1, 2, 3))], [*map(port, (1, 2, 3))]


@pytest.mark.parametrize(
    "ports",
    [
        [port(0, up=0), *map(port, (1, 2, 3, 4))],
        [*map(port, (1, 2, 3, 7))],
        [port(0, up=0, model="another"), *ONE_LESS],
        [Port("mlx5_0/1", {"ignored": 1}), *ONE_LESS],
        [port(0), port(1)],
        None,
    ],
)
def test_a_node_that_is_cabled_numbered_or_built_in_another_way_is_not_blamed(ports):
    assert with_ports(ports).wait() == []


@pytest.mark.parametrize(("ports", "rule"), [(ONE_DOWN, "port-down"), (ONE_LESS, "port-count-low")])
@pytest.mark.parametrize("is_released", [False, True])
def test_a_port_stays_expected_until_it_is_up_or_the_node_is_released(ports, rule, is_released):
    nodes = with_ports(ports)
    assert nodes.wait() == short(1, rule)
    assert "mlx5_0/1" in nodes.finding.summary
    if is_released:
        nodes.release()
    else:
        nodes.keep_only_n1()
    nodes.restart()
    assert nodes.wait() == ([] if is_released else short(1, rule))
    nodes.change("n1", ports=[*map(port, range(4))])
    assert nodes.wait(500) == []


def test_a_missing_port_has_one_finding_and_none_after_a_release():
    nodes = with_ports([*map(port, range(4))])
    nodes.wait(100)
    nodes.change("n1", ports=ONE_LESS)
    assert nodes.wait() == short(1, "port-missing")
    nodes.release()
    assert nodes.wait() == []


@pytest.mark.parametrize(
    ("readings", "falls"),
    [
        ("a1 a0 a0 a1 a0", 2),
        ("a1 b0 a1 b0 a1 b0", 0),
        ("a1 b1 a0 a1 b0 b1", 1),
        ("b1 agent1 agent0 b1 agent1 agent0", 2),
        ("a1 gap a0", 0),
        ("a1 a0 gap b1 b0", 2),
        ("a1 boot a0 a1 a0", 0),
    ],
)
def test_falls(readings, falls):
    rig, boot = Rig(), "first"
    for word in readings.split():
        rig.run(400 if word == "gap" else 10)
        if word == "boot":
            boot = "second"
        elif word != "gap":
            rig.send(ports=[port(0, up=int(word[-1]))], source=word[:-1], boot_id=boot)
    assert rig.engine.fleet.tables[Scope.PORT].current([0], rig.now)[0]["falls"] == falls


def test_frames_find_a_short_node_a_dead_port_and_a_flapping_one():
    nodes = Nodes(7, 8, 8, 8, 8, ports=[port(0), port(1)])
    nodes.engine = RuleEngine(nodes.engine.policy, nodes.engine.timing, takes_frames=True)
    nodes.change("n2", ports=[port(0, up=0), port(1)])
    nodes.wait(100)
    gpus = FrameIndex(Scope.GPU, "", [(name, 0) for name in nodes.reports])
    ports = FrameIndex(Scope.PORT, "", [("n2", 0), ("n3", 0)])
    for step in range(10):
        nodes.now += 100
        nodes.engine.ingest_frame(Frame(nodes.now, gpus, ["temperature"], np.full((1, 5), 50.0)), nodes.now)
        nodes.engine.ingest_frame(Frame(nodes.now, ports, ["up"], np.array([[0.0, step % 2]])), nodes.now)
        nodes.advance()
    assert nodes.wait(0) == [("n1", "gpu-count-low"), ("n2", "port-down"), ("n3", "port-flapping")]


@pytest.mark.parametrize("down", [{"gpus": 8, "whole_gpus": 8, "withheld_gpus": 8}, {"gpus": 0, "withheld_gpus": 0}])
def test_a_short_node_stays_out_while_its_device_plugin_is_down(down):
    nodes = Nodes(7, 8, 8, 8)
    nodes.offer(gpus=8, whole_gpus=8, withheld_gpus=0)
    nodes.wait()
    nodes.offer("n1", **down)
    assert nodes.wait(2000) == short(1, "absent-gpu-offered")
    nodes.offer("n1", gpus=7, whole_gpus=7, withheld_gpus=0)
    assert nodes.wait(1000) == short(1)


def test_a_list_of_half_the_gpus_may_be_the_exporters_doing():
    nodes = Nodes(4, 8, source="exporter")
    nodes.offer(**SLURM)
    nodes.wait()
    assert nodes.finding.summary.endswith("says 8; or its source is set to list only some")


def test_an_exporters_slices_explain_the_count_until_mig_is_turned_off():
    nodes = Nodes(7, source="exporter", omits_free=True)
    whole = nodes.reports["n1"].gpus
    nodes.change("n1", gpus=[replace(whole[0], mig=[MigSlice(1), MigSlice(2)]), *whole[1:]])
    nodes.offer(gpus=8)
    assert nodes.wait() == []
    nodes.restart()
    nodes.offer(gpus=8)
    nodes.change("n1", gpus=whole)
    assert nodes.wait() == short(1)


@pytest.mark.parametrize("slices", [None, [MigSlice(1)]])
def test_an_exporter_leaves_the_agents_slices_alone(slices):
    rig, mig = Rig(), [MigSlice(1, "MIG-1", "3g.40gb")]
    rig.send(replace(gpu(), mig=mig), source="agent")
    rig.send(replace(gpu(), mig=slices), source="exporter", omits_free=True)
    assert rig.node.gpus[0].mig == mig


@pytest.mark.parametrize(("sizes", "found"), [([0, 0, 0, 0], short(1, "port-down")), ([0, 0, 0, 0, 8], [])])
def test_nodes_without_gpus_are_compared_only_where_no_gpu_is_seen(sizes, found):
    nodes = Nodes(*sizes, ports=[*map(port, range(4))])
    nodes.change("n1", ports=ONE_DOWN)
    assert nodes.wait() == found


def test_a_short_node_stays_short_while_the_sites_signal_is_stale_and_not_once_it_is_lower():
    registry = Registry([Signal("gpu_count_expected", Scope.NODE, Unit.NUMBER)])
    nodes = Nodes(4, rules=load_policy([], registry=registry), signals={"gpu_count_expected": 8})
    assert nodes.wait() == short(1)
    nodes.change("n1", signals={})
    assert nodes.wait(1500) == short(1)
    nodes.change("n1", signals={"gpu_count_expected": 4})
    assert nodes.wait() == []
