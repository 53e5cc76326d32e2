"""Carries running `for` timers over a restart.

Nothing here is on a report's path: the timers are compared with what is stored once a step, and only for a caller
that has a store. A restored timer is set aside until its condition is known again, so it opens nothing by itself.
"""

import math
import zlib
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial

import msgspec
import numpy as np
from msgspec import Struct

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.staleness import SIGNAL
from healthguard.core.fleet.subjects import GpuSubject, JobSubject, Subject, jobs_of
from healthguard.core.fleet.table import Floats, Indexes
from healthguard.core.rules.conditions import RuleTimers
from healthguard.core.rules.ingest.identity import same_run
from healthguard.model.report import Job
from healthguard.model.signals import Scope
from healthguard.model.timing import Timestamp, TimingOptions
from healthguard.policy.expressions import Window

PREFIX = "for "
UNCONFIRMED_KEY = "doubts"
MAX_WRITES = 500
"""Records in one batch. There is at most a batch a second."""
RETURN_WITHIN = 60.0
"""How long agents may take to find a new controller."""
YOUNGEST = 60.0
"""A timer is stored after this long, or a tenth of its `for`, so a value that flaps costs no write."""


class StoredTimer(Struct, omit_defaults=True, frozen=True):
    rule: str
    condition: int
    """A checksum."""
    node: str
    """Its key; empty for a job."""
    subject: str
    since: Timestamp
    boot_id: str | None = None
    jobs: list[Job] = []


class UnconfirmedTimers(Struct, omit_defaults=True):
    behind: list[str] = []
    """The rules that have stored timers which have stopped."""
    carried: dict[str, Timestamp] = {}
    """For each rule with restored timers that are still set aside: when they were last known to run."""


@dataclass(eq=False)
class _Stored:
    """What the store holds of one rule."""

    since: Floats = field(default_factory=lambda: np.empty(0))
    """By row; 0 where nothing is stored."""
    keys: dict[int, str] = field(default_factory=dict)
    restored: dict[int, StoredTimer] = field(default_factory=dict)
    unplaced: dict[str, tuple[str, StoredTimer, float]] = field(default_factory=dict)
    """The key, record and start of the timers of jobs that have yet to be named."""
    known: float = 0.0
    unseen: float = 0.0
    """How much of the time since `known` does not count towards the restored timers."""

    def fit(self, size: int) -> None:
        if size > len(self.since):
            self.since = np.concatenate([self.since, np.zeros(size - len(self.since))])


class ForStateStore:
    def __init__(self, fleet: Fleet, timing: TimingOptions) -> None:
        self._fleet, self._timing = fleet, timing
        self._stored: dict[RuleTimers, _Stored] = {}
        self._carrying: list[RuleTimers] = []
        self._void: dict[str, str] = {}
        """Keys to delete, with their rule."""
        self._doubts = UnconfirmedTimers()
        self.behind = False
        """Whether the last batch left something over."""

    @property
    def any_stored(self) -> bool:
        return any(one.keys or one.unplaced for one in self._stored.values())

    def _running(self) -> dict[RuleTimers, Scope]:
        return {one: scope for scope, of in self._fleet.conditions.items() for one in of.timers.values()}

    def restore(self, records: Mapping[str, bytes], stopped: float, now: float) -> None:
        """Call once the nodes and findings are restored. `stopped` is when a controller was last known to run."""
        self._stored, self._void, self._carrying = {}, {}, []
        self._doubts = msgspec.json.decode(records.get(UNCONFIRMED_KEY, b"{}"), type=UnconfirmedTimers)
        stale_after, outage = self._timing.stale_after, max(now - stopped, 0.0)
        usable: dict[tuple[str, int], RuleTimers] = {}
        for timers in self._running():
            rule = timers.rule
            bearable = max(stale_after, rule.for_duration / 4)
            refill = max((part.seconds for part in rule.reads if isinstance(part, Window)), default=0.0)
            patience = stale_after + refill + 2 * self._timing.interval
            known = self._doubts.carried.get(rule.name, stopped)
            if outage <= bearable and now - known <= 2 * bearable + patience and rule.name not in self._doubts.behind:
                usable[rule.name, _checksum(timers)] = timers
                # Timers that the last controller never took up went unseen in its time too.
                gap, silence = outage + max(stopped - known - refill, 0.0), SIGNAL in timers.own
                # A value would have stood for `stale_after`, but time in which nobody listened is never silence.
                self._stored[timers] = _Stored(known=known, unseen=gap if silence else max(gap - stale_after, 0.0))
                standing = stale_after if silence else max(stale_after - gap, 0.0)
                timers.counts_until = now + standing + refill + max(RETURN_WITHIN, 2 * self._timing.interval)
                timers.carried_until, timers.vouch = now + patience, partial(self._is_same, timers)
        for key in (key for key in records if key.startswith(PREFIX)):
            wait = msgspec.json.decode(records[key], type=StoredTimer)
            found = usable.get((wait.rule, wait.condition))
            subject = found and self._find(found.rule.scope, wait)
            if not found or (not subject and found.rule.scope is not Scope.JOB):
                self._void[key] = wait.rule
                continue
            since = min(wait.since + self._stored[found].unseen, now)
            if subject:
                self._set_aside(found, subject.row, key, wait, since)
            else:
                self._stored[found].unplaced[wait.subject] = key, wait, since
        for timers in self._running():
            if (stored := self._stored.get(timers)) and (stored.keys or stored.unplaced):
                self._carrying.append(timers)
            else:
                timers.drop_carried()

    def _find(self, scope: Scope, wait: StoredTimer) -> Subject | None:
        if scope is Scope.JOB:
            return self._fleet.jobs.get(wait.subject)
        node = self._fleet.nodes.get(wait.node)
        if node is None or scope is Scope.NODE:
            return node
        if scope is Scope.PORT:
            return node.ports.get(wait.subject)
        return next((gpu for gpu in node.gpus if gpu.name == wait.subject), None)

    def _set_aside(self, timers: RuleTimers, row: int, key: str, wait: StoredTimer, since: float) -> None:
        stored = self._stored[timers]
        stored.fit(self._fleet.tables[timers.rule.scope].size)
        stored.since[row], stored.keys[row], stored.restored[row] = wait.since, key, wait
        timers.carried.data[row] = since

    def _is_same(self, timers: RuleTimers, row: int) -> bool:
        """Whether a restored timer is about the boot and the job that the row has now."""
        wait, subject = self._stored[timers].restored[row], self._fleet.subjects[timers.rule.scope][row]
        if not isinstance(subject, JobSubject) and wait.boot_id in subject.node.record.boots.past:
            return False
        return not wait.jobs or any(same_run(old, new) for old in wait.jobs for new in jobs_of(subject))

    def advance(self, now: float) -> None:
        """Call before the rules are judged."""
        for timers in list(self._carrying):
            stored = self._stored[timers]
            waiting = stored.unplaced or (timers.carried.used and not np.isnan(timers.carried.data).all())
            if not waiting or now > timers.carried_until:
                self._void |= {key: wait.rule for key, wait, _ in stored.unplaced.values()}
                stored.unplaced, stored.restored = {}, {}
                timers.drop_carried()
                self._carrying.remove(timers)
            for name in stored.unplaced.keys() & self._fleet.jobs.keys():
                self._set_aside(timers, self._fleet.jobs[name].row, *stored.unplaced.pop(name))

    def take_unsaved(self, now: float, most: float = MAX_WRITES) -> dict[str, bytes | None]:
        """Timers that stopped go first: one that is stored too long could open a finding, one too late cannot."""
        running = self._running()
        for timers in self._stored.keys() - running.keys():
            gone = self._stored.pop(timers)
            keys = [*gone.keys.values(), *(key for key, _, _ in gone.unplaced.values())]
            self._void |= dict.fromkeys(keys, timers.rule.name)
        self._carrying = [timers for timers in self._carrying if timers in running]
        new = {timers: self._compare(timers, now) for timers in running}
        records: dict[str, bytes | None] = {}
        while self._void and len(records) < most:
            records[self._void.popitem()[0]] = None
        self.behind = bool(self._void)
        for timers, (rows, since) in new.items():
            room = int(min(len(rows), most - len(records)))
            self.behind |= room < len(rows)
            for row, start in zip(rows[:room].tolist(), since[:room].tolist(), strict=True):
                key, wait = self._describe(timers, row, start)
                records[key] = msgspec.json.encode(wait)
                self._stored[timers].since[row], self._stored[timers].keys[row] = start, key
        carried = {timers.rule.name: self._stored[timers].known for timers in self._carrying}
        if (doubts := UnconfirmedTimers(sorted(set(self._void.values())), carried)) != self._doubts:
            self._doubts, records[UNCONFIRMED_KEY] = (
                doubts,
                None if doubts == UnconfirmedTimers() else msgspec.json.encode(doubts),
            )
        return records

    def _compare(self, timers: RuleTimers, now: float) -> tuple[Indexes, Floats]:
        """Notes the stored timers that have stopped. Returns the rows to store, and their starts."""
        rule, table = timers.rule, self._fleet.tables[timers.rule.scope]
        stored, rows = self._stored.setdefault(timers, _Stored()), table.everything
        if not stored.keys and not (rule.for_duration and timers.true_since.used):
            return np.empty(0, np.intp), np.empty(0)
        stored.fit(table.size)
        since = timers.true_since.data[rows]
        worth = (since <= now - min(YOUNGEST, rule.for_duration / 10)) & np.isnan(timers.clear_after.data[rows])
        wanted = np.where(worth & (table.grace.data[rows] <= now), since, 0.0)
        differs = wanted != stored.since
        if timers.carried_until > -math.inf:
            differs &= np.isnan(timers.carried.data[rows])
        for row in np.flatnonzero(differs & (stored.since != 0)).tolist():
            self._void[stored.keys.pop(row)], stored.since[row] = rule.name, 0.0
        new = np.flatnonzero(differs & (wanted != 0))
        return new, wanted[new]

    def _describe(self, timers: RuleTimers, row: int, since: float) -> tuple[str, StoredTimer]:
        subject = self._fleet.subjects[timers.rule.scope][row]
        node = None if isinstance(subject, JobSubject) else subject.node
        held = node is None or (timers.on_allocation and isinstance(subject, GpuSubject))
        wait = StoredTimer(
            timers.rule.name,
            _checksum(timers),
            node.key if node else "",
            "" if subject is node else subject.name,
            since,
            node.record.boots.current() if node else None,
            [Job(job.id, started=job.started) for job in jobs_of(subject)] if held else [],
        )
        return PREFIX + ascii((wait.rule, wait.node, wait.subject)), wait


def _checksum(timers: RuleTimers) -> int:
    return zlib.crc32(ascii((timers.rule.scope.value, timers.rule.when_text.split())).encode())
