"""The engine against the reference, and against itself, on random rules and histories."""

import math
import random

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.core.changes import ChangeSet
from healthguard.core.remediation.soak import Soak
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.logic import judge
from healthguard.core.rules.windows import ValueRange
from healthguard.model.findings import Action, Severity
from healthguard.model.report import Gpu, Job, Report
from healthguard.model.signals import Registry, Scope
from healthguard.model.timing import TimingOptions
from healthguard.policy.expressions import (
    Aggregate,
    Arithmetic,
    Comparison,
    Logic,
    Not,
    Number,
    Peers,
    Quantifier,
    Read,
    Window,
)
from healthguard.policy.rules import Policy, Rule
from tests.rules.reference import OPERATORS, ReferenceFinding, ReferenceGpu, ReferenceJob, ReferencePeer
from tests.rules.rig import START, gpu, policy, xid

SIGNALS = {name: Registry().find(Scope.GPU, name) for name in ("util", "temperature", "ecc_correctable")}
UTIL, TEMPERATURE, COUNTER = SIGNALS.values()
TIMING = TimingOptions(stale_after=45, boot_grace=30, soak=40)
BLANKS = [None, math.nan, 4294967295, 140737488355328, 9223372036854775794]
GAUGE_FUNCTIONS = ["avg", "min", "max", "slope"]

lengths = st.sampled_from([10.0, 20.0, 30.0, 60.0, 150.0])
windows = st.builds(Window, st.sampled_from(GAUGE_FUNCTIONS), st.sampled_from([UTIL, TEMPERATURE]), lengths)
windows |= st.builds(Window, st.sampled_from(["increase", "rate"]), st.just(COUNTER), lengths)
numbers = st.builds(Number, st.sampled_from([0.0, 0.25, 0.5, 1.0, 2.0, 5.0, -1.0]))
comparators = st.sampled_from(["<", "<=", ">", ">=", "==", "!="])
seeds = st.integers(0, 2**32)


def conditions(leaves):
    values = leaves | st.builds(Arithmetic, st.sampled_from("+-*/"), leaves, leaves | numbers)
    return st.recursive(
        st.builds(Comparison, comparators, values, numbers | leaves),
        lambda inner: st.builds(Not, inner) | st.builds(Logic, st.sampled_from(["and", "or"]), inner, inner),
        max_leaves=3,
    )


@st.composite
def rules(draw):
    when = draw(conditions(windows | st.builds(Read, st.sampled_from([UTIL, TEMPERATURE]))))
    hold, clear = draw(st.sampled_from([0, 10, 25])), draw(st.sampled_from([0, 10, 35]))
    return Rule(
        name="random", when=when, for_duration=hold, clear=clear, severity=Severity.TICKET, action=Action.CORDON
    )


def history(seed, seconds=400):
    """One GPU's reports by time: it joins late, and has blanks, gaps, resets and a pace of its own."""
    chance, reports, count = random.Random(seed), {}, 7
    time, pace = chance.choice([0, 0, 35, 120]), chance.choice([5, 10, 10, 15, 30])
    while time < seconds:
        count = chance.randrange(3) if chance.random() < 0.1 else count + chance.choice([0, 0, 1, 4])
        values = {"util": chance.choice([0, 0.25, 1, 1]), "temperature": chance.randrange(6), "ecc_correctable": count}
        reports[START + time] = {k: chance.choice(BLANKS) if chance.random() < 0.1 else v for k, v in values.items()}
        time += pace + (chance.choice([40, 90, 200]) if chance.random() < 0.07 else 0)
    return reports


def moments(seconds=400):
    return [START + time for time in range(0, seconds, 5)]


def tell(engine, number, values, now, uuid=None):
    """A GPU is replaced only across a reboot, so each UUID has a boot of its own."""
    engine.ingest(
        Report(f"n{number}", uuid and f"boot of {uuid}", gpus=[Gpu(uuid or f"GPU-{number}", 0, signals=values)]), now
    )


@settings(max_examples=50)
@given(rules(), st.lists(seeds, min_size=1, max_size=3))
def test_findings_open_and_clear_when_the_reference_says(rule, gpu_seeds):
    """Each GPU's reference knows nothing of the others. The first is replaced midway, which frees and reuses rows."""
    # The reference knows no grace after a boot.
    engine, histories = RuleEngine(Policy((rule,)), TIMING._replace(boot_grace=0)), [history(one) for one in gpu_seeds]
    models = {}
    for now in moments():
        for number, reports in enumerate(histories):
            if now in reports:
                uuid = f"GPU-{number}-{int(now - START) // 150 if number == 0 else 0}"
                if number not in models or models[number][0] != uuid:
                    models[number] = uuid, ReferenceGpu(SIGNALS, 10, TIMING.stale_after), ReferenceFinding(rule)
                tell(engine, number, reports[now], now, uuid)
                models[number][1].report(now, reports[now])
        engine.advance(now)
        for number, (_, model, finding) in models.items():
            if now % 10 == 0:
                model.step(now)
            if now % 10 == 0 or now in histories[number]:
                finding.judge(model.verdict(rule.when, now), now)
        expected = {uuid for uuid, _, finding in models.values() if finding.open}
        assert {case.finding.subject for case in engine.findings} == expected, now - START


plain = windows | st.builds(Read, st.sampled_from([UTIL, TEMPERATURE]))
against_peers = st.builds(
    Comparison, comparators, plain, st.builds(Peers, plain, st.sampled_from(["job", "node", "model"]))
)
over_job = st.builds(Quantifier, st.sampled_from(["all", "any"]), conditions(plain) | against_peers) | st.builds(
    Comparison, comparators, st.builds(Aggregate, st.sampled_from(["mean", "sum", "median"]), plain), numbers
)


@settings(max_examples=25)
@given(against_peers, over_job, seeds)
def test_peers_and_jobs_are_judged_as_the_reference_says(of_gpu, of_job, seed):
    """Jobs come, go and share GPUs, which frees and reuses their rows."""
    whens = {Scope.GPU: of_gpu, Scope.JOB: of_job}
    both = [Rule(name=scope, scope=scope, when=when, clear=0, severity=Severity.INFO) for scope, when in whens.items()]
    engine, chance, fleet, findings = RuleEngine(Policy(tuple(both)), TIMING), random.Random(seed), [], {}
    for number in range(8):
        ReferencePeer(fleet, f"n{number // 4}", "AAAAAAB"[number % 7], SIGNALS, 10, TIMING.stale_after)
    for now in moments(200)[::2]:
        for number, one in enumerate(fleet):
            if now == START or chance.random() < 0.1:
                one.jobs = chance.choice([["a"]] * 8 + [["b"], ["c"], [], ["a", "b"]])
            values = {
                "util": chance.choice([0, 0.25, 1]),
                "temperature": chance.randrange(6),
                "ecc_correctable": now // 20,
            }
            values = values if number or 60 < now - START < 100 else {}
            told = Gpu(f"GPU-{number}", number, model=one.model, signals=values, jobs=list(map(Job, one.jobs)))
            engine.ingest(Report(one.node, gpus=[told]), now)
            one.report(now, values)
            one.step(now)
            held = {job for other in fleet for job in other.jobs}
            findings = {name: finding for name, finding in findings.items() if name in held or "GPU" in name}
        engine.advance(now)
        subjects = {f"GPU-{number}": (one, both[0]) for number, one in enumerate(fleet)}
        subjects |= {name: (ReferenceJob(fleet, name), both[1]) for name in held}
        for name, (one, rule) in subjects.items():
            findings.setdefault(name, ReferenceFinding(rule)).judge(one.verdict(rule.when, now), now)
        expected = {name for name, finding in findings.items() if finding.open}
        assert {case.finding.subject for case in engine.findings if case.rule.name in whens} == expected, now - START


def readings(window, reports, seconds):
    """At each step: the reference, and the value that the engine shows for the window."""
    when = Comparison(">", window, Number(1e9))
    engine = RuleEngine(Policy((Rule(name="probe", when=when, severity=Severity.INFO),)), TIMING)
    model = ReferenceGpu(SIGNALS, 10, TIMING.stale_after)
    for now in moments(seconds):
        if now in reports:
            tell(engine, 0, reports[now], now)
            model.report(now, reports[now])
        engine.advance(now)
        if now % 10 == 0:
            model.step(now)
            if engine.fleet.nodes:
                yield now, model, engine.conditions[Scope.GPU].judge_row(when, 0, now)[1][str(window)]


@settings(max_examples=25)
@given(windows, seeds)
def test_short_windows_are_exact(window, seed):
    for now, model, shown in readings(window, history(seed), 400):
        expected = model.window(window, now)
        if not model.stands(window.signal.name, now):
            assert shown is None
        elif expected and expected[0] == expected[1]:
            assert shown == pytest.approx(expected[0], abs=1e-8)


@settings(max_examples=12)
@given(st.sampled_from(["avg", "min", "max", "increase"]), st.sampled_from([310.0, 600.0, 910.0]), seeds)
def test_a_bucketed_window_is_an_exact_one_that_is_a_little_short_and_never_long(function, length, seed):
    window = Window(function, COUNTER if function == "increase" else TEMPERATURE, length)
    for now, model, shown in readings(window, history(seed, 1400), 1400):
        exact = [model.window(window, now, length - short) for short in range(0, int(length * 0.07) + 1, 10)]
        if all(one and one[0] == one[1] for one in exact):
            assert any(shown == pytest.approx(one[0]) for one in exact)


def concrete(tree, values):
    if isinstance(tree, Number | Read):
        return tree.value if isinstance(tree, Number) else values[tree.signal.name]
    if isinstance(tree, Not):
        return not concrete(tree.operand, values)
    left, right = concrete(tree.left, values), concrete(tree.right, values)
    if isinstance(tree, Logic):
        return (left and right) if tree.operator == "and" else (left or right)
    return math.nan if tree.operator == "/" and right == 0 else OPERATORS[tree.operator](left, right)


@given(conditions(st.builds(Read, st.sampled_from([UTIL, TEMPERATURE]))), seeds)
def test_a_verdict_on_ranges_holds_for_every_value_in_them(condition, seed):
    chance, rows = np.random.default_rng(seed), 40
    actual = {name: chance.integers(-4, 5, rows) / 2 for name in SIGNALS}
    slack = [0, 0, 0.5, 3, np.inf]
    ranges = {
        name: ValueRange(values - chance.choice(slack, rows), values + chance.choice(slack, rows), values)
        for name, values in actual.items()
    }
    true, false = judge(condition, lambda part: ranges[part.signal.name])
    for row in range(rows):
        holds = concrete(condition, {name: float(values[row]) for name, values in actual.items()})
        assert not (false if holds else true)[row]


def outcomes(rule, reports, skip):
    others = policy(
        "scope: node, when: silent, for: 1m, clear: 20s",
        "xid: 13, clear: 3m",
        "xid: 79",
        "when: util > 0.5, clear: repair",
    )
    changes = ChangeSet()
    engine, times = RuleEngine(Policy((rule, *others.rules)), TIMING, changes), [*sorted(reports), START + 2500]
    soak = Soak(engine, changes.undo)

    def advance(now):
        engine.advance(now)
        soak.advance(now, needs_verification=lambda active: False)

    advance(now := START)
    for time in times:
        while (due := engine.next_deadline() if skip else (now // 10 + 1) * 10) < time:
            assert due > now
            advance(now := due)
        if time in reports:
            engine.ingest(reports[time], time)
        advance(now := time)
    return sorted((f.rule, f.node, f.opened, f.cleared or 0, f.repaired or 0) for f in changes.findings.values())


@settings(max_examples=20)
@given(rules(), seeds)
def test_skipping_to_the_next_deadline_changes_nothing(rule, seed):
    chance, reports, time, boot = random.Random(seed), {}, START, 0
    for _ in range(20):
        time += chance.choice([3, 10, 10, 17, 20, 65, 304])
        boot += chance.random() < 0.15
        node = chance.choice(["n1", "n1", "n2", "events-only"])
        gpus = None if node == "events-only" else [gpu(util=chance.choice([0, 1]), ecc_correctable=time % 97)]
        events = [xid(chance.choice([13, 79]))] if chance.random() < 0.25 else []
        if time < START + 2400:
            reports[time] = Report(node, boot_id=str(boot), gpus=gpus, events=events)
    assert outcomes(rule, reports, skip=True) == outcomes(rule, reports, skip=False)


@settings(max_examples=15)
@given(rules(), seeds, seeds)
def test_a_verdict_does_not_depend_on_the_neighbours(rule, seed, other_seed):
    def verdicts(neighbours):
        engine, own, other = RuleEngine(Policy((rule,)), TIMING), history(seed), history(other_seed)
        for now in moments():
            if neighbours and now in other:
                crowd = [gpu(number, **other[now]) for number in range(1 + int(now - START) // 4)]
                engine.ingest(Report("crowd", gpus=crowd), now)
            if now in own:
                tell(engine, 0, own[now], now)
            engine.advance(now)
            yield any(case.finding.node == "n0" for case in engine.findings)

    assert list(verdicts(neighbours=True)) == list(verdicts(neighbours=False))
