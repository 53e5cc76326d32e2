"""A node returns only on proof: a later repair, the sick part present, and its condition known false."""

from dataclasses import replace

import pytest

from healthguard.model.repairs import Offers, TaskOutcome
from healthguard.model.report import Event, Gpu, Port, Report
from tests.core.operating import operate
from tests.core.world import HOUR, MINUTE
from tests.remediation.rig import Site

RULES = """
version: 1
rules:
  - {name: fatal, xid: [48, 79, 154], severity: page, action: cordon, repair: [reset, reboot, power-cycle]}
  - {name: worn, xid: [92], severity: ticket, action: cordon}
  - {name: fabric, xid: [63], severity: ticket, action: cordon, repair: [restart]}
  - {name: remap, when: remap_failed, clear: repair, severity: ticket, action: cordon}
  - {name: hot, when: temperature > 95 or memory_temperature > 100, clear: repair, severity: ticket, action: cordon}
  - {name: braked, when: "avg(throttle_power_brake[30m]) > 0.2", clear: repair, severity: ticket, action: cordon,
     repair: [restart]}
  - {name: poor, when: tensor_active / util > 5, clear: repair, severity: ticket, action: cordon}
  - {name: cable, scope: port, when: errors > 9, clear: repair, severity: ticket, action: cordon}
"""
OFF_BUS, RESETTABLE, WORN, FABRIC = 79, 48, 92, 63
SIGNALS = {"temperature": 50, "remap_failed": 0, "throttle_power_brake": 0, "tensor_active": 0, "util": 0}


def pci(slot):
    return f"0000:{slot + 1}0:00"


class Box(Site):
    """One node with several GPUs, which the driver numbers in the order in which it finds them."""

    def __init__(self, slots=range(4), grace=0, offered=8, addresses=True, uptime=None, **options):
        self.gpus = {slot: f"GPU-{slot}" for slot in slots}
        self.signals_of = {slot: dict(SIGNALS) for slot in range(9)}
        self.ports, self.addresses, self.uptime, self.is_on = None, addresses, uptime, False
        super().__init__(nodes=1, policy=RULES, **options)
        self.cluster.edit("gpu1", gpus=offered)
        self.options = replace(self.options, timing=self.options.timing._replace(boot_grace=grace))
        self.agent, self.is_on = self.agents["gpu1"], True
        self.restart()
        self.wait(30)

    def tell(self, name, *events):
        if not self.is_on:
            return
        gpus = [
            Gpu(uuid=uuid, index=index, pci=pci(slot) if self.addresses else None, signals=self.signals_of[slot])
            for index, (slot, uuid) in enumerate(sorted(self.gpus.items()))
        ]
        offers = Offers(self.agent.repairs, self.agent.checks)
        report = Report(name, f"boot-{self.agent.boot}", gpus=gpus, events=list(events), offers=offers)
        report.outcome, report.ports, report.uptime, self.uptime = self.agent.outcome, self.ports, self.uptime, None
        self.apply(report)

    def fail(self, code, slot=None):
        self.tell("gpu1", Event(code=code, pci=None if slot is None else pci(slot)))
        self.settle(judge=False)

    def sicken(self, slot, **signals):
        self.signals_of[slot] |= signals
        self.wait(MINUTE)
        assert self.out

    def stays_out(self, words):
        self.wait(20 * MINUTE)
        assert self.out == {"gpu1"}
        assert words in self.ticket() and "`healthguard release gpu1`" in self.ticket()

    def comes_back(self):
        self.until_back()
        self.wait(6 * MINUTE)
        assert not self.tickets()


# The sick part.


@pytest.mark.parametrize("grace", [0, 5 * MINUTE])
@pytest.mark.parametrize("was_listed", [False, True])
def test_a_gpu_that_is_absent_after_the_reboot_fails_the_repair_and_the_next_step_runs(was_listed, grace):
    box = Box(range(4 if was_listed else 3), grace)
    box.gpus.pop(3, None)
    box.fail(OFF_BUS, 3)
    box.stays_out("is missing")
    assert box.ran() == ["reboot", "power-cycle"] and pci(3) in box.ticket()
    box.gpus[3] = "GPU-3"
    box.comes_back()


def test_a_gpu_that_appears_late_in_the_boot_grace_fails_no_repair():
    box = Box(grace=5 * MINUTE)
    del box.gpus[3]
    box.fail(OFF_BUS, 3)
    box.wait(4 * MINUTE)
    box.gpus[3] = "GPU-3"
    box.comes_back()
    assert (box.ran(), box.opened("tickets")) == (["reboot"], 0)


@pytest.mark.parametrize("slot", [3, 7])
@pytest.mark.parametrize("was_listed", [False, True])
def test_a_replacement_proves_the_repair_in_any_slot(was_listed, slot):
    box = Box(range(4 if was_listed else 3))
    box.fail(WORN, 3)
    box.gpus.pop(3, None)
    box.gpus[slot] = "GPU-new"
    box.reboot("gpu1")
    box.comes_back()


@pytest.mark.parametrize("restart", [False, True])
def test_a_gpu_that_was_there_and_has_a_new_index_is_no_replacement(restart):
    box = Box(range(3), grace=5 * MINUTE)
    box.gpus[3] = "GPU-3"
    box.reboot("gpu1")
    box.wait(MINUTE)
    box.fail(WORN, 2)
    del box.gpus[2]
    box.reboot("gpu1")
    if restart:
        box.restart()
    box.stays_out(f"({pci(2)}) is missing")


def test_a_sick_gpu_that_returns_does_not_stand_in_for_one_that_has_gone():
    box = Box(range(3))
    box.fail(WORN, 3)
    box.gpus = {0: "GPU-0", 1: "GPU-1", 3: "GPU-3"}
    box.reboot("gpu1")
    box.stays_out(f"({pci(2)}) is missing")


def test_fewer_gpus_prove_nothing_even_if_all_are_new():
    box = Box()
    box.fail(WORN, 3)
    box.gpus = {slot: f"GPU-new-{slot}" for slot in (5, 6, 7)}
    box.reboot("gpu1")
    box.stays_out("is missing")


def test_a_gpu_that_was_seen_only_in_a_grace_period_must_return_until_a_person_releases_the_node():
    box = Box(grace=5 * MINUTE, uptime=10)
    box.fail(WORN, 0)
    del box.gpus[3]
    box.reboot("gpu1")
    box.stays_out(f"({pci(3)}) is missing")
    operate(box, "release", "gpu1")
    box.fail(WORN, 0)
    box.reboot("gpu1")
    box.comes_back()


def test_a_gpu_that_is_known_only_from_a_mark_must_return():
    box = Box()
    box.fail(WORN, 3)
    del box.gpus[3]
    box.crash()
    box.reboot("gpu1")
    box.lose_database()
    box.stays_out(f"{pci(3)}")
    box.gpus[3] = "GPU-3"
    box.comes_back()


@pytest.mark.parametrize("slot", [None, 3])
def test_if_the_sick_gpu_cannot_be_told_the_node_needs_as_many_as_its_scheduler_offered(slot):
    box = Box(range(3), offered=4, addresses=False)
    box.fail(WORN, slot)
    box.cluster.edit("gpu1", gpus=3)
    box.reboot("gpu1")
    box.stays_out("it lists 3 GPUs, and its scheduler offered 4")
    box.gpus[3] = "GPU-3"
    box.comes_back()


@pytest.mark.parametrize("offered", [4, 16])
@pytest.mark.parametrize("left", [1, 2])
def test_half_of_the_gpus_are_not_taken_for_shared_ones_if_the_scheduler_counts_whole_gpus(offered, left):
    box = Box(range(left), offered=offered, addresses=False)
    box.cluster.edit("gpu1", whole_gpus=4)
    box.fail(WORN)
    box.reboot("gpu1")
    box.stays_out(f"it lists {left} GPUs, and its scheduler offered 4")
    box.gpus = {slot: f"GPU-{slot}" for slot in range(4)}
    box.comes_back()


@pytest.mark.parametrize("offered", [4, 16])
@pytest.mark.parametrize("slot", [None, 3])
def test_a_node_whose_reports_have_no_addresses_returns_with_all_its_gpus(slot, offered):
    box = Box(offered=offered, addresses=False)
    box.fail(WORN, slot)
    box.reboot("gpu1")
    box.comes_back()


def test_an_address_that_is_no_gpu_is_named_in_a_ticket():
    box = Box()
    box.fail(WORN, 8)
    box.reboot("gpu1")
    box.stays_out("the address may not be that of a GPU")


@pytest.mark.parametrize(
    ("signals", "words"),
    [({}, "no source gives any value"), ({"lost": 1}, "does not answer"), ({"reset_required": 1}, "needs a reset")],
)
def test_a_gpu_that_is_only_listed_is_not_proven(signals, words):
    box = Box()
    box.fail(WORN, 3)
    box.signals_of[3] = signals
    box.reboot("gpu1")
    box.stays_out(words)


def test_a_list_is_enough_from_sources_that_have_never_given_a_value():
    box = Box(())
    box.gpus, box.signals_of = {0: "GPU-0"}, {0: {}}
    box.fail(WORN, 0)
    box.gpus = {}
    box.reboot("gpu1")
    box.stays_out("is missing")
    box.gpus = {0: "GPU-0"}
    box.comes_back()


@pytest.mark.parametrize("name_after", [None, "ib1"])
def test_a_sick_port_or_its_replacement_must_be_there_and_well(name_after):
    box = Box()
    box.ports = [Port("ib0", signals={"errors": 50})]
    box.wait(MINUTE)
    box.ports = [Port(name_after, signals={"speed": 400})] if name_after else []
    box.reboot("gpu1")
    box.stays_out("no source gives errors for port ib1" if name_after else "port ib0 is missing")
    box.ports = [Port(name_after or "ib0", signals={"errors": 0})]
    box.comes_back()


# The condition.


@pytest.mark.parametrize("after", [{}, {"remap_failed": 9223372036854775794}])
@pytest.mark.parametrize("restart", [False, True])
def test_a_flag_that_no_source_gives_after_the_reboot_keeps_the_node_out_with_a_ticket(restart, after):
    box = Box()
    box.sicken(1, remap_failed=1)
    box.signals_of[1] = {"temperature": 50} | after
    box.reboot("gpu1")
    box.wait(MINUTE)
    if restart:
        box.restart()
    box.wait(6 * MINUTE)
    assert "no source gives remap_failed for GPU 1" in box.ticket()
    box.stays_out("remap_failed")
    box.signals_of[1] = SIGNALS
    box.comes_back()


def test_silence_starts_no_repair_step():
    box = Box()
    box.fail(OFF_BUS, 1)
    box.is_on = False
    box.stays_out("sends no GPU telemetry")
    assert box.ran() == ["reboot"]


def test_the_signal_that_opened_the_finding_is_needed_and_one_that_never_had_a_value_is_not():
    box = Box()
    box.sicken(0, temperature=99)
    box.signals_of[0] = dict(SIGNALS)
    box.reboot("gpu1")
    box.comes_back()
    box.sicken(1, memory_temperature=105)
    box.signals_of[1] = SIGNALS
    box.reboot("gpu1")
    box.stays_out("no source gives memory_temperature")


def test_a_condition_that_an_idle_gpu_cannot_decide_strands_no_node():
    box = Box()
    box.sicken(0, tensor_active=0.9, util=0.1)
    box.signals_of[0] = SIGNALS
    box.reboot("gpu1")
    box.comes_back()


@pytest.mark.parametrize("is_cured", [False, True])
def test_a_window_must_fill_with_values_from_after_the_step(is_cured):
    box = Box()
    box.agent.repairs = ()
    box.signals_of[0]["throttle_power_brake"] = 1
    box.wait(20 * MINUTE, step=10)
    box.agent.repairs, box.signals_of[0]["throttle_power_brake"] = ("restart",), int(not is_cured)
    box.wait(10 * MINUTE, step=10)
    assert (box.out, box.ran()) == ({"gpu1"}, ["restart"])
    box.wait(8 * MINUTE, step=10)
    assert bool(box.out) != is_cured


# The repair.


def succeed(box, *events):
    """The agent finishes the step that it was given, with no new boot."""
    for event in events:
        box.now += 1
        box.tell("gpu1", event)
    box.now += 1
    box.agent.outcome = TaskOutcome(box.directive("gpu1").task.id, True)
    box.tell("gpu1")
    box.settle()


def test_a_power_cycle_that_brings_no_new_boot_is_no_repair():
    box = Box()
    box.agent.repairs, box.agent.hanging = ("power-cycle",), {"power-cycle"}
    box.fail(OFF_BUS, 0)
    succeed(box)
    box.wait(HOUR)
    assert box.out and "'power-cycle' gave no outcome" in box.ticket()


def test_the_report_that_brings_an_outcome_is_no_proof():
    box = Box()
    box.agent.hanging = {"reset"}
    box.fail(RESETTABLE, 0)
    succeed(box)
    box.is_on = False
    box.stays_out("not proven")


def test_a_fault_that_shows_while_the_step_runs_needs_the_next_step():
    box = Box()
    box.agent.hanging = {"reset"}
    box.fail(RESETTABLE, 0)
    succeed(box, Event(code=RESETTABLE, pci=pci(0)))
    box.comes_back()
    assert box.ran() == ["reset", "reboot"]


def test_a_step_does_not_repair_another_gpus_fault_whose_rule_does_not_list_it():
    box = Box()
    box.agent.repairs = ()
    box.fail(FABRIC, 0)
    box.agent.repairs, box.agent.hanging = ("restart", "reset"), {"restart"}
    box.wait(30)
    box.fail(RESETTABLE, 1)
    succeed(box)
    box.comes_back()
    assert box.ran() == ["restart", "reset"]


def test_a_fault_that_returns_under_a_check_is_not_blamed_on_the_check():
    box = Box(checks=("diag",))
    box.agent.repairs, box.agent.hanging = ("reboot",), {"diag"}
    box.fail(OFF_BUS, 0)
    box.wait(5 * MINUTE)
    box.fail(OFF_BUS, 0)
    box.wait(MINUTE)
    assert box.ran() == ["reboot", "diag"] and "the repair 'reboot' did not cure it" in box.ticket()


def test_a_recovery_that_the_driver_tells_of_is_verified_like_any_repair():
    box = Box(range(3))
    box.agent.repairs = ()
    for change in ("0x0 (None) to 0x1 (GPU Reset Required)", "0x1 (GPU Reset Required) to 0x0 (None)"):
        box.tell("gpu1", Event(code=154, pci=pci(3), text=f"GPU recovery action changed from {change}"))
        box.wait(30)
    box.stays_out("is missing")
