"""Measures how often a Prometheus scrapes the GPU exporters, from its samples: not every store shows its targets."""

from collections.abc import Mapping
from itertools import pairwise
from statistics import median

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.http import FetchError, SourceClient
from healthguard.adapters.sources.prometheus_api import (
    BAD_SERIES,
    PromSeries,
    decode_series,
    endpoint,
    parse_reply,
    selector_of,
)

MAX_JOBS = 20
_LOOK_BACK = "[1h]"
_GAPS = 9
"""The interval is the median of this many gaps between the latest samples."""


async def measure_scrape_intervals(
    client: SourceClient, url: str, timeout: float, selector: Mapping[str, str], amd_prefix: str
) -> dict[str, float]:
    """Seconds by scrape job. A job is left out if a faster job scrapes all of its targets too. Raises FetchError."""
    address = endpoint(url, "query")
    names = "|".join(name for row in MetricTable({}).rows if row.signal == "temperature" for name in row.names)

    def temperatures(**labels: str) -> str:
        return selector_of({**selector, **labels}, f'__name__=~"({amd_prefix})?({names})"') + _LOOK_BACK

    async def ask(query: str) -> list[PromSeries]:
        answer = parse_reply(await client.fetch(address, timeout, {"query": query}), client, address)
        try:
            return list(map(decode_series, answer.series))
        except ValueError:
            raise FetchError(BAD_SERIES) from None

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
