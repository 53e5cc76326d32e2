"""The HTTP API. Every refusal is JSON with an `error` that names its cause."""

import asyncio
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.drill_routes import drill_routes
from healthguard.controller.explain import explain_node
from healthguard.controller.http.access.audit import VISIT
from healthguard.controller.http.access.auth import Authenticator
from healthguard.controller.http.access.authz import drop_foreign_jobs, may_report
from healthguard.controller.http.access.keys import Keys
from healthguard.controller.http.access.tokens import Principal, Role, Tokens
from healthguard.controller.http.body_reader import MAX_BODY, handler_args
from healthguard.controller.http.last_reports import LastReports
from healthguard.controller.http.metrics import Metrics
from healthguard.controller.http.replies import json_reply as _json
from healthguard.controller.http.replies import refusal as _refusal
from healthguard.controller.http.report_limits import ReportLimits
from healthguard.controller.http.webui import WebUi
from healthguard.controller.overview import overview
from healthguard.controller.review import review_route
from healthguard.controller.usage import TeamMetrics, usage_route
from healthguard.core.evidence import gather, other_homes
from healthguard.core.inputs import IssueDirective, RunCommand
from healthguard.core.inventory import entry
from healthguard.core.job_view import find_job, job_view
from healthguard.core.views import placed, visible
from healthguard.model.commands import Command, CommandRequest, CommandResult
from healthguard.model.directive import Directive
from healthguard.model.errors import UserError
from healthguard.model.status import PlacedNode

MAX_CLEARED = 1000
NODES_AT_ONCE = 200
"""A long list is put together in parts, so that an event never waits for all of it."""


class Api:
    def __init__(self, controller: Controller, keys: Keys | Tokens | None, reports_per_second: float) -> None:
        self._controller, self._keys = controller, keys if isinstance(keys, Keys) else Keys(keys)
        self._admission = Authenticator(controller, self._keys)
        self._admit = self._admission.admit
        self._fleet = controller.core.engine.fleet
        self._answer: tuple[Directive | None, bytes] = None, b""
        self._intake = ReportLimits(controller, reports_per_second)
        self._senders = LastReports(controller.clock)
        self._metrics = CollectorRegistry()
        self._metrics.register(Metrics(controller))
        self._metrics.register(TeamMetrics(controller.core))
        self._metrics.register(self._admission)
        ProcessCollector(registry=self._metrics)

    def application(self, simulated: bool = False) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY, middlewares=[self._serve], handler_args=handler_args())
        self._admission.guard(application)
        application.add_routes(
            [
                web.post("/v1/reports", self._report),
                web.get("/v1/nodes", self._nodes),
                web.get("/v1/nodes/{name}", self._node),
                web.get("/v1/nodes/{name}/evidence", self._evidence),
                web.get("/v1/nodes/{name}/explain", self._explain),
                web.get("/v1/jobs/{id:.+}", self._job),
                web.get("/v1/inventory", self._inventory),
                self._admission.audit.route(self._admit),
                *(
                    web.post(f"/v1/{verb}", partial(self._operate, verb))
                    for verb in Command
                    if verb is not Command.DRILL
                ),
                *drill_routes(self._controller, self._admit),
                usage_route(self._controller, self._admit),
                review_route(self._controller, self._admit),
                self._senders.route(self._admit),
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
                web.get("/metrics", self._expose),
            ]
        )
        guarded = self._keys.tokens is not None
        application.add_routes(WebUi(self._controller, self._admit, guarded, simulated).routes())
        return application

    @web.middleware
    async def _serve(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        if error := request.match_info.http_exception:
            reply = _json({"error": f"there is no {request.method} {request.rel_url.raw_path}"}, error.status)
            if "Allow" in error.headers:
                reply.headers["Allow"] = error.headers["Allow"]
            return reply
        if request.path.startswith("/v1/"):
            await self._controller.ready.wait()
        try:
            return await handler(request)
        except web.HTTPException:
            raise
        except Exception as crash:
            return _json({"error": self._controller.supervisor.note("answering a request", crash)}, 500)

    def _authorize(self, holder: Principal | None, name: str) -> None:
        if holder and not may_report(holder, self._fleet, name, self._fleet.find(name)):
            raise _refusal(web.HTTPForbidden, f"this token is not for the node '{name}'")

    async def _report(self, request: web.Request) -> web.Response:
        holder = self._admit(request, Role.NODE)
        report = await self._intake.receive(request, partial(self._authorize, holder))
        node = self._fleet.find(report.node)
        if holder:
            drop_foreign_jobs(self._controller.core.engine, report, node, self._controller.clock())
        self._senders.note(report)
        if cause := self._intake.take(report, node):
            raise _refusal(web.HTTPInternalServerError, cause)
        if report.events or self._controller.core.has_unstored_findings:
            try:
                await self._controller.stored()
            except StoreError as error:
                cause = f"the report could not be stored; send it again: {error}"
                raise _refusal(web.HTTPServiceUnavailable, cause, Retry_After="1") from None
        # Most nodes get the same answer, and each connection holds on to its last.
        directive = self._controller.core.apply(IssueDirective(report.node), self._controller.clock())
        if directive != self._answer[0]:
            self._answer = directive, msgspec.json.encode(directive)
        return web.Response(body=self._answer[1], content_type="application/json")

    async def _nodes(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        controller, detail = self._controller, request.query.get("signals") != "false"
        controller.decide()
        nodes, parts = visible(controller.core), []
        for start in range(0, len(nodes), NODES_AT_ONCE):
            await asyncio.sleep(0)
            part = [node for node in nodes[start : start + NODES_AT_ONCE] if self._fleet.nodes.get(node.key) is node]
            parts += [_raw(status) for status in placed(controller.core, part, controller.clock(), detail)]
        return _json({"nodes": parts, "controller": overview(controller)})

    async def _node(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        controller, name = self._controller, request.match_info["name"]
        controller.decide()
        node = self._fleet.find(name)
        if node is None or not node.present:
            raise _refusal(web.HTTPNotFound, f"no node is called '{name}'")
        return _json(placed(controller.core, [node], controller.clock(), detail=True)[0])

    async def _evidence(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        controller, name = self._controller, request.match_info["name"]
        node, cleared = self._fleet.find(name), []
        try:
            if node:
                await controller.stored()
                for home in (None, node.name, *(other.name for other in other_homes(controller.core, node))):
                    cleared += await controller.history(home, MAX_CLEARED)
        except StoreError as error:
            raise _refusal(web.HTTPServiceUnavailable, f"the history cannot be read: {error}") from None
        if node is None or self._fleet.nodes.get(node.key) is not node:
            raise _refusal(web.HTTPNotFound, f"no node is called '{name}'")
        return _json(gather(controller.core, node, cleared, controller.clock()))

    async def _explain(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        try:
            return _json(await explain_node(self._controller, request.match_info["name"]))
        except UserError as error:
            raise _refusal(web.HTTPNotFound, str(error)) from None

    async def _job(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        controller = self._controller
        controller.decide()
        try:
            job = find_job(controller.core, request.match_info["id"])
        except UserError as error:
            raise _refusal(web.HTTPNotFound, str(error)) from None
        return _json(job_view(controller.core, job, controller.clock()))

    async def _inventory(self, request: web.Request) -> web.Response:
        self._admit(request, Role.OPERATOR, Role.VIEWER)
        core, entries = self._controller.core, []
        for number, node in enumerate(visible(core)):
            if number % NODES_AT_ONCE == 0:
                await asyncio.sleep(0)
            entries.append(msgspec.Raw(msgspec.json.encode(entry(core, node))))
        return _json({"nodes": entries})

    async def _operate(self, verb: Command, request: web.Request) -> web.Response:
        holder = self._admit(request, Role.OPERATOR)
        controller, operations = self._controller, self._controller.core.commands
        try:
            asked = msgspec.json.decode(await self._intake.bodies.read(request) or b"{}", type=CommandRequest)
        except (ValueError, RecursionError) as error:
            raise _refusal(web.HTTPBadRequest, f"the request cannot be read: {error}") from None
        who, token = (holder.name, holder.token) if holder else (asked.user, None)
        try:
            entry, names = controller.run_command(RunCommand(verb, asked, who, token, VISIT.get().address))
        except UserError as error:
            raise _refusal(web.HTTPBadRequest, str(error)) from None
        nodes = list(filter(None, map(self._fleet.find, names)))
        try:
            await controller.stored()
        except StoreError as error:
            cause = (
                f"it is not stored: it takes effect once the store works, and a restart before then loses it: {error}"
            )
            raise _refusal(web.HTTPServiceUnavailable, cause, Retry_After="1") from None
        return _json(CommandResult(entry, [operations.effect(verb, node) for node in nodes]))

    async def _alive(self, request: web.Request) -> web.Response:
        if cause := self._controller.broken:
            return web.Response(text=f"{cause}\n", status=503)
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        if not self._controller.ready.is_set():
            return web.Response(text="starting\n", status=503)
        if self._controller.committer.error:
            return web.Response(text="the store fails\n", status=503)
        return await self._alive(request)

    async def _expose(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})


def _raw(status: PlacedNode) -> msgspec.Raw:
    return msgspec.Raw(msgspec.json.encode(status))
