"""Tells the controller that a part of the kernel log was gone before the agent could read it.

The latest gap is kept in a file, so that an agent which restarts goes on reporting it, and then reports its end.
"""

import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from healthguard.agent.files import replace_file
from healthguard.agent.logs import log
from healthguard.model.report import Report
from healthguard.model.text import one_line

FILE = "log-gap"
SIGNAL = "kernel_log_missed"
REPORTED_FOR = 3600.0
REPEAT_GAP = 60.0
"""A flood overruns the kernel's buffer many times a second."""


class LogGaps:
    def __init__(self, folder: Path, clock: Callable[[], float] = time.time) -> None:
        self._path, self._clock = folder / FILE, clock
        self._latest: tuple[float, str] | None = None
        with suppress(OSError, ValueError):
            when, _, note = self._path.read_text(errors="replace").partition(" ")
            self._latest = float(when), one_line(note)

    def add(self, cause: str) -> bool:
        """Returns whether it is news."""
        now, note = self._clock(), one_line(cause)
        if self._latest and self._latest[1] == note and abs(now - self._latest[0]) < REPEAT_GAP:
            return False
        self._latest = now, note
        log.warning("faults may have been missed in %s", note)
        with suppress(OSError):
            replace_file(self._path, f"{now} {note}\n".encode(errors="replace"), sync=False)
        return True

    def annotate(self, report: Report) -> None:
        """A node that never had a gap does not report the signal."""
        if latest := self._latest:
            report.signals[SIGNAL] = int(abs(self._clock() - latest[0]) < REPORTED_FOR)
            if report.signals[SIGNAL]:
                report.notes[SIGNAL] = latest[1]
