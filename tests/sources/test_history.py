"""History from a real, back-filled Prometheus. Each case is a cluster of its own in it, picked by the selector."""

import itertools
import math
import random
import threading

import numpy as np
import pytest

from healthguard.adapters.formats import node_exporter
from healthguard.adapters.formats.exporter_gpus import host_report
from healthguard.adapters.formats.exporter_labels import gpu_labels
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.formats.exposition import SampleGroup
from healthguard.adapters.sources.history import NO_XIDS, fetch, read_history
from healthguard.adapters.sources.prometheus import PrometheusSettings
from healthguard.model.errors import UserError
from healthguard.model.frames import Frame
from healthguard.model.report import Report
from healthguard.model.signals import Registry, Scope
from healthguard.vendors.amd.metrics import AMD
from healthguard.vendors.metrics import INDEX, LAST_XID
from healthguard.vendors.nvidia.metrics import FABRIC_INPUTS, MADE_FROM, NVIDIA, NVIDIA_SMI, UTIL_RATIO
from tests.clusters.prometheus import Prometheus, backfill
from tests.formats.scrapes import UUID
from tests.rules.rig import Rig
from tests.standins.exporter_history import BOOT, ECC, POWER, START, TEMPERATURE, UTIL, XID, History

pytestmark = pytest.mark.servers

HOUR = 3600
COUNT = "DCGM_EXP_XID_ERRORS_TOTAL"
EVERYTHING = {scope: {signal.name for signal in Registry().of(scope)} for scope in Scope}
HEALTH = "DCGM_EXP_GPU_HEALTH_STATUS"
RAW = [
    0,
    0,
    1,
    1,
    2,
    3,
    4,
    10,
    20,
    0.5,
    8,
    16,
    32,
    55,
    77.5,
    128,
    40_000,
    -1,
    2**31 - 16,
    2**47,
    9223372036854775794,
    math.nan,
]


def gpu(cluster, metric, value, since=0, until=HOUR, every=15, **labels):
    """`value` is a number, or a function of the seconds from START."""
    times = range(since + 5, until, every)
    usual = {"job": "dcgm", "instance": "n1:9400", "Hostname": "n1", "gpu": "0", "UUID": "GPU-a"}
    labels = {name: text for name, text in (usual | labels).items() if text}
    values = [value(time) if callable(value) else value for time in times]
    return {"__name__": metric, "cluster": cluster, **labels}, [START + time for time in times], values


def host(cluster, metric, value, since=0, until=HOUR, **labels):
    labels = {"job": "node", "instance": "10.0.0.1:9100", "Hostname": "", "gpu": "", "UUID": ""} | labels
    return gpu(cluster, metric, value, since, until, **labels)


def stairs(*steps):
    return lambda time: [value for since, value in steps if since <= time][-1]


def odd_scrapes():
    """Whole, MIG and AMD GPUs with a random choice of all the metrics, and ports, with blanks among their values."""
    chance = random.Random(3)
    for number in range(24):
        amd, node = number % 3 == 2, f"n{number:02}"
        base = {"Hostname": node, "instance": f"{node}:9400"}
        if amd:
            base |= {"gpu": "", "UUID": "", "serial_number": node, "clock_type": chance.choice(["system", "memory"])}
            slices = [{"gpu_id": str(at), "gpu_partition_id": str(at)} for at in range(chance.choice([1, 3]))]
        else:
            base |= {"modelName": chance.choice(["NVIDIA GB200", "NVIDIA H200", "Tesla T4"])}
            slices = chance.choice([[{}], [{"GPU_I_ID": "1"}, {"GPU_I_ID": "2"}], [{}, {"GPU_I_ID": "1"}]])
        rows = AMD if amd else NVIDIA_SMI if number % 6 == 1 else NVIDIA
        names = sorted({name for row in rows if row.signal != LAST_XID for name in row.names})
        # No exporter has both names of the utilisation.
        names = [name for name in names if name != (UTIL if number % 2 else UTIL_RATIO)]
        for name, labels in itertools.product(names, slices):
            if name == HEALTH:
                for watch in ("MEM", "POWER", "NVLINK"):
                    watched = base | labels | {"health_watch": watch}
                    yield gpu("odd", name, lambda _: chance.choice([0, 0, 10, 20, -1]), 0, 600, 60, **watched)
            elif chance.random() < 0.5:
                yield gpu("odd", name, lambda _: chance.choice(RAW), 0, 600, 60, **base | labels)
        for name in sorted(node_exporter.METRICS - {"node_uname_info", "node_infiniband_info"}):
            if chance.random() < 0.9:
                labels = {"Hostname": "", "gpu": "", "UUID": "", "node": node, "device": "mlx5_0", "port": "1"}
                yield gpu("odd", name, lambda _: chance.choice([0, 1, 4, 4, 5e10]), 0, 600, 60, **base | labels)


def cases():
    yield from odd_scrapes()

    yield gpu("pods", TEMPERATURE, 80, 0, 630, exported_pod="first", exported_namespace="a")
    yield gpu("pods", TEMPERATURE, 50, 630, 1230, exported_pod="second", exported_namespace="b")
    yield gpu("pods", TEMPERATURE, 30, 1230, 1800, pod="scraper-0", namespace="ops")
    yield gpu("pods", "up", 1, pod="scraper-0", namespace="ops", gpu="", UUID="")

    yield gpu("twice", ECC, 10, 0, 1200)
    yield gpu("twice", ECC, 20, job="second", every=10)
    yield gpu("twice", XID, stairs((0, 0), (600, 79)), 0, 1200)
    yield gpu("twice", XID, stairs((0, 0), (620, 79)), job="second", every=10)

    yield gpu("xids", TEMPERATURE, 50)
    blank = 2**31 - 16
    yield gpu("xids", XID, stairs((0, 31), (610, 79), (625, 45), (900, blank), (960, 45), (1500, 0), (1800, 45)))
    yield gpu("labelled", TEMPERATURE, 50)
    yield gpu("labelled", XID, 48, 610, 625, err_code="48")
    yield gpu("labelled", XID, 63, 625, 900, err_code="63")
    yield gpu("counts", TEMPERATURE, 50)
    yield gpu("counts", COUNT, stairs((0, 2), (600, 3)), xid="79")
    yield gpu("counts", COUNT, 1, 1200, xid="13")

    yield gpu("joins", TEMPERATURE, 50, Hostname="n0", instance="n0:9400", UUID="GPU-z")
    for metric, value in ((UTIL, 90), (ECC.replace("SBE", "DBE"), 0), ("DCGM_FI_DEV_GPU_RECOVERY_ACTION", 0)):
        yield gpu("joins", metric, value, 1200)
    yield gpu("joins", XID, stairs((0, 48), (1800, 154), (2400, 79)), 1200)

    smi = {"Hostname": "", "gpu": "", "UUID": "", "job": "smi"}
    for address, uuid in (("10.0.0.1", UUID), ("n2", UUID.replace("7d", "8e"))):
        labels = smi | {"instance": f"{address}:9835", "uuid": uuid}
        yield gpu("smi", "nvidia_smi_gpu_info", 1, name="NVIDIA GH200 480GB", **labels)
        for metric, value in (("index", 3), ("memory_used_bytes", 9), ("temperature_gpu", 40)):
            yield gpu("smi", f"nvidia_smi_{metric}", value, **labels)
    yield gpu("smi", TEMPERATURE, 50, UUID=f"GPU-{UUID}")

    for since, until in ((0, 600), (1500, HOUR)):
        yield gpu("boots", TEMPERATURE, 50, since, until)
    yield gpu("boots", TEMPERATURE, 50, 0, 600, gpu="1", UUID="GPU-b")
    yield host("boots", BOOT, stairs((0, START - 9000), (300, START - 8999), (1500, START + 1450)))
    yield host("boots", "node_uname_info", 1, nodename="n1.example.org", sysname="Linux")
    yield host("boots", BOOT, START - 9000, instance="login:9100")

    yield gpu("own", TEMPERATURE, 50, hpc_job="17")
    yield gpu("own", "fan", 0.4, UUID="")
    yield host("own", "hung", 1, node="N1.example.org")
    for rank in (0, 1):
        yield host("own", "step_seconds", 2 + rank, slurm_job_id="17", rank=str(rank))
    yield gpu("unnamed", TEMPERATURE, 50)

    yield from History(12, 4, HOUR, (UTIL, TEMPERATURE, POWER, XID), labels={"cluster": "wide"}).series()


@pytest.fixture(scope="module")
def blocks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("history")
    backfill(folder, cases())
    return folder


@pytest.fixture(scope="module")
def server(blocks):
    with Prometheus(blocks) as prometheus:
        yield prometheus


def settings(server, cluster, **more):
    return PrometheusSettings(type="prometheus", url=server.url, selector={"cluster": cluster}, **more)


def read(server, cluster, wanted=EVERYTHING, since=60, until=HOUR, warnings=None, **more):
    warn = [].append if warnings is None else warnings.append
    moments = list(read_history(settings(server, cluster, **more), wanted, START + since, START + until, 60, warn=warn))
    assert [one.time for one in moments] == sorted(one.time for one in moments)
    return moments


def values(moments, scope=Scope.GPU):
    """By seconds from START, node and position: the signals."""
    return {
        (frame.time - START, *subject): {n: v for n, v in zip(frame.names, column.tolist(), strict=True) if v == v}
        for frame in moments
        if isinstance(frame, Frame) and frame.index.scope is scope
        for subject, column in zip(frame.index.subjects, frame.values.T, strict=True)
    }


def reports(moments):
    return [one for one in moments if isinstance(one, Report)]


def changes(moments, of):
    found = [(report.time - START, of(report.gpus[0])) for report in reports(moments) if report.gpus]
    return [next(run) for _, run in itertools.groupby(found, key=lambda one: one[1])]


def test_values_are_those_that_the_live_source_gives_for_each_scrape(server):
    moments = read(server, "odd", until=600)
    of_gpus, of_ports, table, compared = values(moments), values(moments, Scope.PORT), MetricTable({}), set()
    by_node = itertools.groupby(odd_scrapes(), key=lambda series: series[0]["instance"].partition(":")[0])
    for node, series in ((node, list(series)) for node, series in by_node):
        for step in range(10):
            scrape = [(labels, {labels["__name__"]: float(raw[step])}) for labels, _, raw in series]
            gpus = [SampleGroup(place, 0, raw) for labels, raw in scrape if (place := gpu_labels(labels))]
            ports = [SampleGroup(node_exporter.port_labels(labels), 0, raw) for labels, raw in scrape]
            (live,) = host_report(node, gpus, table, "").gpus
            assert of_gpus[60 * step + 60, node, 0] == pytest.approx(live.signals)
            assert of_ports[60 * step + 60, node, 0] == node_exporter.ports_report(node, ports).ports[0].signals
            compared |= live.signals.keys()
    assert compared == {row.signal for row in NVIDIA + NVIDIA_SMI + AMD}.union(MADE_FROM) - {
        LAST_XID,
        INDEX,
        *FABRIC_INPUTS,
    }


def test_a_pod_ends_with_its_series_and_the_exporters_own_is_no_job(server):
    moments = read(server, "pods")
    jobs = changes(moments, lambda gpu: [job.id for job in gpu.jobs or ()])
    assert jobs == [(60, ["a/first"]), (660, ["b/second"]), (1260, [])]
    heat = {time: signals["temperature"] for (time, _, _), signals in values(moments).items()}
    assert (heat[600], heat[660], heat[1260], max(heat)) == (80, 50, 30, 1800)
    assert len(reports(moments)) == 3


def test_of_two_targets_one_is_followed_until_it_is_gone(server):
    moments = read(server, "twice")
    counts = [signals["ecc_correctable"] for signals in values(moments).values()]
    assert [value for value, _ in itertools.groupby(counts)] == [10, 20]
    assert changes(moments, lambda gpu: gpu.last_xid) == [(60, None), (605, 79)]


@pytest.mark.parametrize(
    ("cluster", "expected"),
    [
        ("xids", [(60, None), (620, 79), (635, 45), (1505, 0), (1805, 45)]),
        ("labelled", [(60, None), (615, 48), (630, 63), (1260, 0)]),
    ],
)
def test_every_change_of_the_xid_gauge_comes_at_its_own_time(server, cluster, expected):
    warnings = []
    assert changes(read(server, cluster, warnings=warnings), lambda gpu: gpu.last_xid) == expected
    assert any("1 GPU already showed an Xid" in text for text in warnings) == (cluster == "xids")
    assert NO_XIDS not in warnings


def test_the_xids_of_a_node_that_joins_are_judged_as_they_are_live(server):
    rig, seen = Rig(), {}
    for report in reports(read(server, "joins")):
        rig.engine.ingest(report, report.time)
        seen[report.gpus[0].last_xid] = rig.rules
    assert seen == {None: [], 48: ["degrading-xid"], 154: ["degrading-xid"], 79: ["degrading-xid", "fatal-xid"]}


def test_nvidia_gpu_exporter_makes_no_second_node_beside_dcgm_exporter(server):
    moments = read(server, "smi", until=120)
    listed = [(one.node, gpu.index, gpu.model) for one in reports(moments) for gpu in one.gpus]
    assert listed == [("n1", 0, None), ("n2", 3, "NVIDIA GH200 480GB")]
    assert values(moments)[120, "n2", 0] == {"temperature": 40, "memory_used": 9, "memory_is_numa": 1}


def test_xid_counts_start_from_nothing(server):
    found = changes(read(server, "counts"), lambda gpu: gpu.xid_counts)
    assert found == [(60, {79: 0}), (660, {79: 1}), (1260, {13: 1, 79: 1})]


def test_a_reboot_is_a_new_boot_id_and_a_slipping_clock_is_not(server):
    warnings = []
    moments = read(server, "boots", warnings=warnings)
    told = [(one.time - START, one.node, one.boot_id, one.gpus and len(one.gpus)) for one in reports(moments)]
    old, new = f"booted-{START - 9000}", f"booted-{START + 1450}"
    assert told == [(60, "n1", old, 2), (1560, "n1", new, None), (1560, "n1", new, 1)]
    assert not [time for time, _, _ in values(moments) if 600 < time < 1560]
    assert warnings == [
        "the history has 1 gap in which every node counts as silent; the longest is 16m from 2026-01-05 00:10 UTC",
        NO_XIDS,
    ]


@pytest.mark.parametrize("cluster", ["pods", "twice", "xids", "labelled", "counts", "boots", "joins"])
def test_seams_change_nothing(server, monkeypatch, cluster):
    usual = read(server, cluster)
    monkeypatch.setattr(fetch, "FEWEST_STEPS", 1)
    monkeypatch.setattr(fetch, "MOST_STEPS", 1)
    cut = read(server, cluster)
    assert (reports(cut), values(cut)) == (reports(usual), values(usual))


def test_the_sites_queries_give_values_of_gpus_nodes_and_jobs(server):
    named = {"dram_active": "fan", "driver_hung": "hung", "step_time": "step_seconds", "power": "not promql ("}
    queries = [{"signal": signal, "query": query} for signal, query in named.items()]
    wanted = {Scope.GPU: {"dram_active"}, Scope.NODE: {"driver_hung"}, Scope.JOB: {"step_time"}}
    moments = read(server, "own", wanted, until=120, queries=queries)
    assert values(moments)[120, "n1", 0] == {"temperature": 50, "dram_active": 0.4}
    assert [(one.node, one.signals, one.job_signals) for one in reports(moments) if one.time == START + 120] == [
        ("n1", {"driver_hung": 1}, {}),
        ("n1", {}, {"17": {"step_time": 3}}),
    ]
    with pytest.raises(UserError, match="the query for 'power': HTTP 400"):
        read(server, "own", queries=queries)


def test_only_wanted_signals_and_those_behind_derived_ones_are_fetched(server, monkeypatch):
    asked, fetch_once = [], fetch.SourceClient.fetch

    def spy(self, address, timeout, form):
        asked.append(form["query"])
        return fetch_once(self, address, timeout, form)

    monkeypatch.setattr(fetch.SourceClient, "fetch", spy)
    moments = read(server, "wide", {Scope.GPU: {"pcie_narrow", "allocated"}})
    assert {name for signals in values(moments).values() for name in signals} == {"util", "temperature"}
    assert "PCIE_LINK_WIDTH" in asked[0]
    assert not [query for query in asked for name in ("POWER", "ECC", "FB_USED", "infiniband") if name in query]


def test_a_server_with_tight_limits_gives_the_same_history(server, tmp_path):
    backfill(tmp_path, (series for series in cases() if series[0]["cluster"] == "wide"))
    usual = read(server, "wide", until=1200)
    # One metric of this fleet has 528 samples in the shortest chunk, so the targets must be split too.
    with Prometheus(tmp_path, flags=["--query.max-samples=300"]) as strict:
        split = read(strict, "wide", until=1200)
    assert (reports(split), values(split)) == (reports(usual), values(usual))
    assert len(values(usual)) == 20 * 48
    with Prometheus(tmp_path, flags=["--query.max-samples=3"]) as strict, pytest.raises(UserError, match="too many"):
        read(strict, "wide")


def test_a_range_wider_than_the_history_is_read_and_remarked_on(server):
    warnings, done = [], []
    range_ = START - 30 * 24 * HOUR, START + 2 * HOUR
    moments = list(read_history(settings(server, "xids"), {}, *range_, 60, done.append, warnings.append))
    assert changes(moments, lambda gpu: gpu.last_xid)[:2] == [(60, None), (620, 79)]
    assert warnings[0].startswith("the history begins only at 2026-01-05 00:01 UTC")
    assert warnings[1] == "the history ends at 2026-01-05 01:00 UTC"
    assert (np.diff(done) > 0).all()
    assert done[-1] == 1


def test_no_series_is_an_error_that_names_the_fix(server):
    with pytest.raises(UserError, match=r'no GPU series with \{cluster="elsewhere"\} from 2026-01-05 00:01.*retention'):
        read(server, "elsewhere")
    with pytest.raises(UserError, match="see `node_label`"):
        read(server, "unnamed", node_label="machine")


def test_a_reader_that_stops_early_leaves_no_thread(server):
    moments = read_history(settings(server, "wide"), EVERYTHING, START, START + HOUR, 60)
    next(moments)
    assert "history" in [thread.name for thread in threading.enumerate()]
    moments.close()
    assert "history" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.parametrize(
    ("length", "step", "cause"), [(HOUR, 300, "stale_after"), (HOUR, 0, "at least 1s"), (-60, 60, "after its start")]
)
def test_an_unusable_range_is_refused(server, length, step, cause):
    with pytest.raises(UserError, match=cause):
        next(read_history(settings(server, "wide"), {}, START, START + length, step))
