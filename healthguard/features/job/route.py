"""`GET /v1/jobs/ID`."""

from aiohttp import web

from healthguard.controller.controller import Controller
from healthguard.controller.http.replies import json_reply, user_errors_as
from healthguard.features.base import Feature, FeatureSetup
from healthguard.features.job.query import job_view


class JobFeature(Feature):
    def __init__(self, controller: Controller, setup: FeatureSetup) -> None:
        super().__init__(controller, setup)
        self._peak_tflops = setup.config.file.usage.peak_tflops if setup.config else {}

    def routes(self) -> list[web.RouteDef]:
        return [web.get("/v1/jobs/{id:.+}", self._job)]

    async def _job(self, request: web.Request) -> web.Response:
        self.controller.decide()
        name, now = request.match_info["id"], self.controller.clock()
        with user_errors_as(web.HTTPNotFound):
            return json_reply(job_view(self.queries, name, now, self._peak_tflops))


FEATURE = JobFeature
