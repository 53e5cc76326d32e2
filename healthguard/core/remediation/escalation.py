"""Which repair to try next."""

from collections.abc import Collection
from typing import NamedTuple

from healthguard.catalogue import first_repair
from healthguard.core.fleet.subjects import ActiveFinding, GpuSlot, Node
from healthguard.model.events import FirstRepair
from healthguard.model.findings import weight
from healthguard.model.remediation import Remediation, Step
from healthguard.model.repairs import RESET, Purpose
from healthguard.model.report import Event


class RepairStep(NamedTuple):
    name: str
    gpus: tuple[str, ...]


def next_rung(
    node: Node,
    opted: list[ActiveFinding],
    remediation: Remediation,
    available: Collection[str],
    driver_asks_reboot: bool,
) -> RepairStep | None:
    """The first step of the weightiest finding's ladder that can help, can be run, and has not been tried."""
    ladder = max(opted, key=lambda active: weight(active.finding)).rule.repair
    gpus = tuple(sorted({active.subject.name for active in opted if isinstance(active.subject, GpuSlot)}))
    tried = {attempt.name for attempt in remediation.attempts if attempt.purpose is Purpose.REPAIR}
    if remediation.skip_through in ladder[:-1]:
        tried.add(remediation.skip_through)
    start = max((ladder.index(name) + 1 for name in tried if name in ladder), default=0)
    whole_node = any(not isinstance(active.subject, GpuSlot) for active in opted)
    reset_helps = not (whole_node or driver_asks_reboot or any(map(_needs_reboot, node.findings.values())))
    for name in ladder[start:]:
        # With nothing above it, a reset is worth a try even where it should not help.
        if name in available and (name != RESET or reset_helps or (gpus and name == ladder[-1])):
            return RepairStep(name, gpus)
    return None


def _needs_reboot(active: ActiveFinding) -> bool:
    finding = active.finding
    events = (Event(tally.kind, code=tally.code, text=tally.text) for tally in finding.evidence.events)
    return (
        finding.repaired is None
        and not finding.dry_run
        and any(first_repair(one) is FirstRepair.REBOOT for one in events)
    )


def nothing_left(remediation: Remediation, scheduled: bool) -> str:
    """Why a person is needed."""
    if remediation.attempts:
        last = remediation.attempts[-1]
        outcome = f"failed ({last.note})" if last.ok is False else "did not cure it"
        cause = f"the {last.purpose} '{last.name}' {outcome}, and no repair is left to try"
    elif remediation.step is Step.VERIFYING:
        cause = "its repair did not hold"
    elif remediation.forgotten:
        cause = "the record of what was tried is lost, so no repair is repeated"
    elif not scheduled:
        cause = "no scheduler can show that it is empty"
    else:
        cause = "its agent offers no step of the ladder that can help"
    return f"it needs a person: {cause}"
