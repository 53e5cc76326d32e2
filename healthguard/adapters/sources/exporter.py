"""Scrapes dcgm-exporter, AMD's exporter or node_exporter on every node.

Each target has its own task, and the scrapes are spread over the interval. Fast targets and slow targets have separate
limits on concurrent requests, so hung exporters cannot use up the requests that healthy ones need. A failed scrape is
not retried before its next turn.
"""

import asyncio
import math
import re
import resource
from collections import Counter
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exporters import ScrapeReader
from healthguard.adapters.http import HttpReply
from healthguard.adapters.sources.base import Sink, Source
from healthguard.adapters.sources.http import (
    FetchError,
    FetchTimeout,
    HttpSettings,
    ServerUrl,
    SourceClient,
    TargetHealth,
    describe_status,
)
from healthguard.model import hosts
from healthguard.model.errors import InputError

MAX_BYTES = 16 << 20
FAST_TIMEOUT = 2.0
"""A target that takes more seconds than this is scraped again as a slow one."""

HEADERS = {"Accept": "text/plain;version=0.0.4,*/*;q=0.1", "Accept-Encoding": "identity"}
_TARGET = re.compile(
    r"(?P<start>https?://(?:[^/?#]*@)?)"
    r"(?:(?P<ipv6>\[[0-9a-f]*:[0-9a-f:.]*\])|(?P<hosts>[^/?#:]+))"
    r"(?::(?P<ports>\d+|\[[\d,\- ]+\]))?"
    r"(?P<end>[/?].*)?",
    re.IGNORECASE,
)


def expand_target(target: str) -> list[ServerUrl]:
    """Expands a target such as `http://gpu[01-08]:[9400-9401]/metrics` to its URLs. Raises ValueError."""
    found = _TARGET.fullmatch(target.strip())
    if not found:
        raise ValueError("a target must be a URL such as http://gpu[001-128]:9400/metrics")
    names = [found["ipv6"]] if found["ipv6"] else hosts.expand(found["hosts"])
    ports = [":" + port[1:] for port in hosts.expand("p" + found["ports"])] if found["ports"] else [""]
    if len(names) * len(ports) > hosts.MAX_HOSTS:
        raise ValueError(f"a target may stand for at most {hosts.MAX_HOSTS} URLs")
    end = found["end"] or "/metrics"
    return [ServerUrl.parse(found["start"] + name + port + end) for name in names for port in ports]


@lru_cache(1024)
def _checked(target: str) -> str:
    expand_target(target)
    return target


class ExporterSettings(HttpSettings):
    """Exporters that the controller scrapes itself."""

    TARGETS_ARE_NODES = True
    NAMING_ADVICE = (
        "set NODE_NAME in the exporter's environment, or `node_from: target` with the nodes' names as targets"
    )

    type: Literal["exporter"]
    targets: list[Annotated[str, AfterValidator(_checked)]] = Field(min_length=1, repr=False)
    """URLs. The host may be a hostlist, and the port a range: `http://gpu[001-128]:9400/metrics`."""
    node_from: Literal["label", "target"] = "label"
    """What names the node: the scrape's host name label where it has one, or always the URL's host."""
    concurrency: int = Field(default=128, ge=1)
    """How many fast targets are scraped at once. As many slow targets may be scraped besides."""

    @property
    def target_count(self) -> int:
        return len({address for target in self.targets for address in expand_target(target)})

    def build(self, interval: float, stale_after: float, extra: Mapping[str, str]) -> Source:
        return ExporterSource(self, self.interval or interval, MetricTable(extra))


class _Target:
    def __init__(self, address: ServerUrl, name: str, reader: ScrapeReader) -> None:
        self.address = address
        self.name = name
        self.reader = reader
        self.slow = False


class ExporterSource:
    def __init__(self, settings: ExporterSettings, interval: float, table: MetricTable) -> None:
        self._interval = interval
        self._timeout = settings.timeout
        self._fast_scrapes = asyncio.Semaphore(settings.concurrency)
        self._slow_scrapes = asyncio.Semaphore(settings.concurrency)
        self._targets = []
        names: Counter[str] = Counter()
        targets = dict.fromkeys(settings.targets)
        for address in dict.fromkeys(address for one in targets for address in expand_target(one)):
            names[address.name] += 1
            name = address.name if names[address.name] == 1 else f"{address.name} ({names[address.name]})"
            reader = ScrapeReader(table, address.url.host or "", ignore_host_label=settings.node_from == "target")
            self._targets.append(_Target(address, name, reader))
        # An open connection takes a file descriptor. With too many targets, each is closed after its scrape.
        open_files, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        keep_open = open_files == resource.RLIM_INFINITY or len(self._targets) <= open_files // 4
        self._client = SourceClient(settings, MAX_BYTES, 2 * interval if keep_open else 0, HEADERS)

    async def run(self, sink: Sink) -> None:
        start = asyncio.get_running_loop().time()
        async with self._client, asyncio.TaskGroup() as tasks:
            for position, target in enumerate(self._targets, 1):
                turn = start + self._interval * position / len(self._targets)
                tasks.create_task(self._keep_scraping(target, turn, sink))

    async def _keep_scraping(self, target: _Target, turn: float, sink: Sink) -> None:
        """Scrapes now, then at `turn` and every interval after it. A turn that was missed is skipped."""
        loop = asyncio.get_running_loop()
        health = TargetHealth(sink, target.name)
        while True:
            try:
                for report in target.reader.read(scrape_text(await self._fetch(target)), target.name):
                    sink.report(report)
            except FetchError as error:
                health.set(str(error))
            except InputError as error:
                problem = error.problems[0]
                text = self._client.redact(problem.cause, target.address)
                health.set(f"line {problem.line}: {text}" if problem.line else text)
            except Exception as error:
                health.crashed(error)
            else:
                health.set(None)
            turn += self._interval * max(0, math.ceil((loop.time() - turn) / self._interval))
            await asyncio.sleep(turn - loop.time())
            turn += self._interval

    async def _fetch(self, target: _Target) -> HttpReply:
        fast_timeout = min(FAST_TIMEOUT, self._timeout)
        if not target.slow:
            try:
                async with self._fast_scrapes:
                    return await self._client.fetch(target.address, fast_timeout)
            except FetchTimeout:
                target.slow = True
                if fast_timeout == self._timeout:
                    raise
        loop = asyncio.get_running_loop()
        async with self._slow_scrapes:
            asked = loop.time()
            reply = await self._client.fetch(target.address, self._timeout)
        target.slow = loop.time() - asked > fast_timeout / 2
        return reply


def scrape_text(reply: HttpReply) -> str:
    if reply.status != 200:
        raise FetchError(describe_status(reply.status))
    # Without one of these headers, HTTP cannot tell a whole body from one that was cut short.
    framed = "Content-Length" in reply.headers or "Transfer-Encoding" in reply.headers
    if reply.body and not framed and not reply.body.endswith(b"\n"):
        raise FetchError("the reply stops in the middle of a line")
    return reply.body.decode("utf-8-sig", errors="replace")
