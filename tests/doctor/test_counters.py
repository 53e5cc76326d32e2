import csv
import re

import pytest

from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.tools.doctor.counters import counters_file, rows
from healthguard.vendors.metrics import LAST_XID
from healthguard.vendors.nvidia.metrics import NVIDIA
from tests.end_to_end.running import scraping
from tests.standins.exporter import Exporter


def fields(release=None):
    return [row[0] for row in rows(counters_file(release))]


@pytest.mark.parametrize("release", [None, "3.3.9-3.6.1-ubuntu22.04", "4.2.3-4.1.3", "4.8.2", "v4.10.0"])
def test_the_file_has_the_form_that_the_exporter_demands(cli, release):
    flags = ["--exporter", release] if release else []
    lines = [line for line in cli("counters", *flags).out.splitlines() if line and not line.startswith("#")]
    for name, kind, _ in csv.reader(lines, skipinitialspace=True):
        assert re.fullmatch("DCGM_[A-Z_]+", name) and kind in ("gauge", "counter", "label")
    assert [row["field"] for row in cli("counters", *flags, "--json").json["counters"]] == fields(release)
    assert len(set(fields(release))) == len(lines)


def test_a_release_gets_no_name_from_a_later_one():
    assert set(fields("4.2.3-4.1.3-ubi9")) ^ set(fields()) == {"DCGM_EXP_GPU_HEALTH_STATUS"}
    assert set(fields("4.5.3-4.8.2")) - set(fields("4.1")) == {
        "DCGM_FI_DEV_FABRIC_MANAGER_STATUS",
        "DCGM_FI_DEV_MEMORY_UNREPAIRABLE_FLAG",
        "DCGM_FI_DEV_GET_GPU_RECOVERY_ACTION",
        "DCGM_FI_DEV_THRESHOLD_SRM",
    }
    assert set(fields("4.10")) - set(fields("4.8.2")) == {
        "DCGM_EXP_XID_ERRORS_TOTAL",
        "DCGM_FI_DEV_FABRIC_HEALTH_SUMMARY",
    }
    assert set(fields("3.6.1")) - set(fields()) == {"DCGM_FI_DEV_CLOCK_THROTTLE_REASONS"}


def test_releases_that_refuse_bit_masks_get_none():
    masks = {"DCGM_FI_DEV_CLOCKS_EVENT_REASONS", "DCGM_FI_DEV_FABRIC_HEALTH_MASK"}
    assert set(fields("4.8.4")) - set(fields("4.7.0-4.9.0")) == set(fields("4.8.4")) - set(fields("4.10")) == masks


@pytest.mark.parametrize("release", ["latest", "", "2.6.10"])
def test_an_unknown_release_is_refused(cli, release):
    result = cli("counters", "--exporter", release)
    assert (result.code, result.out) == (1, "") and "dcgm-exporter" in result.err


def test_every_field_is_read_and_every_signal_has_one():
    ours = [row[0] for row in rows(counters_file("4.8.4").partition("# For dashboards")[0]) if row[1] != "label"]
    assert [name for name in ours if not MetricTable({}).wanted(name)] == []
    given = {row.signal for row in NVIDIA if set(row.names) & set(ours)}
    assert {row.signal for row in NVIDIA} - given == {
        "throttle_power_brake_seconds",
        "nvlink_recovery_failures",
    } and LAST_XID in given


def test_with_the_file_no_builtin_rule_asks_for_a_field(doctor):
    with Exporter("gpu1") as exporter:
        for gpu in exporter["gpu1"].gpus:
            gpu.values = {name: 1 for name in fields("4.8.4") if "XID" not in name and "DRIVER" not in name}
            gpu.values["DCGM_EXP_XID_ERRORS_COUNT"], gpu.job = 0, "7"
            gpu.set(DCGM_EXP_GPU_HEALTH_STATUS=0, DCGM_FI_DEV_FABRIC_MANAGER_STATUS=3)
        result = doctor(sources=[scraping(exporter)])
    assert "DCGM_" not in result.text and "not supported" not in result.text
    lacking = {name for rule in result.rules.values() if rule["scope"] == "gpu" for name in rule["missing"]}
    assert lacking == {"lost", "nvlinks_up"}


def test_a_whole_image_name_gives_its_release(cli):
    image = cli("counters", "--exporter", "images.example:5000/k8s/dcgm-exporter:4.5.3-4.8.2-distroless@sha256:0f")
    assert image.out == cli("counters", "--exporter", "4.8.2").out != cli("counters").out
