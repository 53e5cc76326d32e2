"""What a replay says beside its findings: scores, warnings, assumed repairs, coverage and distributions."""

from zoneinfo import ZoneInfo

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from healthguard.config.policies import load_policy
from healthguard.core.options import CoreOptions, PlannerOptions, Quota
from healthguard.features.recording.schema import ListedLine
from healthguard.model.frames import Frame, FrameIndex
from healthguard.model.report import Event, Gpu, Report
from healthguard.model.routes import Hours
from healthguard.model.signals import Scope
from healthguard.model.timing import TimingOptions
from healthguard.policy.compiler import parse_policy
from healthguard.tools.replay import OutPeriod, ReplayOptions, play, scores
from healthguard.tools.replay.comparison import compare
from healthguard.tools.replay.distributions import Histogram

MIDNIGHT = 1_700_006_400.0
HOUR = 3600
FATAL = "{name: fatal, xid: [fatal], severity: page, action: cordon}"
HOT = "{name: hot, when: temperature > 90, clear: 1m, severity: ticket, action: cordon}"


def policy(*rules):
    return parse_policy(f"rules: [{', '.join(rules)}]")


def run(moments, *rules, max_out="100%", **terms):
    options = CoreOptions(TimingOptions(interval=60), PlannerOptions(max_out=Quota.parse(max_out)))
    rules = policy(*rules) if rules else load_policy([])
    return play(sorted(moments, key=lambda one: one.time), [rules], options, ReplayOptions(**terms))[0]


def report(node, minute, boot="a", xid=None, on=0, gauge=None, **signals):
    """The signals are GPU 0's, of two."""
    gpus = [Gpu(f"{node}-0", 0, signals=signals, last_xid=gauge), Gpu(f"{node}-1", 1)]
    return Report(node, boot, MIDNIGHT + 60 * minute, gpus=gpus, events=[Event(code=xid, index=on)] if xid else [])


def heat(node, minutes, *spans):
    return [report(node, n, temperature=95 if any(a <= n < b for a, b in spans) else 60) for n in range(minutes + 1)]


def score(result, rule):
    return next(one for one in result.rules if one.rule == rule)


def test_each_rule_gets_its_own_pages_tickets_and_hours():
    moments = [*heat("a", 240, (0, 119)), report("a", 60, xid=79), report("b", 100, xid=79), report("b", 130, "2")]
    result = run(moments, FATAL, HOT)
    fatal, hot = score(result, "fatal"), score(result, "hot")
    assert (fatal.findings, fatal.pages, fatal.tickets, fatal.nodes_out, fatal.gpu_hours_out) == (2, 2, 0, 2, 7)
    assert (hot.findings, hot.pages, hot.tickets, hot.nodes_out, hot.gpu_hours_out) == (1, 0, 1, 1, 4)
    assert result.totals.gpu_hours_out == 9


@pytest.mark.parametrize(("zone", "at_night"), [("UTC", 2), ("Asia/Tokyo", 1)])
def test_night_goes_by_the_zones_clock(zone, at_night):
    faults = [report(f"n{hour}", hour * 60, xid=79) for hour in (1, 7, 14, 22)]
    result = run(faults, FATAL, night=Hours(ZoneInfo(zone), start=22 * 60, end=7 * 60))
    assert (result.totals.pages, score(result, "fatal").night_pages) == (4, at_night)
    assert result.assumptions.night == f"22:00-07:00 {zone}"


def test_a_flap_is_a_return_within_the_hour():
    hot = score(run(heat("a", 200, (0, 5), (20, 25), (40, 45), (150, 155)), HOT), "hot")
    assert (hot.findings, hot.flaps) == (4, 2)


def test_time_at_the_limit_goes_to_the_rules_that_filled_it_or_waited():
    moments = [report("a", 0, xid=79), report("a", 120, "2"), *heat("b", 180, (30, 59))]
    result = run(moments, FATAL, HOT, max_out="1")
    limit, hot = result.limit, score(result, "hot")
    assert (limit.hours_at_limit, limit.hours_over_limit, limit.nodes_kept_in, limit.pages) == (2, 0.5, 1, 1)
    assert (score(result, "fatal").hours_at_limit, hot.hours_at_limit, hot.nodes_kept_in, hot.nodes_out) == (
        2,
        0.5,
        1,
        0,
    )
    assert result.totals.pages == limit.pages + sum(one.pages for one in result.rules)
    levels = [((one.time - MIDNIGHT) / 60, one.out, one.kept_in) for one in limit.timeline]
    assert levels == [(0, 1, 0), (30, 1, 1), (60, 1, 0), (120, 0, 0)]


def test_lists_are_bounded_and_counts_stay_whole(monkeypatch):
    monkeypatch.setattr(scores, "MAX_LISTED", 5)
    monkeypatch.setattr(scores, "MAX_LEVELS", 12)
    spans = [(n * 10, n * 10 + 4) for n in range(20)]
    result = run([*heat("a", 200, *spans), *heat("b", 200, spans[3])], HOT)
    assert (len(result.findings), len(result.out), result.omitted) == (5, 5, {"findings": 16, "out": 16})
    assert (score(result, "hot").findings, result.totals.gpu_hours_out) == (21, 3.5)
    assert len(result.limit.timeline) <= 12
    assert max(level.out for level in result.limit.timeline) == 2


@pytest.mark.parametrize(
    ("rule", "span", "on", "warned", "out"),
    [
        (HOT, (10, 200), 0, 50, 50),
        (HOT, (10, 20), 0, 50, None),
        (HOT, (10, 200), 1, 50, 50),
        (HOT, (60, 200), 0, None, None),
        (HOT.replace("cordon", "none"), (10, 200), 0, 50, None),
        (HOT.replace("cordon", "none"), (10, 200), 1, None, None),
        (HOT.replace("ticket, action: cordon", "info"), (10, 200), 0, None, None),
        (HOT.replace("}", ", dry_run: true}"), (10, 200), 0, None, None),
    ],
    ids=["out", "cleared", "node-out", "same-moment", "ticket", "other-gpu", "info", "dry-run"],
)
def test_whether_a_fatal_xid_was_foreseen(rule, span, on, warned, out):
    result = run([*heat("a", 70, span), report("a", 60, xid=79, on=on)], FATAL, rule)
    (xid,) = result.fatal_xids
    assert (xid.node, xid.gpu, xid.code, xid.time) == ("a", f"a-{on}", 79, MIDNIGHT + HOUR)
    assert (xid.warned_before, xid.out_before) == (warned and warned * 60, out and out * 60)
    assert score(result, "hot").fatal_xids_warned == (warned is not None or "dry_run" in rule)


def test_a_gap_in_the_telemetry_foresees_nothing():
    before = [report("gpu1", minute, temperature=60) for minute in (*range(10), *range(40, 60))]
    result = run([*before, report("gpu1", 60, xid=79, temperature=60)])
    assert [finding.rule for finding in result.findings] == ["silent-telemetry", "fatal-xid"]
    assert [(xid.warned_before, xid.warnings) for xid in result.fatal_xids] == [(None, [])]


def test_a_faults_aftermath_foresees_nothing_and_repeats_are_folded():
    xids = [report("a", 10, xid=79), report("a", 11, xid=79), report("a", 20, xid=48, on=1)]
    result = run([*heat("a", 30, (15, 99)), *xids], FATAL, HOT)
    found = [(xid.code, xid.count, xid.warned_before, xid.out_before) for xid in result.fatal_xids]
    assert found == [(79, 2, None, None), (48, 1, None, None)]


def test_a_warning_from_before_a_reboot_is_none_and_fatal_xids_need_no_rule():
    result = run([*heat("a", 20, (0, 10)), report("a", 30, "2"), report("a", 40, "2", xid=79)], HOT)
    assert [xid.warnings for xid in result.fatal_xids] == [[]]


def test_an_assumed_repair_does_not_make_a_standing_gauge_a_new_fault():
    moments = [report("a", n, None, gauge=79 * (n >= 10), temperature=60) for n in range(300)]
    result = run(moments, FATAL, repair_after=HOUR)
    assert result.out == [OutPeriod("a", MIDNIGHT + 600, MIDNIGHT + 600 + HOUR)]
    assert (len(result.findings), len(result.fatal_xids), result.totals.pages) == (1, 1, 1)
    assert "1h" in result.findings[0].cleared_because
    assert "1h" in result.assumptions.repairs
    assert run(moments, FATAL).out == [OutPeriod("a", MIDNIGHT + 600)]


def test_an_assumed_repair_comes_in_idle_time_and_after_the_latest_event():
    result = run([report("a", 0, xid=79), report("a", 30, xid=79), report("b", 9000)], FATAL, repair_after=HOUR)
    assert result.out == [OutPeriod("a", MIDNIGHT, MIDNIGHT + 1.5 * HOUR)]


def test_an_assumed_repair_waits_for_a_standing_condition_even_across_a_gap():
    moments = [one for one in heat("a", 240, (0, 180)) if not 100 < (one.time - MIDNIGHT) / 60 < 130]
    (finding,) = run(moments, HOT.replace("1m", "repair"), repair_after=HOUR).findings
    assert 180 * 60 <= finding.cleared - MIDNIGHT <= 186 * 60


def test_rules_without_data_are_named_with_what_they_lack():
    result = run([*heat("a", 10), report("a", 11, "2")])
    graded = {one.rule: (one.data, one.missing_signals) for one in result.rules}
    assert graded["correctable-ecc-rate"] == ("none", ["ecc_correctable"])
    assert graded["overheating"] == ("partial", ["memory_temperature", "throttle_thermal"])
    assert graded["silent-telemetry"] == ("full", [])
    assert ["no Xid" in line for line in result.assumptions.unknown] == [True]


def test_it_says_when_a_rule_needs_labels_that_the_history_lacks():
    rule = HOT.replace("}", ", match: {labels: {pool: train}}}")
    blind = run(heat("a", 5, (0, 9)), rule)
    assert not blind.findings
    assert [line.endswith("never fire here: hot.") for line in blind.assumptions.unknown] == [True]
    told = run([ListedLine(MIDNIGHT, "slurm", "a", labels={"pool": "train"}), *heat("a", 5, (0, 9))], rule)
    assert (len(told.findings), told.assumptions.unknown) == (1, [])


def test_a_threshold_is_drawn_on_the_compared_value_not_the_raw_signal():
    index = FrameIndex(Scope.GPU, "", [(f"n{n}", 0) for n in range(10)])
    moments = [report(f"n{n}", 0) for n in range(10)]
    rates = np.array([[1.0] * 9 + [500]])
    moments += [Frame(MIDNIGHT + 60 * n, index, ["ecc_correctable"], 10**6 + rates * n) for n in range(400)]
    rule = "{name: ecc, when: '2 * 500 < increase(ecc_correctable[10m])', severity: ticket}"
    result = run(moments, rule, distributions=True)
    (one,) = result.thresholds
    assert (one.value, one.operator, one.threshold) == ("increase(ecc_correctable[10m])", ">", 1000)
    assert (one.percentiles["p50"], one.percentiles["p99"], one.percentiles["max"]) == (10, 5000, 5000)
    assert one.share_beyond == pytest.approx(0.1, abs=0.002)
    assert sum(part.share for part in one.bins) == pytest.approx(1)
    assert sum(part.beyond for part in one.bins) == pytest.approx(one.share_beyond)
    assert [finding.node for finding in result.findings] == ["n9"]
    assert run(moments[:20], rule).thresholds == []


def test_a_distribution_holds_only_what_its_rule_covers():
    rule = HOT.replace("}", ", exclude: {nodes: b}}")
    (one,) = run([*heat("a", 10), *heat("b", 10, (0, 99))], rule, distributions=True).thresholds
    assert (one.share_beyond, one.percentiles["max"], one.samples) == (0, 60, 11)


@given(st.lists(st.floats(-1e18, 1e18).filter(lambda v: v == 0 or abs(v) > 1e-8), min_size=1, max_size=30))
def test_a_histogram_keeps_three_digits(values):
    histogram = Histogram()
    histogram.add(np.array(values), 2)
    kept, shares = histogram.shares()
    assert np.repeat(kept, np.rint(shares * len(values)).astype(int)) == pytest.approx(sorted(values), rel=0.0051)


def test_a_comparison_pairs_findings_that_overlap():
    old = policy(FATAL, HOT, "{name: gone, when: temperature > 94, severity: info}")
    new = policy(FATAL, HOT.replace("}", ", for: 10m}"), "{name: fresh, when: temperature < 0, severity: info}")
    moments = [*heat("a", 60, (0, 5)), *heat("b", 60, (10, 50)), report("b", 15, xid=79)]
    after, before = play(
        sorted(moments, key=lambda one: one.time),
        [new, old],
        CoreOptions(planner=PlannerOptions(max_out=Quota.parse("2"))),
    )
    against = compare(before, after, old, new)
    assert [(f.rule, f.node) for f in against.added] == []
    assert {(f.rule, f.node) for f in against.removed} == {("hot", "a"), ("gone", "a"), ("gone", "b")}
    assert [(pair.new.rule, pair.new.opened - pair.old.opened) for pair in against.changed] == [("hot", 600)]
    changes = [(one.rule, one.change, one.keys) for one in against.rules if one.change != "affected"]
    assert changes == [("hot", "changed", ["for"]), ("fresh", "added", []), ("gone", "removed", [])]
    assert (against.nodes_added, against.nodes_removed) == ([], ["a"])
    assert [(one.old.warned_before, one.new.warned_before) for one in against.fatal_xids] == [(300, None)]
    assert compare(after, before, new, old).added == against.removed
