"""The routes that a leading controller serves. Every error reply is JSON with the key `error`."""

from collections.abc import Mapping
from functools import partial

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, ProcessCollector, generate_latest

from healthguard.adapters.store.store import StoreError
from healthguard.controller.controller import Controller
from healthguard.controller.http.access.audit import CALLER
from healthguard.controller.http.access.auth import Authenticator
from healthguard.controller.http.access.authz import drop_foreign_jobs, name_for_new_node
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.body_reader import MAX_BODY, handler_args
from healthguard.controller.http.last_reports import LastReports
from healthguard.controller.http.metrics import ControllerMetrics
from healthguard.controller.http.replies import http_error, json_reply, user_errors_as
from healthguard.controller.http.report_limits import ReportLimits
from healthguard.core.inputs import IssueDirective
from healthguard.model.commands import Command, CommandRequest, CommandResult
from healthguard.model.directive import Directive

COMMANDS = [one for one in Command if one not in (Command.DRILL, Command.PUT_BACK)]


class HttpServer:
    """Serves reports, operators' commands, health checks and metrics, and the routes of the controller's features.

    The service makes one for each term as the leader, and listens with its `application`. `access_records` are the
    stored records of the kind `access`.
    """

    def __init__(
        self,
        controller: Controller,
        credentials: ServerCredentials,
        reports_per_second: float,
        access_records: Mapping[str, bytes] | None = None,
    ) -> None:
        self._controller, self._core = controller, controller.core
        self._auth = Authenticator(controller, credentials, access_records or {})
        self._last_directive: tuple[Directive | None, bytes] = None, b""
        self._limits = ReportLimits(controller, reports_per_second)
        self._last_reports = LastReports(controller.clock)
        self._metrics = CollectorRegistry()
        self._metrics.register(ControllerMetrics(controller))
        self._metrics.register(self._auth)
        ProcessCollector(registry=self._metrics)

    def application(self) -> web.Application:
        application = web.Application(client_max_size=MAX_BODY, middlewares=[self._serve], handler_args=handler_args())
        self._auth.install(application)
        application.add_routes(
            [
                web.post("/v1/reports", self._report),
                *(web.post(f"/v1/{one}", partial(self._command, one)) for one in COMMANDS),
                web.get("/v1/audit", self._auth.access_log.serve),
                web.get("/v1/senders", self._last_reports.serve),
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
            reply = json_reply({"error": f"there is no {request.method} {request.rel_url.raw_path}"}, error.status)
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
            return json_reply({"error": self._controller.supervisor.note("answering a request", crash)}, 500)

    async def _report(self, request: web.Request) -> web.Response:
        controller, principal = self._controller, CALLER.get().principal
        report = await self._limits.receive(request, principal)
        key = self._core.queries.node_key(report.node)
        report.token = principal.token if principal else None
        if principal:
            report.node = report.node if key else name_for_new_node(principal, report.node)
            drop_foreign_jobs(self._core.queries, report, key, controller.clock())
        self._last_reports.note(report, key)
        if error := self._limits.take(report, key):
            raise http_error(web.HTTPInternalServerError, error)
        if report.events or self._core.has_unstored_findings:
            await self._stored("the report could not be stored; send it again")
        directive = self._core.apply(IssueDirective(report.node), controller.clock())
        # Most nodes get the same directive. They share its bytes, because each connection keeps its last reply alive.
        if directive != self._last_directive[0]:
            self._last_directive = directive, msgspec.json.encode(directive)
        return web.Response(body=self._last_directive[1], content_type="application/json")

    async def _command(self, command: Command, request: web.Request) -> web.Response:
        asked, queries = await self._limits.bodies.read_json(request, CommandRequest), self._core.queries
        with user_errors_as(web.HTTPBadRequest):
            entry, names = self._controller.run_command(CALLER.get().command(command, asked))
        await self._stored("it is not stored: it takes effect once the store works, and a restart before then loses it")
        keys = filter(None, map(queries.node_key, names))
        return json_reply(CommandResult(entry, [queries.command_effect(command, key) for key in keys]))

    async def _stored(self, otherwise: str) -> None:
        try:
            await self._controller.stored()
        except StoreError as error:
            raise http_error(web.HTTPServiceUnavailable, f"{otherwise}: {error}", Retry_After="1") from None

    async def _alive(self, request: web.Request) -> web.Response:
        if error := self._controller.broken:
            return web.Response(text=f"{error}\n", status=503)
        return web.Response(text="ok\n")

    async def _ready(self, request: web.Request) -> web.Response:
        if not self._controller.ready.is_set():
            return web.Response(text="starting\n", status=503)
        if self._controller.committer.error:
            return web.Response(text="the store fails\n", status=503)
        return await self._alive(request)

    async def _expose(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self._metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})
