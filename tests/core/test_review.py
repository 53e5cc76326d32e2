import msgspec
import pytest

from healthguard.core.inputs import RunCommand
from healthguard.features.review.query import ReviewPeriod, review
from healthguard.model.commands import Command, CommandRequest
from healthguard.model.findings import Finding
from tests.core.world import DAY, FATAL, HOUR, NOTED, RULES, WORN, World

POLICY = RULES + "  - {name: trial, xid: [94], severity: page, action: cordon, dry_run: true}\n"


def reviewed(world, since=30 * DAY, horizon=DAY):
    findings = [msgspec.json.decode(body, type=Finding) for body in world.store.findings.values()]
    period = ReviewPeriod(world.now - since, world.now, horizon, 90 * DAY)
    answer = review(findings, world.core._commands.log, world.policy, period)
    return answer, {row.rule: row for row in answer.rules}


def operate(world, verb, nodes, **more):
    world.apply(RunCommand(verb, CommandRequest(nodes=nodes, **more), "ana"))
    world.settle()


def test_a_warning_is_followed_by_a_fatal_fault_only_on_its_node_and_within_the_horizon():
    world = World(policy=POLICY, max_out="6")
    began = world.now
    world.xid(94, "gpu1", "gpu2", "gpu3")
    world.wait(2 * HOUR, step=HOUR)
    world.xid(NOTED, "gpu1")
    world.xid(FATAL, "gpu1", "gpu4")
    world.wait(DAY, step=DAY)
    world.xid(FATAL, "gpu2")
    answer, rows = reviewed(world)
    trial = rows["trial"]
    assert (trial.dry_run, trial.fired, trial.nodes, trial.followed, trial.followed_on_gpu) == (True, 3, 3, 1, 1)
    assert (trial.lead_seconds, trial.undecided) == (2 * HOUR, 0)
    assert rows["noted"].followed == 0, "it came with the fault, and warned of nothing"
    assert (rows["fatal"].fired, rows["fatal"].fatal, rows["hot"].fired) == (3, 3, 0)
    assert (answer.fatal_faults, answer.warned_of, answer.history_from) == (3, 1, began)
    longer = reviewed(world, horizon=7 * DAY)[1]["trial"]
    assert (longer.followed, longer.undecided) == (2, 1)
    assert reviewed(world, since=HOUR)[1]["trial"].fired == 0


@pytest.mark.parametrize(("action", "warned"), [("none", 0), ("cordon", 1)])
def test_silence_warns_of_a_fault_only_while_it_has_the_node_out(action, warned):
    rule = f"  - {{name: mute, scope: node, when: silent, severity: ticket, action: {action}}}\n"
    world = World(policy=RULES + rule, max_out="6")
    world.measure("gpu1", temperature=50)
    world.wait(HOUR, step=120)
    world.xid(FATAL, "gpu2")
    answer, rows = reviewed(world)
    assert rows["mute"].fired
    assert (answer.fatal_faults, answer.warned_of, rows["mute"].followed) == (1, warned, warned)


def test_overrides_rests_and_silences_are_counted_but_not_a_return_after_a_repair():
    world = World(max_out="6")
    world.xid(WORN, "gpu1", "gpu2", "gpu3")
    world.measure("gpu4", temperature=95)
    operate(world, Command.SILENCE, "gpu[3-4]", seconds=60)
    world.cluster.uncordon("gpu1")
    world.cluster.uncordon("gpu4")
    world.reboot("gpu3")
    operate(world, Command.RELEASE, "gpu[2-3]")
    world.wait(2 * HOUR, step=120)
    world.xid(NOTED, "gpu3")
    world.restart()
    rows = reviewed(world)[1]
    assert (rows["worn"].fired, rows["worn"].overridden, rows["worn"].rested, rows["worn"].silenced) == (3, 2, 0, 1)
    assert (rows["hot"].overridden, rows["hot"].rested, rows["hot"].open) == (1, 1, 1)
    assert (rows["noted"].fired, rows["noted"].silenced) == (1, 0)


def test_a_removed_rule_is_still_listed():
    world = World(policy=POLICY)
    world.xid(94, "gpu1")
    world.reload(RULES)
    assert not reviewed(world)[1]["trial"].in_policy


def test_what_a_fault_leaves_behind_is_no_warning_until_the_node_is_repaired():
    world = World(policy=POLICY + "  - {name: later, xid: [95], severity: page, action: cordon}\n", max_out="6")
    world.xid(FATAL, "gpu1", "gpu2")
    world.wait(120, step=120)
    world.xid(94, "gpu1", "gpu2")
    world.reboot("gpu2")
    world.wait(120, step=120)
    world.xid(95, "gpu1", "gpu2")
    answer, rows = reviewed(world)
    assert (answer.fatal_faults, answer.warned_of, rows["trial"].followed) == (3, 1, 1)


def test_a_finding_that_told_nobody_is_no_warning():
    world = World(policy=RULES + "  - {name: aside, xid: [94], severity: info}\n")
    world.xid(94, "gpu1")
    world.wait(HOUR, step=HOUR)
    world.xid(FATAL, "gpu1")
    answer, rows = reviewed(world)
    assert (answer.fatal_faults, answer.warned_of, rows["aside"].followed) == (1, 0, 1)
