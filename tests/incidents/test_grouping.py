import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.core.options import RACK_LABEL, IncidentOptions, Mode, Racks
from healthguard.model.hosts import HostSet
from healthguard.model.report import Event, Job
from healthguard.model.selector import Facts
from tests.core.cluster import Cluster
from tests.core.test_commands import operate
from tests.core.world import FATAL, MINUTE, NOTED, RULES, WORN, World, names

CODES = list(range(200, 212))
MANY = RULES + "".join(f"  - {{name: x{code}, xid: [{code}], severity: page, action: cordon}}\n" for code in CODES)


def fleet(count=8, max_out="100%", **options):
    return World(Cluster("k8s", names(count)), policy=MANY, max_out=max_out, **options)


def paged(world):
    world.wait(MINUTE)
    return sorted(page.nodes for page in world.firing())


@pytest.mark.parametrize("restart", [False, True])
def test_different_faults_in_one_rack_are_one_page(restart):
    world = fleet()
    for node, rack in zip(names(3), "aab", strict=True):
        world.cluster.edit(node, labels={RACK_LABEL: rack})
    for node, code in zip(names(3), CODES, strict=False):
        world.xid(code, node)
        if restart:
            world.restart()
    assert paged(world) == [["gpu1", "gpu2"], ["gpu3"]]
    assert "x200 and 1 other rule on 2 nodes" in world.firing()[0].summary


def test_racks_can_be_hostlists_or_features():
    world = fleet(incidents=IncidentOptions(Racks(None, hostlists=(HostSet("gpu[1,3]"), HostSet("gpu2")))))
    for node, code in zip(names(3), CODES, strict=False):
        world.xid(code, node)
    assert paged(world) == [["gpu1", "gpu3"], ["gpu2"]]
    assert Racks(None, "rack*").of(Facts("a", features=("h100", "rack7"))) == ["rack7"]


def test_different_faults_under_one_job_are_one_page():
    world = fleet()
    for node, code, job in zip(names(3), CODES, "112", strict=False):
        world.report(node, [Event(code=code, index=0)], jobs=[Job(id=job)])
        world.settle()
    assert paged(world) == [["gpu1", "gpu2"], ["gpu3"]]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(
    faults=st.lists(st.tuples(st.sampled_from([*CODES, WORN]), st.integers(0, 11)), min_size=50, max_size=50),
    max_out=st.sampled_from(["0", "1", "3", "10", "100%"]),
    ticketed=st.integers(0, 5),
    restart_at=st.integers(0, 80),
)
def test_fifty_nodes_failing_together_make_at_most_three_pages(faults, max_out, ticketed, restart_at):
    world = fleet(50, max_out)
    for node in names(ticketed):
        world.xid(NOTED, node)
        world.wait(11 * MINUTE, step=11 * MINUTE)
    for number, (node, (code, gap)) in enumerate(zip(names(50), faults, strict=True)):
        world.xid(code, node)
        assert code == WORN or world.opened(), "the first page waited"
        world.wait(gap)
        if number == restart_at:
            world.restart()
    world.wait(20 * MINUTE, step=2 * MINUTE)
    assert world.opened() <= 3
    told = {node for page in world.firing() for node in page.nodes}
    assert told >= {finding.node for finding in world.findings() if finding.severity == "page"}
    assert len(world.out) == 50 or any("limit" in page.summary for page in world.firing())


def test_after_three_pages_the_latest_tells_of_the_limit():
    world = fleet(max_out="3")
    for node, code in zip(names(4), [*CODES[:3], WORN], strict=True):
        world.xid(code, node)
    world.wait(MINUTE)
    assert world.opened() == 3 and "limit on nodes out is reached" in world.firing()[2].summary
    world.repair("gpu1")
    assert "limit" not in world.firing()[2].summary


@pytest.mark.parametrize("latest", ["silenced", "recovered"])
def test_the_limit_is_not_left_to_a_page_that_sends_no_news(latest):
    world = fleet(max_out="2")
    world.reload(MANY.replace("[63], severity: ticket", "[63], severity: page"))
    for node, code in zip(names(3), [*CODES[:2], NOTED], strict=True):
        world.xid(code, node)
    if latest == "silenced":
        operate(world, "silence", "gpu3", seconds=3600)
    else:
        operate(world, "release", "gpu3")
    world.xid(WORN, "gpu4")
    world.wait(MINUTE)
    assert world.opened() == 3 and any("limit on nodes out is reached" in page.summary for page in world.firing())


def test_a_fault_after_the_storm_pages_by_itself():
    world = fleet()
    for node, code in zip(names(4), CODES, strict=False):
        world.xid(code, node)
    world.wait(11 * MINUTE)
    world.xid(CODES[5], "gpu5")
    assert paged(world) == [["gpu1"], ["gpu2"], ["gpu3", "gpu4"], ["gpu5"]]


@pytest.mark.parametrize("nodes", [["gpu1"], ["gpu1", "gpu2"]])
@pytest.mark.parametrize("restart", [False, True])
def test_a_relapse_after_the_node_is_back_pages_again(nodes, restart):
    world = fleet()
    world.xid(FATAL, *nodes)
    world.reboot("gpu1")
    world.wait(10)
    world.measure("gpu1")
    world.wait(3 * MINUTE)
    if restart:
        world.restart()
    assert world.opened() == 1
    world.xid(FATAL, "gpu1")
    assert world.opened() == 2
    world.xid(FATAL, "gpu1")
    world.wait(6 * MINUTE)
    assert world.opened() == 2 and world.firing()[-1].nodes == ["gpu1"] and len(world.firing()) == len(nodes)


@pytest.mark.parametrize(("mode", "pages"), [(Mode.ENFORCE, 1), (Mode.NOTIFY, 2)])
def test_a_reboot_and_a_relapse_in_one_report_page_again_unless_the_node_is_out(mode, pages):
    world = World(mode=mode)
    for boot in "ab":
        world.report("gpu1", [Event(code=FATAL, index=0)], boot_id=boot)
        world.settle()
    assert world.opened() == pages


def test_nodes_that_relapse_together_make_one_more_page():
    world = fleet()
    world.xid(FATAL, *names(8))
    for node in names(8):
        world.reboot(node)
    world.wait(10)
    world.measure(*names(8))
    world.wait(3 * MINUTE)
    for node in names(8):
        world.xid(FATAL, node)
    assert world.opened() == 2


@pytest.mark.parametrize("lesser", [0, 1])
@pytest.mark.parametrize(("calm", "pages"), [(3, 1), (7, 2)])
def test_in_a_shared_page_flapping_is_quiet_and_a_later_relapse_is_not(lesser, calm, pages):
    world = fleet()
    world.measure("gpu1", "gpu2", temperature=99, remap_pending=lesser)
    world.measure("gpu1", remap_pending=lesser)
    world.wait(calm * MINUTE)
    world.measure("gpu1", temperature=99, remap_pending=lesser)
    assert world.opened() == pages


def test_a_resolve_does_not_say_that_the_node_is_out():
    world = World()
    world.xid(FATAL, "gpu1")
    world.repair("gpu1")
    world.wait(6 * MINUTE)
    firing, resolved = world.messages("pager")
    assert "out of service" in firing.summary
    assert "Xid 79" in resolved.summary and "out of service" not in resolved.summary


@pytest.mark.parametrize("restart", [False, True])
def test_nodes_that_go_out_get_a_ticket_whose_title_says_so_and_no_comment_on_a_milder_one(restart):
    world = fleet()
    for node in names(3):
        world.xid(NOTED, node)
    if restart:
        world.restart()
    for node in names(3):
        world.xid(WORN, node)
    world.wait(MINUTE)
    mild, out = by_ticket(world)
    assert {finding.rule for message in mild for finding in message.findings} == {"noted"}
    assert "Xid 92" in out[0].summary and "out of service" in out[0].summary
    assert out[-1].nodes == names(3)


def test_a_nodes_own_milder_ticket_takes_in_its_own_fault_and_no_other_node():
    world = fleet()
    world.xid(NOTED, "gpu1")
    for node in names(3):
        world.xid(WORN, node)
    world.wait(MINUTE)
    assert [messages[-1].nodes for messages in by_ticket(world)] == [["gpu1"], ["gpu2", "gpu3"]]


def by_ticket(world):
    tickets = {}
    for delivery in world.sent:
        tickets.setdefault(delivery.message.key, []).append(delivery.message)
    return list(tickets.values())
