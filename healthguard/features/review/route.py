"""`GET /v1/review`. The history is decoded and reviewed on a thread, for one request at a time."""

import asyncio

import msgspec
from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.http.replies import http_error, json_reply, user_errors_as
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.review.query import SAME_FAULT, ReviewPeriod, review
from healthguard.features.review.schema import Review
from healthguard.model.durations import read_moment
from healthguard.model.errors import UserError
from healthguard.model.findings import Finding
from healthguard.yamlconf.fields import read_duration

_FINDING = msgspec.json.Decoder(Finding)


class ReviewFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self._lock = asyncio.Lock()

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/review", self._get)]

    async def _get(self, request: web.Request) -> web.Response:
        now = self.controller.clock()
        with user_errors_as(web.HTTPBadRequest):
            start = read_moment("since", request.query.get("since", "30d"), now)
            horizon = _horizon(request.query.get("horizon", "7d"))
            if start >= now:
                raise UserError("'since' must be in the past")
        try:
            async with self._lock:
                return json_reply(await self._review(start, horizon))
        except (StoreError, msgspec.DecodeError) as error:
            raise http_error(web.HTTPServiceUnavailable, f"the history cannot be read: {error}") from None

    async def _review(self, start: float, horizon: float) -> Review:
        controller = self.controller
        await controller.stored()
        bodies, oldest = await controller.store.findings_since(start)
        log, policy = self.queries.audit_log(), self.queries.policy
        period = ReviewPeriod(start, controller.clock(), horizon, controller.keep_history, oldest)
        return await asyncio.to_thread(lambda: review([_FINDING.decode(body) for body in bodies], log, policy, period))


def _horizon(text: str) -> float:
    try:
        seconds = read_duration(text)
    except ValueError as error:
        raise UserError(f"'horizon': {error}") from None
    if seconds <= SAME_FAULT:
        raise UserError("'horizon' must be longer than a minute")
    return seconds


FEATURE = ReviewFeature
