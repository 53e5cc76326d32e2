"""A site's exporter history, read from Prometheus as reports and frames."""

import math
from collections.abc import Callable, Iterator, Mapping, Set
from contextlib import closing

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.history.chunks import Grid
from healthguard.adapters.sources.history.fetch import ChunkFetcher
from healthguard.adapters.sources.history.required_metrics import required_metrics
from healthguard.adapters.sources.history.timeline import Timeline
from healthguard.adapters.sources.http import FetchError, ServerUrl
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.adapters.sources.prometheus_api import selector_of
from healthguard.model.errors import UserError
from healthguard.model.frames import Frame, Moment
from healthguard.model.hosts import fold
from healthguard.model.signals import Scope
from healthguard.model.text import format_duration, plural, utc

MOST_LEAD = 30
NO_XIDS = "no GPU has an Xid series, such as DCGM_FI_DEV_XID_ERRORS; some exporters have none before a first Xid"


def read_history(
    settings: PrometheusSettings,
    wanted: Mapping[Scope, Set[str]],
    start: float,
    end: float,
    step: float,
    progress: Callable[[float], None] = lambda done: None,
    warn: Callable[[str], None] = lambda text: None,
    *,
    extra: Mapping[str, str] = {},
    stale_after: float = 300.0,
) -> Iterator[Moment]:
    """The history from `start` to `end`, in time order. Raises UserError.

    `wanted` holds the signals that the policy uses, derived ones too. `extra` and `stale_after` are as for the live
    source. `progress` gets the share of the range that has been consumed, from 0 to 1.
    """
    whole, table = _grid(start, end, step, stale_after), MetricTable(extra)
    if not settings.exporters:
        raise UserError("a replay needs the exporters' series to know the fleet; this source has 'exporters: false'")
    required, server = required_metrics(settings, wanted, table), ServerUrl.parse(settings.url).name
    fetcher, timeline = ChunkFetcher(settings, required, stale_after), Timeline(settings, required, table, stale_after)
    coverage = _Coverage(whole, stale_after)
    try:
        with closing(fetcher.chunks(whole)) as chunks:
            for chunk in chunks:
                for moment in timeline.of(chunk):
                    if isinstance(moment, Frame):
                        coverage.see(moment.time)
                    yield moment
                progress((chunk.grid.right - whole.first) / (whole.right - whole.first))
    except FetchError as error:
        raise UserError(f"cannot read the history from {server}: {error}") from None
    if coverage.first is None:
        if timeline.views.unnamed:
            raise UserError(f"no GPU series in {server} has a label that names its node; see `node_label`")
        selector = f" with {selector_of(settings.selector)}" if settings.selector else ""
        raise UserError(
            f"{server} has no GPU series{selector} from {_date(start)} to {_date(end)}; check the range against its "
            "retention, the selector, and that it scrapes dcgm-exporter or AMD's exporter"
        )
    for text in [*coverage.warnings(), *(f"Prometheus warns: {text}" for text in fetcher.warnings)]:
        warn(text)
    if count := len(timeline.xids.inherited):
        nodes = fold({node for node, _ in timeline.xids.inherited})
        warn(f"{plural(count, 'GPU')} already showed an Xid when the history began, which is not counted, on {nodes}")
    if not timeline.knows_xids:
        warn(NO_XIDS)
    if not timeline.knows_boots:
        warn("reboots are not seen: no GPU node has node_exporter's node_boot_time_seconds")


def _grid(start: float, end: float, step: float, stale_after: float) -> Grid:
    """Steps fall on multiples of their length, because caching query frontends would move them there anyway."""
    if not 1 <= step < stale_after:
        raise UserError(
            f"the step must be at least 1s, and shorter than `stale_after` ({format_duration(stale_after)}), "
            "or every value would go stale between steps"
        )
    length = round(step * 1000)
    first, last = math.ceil(round(start * 1000) / length), round(end * 1000) // length
    if start < 0 or last < first:
        raise UserError("the range must start after 1970, and end at least one step after its start")
    return Grid(first * length, length, last - first + 1, lead=min(MOST_LEAD, max(1, int(stale_after / 2 / step))))


class _Coverage:
    """Tracks which parts of the range have values, to warn of those that have none."""

    def __init__(self, whole: Grid, stale_after: float) -> None:
        self._whole, self._stale_after = whole, stale_after
        self.first: float | None = None
        self._last = 0.0
        self._gaps = 0
        self._longest = (0.0, 0.0)

    def see(self, time: float) -> None:
        if self.first is None:
            self.first = time
        elif time - self._last > self._stale_after:
            self._gaps += 1
            self._longest = max(self._longest, (time - self._last, self._last))
        self._last = time

    def warnings(self) -> Iterator[str]:
        if self.first is not None and self.first - self._whole.seconds(0) > self._stale_after:
            yield f"the history begins only at {_date(self.first)}; is the range longer than the server's retention?"
        if self._gaps:
            length, since = self._longest
            yield (
                f"the history has {plural(self._gaps, 'gap')} in which every node counts as silent; "
                f"the longest is {format_duration(length)} from {_date(since)}"
            )
        if self._whole.seconds(self._whole.size - 1) - self._last > self._stale_after:
            yield f"the history ends at {_date(self._last)}"


def _date(time: float) -> str:
    return utc(time, "%Y-%m-%d %H:%M UTC")
