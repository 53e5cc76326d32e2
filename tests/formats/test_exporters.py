import msgspec
import pytest

from healthguard.adapters.formats.exporters import looks_like_scrape
from healthguard.model.errors import InputError
from healthguard.model.report import Gpu, Job, Report
from tests.formats.scrapes import amd, dcgm, gpu, gpus, reports

TRAINER = Job("vision/trainer-0", team="vision")
SCRAPED = {"job": "gpus", "instance": "10.0.0.7:9400"}


def heat(gpu=0, **labels):
    return dcgm("GPU_TEMP", 40 + gpu, gpu, **labels)


def test_a_report():
    labels = {"pci_bus_id": "00000000:2B:00.0", "modelName": "NVIDIA H200", "DCGM_FI_DRIVER_VERSION": "570.1"}
    (report,) = reports(heat(10), heat(2, **labels))
    assert report == Report(
        "gpu7",
        source="exporter",
        versions={"driver": "570.1"},
        omits_free=True,
        gpus=[
            Gpu("GPU-2a", 2, "0000:2b:00", "NVIDIA H200", signals={"temperature": 42}),
            Gpu("GPU-10a", 10, signals={"temperature": 50}),
        ],
    )


@pytest.mark.parametrize(
    ("labels", "node"),
    [
        ({"Hostname": None, "hostname": "low"}, "low"),
        ({"Hostname": None}, "given"),
        ({"Hostname": ""}, "given"),
        ({"Hostname": "localhost"}, "given"),
        ({"Hostname": "two words"}, "given"),
        ({"node": "other"}, "gpu7"),
        ({"Hostname": "dcgm-exporter-x7k2p", "node": "real"}, "real"),
    ],
)
def test_what_names_the_node(labels, node):
    assert [report.node for report in reports(heat(**labels))] == [node]


def test_one_report_for_each_host():
    assert [report.node for report in reports(heat(Hostname="b"), heat(Hostname="a"))] == ["a", "b"]
    federated = [heat(Hostname=None, instance=f"{host}:9400") for host in "ab"]
    assert [report.node for report in reports(*federated)] == ["a", "b"]


def test_series_with_fewer_labels_join_their_gpu():
    link = dcgm("NVLINK_REPLAY_ERROR_TOTAL", 3, UUID=None, gpu_uuid="GPU-0a", nvlink=2, Hostname=None)
    switch = 'DCGM_FI_DEV_GPU_TEMP{nvswitch="0"} 99\n'
    read = gpu(link, switch, dcgm("POWER_USAGE", 90, UUID=None), heat(modelName="NVIDIA H200"))
    assert (read.model, read.signals) == ("NVIDIA H200", {"temperature": 40, "power": 90, "nvlink_errors": 3})


def test_placeholders_are_absent():
    labels = {"gpu_uuid": "00000000-0000-0000-0000-000000000000", "serial_number": "", "gpu_partition_id": 2**32 - 1}
    read = gpus(amd("gpu_health", 1, 0, **labels), amd("gpu_health", 1, 1, **labels))
    assert [(one.index, one.uuid, one.serial) for one in read] == [(0, None, None), (1, None, None)]


def test_labels_cannot_break_the_reports_limits():
    (report,) = reports(heat(pod="p" * 900, namespace="n" * 900, modelName="a\\n" * 900, Hostname="h" * 900))
    assert msgspec.json.decode(msgspec.json.encode(report), type=Report) == report


@pytest.mark.parametrize(
    ("labels", "job"),
    [
        ({"pod": "trainer-0", "namespace": "vision"}, TRAINER),
        ({"pod_name": "trainer-0", "pod_namespace": "vision"}, TRAINER),
        ({"pod": "trainer-0", "namespace": "vision", **SCRAPED}, TRAINER),
        ({"pod": "trainer-0", "exported_namespace": "vision", "namespace": "monitoring", **SCRAPED}, TRAINER),
        ({"hpc_job": "4711"}, Job("4711")),
    ],
)
def test_a_gpu_is_free_when_its_neighbour_shows_a_job(labels, job):
    assert [one.jobs for one in gpus(heat(0, **labels), heat(1))] == [[job], []]


def test_without_workload_labels_jobs_are_unknown():
    assert gpu(heat()).jobs is None


def test_amd_jobs():
    assert gpu(amd("gpu_health", 1, job_id="", pod="")).jobs == []
    assert gpu(amd("gpu_health", 1, job_id="5", job_user="ada", pod="")).jobs == [Job("5", user="ada")]


def test_beside_exported_pod_the_plain_one_is_the_exporter():
    own = {"pod": "telemetry-0", "namespace": "monitoring", **SCRAPED}
    read = gpus(heat(0, exported_pod="trainer-0", exported_namespace="vision", **own), heat(1, **own))
    assert [one.jobs for one in read] == [[TRAINER], []]


@pytest.mark.parametrize(
    "own", [{"pod": "nvidia-dcgm-exporter-8xk2p"}, {"pod": "gpus-8xk2p"}, {"pod": "t-8xk2p", "service": "t"}]
)
def test_the_exporters_own_pod_is_no_job(own):
    free = heat(1, namespace="monitoring", **own, **SCRAPED)
    assert gpu(free).jobs is None
    honoured = gpus(heat(0, pod="trainer-0", namespace="vision", **SCRAPED), free)
    assert [one.jobs for one in honoured] == [[TRAINER], []]


CLEAN = heat(0) + "# TYPE DCGM_FI_DEV_XID_ERRORS gauge\n" + dcgm("XID_ERRORS", 79) + heat(1)
METER = (
    "  % Total    % Received % Xferd\n\n  0     0    0     0    0     0      0      0 --:--:-- --:--:-- --:--:--     0"
)


@pytest.mark.parametrize(
    "saved",
    [
        f"root@gpu7:~# curl -s localhost:9400/metrics | grep 'DCGM_FI_DEV_GPU_TEMP{{'\n{CLEAN}root@gpu7:~# ",
        f"HTTP/1.1 200 OK\nContent-Type: text/plain\n\n{CLEAN}",
        METER + CLEAN,
        CLEAN.replace("\n", "\n\n    "),
        CLEAN.replace("\n", " 1800000000000\n"),
        CLEAN.replace('",', '", '),
        CLEAN.replace("DCGM", "\x1b[01;31m\x1b[KDCGM\x1b[m\x1b[K"),
        "> " + CLEAN.replace("\n", "\n> "),
        f"```\n{CLEAN}# EOF\n```",
        CLEAN.rstrip(),
    ],
)
def test_a_saved_file_reads_as_a_clean_one(saved):
    assert looks_like_scrape(saved)
    assert reports(saved) == reports(CLEAN)


def test_a_cut_off_file_is_refused():
    with pytest.raises(InputError, match=r"saved\.prom:4: .*cut off"):
        reports(CLEAN[:-12])


@pytest.mark.parametrize("text", ["", 'node_load1{cpu="0"} 1\n', "# TYPE DCGM_FI_DEV_GPU_TEMP gauge\n"])
def test_a_scrape_without_gpus_is_refused(text):
    with pytest.raises(InputError, match=r"saved\.prom: it has no GPU series"):
        reports(text)


@pytest.mark.parametrize("text", ["", "[ 12.5] NVRM: Xid (PCI:0000:3b:00): 79, gone\n", '{"node": "a"}\n', "# notes\n"])
def test_other_text_is_no_scrape(text):
    assert not looks_like_scrape(text)
