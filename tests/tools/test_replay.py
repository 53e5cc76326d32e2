import pytest

from healthguard.config.policies import load_policy
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions
from healthguard.model.report import Event, Gpu, Job, Report
from healthguard.tools.replay import OutPeriod, replay

START = 1_700_000_000.0
YEAR = 365 * 86400


def run(*reports):
    return replay(enumerate(reports, 1), "recording", load_policy([]), CoreOptions())


def report(node, seconds, boot="a", xid=None, **signals):
    gpu = Gpu("GPU-" + node, 0, signals=signals, jobs=[Job("1")])
    return Report(node, boot, START + seconds, gpus=[gpu], events=[Event(code=xid, index=0)] if xid else [])


@pytest.mark.parametrize(
    ("signals", "rule", "minutes", "out"),
    [
        (lambda minute: {"ecc_correctable": 100 * minute}, "correctable-ecc-rate", 11, 0),
        (lambda minute: {"throttle_thermal": minute >= 20}, "sustained-thermal-throttle", 33, 1),
        (lambda minute: {"util": minute < 5}, "stranded-allocation", 125, 0),
    ],
)
def test_rules_on_signals_fire_on_the_recordings_clock(signals, rule, minutes, out):
    result = run(*(report("gpu1", 60 * minute, **signals(minute)) for minute in range(minutes + 3)))
    (finding,) = result.findings
    assert finding.rule == rule
    assert finding.opened - START == pytest.approx(minutes * 60, abs=30)
    assert (result.totals.pages, result.totals.tickets, result.totals.peak_nodes_out) == (0, 1, out)


def test_each_reboot_is_a_repair_even_for_a_repeat_offender():
    reports = []
    for number in range(4):
        reports += [report("gpu1", number * 1000, f"b{number}", 79)]
        reports += [report("gpu1", number * 1000 + 90, f"b{number + 1}")]
    result = run(*reports)
    assert result.out == [OutPeriod("gpu1", START + n * 1000, START + n * 1000 + 90) for n in range(4)]
    assert (result.totals.pages, result.totals.gpu_hours_out) == (4, 0.1)


def test_a_node_over_the_limit_gets_the_next_free_place():
    result = run(report("gpu1", 0, xid=79), report("gpu2", 10, xid=79), report("gpu1", 100, "b"), report("gpu3", 3600))
    assert result.out == [OutPeriod("gpu1", START, START + 100), OutPeriod("gpu2", START + 100, None)]
    assert (result.totals.peak_nodes_out, result.totals.gpu_hours_out) == (1, 1.0)


def test_a_fault_and_its_repair_at_one_moment_leave_the_node_in():
    result = run(report("gpu1", 0), report("gpu1", 10, xid=79), report("gpu1", 10, "b"))
    assert [finding.cleared for finding in result.findings] == [START + 10]
    assert all(period.to is not None for period in result.out)


def test_idle_years_are_skipped_but_not_their_deadlines(monkeypatch):
    decide, calls = Core.step, []

    def counted(*arguments):
        calls.append(arguments)
        assert len(calls) < 1000
        return decide(*arguments)

    monkeypatch.setattr(Core, "step", counted)
    result = run(report("gpu1", 0, xid=13, util=1), report("gpu2", 0, xid=79), report("gpu2", 10 * YEAR, "b"))
    application = next(finding for finding in result.findings if finding.rule == "application-xid")
    assert application.cleared - START == pytest.approx(3600, abs=10)
    assert result.out == [OutPeriod("gpu2", START, START + 10 * YEAR)]
