"""The events of the present boot are facts: no change of policy, labels or maintenance makes them go away."""

from dataclasses import replace

import msgspec
import pytest

from healthguard.core.fleet.records import NodeRecord
from healthguard.core.inputs import PolicyChanged
from healthguard.core.rules.kept_events import MAX_KEPT
from healthguard.features.explain.query import AdapterErrors, explain
from healthguard.model.findings import Action
from healthguard.model.records import RecordKind
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.model.signals import Registry
from healthguard.policy.compiler import compile_layers
from healthguard.policy.layers import read_layer
from healthguard.policy.rules import POLICY_WAIT
from tests.core.cluster import Cluster
from tests.core.operating import operate
from tests.core.world import HOUR, MINUTE, World, names
from tests.remediation import rig

OTHER = "name: other, xid: [63], severity: ticket"
FATAL = "name: fatal, xid: [fatal], severity: page, action: cordon"
HOT = "name: hot, when: temperature > 90, clear: repair, severity: page, action: cordon"
PAGES = "severity: page, action: cordon"
LONG = POLICY_WAIT + 5


def text(*rules, classes="{}"):
    return f"xid_classes: {classes}\nrules: [{', '.join(f'{{{rule}}}' for rule in rules)}]"


def policy(*rules, site=None, classes="{}"):
    """One file with these rules, and perhaps a second file."""
    layers = [read_layer(text(OTHER, *rules, classes=classes), "base.yaml")]
    compiled = compile_layers([*layers, *([read_layer(site, "site.yaml")] if site else [])], Registry())
    assert not compiled.errors
    return compiled.policy


def reload(world, new):
    world.policy = new
    world.apply(PolicyChanged(new))
    world.settle(judge=False)


def restart(world, new):
    world.policy = new
    world.restart()


@pytest.fixture(params=[reload, restart])
def change(request):
    return request.param


def was_never_returned(world):
    return bool(world.writes) and all(intent.action.out for intent in world.writes)


def paged_once(world):
    return world.opened() == 1 and len(world.firing()) == 1


def report(world, *events, node="gpu1", gpu=None, **fields):
    gpus = [Gpu(uuid=f"GPU-{node}", index=0, **{"signals": {"temperature": 50}} | (gpu or {}))]
    world.apply(Report(node, gpus=gpus, events=list(events), **fields))
    world.settle()


def xid(code):
    return Event(code=code, index=0)


def fall_sick(world, rule):
    if "xid" in rule:
        world.xid(79, "gpu1")
    else:
        world.measure("gpu1", temperature=99)
        world.measure("gpu1")
    assert world.out == {"gpu1"}


class TestARuleThatIsAwayOrRenamed:
    @pytest.mark.parametrize("rule", [FATAL, HOT, HOT.replace("repair", "manual")])
    @pytest.mark.parametrize("own_file", [True, False])
    def test_a_rule_that_is_away_for_seconds_returns_no_node(self, change, rule, own_file):
        whole = policy(site=text(rule)) if own_file else policy(rule)
        world = World(policy=whole)
        fall_sick(world, rule)
        [before] = world.findings()
        opened = before.id
        change(world, policy())
        world.wait(3, step=1)
        reload(world, whole)
        world.wait(10 * MINUTE)
        assert was_never_returned(world) and paged_once(world) and [one.id for one in world.findings()] == [opened]
        world.repair("gpu1")
        assert bool(world.out) == ("manual" in rule)

    @pytest.mark.parametrize(
        ("base", "site"),
        [
            ("name: worn, xid: [92], severity: ticket", text("name: worn, action: cordon")),
            (FATAL, text(classes="{fatal: [92]}")),
            (f"{FATAL.replace('[fatal]', '[92]')}, exclude: {{nodes: gpu1}}", text("name: fatal, exclude: null")),
        ],
    )
    def test_a_file_of_changes_that_is_away_returns_no_node_until_it_stays_away(self, change, base, site):
        world = World(policy=policy(base, site=site))
        world.xid(92, "gpu1")
        change(world, policy(base))
        world.wait(3, step=1)
        reload(world, policy(base, site=site))
        world.wait(MINUTE)
        assert was_never_returned(world)
        change(world, policy(base))
        world.wait(LONG, step=1)
        assert not world.out

    @pytest.mark.parametrize("site", [text(classes="{benign: [79]}"), text("name: fatal, enabled: false")])
    def test_a_file_that_calls_an_event_harmless_can_be_away_without_draining_the_fleet(self, change, site):
        world = World(policy=policy(FATAL, site=site))
        world.xid(79, *names(6))
        change(world, policy(FATAL))
        world.wait(3, step=1)
        reload(world, policy(FATAL, site=site))
        world.wait(MINUTE)
        assert not world.writes and not world.sent

    def test_an_event_that_comes_while_its_rule_is_away_is_judged(self, change):
        world = World(policy=policy(FATAL))
        change(world, policy())
        world.xid(79, "gpu1")
        world.wait(HOUR, step=600)
        change(world, policy(FATAL))
        assert world.out == {"gpu1"} and paged_once(world)
        assert "logged 1h before it could be judged" in world.findings()[0].summary

    def test_a_fault_during_a_soak_counts_although_its_rule_is_away(self):
        world = World(policy=policy(FATAL))
        world.xid(79, "gpu1")
        world.reboot("gpu1")
        world.measure("gpu1")
        world.wait(30)
        reload(world, policy())
        world.xid(79, "gpu1")
        reload(world, policy(FATAL))
        world.wait(10 * MINUTE)
        assert was_never_returned(world)

    @pytest.mark.parametrize(
        ("rule", "renamed"),
        [
            (FATAL, FATAL.replace("name: fatal", "name: new")),
            (FATAL, "name: new, scope: node, xid: [79], severity: page, action: taint"),
            (HOT, HOT.replace("name: hot", "name: new")),
            (HOT, HOT.replace("name: hot", "name: new").replace("90", "95") + ", for: 1m"),
        ],
    )
    def test_a_renamed_rule_keeps_its_finding_and_its_incident(self, change, rule, renamed):
        world = World(policy=policy(rule))
        fall_sick(world, rule)
        opened = world.findings()[0].id
        change(world, policy(renamed))
        world.wait(10 * MINUTE)
        assert [(one.id, one.rule) for one in world.findings()] == [(opened, "new")]
        assert was_never_returned(world) and paged_once(world)
        assert [one.rule for one in world.cluster["gpu1"].mark.findings] == ["new"]
        world.repair("gpu1")
        assert not world.out

    def test_a_rule_that_is_renamed_during_a_soak_lets_the_soak_end(self, change):
        world = World(policy=policy(FATAL))
        world.xid(79, "gpu1")
        world.reboot("gpu1")
        change(world, policy(FATAL.replace("name: fatal", "name: new")))
        world.wait(MINUTE)
        assert was_never_returned(world) and world.findings()[0].repaired
        world.measure("gpu1")
        world.wait(3 * MINUTE)
        assert not world.out

    def test_a_renamed_rule_repeats_no_repair_step(self):
        site = rig.Site()
        site.agents["gpu1"].failing = {"reset", "reboot", "power-cycle"}
        site.xid(rig.RESETTABLE, "gpu1")
        site.wait(5 * MINUTE)
        site.reload(rig.RULES.replace("name: fatal", "name: new"))
        site.wait(5 * MINUTE)
        assert site.ran() == ["reset", "reboot", "power-cycle"] and site.out == {"gpu1"}

    def test_a_rule_that_is_split_by_label_keeps_the_node_out_over_a_restart(self):
        world = World(policy=policy(FATAL))
        world.cluster.edit("gpu1", labels={"pool": "b"})
        world.xid(79, "gpu1")
        split = [f"name: {pool}, xid: 79, {PAGES}, match: {{labels: {{pool: {pool}}}}}" for pool in "ab"]
        world.policy = policy(*split)
        world.restart(listed=False)
        world.wait(MINUTE)
        world.list_nodes()
        world.wait(MINUTE)
        assert was_never_returned(world) and world.rules("gpu1") == {"b"}

    def test_a_mark_of_a_rule_that_the_policy_lacks_keeps_the_node_out_until_its_repair(self):
        world = World(policy=policy(FATAL))
        world.xid(79, "gpu1")
        world.policy = policy(FATAL.replace("name: fatal", "name: new"))
        world.lose_database()
        world.wait(10 * MINUTE)
        world.restart()
        world.wait(10 * MINUTE)
        assert was_never_returned(world) and paged_once(world)
        world.repair("gpu1")
        assert not world.out

    @pytest.mark.parametrize("rule", [FATAL, HOT])
    def test_a_rule_that_is_really_removed_returns_its_nodes_after_a_short_wait(self, change, rule):
        world = World(policy=policy(rule))
        fall_sick(world, rule)
        change(world, policy("name: hotter, when: temperature > 100, clear: repair, severity: page, action: cordon"))
        world.wait(LONG, step=1)
        assert not world.out and not world.findings()

    def test_a_disabled_rule_returns_its_nodes_at_once_and_takes_them_out_again_when_enabled(self, change):
        world = World(policy=policy(FATAL))
        world.xid(79, "gpu1")
        change(world, policy(f"{FATAL}, enabled: false"))
        assert not world.out
        change(world, policy(FATAL))
        assert world.out == {"gpu1"}

    def test_explain_says_that_a_finding_has_lost_its_rule(self, change):
        world = World(policy=policy(HOT.replace("repair", "10m")))
        fall_sick(world, HOT)
        change(world, policy())
        node = world.core.queries.find_node("gpu1", world.now)
        assert "has lost its rule" in str(explain(world.core, node, [], AdapterErrors(), world.now))

    def test_a_rule_that_is_away_evicts_nothing(self):
        site = rig.Site()
        site.cluster.work["gpu1"], site.cluster.mute = ["train"], True
        site.xid(rig.CLEARING, "gpu1")
        site.reload(rig.RULES.replace("name: clearing, xid: [119]", "name: new, xid: [121]"))
        site.cluster.mute = False
        site.wait(5, step=1)
        assert site.out == {"gpu1"} and not site.cluster.evicted

    def test_a_finding_of_the_last_release_has_no_kept_events_and_still_comes_back(self):
        world = World(policy=policy(FATAL))
        world.xid(79, "gpu1", "gpu2")
        world.cluster.uncordon("gpu2")
        world.settle()
        records = world.store.records[RecordKind.NODE]
        for key, stored in records.items():
            records[key] = msgspec.json.encode({k: v for k, v in msgspec.json.decode(stored).items() if k != "kept"})
        restart(world, policy())
        world.wait(LONG)
        reload(world, policy(FATAL))
        assert world.out == {"gpu1"}


class TestOldEventsUnderANewPolicy:
    def test_a_code_that_becomes_fatal_acts_within_the_limit_and_pages_once(self, change):
        world = World(policy=policy(FATAL))
        world.xid(92, *names(6))
        change(world, policy(FATAL, classes="{fatal: [92]}"))
        assert len(world.out) == 2 and paged_once(world)
        change(world, policy(FATAL))
        assert not world.out

    def test_a_dry_run_that_is_turned_off_acts(self, change):
        world = World(policy=policy(f"{FATAL}, dry_run: true"))
        world.xid(79, "gpu1")
        change(world, policy(FATAL))
        assert world.out == {"gpu1"} and len(world.findings()) == 1

    @pytest.mark.parametrize(("gap", "out"), [(MINUTE, {"gpu1"}), (HOUR, set())])
    def test_a_count_goes_on_under_a_new_name(self, change, gap, out):
        rule = "xid: [109], count: 3, within: 10m, severity: page, action: cordon"
        world = World(policy=policy(f"name: old, {rule}"))
        for _ in range(2):
            world.xid(109, "gpu1")
            world.wait(gap, step=gap)
        change(world, policy(f"name: new, {rule}"))
        assert not world.out
        world.xid(109, "gpu1")
        assert world.out == out

    @pytest.mark.parametrize("has_rule", [True, False])
    @pytest.mark.parametrize("how", ["reboot", "reset", "release", "replacement", "recovery"])
    def test_a_handled_event_never_acts_again(self, change, has_rule, how):
        world = World(policy=policy(*[FATAL] * has_rule))
        world.xid(79, "gpu1")
        recovery = "GPU recovery action changed from 0x{} (A) to 0x{} (B)"
        if how == "reboot":
            world.reboot("gpu1")
        elif how == "reset":
            report(world, Event("gpu_reset", index=0))
        elif how == "release":
            operate(world, "release", "gpu1")
        elif how == "recovery":
            report(world, *(Event(code=154, index=0, text=recovery.format(*two)) for two in ((0, 1), (1, 0))))
        else:
            world.reboot("gpu1")
            world.apply(Report("gpu1", gpus=[Gpu(uuid="GPU-new", index=0, signals={"temperature": 50})]))
        for _ in range(8):
            world.wait(30)
            uuid = "GPU-new" if how == "replacement" else "GPU-gpu1"
            world.apply(Report("gpu1", gpus=[Gpu(uuid=uuid, index=0, signals={"temperature": 50})]))
        change(world, policy(FATAL.replace("name: fatal", "name: new")))
        world.wait(MINUTE)
        assert not world.out and not world.findings()

    def test_an_event_that_has_timed_out_never_acts_again(self, change):
        world = World(policy=policy(f"{FATAL}, clear: 1m"))
        world.xid(79, "gpu1")
        world.wait(2 * MINUTE)
        change(world, policy(FATAL))
        assert not world.out

    def test_the_time_out_of_a_mild_rule_leaves_the_event_to_the_others(self, change):
        mild = "name: mild, xid: [79], severity: info, clear: 1m"
        world = World(policy=policy(FATAL, mild))
        world.xid(79, "gpu1")
        world.wait(2 * MINUTE)
        change(world, policy(mild))
        world.wait(2 * MINUTE)
        change(world, policy(FATAL, mild))
        assert world.rules("gpu1") == {"fatal"}

    def test_a_flood_of_other_events_cannot_push_a_fatal_one_out(self):
        world = World(policy=policy())
        world.xid(79, "gpu1")
        report(world, *(xid(code) for code in range(1000, 1200)), *[xid(13)] * 100)
        stored = msgspec.json.decode(world.store.records[RecordKind.NODE]["gpu1"], type=NodeRecord)
        assert len(stored.kept) == MAX_KEPT
        restart(world, policy(FATAL))
        assert world.out == {"gpu1"}


class TestWhatBecomesKnownLater:
    POOL = f"{FATAL}, match: {{labels: {{pool: train}}}}"

    def test_an_event_is_judged_when_its_node_joins(self):
        world = World(policy=policy(self.POOL))
        world.xid(79, "gpu7")
        world.wait(MINUTE)
        world.cluster.create("gpu7", labels={"pool": "train"})
        world.settle()
        assert world.out == {"gpu7"}

    @pytest.mark.parametrize("restarts", [True, False])
    def test_an_event_is_judged_when_a_label_changes(self, restarts):
        world = World(policy=policy(self.POOL))
        world.xid(79, "gpu1")
        world.restart() if restarts else world.wait(MINUTE)
        world.cluster.edit("gpu1", labels={"pool": "train"})
        world.settle()
        assert world.out == {"gpu1"}

    def test_an_excluded_node_stays_in_while_its_labels_are_unread(self):
        world = World(policy=policy(f"{FATAL}, exclude: {{labels: {{pool: test}}}}"))
        world.cluster.edit("gpu1", labels={"pool": "test"})
        world.xid(79, "gpu1")
        world.restart(listed=False)
        world.wait(MINUTE)
        world.list_nodes()
        world.wait(MINUTE)
        assert not world.findings()

    def test_an_event_is_judged_when_the_model_is_known(self):
        world = World(policy=policy(f"{FATAL}, match: {{model: '*H100*'}}"))
        world.xid(79, "gpu1")
        report(world, gpu={"model": "NVIDIA H100"})
        assert world.out == {"gpu1"}

    @pytest.mark.parametrize(("temperatures", "out"), [([None, 99], True), ([None, 50, 99], False), ([50, 99], False)])
    def test_a_guard_is_judged_on_its_first_known_value(self, temperatures, out):
        world = World(policy=policy(f"{FATAL}, when: temperature > 90"))
        for number, value in enumerate(temperatures):
            report(world, *[xid(79)] * (number == 0), gpu={"signals": {"temperature": value} if value else {}})
            world.wait(10)
        world.restart()
        report(world, gpu={"signals": {"temperature": 99}})
        assert bool(world.out) == out

    def test_an_event_belongs_to_the_team_that_held_the_gpu(self):
        world = World(policy=policy(f"{FATAL}, exclude: {{team: serving}}"))
        report(world, xid(79), gpu={"jobs": [Job("1", team="serving")]})
        world.restart()
        report(world, gpu={"jobs": [Job("2", team="batch")]})
        assert not world.findings()


@pytest.fixture(params=["operator", "scheduler"])
def maintenance(request):
    def set_to(world, on, nodes=("gpu1",)):
        for node in nodes:
            if request.param == "operator":
                operate(world, "maintenance", node, seconds=HOUR if on else 0)
            else:
                world.cluster.edit(node, maintenance="a driver upgrade" if on else None)
                world.settle(judge=False)

    return set_to


class TestMaintenance:
    @pytest.fixture
    def world(self, maintenance):
        world = World(Cluster("k8s", names(3)), policy=policy(FATAL))
        world.options = replace(world.options, timing=world.options.timing._replace(boot_grace=300))
        world.restart()
        report(world, versions={"driver": "570"})
        maintenance(world, True)
        report(world, xid(119), versions={"driver": "570"})
        assert not world.findings()
        return world

    @pytest.mark.parametrize("restarts", [True, False])
    def test_an_event_is_judged_at_the_end(self, world, maintenance, restarts):
        world.restart() if restarts else None
        report(world, versions={"driver": "570"})
        maintenance(world, False)
        assert world.cluster["gpu1"].action is Action.CORDON and paged_once(world)

    @pytest.mark.parametrize("how", ["reboot", "reload", "version", "reset"])
    @pytest.mark.parametrize("fails_again", [True, False])
    def test_only_an_event_after_the_last_reboot_reload_or_reset_counts(self, world, maintenance, how, fails_again):
        if how == "reboot":
            world.reboot("gpu1")
        else:
            events = {"reload": [Event("driver_reload")], "reset": [Event("gpu_reset", index=0)]}.get(how, [])
            report(world, *events, versions={"driver": "580" if how == "version" else "570"})
        report(world, *[xid(119)] * fails_again)
        world.restart()
        maintenance(world, False)
        world.wait(10 * MINUTE)
        assert bool(world.writes) == bool(world.sent) == fails_again

    def test_a_reboot_after_which_the_gpu_is_missing_does_not_count(self, maintenance):
        world = World(Cluster("k8s", names(3)), policy=policy(FATAL))
        gpus = [Gpu(f"GPU-{at}", at, f"0000:1{at}:00", signals={"temperature": 50}) for at in range(2)]
        world.apply(Report("gpu1", "boot-1", source="agent", gpus=gpus))
        maintenance(world, True)
        world.apply(Report("gpu1", "boot-1", source="agent", events=[Event(code=79, pci="0000:11:00")]))
        world.wait(5 * MINUTE)
        world.reboot("gpu1")
        world.apply(Report("gpu1", "boot-2", source="agent", gpus=gpus[:1]))
        maintenance(world, False)
        assert world.out == {"gpu1"} and world.rules("gpu1") == {"fatal"}

    def test_the_reset_of_another_gpu_does_not_count(self, world, maintenance):
        world.apply(Report("gpu1", events=[Event("gpu_reset", index=1)]))
        maintenance(world, False)
        assert world.out == {"gpu1"}

    def test_a_slow_source_that_shows_the_same_reload_hides_no_later_fault(self, world, maintenance):
        report(world, versions={"driver": "570"}, source="prometheus")
        report(world, Event("driver_reload"), xid(119), versions={"driver": "580"})
        report(world, versions={"driver": "580"}, source="prometheus")
        maintenance(world, False)
        assert world.out == {"gpu1"}

    @pytest.mark.parametrize(("driver", "out"), [("580", False), ("570", True), (None, True)])
    def test_a_node_that_is_silent_at_the_end_gets_time_to_show_its_new_driver(self, world, maintenance, driver, out):
        world.wait(5 * MINUTE)
        maintenance(world, False)
        world.wait(20)
        assert not world.out
        report(world, versions={"driver": driver}) if driver else world.wait(MINUTE)
        assert bool(world.out) == out

    def test_maintenance_that_ends_while_no_controller_runs_is_judged(self, world):
        world.crash()
        world.cluster.edit("gpu1", maintenance=None)
        world.now += 2 * HOUR
        world.start()
        report(world, versions={"driver": "570"})
        assert world.out == {"gpu1"}


@pytest.mark.parametrize("reloads", [True, False])
def test_noise_before_a_reload_does_not_undo_a_repair_made_in_maintenance(maintenance, reloads):
    world = World(policy=policy(FATAL))
    world.xid(79, "gpu1")
    maintenance(world, True)
    world.reboot("gpu1")
    world.wait(MINUTE)
    report(world, xid(119), *[Event("driver_reload")] * reloads)
    maintenance(world, False)
    world.measure("gpu1")
    world.wait(5 * MINUTE)
    assert bool(world.out) != reloads


def test_a_reload_outside_maintenance_repairs_nothing():
    world = World(policy=policy())
    report(world, xid(79), Event("driver_reload"))
    reload(world, policy(FATAL))
    assert world.out == {"gpu1"}
