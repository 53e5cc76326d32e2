"""Gives the site's kernel messages, which come in the controller's directive, to the reader of the kernel log.

That reader has already passed the lines from before a pattern came. So for each new pattern, this boot's log is read
once more, by a second reader. An event's id is its place in the log, so the controller ignores one that both find.
"""

import queue
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path

from healthguard.adapters.sources.kernel_log import KernelLog, LogPosition
from healthguard.agent.event_aggregation import EventAggregator
from healthguard.model.events import KernelMessage


class SiteMessages:
    def __init__(
        self,
        log: KernelLog,
        path: Path,
        open_again: Callable[[LogPosition], KernelLog],
        on_events: Callable[[EventAggregator], None],
    ) -> None:
        self._log, self._path, self._open_again, self._on_events = log, path, open_again, on_events
        self._messages: Sequence[KernelMessage] = ()
        self._new_kinds = queue.SimpleQueue[set[str]]()

    def resume(self, messages: Sequence[KernelMessage]) -> None:
        """Call it before the log is read, with the messages of the stored directive."""
        self._messages = messages
        self._log.use(messages)

    def take(self, messages: Sequence[KernelMessage]) -> None:
        if messages == self._messages:
            return
        known = {(one.kind, pattern) for one in self._messages for pattern in one.patterns}
        self.resume(messages)
        if new := {one.kind for one in messages for pattern in one.patterns if (one.kind, pattern) not in known}:
            self._new_kinds.put(new)

    def run_once(self) -> None:
        """Waits for new patterns, and looks for them in the lines that are already there."""
        kinds = self._new_kinds.get()
        if self._path.is_fifo():
            # A pipe keeps no lines, and a second reader would take new ones away from the first.
            return
        with closing(self._open_again(LogPosition())) as log:
            log.use(self._messages)
            events = EventAggregator(event for event in log.read() if event.kind in kinds)
        if events.events:
            self._on_events(events)
