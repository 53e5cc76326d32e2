import math

import pytest

from healthguard.config.policies import load_policy
from healthguard.core.core import Core
from healthguard.core.fleet.fleet import subjects_in
from healthguard.core.options import CoreOptions
from healthguard.features.webui import recent_series as traces
from healthguard.features.webui.plots import PlotThreshold, plot
from tests.web.support import fallen, report


class Traced:
    def __init__(self, *policies):
        self.now = 1_800_000_000.0
        self.core = Core(load_policy(list(policies)), CoreOptions(), self.now)
        self.traces = traces.RecentSeries(self.core.queries)

    def step(self, *reports, after=60):
        self.now += after
        for one in reports:
            self.core.apply(one, self.now)
        self.core.step(self.now)
        self.traces.sample(self.now)

    def plot(self, name, signal=None):
        key = self.core.queries.node_key(name)
        return plot(self.core.queries, key, self.traces.view(key, self.now), signal, self.now)


def test_the_lead_up_to_a_fault_outlasts_the_fleets_short_memory(monkeypatch):
    monkeypatch.setattr(traces, "COARSE_FRAMES", 5)
    world = Traced()
    for degrees in (61, 62, 63):
        world.step(report("a", odd={2: {"temperature": degrees}}), report("b"))
    world.step(report("a", events=fallen(2)), report("b"))
    for _ in range(10):
        world.step(report("a"), report("b"))
    sick = world.plot("a")
    assert sick.lines[2].values[:4] == [61, 62, 63, 60]
    assert [line.label for line in sick.lines if line.flagged] == ["GPU 2"]
    assert len(world.plot("b").times) == 5 + 1


def test_the_default_is_the_window_behind_the_lead_finding_with_its_threshold():
    world = Traced()
    for minute in range(20):
        world.step(report("a", odd={6: {"ecc_correctable": 100 * minute}}))
    shown = world.plot("a", "no such signal")
    assert shown.signal.id == "increase(ecc_correctable[1h])"
    assert shown.thresholds == [PlotThreshold("correctable-ecc-rate", ">", 1000)]
    assert shown.lines[6].values[:20] == [100 * minute for minute in range(20)]
    assert set(shown.lines[7].values) == {0}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ("when: 1500 > sm_clock", ["<"]),
        ("when: not sm_clock >= 1500", ["<"]),
        ("when: sm_clock * 2 < 1500", []),
        ("when: sm_clock < 1500, match: {nodes: b}", []),
    ],
)
def test_only_a_plain_comparison_of_a_rule_that_covers_the_node_is_a_threshold(tmp_path, rule, expected):
    (tmp_path / "p.yaml").write_text(f"version: 1\nrules: [{{name: slow, severity: info, {rule}}}]")
    world = Traced(str(tmp_path / "p.yaml"))
    world.step(report("a"))
    assert world.plot("a", "sm_clock").thresholds == [PlotThreshold("slow", operator, 1500) for operator in expected]


def test_silence_is_a_gap():
    world = Traced()
    world.step(report("a"), report("b"))
    world.step(report("b"), after=600)
    world.step(report("a"), report("b"))
    assert [math.isnan(value) for value in world.plot("a").lines[0].values] == [False, True, False, False]


def test_a_new_node_does_not_inherit_the_past_of_a_row():
    world = Traced()
    world.step(report("a", odd={0: {"temperature": 77}}))
    fleet = world.core._engine.fleet
    for subject in reversed(list(subjects_in(fleet.find("a")))):
        fleet.remove(subject)
    world.step(report("b"))
    assert {value for line in world.plot("b").lines for value in line.values} == {60}


def test_memory_stays_bounded_through_a_storm_and_a_viewed_node_still_gets_a_trail(monkeypatch):
    for name, value in {"COARSE_BYTES": 2000, "WATCHED_ROWS": 27, "MAX_SAMPLES": 24}.items():
        monkeypatch.setattr(traces, name, value)
    world, names = Traced(), [f"n{number}" for number in range(10)]
    world.step(*(report(name, events=fallen(0)) for name in names))
    began = world.now
    for _ in range(100):
        world.step(*map(report, names))
    assert world.traces.size <= 2000 + 27 * 24 * 12 * 4
    followed = world.plot("n9").times
    assert followed == sorted(followed) and len(followed) <= 25 and followed[0] == began
    before = len(world.plot("n0").times)
    world.step(*map(report, names), after=10)
    assert len(world.plot("n0").times) == before + 1
