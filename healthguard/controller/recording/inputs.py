"""Turns what the core has just been told into lines of the recording. Without a recorder it does nothing.

Of a scheduler's word, only what has changed is recorded, and nothing of our own marks: those are a policy's results.
"""

import math
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from healthguard.controller.recording.recorder import Recorder
from healthguard.core import inputs
from healthguard.core.core import Core
from healthguard.model import recording as lines
from healthguard.model.allocations import Allocation
from healthguard.model.commands import Command
from healthguard.model.jobs import JobReport
from healthguard.model.report import Gpu, Report
from healthguard.model.samples import Samples
from healthguard.model.scheduling import NodeView


class InputRecorder:
    def __init__(self, core: Core, recorder: Recorder | None = None) -> None:
        self._core, self.recorder = core, recorder

    def tick(self, now: float) -> None:
        if self.recorder:
            self.recorder.tick(now)

    def note(self, given: inputs.Input, now: float) -> None:
        match given:
            case Report():
                self.report(given, now)
            case JobReport():
                self.job_report(given, now)
            case Samples():
                self.samples(given, now)
            case inputs.NodesListed():
                self.views(given.scheduler, given.views, given.complete and not given.unchanged, now)
            case inputs.NodeChanged():
                self.views(given.scheduler, [given.view], False, now)
            case inputs.NodeRemoved():
                self.removed(given.scheduler, given.name, now)
            case inputs.JobsListed():
                self.holdings(given.scheduler, given.by_node, given.complete, now)
            case inputs.JobsFailed():
                self.jobs_failed(given.scheduler, now)

    def report(self, report: Report, now: float) -> None:
        """A repair step's output and a process's name can hold anything, and no rule reads them."""
        if not self.recorder:
            return
        gpus = report.gpus and [_unnamed(gpu) if gpu.processes else gpu for gpu in report.gpus]
        self.recorder.add(replace(report, time=now, gpus=gpus, offers=None, outcome=None))

    def job_report(self, report: JobReport, now: float) -> None:
        if self.recorder:
            ranks = {name: {k: v for k, v in by.items() if math.isfinite(v)} for name, by in report.ranks.items()}
            self.recorder.add(lines.JobValues(now, replace(report, ranks=ranks)))

    def samples(self, samples: Samples, now: float) -> None:
        if self.recorder:
            signal, values = samples.signal, [one for one in samples.values if math.isfinite(one.value)]
            self.recorder.add(lines.Queried(now, signal.scope, signal.name, values, samples.combine, samples.source))

    def views(self, scheduler: str, views: Sequence[NodeView], complete: bool, now: float) -> None:
        if not self.recorder:
            return
        known, seen = self.recorder.standing.listed, set()
        if complete:
            for name in sorted({name for one, name in known if one == scheduler} - {view.name for view in views}):
                self.removed(scheduler, name, now)
        for view in views:
            node = self._core.node_sync.node_of(scheduler, view.name)
            if node is None or node.facts is None:
                self.removed(scheduler, view.name, now)
                continue
            listed = lines.Listed(
                now,
                scheduler,
                view.name,
                view.boot_id,
                view.booted_at,
                dict(node.facts.labels),
                tuple(node.facts.partitions),
                tuple(node.facts.features),
                tuple(node.facts.switches),
                any(one.powered_down for one in self._core.planner.views[node.key].values()),
                view.maintenance,
            )
            before = known.get((scheduler, view.name))
            if before is None or replace(before, time=now) != listed:
                self.recorder.add(listed)
            seen.add(node)
        cases = (case for case in self._core.engine.findings.changed.values() if case.finding.released == now)
        if names := {node.name for case in cases for node in case.nodes if node in seen}:
            self.recorder.add(lines.Released(now, tuple(sorted(names))))

    def removed(self, scheduler: str, name: str, now: float) -> None:
        if self.recorder and (scheduler, name) in self.recorder.standing.listed:
            self.recorder.add(lines.Unlisted(now, scheduler, name))

    def holdings(self, scheduler: str, by_node: Mapping[str, Sequence[Allocation]], complete: bool, now: float) -> None:
        if not self.recorder:
            return
        known = self.recorder.standing.held.get(scheduler)
        nodes = {name: tuple(holdings) for name, holdings in by_node.items()}
        if known is None:
            self.recorder.add(lines.Held(now, scheduler, nodes, complete))
            return
        if complete:
            nodes = dict.fromkeys(known, ()) | nodes
        if changed := {name: holdings for name, holdings in nodes.items() if holdings != known.get(name, ())}:
            self.recorder.add(lines.Held(now, scheduler, changed))

    def jobs_failed(self, scheduler: str, now: float) -> None:
        if self.recorder:
            self.recorder.add(lines.JobsUnread(now, scheduler))

    def operated(self, verb: Command, nodes: Sequence[str], seconds: float | None, now: float) -> None:
        """Holds, silences and pauses open and close no finding of a rule."""
        names = tuple(nodes)
        if self.recorder and verb is Command.RELEASE:
            self.recorder.add(lines.Released(now, names, command=True))
        elif self.recorder and verb is Command.MAINTENANCE:
            self.recorder.add(lines.Maintained(now, names, seconds or 0))


def _unnamed(gpu: Gpu) -> Gpu:
    return replace(gpu, processes=[replace(process, name=None) for process in gpu.processes or ()])
