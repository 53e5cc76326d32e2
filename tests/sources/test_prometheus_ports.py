import asyncio

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.formats.exporters import parse_scrape
from healthguard.adapters.sources.exporter import ExporterSettings
from tests.clusters.prometheus import Prometheus, job
from tests.formats.test_node_exporter import UNAME, node_scrape
from tests.sources.polling import running
from tests.sources.test_prometheus import settings


@pytest.mark.servers
async def test_ports_come_directly_and_through_prometheus(tmp_path):
    served = [node_scrape() + UNAME]

    async def metrics(_):
        return web.Response(text=served[-1])

    app = web.Application()
    app.router.add_get("/metrics", metrics)
    async with TestServer(app) as server:
        url = str(server.make_url("/metrics"))
        expected = parse_scrape(served[0], "", "")[0].ports
        async with running(ExporterSettings(type="exporter", targets=[url])) as sink:
            assert (await sink.next("gpu7")).ports == expected
        prometheus = Prometheus(tmp_path, [job("node", url, {}, False, "500ms")])
        await asyncio.to_thread(prometheus.__enter__)
        try:
            async with asyncio.timeout(60):
                while not await asyncio.to_thread(prometheus.query, "node_uname_info"):
                    await asyncio.sleep(0.2)
            async with running(settings(prometheus.url)) as sink:
                report = await sink.next("gpu7")
                assert (report.ports, report.gpus, report.source) == (expected, None, "node-exporter")
                served.append(node_scrape(state_id=1) + UNAME)
                await sink.next("gpu7", lambda report: report.ports[0].signals["up"] == 0)
        finally:
            await asyncio.to_thread(prometheus.__exit__, None, None, None)
