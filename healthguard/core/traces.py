"""A short memory of signals and of the rules' windows, for plots. It is bounded, and lost at a restart.

The whole fleet is sampled coarsely, so that the lead-up to a fault is there when the fault comes. A node with a
finding or a pending rule, or one that a person looks at, gets a trail: a copy of that past, sampled finely from then
on, which thins its older half whenever it is full.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from healthguard.core.fleet.fleet import parts_of
from healthguard.core.fleet.subjects import Node, Subject
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.table import Floats, Indexes, Rows
from healthguard.model.signals import Scope, Unit
from healthguard.policy.expressions import Read, Window, inputs

Quantity = Read | Window

SCOPES = (Scope.GPU, Scope.NODE, Scope.PORT)
COARSE_EVERY = 60.0
COARSE_FRAMES = 120
COARSE_BYTES = 48 * 2**20
FINE_EVERY = 10.0
TRAIL_LENGTH = 240
TRAIL_ROWS = 1024
"""The GPUs, ports and nodes in all trails together."""
MAX_QUANTITIES = 40
"""For each scope. What rules read comes first."""
NEW_TRAILS = 4
"""At each sample, so that a storm does not copy the past of a hundred nodes in one go."""
FORGET_AFTER = 6 * 3600.0
ALWAYS = ("sm_clock", "temperature", "power", "util")
_HALF_PRECISION = (Unit.RATIO, Unit.FLAG, Unit.CELSIUS, Unit.WATTS, Unit.MEGAHERTZ, Unit.STATUS)


def quantities(engine: RuleEngine, scope: Scope, everything: bool) -> dict[str, Quantity]:
    """By name: what rules read and the usual readings, or else every signal as well."""
    series = engine.fleet.tables[scope].series
    found: list[Quantity] = [Read(series[name].signal) for name in ALWAYS if name in series]
    for rule in engine.rules.values():
        found += (one for one in inputs(rule.when) if one.signal.scope is scope) if rule.when else ()
    found += [Read(series[name].signal) for name in sorted(series)] if everything else []
    return {str(one): one for one in found}


def measure(engine: RuleEngine, quantity: Quantity, rows: Rows, now: float) -> Floats:
    """NaN where it is unknown."""
    seen = engine.fleet.conditions[quantity.signal.scope].reader(rows, now)(quantity).seen
    return np.where(np.isfinite(seen), seen, np.nan)


class _Packed(NamedTuple):
    """One quantity over all rows. Most are 0 on nearly every healthy row, and those list only the other rows."""

    values: NDArray[Any]
    rows: NDArray[np.int32] | None

    @classmethod
    def of(cls, values: Floats, unit: Unit) -> "_Packed":
        kind = np.float16 if unit in _HALF_PRECISION else np.float32
        if np.count_nonzero(values) * 4 > len(values):
            return cls(values.astype(kind), None)
        # The last row is always listed, so that every search ends on one.
        rows = np.append(np.flatnonzero(values[:-1]), len(values) - 1)
        return cls(values[rows].astype(kind), rows.astype(np.int32))

    @property
    def size(self) -> int:
        return self.values.nbytes + (0 if self.rows is None else self.rows.nbytes)

    def take(self, rows: Indexes) -> NDArray[Any]:
        if self.rows is None:
            return self.values[rows]
        places = self.rows.searchsorted(rows)
        return np.where(self.rows[places] == rows, self.values[places], 0)


class _Frame(NamedTuple):
    time: float
    columns: dict[Scope, dict[str, _Packed]]
    size: int


class RecentValues:
    """The past of one node's subjects of one scope: for each quantity, a line for each time."""

    def __init__(self, subjects: list[Subject]) -> None:
        self.subjects = subjects
        self.rows = np.array([subject.row for subject in subjects], np.intp)
        self.times: list[float] = []
        self.values: dict[str, NDArray[np.float32]] = {}

    def add(self, time: float, values: dict[str, NDArray[Any]], among: NDArray[Any] | slice = slice(None)) -> None:
        if len(self.times) == TRAIL_LENGTH:
            self._thin()
        for name, line in values.items():
            if name not in self.values and len(self.values) < MAX_QUANTITIES:
                self.values[name] = np.full((TRAIL_LENGTH, len(self.rows)), np.nan, np.float32)
            if name in self.values:
                self.values[name][len(self.times), among] = line
        self.times.append(time)

    def _thin(self) -> None:
        """Drops the older samples that lie closest to their neighbours, so that the far past outlasts the near."""
        half, times = TRAIL_LENGTH // 2, np.array(self.times)
        candidates = np.arange(1, half + half // 2, 2)
        dropped = candidates[np.argsort(times[candidates + 1] - times[candidates - 1], kind="stable")[: half // 3]]
        kept = np.delete(np.arange(TRAIL_LENGTH), dropped)
        self.times = times[kept].tolist()
        for lines in self.values.values():
            lines[: len(kept)], lines[len(kept) :] = lines[kept], np.nan


@dataclass
class _Watch:
    wanted: float
    trails: dict[Scope, RecentValues]
    subjects: list[Subject]


class RecentSeries:
    def __init__(self, engine: RuleEngine) -> None:
        self._engine, self._tables = engine, engine.fleet.tables
        self._frames: deque[_Frame] = deque()
        self._watched: dict[Node, _Watch] = {}
        self._sampled = -math.inf
        self._since = {scope: self._tables[scope].column(np.inf, lasting=True) for scope in SCOPES}
        """The first frame of each row's present owner: a row is used again after its subject has left."""

    @property
    def size(self) -> int:
        """Bytes of samples."""
        trails = (trail for watch in self._watched.values() for trail in watch.trails.values())
        return sum(one.size for one in self._frames) + sum(a.nbytes for one in trails for a in one.values.values())

    def sample(self, now: float) -> None:
        """Does nothing until a sample is due."""
        if now - self._sampled < FINE_EVERY:
            return
        self._sampled = now
        self._choose(now)
        self._sample_trails(now)
        if not self._frames or now - self._frames[-1].time >= COARSE_EVERY:
            self._sample_fleet(now)

    def view(self, node: Node, now: float) -> dict[Scope, RecentValues]:
        """A node's trails. It is followed from now on, in place of others if need be."""
        watch = self._watched.pop(node, None)
        if watch is None or watch.subjects != list(parts_of(node)):
            self._make_room(node, math.inf)
            watch = self._recall(node, now)
        watch.wanted, self._watched[node] = now, watch
        return watch.trails

    def _known(self, scope: Scope, rows: Rows, now: float, everything: bool) -> Iterator[tuple[Quantity, Floats]]:
        series = self._tables[scope].series
        named = quantities(self._engine, scope, everything).values()
        for one in islice((one for one in named if series[one.signal.name].fresh(rows, now).any()), MAX_QUANTITIES):
            yield one, measure(self._engine, one, rows, now)

    def _sample_fleet(self, now: float) -> None:
        columns = {}
        for scope in SCOPES:
            rows, since = self._tables[scope].everything, self._since[scope].data
            since[rows] = np.minimum(since[rows], now)
            known = self._known(scope, rows, now, everything=False)
            columns[scope] = {str(one): _Packed.of(values, one.signal.unit) for one, values in known}
        self._frames.append(_Frame(now, columns, sum(one.size for each in columns.values() for one in each.values())))
        while len(self._frames) > 1 and (
            len(self._frames) > COARSE_FRAMES or sum(frame.size for frame in self._frames) > COARSE_BYTES
        ):
            self._frames.popleft()

    def _sample_trails(self, now: float) -> None:
        for scope in SCOPES:
            trails = [watch.trails[scope] for watch in self._watched.values() if scope in watch.trails]
            if not trails:
                continue
            rows = np.concatenate([trail.rows for trail in trails])
            known = {str(one): values for one, values in self._known(scope, rows, now, everything=True)}
            end = 0
            for trail in trails:
                start, end = end, end + len(trail.rows)
                trail.add(now, {name: values[start:end] for name, values in known.items()})

    def _troubled(self) -> Iterator[Node]:
        """The latest findings first, then running `for` timers."""
        fleet = self._engine.fleet
        for case in islice(reversed(self._engine.findings.by_id.values()), TRAIL_ROWS):
            yield from case.nodes[:NEW_TRAILS]
        for scope in SCOPES:
            for timers in fleet.conditions[scope].timers.values():
                if not timers.true_since.used:
                    continue
                since = timers.true_since.data[self._tables[scope].everything]
                for row in np.flatnonzero(since == since)[:32].tolist():
                    if (subject := fleet.subjects[scope].get(row)) and (node := getattr(subject, "node", None)):
                        yield node

    def _choose(self, now: float) -> None:
        for node, watch in list(self._watched.items()):
            gone = self._engine.fleet.nodes.get(node.key) is not node
            if gone or now - watch.wanted > FORGET_AFTER or watch.subjects != list(parts_of(node)):
                del self._watched[node]
        troubled = dict.fromkeys(self._troubled())
        for node in troubled.keys() & self._watched.keys():
            self._watched[node].wanted = now
        for node in list(islice((node for node in troubled if node not in self._watched), NEW_TRAILS)):
            if self._make_room(node, now - COARSE_EVERY):
                self._watched[node] = self._recall(node, now)

    def _make_room(self, node: Node, unwanted_since: float) -> bool:
        lacking = sum(len(watch.subjects) for watch in self._watched.values()) + len(list(parts_of(node))) - TRAIL_ROWS
        for other, watch in sorted(self._watched.items(), key=lambda pair: pair[1].wanted):
            if lacking > 0 and watch.wanted < unwanted_since:
                lacking -= len(self._watched.pop(other).subjects)
        return lacking <= 0

    def _recall(self, node: Node, now: float) -> _Watch:
        subjects, trails = list(parts_of(node)), {}
        for scope in {subject.scope for subject in subjects}:
            trail = trails[scope] = RecentValues([subject for subject in subjects if subject.scope is scope])
            since = self._since[scope].data[trail.rows]
            for frame in self._frames:
                owned = since <= frame.time
                if len(rows := trail.rows[owned]):
                    trail.add(frame.time, {name: one.take(rows) for name, one in frame.columns[scope].items()}, owned)
        return _Watch(now, trails, subjects)
