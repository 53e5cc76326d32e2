"""`GET /v1/usage`, the sample that is taken each minute, and the metrics, which name a limited number of teams."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from aiohttp import web
from prometheus_client.core import Metric

from healthguard.controller.controller import Controller
from healthguard.controller.http.replies import json_reply, user_errors_as
from healthguard.core.options import Mode
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.usage.accountant import Accountant
from healthguard.features.usage.buckets import Measure
from healthguard.features.usage.capacity import CapacityAlerts, UsageOptions
from healthguard.features.usage.query import team_usage
from healthguard.model.durations import read_moment
from healthguard.model.records import RecordKind


class UsageFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        options = UsageOptions.of(setup.config) if setup.config else UsageOptions()
        core_options = controller.core.options
        if core_options.planner.mode is Mode.OBSERVE:
            options = replace(options, routes={})
        capacity = CapacityAlerts(options, core_options.planner.cluster, core_options.incidents.link([]))
        records = setup.records.get(RecordKind.USAGE, {})
        self.accountant = Accountant(self.queries, options, capacity, records, controller.clock())

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/usage", self._usage)]

    def sample(self, now: float) -> None:
        pending = (job for reconciler in self.controller.job_reconcilers.values() for job in reconciler.pending)
        if changes := self.accountant.sample(pending, now):
            self.controller.committer.add(changes)

    async def _usage(self, request: web.Request) -> web.Response:
        now, query = self.controller.clock(), request.query
        with user_errors_as(web.HTTPBadRequest):
            start = read_moment("from", query.get("from", "7d"), now)
            end = read_moment("to", query.get("to", "now"), now)
            return json_reply(team_usage(self.accountant, start, end, now, query.get("team")))

    def collect(self) -> Iterator[Metric]:
        accountant, gpus = self.accountant, self.accountant.gpus
        short = {one.team: 1 for one in accountant.capacity.open.values()}
        for name, text, values in [
            ("gpus_owned", "GPUs that the configuration gives the team.", accountant.options.owned),
            ("gpus_allocated", "GPUs that its jobs hold.", gpus[Measure.ALLOCATED]),
            ("gpus_measured", "Those of them that have sm_active.", gpus[Measure.MEASURED]),
            ("gpus_effective", "The sum of their sm_active.", gpus[Measure.EFFECTIVE]),
            ("gpus_pending", "GPUs that its waiting jobs ask for.", accountant.pending),
            ("gpus_sized", "GPUs of its jobs that have an MFU.", gpus[Measure.SIZED]),
            ("gpus_useful", "The same, times each job's MFU.", gpus[Measure.USEFUL]),
            ("at_quota", "1 while it holds all that it owns, and waits for more.", short),
        ]:
            yield self.metrics.gauge(f"team_{name}", text, self._bounded(values), "team")
        for name, text, measure in [
            ("stranded", "GPU time held but idle.", Measure.STRANDED),
            ("lost", "GPU time lost to faults.", Measure.LOST),
        ]:
            seconds = {team: sums[measure] for team, sums in accountant.labelled.items()}
            yield self.metrics.counter(f"team_{name}_gpu_seconds", text, seconds, "team")

    def _bounded(self, values: Mapping[str, float]) -> dict[str, float]:
        sums = dict.fromkeys(self.accountant.labelled, 0.0)
        for team, value in values.items():
            label = self.accountant.label(team)
            sums[label] = sums.get(label, 0.0) + value
        return sums


FEATURE = UsageFeature
