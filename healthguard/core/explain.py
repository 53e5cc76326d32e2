"""Why a node is out, or why not. It changes nothing, and calls a node out only when a scheduler shows that."""

import difflib
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from healthguard.core.core import Core, is_slurm
from healthguard.core.explain_return import asking_out, way_back
from healthguard.core.explain_rules import idle_rules, span
from healthguard.core.explain_timeline import timeline
from healthguard.core.fleet.subjects import ActiveFinding, Node, facts_of
from healthguard.core.options import Mode
from healthguard.model.explanation import Cause, Explanation, Fault, IdleRule, Remedy, Restraint, Shown, Told
from healthguard.model.findings import Action, Finding, State, state_of, weight
from healthguard.model.hosts import normal, short
from healthguard.model.scheduling import Owner
from healthguard.model.text import one_line, plural

MAX_NEAREST = 3
MAX_COMPARED = 200


@dataclass(frozen=True)
class Troubles:
    """What only the controller knows: the causes for which its adapters fail."""

    schedulers: Mapping[str, str] = field(default_factory=dict)
    channels: Mapping[str, str] = field(default_factory=dict)
    store: str | None = None
    history: str | None = None


def nearest(name: str, nodes: Iterable[Node]) -> list[str]:
    """The names that may have been meant."""
    wanted, names = short(normal(name)), dict[str, list[str]]()
    for node in nodes:
        names.setdefault(short(normal(node.name)), []).append(node.name)
    return [full for one in closest(wanted, names) for full in names[one]][:MAX_NEAREST]


def closest(wanted: str, names: Iterable[str]) -> list[str]:
    wanted = wanted[:100]
    # difflib is too slow for a whole fleet, so it gets the names that share the most pairs of letters.
    pairs = {wanted[place : place + 2] for place in range(len(wanted) - 1)}
    likely = sorted(names, key=lambda other: -sum(pair in other for pair in pairs))[:MAX_COMPARED]
    return difflib.get_close_matches(wanted, likely, MAX_NEAREST)


def explain(core: Core, node: Node, cleared: Iterable[Finding], troubles: Troubles, now: float) -> Explanation:
    """`cleared` holds the node's findings from the store's history."""
    cases = sorted(node.findings.values(), key=lambda case: weight(case.finding), reverse=True)
    fresh = bool(core.engine.staleness.fresh(np.array([node.row], np.intp), now)[0])
    state = state_of((case.finding for case in cases), fresh)
    schedulers = [_shown(core, node, name, troubles) for name in sorted(node.record.schedulers)]
    restraints = [Restraint(cause, one_line(text)) for cause, text in _restraints(core, node, troubles, fresh, now)]
    idle, (moments, cut) = idle_rules(core.engine, node, now), timeline(core, node, cleared)
    return Explanation(
        node=node.name,
        cluster=core.options.planner.cluster,
        time=now,
        state=state,
        out=any(shown.closed for shown in schedulers),
        verdict=one_line(f"{node.name} {_verdict(core, node, state, schedulers, restraints, idle, now)}", 1000),
        restraints=restraints,
        faults=[_fault(core, case, now) for case in cases],
        idle_rules=idle,
        schedulers=schedulers,
        told=list(_told(core, node, troubles, now)),
        lifecycle=core.remediation.progress(node, now),
        way_back=[Remedy(one_line(one.text, 1000), one.command) for one in way_back(core, node, schedulers, now)],
        timeline=moments,
        timeline_cut=cut,
        history_error=troubles.history,
    )


def _verdict(
    core: Core,
    node: Node,
    state: State,
    schedulers: list[Shown],
    restraints: list[Restraint],
    idle: list[IdleRule],
    now: float,
) -> str:
    asking, closed = asking_out(node), [shown for shown in schedulers if shown.closed]
    blocking = [
        one for one in restraints if one.cause not in (Cause.RESTING, Cause.DRY_RUN, Cause.NO_DATA, Cause.SILENCED)
    ]
    obstacle = blocking[0].text if blocking else "The write to its scheduler is on its way."
    still_open = ", ".join(shown.scheduler for shown in schedulers if not shown.closed)
    if asking:
        more = f" (and {plural(len(asking) - 1, 'more finding')})" if len(asking) > 1 else ""
        why = f"{asking[0].finding.summary}{more}."
        if not closed:
            return f"should be out, but is NOT: {why} {obstacle}"
        if still_open:
            return f"is only PARTLY out, not in {still_open}: {why} {obstacle}"
        return f"is OUT of service: {why}"
    if others := [shown for shown in closed if shown.stopped_by is Owner.OTHERS]:
        return f"is OUT, but not by healthguard. In {others[0].scheduler} it is {others[0].text}."
    if closed:
        return f"is still OUT, though no finding asks for that. {obstacle}"
    serving = "is in service" if any(shown.closed is False for shown in schedulers) else "is not kept out"
    if node.findings:
        lead = max((case.finding for case in node.findings.values()), key=weight)
        why = "That is not enough to take it out."
        if lead.dry_run or lead.rests_until:
            why = "Its rule is a dry run." if lead.dry_run else "A person released it."
        return f"{serving}, with {plural(len(node.findings), 'finding')}: {lead.summary}. {why}"
    if waiting := [rule for rule in idle if rule.due is not None]:
        first = min(waiting, key=lambda rule: rule.due or 0)
        return f"{serving}, but {first.rule} opens in {span((first.due or 0) - now)} if nothing changes."
    if node.in_maintenance:
        return f"{serving}. It is in maintenance, so nothing is judged."
    return (
        f"{serving}, but its health is unknown: no fresh data."
        if state is State.UNKNOWN
        else f"{serving}, and no rule has a finding."
    )


def _restraints(core: Core, node: Node, troubles: Troubles, fresh: bool, now: float) -> Iterator[tuple[Cause, str]]:
    """Those that no other could make up for come first."""
    planner, record = core.planner, node.record
    if not planner.options.schedulers:
        yield Cause.UNMATCHED, "No scheduler is configured, so nothing is taken out."
    elif not planner.is_managed(node.key):
        near = nearest(node.name, (core.engine.fleet.nodes[key] for key in sorted(planner.managed)))
        hint = f" Nearest: {', '.join(near)}." if near else ""
        yield Cause.UNMATCHED, f"No scheduler has a managed node of this name.{hint}"
    if (mode := planner.options.mode) is not Mode.ENFORCE:
        told = ", and nobody is told" if mode is Mode.OBSERVE else ""
        yield Cause.MODE, f"In mode {mode} nothing is written to a scheduler{told}."
    elif planner.passive(node):
        yield Cause.ENFORCE_ON, "It is outside enforce_on, so people are told and nothing is written."
    if spell := record.maintenance or next(iter(record.scheduler_maintenance.values()), None):
        left = f" for another {span(spell.until - now)}" if spell.until else ""
        yield Cause.MAINTENANCE, f"It is in maintenance{left} ({spell.by}): nothing opens, clears or changes."
    if pause := core.commands.pause:
        yield Cause.PAUSED, f"healthguard is paused ({pause.by}), and takes nothing out until `healthguard unpause`."
    if awaited := planner.awaited(node.key):
        yield Cause.LIMIT, f"Until {awaited} can be read, it is not known how many nodes are out, so no more go."
    if troubles.store:
        yield Cause.STORE, f"The store fails, so nothing is acted on: {troubles.store}"
    if (plan := planner.plans.get(node.key)) and plan.over_limit:
        full = planner.groups.full(node.key)
        limit = f"The limit for {full} is reached"
        if not full:
            limit = f"The fleet's limit is reached ({len(planner.out)} out, max_out is {planner.limit})"
        yield Cause.LIMIT, f"{limit}. It goes out when a place is free."
    for scheduler in record.schedulers:
        if cause := planner.write_status.stuck.get((scheduler, node.key)):
            yield Cause.STUCK, f"The write to {scheduler} keeps failing, and is being retried: {cause}"
    findings = [case.finding for case in node.findings.values()]
    for rule, until in {one.rule: one.rests_until for one in findings if one.rests_until}.items():
        yield Cause.RESTING, f"A person released it, so {rule} rests for another {span(until - now)}."
    for rule in dict.fromkeys(one.rule for one in findings if one.dry_run):
        yield Cause.DRY_RUN, f"{rule} is a dry run: it changes nothing and tells nobody."
    if not fresh:
        last = f"Its last report came {span(now - node.reported)} ago" if node.reported else "No report has come"
        yield Cause.NO_DATA, f"{last}. Without fresh readings, no condition opens or clears."
    if spell := record.silence:
        left = f" for another {span(spell.until - now)}" if spell.until else ""
        yield Cause.SILENCED, f"It is silenced{left} ({spell.by}): nobody is told, and healthguard still acts."


def _fault(core: Core, case: ActiveFinding, now: float) -> Fault:
    if not case.rule.when or case.subject.scope is not case.rule.scope:
        return Fault(finding=case.finding)
    probe = core.engine.fleet.conditions[case.rule.scope].probe(case.rule, case.subject.row, now)
    return Fault(finding=case.finding, values_now=probe.values, holds=probe.holds)


def _shown(core: Core, node: Node, scheduler: str, troubles: Troubles) -> Shown:
    view, unread = core.planner.views.get(node.key, {}).get(scheduler), troubles.schedulers.get(scheduler)
    stuck = core.planner.write_status.stuck.get((scheduler, node.key))
    if view is None:
        text = one_line(f"unknown, as it has not been read{f': {unread}' if unread else ''}")
        return Shown(scheduler=scheduler, name=node.record.schedulers[scheduler], closed=None, stuck=stuck, text=text)
    stopped = "drained" if is_slurm(scheduler) else "cordoned"
    if view.stopped_by is Owner.OTHERS:
        ours = f" ({view.reason})" if view.reason and (is_slurm(scheduler) or not view.marked) else ""
        words = [f"{stopped} by someone else{ours}", *(["it bears our marks too"] if view.action.out else [])]
    elif view.stopped_by is Owner.US or view.action.out:
        words = [f"{stopped if view.stopped_by is Owner.US else 'tainted'} by healthguard"]
    else:
        words = ["takes new work" + (", as the last choice" if view.action is Action.AVOID else "")]
    words += ["powered down"] if view.powered_down else []
    words += [f"our write is stuck: {stuck}"] if stuck else []
    words += [f"this may be out of date, as it cannot be read: {unread}"] if unread else []
    return Shown(
        scheduler=scheduler,
        name=view.name,
        closed=view.action.out or view.stopped_by is not Owner.NOBODY,
        action=view.action,
        stopped_by=view.stopped_by,
        reason=view.reason,
        stuck=stuck,
        text=one_line("; ".join(words), 1000),
    )


def _told(core: Core, node: Node, troubles: Troubles, now: float) -> Iterator[Told]:
    for incident in sorted(core.incidents.incidents.values(), key=lambda incident: incident.opened):
        nodes = {name for member in incident.members.values() for name in member.nodes}
        if node.name in nodes:
            # A narrow route hears only of its own part of an incident.
            channels = sorted(
                name for name, one in incident.told.items() if not one.part or node.name in one.part.nodes
            )
            routed = {
                channel
                for case in node.findings.values()
                if case.finding.incident == incident.key
                for channel in core.incidents.routes_for(case.finding, facts_of(case.subject))
            }
            yield Told(
                incident=incident.key,
                severity=incident.severity,
                opened=incident.opened,
                channels=channels,
                troubles={name: one_line(troubles.channels[name]) for name in channels if name in troubles.channels},
                outside_hours=sorted(
                    name for name in routed - {*channels} if not core.incidents.routes[name].is_open(now)
                ),
                other_nodes=len(nodes) - 1,
            )
