"""The interface of a source, which is something that the controller polls for reports, and the base of its settings."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from typing import Annotated, ClassVar, Protocol

from pydantic import AfterValidator

from healthguard.model.report import Report
from healthguard.model.samples import JobReport, Samples
from healthguard.model.signals import Registry
from healthguard.plugins import PluginSettings
from healthguard.yamlconf.fields import Duration


class Sink(Protocol):
    """Takes what a source has read. Call it only on the event loop."""

    def report(self, report: Report) -> None: ...

    def job_report(self, report: JobReport) -> None: ...

    def samples(self, samples: Samples) -> None: ...

    def health(self, target: str, error: str | None, /) -> None:
        """Call this after each poll of each target, with None or the reason why it failed. Both texts are shown."""


class Source(Protocol):
    async def run(self, sink: Sink) -> None:
        """Polls at once, and then until it is cancelled. A slow or broken target must delay only itself."""


def _positive(seconds: float) -> float:
    if seconds <= 0:
        raise ValueError("it must be longer than 0s")
    return seconds


Period = Annotated[Duration, AfterValidator(_positive)]


class SourceSettings(PluginSettings):
    """The base of every entry under `sources`. A subclass adds its keys, and implements `build`.

    The other members have defaults that suit a source with one target.
    """

    GROUP = "healthguard.sources"
    TARGETS_ARE_NODES: ClassVar[bool] = False
    """Whether each target is a URL whose host is a node, so that `doctor` can list failing targets as nodes."""
    NAMING_ADVICE: ClassVar[str] = ""
    """The fix that `doctor` shows when this source's node names match no scheduler's."""

    interval: Period | None = None
    """How often to poll. Default: the controller's `interval`."""

    @abstractmethod
    def build(self, interval: float, stale_after: float, extra: Mapping[str, str]) -> Source:
        """Makes the source, without contacting anything. Raises UserError.

        `interval` and `stale_after` are the controller's. `extra` maps an exporter's metrics to the site's own signals.
        """

    def bind_signals(self, registry: Registry) -> Iterable[tuple[tuple[str | int, ...], ValueError]]:
        """Looks up the signals that the entry names. Gives each mistake, with the keys and indexes that lead to it."""
        return ()

    @property
    def target_count(self) -> int:
        """How many targets `Sink.health` is called for. `doctor` stops the source when it has heard of all of them."""
        return 1

    @property
    def lag(self) -> float:
        """How many seconds old a value is, at least, when the source delivers it."""
        return 0.0

    async def scrape_intervals(self) -> dict[str, float]:
        """For `doctor`: how often the server behind this source samples the nodes, in seconds by scrape job."""
        return {}
