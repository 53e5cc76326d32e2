"""Reads the exporters' metrics from a Prometheus, or from anything else that serves its query API.

One query covers the fleet. It is a range selector, because an instant query gives old samples the present time.
A node is reported once for each scrape of it that is seen, and never from samples older than `stale_after`.
The site's own `queries` are instant queries, and each runs in a task of its own.
"""

import asyncio
import time
import zlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping
from functools import partial
from typing import Annotated, Literal, Self, TypeVar

import msgspec
import structlog
from pydantic import AfterValidator, Field, model_validator
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exporter_gpus import host_report
from healthguard.adapters.formats.exporter_labels import NODE_LABELS
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.base import Period, Sink, Source, SourceSettings
from healthguard.adapters.sources.http import (
    FetchError,
    HttpSettings,
    ServerUrl,
    SourceClient,
    TargetHealth,
    TransientFetchError,
)
from healthguard.adapters.sources.prometheus_api import (
    BAD_SERIES,
    decode_series,
    endpoint,
    one_of,
    own_pods_query,
    parse_reply,
    pod_of,
    selector_of,
)
from healthguard.adapters.sources.prometheus_scrapes import PortScrapes, Scrapes
from healthguard.adapters.sources.queries import LabelName, QueryError, QueryResult, QuerySettings
from healthguard.adapters.sources.scrape_interval import measure_scrape_intervals
from healthguard.model.errors import UserError
from healthguard.model.signals import Registry
from healthguard.model.text import format_duration, one_line
from healthguard.yamlconf.fields import Duration

log = structlog.get_logger()

T = TypeVar("T")

MAX_BYTES = 512 << 20
_ATTEMPTS = 3
_SERIES_AT_ONCE = 500
_NODES_AT_ONCE = 10


def _url(text: str) -> str:
    ServerUrl.parse(text)
    return text


class PrometheusSettings(HttpSettings):
    """A Prometheus that already scrapes the exporters."""

    NAMING_ADVICE = "set NODE_NAME in the exporter's environment, or `node_label` to a label that holds the node's name"

    type: Literal["prometheus"]
    url: Annotated[str, AfterValidator(_url)] = Field(repr=False)
    """The server's address, without `/api/v1`."""
    selector: dict[LabelName, Annotated[str, Field(coerce_numbers_to_str=True)]] = {}
    """Only series with exactly these label values are read."""
    node_from: Literal["label", "target"] = "label"
    """What names the node: the exporter's host name label where it has one, or always the target's labels."""
    node_label: LabelName | None = None
    """The one label that names the node. It overrides `node_from`."""
    amd_prefix: str = Field(default="amd_", pattern=r"^\w*$")
    """The prefix of AMD's metric names. Names without one are read too."""
    ports: bool = True
    """Whether to read node_exporter's InfiniBand and RoCE series too."""
    delay: Duration = 0.0
    """Ignores samples younger than this. For stores that receive a scrape in pieces, by remote write."""
    timeout: Period = 30.0
    """How long one query may take."""
    queries: list[QuerySettings] = []
    """Signals from the site's own PromQL."""
    exporters: bool = True
    """Whether to read the exporters' series. Without them, the source has only its `queries`."""

    @model_validator(mode="after")
    def _reads_something(self) -> Self:
        if not self.exporters and not self.queries:
            raise ValueError("with 'exporters: false' and no 'queries', this source would read nothing")
        return self

    @property
    def node_labels(self) -> tuple[str, ...] | None:
        """The labels that name the node. None for the usual ones."""
        if self.node_label:
            return (self.node_label,)
        return NODE_LABELS if self.node_from == "target" else None

    @classmethod
    def among(cls, sources: Iterable[SourceSettings]) -> list[Self]:
        """The sources whose history can be read."""
        return [source for source in sources if isinstance(source, cls)]

    @property
    def target_count(self) -> int:
        return self.exporters + len(self.queries)

    @property
    def lag(self) -> float:
        return self.delay

    def bind_signals(self, registry: Registry) -> Iterable[tuple[tuple[str | int, ...], ValueError]]:
        for number, query in enumerate(self.queries):
            try:
                query.bind(registry)
            except QueryError as error:
                yield ("queries", number, error.key), error

    async def scrape_intervals(self) -> dict[str, float]:
        if not self.exporters:
            return {}
        async with SourceClient(self, MAX_BYTES, 0, {"Accept": "application/json"}) as client:
            return await measure_scrape_intervals(client, self.url, self.timeout, self.selector, self.amd_prefix)

    def build(self, interval: float, stale_after: float, extra: Mapping[str, str]) -> Source:
        if self.delay >= stale_after:
            raise UserError("a Prometheus source's `delay` must be shorter than `stale_after`")
        return PrometheusSource(self, self.interval or interval, stale_after, MetricTable(extra))


async def _in_batches(items: Iterable[T], at_once: int) -> AsyncIterator[list[T]]:
    """Gives the items in small batches, and lets the event loop run between them."""
    items = list(items)
    for start in range(0, len(items), at_once):
        yield items[start : start + at_once]
        await asyncio.sleep(0)


class PrometheusSource:
    def __init__(self, settings: PrometheusSettings, interval: float, stale_after: float, table: MetricTable) -> None:
        self._interval = interval
        self._stale_after = stale_after
        self._settings = settings
        self._table = table
        self._client = SourceClient(settings, MAX_BYTES, 2 * interval, {"Accept": "application/json"})
        self._address = endpoint(settings.url, "query")
        self._server = self._address.name
        self._name = self._server + selector_of(settings.selector)
        self._epoch = time.time() - time.monotonic()
        self._range = f"[{max(1, round((stale_after - settings.delay) * 1000))}ms]"
        if settings.delay:
            self._range += f" offset {max(1, round(settings.delay * 1000))}ms"
        self._port_metrics = node_exporter.METRICS if settings.ports else frozenset()
        names = "__name__=~" + one_of(self._port_metrics.union(table.names(("", settings.amd_prefix))))
        self._query = selector_of(settings.selector, names) + self._range
        self._node_labels = settings.node_labels
        self._delivered: dict[str, float] = {}
        self._ports_delivered: dict[str, float] = {}
        self._had_gpus = False
        self._warnings: list[str] = []

    async def run(self, sink: Sink) -> None:
        async with self._client, asyncio.TaskGroup() as group:
            if self._settings.exporters:
                group.create_task(self._repeat(TargetHealth(sink, self._name), partial(self._poll, sink)))
            for query in self._settings.queries:
                name = f"{self._server} {query.signal} = {one_line(query.query, 200)}"
                group.create_task(self._repeat(TargetHealth(sink, name), partial(self._poll_query, sink, query)))

    async def _repeat(self, health: TargetHealth, poll: Callable[[], Awaitable[None]]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            next_turn = loop.time() + self._interval
            try:
                await poll()
            except FetchError as error:
                health.set(str(error))
            except Exception as error:
                health.crashed(error)
            else:
                health.set(None)
            await asyncio.sleep(next_turn - loop.time())

    async def _poll_query(self, sink: Sink, query: QuerySettings) -> None:
        source = f"query {zlib.crc32(ascii((self._server, query.query)).encode())} "
        result = QueryResult(query, source, self._settings.node_label)
        # Servers that do not know `lookback_delta` ignore it, and use their own setting.
        form = {"lookback_delta": f"{round(self._stale_after * 1000)}ms"}
        if self._settings.delay:
            form["time"] = f"{time.time() - self._settings.delay:.3f}"
        found = await self._query_with_retries(query.query, query.timeout, form)
        try:
            async for batch in _in_batches(found, _SERIES_AT_ONCE):
                for series in map(decode_series, batch):
                    if series.values:
                        raise FetchError("the query gives a range of samples; wrap it, as in last_over_time(...)")
                    if series.value:
                        result.add(series.metric, float(series.value[1]))
        except ValueError:
            raise FetchError(BAD_SERIES) from None
        if result.error:
            raise FetchError(result.error)
        if result.samples.values:
            sink.samples(result.samples)
        async for reports in _in_batches(result.job_reports(), _SERIES_AT_ONCE):
            for report in reports:
                sink.job_report(report)

    async def _poll(self, sink: Sink) -> None:
        scrapes = Scrapes(self._table, self._node_labels)
        ports = PortScrapes(self._node_labels)
        try:
            async for batch in _in_batches(await self._query_with_retries(self._query), _SERIES_AT_ONCE):
                for series in map(decode_series, batch):
                    into = ports if series.metric.get("__name__") in self._port_metrics else scrapes
                    into.add(series.metric, [series.value] if series.value else series.values)
            own_pods = await self._own_pods(scrapes.jobs_with_pods)
        except ValueError:
            raise FetchError(BAD_SERIES) from None
        # If only this machine's clock is set forward, that must not make every sample stale.
        oldest = min(time.time(), self._epoch + time.monotonic()) - self._stale_after
        self._delivered = {node: newest for node, newest in self._delivered.items() if newest > oldest}
        async for nodes in _in_batches(scrapes.nodes, _NODES_AT_ONCE):
            for node in nodes:
                latest = scrapes.latest(node)
                newest = max(one.time for one in latest)
                if newest > self._delivered.get(node, oldest):
                    report = host_report(node, latest, self._table, "prometheus", own_pods=own_pods)
                    report.time = self._delivered[node] = newest
                    sink.report(report)
        await self._deliver_ports(ports, sink, oldest)
        self._had_gpus |= bool(scrapes.nodes)
        if scrapes.unnamed and not scrapes.nodes:
            raise FetchError("no GPU series has a label that names its node; see `node_label`")
        needs_no_gpus = (self._ports_delivered or self._settings.queries) and not self._had_gpus
        if not needs_no_gpus and not any(node in self._delivered for node in scrapes.nodes):
            advice = "is either clock wrong?" if scrapes.nodes else "check `selector` and Prometheus's targets"
            raise FetchError(f"no GPU samples from the last {format_duration(self._stale_after)}; {advice}")

    async def _deliver_ports(self, ports: PortScrapes, sink: Sink, oldest: float) -> None:
        delivered = self._ports_delivered = {node: at for node, at in self._ports_delivered.items() if at > oldest}
        for count, report in enumerate(ports.reports(), 1):
            if report.time and report.time > delivered.get(report.node, oldest):
                delivered[report.node] = report.time
                sink.report(report)
            if count % _NODES_AT_ONCE == 0:
                await asyncio.sleep(0)

    async def _own_pods(self, jobs: set[str]) -> set[str]:
        if not jobs:
            return set()
        found = await self._query_with_retries(own_pods_query(jobs, self._range))
        return {pod_of(decode_series(raw).metric) for raw in found}

    async def _query_with_retries(
        self, query: str, timeout: float | None = None, more: Mapping[str, str] = {}
    ) -> list[msgspec.Raw]:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TransientFetchError),
            stop=stop_after_attempt(_ATTEMPTS),
            wait=wait_random_exponential(multiplier=0.5, max=self._interval),
            reraise=True,
        )
        return await retrying(self._query_once, query, timeout or self._settings.timeout, more)

    async def _query_once(self, query: str, timeout: float, more: Mapping[str, str]) -> list[msgspec.Raw]:
        """Returns the series of the reply, not yet decoded."""
        form = {"query": query, "timeout": f"{timeout:.3f}", **more}
        reply = await self._client.fetch(self._address, timeout, form)
        answer = parse_reply(reply, self._client, self._address)
        if query == self._query and (warnings := answer.warnings or []) != self._warnings:
            self._warnings = warnings
            for warning in warnings[:5]:
                log.warning("Prometheus warns", target=self._name, warning=self._client.redact(warning, self._address))
        return answer.series
