"""Stores the running `for` timers, so that they go on after a restart.

Nothing here runs for each report. The timers are compared with the stored ones once an interval, and only if there is a
database. A restored timer is set aside until its condition is known again, so it cannot open a finding by itself.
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
from healthguard.core.fleet.subjects import SUBJECT_TYPES, GpuSubject, Subject, same_run
from healthguard.core.fleet.table import Floats, Indexes
from healthguard.core.rules.conditions import Conditions
from healthguard.core.rules.timers import RuleTimers
from healthguard.core.undo import UndoDict
from healthguard.model.report import Job
from healthguard.model.signals import Scope
from healthguard.model.timing import Timestamp, TimingOptions
from healthguard.policy.expressions import Window

PREFIX = "for "
UNCONFIRMED_KEY = "doubts"
MAX_WRITES = 500
"""The most records in one batch. There is at most one batch a second."""
RETURN_WITHIN = 60.0
"""How long agents may take to find a new controller."""
STORE_AFTER = 60.0
"""A timer is stored after this long, or after a tenth of its `for`. So a value that flaps costs no write."""


class StoredTimer(Struct, omit_defaults=True, frozen=True):
    rule: str = msgspec.field(name="rule")
    condition: int = msgspec.field(name="condition")
    """A checksum of the rule's scope and condition."""
    node: str = msgspec.field(name="node")
    """The node's key. It is empty for a subject that spans nodes."""
    subject: str = msgspec.field(name="subject")
    since: Timestamp = msgspec.field(name="since")
    boot_id: str | None = msgspec.field(default=None, name="boot_id")
    jobs: list[Job] = msgspec.field(default_factory=list, name="jobs")


class UnconfirmedTimers(Struct, omit_defaults=True):
    """The rules whose stored timers cannot be fully trusted after a restart."""

    behind: list[str] = msgspec.field(default_factory=list, name="behind")
    """The rules with timers that have stopped, but whose records have not been deleted yet."""
    carried: dict[str, Timestamp] = msgspec.field(default_factory=dict, name="carried")
    """For each rule with restored timers that are still set aside: when they were last known to run."""


@dataclass(eq=False)
class _Stored:
    """What the database holds for one rule."""

    since: Floats = field(default_factory=lambda: np.empty(0))
    """By row. It is 0 where nothing is stored."""
    keys: dict[int, str] = field(default_factory=dict)
    restored: dict[int, StoredTimer] = field(default_factory=dict)
    unmatched: dict[str, tuple[str, StoredTimer, float]] = field(default_factory=dict)
    """By name: the key, record and start of each timer whose subject spans nodes and is not known again yet."""
    known: float = 0.0
    """When the restored timers were last known to run."""
    unseen: float = 0.0
    """How much of the time since `known` does not count towards the restored timers."""

    def fit(self, size: int) -> None:
        if size > len(self.since):
            self.since = np.concatenate([self.since, np.zeros(size - len(self.since))])


class ForStateStore:
    """Owns the `StoredTimer` and `UnconfirmedTimers` records. Only `RuleEngine` calls it."""

    def __init__(self, fleet: Fleet, conditions: Mapping[Scope, Conditions], timing: TimingOptions) -> None:
        self._fleet, self._conditions, self._timing, self._undo = fleet, conditions, timing, fleet.undo
        self._stored = UndoDict[RuleTimers, _Stored](fleet.undo)
        self._carrying: list[RuleTimers] = []
        """The rules that have restored timers which are still set aside."""
        self._to_delete = UndoDict[str, str](fleet.undo)
        """The keys of the records to delete, each with its rule."""
        self._unconfirmed = UnconfirmedTimers()
        self.is_behind = False
        """Whether there was more to store than the last batch could hold."""

    @property
    def any_stored(self) -> bool:
        return any(one.keys or one.unmatched for one in self._stored.values())

    def _running(self) -> list[RuleTimers]:
        return [timers for conditions in self._conditions.values() for timers in conditions.timers.values()]

    def restore(self, records: Mapping[str, bytes], stopped: float, now: float) -> None:
        """Call once the nodes and findings are restored. `stopped` is when a controller was last known to run."""
        for container in (self._stored, self._to_delete, self._carrying):
            container.clear()
        self._unconfirmed = msgspec.json.decode(records.get(UNCONFIRMED_KEY, b"{}"), type=UnconfirmedTimers)
        stale_after, outage = self._timing.stale_after, max(now - stopped, 0.0)
        usable: dict[tuple[str, int], RuleTimers] = {}
        for timers in self._running():
            rule = timers.rule
            max_outage = max(stale_after, rule.for_duration / 4)
            refill = max((part.seconds for part in rule.reads if isinstance(part, Window)), default=0.0)
            keep_for = stale_after + refill + 2 * self._timing.interval
            known = self._unconfirmed.carried.get(rule.name, stopped)
            is_recent = outage <= max_outage and now - known <= 2 * max_outage + keep_for
            if is_recent and rule.name not in self._unconfirmed.behind:
                usable[rule.name, _checksum(timers)] = timers
                # If the last controller never resumed these timers, nobody watched them while it ran either.
                gap, reads_silent = outage + max(stopped - known - refill, 0.0), SIGNAL in timers.own
                # A value stays fresh for `stale_after`, so that much downtime counts. It never counts for `silent`.
                self._stored[timers] = _Stored(known=known, unseen=gap if reads_silent else max(gap - stale_after, 0.0))
                fresh_for = stale_after if reads_silent else max(stale_after - gap, 0.0)
                timers.counts_until = now + fresh_for + refill + max(RETURN_WITHIN, 2 * self._timing.interval)
                timers.carried_until, timers.is_same_subject = now + keep_for, partial(self._is_same, timers)
        for key in (key for key in records if key.startswith(PREFIX)):
            timer = msgspec.json.decode(records[key], type=StoredTimer)
            found = usable.get((timer.rule, timer.condition))
            subject = found and self._find(found.rule.scope, timer)
            if not found or (not subject and not found.rule.scope.spans_nodes):
                self._to_delete[key] = timer.rule
                continue
            since = min(timer.since + self._stored[found].unseen, now)
            if subject:
                self._set_aside(found, subject.row, key, timer, since)
            else:
                self._stored[found].unmatched[timer.subject] = key, timer, since
        for timers in self._running():
            if (stored := self._stored.get(timers)) and (stored.keys or stored.unmatched):
                self._carrying.append(timers)
            else:
                timers.drop_carried()

    def _find(self, scope: Scope, timer: StoredTimer) -> Subject | None:
        return SUBJECT_TYPES[scope].find(self._fleet, self._fleet.nodes.get(timer.node), timer.subject)

    def _set_aside(self, timers: RuleTimers, row: int, key: str, timer: StoredTimer, since: float) -> None:
        stored = self._stored[timers]
        stored.fit(self._fleet.tables[timers.rule.scope].size)
        stored.since[row], stored.keys[row], stored.restored[row] = timer.since, key, timer
        timers.carried.data[row] = since

    def _is_same(self, timers: RuleTimers, row: int) -> bool:
        """Whether a restored timer is about the boot and the job that the row has now."""
        timer, subject = self._stored[timers].restored[row], self._fleet.subjects[timers.rule.scope][row]
        if subject.node and subject.node.record.boots.is_over(timer.boot_id):
            return False
        return not timer.jobs or any(same_run(old, new) for old in timer.jobs for new in subject.related_jobs())

    def advance(self, now: float) -> None:
        """Call before the rules are judged."""
        for timers in list(self._carrying):
            stored = self._stored[timers]
            waiting = stored.unmatched or (timers.carried.used and not np.isnan(timers.carried.data).all())
            if not waiting or now > timers.carried_until:
                self._to_delete |= {key: timer.rule for key, timer, _ in stored.unmatched.values()}
                stored.unmatched, stored.restored = {}, {}
                timers.drop_carried()
                self._carrying.remove(timers)
            for name, (key, timer, since) in list(stored.unmatched.items()):
                if subject := self._find(timers.rule.scope, timer):
                    self._set_aside(timers, subject.row, key, timer, since)
                    del stored.unmatched[name]

    def next_batch(self, now: float, most: float = MAX_WRITES) -> dict[str, bytes | None]:
        """The records to write, by key. None deletes one.

        Stopped timers go first. One that stays stored could open a finding, but one that is stored late cannot.
        """
        self._undo.save_attributes(self, "_carrying", "_unconfirmed", "is_behind")
        running = self._running()
        for timers in self._stored.keys() - running:
            gone = self._stored.pop(timers)
            keys = [*gone.keys.values(), *(key for key, _, _ in gone.unmatched.values())]
            self._to_delete |= dict.fromkeys(keys, timers.rule.name)
        self._carrying = [timers for timers in self._carrying if timers in running]
        new = {timers: self._compare(timers, now) for timers in running}
        records: dict[str, bytes | None] = {}
        while self._to_delete and len(records) < most:
            records[key := next(reversed(self._to_delete))] = None
            del self._to_delete[key]
        self.is_behind = bool(self._to_delete)
        for timers, (rows, since) in new.items():
            room = int(min(len(rows), most - len(records)))
            self.is_behind |= room < len(rows)
            for row, start in zip(rows[:room].tolist(), since[:room].tolist(), strict=True):
                key, timer = self._describe(timers, row, start)
                records[key] = msgspec.json.encode(timer)
                self._note_stored(self._stored[timers], row, start, key)
        carried = {timers.rule.name: self._stored[timers].known for timers in self._carrying}
        if (unconfirmed := UnconfirmedTimers(sorted(set(self._to_delete.values())), carried)) != self._unconfirmed:
            self._unconfirmed = unconfirmed
            records[UNCONFIRMED_KEY] = None if unconfirmed == UnconfirmedTimers() else msgspec.json.encode(unconfirmed)
        return records

    def _note_stored(self, stored: _Stored, row: int, since: float, key: str | None) -> None:
        self._undo.add(self._note_stored, stored, row, stored.since[row], stored.keys.get(row))
        stored.since[row] = since
        if key is None:
            stored.keys.pop(row, None)
        else:
            stored.keys[row] = key

    def _compare(self, timers: RuleTimers, now: float) -> tuple[Indexes, Floats]:
        """Notes the stored timers that have stopped. Returns the rows to store, and their starts."""
        rule, table = timers.rule, self._fleet.tables[timers.rule.scope]
        stored, rows = self._stored.setdefault(timers, _Stored()), table.everything
        if not stored.keys and not (rule.for_duration and timers.true_since.used):
            return np.empty(0, np.intp), np.empty(0)
        stored.fit(table.size)
        since = timers.true_since.data[rows]
        old_enough = (since <= now - min(STORE_AFTER, rule.for_duration / 10)) & np.isnan(timers.clear_after.data[rows])
        wanted = np.where(old_enough & (table.grace.data[rows] <= now), since, 0.0)
        differs = wanted != stored.since
        if timers.carried_until > -math.inf:
            differs &= np.isnan(timers.carried.data[rows])
        for row in np.flatnonzero(differs & (stored.since != 0)).tolist():
            self._to_delete[stored.keys[row]] = rule.name
            self._note_stored(stored, row, 0.0, None)
        new = np.flatnonzero(differs & (wanted != 0))
        return new, wanted[new]

    def _describe(self, timers: RuleTimers, row: int, since: float) -> tuple[str, StoredTimer]:
        subject = self._fleet.subjects[timers.rule.scope][row]
        node = subject.node
        about_jobs = node is None or (timers.on_allocation and isinstance(subject, GpuSubject))
        timer = StoredTimer(
            timers.rule.name,
            _checksum(timers),
            node.key if node else "",
            "" if subject is node else subject.name,
            since,
            node.record.boots.current() if node else None,
            [Job(job.id, started=job.started) for job in subject.related_jobs()] if about_jobs else [],
        )
        return PREFIX + ascii((timer.rule, timer.node, timer.subject)), timer


def _checksum(timers: RuleTimers) -> int:
    return zlib.crc32(ascii((timers.rule.scope.value, timers.rule.when_text.split())).encode())
