"""Gives the site's kernel messages, which come in the controller's directive, to the reader of the kernel log.

That reader has already passed the lines from before a pattern came. So for each new pattern, a second reader reads the
last hour of the log once more. It goes back no further, because a node may have recovered weeks ago, and one pattern
would then take many healthy nodes out. An event's id is its place in the log, so the controller ignores one that both
readers find.
"""

import queue
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from healthguard.adapters.sources.kernel_log import KernelLog, LogPosition
from healthguard.agent.event_aggregation import EventAggregator
from healthguard.model.events import KernelMessage

LOOK_BACK = 3600.0
_PLACE_GAP = 300.0


class SiteMessages:
    def __init__(
        self,
        log: KernelLog,
        path: Path,
        open_again: Callable[[LogPosition], KernelLog],
        on_events: Callable[[EventAggregator], None],
        start: LogPosition,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        """`start` is where the first reader began."""
        self._log, self._path, self._open_again, self._on_events = log, path, open_again, on_events
        self._messages: Sequence[KernelMessage] = ()
        self._new_kinds = queue.SimpleQueue[tuple[set[str], LogPosition]]()
        self._clock, self._places = clock, [(clock(), start)]
        """Where the first reader was at earlier replies. The second reader starts at the first of these."""

    def resume(self, messages: Sequence[KernelMessage]) -> None:
        """Call it before the log is read, with the messages of the stored directive."""
        self._messages = messages
        self._log.use(messages)

    def take(self, messages: Sequence[KernelMessage], place: LogPosition) -> None:
        """Call it for each reply, with the place of the first reader."""
        now, places = self._clock(), self._places
        if now - places[-1][0] >= _PLACE_GAP:
            places.append((now, place))
        while places[1:] and now - places[1][0] >= LOOK_BACK:
            del places[0]
        if messages == self._messages:
            return
        known = {(one.kind, pattern) for one in self._messages for pattern in one.patterns}
        self.resume(messages)
        if new := {one.kind for one in messages for pattern in one.patterns if (one.kind, pattern) not in known}:
            self._new_kinds.put((new, places[0][1]))

    def run_once(self) -> None:
        """Waits for new patterns, and looks for them in the lines that are already there."""
        kinds, place = self._new_kinds.get()
        if self._path.is_fifo():
            # A pipe keeps no lines, and a second reader would take new ones away from the first.
            return
        with closing(self._open_again(place)) as log:
            log.use(self._messages)
            events = EventAggregator(event for event in log.read() if event.kind in kinds)
        if events.events:
            self._on_events(events)
