"""All that the controller knows about features. The package `features` has the list, and installs them."""

from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol

from aiohttp import web
from prometheus_client.core import Metric

from healthguard.core.decision import Decision
from healthguard.core.inputs import Input


class ControllerFeature:
    """A feature overrides the methods that it needs. All of them run on the controller's event loop."""

    def routes(self) -> list[web.RouteDef]:
        """Under `/v1`, a GET needs a viewer's token and any other method an operator's. The API checks that."""
        return []

    def tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """Work that runs as long as the controller does, by a name for the log. It is restarted if it fails."""
        return {}

    def sample(self, now: float) -> None:
        """Called after signals are judged, which is at least once a second. It must be cheap when nothing is due."""

    def collect(self) -> Iterable[Metric]:
        """Its metrics, for `/metrics`."""
        return []


class CoreObserver(Protocol):
    """Sees all that the controller does with its core, in order. The recorder is one."""

    def applied(self, given: Input, now: float) -> None:
        """Not called for an input that raised an exception, because that changed nothing."""

    def before_step(self, now: float, judge: bool, final: bool) -> None: ...

    def after_step(self, decision: Decision) -> None: ...
