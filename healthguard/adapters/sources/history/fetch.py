"""Fetches a range of history in chunks that the server accepts. A thread fetches the next chunk while one is in use.

If the server refuses a chunk, it is asked for again at half the length. If a short chunk is still refused, the query
is split in two by metric, and then by target. The smaller sizes are kept for the rest of the range.
"""

import asyncio
import re
import threading
from collections.abc import Callable, Generator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import NamedTuple

import msgspec
from tenacity import AsyncRetrying, retry_if_exception_type, stop_after_attempt, wait_random_exponential

from healthguard.adapters.sources.history.chunks import Chunk, Grid, GridSeries, SeriesBatch, decode, labels_of
from healthguard.adapters.sources.history.required_metrics import RequiredMetrics
from healthguard.adapters.sources.http import FetchError, FetchTimeout, ReplyTooLarge, SourceClient, TransientFetchError
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.adapters.sources.prometheus_api import (
    BAD_SERIES,
    endpoint,
    one_of,
    own_pods_query,
    parse_reply,
    pod_of,
    selector_of,
)
from healthguard.adapters.sources.queries import QuerySettings

VALUES = 5_000_000
"""How many values a chunk should hold: series times steps."""
MAX_BYTES = 160 << 20
FEWEST_STEPS = 8
MOST_STEPS = 2880
"""Well under Prometheus's 11,000 points for a series."""
STEPS_WHILE_EMPTY = 240
"""The most steps in a chunk until a series has been seen, because the fleet may be of any size."""
ATTEMPTS = 5
BACKOFF = 0.5
MOST_PARTS = 1024

# How Prometheus, Thanos, Mimir and VictoriaMetrics say that a query asks for too much.
_TOO_MUCH = re.compile(r"too many|exceed|\blimit|timed out|timeout|deadline|more than|HTTP (?:413|504)", re.IGNORECASE)


class _QueryTooLarge(FetchError):
    """A smaller query may work."""


class _Part(NamedTuple):
    """The series of one query."""

    names: list[str]
    sampled: bool
    """Whether every sample is fetched, rather than the last of each step."""
    only: list[str] | None = None
    """Its targets. None means all but those in `without`, so that a target which appears later is in some part."""
    without: tuple[str, ...] = ()


class ChunkFetcher:
    def __init__(self, settings: PrometheusSettings, required: RequiredMetrics, stale_after: float) -> None:
        self._settings, self._queries, self._stale_after = settings, required.queries, stale_after
        self._client = SourceClient(settings, MAX_BYTES, 15, {"Accept": "application/json"})
        self._parts = [part for part in (_Part(required.stepped, False), _Part(required.sampled, True)) if part.names]
        self._steps, self._most = FEWEST_STEPS, MOST_STEPS
        self._series = 0
        self.warnings: list[str] = []
        """The server's warnings, such as that one of its stores did not answer."""

    def chunks(self, whole: Grid) -> Generator[Chunk, None, None]:
        """Gives the chunks of the whole range, in order. Raises FetchError."""
        loop = asyncio.new_event_loop()
        loop.set_default_executor(ThreadPoolExecutor(1))
        thread = threading.Thread(target=loop.run_forever, name="history", daemon=True)
        thread.start()
        try:
            ahead = asyncio.run_coroutine_threadsafe(self._next(whole), loop)
            while whole.size:
                chunk = ahead.result()
                whole = whole._replace(first=chunk.grid.right, size=whole.size - chunk.grid.size)
                if whole.size:
                    ahead = asyncio.run_coroutine_threadsafe(self._next(whole), loop)
                yield chunk
        finally:
            # At the interpreter's exit the thread no longer runs, so waiting for it would hang.
            if threading.main_thread().is_alive():
                asyncio.run_coroutine_threadsafe(self._close(), loop).result()
                loop.call_soon_threadsafe(loop.stop)
                thread.join()
                loop.close()

    async def _close(self) -> None:
        for task in asyncio.all_tasks() - {asyncio.current_task()}:
            task.cancel()
            with suppress(asyncio.CancelledError, FetchError):
                await task
        await self._client.close()

    async def _next(self, rest: Grid) -> Chunk:
        while True:
            grid = rest._replace(size=min(rest.size, self._steps))
            try:
                chunk = await self._chunk(grid)
            except _QueryTooLarge as error:
                if grid.size <= FEWEST_STEPS:
                    raise FetchError(f"even a small query fails: {error}; see `timeout` and `selector`") from None
                self._steps = self._most = max(FEWEST_STEPS, grid.size // 2)
            except ValueError:
                raise FetchError(BAD_SERIES) from None
            else:
                self._resize(chunk)
                return chunk

    def _resize(self, chunk: Chunk) -> None:
        """Chooses the next chunk's length. An empty chunk is ignored, as the fleet after a gap is no smaller."""
        series = len(chunk.batch.lines) + sum(map(len, chunk.answers))
        series += sum(len(times) for times, _ in chunk.batch.samples.values()) // chunk.grid.width
        self._series = max(series, self._series * 3 // 4) if series else self._series
        fitting = VALUES // self._series if self._series else STEPS_WHILE_EMPTY
        self._steps = max(FEWEST_STEPS, min(fitting, 4 * self._steps, self._most))

    async def _chunk(self, grid: Grid) -> Chunk:
        chunk = Chunk(grid, await self._batch(grid))
        if jobs := {labels.get("job", "") for labels in chunk.batch.labels if "pod" in labels}:
            found = await self._query_window(grid, lambda window: own_pods_query(jobs, window))
            chunk.own_pods = {pod_of(labels_of(one)) for one in found}
        chunk.answers = [await self._own_query(query, grid) for query in self._queries]
        return chunk

    async def _batch(self, grid: Grid) -> SeriesBatch:
        stepped: list[msgspec.Raw] = []
        sampled: list[msgspec.Raw] = []
        done = 0
        while done < len(self._parts):
            part = self._parts[done]
            try:
                (sampled if part.sampled else stepped).extend(await self._part(part, grid))
                done += 1
            except _QueryTooLarge:
                splits = grid.size <= FEWEST_STEPS and len(self._parts) < MOST_PARTS
                if not splits or not (halves := await self._halves(part, grid)):
                    raise
                self._parts[done : done + 1] = halves
        return decode(grid, stepped, sampled)

    def _selector(self, part: _Part) -> str:
        matchers = [f"__name__=~{one_of(part.names)}"]
        if part.only:
            matchers.append(f"instance=~{one_of(part.only)}")
        elif part.without:
            matchers.append(f"instance!~{one_of(part.without)}")
        return selector_of(self._settings.selector, *matchers)

    async def _part(self, part: _Part, grid: Grid) -> list[msgspec.Raw]:
        selector = self._selector(part)
        if part.sampled:
            return await self._query_window(grid, lambda window: selector + window)
        # A bare selector would repeat each series' last sample for minutes after it ended.
        form = {"query": f"last_over_time({selector}[{grid.step}ms])", **_steps(grid)}
        return await self._query("query_range", form)

    async def _own_query(self, query: QuerySettings, grid: Grid) -> list[GridSeries]:
        form = {"query": query.query, "lookback_delta": f"{round(self._stale_after * 1000)}ms", **_steps(grid)}
        try:
            return decode(grid, await self._query("query_range", form, query.timeout)).series()
        except FetchError as error:
            raise type(error)(f"the query for '{query.signal}': {error}") from None

    async def _halves(self, part: _Part, grid: Grid) -> list[_Part]:
        if half := len(part.names) // 2:
            return [part._replace(names=part.names[:half]), part._replace(names=part.names[half:])]
        targets = part.only
        if targets is None:
            form = {"query": f"group by (instance) ({self._selector(part)})", "time": _seconds(grid.first)}
            targets = sorted(labels_of(one).get("instance", "") for one in await self._query("query", form))
        if not (half := len(targets) // 2):
            return []
        rest = (
            part._replace(only=targets[half:]) if part.only else part._replace(without=(*part.without, *targets[:half]))
        )
        return [part._replace(only=targets[:half]), rest]

    async def _query_window(self, grid: Grid, query: Callable[[str], str]) -> list[msgspec.Raw]:
        """Runs an instant query. `query` makes its text from the window that covers the chunk."""
        form = {"query": query(f"[{grid.width * grid.step}ms]"), "time": _seconds(grid.right)}
        return await self._query("query", form)

    async def _query(self, path: str, form: Mapping[str, str], timeout: float | None = None) -> list[msgspec.Raw]:
        retrying = AsyncRetrying(
            retry=retry_if_exception_type(TransientFetchError),
            stop=stop_after_attempt(ATTEMPTS if self._series else 2),
            wait=wait_random_exponential(multiplier=BACKOFF, min=BACKOFF),
            reraise=True,
        )
        return await retrying(self._query_once, path, form, timeout or self._settings.timeout)

    async def _query_once(self, path: str, form: Mapping[str, str], timeout: float) -> list[msgspec.Raw]:
        address = endpoint(self._settings.url, path)
        try:
            reply = await self._client.fetch(address, timeout, {**form, "timeout": f"{timeout:.3f}"})
        except (FetchTimeout, ReplyTooLarge) as error:
            raise _QueryTooLarge(str(error)) from None
        try:
            answer = parse_reply(reply, self._client, address)
        except FetchError as error:
            if reply.status == 429:
                raise TransientFetchError(str(error)) from None
            if reply.status not in (401, 403) and _TOO_MUCH.search(str(error)):
                raise _QueryTooLarge(str(error)) from None
            raise
        for warning in answer.warnings or ():
            if (text := self._client.redact(warning, address)) not in self.warnings and len(self.warnings) < 5:
                self.warnings.append(text)
        return answer.series


def _seconds(milliseconds: int) -> str:
    return f"{milliseconds / 1000:.3f}"


def _steps(grid: Grid) -> dict[str, str]:
    return {"start": _seconds(grid.left), "end": _seconds(grid.right), "step": _seconds(grid.step)}
