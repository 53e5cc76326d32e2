"""For each rule, how many of its subjects have its signals, and the fixes for those that do not."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from msgspec.structs import replace

from healthguard.core.fleet.subjects import GpuSubject, Node, Subject, facts_of, gpus_of, jobs_of, nodes_of
from healthguard.model.checkup import Coverage, DoctorProblem, Level
from healthguard.model.signals import Scope, Signal
from healthguard.policy.expressions import Condition, Logic, Not, Quantifier, inputs
from healthguard.policy.rules import Rule
from healthguard.tools.doctor import remedies
from healthguard.tools.doctor.remedies import NO_TELEMETRY, XIDS, Remedy
from healthguard.tools.doctor.snapshot import FleetSnapshot

READINGS = {"pcie_narrow": "pcie_width", "nvlinks_down": "nvlinks_up", "down": "up", "slow": "speed"}
"""What a derived signal is worked out from."""
_ALWAYS = ("missing", "silent", "gpus", "nodes", "age")

Lacks = dict[str, Remedy]


def _can_be(truth: bool, condition: Condition, lacking: Collection[str]) -> bool:
    """Whether the condition can come out as `truth` while these signals are unknown."""
    if isinstance(condition, Not):
        return _can_be(not truth, condition.operand, lacking)
    if isinstance(condition, Quantifier):
        return _can_be(truth, condition.condition, lacking)
    if isinstance(condition, Logic):
        sides = (_can_be(truth, side, lacking) for side in (condition.left, condition.right))
        return all(sides) if (condition.operator == "and") == truth else any(sides)
    return not any(READINGS.get(one.signal.name, one.signal.name) in lacking for one in inputs(condition))


@dataclass
class _Gap:
    """All that one fix would mend."""

    items: dict[str, None] = field(default_factory=dict)
    signals: dict[str, None] = field(default_factory=dict)
    rules: dict[str, None] = field(default_factory=dict)
    nodes: set[str] = field(default_factory=set)


class _Coverer:
    def __init__(self, picture: FleetSnapshot) -> None:
        self._picture = picture
        self._silent = set(picture.silent) - picture.with_agent
        self._has_job_hooks = any(one.capabilities.has_job_hooks for one in picture.config.schedulers.values())
        self._remedies: dict[tuple[str, Scope, int], Remedy | None] = {}
        self._xids = {node: self._xid_feed(node) for node in picture.nodes}
        self.gaps: dict[tuple[Level, str], _Gap] = {}

    def _xid_feed(self, node: Node) -> tuple[bool, bool]:
        """Whether every Xid is seen, and whether there is a gauge."""
        gpus = [gpu for one in self._picture.heard.get(node, ()) for gpu in one.report.gpus or ()]
        every = node in self._picture.with_agent or any(gpu.xid_counts is not None for gpu in gpus)
        return every, any(gpu.last_xid is not None for gpu in gpus)

    def _subjects(self, scope: Scope) -> Iterable[Subject]:
        if scope is Scope.NODE:
            return self._picture.nodes
        return self._picture.fleet.subjects[scope].values()

    def _holders(self, scope: Scope, subject: Subject) -> Iterable[Subject]:
        """Those whose signals of this scope a rule reads when it judges the subject."""
        if scope is subject.scope:
            return (subject,)
        if scope is Scope.JOB:
            return [self._picture.fleet.jobs[job.id] for job in jobs_of(subject)]
        return gpus_of(subject) if scope is Scope.GPU else nodes_of(subject)

    def _remedy(self, signal: Signal, holder: Subject) -> Remedy | None:
        picture, key = self._picture, (signal.name, holder.scope, holder.row)
        if signal.name in picture.signals(holder):
            return None
        if key not in self._remedies:
            if isinstance(holder, GpuSubject) and signal.name == "left_behind" and holder.node in picture.with_agent:
                self._remedies[key] = None
            elif isinstance(holder, GpuSubject | Node) and holder.node in self._silent:
                self._remedies[key] = NO_TELEMETRY
            else:
                self._remedies[key] = remedies.for_signal(picture, signal, holder)
        return self._remedies[key]

    def _lacks(self, rule: Rule, signals: list[Signal], subject: Subject) -> Lacks:
        lacks: Lacks = {}
        for signal in signals:
            for holder in self._holders(signal.scope, subject):
                if remedy := self._remedy(signal, holder):
                    lacks[signal.name] = remedy
                    break
        for gpu in gpus_of(subject) if rule.events else ():
            every, gauge = self._xids[gpu.node]
            if not every:
                lacks[XIDS] = remedies.for_xids(self._picture, gpu, gauge)
                break
        return lacks

    def _applies(self, rule: Rule, names: set[str], subject: Subject) -> bool:
        """A rule on one vendor's verdict, or on Slurm's epilog alone, has nothing to do elsewhere."""
        if names == {"vendor_unhealthy"}:
            amd = isinstance(subject, GpuSubject) and remedies.is_amd(self._picture, subject)
            return amd and rule.covers(facts_of(subject))
        if names == {"left_behind"} and not self._has_job_hooks:
            return False
        return not (rule.match or rule.exclude) or rule.covers(facts_of(subject))

    def cover(self, rule: Rule) -> Coverage:
        read = dict.fromkeys(one.signal for one in (inputs(rule.when) if rule.when else ()))
        signals = [replace(one, name=READINGS.get(one.name, one.name)) for one in read if one.name not in _ALWAYS]
        names, counts = {signal.name for signal in signals}, Counter[str]()
        found: dict[tuple[str, Remedy], set[str]] = {}
        for subject in self._subjects(rule.scope):
            if not self._applies(rule, names, subject):
                continue
            lacks = self._lacks(rule, signals, subject)
            downtime = XIDS in lacks and lacks[XIDS].severity is not Level.NOTE
            fires = not lacks or (not downtime and (rule.when is None or _can_be(True, rule.when, lacks)))
            counts["blind" if not fires else "partly" if lacks else "covered"] += 1
            for lack in lacks.items():
                found.setdefault(lack, set()).update(node.name for node in nodes_of(subject))
        for node in self._picture.silent if rule.scope is Scope.GPU else ():
            if not node.gpus and self._picture.offered(node) and self._applies(rule, names, node):
                counts["blind"] += self._picture.offered(node)
                found.setdefault(("telemetry", NO_TELEMETRY), set()).add(node.name)
        own: dict[str, dict[str, None]] = {}
        for (name, remedy), nodes in found.items():
            own.setdefault(remedy.fix, {}).update(dict.fromkeys(remedy.items))
            if remedy is not NO_TELEMETRY:
                self._note(rule, name, remedy, nodes)
        total, fixes = counts.total(), [fix.format(", ".join(items)) for fix, items in own.items()]
        share, missing = counts["covered"] / total if total else None, sorted({name for name, _ in found})
        return Coverage(rule.name, rule.scope, total, counts["covered"], counts["partly"], share, missing, fixes)

    def _note(self, rule: Rule, name: str, remedy: Remedy, nodes: set[str]) -> None:
        gap = self.gaps.setdefault((remedy.severity, remedy.fix), _Gap())
        gap.items.update(dict.fromkeys(remedy.items))
        gap.signals[name] = gap.rules[rule.name] = None
        gap.nodes |= nodes


def cover_rules(picture: FleetSnapshot) -> tuple[list[Coverage], list[DoctorProblem]]:
    coverer = _Coverer(picture)
    coverage = [coverer.cover(rule) for rule in picture.policy.rules]
    troubles = [
        DoctorProblem(
            severity,
            "rules.signals",
            f"no data for {', '.join(gap.signals)}",
            fix.format(", ".join(gap.items)),
            tuple(sorted(gap.nodes)),
            tuple(gap.rules),
        )
        for (severity, fix), gap in coverer.gaps.items()
    ]
    hints = {
        Scope.PORT: "on InfiniBand or RoCE, run the agent or add node_exporter as a source",
        Scope.JOB: "run doctor again while jobs hold GPUs",
    }
    for scope, hint in hints.items():
        rules = tuple(rule.name for rule in picture.policy.rules if rule.scope is scope)
        if rules and picture.survey.heard and not picture.fleet.subjects[scope]:
            troubles.append(DoctorProblem(Level.NOTE, "rules.subjects", f"no {scope} was seen", hint, rules=rules))
    narrowed = {rule.name for rule in picture.policy.rules if rule.match and picture.fleet.subjects[rule.scope]}
    if idle := tuple(one.rule for one in coverage if not one.total and one.rule in narrowed):
        summary, fix = "`match` leaves nothing to judge", "check the names, models and labels in it"
        troubles.append(DoctorProblem(Level.WARNING, "rules.match", summary, fix, rules=idle))
    return coverage, troubles
