"""What a controller makes of the time between its start and the last one's end.

The store holds a pulse: when a controller was last known to run. A later clock is an outage, whether it was one or the
clock was set forward, and an outage proves nothing about a node. An earlier clock moves every stored time back with it.
"""

import math
from collections.abc import Iterable
from typing import Any

import msgspec
from msgspec import Struct

from healthguard.core.incidents.incident import Incident
from healthguard.core.rules.engine import RuleEngine
from healthguard.model.findings import Finding
from healthguard.model.records import Changes, RecordKind, Snapshot
from healthguard.model.timing import Timestamp

PULSE = "pulse"
PULSE_EVERY = 60.0
"""At most; it is a fifth of `stale_after` if that is less."""
MAX_OUTAGES = 32
SLACK = 60.0
"""A clock that is behind by less only makes things wait that much longer."""

_TIMES = frozenset(
    {"began", "calm", "carried", "checked", "counting", "decided", "eased", "ends_job", "evicting", "first", "handed"}
    | {"last", "last_seen", "latest", "left", "missing", "opened", "outages", "quiet", "released", "removed"}
    | {"repaired", "rests_until", "retry_at", "returned", "seen", "sent", "sightings", "since", "started", "time"}
    | {"timed_from", "until", "warned"}
)
"""The fields that hold times by a controller's clock, however deep."""
_NOT_OURS = frozenset({"job", "jobs", "values", "readings", "notes", "versions", "ledgers"})
_EARLIEST = 1e8
"""No count or duration is as large."""


class LastAlive(Struct, omit_defaults=True):
    time: Timestamp
    outages: list[tuple[Timestamp, Timestamp]] = []


class Recovery:
    def __init__(self, engine: RuleEngine, snapshot: Snapshot | None, now: float) -> None:
        self._engine, self.snapshot = engine, snapshot
        """The snapshot to restore from."""
        self._moved = Changes()
        self._every = min(PULSE_EVERY, engine.timing.stale_after / 5)
        self._beat = self._batch = self._step = -math.inf
        pulse = _pulse_of(snapshot) or LastAlive(now)
        self.set_back = pulse.time - now if pulse.time - now > SLACK else 0.0
        if snapshot and self.set_back:
            self.snapshot = self._move(snapshot, -self.set_back)
            pulse = _pulse_of(self.snapshot) or pulse
        self.outage = max(now - pulse.time, 0.0)
        self._stopped = pulse.time
        outages = pulse.outages + ([(pulse.time, now)] if self.outage else [])
        if len(outages) > MAX_OUTAGES:
            outages[:2] = [(outages[1][0] - (outages[0][1] - outages[0][0]), outages[1][1])]
        engine.clearer.outages = outages

    def _move(self, snapshot: Snapshot, by: float) -> Snapshot:
        """The hours of usage stay where they are, and so does history."""
        records = {kind: dict(kept) for kind, kept in snapshot.records.items()}
        for kind in records.keys() - {RecordKind.USAGE, RecordKind.DRILL}:
            for key, record in records[kind].items():
                moved = msgspec.json.encode(_moved(msgspec.json.decode(record), by))
                records[kind][key] = self._moved.records[kind, key] = moved
        findings = msgspec.convert(
            _moved(msgspec.json.decode(msgspec.json.encode(snapshot.findings)), by), list[Finding]
        )
        return Snapshot(records, findings)

    def go_on(self, incidents: Iterable[Incident], now: float) -> None:
        """Call once all else is restored."""
        assert self.snapshot
        engine, timers, self.snapshot = self._engine, self.snapshot.records.get(RecordKind.TIMER, {}), None
        # A shorter one may be no more than the time since the last pulse.
        for incident in incidents if self.outage > self._every + engine.timing.interval else ():
            if incident.downgrade_since is not None:
                incident.downgrade_since = min(incident.downgrade_since + self.outage, now)
        for active in engine.findings if self.outage > engine.timing.stale_after else ():
            if active.finding.rests_until is not None:
                active.finding.rests_until = min(
                    active.finding.rests_until + self.outage, now + engine.timing.release_rest
                )
        engine.resume(timers, self._stopped, now)

    def add_to(self, changes: Changes, now: float, waiting: bool, last: bool) -> None:
        """`waiting` says that an incident counts time. With `last`, the controller is about to stop."""
        engine, records = self._engine, dict[str, bytes | None]()
        stepped, behind = engine.judged > self._step, engine.for_state.behind or engine.distinct.unsaved
        if last or stepped or (behind and engine.advanced >= self._batch + 1):
            self._step, self._batch = engine.judged, now
            records = engine.for_state.take_unsaved(now) | engine.distinct.take_unsaved(now)
            waiting = waiting or engine.for_state.any_stored or bool(engine.findings.timed)
        else:
            waiting = False
        if last or (now - self._beat >= self._every and (changes or records or waiting or self._moved)):
            self._beat, records[PULSE] = now, msgspec.json.encode(LastAlive(now, engine.clearer.outages))
        if self._moved:
            changes.records, self._moved = self._moved.records | changes.records, Changes()
        changes.records |= {(RecordKind.TIMER, key): record for key, record in records.items()}


def _pulse_of(snapshot: Snapshot | None) -> LastAlive | None:
    record = snapshot.records.get(RecordKind.TIMER, {}).get(PULSE) if snapshot else None
    return msgspec.json.decode(record, type=LastAlive) if record else None


def _moved(value: Any, by: float, is_time: bool = False) -> Any:
    if isinstance(value, list):
        return [_moved(one, by, is_time) for one in value]
    if not isinstance(value, dict):
        return value + by if is_time and isinstance(value, int | float) and value > _EARLIEST else value
    moved = {key: one if key in _NOT_OURS else _moved(one, by, is_time or key in _TIMES) for key, one in value.items()}
    if isinstance(boots := value.get("boots"), dict) and "started" in boots:
        # It is Slurm's, and is only compared with what Slurm says next.
        moved["boots"]["started"] = boots["started"]
    return moved
