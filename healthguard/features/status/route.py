"""`GET /v1/nodes` and `GET /v1/nodes/NAME`."""

import asyncio

import msgspec
from aiohttp import web

from healthguard.controller.http.replies import json_reply
from healthguard.controller.overview import overview
from healthguard.features.base import NODES_AT_ONCE, Feature


class StatusFeature(Feature):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/nodes", self._nodes), web.get("/v1/nodes/{name}", self._node)]

    async def _nodes(self, request: web.Request) -> web.Response:
        detail = request.query.get("signals") != "false"
        self.controller.decide()
        keys, encoded = self.queries.node_keys(), []
        for start in range(0, len(keys), NODES_AT_ONCE):
            await asyncio.sleep(0)
            nodes = self.queries.node_status(keys[start : start + NODES_AT_ONCE], self.controller.clock(), detail)
            encoded += [msgspec.Raw(msgspec.json.encode(node)) for node in nodes]
        return json_reply({"nodes": encoded, "controller": overview(self.controller)})

    async def _node(self, request: web.Request) -> web.Response:
        self.controller.decide()
        return json_reply(self.queries.node_status([self.requested_node(request)], self.controller.clock())[0])


FEATURE = StatusFeature
