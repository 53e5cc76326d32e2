"""Carries findings over a restart, a lost database, and the deletion and re-creation of a node."""

from dataclasses import replace as with_changes

from msgspec.structs import replace

from healthguard.catalogue import describe
from healthguard.core.fleet.boots import REPORTS
from healthguard.core.fleet.subjects import ActiveFinding, JobSubject, Node, Subject, nodes_of
from healthguard.core.rules.engine import RuleEngine
from healthguard.core.rules.system_rules import system_rule
from healthguard.model.directive import BY_NODE
from healthguard.model.findings import Action, Evidence, Finding, GpuIdentity
from healthguard.model.report import Event, Job, normal_pci
from healthguard.model.scheduling import Mark, MarkedFinding
from healthguard.model.signals import Scope
from healthguard.policy.rules import Rule

_FROM_MARK = " (known from the mark on the node)"


def is_rebuilt(finding: Finding) -> bool:
    return finding.summary.endswith(_FROM_MARK)


def _rule_for(engine: RuleEngine, name: str, scope: Scope, action: Action) -> Rule | None:
    rule = system_rule(name, action) or engine.rules.get(name)
    return rule if rule and (rule.scope is scope or (rule.events and scope is Scope.NODE)) else None


def _subject(engine: RuleEngine, node: Node, scope: Scope, name: str, known: Evidence, now: float) -> Subject | None:
    if scope is Scope.GPU:
        return engine.identities.named(node, known.gpu or GpuIdentity(uuid=name), now)
    if scope is Scope.JOB:
        return engine.fleet.job(next((job for job in known.jobs if job.id == name), Job(name)))
    return engine.fleet.port(node, name) if scope is Scope.PORT else node


def _enter(
    engine: RuleEngine, finding: Finding, rule: Rule, subject: Subject, nodes: list[Node], now: float
) -> ActiveFinding:
    # Entered as if the rule had covered everything, so that the review notices when it does not cover this.
    active = engine.findings.enter(finding, with_changes(rule, match=None, exclude=None), subject, nodes)
    engine.review(active, now)
    return active


def restore(engine: RuleEngine, finding: Finding, now: float) -> None:
    """A stored finding opens again as it was, unless the policy has dropped it meanwhile."""
    names = [finding.node] if finding.node else finding.nodes
    nodes = [engine.fleet.find(name) or engine.fleet.add_node(name) for name in names]
    rule = _rule_for(engine, finding.rule, finding.scope, finding.action)
    subject = rule and nodes and _subject(engine, nodes[0], finding.scope, finding.subject, finding.evidence, now)
    if rule and subject and not engine.findings.get(rule.name, subject):
        _enter(engine, finding, rule, subject, nodes, now)
    else:
        finding.cleared, finding.cleared_because = now, "its rule was removed"
        engine.findings.unsaved[finding.id] = finding


def to_mark(finding: Finding) -> MarkedFinding:
    return MarkedFinding(
        finding.rule,
        finding.scope,
        finding.subject,
        finding.severity,
        finding.action,
        finding.opened,
        boot_id=finding.boot_id,
        pci=finding.evidence.gpu.pci if finding.evidence.gpu else None,
        incident=finding.incident,
        repaired=finding.repaired is not None,
    )


def rebuild(engine: RuleEngine, node: Node, mark: Mark, now: float) -> list[ActiveFinding]:
    """Opens the findings that a mark records and the database does not. Returns all that it records."""
    cases = []
    for source, boot_id in mark.boots.items():
        node.record.boots.recall(source, boot_id)
    engine.fleet.unsaved.add(node.key)
    for marked in mark.findings:
        rule = _rule_for(engine, marked.rule, marked.scope, marked.action)
        subject = rule and _subject(engine, node, marked.scope, marked.subject, Evidence(gpu=_identity(marked)), now)
        if not rule or not subject:
            continue
        if active := engine.findings.get(rule.name, subject):
            if isinstance(subject, JobSubject):
                engine.findings.spread(active, node)
            cases.append(active)
            continue
        what = f"{rule.summary or rule.name}{_FROM_MARK}"
        finding = engine.findings.draft(rule, subject, marked.opened, what, Evidence(rule.when_text or None))
        finding.boot_id, finding.incident = marked.boot_id, marked.incident
        if isinstance(subject, JobSubject) and node.name not in finding.nodes:
            finding.nodes.append(node.name)
        finding.repaired = now if marked.repaired and rule.clear == "repair" else None
        if marked.opened > now or (rule.events and not isinstance(rule.clear, str)):
            finding.last_seen = now
        cases.append(_enter(engine, finding, rule, subject, list(dict.fromkeys([*nodes_of(subject), node])), now))
    engine.clearer.date_findings(node, now)
    return cases


def adopt(engine: RuleEngine, node: Node, mark: Mark, reason: str | None, now: float) -> list[ActiveFinding]:
    """As `rebuild`, for a mark that the node wrote itself. The drain's reason tells of the first finding."""
    # The mark may be from a boot that has yet to report, so it must not end the boot that we know, nor be ended by it.
    boot_id = mark.boots[BY_NODE]
    boots = {REPORTS: boot_id} if boot_id and REPORTS not in node.record.boots.shown else {}
    cases = rebuild(engine, node, replace(mark, boots=boots), now)
    if cases and is_rebuilt(cases[0].finding):
        lead = cases[0].finding
        lead.summary = (reason or "").partition(f" {lead.rule}: ")[2].partition(" (and ")[0] or lead.summary
    return cases


def confirm(engine: RuleEngine, node: Node) -> None:
    """A finding that was known from a mark alone takes its summary from its first event."""
    for active in node.findings.values():
        finding = active.finding
        if finding.evidence.events and is_rebuilt(finding):
            first, gpu = finding.evidence.events[0], finding.evidence.gpu
            what = describe(Event(first.kind, code=first.code, text=first.text))
            finding.summary = f"{gpu.label}: {what}" if gpu else what
            engine.findings.update(active)


def _identity(marked: MarkedFinding) -> GpuIdentity:
    if marked.subject.isdecimal() and len(marked.subject) <= 5:
        return GpuIdentity(index=int(marked.subject))
    pci = normal_pci(marked.subject)
    return GpuIdentity(uuid=None if pci else marked.subject, pci=pci or marked.pci)


def retire(engine: RuleEngine, node: Node, now: float) -> None:
    """The node has left its schedulers. Its findings close, and are put by in case it comes back unrepaired."""
    own = [active for active in node.findings.values() if active.finding.node]
    node.record.removed = now
    node.record.retired = [replace(active.finding) for active in own if active.finding.action is not Action.NONE]
    for active in own:
        engine.findings.close(active, now, "its node was removed")
    engine.fleet.wipe(node)
    engine.fleet.unsaved.add(node.key)


def revive(engine: RuleEngine, node: Node, boot_id: str | None, now: float) -> None:
    """The node is back. In the same boot, or at once, it is the same machine; else its name was used again."""
    record = node.record
    at_once = record.removed is not None and now - record.removed < engine.timing.stale_after
    retired, record.removed, record.retired = record.retired, None, []
    for finding in retired:
        if at_once or (boot_id and boot_id == finding.boot_id):
            restore(engine, finding, now)
    engine.fleet.unsaved.add(node.key)


def forget(engine: RuleEngine, node: Node, now: float) -> None:
    for active in list(node.findings.values()):
        engine.findings.close(active, now, "its node was removed")
    for gpu in list(node.gpus):
        engine.identities.remove(gpu, now)
    for port in list(node.ports.values()):
        engine.fleet.leave(port)
    engine.attribution.forget(node)
    engine.fleet.leave(node)
