"""With the real controller and control plane: a repair waits for a colleague's cordon, and a return waits for proof."""

import json

import pytest

from tests.end_to_end.conftest import guard  # noqa: F401
from tests.end_to_end.running import on_kubernetes

pytestmark = pytest.mark.servers


def test_a_repair_waits_for_a_colleague_and_fails_while_the_sick_gpu_is_absent(guard, kubernetes):  # noqa: F811
    node = {"boot_id": "b1", "gpus": 3}

    def report(**more):
        """Returns the name of the step in the directive."""
        gpus = [
            {"uuid": f"GPU-{index}", "index": index, "pci": f"0000:{index + 1}0:00", "signals": {"temperature": 40}}
            for index in range(node["gpus"])
        ]
        offers = {"repairs": ["reboot", "power-cycle"]}
        body = {"node": "gpu1", "boot_id": node["boot_id"], "gpus": gpus, "offers": offers, **more}
        return (guard._json("POST", "/v1/reports", body).get("task") or {}).get("name")

    def told(words):
        assert report() is None
        return any(words in json.loads(request.body)["summary"] for request in guard.desk.requests)

    kubernetes.add_node("gpu1")
    kubernetes.cordon("gpu1")
    guard.write_rules({"name": "fatal-xid", "repair": ["reboot", "power-cycle"]})
    guard.start(schedulers=[on_kubernetes(kubernetes)])
    report(events=[{"id": "1", "kind": "xid", "code": 79, "pci": "0000:40:00"}])
    guard.wait(lambda: told("someone else's cordon in kubernetes"), "the ticket about the cordon")

    kubernetes.kubectl("uncordon", "gpu1")
    for step, boot_id in (("reboot", "b2"), ("power-cycle", "b3")):
        guard.wait(lambda step=step: report() == step, f"the {step}")
        node["boot_id"] = boot_id
    guard.wait(lambda: told("GPU 0000:40:00 is missing"), "the ticket about the GPU")
    assert kubernetes.is_cordoned("gpu1")

    node["gpus"] = 4
    guard.wait(lambda: not report() and not kubernetes.is_cordoned("gpu1"), "the node's return")
