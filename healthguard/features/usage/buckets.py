"""GPU-seconds by team and hour. After two weeks hours are merged into UTC days, which are dropped after 400 days."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from enum import IntEnum

import numpy as np
from msgspec import Struct, field

NO_TEAM = ""
OTHER = "other"
"""Stands for the remaining teams, where only a limited number can be named."""
HOUR, DAY = 3600, 86400
KEEP_HOURS, KEEP_DAYS = 14 * DAY, 400 * DAY
MAX_TEAMS = 500
"""A bucket names this many teams, and adds the rest up as `other`."""


class Measure(IntEnum):
    """An index into a team's stored list of sums. Add new ones at the end."""

    ALLOCATED = 0
    MEASURED = 1
    EFFECTIVE = 2
    STRANDED = 3
    LOST = 4
    SIZED = 5
    """GPUs of jobs that have an MFU."""
    USEFUL = 6
    """The same GPUs, each multiplied by its job's MFU."""


def zeros() -> list[float]:
    return [0.0] * len(Measure)


class Bucket(Struct):
    start: int = field(name="start")
    span: int = field(name="span")
    covered: float = field(default=0.0, name="covered")
    teams: dict[str, list[float]] = field(default_factory=dict, name="teams")

    def add(self, team: str, measure: Measure, amount: float) -> None:
        if team not in self.teams:
            team = team if len(self.teams) < MAX_TEAMS else OTHER
            self.teams.setdefault(team, zeros())
        self.teams[team][measure] = round(self.teams[team][measure] + amount, 3)


class UsageBuckets:
    def __init__(self) -> None:
        self.kept: dict[str, Bucket] = {}
        self.touched: set[str] = set()

    def _at(self, time: float, span: int) -> Bucket:
        start = int(time // span * span)
        self.touched.add(key := f"bucket-{span}-{start}")
        return self.kept.setdefault(key, Bucket(start, span))

    def _over(self, start: float, end: float) -> Iterator[tuple[Bucket, float]]:
        start = max(start, end - KEEP_HOURS)
        while start < end:
            bucket = self._at(start, HOUR)
            stop = min(end, bucket.start + HOUR)
            yield bucket, stop - start
            start = stop

    def cover(self, start: float, end: float) -> None:
        for bucket, seconds in self._over(start, end):
            bucket.covered += seconds

    def add(self, measure: Measure, gpus: Mapping[str, float], start: float, end: float) -> float:
        """Returns the seconds that were counted. An hour never gets more than the controller was running in it."""
        total = 0.0
        for bucket, seconds in self._over(start, end):
            if counted := min(seconds, bucket.covered):
                total += counted
                for team, count in gpus.items():
                    bucket.add(team, measure, count * counted)
        return total

    def fold(self, now: float) -> None:
        for key, bucket in list(self.kept.items()):
            age = now - (bucket.start // DAY + 1) * DAY
            if age <= (KEEP_HOURS if bucket.span == HOUR else KEEP_DAYS):
                continue
            del self.kept[key]
            self.touched.add(key)
            if age <= KEEP_DAYS:
                day = self._at(bucket.start, DAY)
                day.covered += bucket.covered
                for team, sums in bucket.teams.items():
                    for measure in Measure:
                        day.add(team, measure, sums[measure])

    def total(self, start: float, end: float) -> tuple[float, float, float, dict[str, list[float]]]:
        """The period widened to whole buckets, the seconds of it that are covered, and the sums."""
        inside = [one for one in self.kept.values() if one.start < end and one.start + one.span > start]
        rows: dict[str, list[list[float]]] = defaultdict(list)
        for bucket in inside:
            start, end = min(start, bucket.start), max(end, bucket.start + bucket.span)
            for team, sums in bucket.teams.items():
                rows[team].append(sums)
        teams = {team: np.sum(lists, axis=0).tolist() for team, lists in rows.items()}
        return start, end, sum(one.covered for one in inside), teams
