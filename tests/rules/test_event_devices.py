"""An event's kind says whether it is about a GPU, a port or no device."""

import pytest

from healthguard import catalogue
from healthguard.model.errors import InputError
from healthguard.model.events import DeviceType, EventClass, EventKind, FirstRepair, Meaning
from healthguard.model.report import Event
from tests.rules.rig import Rig, gpu, pci, policy, port, xid


@pytest.fixture
def kinds(monkeypatch):
    meaning = Meaning(EventClass.FATAL, FirstRepair.NONE, "it broke")
    for name, device in (("nic", DeviceType.PORT), ("host", DeviceType.NONE)):
        monkeypatch.setitem(catalogue.KINDS, name, EventKind(name=name, meaning=meaning, device=device))


def opened(rig):
    return sorted((finding.rule, finding.scope.value, finding.subject) for finding in rig.findings)


def test_a_port_rule_counts_the_events_of_each_port_over_a_restart(kinds):
    rig = Rig(policy("xid: [fatal], scope: port, count: 2, within: 1h"))
    rig.send(gpu(), ports=[port(0), port(1)])
    rig.log(Event("nic", port="mlx5_0/1"), Event("nic", port="mlx5_1/1"), Event("nic", port="other", count=2))
    rig.log(xid(79, count=2))
    assert opened(rig) == []
    rig.restart()
    rig.log(Event("nic", port="mlx5_1/1"))
    rig.restart()
    assert opened(rig) == [("r0", "port", "mlx5_1/1")]
    assert rig.finding.summary.startswith("port mlx5_1/1: it broke")


@pytest.mark.parametrize("kind", ["nic", "host"])
def test_a_gpu_rule_judges_the_node_for_an_event_of_no_gpu(kinds, kind):
    rig = Rig(policy("xid: [fatal]"))
    rig.send(gpu(), ports=[port()])
    rig.log(Event(kind, port="mlx5_0/1", pci=pci(7)))
    assert opened(rig) == [("r0", "node", "n1")]
    assert len(rig.node.gpus) == 1


def test_a_port_rule_takes_no_events_while_no_kind_is_about_ports():
    with pytest.raises(InputError, match="needs the scope gpu or node"):
        policy("xid: [fatal], scope: port")
