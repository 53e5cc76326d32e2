"""Notices the GPUs and ports that a source used to list, and no longer does.

A device that was listed only during a grace period is not expected afterwards. A device that another source still lists
is not missing. A device is never forgotten while that would end a fault which waits for its proof.

A source may spread its devices over several reports. A device is then missing once a whole round has passed without it.

A report that lists the same devices as its source's last one costs one comparison.
"""

import math
from collections.abc import Sequence

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.subjects import ActiveFinding, Device, DeviceList, GpuSubject, Node, PortSubject
from healthguard.core.rules.findings import FindingSet
from healthguard.core.rules.ingest.identity import GpuResolver
from healthguard.core.rules.proof import can_be_recognised
from healthguard.model.signals import Scope

MAX_SOURCES = 8
ROUND_INTERVALS = 2
"""The reports of one round may come in any order, if they are at most this many intervals apart."""
_OTHER_HARDWARE = "the node has other hardware now"


class PresenceTracker:
    """Sets the `sources` and `missing` of each device's record. Only `ReportIngest` calls it."""

    def __init__(self, fleet: Fleet, findings: FindingSet, gpu_resolver: GpuResolver, interval: float) -> None:
        self._fleet, self._findings, self._gpu_resolver = fleet, findings, gpu_resolver
        self._round = ROUND_INTERVALS * interval
        self._established = {
            scope: fleet.tables[scope].column(False, np.bool_, keep_on_wipe=True) for scope in fleet.device_columns
        }
        """The devices that are known to have been there beside the others, so that they are no replacements."""
        for scope, column in self._established.items():
            column.data[list(fleet.subjects[scope])] = True

    def see(self, node: Node, scope: Scope, source: str, rows: list[int], now: float) -> None:
        """Takes the rows that a report lists. Call it before their signals are queued."""
        last = node.device_lists.get((scope, source))
        if last and last.settled and last.rows == rows:
            last.time = now
            return
        listed, table = set(rows), self._fleet.tables[scope]
        in_grace = now < self._fleet.tables[Scope.NODE].grace.data[node.row]
        present = [device for device in _devices(node, scope) if device.row in listed]
        absent = [one for one in _devices(node, scope) if one.row not in listed and source in one.record.sources]
        parts = self._parts(node, last, listed, now) if last else {}
        if last and last.parts:
            absent = [device for device in absent if device.row not in parts]
        elsewhere = self._listed_by_others(node, scope, source, now)
        gone = [device for device in absent if device.row not in elsewhere]
        rebooted = node.rebooted is not None and (in_grace or not last or last.time <= node.rebooted)
        gone = [device for device in self._without_replaced(gone, present, rebooted, now) if device.row not in parts]
        parts = {device.row: parts[device.row] for device in _devices(node, scope) if device.row in parts}
        if not absent:
            self._established[scope].set(np.array(rows, np.intp), True)
        for device in present:
            record = device.record
            expected = in_grace or source in record.sources
            if record.missing is not None or not expected:
                sources = record.sources if expected else [*record.sources, source][-MAX_SOURCES:]
                self._fleet.update_device(device, sources=sources, missing=None)
        missing = []
        for device in gone:
            if isinstance(device, PortSubject) and not device.record.was_up:
                if not any(map(_needs_proof, self._findings.of(device))):
                    self._drop(device, now, "the port is no longer listed")
                continue
            missing.append(device.row)
            if device.record.missing is None:
                self._fleet.update_device(device, missing=now)
                for other in node.device_lists.values():
                    other.settled = False
            elif isinstance(device, GpuSubject) and device.jobs and now - device.record.missing >= table.stale_after:
                self._gpu_resolver.assign(device, None, now)
        table.queue(missing, [{}] * len(missing), now, source)
        self._fleet.undo.save(node.device_lists)
        node.device_lists.pop((scope, source), None)
        settled = not absent and not in_grace and not parts
        node.device_lists[scope, source] = DeviceList(list(parts) or rows, now, settled, parts or None)
        if len(node.device_lists) > 2 * MAX_SOURCES:
            del node.device_lists[next(iter(node.device_lists))]

    def _parts(self, node: Node, last: DeviceList, listed: set[int], now: float) -> dict[int, float]:
        """When each row of the source's present round was listed. It is empty if this report is the whole list.

        A source that has lost a device still lists the others. One that lists only others sends its list in parts.
        """
        is_recent = last.time > max(now - self._fleet.tables[Scope.NODE].stale_after, node.rebooted or 0)
        if not listed or not (last.parts or (is_recent and listed.isdisjoint(last.rows))):
            return {}
        times = {row: (last.parts or {}).get(row, last.time) for row in last.rows}
        began = max((times[row] for row in listed if row in times), default=-math.inf) - self._round
        others = {row: time for row, time in times.items() if row not in listed and time >= began}
        return others | dict.fromkeys(listed, now) if others else {}

    def _listed_by_others(self, node: Node, scope: Scope, source: str, now: float) -> set[int]:
        since = max(now - self._fleet.tables[scope].stale_after, node.rebooted or 0)
        others = (one for key, one in node.device_lists.items() if key[0] is scope and key[1] != source)
        return {row for last in others if last.time >= since for row in last.rows}

    def _without_replaced(self, gone: list[Device], present: list[Device], rebooted: bool, now: float) -> list[Device]:
        """Returns the devices that are really missing.

        After a reboot, devices can have other addresses or names, or the node can be another machine. A new device is
        then taken as the replacement of one that is gone, or of a sick GPU that is known only from an event.
        """
        for old in [one for one in gone if self._is_of_larger_machine(one, present, now)]:
            gone.remove(old)
            self._drop(old, now, _OTHER_HARDWARE)
        new = [device for device in present if self._is_new(device)]
        if not new:
            return gone
        node = new[0].node
        # A node that is out for a fault must not come back with fewer devices, whatever machine it is now.
        other_machine = rebooted and len(new) == len(present) and not any(map(_needs_proof, node.findings.values()))
        unlisted = self._unlisted_sick(node) if rebooted and new[0].scope is Scope.GPU else []
        left = []
        for old in gone:
            successor = next((one for one in new if _same_place(old, one)), new[0] if rebooted and new else None)
            if successor is None and not other_machine:
                left.append(old)
                continue
            if successor:
                new.remove(successor)
                self._fleet.update_device(successor, sources=old.record.sources)
            if isinstance(old, GpuSubject) and isinstance(successor, GpuSubject):
                self._gpu_resolver.replace_gpu(old, successor, now)
            else:
                if successor:
                    self._hand_over_findings(old, successor)
                self._drop(old, now, _OTHER_HARDWARE)
        for sick, successor in zip(unlisted, new, strict=False):
            assert isinstance(successor, GpuSubject)
            self._established[Scope.GPU].set(successor.row, True)
            self._gpu_resolver.replace_gpu(sick, successor, now)
        return left

    def _is_of_larger_machine(self, old: Device, present: list[Device], now: float) -> bool:
        """Whether all other GPUs were replaced in their places when this one went, and a person has set that count."""
        node, offer = old.node, old.node.offer
        if old.scope is not Scope.GPU or not offer or not offer.is_configured or not present:
            return False
        if max(offer.capacity, offer.labelled) != len(present) or any(map(_needs_proof, node.findings.values())):
            return False
        since = (old.record.missing or now) - self._fleet.tables[Scope.GPU].stale_after
        swapped = {node.by_uuid.get(one.new.uuid or "") for one in node.record.replacements if one.time >= since}
        return swapped.issuperset(present)

    def _is_new(self, device: Device) -> bool:
        """A GPU that has a finding was there before, even if only an event has named it."""
        known = device.record.sources or self._established[device.scope].at(device.row) or self._findings.of(device)
        return not known

    def _unlisted_sick(self, node: Node) -> list[GpuSubject]:
        """The sick GPUs that no report has listed. It is empty unless the node's other GPUs were known before."""
        if not any(gpu.record.sources for gpu in node.gpus):
            return []
        return [gpu for gpu in node.gpus if not gpu.record.listed and self._findings.of(gpu) and can_be_recognised(gpu)]

    def _hand_over_findings(self, old: Device, new: Device) -> None:
        """A port that has another name after its repair must still be verified."""
        for active in self._findings.of(old):
            if active.finding.repaired is not None:
                self._findings.move(active, new)

    def _drop(self, device: Device, now: float, because: str) -> None:
        for active in self._findings.of(device):
            self._findings.close(active, now, because)
        if isinstance(device, GpuSubject):
            self._gpu_resolver.remove(device, now)
        else:
            self._fleet.remove(device)


def _needs_proof(active: ActiveFinding) -> bool:
    return active.rule.clear == "repair" and active.finding.action.out and not active.finding.dry_run


def _devices(node: Node, scope: Scope) -> Sequence[Device]:
    return node.gpus if scope is Scope.GPU else list(node.ports.values())


def _same_place(old: Device, new: Device) -> bool:
    if not isinstance(old, GpuSubject) or not isinstance(new, GpuSubject):
        return False
    one, other = old.record.identity, new.record.identity
    return one.index is not None and (one.index, one.model) == (other.index, other.model)
