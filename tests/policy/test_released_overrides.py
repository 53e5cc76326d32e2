"""A site's policy that was written for the release goes on loading, and means the same."""

import re
from pathlib import Path

import pytest

from healthguard.config.policies import lint, load_policy
from healthguard.message_table import builtin_meanings
from healthguard.model.report import Event, Job
from tests.released.observe import RELEASES
from tests.released.product import read_json
from tests.rules.rig import Rig, gpu

RELEASED = {one["rule"] for one in read_json(RELEASES[0] / "replay.json")["rules"]}
ADDED = [rule.name for rule in load_policy([]).rules if rule.name not in RELEASED]


@pytest.fixture
def site(tmp_path):
    def write(*rules):
        (tmp_path / "site.yaml").write_text("rules:\n" + "".join(f"  - {rule}\n" for rule in rules))
        return str(tmp_path / "site.yaml")

    return write


@pytest.mark.parametrize(
    "keys",
    ["when: power > 700", "xid: [13]", "scope: node, when: check.disk > 0", "scope: job, when: age > 9, for: 1m"],
)
def test_a_sites_own_rule_takes_nothing_from_a_later_builtin_rule_of_its_name(site, keys):
    path = site(*(f"{{name: {name}, {keys}, severity: info}}" for name in ADDED))
    alone, layered = load_policy([path]).rules, load_policy(["builtin", path]).rules
    assert "retired-pages" in ADDED
    assert [rule for rule in layered if rule.name in ADDED] == list(alone)
    assert lint(["builtin", path]).warnings == []


@pytest.mark.parametrize(
    ("change", "signals", "seconds"),
    [
        ("overheating, when: temperature > 85", {"temperature": 86, "temperature_limit": 110}, 300),
        ("overheating, for: 1m", {"temperature": 96}, 60),
        ("vendor-unhealthy, for: 0s", {"vendor_unhealthy": 1}, 0),
        ("vendor-unhealthy, for: 10m", {"vendor_unhealthy": 1}, 600),
        ("nvlink-fabric-unhealthy, for: 1m", {"fabric_unhealthy": 1}, 60),
        ("leftover-memory, when: memory_used > 1e9", {"memory_used": 2e9, "memory_is_numa": 1}, 600),
        ("stranded-allocation, for: 10m", {"util": 0, "jobs": [Job("1")]}, 600),
        ("stranded-allocation, when: util < 0.05, for: 10m", {"util": 0.02, "memory_used": 6e10}, 600),
    ],
)
def test_a_change_to_a_rule_that_has_since_changed_acts_at_the_same_time(site, change, signals, seconds):
    rig = Rig(load_policy(["builtin", site(f"{{name: {change}}}")]))
    rig.run(seconds, gpu(**signals))
    assert rig.rules == []
    rig.run(10, gpu(**signals))
    assert rig.rules == [change.split(",")[0]]


def test_the_manuals_way_out_for_a_waiting_fabric_returns_the_node_and_still_finds_a_fault(site):
    manual = (Path(__file__).parents[2] / "docs/builtin-rules.md").read_text()
    when = re.search(r"name: nvlink-fabric-unhealthy\n +when: (.*)", manual)[1]
    rig = Rig()
    rig.run(610, gpu(fabric_waiting=1))
    assert rig.out
    rig.engine.set_policy(load_policy(["builtin", site(f"{{name: nvlink-fabric-unhealthy, when: '{when}'}}")]), rig.now)
    rig.run(1300, gpu(fabric_waiting=1))
    assert not rig.out
    rig.run(610, gpu(fabric_waiting=0, fabric_unhealthy=1))
    assert rig.out


def test_the_manuals_file_for_an_upgrade_lets_no_added_rule_take_a_node_out(site):
    manual = (Path(__file__).parents[2] / "docs/builtin-rules.md").read_text()
    rules = load_policy(["builtin", site(*re.findall(r"  - (\{name: .*, dry_run: true\})", manual))]).rules
    tried = [rule.name for rule in rules if rule.dry_run]
    assert tried == [rule.name for rule in rules if rule.name in ADDED and rule.action.out]


def test_the_manuals_file_for_an_upgrade_holds_back_what_the_older_rules_have_gained(tmp_path):
    manual = (Path(__file__).parents[2] / "docs/builtin-rules.md").read_text().partition("## After an upgrade")[2]
    (tmp_path / "try.yaml").write_text(re.search(r"```yaml\n(.*?)```", manual, re.DOTALL)[1])
    policy, rig = load_policy(["builtin", str(tmp_path / "try.yaml")]), Rig()
    events = [*map(Event, builtin_meanings()), Event(code=94, text="Contained: SM (0x1). RST: Yes, D-RST: No")]
    assert not [event for event in events for rule in policy.rules_for(event) if rule.action.out and not rule.dry_run]
    rig.engine.set_policy(policy, rig.now)
    rig.run(610, gpu(fabric_waiting=1, temperature=89, temperature_limit=87))
    assert not rig.out
    rig.run(310, gpu(temperature=96))
    assert rig.out
