"""The recent values of signals and of the rules' windows, for plots. They take limited memory, and are not stored.

The whole fleet is sampled once a minute, so that the time before a fault is there when the fault comes. A node is
*watched* if it has a finding, a rule is about to open one, or a person looks at it. A watched node gets a copy of
those coarse samples, and is sampled finely from then on.
"""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from healthguard.core.queries import Queries
from healthguard.core.queries.columns import Floats, Indexes, Rows
from healthguard.model.signals import Scope, Unit
from healthguard.policy.expressions import Read, Window, inputs

Quantity = Read | Window

SCOPES = (Scope.GPU, Scope.NODE, Scope.PORT)
COARSE_EVERY = 60.0
COARSE_FRAMES = 120
COARSE_BYTES = 48 * 2**20
FINE_EVERY = 10.0
MAX_SAMPLES = 240
WATCHED_ROWS = 1024
"""How many GPUs, ports and nodes are watched at most, all together."""
MAX_QUANTITIES = 40
"""For each scope. The quantities that rules read have priority."""
NEW_WATCHES = 4
"""How many nodes start to be watched at one sample, so that a storm does not copy hundreds of histories at once."""
FORGET_AFTER = 6 * 3600.0
ALWAYS = ("sm_clock", "temperature", "power", "util")
_HALF_PRECISION = (Unit.RATIO, Unit.FLAG, Unit.CELSIUS, Unit.WATTS, Unit.MEGAHERTZ, Unit.STATUS)


def quantities(queries: Queries, scope: Scope, everything: bool) -> dict[str, Quantity]:
    """The usual signals and all that rules read, by name. With `everything`, all other signals follow."""
    signals = queries.columns.signals(scope)
    found: list[Quantity] = [Read(signals[name]) for name in ALWAYS if name in signals]
    for rule in queries.policy.rules:
        found += (one for one in inputs(rule.when) if one.signal.scope is scope) if rule.when else ()
    found += [Read(signals[name]) for name in sorted(signals)] if everything else []
    return {str(one): one for one in found}


class _Packed(NamedTuple):
    """One quantity for all rows. If most values are 0, as error counts are, only the other rows are kept."""

    values: NDArray[Any]
    rows: NDArray[np.int32] | None

    @classmethod
    def of(cls, values: Floats, unit: Unit) -> "_Packed":
        kind = np.float16 if unit in _HALF_PRECISION else np.float32
        if np.count_nonzero(values) * 4 > len(values):
            return cls(values.astype(kind), None)
        # The last row is always listed, so that `searchsorted` always finds a valid index.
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
    newest_serial: int
    columns: dict[Scope, dict[str, _Packed]]
    size: int


class RecentValues:
    """The samples of one node's subjects of one scope. Each quantity has an array of times by subjects."""

    def __init__(self, rows: list[int]) -> None:
        self.rows = np.array(rows, np.intp)
        self.times: list[float] = []
        self.values: dict[str, NDArray[np.float32]] = {}

    def add(self, time: float, values: dict[str, NDArray[Any]], among: NDArray[Any] | slice = slice(None)) -> None:
        if len(self.times) == MAX_SAMPLES:
            self._thin()
        for name, line in values.items():
            if name not in self.values and len(self.values) < MAX_QUANTITIES:
                self.values[name] = np.full((MAX_SAMPLES, len(self.rows)), np.nan, np.float32)
            if name in self.values:
                self.values[name][len(self.times), among] = line
        self.times.append(time)

    def _thin(self) -> None:
        """Drops the older samples that are closest to their neighbours, so that the samples still reach far back."""
        half, times = MAX_SAMPLES // 2, np.array(self.times)
        candidates = np.arange(1, half + half // 2, 2)
        dropped = candidates[np.argsort(times[candidates + 1] - times[candidates - 1], kind="stable")[: half // 3]]
        kept = np.delete(np.arange(MAX_SAMPLES), dropped)
        self.times = times[kept].tolist()
        for lines in self.values.values():
            lines[: len(kept)], lines[len(kept) :] = lines[kept], np.nan


@dataclass
class _Watch:
    wanted: float
    """When the node was last of interest."""
    values: dict[Scope, RecentValues]
    subjects: list[tuple[Scope, int, int]]
    """The scope, row and serial of the node and of each of its devices."""


class RecentSeries:
    """Owns the samples. `WebUiFeature` calls `sample` often, and `view` when a person asks for a plot."""

    def __init__(self, queries: Queries) -> None:
        self._queries, self._columns = queries, queries.columns
        self._frames: deque[_Frame] = deque()
        self._watched: dict[str, _Watch] = {}
        self._sampled = -math.inf
        self._serials: dict[Scope, Indexes] = {}

    @property
    def size(self) -> int:
        """The bytes that the samples take."""
        watched = (values for watch in self._watched.values() for values in watch.values.values())
        return sum(one.size for one in self._frames) + sum(a.nbytes for one in watched for a in one.values.values())

    def sample(self, now: float) -> None:
        """Does nothing until a sample is due."""
        if now - self._sampled < FINE_EVERY:
            return
        self._sampled, self._serials = now, {scope: self._columns.serials(scope) for scope in SCOPES}
        self._choose_watched(now)
        self._sample_watched(now)
        if not self._frames or now - self._frames[-1].time >= COARSE_EVERY:
            self._sample_fleet(now)

    def view(self, key: str, now: float) -> dict[Scope, RecentValues]:
        """A node's recent values. It is watched from now on, in place of other nodes if there is no room."""
        self._serials = {scope: self._columns.serials(scope) for scope in SCOPES}
        watch = self._watched.pop(key, None)
        if watch is None or watch.subjects != self._subjects(key):
            self._make_room(key, math.inf)
            watch = self._new_watch(key, now)
        watch.wanted, self._watched[key] = now, watch
        return watch.values

    def _subjects(self, key: str) -> list[tuple[Scope, int, int]]:
        return [(scope, row, self._serials[scope].item(row)) for scope, row in self._columns.rows_of(key)]

    def _known(self, scope: Scope, rows: Rows, now: float, everything: bool) -> Iterator[tuple[Quantity, Floats]]:
        named = quantities(self._queries, scope, everything).values()
        for one in islice((one for one in named if self._columns.any_fresh(one.signal, rows, now)), MAX_QUANTITIES):
            yield one, self._columns.measure(one, rows, now)

    def _sample_fleet(self, now: float) -> None:
        columns = {}
        for scope, serials in self._serials.items():
            known = self._known(scope, slice(0, len(serials)), now, everything=False)
            columns[scope] = {str(one): _Packed.of(values, one.signal.unit) for one, values in known}
        newest = max(int(serials.max(initial=0)) for serials in self._serials.values())
        size = sum(one.size for each in columns.values() for one in each.values())
        self._frames.append(_Frame(now, newest, columns, size))
        while len(self._frames) > 1 and (
            len(self._frames) > COARSE_FRAMES or sum(frame.size for frame in self._frames) > COARSE_BYTES
        ):
            self._frames.popleft()

    def _sample_watched(self, now: float) -> None:
        for scope in SCOPES:
            watched = [watch.values[scope] for watch in self._watched.values() if scope in watch.values]
            if not watched:
                continue
            rows = np.concatenate([recent.rows for recent in watched])
            known = {str(one): values for one, values in self._known(scope, rows, now, everything=True)}
            end = 0
            for recent in watched:
                start, end = end, end + len(recent.rows)
                recent.add(now, {name: values[start:end] for name, values in known.items()})

    def _choose_watched(self, now: float) -> None:
        for key, watch in list(self._watched.items()):
            if now - watch.wanted > FORGET_AFTER or watch.subjects != self._subjects(key):
                del self._watched[key]
        wanted = dict.fromkeys(self._columns.nodes_of_interest(WATCHED_ROWS, NEW_WATCHES, timers_each=32))
        for key in wanted.keys() & self._watched.keys():
            self._watched[key].wanted = now
        new = (key for key in wanted if key not in self._watched and self._queries.has_node(key))
        for key in list(islice(new, NEW_WATCHES)):
            if self._make_room(key, now - COARSE_EVERY):
                self._watched[key] = self._new_watch(key, now)

    def _make_room(self, key: str, unwanted_since: float) -> bool:
        lacking = sum(len(watch.subjects) for watch in self._watched.values()) + len(self._subjects(key)) - WATCHED_ROWS
        for other, watch in sorted(self._watched.items(), key=lambda pair: pair[1].wanted):
            if lacking > 0 and watch.wanted < unwanted_since:
                lacking -= len(self._watched.pop(other).subjects)
        return lacking <= 0

    def _new_watch(self, key: str, now: float) -> _Watch:
        rows_of, by_scope = self._columns.rows_of(key), {}
        for scope in {scope for scope, _ in rows_of}:
            recent = by_scope[scope] = RecentValues([row for of, row in rows_of if of is scope])
            serials = self._serials[scope][recent.rows]
            for frame in self._frames:
                # A row with a higher serial belonged to another subject, or to none, when the frame was taken.
                same = serials <= frame.newest_serial
                if len(rows := recent.rows[same]):
                    recent.add(frame.time, {name: one.take(rows) for name, one in frame.columns[scope].items()}, same)
        return _Watch(now, by_scope, self._subjects(key))
