"""Makes events of an exporter's Xid gauge and counters, and pairs them with the kernel log's.

The gauge holds the last code for as long as the exporter runs, so only a change is news. What it last read is stored
with the node, so a restart of the controller repeats nothing.
"""

from collections.abc import Mapping

from healthguard.core.fleet.interning import without
from healthguard.core.fleet.subjects import GpuRecord, GpuSubject, XidSource
from healthguard.model.report import Gpu
from healthguard.model.signals import BLANKS

MAX_CODES = 64
_CODES = range(1, 2**16)


def note_logged(record: GpuRecord, code: int, count: int) -> int:
    """Notes Xids from the kernel log. Returns how many of them no exporter has told of."""
    lead = record.log_lead.get(code, 0)
    _set_lead(record, code, lead + count)
    return max(0, count + min(lead, 0))


def _set_lead(record: GpuRecord, code: int, lead: int) -> None:
    leads = without(record.log_lead, code) | ({code: lead} if lead else {})
    record.log_lead = dict(list(leads.items())[-MAX_CODES:])


def new_xids(slot: GpuSubject, gpu: Gpu, source: str, now: float, stale_after: float) -> dict[int, int] | None:
    """How many of each Xid are new, or None when nothing that is stored has changed."""
    record, feed = slot.record, slot.xid_feed
    # Two sources lag each other, and taking turns would look like changes. So one is followed until it goes stale.
    if feed is None or (feed.source != source and now - feed.shown >= stale_after):
        feed = slot.xid_feed = XidSource(source, now)
    if feed.source != source:
        return None
    if gpu.last_xid is not None or gpu.xid_counts is not None:
        feed.shown = now
    feed.gauge_absent = _absent_since(feed.gauge_absent, gpu.last_xid, now)
    feed.counts_absent = _absent_since(feed.counts_absent, gpu.xid_counts, now)

    last, counts = record.last_xid, record.xid_counts
    if gpu.last_xid is not None and (gpu.last_xid == 0 or gpu.last_xid in _CODES):
        last = gpu.last_xid
    elif _gone(slot, feed.gauge_absent, now, stale_after):
        last = 0
    if gpu.xid_counts is not None:
        counts = _counts(gpu.xid_counts, record.xid_counts)
    elif _gone(slot, feed.counts_absent, now, stale_after):
        counts = {}
    if last == record.last_xid and counts == record.xid_counts:
        return None

    risen = {code: rise for code, count in counts.items() if (rise := count - record.xid_counts.get(code, 0)) > 0}
    if last and last != record.last_xid and last not in counts:
        # One change of the gauge stands for any number of logged Xids.
        risen[last] = max(1, record.log_lead.get(last, 0))
    record.last_xid, record.xid_counts = last, counts
    new = {}
    for code, rise in risen.items():
        lead = record.log_lead.get(code, 0)
        _set_lead(record, code, lead - rise)
        if rise > lead:
            new[code] = rise - max(lead, 0)
    return new


def _counts(told: dict[int, float], before: Mapping[int, int]) -> dict[int, int]:
    """A blank leaves its count as it was."""
    counts = {}
    for code, value in list(told.items())[:MAX_CODES]:
        count = int(value) if 0 <= value < 2**40 and value not in BLANKS else before.get(code, 0)
        if count and code in _CODES:
            counts[code] = count
    return counts


def _absent_since(since: float | None, value: object, now: float) -> float | None:
    if value is not None:
        return None
    return now if since is None else since


def _gone(slot: GpuSubject, absent_since: float | None, now: float, stale_after: float) -> bool:
    """Whether a missing series means an exporter that has seen no Xid. A short gap may only be a blank."""
    if absent_since is None:
        return False
    rebooted = slot.node.rebooted is not None and now - slot.node.rebooted < stale_after
    return rebooted or now - absent_since >= stale_after
