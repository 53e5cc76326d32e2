"""Links against their past and their siblings, the grace after a boot or reset, and notes."""

import pytest
from msgspec.structs import replace

from healthguard.adapters.formats.sections import Saved
from healthguard.core.rules.ingest.reports import MAX_NOTES
from healthguard.model.report import Event, MigSlice, Process, Report
from healthguard.tools.check import check
from tests.rules.rig import START, Rig, builtin, gpu, pci, policy, port


def snapshot(**fields):
    return check(Saved([Report("n1", **fields)]), builtin(), START)[0]


def suspects(**fields):
    return [finding.subject for finding in snapshot(**fields).pending]


def each(name, *values, **signals):
    return [gpu(number, **{name: value}, **signals) for number, value in enumerate(values)]


def speeds(*values, **fields):
    return [port(number, up=1, speed=value, **fields) for number, value in enumerate(values)]


@pytest.mark.parametrize(
    ("gpus", "expected"),
    [
        (each("pcie_width", 16, 8, 16, 16, util=1), [1]),
        (each("pcie_width", 16, 8, 16, 16, util=0), [1]),
        (each("pcie_width", 16, 8, 16, 8), []),
        (each("pcie_width", 8, pcie_width_max=16), []),
        ([*each("pcie_width", 16, 16, 16), gpu(3, pcie_width=8, pcie_width_max=8)], []),
        ([*each("pcie_width", 16, 16, 16), gpu(3, pcie_width=8, model="A10G")], []),
        ([*each("pcie_width", 16, 16, 16, util=1), gpu(3, pcie_width=8, util=0)], []),
        (each("nvlinks_up", 18, 18, 16, 18), [2]),
        (each("nvlinks_up", 18, 18, 18, 0), [3]),
        (each("nvlinks_up", 12, 12, 0), []),
        ([*each("nvlinks_up", 18, 18, 18), replace(gpu(3, nvlinks_up=0), mig=[])], []),
        (each("pcie_narrow", 1, missing=1, nvlinks_down=3), []),
    ],
)
def test_a_snapshot_is_judged_by_the_majority_of_siblings(gpus, expected):
    assert suspects(gpus=gpus) == [f"GPU-{number}" for number in expected]


@pytest.mark.parametrize(
    ("ports", "expected"),
    [
        (speeds(400, 200, 400), ["mlx5_1/1"]),
        (speeds(400, 400, 400, 200, 200), []),
        (speeds(400, 200, 400, model=None), []),
        ([*speeds(400, 400), port(2, up=1, speed=100, link_layer="ethernet")], []),
        ([*speeds(400, 400), port(2, up=0, speed=10)], []),
    ],
)
def test_ports_are_compared_with_their_own_kind(ports, expected):
    assert suspects(ports=ports) == expected


def test_the_past_outlives_a_restart_a_reboot_and_a_replacement():
    rig = Rig()
    rig.send(gpu(pcie_width=16, nvlinks_up=18), ports=speeds(400, 400), boot_id="a")
    rig.restart()
    new = replace(gpu(pcie_width=8, nvlinks_up=16), uuid="GPU-new")
    rig.run(620, new, ports=[*speeds(200), port(1, up=0)], boot_id="b")
    assert rig.rules == ["nvlink-down", "pcie-link-narrow", "port-down", "port-slow"]


def test_a_steady_node_is_not_stored_again():
    rig = Rig()
    for step in range(5):
        busy = replace(gpu(pcie_width=16 >> step), mig=[MigSlice(1, memory_used=step)], processes=[Process(step)])
        rig.run(10, busy, ports=speeds(400), uptime=1000 + step, notes={"check.a": str(step)})
        assert bool(rig.changes.take().records) is (step == 0)


def test_idling_neither_opens_nor_clears_a_narrow_link():
    rig = Rig()
    for width, util, found in ((16, 1, 0), (4, 0, 0), (4, 1, 1), (4, 0, 1), (16, 0, 0)):
        rig.run(700, gpu(pcie_width=width, util=util))
        assert len(rig.findings) == found


def test_mig_turns_off_the_links_at_both_ends():
    rig = Rig()
    rig.send(*each("nvlinks_up", 12, 12))
    rig.run(400, replace(gpu(0, nvlinks_up=0), mig=[]), gpu(1, nvlinks_up=0))
    assert not rig.findings
    rig.run(400, *each("nvlinks_up", 0, 0))
    assert rig.rules == ["nvlink-down"] * 2


def test_a_release_accepts_a_change_for_good_and_a_further_fall_is_news():
    rig, ports = Rig(), [*speeds(400, 400, 200), port(3, up=0)]
    rig.send(*each("pcie_width", 16, 16, 16), ports=speeds(400, 400, 400, 400))
    rig.run(620, *each("pcie_width", 16, 16, 8), ports=ports)
    assert len(rig.findings) == 3
    rig.engine.clearer.release(rig.node, rig.now)
    for _ in range(2):
        rig.run(700, *each("pcie_width", 16, 16, 8), ports=ports)
        assert not rig.findings
        rig.restart()
    rig.run(320, *each("pcie_width", 16, 16, 4))
    assert rig.rules == ["pcie-link-narrow"]


@pytest.mark.parametrize("known_before", [True, False])
def test_links_that_train_after_a_reboot_of_288_nodes_fire_nothing(known_before):
    rig = Rig(interval=60)

    def report(boot_id, uptime, links, errors, spare):
        gpus = each("nvlinks_up", 18, 18, links, nvlink_errors=errors)
        ports = [port(0, up=links == 18, link_downs=errors), port(1, up=spare)]
        for node in range(288):
            rig.engine.ingest(Report(f"n{node}", boot_id, gpus=gpus, ports=ports, uptime=uptime), rig.now)
        rig.run(60)
        assert not rig.findings

    if known_before:
        report("a", 10**6, 18, 0, 0)
    for minute in range(20):
        report("b", 30 + 60 * minute, 18 if minute > 3 else minute, 500 * min(minute, 4), minute == 1)


def test_a_reset_gives_the_neighbours_a_short_grace():
    rig = Rig(policy("when: nvlinks_down > 0"))
    rig.send(*each("nvlinks_up", 18, 18), events=[])
    rig.log(Event("gpu_reset", pci=pci(0)))
    rig.run(50, *each("nvlinks_up", 18, 0))
    assert not rig.findings
    rig.run(10, *each("nvlinks_up", 18, 0))
    assert rig.finding.subject == "GPU-1"


def test_an_uptime_that_is_stuck_gives_grace_once():
    rig = Rig()
    rig.run(310, gpu(lost=1), uptime=5)
    assert rig.rules == ["gpu-lost"]


def test_a_finding_has_the_notes_of_the_signals_that_it_reads():
    rig = Rig(policy("scope: node, when: check.fans >= 2"))
    rig.send(signals={"check.fans": 2, "check.disk": 0}, notes={"check.fans": "fan 3\x1b\nstopped", "check.disk": "ok"})
    assert rig.finding.evidence.notes == {"check.fans": "fan 3 stopped"}
    assert rig.finding.summary.endswith(": fan 3 stopped")
    rig.send(signals={"check.fans": 0}, notes={"nonsense": "x"})
    assert rig.node.notes == {"check.disk": "ok"}
    rig.send(notes={f"check.{number}": "x" for number in range(1000)})
    assert len(rig.node.notes) == MAX_NOTES


def test_a_verdict_shows_notes_and_details():
    details = {"minor": 3, "vbios": "96.00", "mig": [MigSlice(1, memory_used=5)], "processes": [Process(7, "train")]}
    node = snapshot(gpus=[replace(gpu(), **details)], signals={"driver_hung": 0}, notes={"driver_hung": "a\nb"})
    assert {name: getattr(node.gpus[0], name) for name in details} == details
    assert (node.notes, node.gpus[0].signals) == ({"driver_hung": "a b"}, {"temperature": 50})


def test_an_empty_gpu_without_utilisation_may_drop_lanes():
    rig = Rig()
    rig.run(60, *each("pcie_width", 16, 16, processes=1))
    rig.run(600, *each("pcie_width", 8, 8, processes=0))
    assert not rig.findings
    rig.run(320, *each("pcie_width", 16, 8, processes=1))
    assert (rig.rules, rig.finding.subject) == (["pcie-link-narrow"], "GPU-1")


@pytest.mark.parametrize(
    ("last", "rule"), [(each("nvlinks_up", 18), "gpu-missing"), (each("nvlinks_up", 18, 0), "nvlink-down")]
)
def test_what_a_driver_shows_as_it_unloads_takes_nothing_out_until_it_is_seen_again(last, rule):
    rig = Rig()
    rig.run(60, *each("nvlinks_up", 18, 18))
    rig.run(30, *last)
    rig.run(280, signals={"driver_hung": 0})
    assert not rig.findings
    assert all(conditions.next_deadline() > rig.now for conditions in rig.engine.conditions.values())
    rig.send(*last)
    assert rig.rules == [rule]
