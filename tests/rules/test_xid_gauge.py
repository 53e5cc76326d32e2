import math

import pytest

from healthguard.policy.compiler import parse_policy
from tests.rules.rig import Rig, gpu, policy, xid


@pytest.fixture
def rig():
    return Rig(policy("xid: [79, 109], clear: manual"))


def scrape(rig, seconds=10, source="exporter", **fields):
    rig.run(seconds, gpu(**fields), source=source, omits_free=True)


def test_each_change_of_the_gauge_is_an_event(rig):
    for code in (0, 79, 79, 45, 79, 0, 79):
        scrape(rig, last_xid=code)
    assert rig.finding.count == 3


def test_each_rise_of_a_count_is_events_and_a_fall_is_none(rig):
    for count in (1, 1, 4, 2, 3):
        scrape(rig, last_xid=79, xid_counts={79: count})
    assert rig.finding.count == 5


@pytest.mark.parametrize("shown", [{"last_xid": 79}, {"xid_counts": {79: 1}}, {"last_xid": 79, "xid_counts": {79: 1}}])
@pytest.mark.parametrize(("gap", "events"), [(60, 1), (400, 2)])
def test_a_series_that_vanishes_for_long_means_a_restarted_exporter(rig, shown, gap, events):
    scrape(rig, **shown)
    scrape(rig, gap)
    scrape(rig, **shown)
    assert rig.finding.count == events


def test_counts_known_to_be_empty_start_afresh_at_once(rig):
    for counts in ({79: 1}, {}, {79: 1}):
        scrape(rig, xid_counts=counts)
    assert rig.finding.count == 2


@pytest.mark.parametrize("blank", [None, {79: math.nan}, {79: 4294967295}, {79: 2.0**63}])
def test_a_blank_count_repeats_nothing(rig, blank):
    for counts in ({79: 2}, blank, {79: 2}):
        scrape(rig, last_xid=0, xid_counts=counts)
    assert rig.finding.count == 2


def test_a_lagging_second_source_repeats_nothing(rig):
    for _ in range(4):
        scrape(rig, last_xid=109, xid_counts={109: 1})
        scrape(rig, source="prometheus", last_xid=0, xid_counts={})
    assert rig.finding.count == 1


@pytest.mark.parametrize("order", ["LLEE", "EELL", "LELE", "ELLE"])
def test_two_timeouts_told_by_log_and_exporter_are_not_three(order):
    rig = Rig()
    for place, teller in enumerate(order):
        if teller == "L":
            rig.log(xid(109, id=place))
        else:
            scrape(rig, last_xid=109, xid_counts={109: order[: place + 1].count("E")})
    assert not rig.out
    rig.log(xid(109, id=9))
    assert rig.out


def test_a_logged_line_is_judged_by_its_text_after_the_gauge_showed_its_code():
    rig = Rig()
    scrape(rig, last_xid=145)
    rig.log(xid(145, text="145, RLW_SRC_TRACK Fatal XC0 i0 Link 00"))
    assert rig.out


WORKING = {"util": 0.9, "ecc_uncorrectable": 0, "reset_required": 0}


@pytest.mark.parametrize("shown", [{"last_xid": 48}, {"last_xid": 48, "xid_counts": {48: 2}}])
def test_a_first_value_on_a_working_gpu_is_a_ticket_that_says_so(shown):
    rig = Rig()
    scrape(rig, **shown, **WORKING)
    assert (rig.finding.severity, rig.out) == ("ticket", False)
    assert "Xid 48" in rig.finding.summary and "time unknown" in rig.finding.summary
    scrape(rig, 600, **shown, **WORKING | {"util": 0})
    rig.restart()
    scrape(rig, **shown, **WORKING | {"util": 0})
    assert (rig.rules, rig.out) == (["degrading-xid"], False)
    scrape(rig, last_xid=79, **WORKING)
    assert rig.out


@pytest.mark.parametrize(
    "signals",
    [
        WORKING | {"util": 0},
        WORKING | {"remap_pending": 1},
        WORKING | {"recovery_action": 3},
        {"util": 0.9},
        {"ecc_uncorrectable": 0},
    ],
)
def test_a_first_value_acts_unless_the_scrape_shows_the_gpu_working_and_without_errors(signals):
    rig = Rig()
    scrape(rig, last_xid=48, **signals)
    assert "fatal-xid" in rig.rules
    assert any(one.summary.endswith("(time unknown: it was in the exporter's first scrape)") for one in rig.findings)


def test_a_first_value_in_the_exporters_window_has_a_time():
    rig, shown = Rig(), gpu(last_xid=74, xid_counts={74: 1}, **WORKING)
    shown.recent_xids = [74]
    rig.send(shown, source="exporter", omits_free=True)
    assert rig.out


@pytest.mark.parametrize("before", [None, 0])
@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize("uptime", [None, 5])
def test_an_xid_that_appears_later_acts_also_after_a_restart_or_in_a_grace_period(before, restarts, uptime):
    rig = Rig()
    rig.send(gpu(last_xid=before, **WORKING), source="exporter", omits_free=True, uptime=uptime)
    if restarts:
        rig.restart()
    scrape(rig, last_xid=48, **WORKING)
    assert rig.out


def test_the_agent_does_not_date_the_gauge_and_its_log_line_still_acts():
    rig = Rig()
    rig.send(gpu(**WORKING), source="agent")
    scrape(rig, last_xid=48, **WORKING)
    assert not rig.out
    rig.log(xid(48, id=1), source="agent")
    assert rig.out


@pytest.mark.parametrize("code", [48, 13])
def test_no_later_policy_makes_an_undated_xid_fatal(code):
    rig = Rig()
    scrape(rig, last_xid=code, **WORKING)
    rule = "{name: out, xid: [fatal, 48, 13], severity: page, action: cordon, clear: repair}"
    rig.restart()
    rig.engine.set_policy(parse_policy(f"xid_classes: {{fatal: [13]}}\nrules: [{rule}]"), rig.now)
    scrape(rig, 60, last_xid=code, **WORKING)
    assert rig.node.record.kept and not rig.out


@pytest.mark.parametrize(
    ("signals", "acts"),
    [
        ({"reset_required": 0}, False),
        ({"reset_required": 0, "recovery_action": 0}, False),
        ({"reset_required": 0, "recovery_action": 3}, True),
        ({"temperature": 40}, True),
    ],
)
@pytest.mark.parametrize("first", [True, False])
def test_xid_154_is_nothing_while_the_driver_asks_for_no_recovery(signals, acts, first):
    rig = Rig()
    scrape(rig, last_xid=154 * first, **signals)
    scrape(rig, last_xid=154, **signals)
    assert rig.rules == ["fatal-xid"] * acts


def test_a_withdrawn_request_in_the_gauge_returns_no_node():
    rig = Rig()
    for code in (0, 79, 154):
        scrape(rig, last_xid=code, recovery_action=0, **WORKING)
    assert rig.out and rig.finding.repaired is None
