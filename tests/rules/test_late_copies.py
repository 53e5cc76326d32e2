"""A proxy can deliver one report of the agent twice. The second is no second sample."""

import pytest

from tests.rules.rig import Rig, gpu, xid


@pytest.mark.parametrize(
    ("source", "uptime", "is_out"),
    [("agent", 5000.125, False), ("agent", 5090.125, True), ("a script with a stuck uptime", 5000.125, True)],
)
def test_a_late_copy_of_one_bad_sample_takes_no_node_out(source, uptime, is_out):
    rig, bad = Rig(), gpu(vendor_unhealthy=1)
    rig.send(bad, source=source, boot_id="b1", uptime=5000.125)
    rig.run(90)
    rig.send(bad, source=source, boot_id="b1", uptime=uptime)
    rig.run(120)
    assert rig.out is is_out


def test_a_copy_of_an_older_report_does_not_make_the_next_copy_look_new():
    rig, bad = Rig(), gpu(vendor_unhealthy=1)
    rig.send(bad, source="agent", boot_id="b1", uptime=5000.125)
    rig.run(90)
    rig.send(gpu(), source="agent", boot_id="b1", uptime=4940.125)
    rig.send(bad, source="agent", boot_id="b1", uptime=5000.125)
    rig.run(120)
    assert not rig.out


def test_the_events_of_such_a_report_still_count():
    rig = Rig()
    rig.send(gpu(), source="agent", boot_id="b1", uptime=5000.125)
    rig.run(90)
    rig.send(gpu(), events=[xid(79)], source="agent", boot_id="b1", uptime=5000.125)
    assert rig.rules == ["fatal-xid"]
