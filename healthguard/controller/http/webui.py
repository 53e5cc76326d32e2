"""The web page: its files, which are public, and the routes that feed it, which need a token.

The fleet's picture is made at most once a second however many people look, and in parts, so that no event waits long.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import msgspec
from aiohttp import web

from healthguard.controller.controller import Controller
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.controller.http.replies import json_reply, refusal
from healthguard.controller.overview import overview
from healthguard.core import fleet_map
from healthguard.core.plots import plot

FILES = Path(__file__).with_name("web")
PICTURE_LASTS = 1.0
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


class WebUi:
    def __init__(
        self, controller: Controller, admit: Callable[..., Principal | None], guarded: bool, simulated: bool
    ) -> None:
        self._controller, self._core = controller, controller.core
        self._admit: Callable[[web.Request], Principal | None] = lambda request: admit(
            request, Role.OPERATOR, Role.VIEWER
        )
        self._site = {"tokens": guarded, "simulated": simulated}
        self._lock = asyncio.Lock()
        self._layout, self._laid_out, self._census = fleet_map.Layout(), -math.inf, fleet_map.census(self._core)
        self._picture: dict[str, object] = {}
        self._pictured = -math.inf
        self._bodies: dict[str, bytes] = {}
        """The picture with each signal that was asked for."""

    def routes(self) -> list[web.RouteDef]:
        files = {f"/web/{path.name}": path for path in FILES.iterdir() if path.suffix in _TYPES}
        files["/"] = files.pop("/web/index.html")
        return [
            *(web.get(at, partial(self._file, path.read_bytes(), _TYPES[path.suffix])) for at, path in files.items()),
            web.get("/web/site.json", partial(self._file, msgspec.json.encode(self._site), "application/json")),
            web.get("/v1/session", self._session),
            web.get("/v1/fleet", self._fleet),
            web.get("/v1/fleet/layout", self._budget),
            web.get("/v1/nodes/{name}/trace", self._trace),
        ]

    async def _file(self, body: bytes, kind: str, request: web.Request) -> web.Response:
        return web.Response(body=body, content_type=kind, charset="utf-8", headers=_HEADERS)

    async def _session(self, request: web.Request) -> web.Response:
        holder = self._admit(request)
        who = {"role": holder.role, "name": holder.name} if holder else {"role": Role.OPERATOR, "name": None}
        return json_reply({**who, "controller": self._status()})

    def _status(self) -> dict[str, object]:
        return {**msgspec.structs.asdict(overview(self._controller)), "broken": self._controller.broken}

    async def _refresh(self) -> None:
        core = self._core
        async with self._lock:
            if time.monotonic() - self._pictured < PICTURE_LASTS:
                return
            census, layout, picture = fleet_map.census(core), self._layout, fleet_map.Picture()
            if census != self._census or time.monotonic() - self._laid_out > LAYOUT_LASTS:
                await _in_parts((layout := fleet_map.Layout()).fill(core))
            await _in_parts(picture.fill(core, layout, self._controller.clock()))
            incidents, count = fleet_map.open_incidents(core)
            self._picture = msgspec.structs.asdict(picture) | {"incidents": incidents, "incident_count": count}
            self._pictured, self._bodies = time.monotonic(), {}
            if layout is not self._layout:
                self._layout, self._laid_out, self._census = layout, self._pictured, census

    async def _budget(self, request: web.Request) -> web.Response:
        self._admit(request)
        await self._refresh()
        return web.Response(body=self._layout.encoded, content_type="application/json")

    async def _fleet(self, request: web.Request) -> web.Response:
        self._admit(request)
        await self._refresh()
        signal = request.query.get("signal", "")
        if signal not in self._bodies:
            values = fleet_map.values(self._core, self._layout, signal, self._controller.clock())
            signal = "" if values is None else signal
            body = self._picture | {"controller": self._status(), "signal": signal, "values": values}
            self._bodies[signal] = msgspec.json.encode(body)
        return web.Response(body=self._bodies[signal], content_type="application/json")

    async def _trace(self, request: web.Request) -> web.Response:
        self._admit(request)
        name, now = request.match_info["name"], self._controller.clock()
        node = self._core.engine.fleet.find(name)
        if node is None or not node.present:
            raise refusal(web.HTTPNotFound, f"no node is called '{name}'")
        trails = self._controller.traces.view(node, now)
        return json_reply(plot(self._core.engine, node, trails, request.query.get("signal"), now))
