import pytest

from healthguard.config.policies import load_policy
from healthguard.model.report import Event
from tests.core.world import MINUTE, World

DEAD_DISK = Event("host.nvme-dead", text="nvme nvme1: Disabling device after reset failure: -19")
LOST_MOUNT = Event("host.mount-lost", text="healthguard: not mounted after the reboot: /scratch")


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (DEAD_DISK, LOST_MOUNT, "gpu1: a disk failed before the reboot, and /scratch has not been mounted since"),
        (Event(code=79, index=0), Event(code=48, index=0), "gpu1 GPU 0: Xid 48"),
    ],
)
def test_a_page_names_the_fault_that_keeps_its_node_out_after_a_repair(first, second, words):
    world = World(policy=load_policy([]))
    world.report("gpu1", [first])
    world.settle()
    world.reboot("gpu1")
    world.wait(MINUTE)
    world.report("gpu1", [second])
    world.wait(MINUTE)
    (page,) = world.firing()
    assert words in page.summary and "A repair did not hold" in page.summary
    assert [tally.code or tally.kind for tally in page.findings[0].evidence.events] == [
        event.code or event.kind for event in (first, second)
    ]
