"""What answers on the controller's port: the API while it leads, and a few routes while it stands by."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Gauge, ProcessCollector, generate_latest

from healthguard.controller.http.body_reader import handler_args
from healthguard.controller.http.replies import json_reply
from healthguard.model.controllers import STANDBY_HEADER


class AppSwitch:
    """A protocol factory. The port stays open while the application behind it changes."""

    def __init__(self) -> None:
        self._runners: list[web.AppRunner] = []

    def __call__(self) -> asyncio.Protocol:
        assert self._runners[-1].server
        return self._runners[-1].server()

    @asynccontextmanager
    async def serving(self, application: web.Application) -> AsyncIterator[None]:
        """New connections go to this application until the block ends or an inner one begins. Its own then close."""
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        self._runners.append(runner)
        try:
            yield
        finally:
            self._runners.remove(runner)
            await runner.cleanup()


class Standby:
    """Answers while another controller leads. Only `/healthz` and `/metrics` succeed."""

    def __init__(self, cluster: str, why: Callable[[], str], store_ok: Callable[[], bool]) -> None:
        self._why = why
        self._metrics = CollectorRegistry()
        ProcessCollector(registry=self._metrics)
        for name, text, value in [
            ("leader", "1 on the controller that acts, 0 on a standby.", lambda: False),
            ("store_ok", "0 while decisions cannot be stored.", store_ok),
        ]:
            Gauge(f"healthguard_{name}", text, ["cluster"], registry=self._metrics).labels(cluster).set_function(value)

    def application(self) -> web.Application:
        application = web.Application(handler_args=handler_args())
        application.router.add_route("*", "/{path:.*}", self._handle)
        return application

    def unless(self, leads: Callable[[], bool]) -> Middleware:
        """Makes a leader answer as a standby while its lease has expired. The lease may still be renewed."""

        @web.middleware
        async def gate(request: web.Request, handler: Handler) -> web.StreamResponse:
            led = leads()
            # Reports are still taken in, so that an outage of the database leaves no gap in the windows.
            if led or request.path == "/v1/reports":
                reply = await handler(request)
                # Check again, because the handler may have waited, and only a leader may send a directive.
                if leads():
                    return reply
            return self._answer(request, untouched=not led)

        return gate

    async def _handle(self, request: web.Request) -> web.Response:
        return self._answer(request, untouched=True)

    def _answer(self, request: web.Request, untouched: bool) -> web.Response:
        if request.path == "/healthz" or (request.path == "/readyz" and request.query.get("standby") == "true"):
            reply = web.Response(text="ok\n")
        elif request.path == "/readyz":
            reply = web.Response(text="standby\n", status=503)
        elif request.path == "/metrics":
            reply = web.Response(body=generate_latest(self._metrics), headers={"Content-Type": CONTENT_TYPE_LATEST})
        else:
            error = f"this controller is a standby: {self._why()}"
            reply = json_reply({"error": error if untouched else f"{error}; the request may have taken effect"}, 503)
        if untouched or request.path == "/v1/reports":
            reply.headers[STANDBY_HEADER] = "true"
        # A connection that stayed open would still reach the standby's routes after this controller takes over.
        reply.force_close()
        reply.headers["Connection"] = "close"
        return reply
