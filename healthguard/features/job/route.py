"""`GET /v1/jobs/ID`."""

from aiohttp import web

from healthguard.controller.controller import Controller
from healthguard.controller.http.replies import http_error, json_reply
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.job.query import job_view
from healthguard.model.errors import UserError


class JobFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self._peak_tflops = setup.config.file.usage.peak_tflops if setup.config else {}

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/jobs/{id:.+}", self._job)]

    async def _job(self, request: web.Request) -> web.Response:
        self.controller.decide()
        try:
            view = job_view(self.queries, request.match_info["id"], self.controller.clock(), self._peak_tflops)
        except UserError as error:
            raise http_error(web.HTTPNotFound, str(error)) from None
        return json_reply(view)


FEATURE = JobFeature
