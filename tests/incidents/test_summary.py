import pytest

from healthguard.adapters.formats.sections import Saved
from healthguard.config.policies import load_policy
from healthguard.core.incidents.summary import title
from healthguard.model.report import Event, Report
from healthguard.tools.check import check


@pytest.mark.parametrize(
    ("report", "start"),
    [
        (Report("n1", events=[Event("host.machine-check")]), "[c] n1: a CPU had a machine check"),
        (Report("n1", signals={"driver_failed": 1}), "[c] n1: the GPU driver cannot be used"),
        (Report("n1", events=[Event("gpu.probe-failed", index=2)]), "[c] n1 GPU 2: the driver"),
    ],
)
def test_a_colon_keeps_a_sentence_apart_from_the_name_of_its_node(report, start):
    (node,) = check(Saved([report]), load_policy([]), 1000)
    assert title("c", node.findings, ["n1"]).startswith(start)


def test_a_fault_of_the_host_does_not_say_that_a_gpu_reset_clears_it():
    (node,) = check(Saved([Report("n1", events=[Event("host.machine-check")])]), load_policy([]), 1000)
    assert node.findings[0].clears == "after a reboot, or when a person returns the node"
