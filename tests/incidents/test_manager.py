import pytest

from healthguard.model.findings import Severity
from healthguard.model.report import Event
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.world import FATAL, MINUTE, NOTED, RULES, WORN, World, names


@pytest.fixture
def world():
    return World(Cluster("k8s", names(8)), max_out="100%")


def ticket_each(world, code, nodes):
    for node in nodes:
        world.xid(code, node)
        world.wait(11 * MINUTE, step=11 * MINUTE)


def test_the_first_page_goes_at_once_and_ten_minutes_of_findings_join_it(world):
    world.xid(FATAL, "gpu1")
    assert world.opened() == 1
    world.wait(9 * MINUTE)
    world.xid(FATAL, "gpu2")
    world.wait(2 * MINUTE)
    world.xid(FATAL, "gpu3")
    assert [page.nodes for page in world.firing()] == [["gpu1", "gpu2"], ["gpu3"]]


def test_nodes_that_each_have_a_ticket_make_one_page_when_they_fail_together(world):
    ticket_each(world, NOTED, names(8))
    world.xid(FATAL, *names(4))
    for node in names(8)[4:]:
        world.xid(FATAL, node)
    assert world.opened("tickets") == 8 and world.opened() == 1


def test_raising_a_rules_severity_makes_one_page(world):
    ticket_each(world, WORN, names(4))
    world.reload(RULES.replace("[92], severity: ticket", "[92], severity: page"))
    assert [page.nodes for page in world.firing()] == [names(4)]


def test_fatal_faults_inhibit_the_lesser_ones_that_come_with_them(world):
    for node in names(3):
        world.report(node, [Event(code=NOTED, index=0), Event(code=FATAL, index=0)])
    world.settle()
    assert (world.opened(), world.opened("tickets")) == (1, 0)


def test_a_ticket_that_worsens_pages_and_takes_in_no_other_nodes_tickets(world):
    world.xid(NOTED, "gpu1")
    world.xid(FATAL, "gpu1")
    world.xid(NOTED, "gpu2")
    first, second = world.firing("tickets")
    assert [(page.key, page.nodes) for page in world.firing()] == [(first.key, ["gpu1"])]
    assert (first.severity, second.nodes) == (Severity.PAGE, ["gpu2"])


def test_a_page_does_not_hide_among_the_tickets_of_other_nodes(world):
    world.xid(NOTED, *names(3))
    world.xid(FATAL, "gpu2")
    assert [page.nodes for page in world.firing()] == [["gpu2"]]


def test_a_page_whose_severity_falls_resolves_and_leaves_a_ticket(world):
    world.measure("gpu1", temperature=99, remap_pending=1)
    assert not world.messages("tickets")
    world.measure("gpu1", remap_pending=1)
    world.wait(7 * MINUTE)
    assert not world.firing() and world.firing("tickets")[0].findings[0].rule == "remap"


def test_flapping_makes_no_new_page_but_a_later_relapse_does(world):
    for _ in range(6):
        world.measure("gpu1", temperature=99)
        world.measure("gpu1")
        world.wait(3 * MINUTE)
        assert not world.findings()
    assert len(world.sent) == 1
    world.wait(4 * MINUTE)
    world.measure("gpu1", temperature=99)
    assert world.opened() == 2 and len(world.firing()) == 1


@pytest.mark.parametrize("restart", [False, True])
def test_a_page_resolves_after_resolve_after(world, restart):
    world.xid(FATAL, "gpu1")
    world.cluster.uncordon("gpu1")
    world.settle()
    world.wait(299)
    if restart:
        world.restart()
    assert world.firing()
    world.wait(1)
    released, resolved = world.messages("pager")[1:]
    assert released.status == "firing" and "gpu1 was released from outside" in released.summary
    assert (resolved.status, resolved.nodes) == ("resolved", ["gpu1"])


def test_an_update_that_was_waiting_its_turn_survives_a_restart(world):
    world.xid(FATAL, "gpu1")
    world.xid(FATAL, "gpu2")
    world.restart()
    world.wait(10 * MINUTE)
    assert [message.nodes for message in world.messages("pager")] == [["gpu1"], ["gpu1", "gpu2"]]


def test_a_restart_before_the_scheduler_answers_sends_nothing_again():
    world = World(max_out="1", enforce_on=Selector(labels={"pool": ("a",)}))
    for node in names(2):
        world.cluster.edit(node, labels={"pool": "a"})
    world.xid(WORN, *names(2))
    sent = len(world.sent)
    world.restart(listed=False)
    world.wait(10 * MINUTE)
    world.list_nodes()
    world.wait(2 * MINUTE)
    assert len(world.sent) == sent == 2


def test_rebuilt_findings_keep_their_keys_so_that_all_are_resolved(world):
    world.xid(WORN, "gpu1", "gpu2")
    world.xid(FATAL, "gpu1")
    world.wait(20 * MINUTE, step=10 * MINUTE)
    keys = {(finding.node, finding.rule): finding.incident for finding in world.findings()}
    world.lose_database()
    assert {(finding.node, finding.rule): finding.incident for finding in world.findings()} == keys
    world.xid(FATAL, "gpu3")
    assert (world.opened(), world.opened("tickets")) == (2, 1)
    world.repair(*names(3))
    world.wait(6 * MINUTE)
    assert not world.firing() and not world.firing("tickets")


def test_the_limit_pages_once_while_the_queue_moves_and_tickets_still_arrive():
    world = World(max_out="1")
    ticket_each(world, WORN, names(4))
    assert world.opened("tickets") == 4 and world.firing()[0].nodes == names(4)[1:]
    for node in names(3):
        world.repair(node)
    world.wait(6 * MINUTE)
    assert world.opened() == 1 and not world.firing()


def test_the_limit_pages_for_a_rule_that_tells_nobody():
    world = World(policy=RULES.replace("[92], severity: ticket", "[92], severity: info"))
    world.xid(WORN, *names(3))
    assert [page.nodes for page in world.firing()] == [["gpu3"]]


def test_a_page_stops_saying_in_service_once_its_node_has_a_place():
    world = World(max_out="1")
    ticket_each(world, FATAL, names(2))
    assert "still in service" in world.firing()[1].summary
    world.repair("gpu1")
    assert "out of service" in world.firing()[1].summary
