"""What only large tables do, to save memory and time, changes no result."""

import numpy as np
import pytest

from healthguard.core.changes import ChangeSet
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.table import SignalTable
from healthguard.core.rules import rings, search, windows
from healthguard.core.rules.conditions import Conditions, conditions_of
from healthguard.core.rules.logic import judge
from healthguard.model.signals import Registry, Scope
from healthguard.model.timing import TimingOptions
from tests.rules.rig import START, policy

DRAWS = {
    "flags": lambda chance, size: (chance.random(size) < 0.02) * 1.0,
    "ratios": lambda chance, size: chance.random(size),
    "percents": lambda chance, size: chance.integers(0, 101, size) / 100,
    "decimals": lambda chance, size: chance.random(size).round(chance.choice([4, 6, 9])),
    "clocks": lambda chance, size: chance.integers(1000, 2000, size) * 1.0,
    "bytes": lambda chance, size: chance.integers(0, 80_000, size) * 2.0**20,
    "times": lambda chance, size: START + chance.random(size),
}


@pytest.mark.parametrize("pack_from", [0, 10**9])
@pytest.mark.parametrize("combine", [np.add, np.fmin, np.fmax])
@pytest.mark.parametrize("draw", DRAWS)
def test_a_ring_holds_exactly_what_was_put_in_while_rows_come_and_are_wiped(draw, combine, pack_from, monkeypatch):
    monkeypatch.setattr(rings, "PACK_FROM", pack_from)
    chance, table, fill = (
        np.random.default_rng(1),
        SignalTable(Scope.GPU, Registry(), 300),
        0 if combine is np.add else np.nan,
    )
    ring, model = rings.Ring(table, 5, combine), np.full((5, 400), fill, np.float64)
    for turn in range(60):
        for _ in range(4 if turn else 100):
            table.add_row()
        rows = np.flatnonzero(chance.random(table.size) < chance.choice([0.03, 0.9, 1, 1]))
        model[-1, rows] = values = DRAWS[draw](chance, len(rows))
        ring.add(rows, values)
        if turn % 3 == 0:
            table.wipe([wiped := chance.integers(table.size)])
            model[:, wiped] = fill
        np.testing.assert_allclose(ring.read(table.everything), combine.reduce(model)[: table.size], rtol=1e-14)
        for asked in (table.everything, np.arange(3, table.size, 7)) if turn > 4 else ():
            np.testing.assert_array_equal(*np.broadcast_arrays(ring.past(asked), model[:-1, asked]))
        ring.turn(count := chance.choice([1] * 10 + [2, 9]))
        model = np.concatenate([model, np.full((count, 400), fill)])[-5:]


def gpu_conditions(when, rows) -> Conditions:
    timing = TimingOptions(stale_after=25)
    conditions = conditions_of(Fleet(Registry(), timing, ChangeSet()), timing)[Scope.GPU]
    conditions.set_rules(policy(f"when: '{when}'").rules)
    for _ in range(rows):
        conditions.table.add_row()
    return conditions


def step(conditions, number, rows, **values):
    now = START + 10 * number
    conditions.turn(TimingOptions().step(now))
    conditions.table.take(rows, list(values), np.array(list(values.values()), np.float64), now, "")
    conditions.sample(TimingOptions().step(now), now)
    return conditions.reader(conditions.table.everything, now)


@pytest.mark.parametrize("pack_from", [0, 10**9])
def test_a_bucketed_slope_finds_a_straight_line_through_gaps_and_none_in_a_large_constant(pack_from, monkeypatch):
    monkeypatch.setattr(rings, "PACK_FROM", pack_from)
    monkeypatch.setattr(windows, "_BATCH", 70)
    conditions, chance = gpu_conditions("slope(memory_used[20m]) > 0", 200), np.random.default_rng(2)
    conditions.table.series["memory_used"]._stale_after = 5
    (window,), rates = conditions.windows, np.arange(200) % 4 * 1001.0
    for number in range(200):
        rows = np.flatnonzero((chance.random(200) < 0.8) | (np.arange(200) > 5))
        read = step(conditions, number, rows, memory_used=(79_999_999_999 + rates * 10 * number)[rows])
        if number > 10:
            np.testing.assert_allclose(read(window).seen[rows], rates[rows], rtol=1e-8)


def test_a_search_that_narrows_its_rows_finds_what_judging_them_all_does(monkeypatch):
    monkeypatch.setattr(search, "NARROW_FROM", 0)
    when = "slope(util[1m]) > 0 and temperature > 90 and (avg(util[1m]) > 0.5 or increase(pcie_replays[1m]) > 9)"
    conditions, chance, found = gpu_conditions(when, 200), np.random.default_rng(3), 0
    (timers,) = conditions.timers.values()
    for number in range(30):
        rows = np.flatnonzero(chance.random(200) < 0.6)
        util, heat = chance.random((2, len(rows)))
        read = step(conditions, number, rows, util=util, temperature=100 * heat, pcie_replays=rows % 4 * number)
        true = timers.search(read)
        assert (true == judge(timers.when, read).true).all()
        found += true.sum()
    assert found > 30
