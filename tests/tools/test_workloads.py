from healthguard.config.policies import load_policy
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.model.findings import Severity
from healthguard.model.timing import TimingOptions
from tests.standins.workloads import Kind, MixedFleet

START, STEP, DAY = 1_800_000_000, 60, 86_400


def healthy_day(seed):
    fleet, findings = MixedFleet(16, seed), []
    core = Core(load_policy([]), CoreOptions(TimingOptions(interval=STEP)), START)
    for now in range(START, START + DAY, STEP):
        reports, jobs = fleet.step(now, STEP)
        for report in reports:
            core._engine.ingest(report, now)
        for job in jobs:
            core.apply(job, now)
        findings += core.step(now).findings
    return fleet, findings


def test_a_healthy_day_raises_nothing_above_info():
    fleet, findings = healthy_day(seed=1)
    assert [(one.rule, one.summary) for one in findings if one.severity is not Severity.INFO] == []
    assert {work.kind for work in fleet.history} == set(Kind)
    assert {one.rule for one in findings} >= {"application-xid", "starved", "waiting-on-communication"}


def test_the_seed_decides_the_telemetry():
    first, again, other = (MixedFleet(8, seed).step(START, STEP) for seed in (1, 1, 2))
    assert first == again != other
