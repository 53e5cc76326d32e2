"""`GET /v1/inventory`."""

import asyncio

import msgspec
from aiohttp import web

from healthguard.controller.http.replies import json_reply
from healthguard.features.base import NODES_AT_ONCE, Feature
from healthguard.features.inventory.query import inventory_node


class InventoryFeature(Feature):
    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/inventory", self._inventory)]

    async def _inventory(self, request: web.Request) -> web.Response:
        encoded = []
        for number, key in enumerate(self.queries.node_keys()):
            if number % NODES_AT_ONCE == 0:
                await asyncio.sleep(0)
            if self.queries.has_node(key):
                encoded.append(msgspec.Raw(msgspec.json.encode(inventory_node(self.queries, key))))
        return json_reply({"nodes": encoded})


FEATURE = InventoryFeature
