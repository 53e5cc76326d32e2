"""Saves memory by keeping one copy of the values that most GPUs and ports have in common."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

from msgspec.structs import replace

from healthguard.core.fleet.records import Baseline, GpuRecord, PortRecord

_EMPTY: Mapping[Any, Any] = {}


@lru_cache(1024)
def shared(text: str) -> str:
    return text


@lru_cache(256)
def _texts(*texts: str) -> Sequence[str]:
    return list(texts)


@lru_cache(256)
def _baselines(*items: tuple[str, Baseline]) -> Mapping[str, Baseline]:
    return dict(items)


def share(record: GpuRecord | PortRecord) -> None:
    """Replaces the record's values by equal ones that are shared. That saves about a kilobyte for each GPU."""
    record.sources, record.baselines = _texts(*record.sources), _baselines(*record.baselines.items())
    record.counting = record.counting or _EMPTY
    if isinstance(record, PortRecord):
        record.name, record.model = shared(record.name), record.model and shared(record.model)
        record.link_layer = record.link_layer and shared(record.link_layer)
        record.firmware = record.firmware and shared(record.firmware)
        return
    record.xid_counts, record.log_lead = record.xid_counts or _EMPTY, record.log_lead or _EMPTY
    record.sightings = record.sightings or _EMPTY
    record.vbios, record.nic = record.vbios and shared(record.vbios), record.nic and shared(record.nic)
    record.nvlink_peers = record.nvlink_peers and _texts(*record.nvlink_peers)
    pci, model = (text and shared(text) for text in (record.identity.pci, record.identity.model))
    if pci is not record.identity.pci or model is not record.identity.model:
        record.identity = replace(record.identity, pci=pci, model=model)


def without(mapping: Mapping[Any, Any], key: object) -> dict[Any, Any]:
    return {other: value for other, value in mapping.items() if other != key}
