"""What a controller does about the time between the last controller's end and its own start.

The database holds the time at which a controller was last known to run. If the clock is now later, the difference is
downtime, and downtime proves nothing about a node. If the clock is now earlier, it was set back, and every stored
`Timestamp` is moved back by the same amount.
"""

import math
from functools import cache
from typing import Any

import msgspec
from msgspec import Struct, field, inspect

from healthguard.core.changes import ChangeSet
from healthguard.core.commands import PAUSE_KEY
from healthguard.core.fleet.records import NodeRecord
from healthguard.core.incidents.incident import Incident
from healthguard.core.incidents.manager import IncidentManager
from healthguard.core.planner.node_plan import NodePlan
from healthguard.core.remediation.job_termination import JobTermination
from healthguard.core.rules import distinct, for_state, restore
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.undo import Undoable
from healthguard.model.commands import AuditEntry, Override
from healthguard.model.findings import Finding
from healthguard.model.records import Changes, RecordKind, Snapshot
from healthguard.model.remediation import Remediation
from healthguard.model.timing import Timestamp, TimingOptions

LAST_ALIVE_KEY = "pulse"
LAST_ALIVE_EVERY = 60.0
"""At most. It is a fifth of `stale_after` if that is less."""
MAX_OUTAGES = 32
MIN_SET_BACK = 60.0
"""If the clock is behind by less than this, nothing is moved: timers only take that much longer."""


class LastAlive(Struct, omit_defaults=True):
    time: Timestamp = field(name="time")
    outages: list[tuple[Timestamp, Timestamp]] = field(default_factory=list, name="outages")
    """From when to when no controller ran."""
    enforcing_since: Timestamp | None = field(default=None, name="enforcing_since")
    """Since when controllers with this database have been the ones that write marks."""


RECORD_TYPES: list[tuple[RecordKind, str, Any]] = [
    (RecordKind.NODE, "", NodeRecord),
    (RecordKind.PLACEMENT, "", NodePlan),
    (RecordKind.INCIDENT, "", Incident),
    (RecordKind.JOURNEY, "", Remediation),
    (RecordKind.ENDING, "", JobTermination),
    (RecordKind.OPERATION, PAUSE_KEY, Override),
    (RecordKind.OPERATION, "", AuditEntry),
    (RecordKind.TIMER, LAST_ALIVE_KEY, LastAlive),
    (RecordKind.TIMER, for_state.UNCONFIRMED_KEY, for_state.UnconfirmedTimers),
    (RecordKind.TIMER, for_state.PREFIX, for_state.StoredTimer),
    (RecordKind.TIMER, distinct.PREFIX, distinct.StoredSpread),
]
"""The type of each record whose times follow the clock, by kind and by the start of its key. The first match counts.

These are the core's records. The access log moves its own times. Usage and drills keep theirs, like the history.
"""


class Recovery(Undoable):
    """Owns the `LastAlive` record. Only `Core` calls it."""

    def __init__(
        self, stored: Snapshot | None, timing: TimingOptions, now: float, stopped: float | None, enforces: bool
    ) -> None:
        ahead_by = _last_alive(stored, now).time - now
        set_back = ahead_by if ahead_by > MIN_SET_BACK else 0.0
        changes = ChangeSet(_move_times(stored, -set_back) if stored and set_back else stored)
        super().__init__(changes.undo)
        self.changes, self.set_back, self._timing = changes, set_back, timing
        if set_back:
            self._store_moved_records()
        last = _last_alive(changes.stored, now)
        if stopped is not None:
            last = LastAlive(stopped, [outage for outage in last.outages if outage[1] <= stopped])
        self.stopped_at, self.downtime = last.time, max(now - last.time, 0.0)
        self._outages = outages = last.outages + ([(last.time, now)] if self.downtime else [])
        self._started, self._enforcing_since = now, (last.enforcing_since or now) if enforces else None
        if len(outages) > MAX_OUTAGES:
            self._enforcing_since = self._enforcing_since and max(self._enforcing_since, outages[1][1])
            # The two oldest become one that is as long as both.
            outages[:2] = [(outages[1][0] - (outages[0][1] - outages[0][0]), outages[1][1])]
        self._every = min(LAST_ALIVE_EVERY, timing.stale_after / 5)
        self._last_alive_at = -math.inf
        self._timers_run: bool | None = None
        """Whether any stored timer is running. None if the timers have not been looked at since the last decision."""

    def _store_moved_records(self) -> None:
        for kind, records in self.changes.stored.records.items():
            for key, record in records.items():
                if _type_of(kind, key):
                    self.changes.put(kind, key, record)

    def resume(self, engine: RuleEngine, incidents: IncidentManager, now: float) -> None:
        """Restores the findings, and takes the downtime off the timers that it must not count for. Call it last."""
        timing = self._timing
        restore.after_restart(engine, self.changes.stored, self._outages, self.stopped_at, now)
        # A shorter downtime may only be the time since `LastAlive` was last stored.
        if self.downtime > self._every + timing.interval:
            incidents.postpone_downgrades(self.downtime, now)

    def was_watched(self, time: float) -> bool:
        """Whether this database has all that was decided at that time. The time since a backup looks like downtime."""
        if self._enforcing_since is None or time <= self._enforcing_since or self.set_back:
            return False
        return not any(start <= time <= end for start, end in [*self._outages, (self.stopped_at, self._started)])

    def store_timers(self, engine: RuleEngine, now: float, final: bool) -> None:
        if engine.store_timers(now, final):
            self._timers_run = engine.has_stored_timers

    def add_last_alive(self, changes: Changes, now: float, incident_timer_runs: bool, final: bool) -> None:
        """It is stored along with other changes, or while a timer runs. So an idle controller writes nothing."""
        timer_runs = self._timers_run is not None and (self._timers_run or incident_timer_runs)
        self._timers_run = None
        if final or (now - self._last_alive_at >= self._every and (changes or timer_runs)):
            self._last_alive_at = now
            last_alive = LastAlive(now, self._outages, self._enforcing_since)
            changes.records[RecordKind.TIMER, LAST_ALIVE_KEY] = msgspec.json.encode(last_alive)


def _last_alive(stored: Snapshot | None, now: float) -> LastAlive:
    record = stored.records.get(RecordKind.TIMER, {}).get(LAST_ALIVE_KEY) if stored else None
    return msgspec.json.decode(record, type=LastAlive) if record else LastAlive(now)


def _type_of(kind: RecordKind, key: str) -> Any:
    return next((found for one, prefix, found in RECORD_TYPES if one is kind and key.startswith(prefix)), None)


def _move_times(stored: Snapshot, seconds: float) -> Snapshot:
    type_info = cache(inspect.type_info)

    def moved(text: bytes, record_type: Any) -> bytes:
        if record_type is None:
            return text
        return msgspec.json.encode(_moved(msgspec.json.decode(text), type_info(record_type), seconds))

    records = {
        kind: {key: moved(text, _type_of(kind, key)) for key, text in of_kind.items()}
        for kind, of_kind in stored.records.items()
    }
    findings = moved(msgspec.json.encode(stored.findings), list[Finding])
    return Snapshot(records, msgspec.json.decode(findings, type=list[Finding]))


def _moved(value: Any, info: inspect.Type, seconds: float) -> Any:
    """A copy of decoded JSON, with each `Timestamp` moved. A time of 0 means "never", and stays."""
    match info, value:
        case inspect.Metadata(extra={"timestamp": True}), int() | float():
            return value and value + seconds
        case inspect.UnionType(types=types), _:
            for one in types:
                value = _moved(value, one, seconds)
            return value
        case inspect.StructType(fields=fields), dict():
            moved = {
                f.encode_name: _moved(value[f.encode_name], f.type, seconds) for f in fields if f.encode_name in value
            }
            return value | moved
        case inspect.DictType(value_type=inner), dict():
            return {key: _moved(one, inner, seconds) for key, one in value.items()}
        case inspect.CollectionType(item_type=inner), list():
            return [_moved(one, inner, seconds) for one in value]
        case inspect.TupleType(item_types=types), list():
            return [_moved(one, inner, seconds) for one, inner in zip(value, types, strict=True)]
    return value
