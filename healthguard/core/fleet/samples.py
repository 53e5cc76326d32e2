"""Writes the values of a configured query, for the nodes, GPUs and ports that are already known.

These values skip the table's queue, because they do not show that a GPU is present or that its node is reporting. The
rules see them at the next interval.
"""

from collections.abc import Mapping

import numpy as np

from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.moved_gpus import real_one
from healthguard.core.fleet.subjects import GpuSubject, Subject
from healthguard.model.identifiers import gpu_uuid
from healthguard.model.samples import Sample, Samples
from healthguard.model.signals import Scope, is_measured


class SampleWriter:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._sources: dict[str, int] = {}
        """Their numbers go down from -2, so that none is also the number of a source of reports."""

    def write(self, samples: Samples, now: float) -> int:
        """Returns how many subjects got a value."""
        signal, table = samples.signal, self._fleet.tables[samples.signal.scope]
        if not is_measured(signal):
            return 0
        anywhere: dict[str, GpuSubject] = {}
        if any(sample.uuid for sample in samples.values):
            for node in self._fleet.nodes.values():
                twice = anywhere.keys() & node.by_uuid.keys()
                real = {one: real_one(anywhere[one], node.by_uuid[one], now - table.stale_after) for one in twice}
                anywhere |= node.by_uuid
                anywhere |= real
        found: dict[int, list[float]] = {}
        for sample in samples.values:
            if signal.accepts(sample.value) and (subject := self._subject(signal.scope, sample, anywhere)):
                found.setdefault(subject.row, []).append(sample.value)
        combined = {row: value for row, values in found.items() if signal.accepts(value := samples.combine.of(values))}
        if combined:
            source = self._sources.setdefault(samples.source, -2 - len(self._sources))
            rows, line = np.array(list(combined)), np.array(list(combined.values()), np.float64)
            table.write_samples(signal, rows, line, now, source)
        return len(combined)

    def _subject(self, scope: Scope, sample: Sample, anywhere: Mapping[str, GpuSubject]) -> Subject | None:
        node = self._fleet.find(sample.node) if sample.node else None
        uuid = gpu_uuid(sample.uuid)
        if scope is Scope.GPU and uuid:
            # A GPU that was moved is in two nodes' records. An unknown UUID is another GPU, whatever its index.
            known = node.by_uuid if node and uuid in node.by_uuid else anywhere
            if gpu := known.get(uuid) or known.get(f"GPU-{uuid}"):
                return gpu
        if node is None or scope is Scope.NODE:
            return node
        if scope is Scope.PORT:
            return node.ports.get(sample.port or "")
        indexed = [
            gpu
            for gpu in node.gpus
            if sample.index is not None
            and gpu.record.identity.index == sample.index
            and not (uuid and gpu.record.identity.uuid)
        ]
        return max(indexed, key=lambda gpu: gpu.index_seen_at, default=None)
