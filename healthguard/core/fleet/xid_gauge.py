"""Turns an exporter's Xid gauge and Xid counters into events, without counting again those in the kernel log.

The gauge holds the last code for as long as the exporter runs, so only a change is a new event. Its last value is
stored with the node, so a restart of the controller repeats nothing.

What an exporter shows when it first lists a GPU can be months old. If the GPU is busy and without errors, that is an
event of the kind `undated_xid`, which is never fatal. The kind is stored, so no later policy changes that. On a node
that has just joined or rebooted, it cannot be old.
"""

from collections.abc import Mapping

from healthguard.catalogue import is_recovery_code
from healthguard.core.fleet.fleet import Fleet
from healthguard.core.fleet.interning import without
from healthguard.core.fleet.subjects import GpuSubject, Node, XidSource
from healthguard.model.report import Event, Gpu
from healthguard.model.signals import BLANKS
from healthguard.vendors.metrics import FAULT_SIGNALS

MAX_CODES = 64
_CODES = range(1, 2**16)
_BUSY = 0.01
_JUST_STARTED = 3600.0
TIME_UNKNOWN = "time unknown: it was in the exporter's first scrape"
"""The text of a first value that counts as new, because the scrape does not show the GPU busy and without errors."""


def note_logged(fleet: Fleet, gpu: GpuSubject, code: int, count: int) -> int:
    """Notes Xids from the kernel log. Returns how many of them no exporter has shown yet."""
    lead = gpu.record.log_lead.get(code, 0)
    _set_lead(fleet, gpu, code, lead + count)
    return max(0, count + min(lead, 0))


def _set_lead(fleet: Fleet, gpu: GpuSubject, code: int, lead: int) -> None:
    leads = without(gpu.record.log_lead, code) | ({code: lead} if lead else {})
    fleet.update_counts(gpu, log_lead=dict(list(leads.items())[-MAX_CODES:]))


def new_events(fleet: Fleet, subject: GpuSubject, gpu: Gpu, source: str, now: float) -> list[Event]:
    """The Xids that are new in this report of a GPU. Call it before the report changes `measured` and `sources`."""
    may_be_old = _is_first_report(subject, source) and not _has_just_started(subject.node, now)
    is_harmless = may_be_old and _is_busy_without_errors(gpu) and not _is_out_for_an_event(subject)
    events = []
    for code, count in new_xids(fleet, subject, gpu, source, now).items():
        # The gauge has no text, so only the signals say whether the driver has asked for a recovery or withdrawn that.
        if is_recovery_code("xid", code) and gpu.signals.get("recovery_action", gpu.signals.get("reset_required")) == 0:
            continue
        event = Event("xid", code=code, pci=subject.record.identity.pci, count=count)
        if may_be_old and code not in (gpu.recent_xids or ()):
            if is_harmless:
                event.kind = "undated_xid"
                # The next such line in the kernel log is another Xid.
                _set_lead(fleet, subject, code, 0)
            else:
                event.text = TIME_UNKNOWN
        events.append(event)
    return events


def _has_just_started(node: Node, now: float) -> bool:
    """A Node can be created again for a machine that has run for long. Only an uptime shows that."""
    booted = node.boot_heard.started if node.boot_heard else None
    joined = node.created if node.created is None or booted is None else min(node.created, booted)
    return any(time is not None and now - time < _JUST_STARTED for time in (joined, node.rebooted))


def _is_out_for_an_event(subject: GpuSubject) -> bool:
    """After a lost database, the gauge still shows the Xid that the node's mark tells of."""
    own = (active for active in subject.node.findings.values() if active.subject is subject)
    return any(one.rule.events and one.finding.action.out and one.finding.repaired is None for one in own)


def _is_first_report(subject: GpuSubject, source: str) -> bool:
    """It reads stored fields, so a restart of the controller makes no report a first one."""
    record = subject.record
    if source in record.sources or subject.xid_source:
        return False
    # A grace period records no source. A GPU that was measured in one may have been measured by this source.
    return bool(record.sources) or not record.measured


def _is_busy_without_errors(gpu: Gpu) -> bool:
    """An exporter that has neither the uncorrected errors nor the recovery action cannot show that."""
    signals = gpu.signals
    is_shown = 0 in (signals.get("ecc_uncorrectable"), signals.get("reset_required"))
    return is_shown and _BUSY <= (signals.get("util") or 0) <= 1 and not any(map(signals.get, FAULT_SIGNALS))


def new_xids(fleet: Fleet, subject: GpuSubject, gpu: Gpu, source: str, now: float) -> dict[int, int]:
    """By code: how many Xids are new in this report of a GPU."""
    stale_after = fleet.tables[subject.scope].stale_after
    record, used = subject.record, subject.xid_source
    # Two sources lag behind each other, so switching between them would look like changes. One is used until stale.
    if used is None or (used.source != source and now - used.shown >= stale_after):
        used = subject.xid_source = XidSource(source, now)
    if used.source != source:
        return {}
    if gpu.last_xid is not None or gpu.xid_counts is not None:
        used.shown = now
    used.gauge_absent = _absent_since(used.gauge_absent, gpu.last_xid, now)
    used.counts_absent = _absent_since(used.counts_absent, gpu.xid_counts, now)

    last, counts = record.last_xid, record.xid_counts
    if gpu.last_xid is not None and (gpu.last_xid == 0 or gpu.last_xid in _CODES):
        last = gpu.last_xid
    elif _is_reset(subject, used.gauge_absent, now, stale_after):
        last = 0
    if gpu.xid_counts is not None:
        counts = _counts(gpu.xid_counts, record.xid_counts)
    elif _is_reset(subject, used.counts_absent, now, stale_after):
        counts = {}
    if last == record.last_xid and counts == record.xid_counts:
        return {}

    risen = {code: rise for code, count in counts.items() if (rise := count - record.xid_counts.get(code, 0)) > 0}
    if last and last != record.last_xid and last not in counts:
        # One change of the gauge stands for any number of logged Xids.
        risen[last] = max(1, record.log_lead.get(last, 0))
    fleet.update_counts(subject, last_xid=last, xid_counts=counts)
    new = {}
    for code, rise in risen.items():
        lead = record.log_lead.get(code, 0)
        _set_lead(fleet, subject, code, lead - rise)
        if rise > lead:
            new[code] = rise - max(lead, 0)
    return new


def _counts(reported: dict[int, float], before: Mapping[int, int]) -> dict[int, int]:
    """A value that the exporter could not read leaves its count as it was."""
    counts = {}
    for code, value in list(reported.items())[:MAX_CODES]:
        count = int(value) if 0 <= value < 2**40 and value not in BLANKS else before.get(code, 0)
        if count and code in _CODES:
            counts[code] = count
    return counts


def _absent_since(since: float | None, value: object, now: float) -> float | None:
    if value is not None:
        return None
    return now if since is None else since


def _is_reset(subject: GpuSubject, absent_since: float | None, now: float, stale_after: float) -> bool:
    """Whether a missing series means that the exporter has seen no Xid. A short gap may only be a failed read."""
    if absent_since is None:
        return False
    rebooted = subject.node.rebooted is not None and now - subject.node.rebooted < stale_after
    return rebooted or now - absent_since >= stale_after
