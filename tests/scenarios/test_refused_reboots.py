"""A reboot that Slurm's adapter does not order is tried again. Only a lasting failure leads to the next step."""

import time

import pytest

from healthguard.adapters.fencing import leader_scope
from healthguard.adapters.schedulers.fenced import FencedScheduler
from healthguard.adapters.schedulers.slurm import rebooting
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmReservation
from healthguard.adapters.schedulers.slurm.reservations import parse_reservations
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.core.decision import RepairRequest
from healthguard.core.inputs import RepairAnswered, StartRequest
from healthguard.model.repairs import NotNow
from tests.core.operating import operate
from tests.core.world import HOUR, MINUTE
from tests.remediation.rig import OFF_BUS, Site, slurm
from tests.scenarios.test_true_messages import everywhere
from tests.schedulers.slurm.test_requeue import Memory, job, node

RESERVED = NotNow("the node is in the reservation m1")


class Refusing(Site):
    """Its scheduler answers each reboot with `error`, while there is one."""

    def __init__(self, error, **options):
        self.error, self.tries = error, []
        super().__init__(slurm(), **options)
        self.xid(OFF_BUS, "gpu1")

    def _start(self):
        for request in [one for one in self.requests if isinstance(one, RepairRequest) and one.scheduler]:
            if self.error and self.apply(StartRequest(request)):
                self.tries.append(self.now)
                self.apply(RepairAnswered(request, self.error))
        super()._start()


@pytest.mark.parametrize("restart", [False, True])
def test_a_refused_reboot_is_tried_again_and_no_stronger_step_runs(restart):
    site = Refusing(RESERVED)
    site.wait(2 * MINUTE, step=5)
    if restart:
        site.restart()
    site.wait(MINUTE, step=5)
    assert site.ran() == [] and len(site.tries) > 1 and RESERVED in site.progress().waits_for
    site.error = None
    site.until_back()
    assert site.ran() == ["reboot"] and not site.opened("tickets")


def test_refusals_that_last_are_spaced_out_and_make_one_ticket():
    site = Refusing(RESERVED)
    site.wait(15 * MINUTE)
    told = len(site.sent)
    site.wait(2 * HOUR, step=MINUTE)
    assert RESERVED in site.ticket() and site.ran() == [] and 20 < len(site.tries) < 35
    assert len(site.sent) == told
    site.error = None
    site.until_back()
    site.wait(6 * MINUTE)
    assert (site.ran(), site.opened("tickets"), site.tickets()) == (["reboot"], 1, [])


def test_a_node_whose_reboot_is_refused_keeps_no_other_waiting_and_can_be_held():
    site = Refusing(RESERVED, life={"max_disrupting": 1})
    site.wait(10, step=5)
    assert site.tries
    site.error = None
    site.xid(OFF_BUS, "gpu2")
    operate(site, "hold", "gpu1")
    site.until_back("gpu2")
    assert (site.ran("gpu1"), site.step("gpu1")) == ([], "held")


def test_after_a_lasting_failure_the_next_step_waits_for_a_newer_view():
    site = Refusing("RebootProgram isn't defined")
    site.wait(10, step=5)
    assert len(site.tries) == 1 and site.ran() == []
    site.cluster.edit("gpu1", reservation="the reservation m1")
    site.wait(10 * MINUTE)
    assert site.ran() == []
    site.cluster.edit("gpu1", reservation=None)
    site.until_back()
    assert (len(site.tries), site.ran()) == (1, ["power-cycle"])


async def fail(*_):
    raise SlurmError("no answer")


@pytest.mark.parametrize(
    "change",
    [
        {"node": node("IDLE+DRAIN+RESERVED")},
        {"node": node("IDLE+DRAIN", reason="DO NOT REBOOT")},
        {"node": node("IDLE+DRAIN+COMPLETING")},
        {"node": node("IDLE")},
        {"queue": [job()]},
        {"read": fail},
    ],
)
async def test_the_adapter_says_that_its_refusal_may_pass(change):
    transport = Memory(state="IDLE+DRAIN")
    vars(transport).update(change)
    assert isinstance(await rebooting.reboot(transport, "n1"), NotNow) and transport.orders == []


async def test_the_end_of_a_leaders_term_fails_no_step():
    with leader_scope(lambda: False):
        assert isinstance(await FencedScheduler(Memory()).reboot("n1"), NotNow)


@pytest.mark.parametrize(
    ("said", "passes"),
    [("RebootProgram isn't defined", False), ("Invalid user id", False), ("No contact (connect failure)", True)],
)
async def test_only_a_setting_or_a_permission_fails_the_step(tmp_path, said, passes):
    (program := tmp_path / "scontrol").write_text(f'#!/bin/sh\necho "{said}" >&2; exit 1\n')
    program.chmod(0o755)
    transport = Memory(state="IDLE+DRAIN")
    transport.reboot = Scontrol(str(program), None, 30).reboot
    error = await rebooting.reboot(transport, "n1")
    assert said in error and isinstance(error, NotNow) == passes


each_order = pytest.mark.parametrize(
    ("order", "state"), [(rebooting.reboot, "IDLE+DRAIN"), (rebooting.wake, "IDLE+DRAIN+POWERED_DOWN")]
)


@each_order
@pytest.mark.parametrize(
    ("start", "nodes", "refused"), [(0, "n[1-2]", True), (600, "n1", False), (0, "n[10-11]", False), (0, "", False)]
)
async def test_a_reservation_counts_before_the_nodes_flags_show_it(order, state, start, nodes, refused):
    async def reservations():
        return [SlurmReservation(name="m1", start=time.time() + start, end=time.time() + HOUR, nodes=nodes)]

    transport = Memory(state=state)
    transport.reservations = reservations
    assert await order(transport, "n1", despite={"drain", "taint"}) == (RESERVED if refused else None)
    assert await order(transport, "n1", despite={"reservation"}) is None


@each_order
async def test_reservations_that_cannot_be_listed_stop_nothing(monkeypatch, order, state):
    monkeypatch.setattr(rebooting, "FLAGS_FOLLOW_WITHIN", 0)
    transport = Memory(state=state)
    transport.reservations = fail
    assert await order(transport, "n1") is None


def test_only_a_list_of_reservations_is_taken_for_one():
    assert parse_reservations(b"No reservations in the system\n") == []
    with pytest.raises(SlurmError):
        parse_reservations(b"")


def test_work_that_blocked_an_eviction_and_then_ended_is_not_denied():
    site = Site(slurm())
    site.cluster.work, site.cluster.protected = {"gpu1": ["job 2"]}, {"job 2": "it is marked --no-requeue"}
    site.agents["gpu1"].hanging = {"reboot"}
    site.xid(OFF_BUS, "gpu1")
    site.wait(MINUTE)
    site.cluster.work = {}
    site.wait(10 * MINUTE)
    said = " ".join(everywhere(site))
    assert "blocked the eviction has ended" in said and "no work to end" not in said
