"""GPUs and ports that are no longer listed."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from healthguard.core.rules.ingest.identity import MAX_REPLACEMENTS
from healthguard.model.findings import Severity
from healthguard.model.report import Gpu, Job, Report
from tests.rules.rig import Rig, gpu, pci, port, xid

BOTH = gpu(0), gpu(1)


def test_a_gpu_is_missed_across_a_restart_and_a_reboot_and_clears_when_it_is_back():
    rig = Rig()
    rig.send(*BOTH, boot_id="a")
    rig.restart()
    rig.run(290, gpu(0), boot_id="b")
    assert not rig.findings
    rig.run(20, gpu(0), boot_id="b")
    assert (rig.finding.rule, rig.finding.subject, rig.out) == ("gpu-missing", "GPU-1", True)
    rig.run(320, *BOTH, boot_id="b")
    assert not rig.findings


@pytest.mark.parametrize(
    ("fields", "missing"),
    [({}, 0), ({"gpus": [], "omits_free": True}, 0), ({"gpus": [gpu(0)], "source": "other"}, 0), ({"gpus": []}, 2)],
)
def test_only_the_same_source_with_a_list_can_miss_a_gpu(fields, missing):
    rig = Rig()
    rig.send(*BOTH)
    for _ in range(40):
        rig.engine.ingest(Report("n1", **fields), rig.now)
        rig.run(10)
    assert rig.rules == ["gpu-missing"] * missing


def test_a_partial_scrape_misses_nothing_that_the_agent_lists():
    rig = Rig()
    rig.send(*BOTH, source="exporter")
    for _ in range(2):
        for _ in range(40):
            rig.run(10, *BOTH, source="agent")
            rig.send(gpu(0), source="exporter")
        assert not rig.findings
        rig.run(350, gpu(0), source="exporter")


@pytest.mark.parametrize("address", [pci(1), pci(9)])
def test_a_new_uuid_in_a_known_place_is_a_replacement(address):
    rig = Rig()
    rig.send(*BOTH)
    rig.run(200, gpu(0))
    rig.run(300)
    rig.run(400, gpu(0), replace(gpu(1), uuid="GPU-new", pci=address))
    rig.restart()
    (swap,) = rig.node.record.replacements
    assert (rig.findings, swap.old.uuid, swap.new.uuid, len(rig.node.gpus)) == ([], "GPU-1", "GPU-new", 2)


def test_replacements_are_bounded():
    rig = Rig()
    for number in range(50):
        rig.send(Gpu(f"GPU-{number}", 0, pci(0)), boot_id=f"b{number}")
    assert len(rig.node.record.replacements) == MAX_REPLACEMENTS


def test_a_name_that_boots_as_another_machine_misses_nothing():
    rig = Rig()
    rig.send(*BOTH, ports=[port(0), port(1)], boot_id="a")
    rig.run(900, gpu(5, model="L40S"), ports=[port(7)], boot_id="b")
    assert (rig.findings, len(rig.node.gpus), len(rig.node.ports)) == ([], 1, 1)


def test_a_gpu_that_fell_off_the_bus_pages_once_and_no_soak_passes_without_it():
    rig = Rig()
    rig.send(*BOTH, events=[xid(79, 0)], boot_id="a")
    rig.run(200, gpu(0), boot_id="a")
    assert [finding.rule for finding in rig.findings if finding.severity is Severity.PAGE] == ["fatal-xid"]
    rig.run(1000, gpu(0), boot_id="b")
    assert rig.rules == ["fatal-xid", "gpu-missing"]
    rig.run(620, *BOTH, boot_id="b")
    assert not rig.findings


def test_a_release_forgets_what_is_missing_for_good():
    rig = Rig()
    rig.send(*BOTH, ports=[port(0), port(1), port(2, up=0)])
    rig.run(320, gpu(0), ports=[port(0)])
    assert rig.rules == ["gpu-missing", "port-missing"]
    rig.engine.clearer.release(rig.node, rig.now)
    rig.restart()
    rig.run(700, gpu(0), ports=[port(0)])
    assert (rig.findings, list(rig.node.ports)) == ([], ["mlx5_0/1"])


def test_gpus_that_go_to_vms_during_boot_or_vanish_in_a_driver_upgrade_are_not_missed():
    rig = Rig()
    rig.send(*BOTH, gpu(2), uptime=20, versions={"driver": "1"})
    rig.run(600, *BOTH)
    rig.run(280, gpu(0), versions={"driver": "2"})
    rig.run(100, *BOTH)
    assert not rig.findings


def test_the_finding_names_the_job_and_the_missing_gpu_does_not_hold_it_for_ever():
    rig = Rig()
    rig.send(gpu(0), gpu(1, jobs=[Job("7")]))
    rig.run(320, gpu(0))
    assert (rig.finding.evidence.jobs, rig.engine.fleet.jobs) == ([Job("7")], {})


LISTS = st.sets(st.integers(0, 3))
STEPS = st.tuples(LISTS, LISTS, st.sampled_from("ab"), st.sampled_from(["", "swap", "boot", "restart", "release"]))


@settings(max_examples=25, deadline=None, derandomize=True)
@given(st.lists(STEPS, max_size=10))
def test_after_any_history_a_whole_node_misses_nothing(steps):
    rig, boot, batch = Rig(interval=100), 0, 0

    def show(seconds, gpus, ports, source):
        listed = [replace(gpu(n), uuid=f"GPU-{n}-{batch}") for n in gpus]
        rig.run(seconds, *listed, ports=[port(n) for n in ports], source=source, boot_id=str(boot))

    for gpus, ports, source, event in steps:
        boot, batch = boot + (event == "boot"), batch + (event == "swap")
        show(400, gpus, ports, source)
        if event == "restart":
            rig.restart()
        elif event == "release":
            rig.engine.clearer.release(rig.node, rig.now)
    show(500, range(4), range(4), "a")
    assert (rig.findings, len(rig.node.gpus), len(rig.node.record.ports)) == ([], 4, 4)


def test_missing_is_no_telemetry():
    rig = Rig()
    rig.send(*BOTH)
    rig.run(910, Gpu("GPU-0"))
    assert rig.rules == ["gpu-missing", "silent-telemetry"]
