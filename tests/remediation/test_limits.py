"""Which refusals stop evictions and repairs, and where."""

from tests.core.operating import operate, per_rack, racked
from tests.core.world import MINUTE
from tests.remediation.rig import MANUAL, OFF_BUS, PATIENT, Site


def test_a_full_rack_stops_only_itself():
    site = Site(racked(3), max_out="100%", per_group=per_rack("1"))
    site.cluster.work = {name: [f"ml/{name}"] for name in ("a1", "b1")}
    site.xid(OFF_BUS, "a1", "a2", "b1")
    site.wait(10 * MINUTE)
    assert (site.steps, site.cluster.evicted) == ([("b1", "reboot")], ["ml/b1"])
    assert "label rack (a)" in site.status()["a1"].lifecycle.waits_for


def test_the_fleets_limit_stops_every_rack():
    site = Site(racked(3), max_out="2", per_group=per_rack("2"))
    site.xid(OFF_BUS, "a1", "b1", "b2")
    site.wait(10 * MINUTE)
    assert site.steps == [] and "max_out" in site.status()["a1"].lifecycle.waits_for


def test_a_waiting_hold_stops_nothing_until_its_node_is_sick():
    site = Site(max_out="1")
    site.cluster.work = {"gpu1": ["ml/a"]}
    site.xid(PATIENT, "gpu1")
    operate(site, "hold", "gpu2")
    assert site.core._planner.over_limit == 1 and not site.core._planner.exceeded("gpu1")
    site.xid(MANUAL, "gpu2")
    assert site.core._planner.exceeded("gpu1") == "max_out"
    operate(site, "release", "gpu2")
    operate(site, "hold", "gpu2")
    site.cluster.work = {}
    site.wait(MINUTE)
    assert site.ran() == ["reset"]
