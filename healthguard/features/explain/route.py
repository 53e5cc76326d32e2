"""`GET /v1/nodes/NAME/explain`. It adds what the core does not know: cleared findings, and adapters' errors."""

import asyncio

from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.dispatcher import ChannelStatus
from healthguard.controller.http.replies import json_reply, user_errors_as
from healthguard.features.base import Feature
from healthguard.features.explain.query import AdapterErrors, explain
from healthguard.features.explain.schema import Explanation
from healthguard.features.explain.timeline import MAX_ENTRIES_SHOWN
from healthguard.features.lookup import find_node
from healthguard.model.findings import Finding
from healthguard.model.text import one_line, plural

HISTORY_TIMEOUT = 5.0


class ExplainFeature(Feature):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/nodes/{name}/explain", self._get)]

    async def _get(self, request: web.Request) -> web.Response:
        with user_errors_as(web.HTTPNotFound):
            return json_reply(await self._explain(request.match_info["name"]))

    async def _explain(self, name: str) -> Explanation:
        """It also answers while the store fails or hangs, because people need it most then."""
        controller = self.controller
        controller.decide()
        node, history_error = find_node(self.queries, name, controller.clock()), None
        cleared: list[Finding] = []
        try:
            async with asyncio.timeout(HISTORY_TIMEOUT):
                await controller.stored()
                cleared = await controller.store.history(node.name, MAX_ENTRIES_SHOWN + 1)
        except (StoreError, TimeoutError) as error:
            history_error = one_line(str(error)) or "the store does not answer"
        errors = AdapterErrors(
            schedulers={scheduler: one.error for scheduler, one in controller.reconcilers.items() if one.error},
            notifiers={one.channel: _notifier_error(one) for one in controller.dispatcher.status() if one.last_error},
            store=controller.committer.error,
            history=history_error,
        )
        now = controller.clock()
        return explain(controller.core, find_node(self.queries, name, now), cleared, errors, now)


def _notifier_error(status: ChannelStatus) -> str:
    """A refused message counts until the history is pruned, so it can be much older than the incident."""
    if status.pending or not status.refused:
        return f"{status.pending} waiting: {status.last_error}"
    return f"it has refused {plural(status.refused, 'message')}, perhaps of another incident: {status.last_error}"


FEATURE = ExplainFeature
