"""The HTTP API. Every refusal is JSON with an `error` that names its cause."""

from collections.abc import Mapping
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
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
from healthguard.core.inputs import IssueDirective, RunCommand
from healthguard.model.commands import Command, CommandRequest, CommandResult
from healthguard.model.directive import Directive
from healthguard.model.errors import UserError


class Api:
    def __init__(
        self,
        controller: Controller,
        keys: Keys | Tokens | None,
        reports_per_second: float,
        access_records: Mapping[str, bytes] | None = None,
    ) -> None:
        self._controller, self._keys = controller, keys if isinstance(keys, Keys) else Keys(keys)
        self._admission = Authenticator(controller, self._keys, access_records or {})
        self._admit = self._admission.admit
        self._fleet = controller.core.engine.fleet
        self._token_issuers = controller.core.options.planner.schedulers_that(lambda can: can.has_service_accounts)
        self._answer: tuple[Directive | None, bytes] = None, b""
        self._intake = ReportLimits(controller, reports_per_second)
        self._senders = LastReports(controller.clock)
        self._metrics = CollectorRegistry()
        self._metrics.register(Metrics(controller))
        self._metrics.register(self._admission)
        ProcessCollector(registry=self._metrics)

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY, middlewares=[self._serve], handler_args=handler_args())
        self._admission.guard(application)
        application.add_routes(
            [
                web.post("/v1/reports", self._report),
                self._admission.audit.route(self._admit),
                *(
                    web.post(f"/v1/{verb}", partial(self._operate, verb))
                    for verb in Command
                    if verb is not Command.DRILL
                ),
                self._senders.route(self._admit),
                web.get("/healthz", self._alive),
                web.get("/readyz", self._ready),
                web.get("/metrics", self._expose),
                *(route for feature in self._controller.features.values() for route in feature.routes()),
            ]
        )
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
        if holder and not may_report(holder, self._fleet, name, self._fleet.find(name), self._token_issuers):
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
