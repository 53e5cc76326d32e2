import itertools

import pytest

from healthguard.adapters.formats.exporter_gpus import host_report
from healthguard.adapters.formats.exporter_metrics import MetricTable
from healthguard.adapters.sources.prometheus_scrapes import Scrapes

TABLE = MetricTable({})


def series(name, value, times, **labels):
    labels = {"__name__": f"DCGM_FI_DEV_{name}", "gpu": "0", "UUID": "GPU-a", "instance": "n1:9400", **labels}
    return labels, [(time, str(value)) for time in times]


def collected(*all_series, node_labels=None):
    scrapes = Scrapes(TABLE, node_labels)
    for labels, samples in all_series:
        scrapes.add(dict(labels), samples)
    return scrapes


def gpu(*all_series):
    (only,) = host_report("n1", collected(*all_series).latest("n1"), TABLE, "prometheus").gpus
    return only


def test_a_series_that_the_latest_scrape_lacks_has_ended():
    read = gpu(series("GPU_TEMP", 90, [0, 30], pod="done"), series("SM_CLOCK", 9, [30]), series("GPU_TEMP", 40, [60]))
    assert (read.signals, read.jobs) == ({"temperature": 40}, None)


def test_two_targets_do_not_take_turns():
    for ahead in (-10, 10):
        both = series("XID_ERRORS", 0, [0, 30], job="a"), series("XID_ERRORS", 79, [ahead, 30 + ahead], job="b")
        assert {gpu(*order).last_xid for order in itertools.permutations(both)} == {0}


def test_the_more_frequent_target_leads_until_it_stops():
    often = series("GPU_TEMP", 40, [20, 30], job="z")
    assert gpu(often, series("GPU_TEMP", 50, [5, 35], job="a")).signals == {"temperature": 40}
    assert gpu(often, series("GPU_TEMP", 50, [35, 65], job="a")).signals == {"temperature": 50}


def test_a_second_exporter_adds_the_metrics_that_the_first_lacks():
    second = [series(name, 5, [3, 33], job="b") for name in ("GPU_TEMP", "ECC_SBE_VOL_TOTAL")]
    assert gpu(series("GPU_TEMP", 40, [0, 30], job="a"), *second).signals == {"temperature": 40, "ecc_correctable": 5}


@pytest.mark.parametrize(
    ("labels", "node_labels", "nodes"),
    [
        ({"Hostname": "h", "node": "k"}, None, ["h"]),
        ({"kubernetes_node": "k"}, None, ["k"]),
        ({"instance": "[fd00::7]:9400"}, None, ["fd00::7"]),
        ({"Hostname": "h"}, ("instance",), ["n1"]),
        ({"Hostname": "h"}, ("machine",), []),
    ],
)
def test_what_names_the_node(labels, node_labels, nodes):
    assert collected(series("GPU_TEMP", 40, [0], **labels), node_labels=node_labels).nodes == nodes


def test_a_target_without_a_host_name_makes_no_second_node_of_a_named_nodes_gpus():
    named = series("GPU_TEMP", 40, [0], Hostname="n1")
    twin, other = (series("GPU_TEMP", 40, [0], UUID=f"GPU-{one}", instance=f"{one}:9835") for one in "ab")
    assert collected(named, twin, other).nodes == ["b", "n1"]
