import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.formats.reports import decode_report
from healthguard.core.fleet.job_signals import MAX_RANKS
from healthguard.model.report import Job
from healthguard.model.samples import Combine, JobReport, Sample, Samples
from healthguard.model.signals import Registry, Scope, Signal, Unit
from tests.rules.rig import START, Rig, gpu, policy, port

STALL = "scope: job, when: 'increase(steps[2m]) == 0'"
SITE = Registry([Signal("inlet", Scope.NODE, Unit.CELSIUS)])


def hold(rig, node, pod, count=1, **job):
    rig.send(*(gpu(n, jobs=[Job("ml/train", pod=pod, **job)]) for n in range(count)), node=node)


def training(rule=STALL):
    rig = Rig(policy(rule), boot_grace=0)
    hold(rig, "n1", "ml/a", 2)
    hold(rig, "n2", "ml/b")
    return rig


def tell(rig, *reports):
    rig.now += 10
    for report in reports:
        rig.engine.ingest_job(report, rig.now)
    rig.engine.advance(rig.now)


def standing(rig):
    return rig.engine.fleet.tables[Scope.JOB].current([rig.engine.fleet.jobs["ml/train"].row], rig.now)[0]


def growth(rig):
    return rig.engine.fleet.tables[Scope.JOB].series["steps"].total.data[rig.engine.fleet.jobs["ml/train"].row]


def test_size_and_age_stand_with_no_rule_and_only_while_something_is_heard():
    rig = training("when: temperature > 90")
    rig.run(60)
    assert standing(rig) == {"gpus": 3, "nodes": 2, "age": 60, "server": 0}
    rig.send(gpu(jobs=[]), node="n2")
    rig.run(10)
    assert standing(rig) == {"gpus": 2, "nodes": 1, "age": 70, "server": 0}
    rig.run(400)
    assert standing(rig) == {}
    hold(rig, "n1", "ml/a", 2, started=START - 1000)
    assert standing(rig)["age"] == 1470


def test_size_and_age_stand_while_a_scheduler_names_the_job():
    rig = training("when: temperature > 90")
    for slot in rig.node.gpus:
        slot.known_to_scheduler = True
    rig.run(600)
    assert standing(rig) == {"gpus": 3, "nodes": 2, "age": 600, "server": 0}


def test_pods_that_differ_do_not_pass_for_progress():
    rig = training()
    for turn in range(15):
        tell(rig, JobReport("ml/a", {"steps": 100}) if turn % 2 else JobReport("ml/b", {"steps": 99}))
    assert (rig.finding.subject, sorted(rig.finding.nodes)) == ("ml/train", ["n1", "n2"])


def test_a_restart_from_a_checkpoint_is_no_stall_though_the_old_series_lingers():
    rig = training()
    for turn in range(30):
        tell(rig, JobReport("ml/a", {"steps": 5000}), JobReport("ml/b", {"steps": 4000 + turn}))
    assert not rig.findings


@settings(max_examples=25, derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 50), st.sampled_from(["a", "b", "ab"])), min_size=1, max_size=20))
def test_steps_are_counted_once_however_the_pods_take_turns(turns):
    rig, steps = training(), 0
    for more, pods in [(0, "ab"), *turns]:
        steps += more
        tell(rig, *(JobReport(f"ml/{pod}", {"steps": steps}) for pod in pods))
    assert growth(rig) == steps


@pytest.mark.parametrize(
    ("name", "combine", "expected"),
    [("tokens_per_second", None, 30), ("tokens_per_second", Combine.SUM, 40), ("checkpoint_age", None, 10)],
)
def test_pods_are_combined(name, combine, expected):
    rig = training()
    tell(rig, JobReport("ml/a", {name: 10}, combine=combine), JobReport("ml/b", {name: 30}, combine=combine))
    assert standing(rig)[name] == expected


def test_a_pod_that_left_no_longer_counts():
    rig = training()
    tell(rig, JobReport("ml/a", {"step_time": 1}), JobReport("ml/b", {"step_time": 9}))
    hold(rig, "n2", "ml/c")
    tell(rig, JobReport("ml/b", {"step_time": 9}))
    assert standing(rig)["step_time"] == 1


def test_unknown_jobs_and_unusable_values_are_ignored():
    rig = training()
    odd = {"gpus": 99, "steps": float("nan"), "step_time": -1, "parameters": None, "other": 1}
    tell(rig, JobReport("nobody", {"steps": 1}), JobReport("ml/train", odd))
    assert list(rig.engine.fleet.jobs) == ["ml/train"]
    assert standing(rig) == {"gpus": 3, "nodes": 2, "age": 10, "server": 0}


def test_ranks_are_merged_bounded_and_forgotten():
    rig, name = training(), "collective_latency"
    many = {str(rank): 0.1 for rank in range(MAX_RANKS + 5)}
    tell(rig, JobReport("ml/a", {}, {name: many}), JobReport("ml/b", {}, {name: {"slow": 2.0}}))
    ranks = rig.engine.fleet.jobs["ml/train"].ranks
    assert (standing(rig)[name], next(iter(ranks[name])), len(ranks[name])) == (2, "slow", MAX_RANKS)
    rig.run(320)
    assert not ranks


def test_a_report_carries_the_signals_of_its_own_jobs_only():
    rig = training()
    for node, value in (("n1", 2), ("stranger", 50)):
        text = f'{{"node": "{node}", "job_signals": {{"ml/train": {{"step_time": {value}}}}}}}'
        rig.engine.ingest(decode_report(text), rig.now)
    rig.run(10)
    assert standing(rig)["step_time"] == 2


def test_queried_values_are_judged_but_make_no_subject_and_break_no_silence():
    rules = ("scope: node, when: silent", "scope: node, when: inlet > 40", "when: power > 600")
    rig = Rig(policy(*rules, "scope: port, when: 'speed < 100'", registry=SITE), boot_grace=0)
    rig.send(gpu(0), gpu(1), gpu(2), ports=[port()])
    gpus = [Sample(700, uuid="GPU-0"), Sample(700, "n1", index=1), Sample(700, "n1", "GPU-other", 2)]
    for _ in range(35):
        for scope, name, values in [
            (Scope.NODE, "inlet", [Sample(45, "N1.example"), Sample(20, "n1"), Sample(45, "elsewhere")]),
            (Scope.GPU, "power", [*gpus, Sample(700, "n1", index=7)]),
            (Scope.PORT, "speed", [Sample(50, "n1", port="mlx5_0/1"), Sample(50, "n1", port="mlx5_9/1")]),
        ]:
            rig.engine.ingest_samples(Samples(SITE.find(scope, name), values), rig.now)
        rig.run(10)
    found = sorted((finding.rule, finding.subject) for finding in rig.findings)
    assert found == [("r0", "n1"), ("r1", "n1"), ("r2", "GPU-0"), ("r2", "GPU-1"), ("r3", "mlx5_0/1")]
    assert (len(rig.engine.fleet.nodes), len(rig.node.gpus), len(rig.node.ports)) == (1, 3, 1)
