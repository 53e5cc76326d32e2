import asyncio
import re
from pathlib import Path

import pytest
import yaml
from aiohttp import web
from aiohttp.test_utils import TestServer

from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.adapters.sources.queries import QueryResult, QuerySettings
from healthguard.config.settings import load_config
from healthguard.model.errors import InputError
from healthguard.model.samples import Sample
from tests.sources.polling import running

MANUAL = Path(__file__).resolve().parents[2] / "docs/job-metrics.md"


def recipes():
    """The manual's configurations."""
    blocks = re.findall(r"```yaml\n(.*?)```", MANUAL.read_text(), re.S)
    return [block for block in blocks if "sources" in yaml.safe_load(block)]


def read(signal, *series, **more):
    result = QueryResult(QuerySettings(signal=signal, query="x", **more), "", None)
    for labels, value in series:
        result.add(labels, value)
    return result


@pytest.mark.parametrize(
    ("labels", "chosen", "expected"),
    [
        ({"slurm_job_id": "7", "job": "trainers"}, {}, ["7"]),
        ({"namespace": "ml", "pod": "a"}, {}, ["ml/a"]),
        ({"namespace": "mon", "pod": "gateway", "exported_namespace": "ml", "exported_pod": "a"}, {}, ["ml/a"]),
        ({"namespace": "ml", "job_name": "train"}, {}, ["ml/train"]),
        ({"job": "trainers", "instance": "n1:80"}, {}, []),
        ({"run": "7", "job_id": "8"}, {"job": "run"}, ["7"]),
        ({"namespace": "ml", "pod": "a"}, {"job": "run"}, []),
        ({"ns": "ml", "run": "train"}, {"job": "run", "namespace": "ns"}, ["ml/train"]),
        ({"namespace": "ml", "pod": "a", "job_id": "8"}, {"pod": "pod"}, ["ml/a"]),
    ],
)
def test_labels_name_the_job(labels, chosen, expected):
    result = read("steps", (labels, 1), labels=chosen)
    assert [report.id for report in result.job_reports()] == expected
    assert bool(result.error) == (not expected)


@pytest.mark.parametrize(
    ("signal", "labels", "expected"),
    [
        ("check.disk", {"instance": "n1:9100"}, Sample(1, "n1")),
        ("check.disk", {"hostname": "probe-x", "pod": "probe-x", "node": "n1"}, Sample(1, "n1")),
        ("util", {"UUID": "GPU-a"}, Sample(1, uuid="GPU-a")),
        ("util", {"Hostname": "n1", "gpu": "3"}, Sample(1, "n1", index=3)),
        ("errors", {"node": "n1", "device": "mlx5_0", "port": "1"}, Sample(1, "n1", port="mlx5_0/1")),
    ],
)
def test_labels_name_the_node_gpu_or_port(signal, labels, expected):
    assert read(signal, (labels, 1)).samples.values == [expected]


@pytest.mark.parametrize(
    ("signal", "combine", "expected"),
    [("collective_latency", None, 3), ("tokens_per_second", None, 1), ("tokens_per_second", "sum", 4)],
)
def test_ranks_give_the_slowest_and_nan_is_unknown(signal, combine, expected):
    series = [({"job_id": "7", "rank": str(rank)}, value) for rank, value in enumerate([1, 3, float("nan")])]
    (report,) = read(signal, *series, combine=combine).job_reports()
    assert (report.signals, report.ranks) == ({signal: expected}, {signal: {"0": 1, "1": 3}})


def test_a_percentage_for_a_ratio_is_told_and_an_empty_answer_is_not():
    assert "within 0 to 1" in read("util", ({"UUID": "GPU-a"}, 98)).error
    assert read("steps").error is None


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ("signal: stepz", "did you mean 'steps'"),
        ("signal: inlett", "did you mean 'inlet'"),
        ("signal: steps, scope: node", "is a job signal"),
        ("signal: silent", "no query can set it"),
        ("signal: power", "say which with 'scope'"),
        ("signal: inlet, labels: {rank: r}", "not 'rank'"),
    ],
)
def test_mistakes_are_told_with_their_line(tmp_path, keys, words):
    (tmp_path / "c.yaml").write_text(
        "sources:\n- type: prometheus\n  url: http://prometheus.invalid\n  queries:\n  - {signal: inlet, query: x}\n"
        f"  - {{{keys}, query: x}}\nsignals: [{{name: inlet, scope: node}}, {{name: power, scope: node}}]\n"
    )
    with pytest.raises(InputError, match=rf"c\.yaml:6: .*{words}"):
        load_config(tmp_path / "c.yaml")


async def test_a_query_that_hangs_delays_no_other():
    asked, released = [], asyncio.Event()

    async def answer(request):
        asked.append(form := await request.post())
        if form["query"] != "quick":
            await released.wait()
        series = [{"metric": {"job_id": "7"}, "value": [0, "12"]}]
        return web.json_response({"status": "success", "data": {"resultType": "vector", "result": series}})

    app = web.Application()
    app.router.add_post("/api/v1/query", answer)
    queries = [
        {"signal": "step_time", "query": "hangs", "timeout": "1h"},
        {"signal": "parameters", "query": "slow", "timeout": "50ms"},
        {"signal": "steps", "query": "quick"},
    ]
    async with TestServer(app) as server:
        keys = {"type": "prometheus", "url": str(server.make_url("/")), "queries": queries, "exporters": False}
        async with running(PrometheusSettings.model_validate(keys)) as sink:
            await sink.failure("no whole reply")
            await sink.until(lambda: len(sink.job_reports) >= 3)
        released.set()
    assert all(report.signals == {"steps": 12} for report in sink.job_reports)
    assert [target.partition(" ")[2] for target, cause in sink.causes.items() if cause] == ["parameters = slow"]
    assert {form["query"] for form in asked} == {"hangs", "slow", "quick"}
    assert {form["lookback_delta"] for form in asked} == {"300000ms"}


def test_the_manuals_recipes_load(tmp_path):
    signals = set()
    for block in recipes():
        (tmp_path / "c.yaml").write_text(block)
        signals |= {query.bound.name for query in load_config(tmp_path / "c.yaml").file.sources[0].queries}
    assert signals >= {"steps", "step_time", "checkpoint_age", "collective_latency", "queue_length", "inlet"}
