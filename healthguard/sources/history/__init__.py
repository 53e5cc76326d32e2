"""A site's exporter history, read from Prometheus as reports and frames."""

from collections.abc import Callable, Iterator, Mapping, Set

from healthguard.model.frames import Moment
from healthguard.model.signals import Scope
from healthguard.sources.prometheus import PrometheusSettings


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
    yield from ()
