"""`POST /v1/drill` starts a drill, and `GET /v1/drill/ID` follows it: a drill outlasts any sensible time-out."""

from collections.abc import Callable
from contextlib import suppress

import msgspec
from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.explain import find_node
from healthguard.controller.http.access.audit import VISIT
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.controller.http.body_reader import BodyReader
from healthguard.controller.http.replies import json_reply, refusal
from healthguard.core.inputs import RunCommand
from healthguard.model.commands import Command
from healthguard.model.drill import DrillRequest
from healthguard.model.errors import UserError


def drill_routes(controller: Controller, admit: Callable[..., Principal | None]) -> list[web.RouteDef]:
    bodies = BodyReader(controller.clock)

    async def start(request: web.Request) -> web.Response:
        holder = admit(request, Role.OPERATOR)
        try:
            asked = msgspec.json.decode(await bodies.read(request) or b"{}", type=DrillRequest)
        except (ValueError, RecursionError) as error:
            raise refusal(web.HTTPBadRequest, f"the request cannot be read: {error}") from None
        if cause := controller.committer.error:
            raise refusal(web.HTTPServiceUnavailable, f"no drill runs while the store fails: {cause}")
        try:
            node = None if asked.node is None else find_node(controller, asked.node)
            drill, audited = controller.drills.start(asked, node, holder.name if holder else asked.user)
        except UserError as error:
            raise refusal(web.HTTPBadRequest, str(error)) from None
        token = holder.token if holder else None
        controller.run_command(RunCommand(Command.DRILL, audited, drill.who, token, VISIT.get().address))
        # If the store has just begun to fail, the drill's record says so.
        with suppress(StoreError):
            await controller.stored()
        return json_reply(drill)

    async def follow(request: web.Request) -> web.Response:
        admit(request, Role.OPERATOR, Role.VIEWER)
        if drill := controller.drills.records.get(request.match_info["id"]):
            return json_reply(drill)
        raise refusal(web.HTTPNotFound, "no such drill is known; a restart ends a drill, and resolves its tests")

    return [web.post("/v1/drill", start), web.get("/v1/drill/{id}", follow)]
