from healthguard.adapters.formats.exporters import parse_scrape
from healthguard.adapters.formats.port_counters import SIGNALS, STATE
from healthguard.adapters.sources.sysfs import PortReader
from tests.formats.scrapes import dcgm
from tests.sources.test_sysfs import adapter

VALUES = {
    "state_id": 4,
    "rate_bytes_per_second": 5e10,
    "link_downed_total": 2,
    "link_error_recovery_total": 3,
    "symbol_error_total": 10,
    "port_errors_received_total": 1,
    "port_discards_transmitted_total": 5,
    "port_transmit_wait_total": 6,
    "rp_cnp_packets_handled_total": 7,
    "port_data_transmitted_bytes_total": 400,
    "port_data_received_bytes_total": 800,
}
UNAME = 'node_uname_info{nodename="gpu7",sysname="Linux"} 1\n'


def node_scrape(labels="", **changed):
    lines = [
        f'node_infiniband_{name}{{{labels}device="mlx5_0",port="1"}} {n}' for name, n in (VALUES | changed).items()
    ]
    return "\n".join([f'node_infiniband_info{{{labels}device="mlx5_0",board_id="MT_0000000838"}} 1', *lines, ""])


def test_it_gives_what_sysfs_gives(tmp_path):
    assert set(VALUES) == {STATE.metric} | {term.metric for terms in SIGNALS.values() for term in terms}
    adapter(tmp_path)
    [expected] = PortReader(tmp_path).read()
    [report] = parse_scrape(node_scrape() + UNAME, "given", "saved")
    assert (report.node, report.source, report.gpus) == ("gpu7", "node-exporter", None)
    assert [(port.name, port.signals, port.model) for port in report.ports] == [
        (expected.name, expected.signals, expected.model)
    ]


def test_federated_targets_are_separate_nodes():
    text = node_scrape('instance="a:9100",') + node_scrape('instance="10.0.0.2:9100",node="b",', state_id=1)
    assert [(one.node, one.ports[0].signals["up"]) for one in parse_scrape(text, "given", "")] == [("a", 1), ("b", 0)]


def test_gpus_and_ports_in_one_file():
    reports = parse_scrape(dcgm("GPU_TEMP", 40) + node_scrape(), "given", "saved")
    assert [(bool(one.gpus), bool(one.ports)) for one in reports] == [(True, False), (False, True)]
