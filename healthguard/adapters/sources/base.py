"""The contract between the controller and something that it polls."""

from typing import Protocol

from healthguard.model.jobs import JobReport
from healthguard.model.report import Report
from healthguard.model.samples import Samples


class Sink(Protocol):
    """Called on the event loop."""

    def report(self, report: Report) -> None: ...

    def job_report(self, report: JobReport) -> None: ...

    def samples(self, samples: Samples) -> None: ...

    def health(self, target: str, cause: str | None) -> None:
        """The outcome of each poll: None, or why the target gave nothing. Neither holds a secret."""


class Source(Protocol):
    async def run(self, sink: Sink) -> None:
        """Polls until cancelled. A slow or broken target delays only itself."""
