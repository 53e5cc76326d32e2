"""One source cannot hide another's fault, and a second source does not make a healthy node look sick."""

import pytest

from healthguard.model.report import Job
from tests.rules.rig import Rig, gpu, policy

PACES = [(10, 10), (10, 60), (60, 10), (240, 10)]


def run(rig, seconds, first, second, paces=(10, 10), order=1, names=("agent", "dcgm")):
    """`first` and `second` give each source's signals, or None, for the seconds that have passed."""
    for passed in range(0, seconds, 10):
        rig.now += 10
        for name, signals, pace in list(zip(names, (first, second), paces, strict=True))[::order]:
            if passed % pace == 0 and (values := signals(passed)):
                rig.send(gpu(jobs=[Job("7")], **values), source=name)
        rig.advance()


@pytest.mark.parametrize(("order", "paces"), list(zip([1, -1] * 2, PACES, strict=True)))
@pytest.mark.parametrize(
    ("when", "sick", "stuck"),
    [
        ("temperature > 95", lambda _: {"temperature": 99}, {"temperature": 62}),
        ("lost", lambda _: {"lost": 1}, {"lost": 0}),
        ("avg(throttle_thermal[2m]) > 0.8", lambda _: {"throttle_thermal": 1}, {"throttle_thermal": 0}),
        ("ecc_uncorrectable > 0", lambda _: {"ecc_uncorrectable": 2}, {"ecc_uncorrectable": 0}),
        ("increase(pcie_replays[5m]) > 100", lambda time: {"pcie_replays": 10 * time}, {"pcie_replays": 90_000}),
        ("util < 0.01", lambda _: {"util": 0}, {"util": 0.98}),
        ("avg(util[2m]) < 0.01", lambda _: {"util": 0}, {"util": 0.98}),
        ("temperature > 90 and util > 0.5", lambda _: {"temperature": 99, "util": 1}, {"temperature": 30, "util": 0}),
        ("power < 50", lambda _: {"power": 20}, {"power": 400}),
    ],
)
def test_a_stuck_source_hides_no_fault(when, sick, stuck, order, paces):
    rig = Rig(policy(f'when: "{when}", for: 6m'))
    names = ("agent", "dcgm") if paces[0] == 10 else ("dcgm", "agent")
    run(rig, 700, sick, lambda _: stuck, paces, order, names)
    assert rig.findings
    assert all(value == sick(0)[name] for name, value in rig.finding.evidence.values.items() if name in stuck)


def test_a_finding_clears_only_when_no_source_shows_its_condition():
    rig = Rig(policy("when: temperature > 95, clear: 1m"))
    run(rig, 300, lambda _: {"temperature": 99}, lambda _: {"temperature": 62}, (120, 10))
    first = rig.finding
    run(rig, 60, lambda _: {"temperature": 60}, lambda _: {"temperature": 62})
    assert rig.finding is first
    run(rig, 20, lambda _: {"temperature": 60}, lambda _: {"temperature": 62})
    assert not rig.findings


def test_the_last_reading_of_a_source_that_stops_does_not_outlast_a_for():
    rig = Rig()
    run(rig, 900, lambda _: {"temperature": 60}, lambda time: {"temperature": 99} if time == 20 else None)
    assert not rig.findings


def test_an_exporter_that_is_stuck_at_idle_does_not_make_a_busy_gpu_idle():
    rig = Rig(policy("when: util < 0.01, for: 1m", 'when: "avg(util[2m]) < 0.6", for: 1m'))
    run(rig, 900, lambda time: {"util": 1, "power": 600 + time % 30}, lambda _: {"util": 0, "power": 70})
    assert not rig.findings


def test_errors_that_both_sources_count_are_counted_once():
    rig = Rig(policy('when: "increase(pcie_replays[10m]) > 700"'))
    run(rig, 1500, lambda time: {"pcie_replays": time}, lambda time: {"pcie_replays": max(0, time - 30)}, (10, 60))
    assert not rig.findings


def test_a_source_that_has_missed_some_growth_can_show_the_next():
    rig = Rig(policy('when: "increase(pcie_replays[2m]) > 100", clear: 10s'))
    run(rig, 500, lambda time: {"pcie_replays": 10**6 * (time > 20)}, lambda _: {"pcie_replays": 0})
    assert not rig.findings
    run(rig, 60, lambda _: {"pcie_replays": 10**6}, lambda time: {"pcie_replays": 10 * time})
    assert rig.findings


def test_sources_that_count_links_differently_show_no_fault_until_one_loses_a_link():
    rig = Rig()
    run(rig, 400, lambda _: {"nvlinks_up": 18}, lambda _: {"nvlinks_up": 12})
    assert not rig.findings
    run(rig, 400, lambda _: {"nvlinks_up": 18}, lambda _: {"nvlinks_up": 11})
    assert rig.rules == ["nvlink-down"]


def test_a_reboot_forgets_each_sources_values():
    rig = Rig(policy("when: lost"), boot_grace=0)
    rig.send(gpu(lost=0), source="agent", boot_id="a")
    rig.send(gpu(lost=1), source="dcgm")
    rig.run(10, gpu(lost=0), source="agent", boot_id="b")
    rig.send(gpu(lost=0), source="third")
    assert rig.engine.fleet.tables["gpu"].current([0], rig.now)[0]["lost"] == 0


def test_any_number_of_sources_is_bounded_and_none_makes_a_counter_jump():
    rig = Rig(policy('when: "increase(pcie_replays[10m]) > 0"'))
    for turn in range(30):
        rig.run(10, gpu(pcie_replays=1000 * (turn % 7)), source=f"source-{turn % 7}")
    assert not rig.findings and len(rig.engine.fleet.tables["gpu"].by_source.lines) == 4
