import math

import pytest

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
