"""The base class of each feature's part in the controller, and how those parts are installed."""

from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple

from aiohttp import web

from healthguard.config.settings import Config
from healthguard.controller.controller import Controller
from healthguard.controller.feature import ControllerFeature
from healthguard.controller.http.metrics import MetricFactory
from healthguard.controller.http.replies import http_error
from healthguard.features import FEATURES
from healthguard.model.records import RecordKind

NODES_AT_ONCE = 200
"""A route builds a long list in parts of this size and yields between them, so that no event waits for all of it."""


class FeatureSetup(NamedTuple):
    config: Config | None = None
    """None where there is no configuration file, as in the demo."""
    records: Mapping[RecordKind, Mapping[str, bytes]] = {}
    """What the last controller stored. Read it in `__init__`, and keep no reference: it is large."""
    simulated: bool = False


class Feature(ControllerFeature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        self.controller, self.queries = controller, controller.core.queries
        self.metrics = MetricFactory(controller)

    def requested_node(self, request: web.Request) -> str:
        """The key of the node that the route's `{name}` means. Raises 404 unless that node is present."""
        name = request.match_info["name"]
        if (node := self.queries.find_node(name, self.controller.clock())) and node.present:
            return node.key
        raise http_error(web.HTTPNotFound, f"no node is called '{name}'")


def install_features(
    controller: Controller,
    config: Config | None = None,
    records: Mapping[RecordKind, Mapping[str, bytes]] | None = None,
    simulated: bool = False,
) -> None:
    """Call it before the controller runs, and before its `HttpServer` is made."""
    setup = FeatureSetup(config, records or {}, simulated)
    for name in FEATURES:
        controller.features[name] = import_module(f"healthguard.features.{name}.route").FEATURE(controller, setup)
