"""`GET /v1/usage`, and the teams' metrics, which name a bounded number of teams."""

from collections.abc import Callable, Iterator, Mapping

from aiohttp import web
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from healthguard.controller.controller import Controller
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.controller.http.replies import json_reply, refusal
from healthguard.core.accounting.buckets import Sum
from healthguard.core.accounting.statement import statement
from healthguard.core.core import Core
from healthguard.model.errors import UserError
from healthguard.model.usage import DEFAULT_FROM, read_moment

_LABELS = ["cluster", "team"]


def usage_route(controller: Controller, admit: Callable[..., Principal | None]) -> web.RouteDef:
    async def usage(request: web.Request) -> web.Response:
        admit(request, Role.OPERATOR, Role.VIEWER)
        now, query = controller.clock(), request.query
        try:
            start = read_moment("from", query.get("from", DEFAULT_FROM), now)
            end = read_moment("to", query.get("to", "now"), now)
            return json_reply(statement(controller.core.accountant, start, end, now, query.get("team")))
        except UserError as error:
            raise refusal(web.HTTPBadRequest, str(error)) from None

    return web.get("/v1/usage", usage)


class TeamMetrics(Collector):
    def __init__(self, core: Core) -> None:
        self._accountant, self._cluster = core.accountant, core.options.planner.cluster

    def collect(self) -> Iterator[Metric]:
        accountant, gpus = self._accountant, self._accountant.gpus
        short = {one.team: 1 for one in accountant.capacity.open.values()}
        for name, text, values in [
            ("gpus_owned", "GPUs that the configuration gives the team.", accountant.options.owned),
            ("gpus_allocated", "GPUs that its jobs hold.", gpus[Sum.ALLOCATED]),
            ("gpus_measured", "Those of them that have sm_active.", gpus[Sum.MEASURED]),
            ("gpus_effective", "The sum of their sm_active.", gpus[Sum.EFFECTIVE]),
            ("gpus_pending", "GPUs that its waiting jobs ask for.", accountant.pending),
            ("gpus_sized", "GPUs of its jobs that have an MFU.", gpus[Sum.SIZED]),
            ("gpus_useful", "The same, times each job's MFU.", gpus[Sum.USEFUL]),
            ("at_quota", "1 while it holds all that it owns, and waits for more.", short),
        ]:
            gauge = GaugeMetricFamily(f"healthguard_team_{name}", text, labels=_LABELS)
            for team, value in self._bounded(values).items():
                gauge.add_metric([self._cluster, team], value)
            yield gauge
        for what, text in [(Sum.STRANDED, "GPU time held but idle."), (Sum.LOST, "GPU time lost to faults.")]:
            counter = CounterMetricFamily(f"healthguard_team_{what.name.lower()}_gpu_seconds", text, labels=_LABELS)
            for team, sums in accountant.labelled.items():
                counter.add_metric([self._cluster, team], sums[what])
            yield counter

    def _bounded(self, values: Mapping[str, float]) -> dict[str, float]:
        sums = dict.fromkeys(self._accountant.labelled, 0.0)
        for team, value in values.items():
            label = self._accountant.label(team)
            sums[label] = sums.get(label, 0.0) + value
        return sums
