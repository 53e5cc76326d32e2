"""The audit log: where each command came from, and the attempts that were refused.

Refusals are kept apart from commands, and those of people, nodes and strangers apart from each other, so that no
flood of one pushes out another. Repeats are counted in one row.
"""

import asyncio
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass

import msgspec
import structlog
from aiohttp import web

from healthguard.controller.controller import Controller
from healthguard.controller.http.access.tokens import Principal, Role
from healthguard.controller.http.rate_limiter import RateLimiter
from healthguard.controller.http.replies import json_reply, refusal
from healthguard.model.commands import RefusedRequest
from healthguard.model.records import Changes, RecordKind
from healthguard.model.text import one_line

log = structlog.get_logger()

MAX_ROWS = 200
MAX_ROWS_EACH = 20
STORE_AFTER = 2.0
SHOWN = 1000
_POOLS = ("people", "nodes", "strangers")


@dataclass(slots=True)
class Visit:
    """Who a request is from, as far as that is known."""

    address: str
    holder: Principal | None = None


VISIT = ContextVar[Visit]("visit")
"""Of the request that this task serves."""


def keep(controller: Controller, key: str, value: object) -> None:
    controller.committer.add(Changes({(RecordKind.ACCESS, key): msgspec.json.encode(value)}))


class Audit:
    def __init__(self, controller: Controller, stored: Mapping[str, bytes]) -> None:
        self._controller = controller
        self._pools = {pool: msgspec.json.decode(stored.get(pool, b"[]"), type=list[RefusedRequest]) for pool in _POOLS}
        if set_back := controller.core.recovery.set_back:
            for row in (row for rows in self._pools.values() for row in rows):
                row.first, row.time = row.first - set_back, row.time - set_back
        self._unsaved: set[str] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._logging = RateLimiter(1)

    def refused(self, visit: Visit, request: str, status: int, cause: str) -> None:
        holder, now = visit.holder, self._controller.clock()
        pool = "strangers" if holder is None else "nodes" if holder.role is Role.NODE else "people"
        who, token = (one_line(holder.name, 64), holder.token) if holder else (None, None)
        rows, cause = self._pools[pool], one_line(cause, 200)
        own = [row for row in rows if row.who == who and (holder or row.address == visit.address)]
        same = token, visit.address, request, cause
        row = next((row for row in own if (row.token, row.address, row.request, row.cause) == same), None)
        if row is None:
            role = holder.role if holder else None
            row = RefusedRequest(now, now, 0, request, status, cause, visit.address, who, role, token)
            if not self._logging.wait(pool, now):
                self._logging.charge(pool, now)
                log.warning("request refused", request=request, who=who, token=token, address=row.address, cause=cause)
            gone = own[0] if len(own) >= MAX_ROWS_EACH else rows[0] if len(rows) >= MAX_ROWS else None
        else:
            gone = row
        row.time, row.count = now, row.count + 1
        self._pools[pool] = [*(other for other in rows if other is not gone), row]
        self._unsaved.add(pool)
        self._timer = self._timer or asyncio.get_running_loop().call_later(STORE_AFTER, self.store)

    def store(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None
        while self._unsaved:
            pool = self._unsaved.pop()
            keep(self._controller, pool, self._pools[pool])

    def route(self, admit: Callable[..., object]) -> web.RouteDef:
        async def answer(request: web.Request) -> web.Response:
            admit(request, Role.OPERATOR, Role.VIEWER)
            limit = request.query.get("limit", str(SHOWN))
            if not (limit.isascii() and limit.isdigit() and len(limit) < 10):
                raise refusal(web.HTTPBadRequest, "'limit' must be a whole number")
            body: dict[str, object] = {"entries": self._controller.core.commands.log[: int(limit)]}
            if request.query.get("refused") == "true":
                rows = [row for rows in self._pools.values() for row in rows]
                body["refused"] = sorted(rows, key=lambda row: row.time)[::-1]
            return json_reply(body)

        return web.get("/v1/audit", answer)
