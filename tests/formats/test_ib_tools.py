import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from healthguard.adapters.formats.ib_tools import parse_ports
from healthguard.model.report import Port


def ibstat(name, *states, layer="InfiniBand"):
    head = f"CA '{name}'\n\tCA type: MT4123\n\tNumber of ports: {len(states)}\n\tFirmware version: 20.41.1000\n"
    return head + "".join(
        f"\tPort {number}:\n\t\tState: {state}\n\t\tPhysical state: {'Polling' if state == 'Down' else 'LinkUp'}\n"
        f"\t\tRate: 200\n\t\tBase lid: 7\n\t\tPort GUID: 0x0a0b0c0d00000001\n\t\tLink layer: {layer}\n"
        for number, state in enumerate(states, 1)
    )


def ibstatus(name, state):
    return (
        f"Infiniband device '{name}' port 1 status:\n\tdefault gid:\t fe80:0000:0000:0001\n\tstate:\t\t {state}\n"
        "\tphys state:\t 5: LinkUp\n\trate:\t\t 2.5 Gb/sec (1X SDR)\n\tlink_layer:\t Ethernet\n\n"
    )


def read(text):
    reports, problems = parse_ports(text, "n", "saved")
    return {port.name: port.signals for one in reports[:1] for port in one.ports}, [one.cause for one in problems]


UP, DOWN = {"up": 1, "speed": 200}, {"up": 0}
TEXT = ibstat("mlx5_0", "Active", "Down") + ibstat("ibp5s0", "Active")
PORTS = {"mlx5_0/1": UP, "mlx5_0/2": DOWN, "ibp5s0/1": UP}


@pytest.mark.parametrize(
    "paste",
    [
        str,
        lambda text: " ".join(text.split()),
        lambda text: text.replace("'", "\u2019").replace("\n", "\n\n"),
        lambda text: text.replace("CA '", "CA: '"),
        lambda text: "\n".join(line for line in text.split("\n") if "Port " not in line),
        lambda text: f"{text}hca_id: mlx5_0\n\tport: 1\n\t\tstate: PORT_DOWN (1)\n  Fabric\n    State : Completed\n",
    ],
)
def test_each_kind_of_paste_reads_the_same(paste):
    assert read(paste(TEXT)) == (PORTS, [])


def test_ibstatus_and_roce():
    text = ibstatus("mlx5_bond_0", "4: ACTIVE") + ibstatus("mlx5_1", "1: DOWN")
    assert read(text) == ({"mlx5_bond_0/1": {"up": 1, "speed": 2.5}, "mlx5_1/1": DOWN}, [])


def test_both_tools_describe_one_port():
    [report], _ = parse_ports(ibstat("a", "Active", layer="Ethernet") + ibstatus("a", "4: ACTIVE"), "n", "saved")
    assert report.ports == [Port("a/1", {"up": 1, "speed": 2.5}, "MT4123", "ethernet", "20.41.1000")]


def test_a_port_that_waits_for_a_subnet_manager_is_told_from_one_without_a_cable():
    [report], _ = parse_ports(ibstat("a", "Initializing", "Down", "Active"), "n", "saved")
    assert report.notes["caveat"].endswith("no subnet manager has made them active: a/1.")


@pytest.mark.parametrize(
    ("states", "ethernet", "wanted"),
    [
        (["Initializing", "Down"], "Active", ["a/1"]),
        (["Down", "Down"], "Down", ["a/1", "a/2"]),
        (["Down", "Down"], "Active", []),
        (["Initializing", "Active"], "Down", []),
    ],
)
def test_a_port_should_be_up_only_if_no_other_can_do_its_work(states, ethernet, wanted):
    [_, *designs], _ = parse_ports(ibstat("a", *states) + ibstat("b", ethernet, layer="Ethernet"), "n", "saved")
    assert [port.name for design in designs for port in design.ports] == wanted


def test_ibstatus_names_the_ports_that_are_slower_than_others():
    text = ibstatus("a", "4: ACTIVE").replace("2.5", "400") + ibstatus("b", "4: ACTIVE")
    assert "Other ports have 400 Gb/s, but b/1 has 2.5." in parse_ports(text, "n", "saved").reports[0].notes["caveat"]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (ibstat("b", "Sideways"), "state of port b/1"),
        ("ibpanic: [71] main: stat of IB device 'b' failed: No such file\n", "ibstat failed"),
        (ibstat("b", "Down") + ibstat("b", "Active"), "b/1 is up here, and down above"),
    ],
)
def test_what_cannot_be_judged_is_named_and_hides_nothing(damage, cause):
    ports, [found] = read(damage + TEXT)
    assert (PORTS.items() <= ports.items(), cause in found) == (True, True)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.integers(TEXT.index("ibp5s0'") + 7, len(TEXT)))
def test_a_paste_that_is_cut_short_has_no_wrong_value(end):
    ports, causes = read(TEXT[:end])
    assert ports["mlx5_0/2"] == DOWN
    assert ports["ibp5s0/1"] in (UP, {"up": 1}) if "ibp5s0/1" in ports else causes
