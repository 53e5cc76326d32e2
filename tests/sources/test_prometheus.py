import contextlib
import time

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from pydantic import ValidationError

from healthguard.adapters.formats.exporters import parse_scrape
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.model.errors import UserError
from healthguard.model.report import Job
from tests.clusters.processes import wait_for
from tests.clusters.prometheus import Prometheus, job
from tests.sources.polling import running
from tests.standins.exporter import Exporter, render

ODD = 'a"} or {b=~".*\\\n°'
OWN_POD = {"pod": "telemetry-0", "namespace": "monitoring"}
TRAINER = Job("vision/trainer-0", team="vision")


def settings(url, **keys):
    return PrometheusSettings.model_validate({"type": "prometheus", "url": url, **keys})


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    """Each test has a node of its own, and selects it by the label `case`."""
    with Exporter("plain", "renamed", "honoured", "twice", "dying", "odd", "named") as exporter:

        def scrape(node, name=None, /, honor_labels=False, **labels):
            return job(name or node, exporter.url(node), {"case": node, **labels}, honor_labels, "500ms")

        jobs = [
            *map(scrape, ("plain", "twice", "dying")),
            scrape("twice", "twice-again"),
            scrape("renamed", **OWN_POD),
            scrape("honoured", honor_labels=True, **OWN_POD),
            scrape("odd", case=ODD),
            scrape("named", node="from-discovery", machine="from-site"),
        ]
        with Prometheus(tmp_path_factory.mktemp("prometheus"), jobs) as prometheus:
            wait_for(lambda: len(prometheus.query("up == 1")) == len(jobs), "every first scrape", timeout=60)
            yield exporter, prometheus


@pytest.mark.servers
class TestRealPrometheus:
    @pytest.fixture(autouse=True)
    def _site(self, site):
        self.exporter, self.prometheus = site

    def source(self, case, stale_after=300, **keys):
        return running(settings(self.prometheus.url, selector={"case": case}, **keys), stale_after=stale_after)

    async def test_it_gives_what_a_direct_scrape_gives(self):
        node = self.exporter["plain"]
        async with self.source("plain") as sink:
            await sink.next("plain")
            node.gpus[1].xid = 79
            report = await sink.next("plain", lambda report: report.gpus[1].last_xid)
            assert report.gpus == parse_scrape(render([node]), "", "")[0].gpus
            assert report.source == "prometheus"
            node.gpus[1].xid = 31
            await sink.next("plain", lambda report: report.gpus[1].last_xid == 31)
            assert {report.node for report in sink.reports} == {"plain"}

    @pytest.mark.parametrize("case", ["renamed", "honoured"])
    async def test_pods_come_and_go_and_the_exporters_own_is_none(self, case):
        gpu = self.exporter[case].gpus[0]
        async with self.source(case) as sink:
            assert [one.jobs for one in (await sink.next(case)).gpus] == [None, None]
            gpu.pod = TRAINER.id
            report = await sink.next(case, lambda report: report.gpus[0].jobs)
            assert [one.jobs for one in report.gpus] == [[TRAINER], []]
            gpu.pod = None
            gpu.set(GPU_UTIL=0)
            report = await sink.next(case, lambda report: report.gpus[0].signals["util"] == 0)
            assert [one.jobs for one in report.gpus] == [None, None]

    async def test_two_jobs_neither_double_nor_turn_back_a_counter(self):
        async with self.source("twice") as sink:
            for count in (10, 20, 30):
                self.exporter["twice"].set(ECC_SBE_VOL_TOTAL=count)
                await sink.next("twice", lambda report, count=count: report.gpus[0].signals["ecc_correctable"] == count)
        counts = [report.gpus[0].signals["ecc_correctable"] for report in sink.reports]
        assert counts == sorted(counts)
        assert set(counts) <= {0, 10, 20, 30}

    async def test_old_samples_are_not_passed_off_as_new(self):
        async with self.source("dying", stale_after=3) as sink:
            await sink.next("dying")
            self.exporter["dying"].fail = 500
            await sink.failure("no GPU samples from the last 3s")
        stored = self.prometheus.query('DCGM_FI_DEV_GPU_TEMP{case="dying",gpu="0"}[5m]')[0]["values"]
        times = [report.time for report in sink.reports]
        assert times == sorted(set(times))
        assert set(times) <= {stamp for stamp, _ in stored}

    async def test_the_selector_is_quoted(self):
        async with self.source(ODD) as sink:
            await sink.next("odd")
            assert {report.node for report in sink.reports} == {"odd"}

    @pytest.mark.parametrize(
        ("keys", "node"), [({"node_from": "target"}, "from-discovery"), ({"node_label": "machine"}, "from-site")]
    )
    async def test_another_label_can_name_the_node(self, keys, node):
        async with self.source("named", **keys) as sink:
            await sink.next(node)
            assert {report.node for report in sink.reports} == {node}

    async def test_a_missing_node_label_is_the_cause(self):
        async with self.source("named", node_label="absent") as sink:
            await sink.failure("node_label")
            assert sink.reports == []

    async def test_delay_leaves_out_the_youngest_samples(self):
        async with self.source("plain", delay="2s") as sink:
            assert (await sink.next("plain")).time <= time.time() - 2

    async def test_a_wrong_path_is_the_cause(self):
        async with running(settings(self.prometheus.url + "/wrong")) as sink:
            assert "check `url`" in await sink.failure()

    def test_saved_federated_output(self):
        gpu = self.exporter["renamed"].gpus[1]
        gpu.pod = TRAINER.id
        wait_for(lambda: self.prometheus.query('{exported_pod!="",gpu="1"}'), "the pod")
        (report,) = parse_scrape(self.prometheus.get("/federate", **{"match[]": '{case="renamed"}'}), "", "")
        gpu.pod = None
        assert (report.node, [one.jobs for one in report.gpus]) == ("renamed", [[], [TRAINER]])


@contextlib.asynccontextmanager
async def answering(*replies):
    """A server that gives these replies in turn, and the last one from then on."""
    waiting = list(replies)

    async def query(_):
        status, body = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return web.json_response(body, status=status)

    app = web.Application()
    app.router.add_post("/prefix/api/v1/query", query)
    async with TestServer(app, host="127.0.0.1") as server:
        yield f"http://ada:hunter2@127.0.0.1:{server.port}/prefix/"


def matrix(stamp, value="40"):
    labels = {"__name__": "DCGM_FI_DEV_GPU_TEMP", "gpu": "0", "Hostname": "n1"}
    return 200, {"status": "success", "data": {"result": [{"metric": labels, "values": [[stamp, value]]}]}}


async def test_a_passing_failure_is_retried_and_a_scrape_is_delivered_once():
    async with answering((503, {}), matrix(time.time())) as url, running(settings(url)) as sink:
        await sink.polls(3)
    assert {cause for _, cause in sink.outcomes} == {None}
    assert len(sink.reports) == 1


@pytest.mark.parametrize(
    ("reply", "cause"),
    [
        ((422, {"status": "error", "error": "no tenant hunter2 or hunter3"}), "HTTP 422: no tenant *** or ***"),
        ((503, "down"), "HTTP 503"),
        ((200, ["a login page"]), "not from a Prometheus query API"),
        (matrix(1000), "is either clock wrong?"),
        (matrix(1000, "hot"), "not in the query API's form"),
    ],
)
async def test_a_bad_reply_gives_a_cause_without_secrets(reply, cause):
    async with answering(reply) as url, running(settings(url, headers={"X-Key": "hunter3"})) as sink:
        assert cause in await sink.failure()
    assert sink.reports == []
    assert "hunter" not in repr(sink.outcomes)


@pytest.mark.parametrize(
    "keys",
    [{"url": "prometheus:9090"}, {"url": "http://"}, {"selector": {"a-b": "c"}}, {"selector": {"__name__": "c"}}],
)
def test_bad_settings_are_refused(keys):
    with pytest.raises(ValidationError):
        settings(**{"url": "http://prometheus:9090", **keys})


def test_a_number_is_a_label_value():
    assert settings("http://prometheus:9090", selector={"rack": 7}).selector == {"rack": "7"}


def test_a_delay_must_leave_a_window():
    with pytest.raises(UserError, match="shorter than `stale_after`"):
        settings("http://prometheus:9090", delay="5m").build(10, 300, {})
