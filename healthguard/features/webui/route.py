"""The web UI's files, which are public, and the routes that give it data, which need a token.

The fleet map is built at most once a second, however many people look. It is built in parts, so that no event waits.
"""

import asyncio
import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from healthguard.controller.controller import Controller
from healthguard.controller.http.access.audit import CALLER
from healthguard.controller.http.access.auth import USES_TOKENS
from healthguard.controller.http.access.tokens import Role
from healthguard.controller.http.replies import json_reply
from healthguard.controller.overview import overview
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.webui import fleet_map
from healthguard.features.webui.plots import plot
from healthguard.features.webui.recent_series import RecentSeries

FILES = Path(__file__).with_name("static")
STATE_LASTS = 1.0
LAYOUT_LASTS = 30.0
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


async def _in_parts(work: Iterator[None]) -> None:
    for _ in work:
        await asyncio.sleep(0)


class WebUiFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self.recent = RecentSeries(self.queries)
        self._simulated = setup.simulated
        self._lock = asyncio.Lock()
        self._layout, self._layout_time, self._sizes = fleet_map.MapLayout(), -math.inf, tuple[int, ...]()
        self._state: dict[str, object] = {}
        self._state_time = -math.inf
        self._bodies: dict[str, bytes] = {}
        """The encoded state, with the values of each signal that was asked for."""

    def routes(self) -> list[web.RouteDef]:
        files = {f"/web/{path.name}": path for path in FILES.iterdir() if path.suffix in _TYPES}
        files["/"] = files.pop("/web/index.html")
        return [
            *(web.get(at, partial(self._file, path.read_bytes(), _TYPES[path.suffix])) for at, path in files.items()),
            web.get("/web/site.json", self._site),
            web.get("/v1/session", self._session),
            web.get("/v1/fleet", self._fleet),
            web.get("/v1/fleet/layout", self._fleet_layout),
            web.get("/v1/nodes/{name}/trace", self._plot),
        ]

    def sample(self, now: float) -> None:
        self.recent.sample(now)

    async def _file(self, body: bytes, kind: str, request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _site(self, request: web.Request) -> web.Response:
        site = {"tokens": request.app[USES_TOKENS], "simulated": self._simulated}
        return await self._file(msgspec.json.encode(site), "application/json", request)

    async def _session(self, request: web.Request) -> web.Response:
        principal = CALLER.get().principal
        who = {"role": principal.role, "name": principal.name} if principal else {"role": Role.OPERATOR, "name": None}
        return json_reply({**who, "controller": self._status()})

    def _status(self) -> dict[str, object]:
        return {**msgspec.structs.asdict(overview(self.controller)), "broken": self.controller.broken}

    async def _refresh(self) -> None:
        queries = self.queries
        async with self._lock:
            if time.monotonic() - self._state_time < STATE_LASTS:
                return
            sizes, layout, state = fleet_map.fleet_sizes(queries), self._layout, fleet_map.MapState()
            if sizes != self._sizes or time.monotonic() - self._layout_time > LAYOUT_LASTS:
                await _in_parts((layout := fleet_map.MapLayout()).fill(queries))
            await _in_parts(state.fill(queries, layout, self.controller.clock()))
            incidents, count = fleet_map.open_incidents(queries)
            self._state = msgspec.structs.asdict(state) | {"incidents": incidents, "incident_count": count}
            self._state_time, self._bodies = time.monotonic(), {}
            if layout is not self._layout:
                self._layout, self._layout_time, self._sizes = layout, self._state_time, sizes

    async def _fleet_layout(self, request: web.Request) -> web.Response:
        await self._refresh()
        return web.Response(body=self._layout.encoded, content_type="application/json")

    async def _fleet(self, request: web.Request) -> web.Response:
        await self._refresh()
        signal = request.query.get("signal", "")
        if signal not in self._bodies:
            values = fleet_map.values(self.queries, self._layout, signal, self.controller.clock())
            signal = "" if values is None else signal
            body = self._state | {"controller": self._status(), "signal": signal, "values": values}
            self._bodies[signal] = msgspec.json.encode(body)
        return web.Response(body=self._bodies[signal], content_type="application/json")

    async def _plot(self, request: web.Request) -> web.Response:
        key, now = self.requested_node(request), self.controller.clock()
        return json_reply(plot(self.queries, key, self.recent.view(key, now), request.query.get("signal"), now))


FEATURE = WebUiFeature
