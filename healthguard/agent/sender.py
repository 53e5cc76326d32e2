"""Decides when to post a report, and what to do with the reply.

A new event is posted at once. Repeats of a recent event are posted at most twice a second, so that they do not use up
the rate limit that a new event needs.
"""

import random
import threading
import time
from collections.abc import Callable, Hashable, Sequence

import msgspec

from healthguard.agent.client import ControllerReply
from healthguard.agent.event_aggregation import aggregation_key
from healthguard.agent.logs import ErrorLog
from healthguard.agent.spool import Spool
from healthguard.model.report import Event, Report

BATCH = 250
REPEAT_GAP = 0.5
POST_GAP, BURST = 0.25, 10
FIRST_RETRY, LAST_RETRY = 0.25, 5.0
LAST_RETRY_IN_TAKE_OVER = 1.0
LARGE = 256 * 2**10
"""A controller or a proxy may refuse a larger report by closing the connection, so that no 413 is seen."""


class ReportSender:
    """Owns the pacing and the retries of posts. One thread loops on `run_once`; any thread may call `ask` or `wake`."""

    def __init__(
        self,
        spool: Spool,
        post: Callable[[bytes], ControllerReply],
        build_report: Callable[[bool], Report],
        on_reply: Callable[[bytes, Sequence[Event]], None],
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`build_report` returns a report without events. Its argument says whether to include the readings."""
        self._spool, self._post, self._clock = spool, post, clock
        self._build_report, self._on_reply = build_report, on_reply
        self._wake = threading.Event()
        self._asked = False
        self._batch, self._events_only = BATCH, False
        self._readings_at = 0.0
        """After a report with readings was refused: when to try the next. Events do not wait for this."""
        self._recent: set[Hashable] = set()
        self._repeats_at = self._retry_at = self._paced_until = self._backoff = 0.0
        self._errors = ErrorLog("reporting")

    def ask(self) -> None:
        """Asks for a report to be posted, even if there is no event."""
        self._asked = True
        self._wake.set()

    def wake(self) -> None:
        """Tells the sender that the spool has new events."""
        self._wake.set()

    def run_once(self) -> None:
        self._wake.clear()
        if (wait := self.step()) != 0:
            self._wake.wait(wait)

    def step(self) -> float | None:
        """Posts if it is time. Returns the seconds until the next post, or None if there is nothing to send."""
        if not (self._asked or self._spool):
            return None
        now, due, for_events = self._clock(), self._retry_at, not self._asked
        if not self._spool:
            due = max(due, self._readings_at)
        if for_events:
            waiting = self._spool.waiting()
            repeats = waiting and waiting <= self._recent
            due = max(due, self._paced_until - BURST * POST_GAP, self._repeats_at if repeats else 0)
        if due > now:
            return due - now
        if for_events:
            self._paced_until = max(self._paced_until, now) + POST_GAP
        self._send(now)
        return 0

    def _send(self, now: float) -> None:
        events = self._spool.take(self._batch)
        events_only = self._events_only and bool(events)
        asked = self._asked and not events_only
        if asked:
            self._asked = False
        report = self._build_report(not events_only)
        report.events = events
        reply = self._post(body := msgspec.json.encode(report))
        refused = reply.status in (400, 413)
        # A 429 or a 408 can also be about the size alone.
        too_large = refused or (len(body) > LARGE and reply.status in (0, 408, 429, 502) and not events_only)
        self._errors.update(reply.error or None)
        if 200 <= reply.status < 300:
            self._spool.acknowledge(len(events))
            if events:
                recent = self._recent if now < self._repeats_at + REPEAT_GAP and len(self._recent) < BATCH else set()
                self._recent, self._repeats_at = recent | set(map(aggregation_key, events)), now + REPEAT_GAP
            if not self._spool:
                self._batch, self._events_only = BATCH, False
            self._backoff = 0.0
            self._on_reply(reply.body, events)
        elif too_large and (len(events) > 1 or (events and not events_only)):
            # The events must get through even if the rest of the report is refused. So send them alone, and then in
            # smaller and smaller batches.
            self._batch, self._events_only = max(1, len(events) // 2) if events_only else self._batch, True
            self._asked |= asked
        elif too_large and not events:
            self._events_only, self._readings_at = True, self._clock() + max(reply.retry_after, LAST_RETRY)
            self._asked |= asked and not refused
        else:
            longest = LAST_RETRY_IN_TAKE_OVER if reply.standby else LAST_RETRY
            self._backoff = min(max(FIRST_RETRY, 2 * self._backoff), longest)
            self._retry_at = self._clock() + max(reply.retry_after, self._backoff * random.uniform(0.5, 1))
            self._asked |= asked and not refused
