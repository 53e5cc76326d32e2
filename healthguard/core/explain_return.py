"""What will bring a node back. Commands are only ever shown, with the node's name quoted for a shell."""

import shlex
from collections.abc import Iterator

from healthguard.core.core import Core, is_slurm
from healthguard.core.explain_rules import label, span
from healthguard.core.fleet.subjects import ActiveFinding, Node
from healthguard.model.explanation import Remedy, Shown
from healthguard.model.findings import SCHEDULED_CHECK, weight
from healthguard.model.remediation import Step
from healthguard.model.scheduling import Owner


def asking_out(node: Node) -> list[ActiveFinding]:
    """The findings that want the node out; the one that matters most first."""
    cases = sorted(node.findings.values(), key=lambda case: weight(case.finding), reverse=True)
    return [one for one in cases if one.finding.action.out and not (one.finding.dry_run or one.finding.rests_until)]


def way_back(core: Core, node: Node, schedulers: list[Shown], now: float) -> Iterator[Remedy]:
    """For a node that no finding wants out, what clears its lesser findings."""
    cases = asking_out(node) or [case for case in node.findings.values() if not case.finding.dry_run]
    name, progress = shlex.quote(node.name), core.remediation.progress(node, now)
    if cases and node.record.maintenance:
        yield Remedy("Nothing clears during maintenance. To end it:", f"healthguard maintenance {name} --end")
    elif cases and node.in_maintenance:
        yield Remedy(f"Nothing clears until the end of {core.planner.halted(node)}.")
    if progress and progress.step is not Step.BACK:
        yield Remedy(
            f"Its step is '{progress.step}', for {span(now - progress.since)}. It waits for {progress.waits_for}."
        )
        if core.planner.paused and progress.step in (Step.EMPTYING, Step.REPAIRING, Step.VERIFYING):
            yield Remedy("No eviction, repair or check starts during the pause. To end it:", "healthguard unpause")
    alike: dict[tuple[str, str], list[str]] = {}
    for case in cases:
        alike.setdefault((case.rule.name, _clears(core, case, now)), []).append(label(case.subject))
    for (rule, text), subjects in alike.items():
        yield Remedy(f"{rule} on {', '.join(subjects)} {text}.")
    if asking_out(node):
        conditions = any(case.rule.when and not case.rule.events for case in cases)
        rest = span(core.options.timing.release_rest)
        caveat = f" (a condition that stays true acts again after {rest})" if conditions else ""
        yield Remedy(
            f"To have it in service as it is, with no checks{caveat}:", f"healthguard release {name} --reason WHY"
        )
    for shown in schedulers:
        if shown.stopped_by is Owner.OTHERS:
            lift = ["kubectl", "uncordon", shown.name]
            if is_slurm(shown.scheduler):
                lift = ["scontrol", "update", f"nodename={shown.name}", "state=resume"]
            text = (
                f"healthguard never lifts someone else's cordon or drain in {shown.scheduler}. Once its owner agrees:"
            )
            yield Remedy(text, shlex.join(lift))


def _clears(core: Core, case: ActiveFinding, now: float) -> str:
    finding, rule, soak = case.finding, case.rule, core.options.timing.soak or 0
    if rule.name == SCHEDULED_CHECK:
        return "clears when the checks have passed"
    if rule.clear == "manual":
        return "clears only when a person releases the node"
    if rule.clear == "repair":
        if finding.repaired is None:
            return f"needs a reboot, a GPU reset or a new GPU, and then {span(soak)} of healthy telemetry"
        if case.healthy_since is None:
            return f"is repaired; its soak of {span(soak)} starts once every GPU sends healthy telemetry"
        left = case.healthy_since + soak - now
        return f"is repaired; its soak has {span(left)} left" if left > 0 else "has soaked, and waits for its checks"
    if rule.events:
        return f"clears in {span(finding.last_seen + rule.clear - now)} if no further event comes"
    probe = core.engine.fleet.conditions[case.subject.scope].probe(rule, case.subject.row, now)
    if probe.holds is False:
        since = now if probe.false_since is None else probe.false_since
        return f"clears in {span(since + rule.clear - now)} if its condition stays false"
    state = (
        "it is still true" if probe.holds else f"that cannot be told without {', '.join(probe.lacking) or 'more data'}"
    )
    return f"clears once its condition has been false for {span(rule.clear)}; {state}"
