"""What must hold after any failure, once it is over. Every scenario ends here."""

import time
from collections import Counter

from tests.clusters.processes import wait_for

PATIENCE = 90
OWN_PAGES = {"train-max-out", "train-store"}
"""Their keys are the same each time."""

PER_START, PER_STEP, PER_SECOND = 100, 40, 15
"""Requests to any one server, and lines of log. A slow machine only widens this; a busy loop makes hundreds."""


def check(fleet):
    """Waits for the fleet to come to rest, and fails at once on what waiting cannot mend."""
    unrest = None

    def at_rest():
        nonlocal unrest
        assert fleet.guard.process.popen.poll() is None, "the controller ended"
        assert not fleet.witness.violations, fleet.witness.violations
        unrest = _unrest(fleet)
        return unrest is None

    try:
        wait_for(at_rest, "the fleet to come to rest", PATIENCE, every=0.2)
    except AssertionError as error:
        raise AssertionError(f"{error}; last seen: {unrest}") from error
    _no_page_is_doubled(fleet)
    _nothing_is_busy(fleet)
    assert not fleet.witness.violations, fleet.witness.violations


def _unrest(fleet):
    guard, sick = fleet.guard, set(fleet.faults)
    if guard.request("GET", "/readyz")[0] != 200:
        return "the controller is not ready"
    if not fleet.report():
        return "a fault is not acknowledged"
    status = guard.status()
    if any(one["error"] for one in status["schedulers"]):
        return f"a scheduler is not read: {status['schedulers']}"
    nodes = guard.nodes()
    findings = {name: nodes[name]["findings"] for name in fleet.names}
    for name, fault in fleet.faults.items():
        _is_known_once(name, fault, findings[name])
        fleet.incidents.add(fault.incident)
    if lingering := {name: found for name, found in findings.items() if found and name not in sick}:
        return f"healthy nodes have findings: {lingering}"
    if any(one["pending"] for one in status["schedulers"] + status["notifiers"]):
        return f"work is pending: {status}"
    marks = fleet.witness.marks()
    if marks.keys() != sick or Counter(marks.values())["out"] != min(len(sick), fleet.limit):
        return f"{sorted(sick)} are sick, and the marks are {marks}"
    due, paged = {fault.incident for fault in fleet.faults.values()}, set(guard.pager.open_alerts)
    if paged - ({"train-max-out"} if len(sick) > fleet.limit else set()) != due:
        return f"the open pages are {sorted(paged)}, and not {sorted(due)}"
    return None


def _is_known_once(name, fault, findings):
    assert findings, f"the acknowledged fault of {name} is lost"
    assert [one["rule"] for one in findings] == ["fatal-xid"], f"{name} has {findings}"
    (finding,) = findings
    assert finding["count"] <= 1, f"the fault of {name} was counted twice: {finding}"
    fault.finding, fault.incident = fault.finding or finding["id"], fault.incident or finding["incident"]
    assert (finding["id"], finding["incident"]) == (fault.finding, fault.incident), f"{name} is now {finding}"


def _no_page_is_doubled(fleet):
    """A request may be repeated, as the pager drops those. Someone being woken again may not."""
    woken = Counter(page["dedup_key"] for page in fleet.guard.pager.pages if page["dedup_key"] not in OWN_PAGES)
    assert woken == dict.fromkeys(fleet.incidents, 1), f"{woken} woke someone, for the incidents {fleet.incidents}"


def _nothing_is_busy(fleet):
    logs = [path.read_text(errors="replace") for path in fleet.guard.folder.glob("run-*.log")]
    assert not any("Traceback" in log or "internal error" in log for log in logs), "see the logs"
    allowed = PER_START * len(logs) + PER_STEP * fleet.steps + PER_SECOND * (time.monotonic() - fleet.began)
    counts = {name: proxy.requests for name, proxy in fleet.proxies.items()}
    counts["log"] = sum(log.count("\n") for log in logs)
    # One transaction is several turns.
    counts["database"] = counts.get("database", 0) / 5
    assert max(counts.values()) <= allowed, f"{counts} is more than {allowed:.0f}"
