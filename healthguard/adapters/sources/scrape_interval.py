"""Measures how often a Prometheus scrapes the GPU exporters, from its samples: not every store shows its targets."""

import json
from itertools import pairwise
from statistics import median

import msgspec

from healthguard.adapters.formats.exporter_metrics import Table
from healthguard.adapters.sources.http import Address, FetchError, SourceClient, refusal
from healthguard.adapters.sources.prometheus import MAX_BYTES, PrometheusSettings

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


def _selector(names: str, labels: list[tuple[str, str]]) -> str:
    matchers = [f"{name}={json.dumps(value, ensure_ascii=False)}" for name, value in labels]
    return "{" + ",".join([f'__name__=~"{names}"', *matchers]) + "}" + _LOOK_BACK


async def scrape_intervals(settings: PrometheusSettings) -> dict[str, float]:
    """Seconds, by scrape job, without jobs whose targets a faster one scrapes too. Raises FetchError and UserError."""
    client, server = SourceClient(settings, MAX_BYTES, 0, {"Accept": "application/json"}), Address.parse(settings.url)
    path = server.url.path.rstrip("/").removesuffix("/query").removesuffix("/api/v1") + "/api/v1/query"
    url = server.url.with_path(path).with_query(server.url.query)
    address = Address(url, server.name, server.password, server.basic)
    plain = [name for row in Table({}).rows if row.signal == "temperature" for name in row.names]
    names, chosen = f"({settings.amd_prefix})?({'|'.join(plain)})", list(settings.selector.items())

    async def ask(query: str) -> list[_Series]:
        reply = await client.fetch(address, settings.timeout, {"query": query})
        try:
            return msgspec.json.decode(reply.body, type=_Answer).data.result
        except ValueError:
            raise FetchError(f"{refusal(reply.status)}, and no series") from None

    targets: dict[str, set[str]] = {}
    measured: dict[str, float] = {}
    async with client:
        for one in await ask(f"group by (job, instance) (last_over_time({_selector(names, chosen)}))"):
            targets.setdefault(one.metric.get("job", ""), set()).add(one.metric.get("instance", ""))
        for job in sorted(targets)[:MAX_JOBS]:
            found = await ask(_selector(names, [*chosen, ("job", job), ("instance", min(targets[job]))]))
            times = sorted({time for series in found for time, _ in series.values})[-_GAPS - 1 :]
            if len(times) > 1:
                measured[job] = round(median(later - earlier for earlier, later in pairwise(times)), 2)
    intervals, scraped = {}, set[str]()
    for job in sorted(measured, key=measured.__getitem__):
        if not targets[job] <= scraped:
            intervals[job] = measured[job]
        scraped |= targets[job]
    return intervals
