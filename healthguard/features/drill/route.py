"""`POST /v1/drill` starts a drill. It runs too long for one request, so the client polls `GET /v1/drill/ID`."""

from collections.abc import Awaitable, Callable
from contextlib import suppress

from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.http.access.audit import CALLER
from healthguard.controller.http.body_reader import BodyReader
from healthguard.controller.http.replies import http_error, json_reply, user_errors_as
from healthguard.core.options import Mode
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.drill.runner import DrillRunner
from healthguard.features.drill.schema import DrillRequest
from healthguard.features.lookup import find_node
from healthguard.model.commands import Command
from healthguard.model.records import RecordKind


class DrillFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self.runner = DrillRunner(controller, setup.records.get(RecordKind.DRILL, {}))
        self._bodies = BodyReader(controller.clock)

    def routes(self) -> list[web.RouteDef]:
        return [web.post("/v1/drill", self._start), web.get("/v1/drill/{id}", self._follow)]

    def tasks(self) -> dict[str, Callable[[], Awaitable[None]]]:
        return {} if self.controller.mode is Mode.OBSERVE else {"running drills": self.runner.run}

    async def _start(self, request: web.Request) -> web.Response:
        controller, principal = self.controller, CALLER.get().principal
        asked = await self._bodies.read_json(request, DrillRequest)
        if store_error := controller.committer.error:
            raise http_error(web.HTTPServiceUnavailable, f"no drill runs while the store fails: {store_error}")
        with user_errors_as(web.HTTPBadRequest):
            node = None if asked.node is None else find_node(self.queries, asked.node, controller.clock())
            drill, audited = self.runner.start(asked, node, principal.name if principal else asked.user)
        controller.run_command(CALLER.get().command(Command.DRILL, audited))
        # If the store has just begun to fail, the drill's results will say so.
        with suppress(StoreError):
            await controller.stored()
        return json_reply(drill)

    async def _follow(self, request: web.Request) -> web.Response:
        if drill := self.runner.records.get(request.match_info["id"]):
            return json_reply(drill)
        raise http_error(web.HTTPNotFound, "no such drill is known; a restart ends a drill, and resolves its tests")


FEATURE = DrillFeature
