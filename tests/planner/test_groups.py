"""Limits for racks, pools and partitions."""

import pytest

from healthguard.config.settings import load_config
from healthguard.core.options import Quota
from healthguard.core.planner.groups import Groups
from healthguard.core.undo import UndoLog
from healthguard.model.errors import InputError
from healthguard.model.findings import Action
from healthguard.model.selector import Facts
from tests.core.cluster import Cluster
from tests.core.operating import operate, per_rack, racked
from tests.core.world import FATAL, WORN, World


def racks(rack="1", fleet="100%", size=3):
    return World(racked(size), max_out=fleet, per_group=per_rack(rack))


@pytest.mark.parametrize(
    ("text", "size", "limit"), [("25%", 8, 2), ("25%", 2, 1), ("99%", 4, 3), ("50%", 1, 0), ("100%", 4, 4), ("1", 1, 1)]
)
def test_a_percentage_below_100_never_takes_the_last_node(text, size, limit):
    assert Quota.parse(text).of_group(size) == limit


def test_a_full_rack_pages_blocks_no_other_and_hands_on_its_place():
    world = racks()
    world.xid(WORN, "a1", "a2", "b1")
    assert (world.out, world.cluster["a2"].action) == ({"a1", "b1"}, Action.AVOID)
    assert world.firing()[0].nodes == ["a2"] and "label rack (a)" in world.status()["a2"].outcome
    world.restart()
    operate(world, "release", "a1")
    assert world.out == {"a2", "b1"}


def test_a_page_displaces_a_ticket_of_its_own_rack_only():
    world = racks(fleet="2")
    world.xid(WORN, "a1")
    world.wait(10)
    world.xid(WORN, "b1")
    world.xid(FATAL, "a2")
    assert world.out == {"a2", "b1"}
    world.xid(FATAL, "a3")
    assert world.out == {"a2", "b1"}


def test_a_rack_that_grows_has_more_places():
    world = racks("50%", size=2)
    world.xid(FATAL, "a1", "a2")
    assert world.out == {"a1"}
    world.cluster.create("a3", labels={"rack": "a"})
    world.settle()
    assert world.out == {"a1", "a2"}


@pytest.mark.parametrize("known_before", [True, False])
def test_the_limit_holds_for_faults_that_come_before_the_scheduler_is_read(known_before):
    world = World(racked(), max_out="100%", per_group=per_rack("1") if known_before else ())
    world.xid(FATAL, "a1")
    world.restart(listed=False, per_group=per_rack("1"))
    world.xid(FATAL, "a2")
    assert ("a2" in world.core._planner.out) != known_before
    world.list_nodes()
    world.settle()
    assert world.out == {"a1"}


def test_a_machine_in_both_schedulers_has_one_place_and_a_hook_gets_only_its_racks_room():
    world = World(racked(), Cluster("slurm", list(racked().nodes), drains=True), max_out="6", per_group=per_rack("2"))

    def max_out(node):
        return world.directive(node).max_out

    world.xid(FATAL, "a1")
    assert (max_out("a3"), max_out("b1")) == (2, 3)
    world.xid(FATAL, "a2")
    assert (world.out, max_out("a3")) == ({"a1", "a2"}, 0)


def test_one_event_does_not_look_at_the_nodes_that_other_racks_keep_waiting(monkeypatch):
    world = racks(size=50)
    world.xid(FATAL, *(f"a{number}" for number in range(1, 50)))
    groups, seen = world.core._planner.groups, set()
    of = groups.of
    monkeypatch.setattr(groups, "of", lambda key: seen.add(key) or of(key))
    world.xid(FATAL, "b1")
    assert "b1" in world.out and seen == {"b1"}


def load(tmp_path, entries):
    (tmp_path / "c.yaml").write_text(f"limits:\n  per_group: [{entries}]")
    return load_config(tmp_path / "c.yaml").options().planner.per_group


@pytest.mark.parametrize(
    ("way", "values"),
    [
        ("label: rack", ["r1"]),
        ("label: row", []),
        ("partition: '*'", ["debug", "train"]),
        ("feature: 'rack*'", ["rack7"]),
        ("nodes: ['gpu[1-4]', 'gpu[5-8]']", [""]),
        ("match: {labels: {rack: r1}}", [""]),
        ("match: {partition: serve}", []),
    ],
)
def test_each_way_to_name_groups(tmp_path, way, values):
    facts = Facts("gpu2", {"rack": "r1"}, ("train", "debug"), ("h100", "rack7"))
    assert (
        sorted(value for _, value in Groups(load(tmp_path, f"{{{way}, max_out: 1}}"), UndoLog()).matching(facts))
        == values
    )


@pytest.mark.parametrize(
    ("entry", "cause"),
    [
        ("{max_out: 1}", "exactly one"),
        ("{label: a, partition: b, max_out: 1}", "exactly one"),
        ("{label: a}", "max_out"),
        ("{match: {model: H100}, max_out: 1}", "takes nodes, labels"),
    ],
)
def test_a_bad_group_is_refused_with_its_line(tmp_path, entry, cause):
    with pytest.raises(InputError, match=f"c.yaml:2.*{cause}"):
        load(tmp_path, entry)
