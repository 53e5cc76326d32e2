"""What a pushed report may hold, and how much of the controller one node may take.

Shares are counted, not timed, so that a busy controller does not refuse ordinary reports.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Callable

from aiohttp import web

from healthguard.adapters.formats.reports import TooLarge, decode_report
from healthguard.controller.controller import Controller
from healthguard.controller.http.body_reader import BodyReader, too_large, too_often
from healthguard.controller.http.rate_limiter import RateLimiter
from healthguard.controller.http.replies import refusal
from healthguard.core.decision import Decision
from healthguard.core.fleet.subjects import Node
from healthguard.core.fleet.table import MAX_SIGNALS as MAX_COLUMNS
from healthguard.core.rules.engine import CONDITION_ENDED
from healthguard.core.rules.ingest.devices import MAX_PORTS
from healthguard.core.rules.ingest.identity import MAX_GPUS
from healthguard.model.hosts import normal
from healthguard.model.report import Report
from healthguard.model.signals import Scope

MAX_EVENTS = 4096
MAX_JOBS = 4096
MAX_SIGNALS = 32_768
WORK_PER_SECOND = 4000
"""Each GPU, port, job, event and KiB of a report is one unit of work."""
RESERVE_PER_SECOND = 1
"""Light reports with events that are taken from a node which is over its share. Its agent has a reserve of its own."""
RESEATING = 16
"""The work of a GPU or port that comes or goes."""
HEAVY = 1000
REST = 3
"""Reports of more work than HEAVY take turns. After each, all else has this many times as long as it took."""
MAX_WAITING = 4
"""A node's reports that wait for a turn."""
CLOSINGS_PER_HOUR = 3600
"""Findings closed by a boot, another GPU or a job's end. Each is a row of history."""
MAX_SOURCE_NAMES = 16
MAX_CHECK_NAMES = 128
_LONGEST_NAME = 256


def work_of(report: Report) -> int:
    """Raises TooLarge."""
    gpus, ports = report.gpus or (), report.ports or ()
    jobs, signals = len(report.job_signals), len(report.signals) + sum(map(len, report.job_signals.values()))
    for gpu in gpus:
        jobs += len(gpu.jobs or ())
        signals += len(gpu.signals)
    for port in ports:
        signals += len(port.signals)
    for count, limit, what in (
        (len(gpus), MAX_GPUS, "GPUs"),
        (len(ports), MAX_PORTS, "ports"),
        (len(report.events), MAX_EVENTS, "events"),
        (jobs, MAX_JOBS, "jobs"),
        (signals, MAX_SIGNALS, "signals"),
    ):
        if count > limit:
            raise TooLarge(f"a report may have at most {limit:,} {what}, and this one has {count:,}")
    return len(gpus) + len(ports) + len(report.events) + jobs


class ReportLimits:
    def __init__(self, controller: Controller, reports_per_second: float) -> None:
        self._controller, self._fleet = controller, controller.core.engine.fleet
        self.bodies = BodyReader(controller.clock)
        self._posts, self._work = RateLimiter(reports_per_second), RateLimiter(WORK_PER_SECOND)
        self._reserve = RateLimiter(RESERVE_PER_SECOND)
        self._closings = RateLimiter(CLOSINGS_PER_HOUR / 3600, burst_seconds=3600)
        self._turn, self._next_turn = asyncio.Lock(), 0.0
        self._waiting: Counter[str] = Counter()
        self._heavy: Report | None = None
        self._sources: dict[str, set[str]] = {}
        self._checks: dict[str, set[str]] = {}
        self._parts = self._fleet.tables[Scope.GPU], self._fleet.tables[Scope.PORT]
        controller.listeners.append(self._count_closings)

    async def receive(self, request: web.Request, authorize: Callable[[str], None]) -> Report:
        """A report that may be taken. Raises the refusal, as `authorize` does for a node that is not the sender's."""
        body = await self.bodies.read(request)
        try:
            report, work = _decode(body)
            authorize(report.node)
            key = self._charge(report, work)
        except web.HTTPError:
            self.bodies.wasted(request, len(body))
            raise
        if work > HEAVY:
            self._waiting[key] += 1
            try:
                async with self._turn:
                    await asyncio.sleep(self._next_turn - time.monotonic())
            finally:
                self._waiting -= Counter([key])
            self._heavy = report
        return report

    def take(self, report: Report, node: Node | None) -> str | None:
        """As `Controller.take`."""
        gpus, ports = self._parts
        before, start = gpus.resets + ports.resets, time.monotonic()
        cause = self._controller.take(report)
        if report is self._heavy:
            self._heavy, self._next_turn = None, start + (1 + REST) * (time.monotonic() - start)
        if node and (reseated := gpus.resets + ports.resets - before):
            self._work.charge(node.key, self._controller.clock(), RESEATING * reseated)
        return cause

    def _charge(self, report: Report, work: int) -> str:
        """Returns the node's key."""
        node, now = self._fleet.find(report.node), self._controller.clock()
        key = node.key if node else normal(report.node)
        if node is None and (full := self._controller.no_room()):
            raise too_often(full, 60)
        if wait := self._closings.wait(key, now):
            raise too_often("this node's boots, GPUs or jobs change so often that its findings flood the history", wait)
        reserve = (key, report.source == "agent") if report.events and work <= HEAVY else None
        for throttle, cause in (
            (self._posts, "this node reports too often"),
            (self._work, "this node sends more GPUs, ports, jobs, events and bytes a second than its share"),
        ):
            if wait := throttle.wait(key, now):
                if reserve is None or self._reserve.wait(reserve, now):
                    raise too_often(cause, wait)
                self._reserve.charge(reserve, now)
                break
        if work > HEAVY and self._waiting[key] >= MAX_WAITING:
            raise too_often("this node's earlier reports are still waiting for their turn", 1)
        self._posts.charge(key, now)
        self._work.charge(key, now, work)
        if report.source not in (None, "agent"):
            self._ration_sources(key, report)
        if not report.signals.keys() <= self._fleet.tables[Scope.NODE].series.keys():
            self._ration_checks(key, report)
        return key

    def _ration_sources(self, key: str, report: Report) -> None:
        """The fleet shares the room for sources' names."""
        if key not in self._sources and len(self._sources) > 2 * len(self._fleet.nodes) + 1024:
            self._sources = {key: names for key, names in self._sources.items() if key in self._fleet.nodes}
        names = self._sources.setdefault(key, set())
        if len(names) < MAX_SOURCE_NAMES:
            names.add(report.source or "")
        elif report.source not in names:
            report.source = "other"

    def _ration_checks(self, key: str, report: Report) -> None:
        """And the room for checks' names. Those that a rule reads have a place already."""
        known, registry = self._fleet.tables[Scope.NODE].series, self._controller.core.engine.policy.registry
        for name in [name for name in report.signals if name not in known] if len(known) < MAX_COLUMNS else ():
            if name.startswith("check.") and registry.find(Scope.NODE, name):
                names = self._checks.setdefault(key, set())
                if len(names) < MAX_CHECK_NAMES and len(name) <= _LONGEST_NAME:
                    names.add(name)
                elif name not in names:
                    del report.signals[name]

    def _count_closings(self, decision: Decision) -> None:
        for finding in decision.findings:
            if finding.cleared is not None and finding.cleared_because != CONDITION_ENDED and len(finding.nodes) < 2:
                name = finding.node or "".join(finding.nodes)
                if node := self._fleet.find(name):
                    self._closings.charge(node.key, self._controller.clock())


def _decode(body: bytes) -> tuple[Report, int]:
    try:
        report = decode_report(body)
        return report, work_of(report) + len(body) // 1024
    except TooLarge as error:
        raise too_large(str(error)) from None
    except ValueError as error:
        raise refusal(web.HTTPBadRequest, str(error)) from None
