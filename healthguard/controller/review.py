"""`GET /v1/review`. The history is decoded and judged on a thread, for one request at a time."""

import asyncio
from collections.abc import Callable

import msgspec
from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.controller.http.replies import json_reply, refusal
from healthguard.core.review import SAME_FAULT, Period, review
from healthguard.model.errors import UserError
from healthguard.model.findings import Finding
from healthguard.model.review import Review
from healthguard.model.usage import read_moment
from healthguard.yamlconf.fields import read_duration

_FINDING = msgspec.json.Decoder(Finding)


def review_route(controller: Controller, admit: Callable[..., Principal | None]) -> web.RouteDef:
    turn = asyncio.Lock()

    async def answer(request: web.Request) -> web.Response:
        admit(request, Role.OPERATOR, Role.VIEWER)
        now = controller.clock()
        try:
            start = read_moment("since", request.query.get("since", "30d"), now)
            horizon = _horizon(request.query.get("horizon", "7d"))
            if start >= now:
                raise UserError("'since' must be in the past")
        except UserError as error:
            raise refusal(web.HTTPBadRequest, str(error)) from None
        try:
            async with turn:
                return json_reply(await _review(controller, start, horizon))
        except (StoreError, msgspec.DecodeError) as error:
            raise refusal(web.HTTPServiceUnavailable, f"the history cannot be read: {error}") from None

    return web.get("/v1/review", answer)


def _horizon(text: str) -> float:
    try:
        seconds = read_duration(text)
    except ValueError as error:
        raise UserError(f"'horizon': {error}") from None
    if seconds <= SAME_FAULT:
        raise UserError("'horizon' must be longer than a minute")
    return seconds


async def _review(controller: Controller, start: float, horizon: float) -> Review:
    await controller.stored()
    bodies, oldest = await controller.history_since(start)
    log, policy = controller.core.commands.log, controller.core.engine.policy
    period = Period(start, controller.clock(), horizon, controller.keep_history, oldest)
    return await asyncio.to_thread(lambda: review([_FINDING.decode(body) for body in bodies], log, policy, period))
