"""Which GPUs and ports a source used to list and no longer does.

A report that lists what the source's last one did costs one comparison. What is listed only during a grace is not
expected afterwards, and a part that another source still lists is not missing.
"""

from collections.abc import Sequence

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import Device, DeviceList, GpuSubject, Node, PortSubject
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.model.signals import Scope

MAX_SOURCES = 8


class PresenceTracker:
    def __init__(self, fleet: Fleet, book: FindingSet, identities: GpuResolver) -> None:
        self._fleet, self._findings, self._identities = fleet, book, identities

    def see(self, node: Node, scope: Scope, source: str, rows: list[int], now: float) -> None:
        """Takes the rows that a report lists, before their signals are queued."""
        listing = node.listings.get((scope, source))
        if listing and listing.settled and listing.rows == rows:
            listing.time = now
            return
        listed, table = set(rows), self._fleet.tables[scope]
        in_grace = now < self._fleet.tables[Scope.NODE].grace.data[node.row]
        present = [part for part in _parts(node, scope) if part.row in listed]
        absent = [part for part in _parts(node, scope) if part.row not in listed and source in part.record.sources]
        elsewhere = self._listed_by_others(node, scope, source, now)
        gone = [part for part in absent if part.row not in elsewhere]
        rebooted = node.rebooted is not None and (in_grace or not listing or listing.time <= node.rebooted)
        gone = self._without_successors(gone, present, rebooted, now)
        for part in present:
            record = part.record
            expected = in_grace or source in record.sources
            if record.missing is not None or not expected:
                record.sources = record.sources if expected else [*record.sources, source][-MAX_SOURCES:]
                record.missing = None
                self._fleet.changed(part)
        missing = []
        for part in gone:
            if isinstance(part, PortSubject) and not part.record.was_up:
                self._drop(part, now, "the port is no longer listed")
                continue
            missing.append(part.row)
            if part.record.missing is None:
                part.record.missing = now
                self._fleet.changed(part)
                for other in node.listings.values():
                    other.settled = False
            elif isinstance(part, GpuSubject) and part.jobs and now - part.record.missing >= table.stale_after:
                self._identities.assign(part, None, now)
        table.queue(missing, [{}] * len(missing), now, source)
        node.listings.pop((scope, source), None)
        node.listings[scope, source] = DeviceList(rows, now, settled=not absent and not in_grace)
        if len(node.listings) > 2 * MAX_SOURCES:
            del node.listings[next(iter(node.listings))]

    def _listed_by_others(self, node: Node, scope: Scope, source: str, now: float) -> set[int]:
        since = max(now - self._fleet.tables[scope].stale_after, node.rebooted or 0)
        others = (one for key, one in node.listings.items() if key[0] is scope and key[1] != source)
        return {row for listing in others if listing.time >= since for row in listing.rows}

    def _without_successors(
        self, gone: list[Device], present: list[Device], rebooted: bool, now: float
    ) -> list[Device]:
        """A boot can bring other addresses and port names, or another machine. A newcomer then stands for a loss."""
        new = [part for part in present if not part.record.sources]
        if not gone or not new:
            return gone
        other_machine = rebooted and len(new) == len(present)
        left = []
        for old in gone:
            heir = next((part for part in new if _same_place(old, part)), new[0] if rebooted and new else None)
            if heir is None and not other_machine:
                left.append(old)
                continue
            if heir:
                new.remove(heir)
                heir.record.sources = list(old.record.sources)
            if isinstance(old, GpuSubject) and isinstance(heir, GpuSubject):
                self._identities.succeed(old, heir, now)
            else:
                self._drop(old, now, "the node has other hardware now")
        return left

    def _drop(self, part: Device, now: float, because: str) -> None:
        for active in self._findings.of(part):
            self._findings.close(active, now, because)
        if isinstance(part, GpuSubject):
            self._identities.remove(part, now)
        else:
            self._fleet.leave(part)


def _parts(node: Node, scope: Scope) -> Sequence[Device]:
    return node.gpus if scope is Scope.GPU else list(node.ports.values())


def _same_place(old: Device, new: Device) -> bool:
    if not isinstance(old, GpuSubject) or not isinstance(new, GpuSubject):
        return False
    one, other = old.record.identity, new.record.identity
    return one.index is not None and (one.index, one.model) == (other.index, other.model)
