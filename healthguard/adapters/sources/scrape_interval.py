"""Measures how often a Prometheus scrapes the GPU exporters, from its samples: not every store shows its targets."""

from collections.abc import Awaitable, Callable, Mapping
from itertools import pairwise
from statistics import median

import msgspec

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.http import HttpReply
from healthguard.adapters.sources.http import FetchError, describe_status
from healthguard.adapters.sources.prometheus_api import matchers_of

MAX_JOBS = 20
_LOOK_BACK = "[1h]"
_GAPS = 9


class _Series(msgspec.Struct):
    metric: dict[str, str]
    values: list[tuple[float, str]] = []


class _Data(msgspec.Struct):
    result: list[_Series] = []


class _Answer(msgspec.Struct):
    data: _Data


async def measure_scrape_intervals(
    post: Callable[[Mapping[str, str]], Awaitable[HttpReply]], selector: Mapping[str, str], amd_prefix: str
) -> dict[str, float]:
    """Seconds by scrape job. A job is left out if a faster job scrapes all of its targets too. Raises FetchError."""
    names = "|".join(name for row in MetricTable({}).rows if row.signal == "temperature" for name in row.names)

    def temperatures(**labels: str) -> str:
        matchers = [f'__name__=~"({amd_prefix})?({names})"', *matchers_of(selector), *matchers_of(labels)]
        return "{" + ",".join(matchers) + "}" + _LOOK_BACK

    async def ask(query: str) -> list[_Series]:
        reply = await post({"query": query})
        try:
            return msgspec.json.decode(reply.body, type=_Answer).data.result
        except ValueError:
            raise FetchError(f"{describe_status(reply.status)}, and no series") from None

    targets: dict[str, set[str]] = {}
    measured: dict[str, float] = {}
    for one in await ask(f"group by (job, instance) (last_over_time({temperatures()}))"):
        targets.setdefault(one.metric.get("job", ""), set()).add(one.metric.get("instance", ""))
    for job in sorted(targets)[:MAX_JOBS]:
        found = await ask(temperatures(job=job, instance=min(targets[job])))
        times = sorted({time for series in found for time, _ in series.values})[-_GAPS - 1 :]
        if len(times) > 1:
            measured[job] = round(median(later - earlier for earlier, later in pairwise(times)), 2)
    intervals, scraped = {}, set[str]()
    for job in sorted(measured, key=measured.__getitem__):
        if not targets[job] <= scraped:
            intervals[job] = measured[job]
        scraped |= targets[job]
    return intervals
