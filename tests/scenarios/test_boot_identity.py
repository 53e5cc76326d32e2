"""One boot has one identity, its sources have ranks, and no event of a boot that goes on is lost."""

import msgspec
import pytest

from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Gpu, Report
from tests.core.world import FATAL, HEALTHY, HOUR, MINUTE, WORN, World

KERNEL = "6b1f0c2e-91d4-4c55-8a3e-0f7a52c9d101"
PCI = "0000:3b:00"


class Node(World):
    """gpu1, whose agent reports at each step until it is stopped. Its Node shows `boot-1` at first."""

    def __init__(self, boot_id="boot-1", source="agent", has_uptime=True):
        super().__init__()
        self.boot_id, self.source, self.has_uptime = boot_id, source, has_uptime
        self.booted, self.agent_runs, self.exporter_runs = self.now - HOUR, True, False
        self.run(30)

    def agent_report(self, *events):
        uptime = self.now - self.booted if self.has_uptime else None
        return Report("gpu1", self.boot_id, source=self.source, gpus=gpus(), events=list(events), uptime=uptime)

    def post(self, report):
        self.apply(report)
        self.settle()

    def fault(self, code=FATAL, **fields):
        self.post(self.agent_report(xid(code, **fields)))
        self.now += 1

    def script(self, boot_id, *events, source="script"):
        self.post(Report("gpu1", boot_id, source=source, events=list(events)))

    def exporter(self, *events):
        self.post(Report("gpu1", source="dcgm", gpus=gpus(), events=list(events)))

    def copy_shows(self, boot):
        self.cluster.edit("gpu1", boot=boot)
        self.settle()

    def boot_time(self, time):
        self.core._engine.reboots.see_boot_time(self.core._engine.fleet.find("gpu1"), time, self.now)

    def boot(self, boot_id):
        self.now += 2 * MINUTE
        self.boot_id, self.booted = boot_id, self.now - 30

    def run(self, seconds, each=lambda: None):
        for _ in range(seconds // 10):
            self.now += 10
            if self.agent_runs:
                self.apply(self.agent_report())
            if self.exporter_runs:
                self.exporter()
            each()
            self.settle()

    @property
    def is_sick(self):
        return self.out == {"gpu1"} and all(finding.repaired is None for finding in self.findings())


def gpus():
    return [Gpu("GPU-a", 0, PCI, signals=HEALTHY)]


def xid(code=FATAL, **fields):
    return Event("xid", code=code, pci=PCI, **fields)


@pytest.mark.parametrize("source", ["script", "agent", None])
@pytest.mark.parametrize(
    "spelling", [KERNEL.replace("-", ""), KERNEL.upper(), f"{{{KERNEL}}}", f" {KERNEL}\n", "unknown", "N/A", "0" * 32]
)
def test_another_spelling_or_a_blank_is_no_reboot(spelling, source):
    node = Node(KERNEL)
    node.fault(WORN, id=1)
    node.script(spelling, source=source)
    assert node.is_sick and node.status()["gpu1"].boot_id == KERNEL
    node.script(spelling, xid(id=2), source=source)
    assert node.rules("gpu1") == {"worn", "fatal"}


def test_the_agents_spelling_counts_though_a_script_came_first():
    node = Node(KERNEL.replace("-", ""), "script", has_uptime=False)
    node.fault(id=1)
    node.boot_id, node.source = KERNEL, "agent"
    node.fault(id=1)
    assert node.is_sick and [(one.boot_id, one.count) for one in node.findings()] == [(KERNEL, 1)]


@pytest.mark.parametrize("has_uptime", [True, False])
@pytest.mark.parametrize("sources", [("agent", "script"), ("agent", "agent"), (None, None), ("one", "other")])
@pytest.mark.parametrize("ids", ["constant", "one for each run"])
def test_a_script_with_ids_of_its_own_neither_repairs_nor_hides_a_real_reboot(ids, sources, has_uptime):
    node = Node(source=sources[0], has_uptime=has_uptime)
    node.fault(WORN)

    def script(*events):
        node.script(f"run-{node.now if ids != 'constant' else 1}", *events, source=sources[1])

    for _ in range(12):
        script()
        node.run(MINUTE)
        assert node.is_sick
    script(xid())
    assert node.rules("gpu1") == {"worn", "fatal"}
    node.boot("boot-2")
    for _ in range(4):
        node.run(MINUTE)
        script()
    assert not node.out


def test_a_script_with_a_new_id_for_each_run_repairs_nothing_while_the_agent_is_away():
    node = Node()
    node.fault()
    node.agent_runs, node.exporter_runs = False, True
    node.run(20 * MINUTE, lambda: node.script(f"run-{node.now}"))
    assert node.is_sick


def test_a_script_that_keeps_an_old_id_is_heard_once_it_has_gone_on():
    node = Node()
    node.script("boot-1")
    node.boot("boot-2")
    node.run(10)
    node.script("boot-1", xid())
    assert not node.out
    node.run(6 * MINUTE, lambda: node.script("boot-1"))
    assert node.is_sick and node.status()["gpu1"].boot_id == "boot-2"


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("comes_back", [False, True])
def test_a_copy_does_not_end_a_boot_that_the_agent_goes_on_reporting(comes_back, restart):
    node = Node()
    node.fault(WORN)
    if restart:
        node.restart()
    node.copy_shows(0)
    assert restart or node.is_sick
    node.run(10)
    if comes_back:
        node.copy_shows(1)
    node.fault()
    node.restart()
    node.run(10 * MINUTE)
    assert node.is_sick and node.rules("gpu1") == {"worn", "fatal"}


def test_a_node_that_returned_on_a_copys_word_goes_out_again_when_its_agent_is_back():
    node = Node()
    node.fault()
    node.agent_runs, node.exporter_runs = False, True
    node.copy_shows(0)
    node.run(5 * MINUTE)
    assert not node.out
    node.restart()
    node.agent_runs = True
    node.run(10)
    assert node.is_sick


@pytest.mark.parametrize("glitch", [0, 1])
def test_a_copy_that_goes_back_and_forth_repairs_nothing_without_an_agent_either(glitch):
    node = Node(None, has_uptime=False)
    node.copy_shows(2)
    node.run(MINUTE)
    node.fault()
    for boot in (glitch, 2, glitch, 2):
        node.copy_shows(boot)
        node.run(10)
    node.run(5 * MINUTE)
    assert node.is_sick
    node.copy_shows(3)
    node.run(5 * MINUTE)
    assert not node.out


@pytest.mark.parametrize(
    "boots",
    [
        {"shown": {"reports": KERNEL, "k8s": "boot-1"}, "past": [KERNEL]},
        {"shown": {"reports": KERNEL.replace("-", ""), "k8s": "boot-1"}, "past": [KERNEL]},
        {"shown": {"reports": "1798200000", "k8s": "boot-1"}, "past": [KERNEL]},
    ],
)
def test_a_boot_that_the_release_stored_as_over_is_reinstated_and_its_events_are_judged(boots):
    node = Node(KERNEL)
    dropped = {"kind": "xid", "count": 1, "first": node.now, "last": node.now, "code": FATAL, "pci": PCI}
    record = msgspec.json.decode(node.store.records[RecordKind.NODE]["gpu1"])
    record |= {"boots": boots, "recent": [dropped | {"boot_id": KERNEL}]}
    node.store.records[RecordKind.NODE]["gpu1"] = msgspec.json.encode(record)
    node.restart()
    node.fault(WORN)
    assert node.is_sick and node.rules("gpu1") == {"worn", "fatal"}


@pytest.mark.parametrize("has_uptime", [True, False])
def test_late_and_repeated_reports_of_the_boot_before_change_nothing(has_uptime):
    node = Node(has_uptime=has_uptime)
    node.fault(id=1)
    late = [node.agent_report(xid(WORN, id=2)), node.agent_report()]
    node.boot("boot-2")
    node.run(40)
    for report in late * 3:
        node.post(report)
    node.run(2 * MINUTE)
    assert not node.out and not node.findings()


@pytest.mark.parametrize("uptime", [None, 200, 10 * HOUR])
@pytest.mark.parametrize("copies", [1, 2])
def test_a_late_report_of_a_boot_never_seen_neither_repairs_nor_silences(uptime, copies):
    node = Node(has_uptime=uptime is not None)
    node.fault(WORN)
    for _ in range(copies):
        node.post(Report("gpu1", "older", source="agent", uptime=uptime))
    node.fault()
    node.run(30)
    assert node.is_sick and node.rules("gpu1") == {"worn", "fatal"} and node.status()["gpu1"].boot_id == "boot-1"


def test_an_event_of_the_old_boot_that_follows_the_nodes_new_id_is_repaired_by_that_reboot():
    node = Node()
    late = node.agent_report(xid())
    node.boot("boot-2")
    node.copy_shows(2)
    node.post(late)
    node.run(3 * MINUTE)
    assert not node.out


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("first", ["agent", "copy"])
def test_a_fault_of_the_new_boot_that_comes_before_the_agents_report_is_not_repaired(first, restart):
    node = Node()
    node.boot("boot-2")
    if restart:
        node.restart()
    if first == "copy":
        node.copy_shows(2)
        node.now += 1
    node.exporter(xid())
    node.run(10)
    node.copy_shows(2)
    node.run(5 * MINUTE)
    assert node.is_sick


@pytest.mark.parametrize("shown_by", ["id", "time"])
def test_a_reboot_that_only_a_scheduler_shows_counts_once_the_agent_has_stopped(shown_by):
    node = Node()
    node.boot_time(node.booted)
    node.fault()
    node.agent_runs, node.exporter_runs = False, True
    node.now += 5
    node.copy_shows(2) if shown_by == "id" else node.boot_time(node.now)
    node.run(4 * MINUTE)
    assert not node.out


@pytest.mark.parametrize("has_uptime", [True, False])
@pytest.mark.parametrize("ago", [0, MINUTE, 30 * MINUTE])
def test_a_boot_time_that_moves_is_no_reboot_while_the_agent_shows_the_same_boot(ago, has_uptime):
    node = Node(has_uptime=has_uptime)
    node.boot_time(node.booted)
    node.fault()
    node.run(2 * MINUTE)
    node.boot_time(node.now - ago)
    node.run(5 * MINUTE)
    assert node.is_sick and node.core._engine.fleet.find("gpu1").rebooted is None


@pytest.mark.parametrize("source", ["script", "agent"])
def test_ids_that_collide_keep_different_events_and_a_resend_changes_nothing(source):
    node = Node()
    for _ in range(2):
        node.script("boot-1", xid(WORN, id=7), source=source)
        node.fault(id=7)
        node.restart()
    assert sorted((one.rule, one.count) for one in node.findings()) == [("fatal", 1), ("worn", 1)]
