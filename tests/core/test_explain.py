from datetime import UTC

import msgspec
import pytest

from healthguard.core.options import Mode
from healthguard.features.explain.query import AdapterErrors, explain
from healthguard.features.explain.text import render
from healthguard.features.explain.timeline import MAX_ENTRIES_SHOWN
from healthguard.features.lookup import similar_hosts
from healthguard.model.findings import Finding, Severity
from healthguard.model.hosts import HostSet
from healthguard.model.report import Gpu, Job, Report
from healthguard.model.routes import Hours, Route
from healthguard.model.scheduling import Owner
from healthguard.model.selector import Selector
from tests.core.cluster import Cluster
from tests.core.operating import operate, per_rack, racked
from tests.core.world import FATAL, MINUTE, NOTED, World, names

SLOW = """
version: 1
rules:
  - {name: hot, when: temperature > 90, for: 5m, clear: 10m, severity: page, action: cordon}
  - {name: busy, when: "avg(util[1h]) > 0.9", severity: ticket}
  - {name: hungry, when: power > 700, severity: ticket}
  - {name: often, xid: [13], count: 3, within: 1h, severity: ticket}
  - {name: elsewhere, xid: [79], severity: page, match: {nodes: gpu2}}
  - {name: spared, xid: [79], severity: page, exclude: {nodes: gpu1}}
  - {name: trial, xid: [92], severity: page, action: cordon, dry_run: true}
"""


def ask(world, name="gpu1", **errors):
    stored = [msgspec.json.decode(one, type=Finding) for one in world.store.findings.values()]
    cleared = [one for one in stored if one.cleared is not None and one.node == name]
    found = explain(
        world.core, world.core.queries.find_node(name, world.now), cleared, AdapterErrors(**errors), world.now
    )
    for everything in (False, True):
        assert max(map(len, render(found, everything).splitlines())) <= 80
    return found


def causes(found):
    return [one.kind for one in found.obstacles if one.kind != "no_data"]


def idle(world):
    return {one.rule: one for one in ask(world).idle_rules}


def way_back(world):
    return " ".join(one.text for one in ask(world).way_back)


def test_a_node_that_is_out():
    world = World()
    world.report("gpu1", serial="1650", jobs=[Job("4711", team="vision")])
    world.measure("gpu1", temperature=97)
    world.measure("gpu1", temperature=93)
    found = ask(world, notifiers={"pager": "HTTP 503"})
    text = render(found)
    print(text)
    assert found.out
    assert text.startswith("gpu1 is OUT of service: GPU 0")
    for part in ("serial 1650", "then   temperature = 97", "temperature = 93 (still true)", "4711 (team vision)"):
        assert part in text
    assert "k8s: cordoned by healthguard" in text
    assert "pager may not have it: HTTP 503" in text
    assert [(told.incident, told.notifiers) for told in found.told] == [(world.firing()[0].key, ["pager"])]
    assert found.way_back[-1].command == "healthguard release gpu1 --reason WHY"
    world.measure("gpu1")
    world.wait(20)
    assert "clears in 40s" in way_back(world)


def test_the_way_back_from_a_repair_and_the_timeline():
    world = World()
    world.measure("gpu1")
    world.xid(FATAL, "gpu1")
    assert "needs a reboot" in way_back(world)
    world.wait(MINUTE)
    operate(world, "silence", "gpu[1-2]", seconds=600, reason="on it")
    operate(world, "hold", "gpu3")
    world.reboot("gpu1")
    world.wait(MINUTE)
    assert "soak has 1m30s left" in way_back(world)
    print(render(ask(world)))
    world.wait(3 * MINUTE)
    found = ask(world)
    moments = [one for one in found.timeline if one.kind != "step"]
    assert [one.kind for one in moments] == ["event", "opened", "operator", "reboot", "repaired", "cleared"]
    assert moments[2].text == "silence for 10m by ana: on it"
    assert found.timeline[-1].text == "back in service"
    assert (found.out, found.way_back, causes(found)) == (False, [], ["silenced"])


def test_the_timeline_keeps_the_latest():
    world = World()
    for number in range(MAX_ENTRIES_SHOWN + 5):
        operate(world, "silence", "gpu1", seconds=60, reason=str(number))
    found = ask(world)
    assert (len(found.timeline), found.timeline_cut) == (MAX_ENTRIES_SHOWN, True)
    assert found.timeline[-1].text.endswith(f": {MAX_ENTRIES_SHOWN + 4}")


def test_rules_without_a_finding():
    world = World(policy=SLOW)
    world.measure("gpu1", temperature=95, util=1)
    world.xid(13, "gpu1", "gpu1")
    world.wait(2 * MINUTE)
    rules = idle(world)
    print(render(ask(world)))
    assert {name: one.reason for name, one in rules.items()} == {
        "hot": "waiting",
        "often": "counting",
        "busy": "filling",
        "hungry": "no_data",
        "elsewhere": "not_covered",
        "spared": "not_covered",
    }
    assert rules["hot"].text == "true for 2m of the 5m that it needs; 3m left"
    assert rules["often"].text == "2 of the 3 events that it needs within 1h"
    assert rules["hungry"].signals == ["power"]
    assert "`match`" in rules["elsewhere"].text
    assert "`exclude`" in rules["spared"].text
    assert "hot opens in 3m" in ask(world).verdict


def test_a_finding_opens_when_it_was_said_to():
    world = World(policy=SLOW)
    world.core._engine.fleet.give_grace(world.core._engine.fleet.find("gpu1"), world.now + 8 * MINUTE)
    world.measure("gpu1", temperature=95)
    hot = idle(world)["hot"]
    assert hot.reason == "grace"
    world.wait(hot.due - world.now - 10, step=10)
    assert not world.out
    world.wait(10)
    assert world.out == {"gpu1"}


@pytest.mark.parametrize(
    ("terms", "command", "cause", "words"),
    [
        ({"mode": Mode.OBSERVE}, None, "mode", "mode observe"),
        ({"enforce_on": Selector(nodes=HostSet("gpu2"))}, None, "enforce_on", "outside enforce_on"),
        ({"max_out": "0"}, None, "limit", "max_out is 0"),
        ({"schedulers": {}}, None, "unmatched", "No scheduler is configured"),
        ({}, "pause", "paused", "paused (by ana)"),
    ],
)
def test_a_sick_node_that_is_kept_in(terms, command, cause, words):
    world = World(listed="schedulers" not in terms, **terms)
    if command:
        operate(world, command)
    world.xid(FATAL, "gpu1")
    found = ask(world)
    assert (found.out, causes(found)) == (False, [cause])
    assert found.verdict.startswith("gpu1 should be out, but is NOT")
    assert words in found.verdict


def test_a_groups_limit_is_named():
    world = World(racked(), per_group=per_rack("1"))
    world.xid(FATAL, "a1")
    world.xid(FATAL, "a2")
    assert "The limit for label rack" in ask(world, "a2").verdict


def test_a_stuck_write_in_one_of_two_schedulers():
    world = World(Cluster("k8s", names(6)), slurm := Cluster("slurm", names(6), drains=True))
    slurm.failing = True
    world.xid(FATAL, "gpu1")
    world.wait(5 * MINUTE)
    found = ask(world)
    assert "only PARTLY out, not in slurm" in found.verdict
    assert causes(found) == ["stuck"]
    assert [(one.closed, bool(one.stuck)) for one in found.schedulers] == [(True, False), (False, True)]


def test_someone_elses_drain():
    slurm = Cluster("slurm", names(2), drains=True)
    slurm["gpu1"].stopped_by, slurm["gpu1"].their_reason = Owner.OTHERS, "new\x1b[2J cables"
    found = ask(World(slurm))
    assert (
        found.verdict == "gpu1 is OUT, but not by healthguard. In slurm it is drained by someone else (new [2J cables)."
    )
    assert [one.command for one in found.way_back] == ["scontrol update nodename=gpu1 state=resume"]


def test_resting_maintenance_a_dry_run_and_a_lesser_finding():
    world = World()
    world.measure("gpu1", temperature=95)
    operate(world, "release", "gpu1")
    assert (ask(world).out, causes(ask(world))) == (False, ["resting"])
    operate(world, "maintenance", "gpu2", seconds=600)
    world.measure("gpu2", temperature=95)
    assert causes(ask(world, "gpu2")) == ["maintenance"]
    assert ask(world, "gpu2").idle_rules[0].due is None
    world.xid(NOTED, "gpu3")
    assert "not enough to take it out" in ask(world, "gpu3").verdict
    world = World(policy=SLOW)
    world.xid(92, "gpu1")
    assert (causes(ask(world)), ask(world).told) == (["dry_run"], [])


def test_only_the_channels_that_heard_of_this_node_are_named():
    page = frozenset({Severity.PAGE})
    routes = {
        "rack": Route(page, match=Selector(nodes=HostSet("gpu1"))),
        "late": Route(page, hours=Hours(UTC, start=1200)),
    }
    world = World(channels=routes)
    world.xid(FATAL, "gpu1", "gpu2")
    told = [one for name in ("gpu1", "gpu2") for one in ask(world, name).told]
    assert [(one.notifiers, one.outside_hours) for one in told] == [(["rack"], ["late"]), ([], ["late"])]


def test_names():
    world = World(Cluster("k8s", [f"gpu{number:03}" for number in range(400)]))
    assert similar_hosts("GPU0317.example", world.core.queries.node_names())[0] == "gpu317"
    assert similar_hosts("login", world.core.queries.node_names()) == []
    world.xid(FATAL, "gpu-317")
    assert "Nearest: gpu317" in ask(world, "gpu-317").verdict
    world.xid(FATAL, "a;b")
    assert ask(world, "a;b").way_back[-1].command == "healthguard release 'a;b' --reason WHY"


def test_it_says_that_a_release_accepts_a_missing_gpu_for_good():
    world = World(policy="version: 1\nrules: [{name: gone, when: missing, severity: ticket, action: cordon}]")
    gpus = [Gpu(f"GPU-{n}", n, signals={"temperature": 40}) for n in range(2)]
    for listed in (gpus, gpus[:1], gpus[:1]):
        world.core.apply(Report("gpu1", gpus=listed), world.now)
        world.wait(10)
    assert way_back(world).endswith("no checks (its present GPUs, ports and links count as normal from then on):")
