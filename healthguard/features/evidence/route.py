"""`GET /v1/nodes/NAME/evidence`."""

from aiohttp import web

from healthguard.adapters.store.store import StoreError
from healthguard.controller.http.replies import http_error, json_reply
from healthguard.features.base import Feature
from healthguard.features.evidence.query import gather_evidence, other_nodes

MAX_CLEARED = 1000


class EvidenceFeature(Feature):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/nodes/{name}/evidence", self._evidence)]

    async def _evidence(self, request: web.Request) -> web.Response:
        controller, queries, name = self.controller, self.queries, request.match_info["name"]
        key, cleared = queries.node_key(name), []
        try:
            if key:
                await controller.stored()
            if key and queries.has_node(key):
                names = [queries.hardware(one).node for one in (key, *other_nodes(queries, key))]
                # With None, the store gives the latest of the whole fleet. A GPU may have been in a removed node.
                for one in (None, *names):
                    cleared += await controller.store.history(one, MAX_CLEARED)
        except StoreError as error:
            raise http_error(web.HTTPServiceUnavailable, f"the history cannot be read: {error}") from None
        if key is None or not queries.has_node(key):
            raise http_error(web.HTTPNotFound, f"no node is called '{name}'")
        return json_reply(gather_evidence(controller.core, key, cleared, controller.clock()))


FEATURE = EvidenceFeature
