"""Scripts that post with curl: no agent, no uptime, and often no `source` or no boot id."""

import dataclasses

import pytest
from msgspec.structs import replace

from healthguard.controller.http.last_reports import LastReports
from healthguard.core.inputs import NodeChanged, NodesListed
from healthguard.features.explain.timeline import _of_machine
from healthguard.model.report import Event, Report
from tests.core.world import FATAL, HOUR, MINUTE, NOTED, WORN, World
from tests.scenarios.test_boot_identity import KERNEL, PCI, gpus, xid

OTHER_UUID = "0d5e7a10-3c2b-4f6e-9b1a-52c9d1010f7a"


class Site(World):
    """gpu1's scheduler shows its boot by `id`, as Kubernetes does, or by `time`, as Slurm does."""

    def __init__(self, shown_by):
        super().__init__(listed=False)
        self.shown_by, self.boot = shown_by, (KERNEL, self.now - HOUR)
        self.list_nodes()

    def apply(self, given):
        def shown(view):
            boot = {"boot_id": self.boot[0]} if self.shown_by == "id" else {"boot_id": None, "booted_at": self.boot[1]}
            return replace(view, **boot)

        if isinstance(given, NodesListed):
            given = replace(given, views=[shown(view) for view in given.views])
        elif isinstance(given, NodeChanged):
            given = replace(given, view=shown(given.view))
        return super().apply(given)

    def show_reboot(self, ago):
        self.boot = OTHER_UUID if self.boot[0] == KERNEL else "a third boot", self.now - ago
        self.reboot("gpu1")
        self.settle()

    def post(self, *events, boot_id=None, source=None):
        self.apply(Report("gpu1", boot_id, source=source, events=list(events), gpus=None if events else gpus()))
        self.settle()

    def run(self, seconds, *events, **sender):
        for _ in range(seconds // 10):
            self.now += 10
            self.post(**sender)
            if events:
                self.post(*events, **sender)

    @property
    def is_sick(self):
        return self.out == {"gpu1"} and all(finding.repaired is None for finding in self.findings())


@pytest.fixture(params=["id", "time"])
def site(request):
    return Site(request.param)


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("repeats", [False, True])
def test_an_id_that_comes_again_before_the_reboot_shows_is_a_new_fault(site, repeats, restart):
    site.post(xid(id="1"))
    site.run(MINUTE, *[xid(id="1")] * repeats)
    site.now += 3 * MINUTE
    for _ in range(2):
        site.post(xid(id="1"))
        site.now += 1
    if restart:
        site.restart()
    site.show_reboot(ago=20)
    site.run(5 * MINUTE)
    assert site.is_sick
    site.now += 3 * MINUTE
    site.show_reboot(ago=20)
    site.run(5 * MINUTE)
    assert not site.out


@pytest.mark.parametrize("down_for", [1, 3 * MINUTE])
@pytest.mark.parametrize("resends", ["once", "in every report"])
def test_a_resend_from_before_the_reboot_does_not_keep_the_node_out(site, resends, down_for):
    site.post(xid(id="1"))
    site.now += 1
    site.post(xid(id="1"))
    site.run(MINUTE, *[xid(id="1")] * (resends != "once"))
    assert [one.count for one in site.findings()] == [1]
    site.now += down_for
    site.show_reboot(ago=0)
    site.run(5 * MINUTE)
    assert not site.out


@pytest.mark.parametrize("own", ["boot-2026-12-25T13:49", "2026-12-25 09:00:00"])
def test_a_second_scripts_own_id_is_no_reboot_and_hides_none(site, own):
    site.post(xid(WORN, id=1), boot_id=KERNEL)
    site.run(10 * MINUTE, boot_id=own)
    assert site.is_sick
    site.post(xid(id=2), boot_id=KERNEL)
    assert site.rules("gpu1") == {"worn", "fatal"}
    site.now += 3 * MINUTE
    site.show_reboot(ago=20)
    site.run(5 * MINUTE, boot_id="the next one")
    assert not site.out


def test_the_nodes_unchanged_id_after_a_scripts_own_is_no_reboot():
    site = Site("id")
    site.post(xid(), boot_id="own")
    site.run(10 * MINUTE, boot_id=KERNEL)
    assert site.is_sick


@pytest.mark.parametrize("ids", [(KERNEL, OTHER_UUID), ("boot-1", "boot-2"), ("a", OTHER_UUID), ("1", "2")])
def test_a_new_id_is_a_reboot_though_the_scheduler_never_shows_it(site, ids):
    site.post(xid(), boot_id=ids[0])
    site.run(5 * MINUTE, boot_id=ids[1])
    assert not site.out


def test_two_uuids_that_take_turns_are_no_reboot(site):
    site.now += 10
    site.post(xid(), boot_id=KERNEL)
    for _ in range(3):
        site.run(50, boot_id=OTHER_UUID)
        site.run(10, boot_id=KERNEL)
        assert site.out
    site.run(10 * MINUTE, boot_id=OTHER_UUID)
    assert site.is_sick


def test_a_fault_that_names_the_boot_which_the_node_still_shows_is_judged():
    site = Site("id")
    site.post(boot_id=KERNEL)
    site.run(10, boot_id=OTHER_UUID)
    site.post(xid(id=1), boot_id=KERNEL)
    site.run(5 * MINUTE, boot_id=OTHER_UUID)
    assert site.is_sick


@pytest.mark.parametrize(
    "ids",
    [("1798200000", "1798200001", "1798209000"), ("2026-12-25 09:00:00", "2026-12-25 08:59:59", "2026-12-26 09:00:00")],
)
def test_a_boot_time_that_jitters_is_one_boot(site, ids):
    site.post(xid(id=1), boot_id=ids[0])
    site.run(5 * MINUTE, xid(id=1), boot_id=ids[1])
    assert site.is_sick and [one.count for one in site.findings()] == [1]
    site.run(5 * MINUTE, boot_id=ids[2])
    assert not site.out


def test_a_new_fault_with_a_cached_boot_id_is_judged_once_it_cannot_be_a_late_one(site):
    site.post(boot_id=KERNEL)
    site.post(xid(NOTED, id=1), boot_id=KERNEL, source="site")
    site.now += 3 * MINUTE
    site.show_reboot(ago=20)
    site.run(10, boot_id=OTHER_UUID)
    site.post(xid(id=2), boot_id=KERNEL, source="site")
    assert not site.out
    assert any("from an earlier boot" in entry.text for entry in _of_machine(site.core.queries, "gpu1"))
    site.run(3 * MINUTE, boot_id=OTHER_UUID)
    site.post(xid(id=2), boot_id=KERNEL, source="site")
    assert not site.out
    site.post(xid(id=3), boot_id=KERNEL, source="site")
    site.run(5 * MINUTE, boot_id=OTHER_UUID)
    assert site.out == {"gpu1"} and "fatal" in site.rules("gpu1")


@pytest.mark.parametrize(
    ("reset_id", "source", "repairs"), [(4, None, False), (6, None, True), (4, "other", True), ("reset-4", None, True)]
)
def test_a_reset_that_was_sent_before_the_fault_does_not_repair_it(reset_id, source, repairs):
    site = Site("id")
    site.post()
    site.post(xid(FATAL, id=5))
    site.restart()
    site.post(xid(13, id=7))
    site.post(Event("gpu_reset", id=reset_id, pci=PCI), source=source)
    site.run(5 * MINUTE)
    assert not site.out if repairs else site.is_sick


def test_a_late_report_of_the_same_boot_does_not_extend_the_grace():
    site = World(listed=False)
    site.options = dataclasses.replace(site.options, timing=site.options.timing._replace(boot_grace=5 * MINUTE))
    site.start()
    began, late = site.now, Report("gpu1", KERNEL, source="agent", uptime=10)
    for uptime in range(10, 300, 10):
        site.now = began + uptime
        site.apply(replace(late, uptime=uptime))
    site.apply(late)
    site.now += 20
    site.measure("gpu1", temperature=95)
    assert site.rules("gpu1") == {"hot"}


@pytest.mark.parametrize(("ids", "alternates"), [("aababab", True), ("aabbabb", False), ("aabcdef", False)])
async def test_doctor_hears_of_a_source_that_goes_back_and_forth(ids, alternates):
    reports = LastReports(lambda: 0.0)
    for boot_id in ids:
        reports.note(Report("gpu1", boot_id, gpus=gpus()))
    assert [one.get("alternates", False) for one in await reports.listing()] == [alternates]
