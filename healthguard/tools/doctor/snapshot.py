"""A survey as the controller would see it. The real engine matches the names and places the jobs, in memory."""

from collections import defaultdict

from msgspec.structs import replace

from healthguard.config.settings import Config
from healthguard.core.core import Core
from healthguard.core.fleet.subjects import Node, Subject
from healthguard.core.inputs import NodesListed
from healthguard.model.report import Signals
from healthguard.model.signals import Scope
from healthguard.policy.rules import Policy
from healthguard.tools.doctor.collect import Collected, Heard

_NOW = 1e9


class FleetSnapshot:
    def __init__(self, config: Config, policy: Policy, survey: Collected) -> None:
        self.config, self.policy, self.survey = config, policy, survey
        core = Core(Policy((), registry=policy.registry), config.options(dry_run=True), _NOW)
        engine, self.fleet, self.views = core.engine, core.engine.fleet, core.planner.views
        for name, views in survey.views.items():
            core.apply(NodesListed(name, views), _NOW)
        self.heard: dict[Node, list[Heard]] = defaultdict(list)
        # Names are settled first, so that the engine can take the reports in batches: one for each node at a time.
        for one in survey.heard:
            self.heard[self.fleet.find(one.report.node) or self.fleet.add_node(one.report.node)].append(one)
        self.heard = dict(self.heard)
        for report in survey.merged:
            engine.ingest(report, _NOW)
        for turn in range(max(map(len, self.heard.values()), default=0)):
            for source, report in (heard[turn] for heard in self.heard.values() if turn < len(heard)):
                engine.ingest(replace(report, source=source, boot_id=None, uptime=None, events=[]), _NOW)
        for name, holdings in survey.holdings.items():
            engine.attribution.holdings(name, holdings, True, _NOW)
        for samples in survey.samples:
            engine.ingest_samples(samples, _NOW)
        for job_report in survey.job_reports:
            engine.ingest_job(job_report, _NOW)
        engine.advance(_NOW)
        self._signals: dict[Scope, dict[int, Signals]] = {}
        for scope, subjects in self.fleet.subjects.items():
            rows = list(subjects)
            self._signals[scope] = dict(zip(rows, self.fleet.tables[scope].standing(rows, _NOW), strict=True))
        self.with_agent = {node for node, heard in self.heard.items() if any(one.source == "agent" for one in heard)}
        self.nodes = [node for node in self.fleet.nodes.values() if self._matters(node)]
        """Without those that are powered down, and those that have only ports and that no scheduler has."""
        self.silent = [node for node in self.nodes if not any(self.signals(gpu) for gpu in node.gpus)]

    def signals(self, subject: Subject) -> Signals:
        return self._signals[subject.scope][subject.row]

    def offered(self, node: Node) -> int:
        """The GPUs that its schedulers count."""
        return max((view.gpus or 0 for view in self.views.get(node.key, {}).values()), default=0)

    def _matters(self, node: Node) -> bool:
        if node.gpus:
            return True
        views = self.views.get(node.key, {}).values()
        return not any(view.powered_down for view in views) if views else not self.config.schedulers
