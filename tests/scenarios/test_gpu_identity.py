"""A blank is no identity, and GPUs are not swapped in a running machine."""

import pytest
from msgspec.structs import replace

from healthguard.adapters.formats.exporter_labels import gpu_labels
from healthguard.adapters.formats.sections import Saved
from healthguard.model.report import Gpu, Report
from healthguard.tools.check import check
from tests.rules.rig import START, Rig, builtin, gpu, pci, xid

BLANKS = ["[N/A]", "N/A", "Unknown Error", "[GPU requires reset]", " ", "GPU-00000000-0000-0000-0000-000000000000"]
BOTH = gpu(0), gpu(1)
NEW = replace(gpu(0), uuid="GPU-new"), gpu(1)


def sick(**fields):
    rig = Rig()
    rig.run(20, *BOTH, **fields)
    rig.log(xid(79), **fields)
    return rig


def is_unchanged(rig):
    found = rig.rules, rig.finding.repaired, rig.finding.subject, rig.node.record.replacements, len(rig.node.gpus)
    return found == (["fatal-xid"], None, "GPU-0", [], 2)


@pytest.mark.parametrize("uuid", [*BLANKS, "MIG-5c89852c-d268-c3f3-1b07-005d5ae1dc3f"])
@pytest.mark.parametrize("has_address", [True, False])
def test_a_blank_uuid_is_no_replacement_and_no_gpu_is_missing(uuid, has_address):
    rig = sick()
    rig.run(400)
    blanks = [replace(one, uuid=uuid) if has_address else Gpu(uuid, signals=one.signals) for one in BOTH]
    rig.run(300, *blanks)
    rig.run(20, *BOTH)
    assert is_unchanged(rig)


@pytest.mark.parametrize("blank", [*BLANKS[:-1], "00000000:00:00.0"])
def test_a_blank_does_not_overwrite_an_address_a_model_or_a_serial(blank):
    rig, known = Rig(), replace(gpu(0), serial="165")
    text = "0" if blank[0] == "0" else blank
    for one in (known, replace(known, pci=blank, model=text, serial=text), replace(known, uuid=None, pci=blank)):
        rig.run(10, one)
    assert [(one.identity.pci, one.identity.model, one.identity.serial) for one in rig.node.record.gpus] == [
        (pci(0), known.model, "165")
    ]


def test_a_blank_that_the_release_stored_gives_way_to_the_real_uuid():
    rig = sick(boot_id="a")
    first = rig.node.gpus[0]
    rig.engine.fleet.update_device(first, identity=replace(first.record.identity, uuid="[N/A]"))
    rig.restart()
    rig.run(20, *BOTH, boot_id="a")
    assert is_unchanged(rig)


def test_check_and_exporters_keep_gpus_with_blank_uuids_apart():
    gpus = [replace(gpu(0, lost=1), uuid="[N/A]"), replace(gpu(1, lost=0), uuid="[N/A]")]
    (verdict,) = check(Saved([Report("n1", gpus=gpus)]), builtin(), START)
    assert ([one.subject for one in verdict.findings], len(verdict.gpus)) == ([pci(0)], 2)
    assert gpu_labels({"gpu": "0", "UUID": "[N/A]"}).gpu.uuid is None


@pytest.mark.parametrize("boot_id", ["a", None])
@pytest.mark.parametrize("address", [pci(0), pci(9), None])
def test_another_uuid_in_a_running_machine_is_no_replacement(boot_id, address):
    rig = sick(boot_id=boot_id)
    rig.run(900, replace(NEW[0], pci=address), gpu(1), boot_id=boot_id)
    assert is_unchanged(rig)


def test_a_gpu_whose_uuid_has_changed_is_still_judged():
    rig = sick(boot_id="a", source="agent")
    rig.run(10, replace(gpu(0, lost=1), uuid="GPU-new"), gpu(1), boot_id="a", source="agent")
    assert rig.rules == ["fatal-xid", "gpu-lost"]


def test_a_change_after_a_silence_must_last():
    rig = sick()
    rig.run(400)
    rig.run(30, *NEW)
    rig.run(100, *BOTH)
    assert is_unchanged(rig)
    rig.run(400)
    rig.run(70, *NEW)
    assert rig.finding.repaired and len(rig.node.record.replacements) == 1


@pytest.mark.parametrize("exporter_first", [True, False])
@pytest.mark.parametrize("address", [pci(0), pci(9)])
def test_an_exporter_that_lags_behind_a_swap_neither_undoes_it_nor_repairs_the_new_gpu(exporter_first, address):
    rig = sick(boot_id="a", source="agent")
    rig.run(10, *BOTH, source="dcgm")
    former, new = (gpu(0, remap_failed=1), gpu(1)), (replace(NEW[0], pci=address), gpu(1))
    rig.log(boot_id="b", source="agent")
    if exporter_first:
        rig.run(10, *former, source="dcgm")
    for step in range(80):
        rig.run(10, *new, boot_id="b", source="agent")
        rig.send(*former, source="dcgm")
        if step == 70:
            assert not rig.findings
            rig.log(replace(xid(79), pci=address), boot_id="b", source="agent")
    rig.run(200, *new, source="dcgm")
    assert (rig.finding.subject, rig.finding.repaired, len(rig.node.record.replacements)) == ("GPU-new", None, 1)


def test_a_swap_is_noticed_though_the_only_source_lags_behind_the_reboot():
    rig = sick()
    for boot_id in "ab":
        rig.engine.reboots.see_boot(rig.node, "kubernetes", boot_id, rig.now)
    rig.run(60, *BOTH)
    rig.restart()
    rig.run(10, *NEW)
    assert [(one.old.uuid, one.new.uuid) for one in rig.node.record.replacements] == [("GPU-0", "GPU-new")]


def test_a_fault_of_the_new_gpu_that_comes_before_its_uuid_is_not_repaired_by_the_swap():
    rig = sick(boot_id="a", source="agent")
    rig.now += 100
    rig.log(xid(79), boot_id="b", source="agent")
    rig.run(900, *NEW, boot_id="b", source="agent")
    assert (rig.finding.subject, rig.finding.repaired) == ("GPU-new", None)


def test_the_agent_corrects_an_exporters_uuid_and_that_is_no_repair():
    rig = Rig()
    rig.run(20, *NEW, source="dcgm")
    rig.log(xid(79))
    for _ in range(3):
        rig.run(10, *BOTH, boot_id="a", source="agent")
        rig.send(*NEW, source="dcgm")
    assert is_unchanged(rig)
