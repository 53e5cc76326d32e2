"""An operator's commands, through the real command line and with tokens, on a real Kubernetes and Slurm."""

import json
import subprocess
import sys

import pytest

from healthguard.controller.http.access.tokens import Role, Tokens
from tests.end_to_end.running import PATIENCE, ROOT, on_kubernetes, on_slurm, xid
from tests.schedulers.slurm.way_back import StrictSlurm

pytestmark = pytest.mark.servers

UPGRADE = "nvidia.com/gpu-driver-upgrade-state"


@pytest.fixture
def run(guard):
    """Runs a command with a token. The test's own requests get tokens too."""
    secret = guard.folder / "secret"
    secret.write_text("a secret for this test alone")
    guard.config["secret_file"] = str(secret)
    issue, request = Tokens.from_file(secret).issue, guard.request
    tokens = {"GET": issue(Role.VIEWER, "test"), "POST": issue(Role.NODE, "n[1-4],gpu[1-4],barrier")}
    guard.request = lambda method, path, body=None: request(method, path, body, tokens[method])

    def run(*words, role=Role.OPERATOR, settle=True):
        token = guard.folder / "token"
        token.write_text(issue(role, "ada"))
        argv = [sys.executable, "-m", "healthguard", *words, "--controller", guard.url, "--token-file", token]
        done = subprocess.run(argv, cwd=ROOT, capture_output=True, text=True, timeout=PATIENCE, check=False)
        assert (done.returncode == 0) == (role is Role.OPERATOR), done.stderr
        if settle:
            guard.settle()
        return done.stdout + done.stderr

    return run


def test_holds_and_adopted_drains_last_until_released(guard, run, kubernetes, slurm):
    for name in ("gpu1", "n1"):
        kubernetes.add_node(name)
    slurm.scontrol("update", "nodename=n3", "state=drain", "reason=NHC: disk full")
    slurm.scontrol("update", "nodename=n4", "state=drain", "reason=new cables")
    guard.start(schedulers=[on_kubernetes(kubernetes), on_slurm(slurm)])
    assert "403" in run("hold", "n1", role=Role.VIEWER) and guard.status()["out"] == 0

    assert "held" in run("hold", "gpu1", "n[1-2]", "--reason", "fans")
    assert kubernetes.is_cordoned("gpu1") and kubernetes.is_cordoned("n1") and guard.status()["planned_out"] == 3
    guard.wait(lambda: guard.status()["out"] == 3, "the views of the three")
    for node in map(slurm.node, ("n1", "n2")):
        assert node.drained and "ada" in node.reason and "fans" in node.reason
    assert "n3: adopted" in run("adopt", "--reason-prefix", "NHC:")
    assert slurm.node("n3").reason.startswith("healthguard: hold: NHC: disk full")

    guard.restart()
    assert "stays (new cables)" in run("release", "gpu1,n[1-4]")
    assert [name for name, node in slurm.nodes().items() if node.drained or node.extra] == ["n4"]
    assert not any(kubernetes.is_cordoned(name) or kubernetes.taints(name) for name in ("gpu1", "n1"))
    assert guard.pager.requests == guard.desk.requests == []


def test_a_pause_maintenance_and_an_upgrade_keep_nodes_in(guard, run, kubernetes, slurm):
    kubernetes.add_node("gpu1")
    kubernetes.add_node("gpu2", labels={UPGRADE: "pod-restart-required"})
    guard.start(schedulers=[on_kubernetes(kubernetes), on_slurm(slurm)])
    run("maintenance", "n2", "--for", "1h")
    run("silence", "n1", "--for", "1h")
    run("pause")
    for name in ("gpu1", "gpu2", "n1", "n2"):
        guard.post(xid(name))
    guard.settle()
    assert not kubernetes.is_cordoned("gpu1") and not slurm.node("n1").drained
    (page,) = guard.pager.pages
    assert "gpu1" in page["payload"]["summary"] and "paused" in json.dumps(page)

    run("unpause")
    assert kubernetes.is_cordoned("gpu1") and slurm.node("n1").drained
    for name in ("gpu2", "n2"):
        guard.post({"node": name, "events": [{"kind": "driver_reload"}]})
    assert "gpu2: in maintenance" in run("maintenance", "n2,gpu2", "--end")
    kubernetes.patch_node("gpu2", {"metadata": {"labels": {UPGRADE: "upgrade-done"}}})
    guard.wait(lambda: not guard.node("gpu2")["maintenance"], "the upgrade's end")
    guard.settle()
    assert not kubernetes.is_cordoned("gpu2") and not slurm.node("n2").drained
    for name in ("gpu2", "n2"):
        guard.post(xid(name, id=2))
    guard.settle()
    assert kubernetes.is_cordoned("gpu2") and slurm.node("n2").drained


def test_a_full_rack_stops_only_itself_and_a_release_waits_for_a_reboot(guard, run, kubernetes, tmp_path_factory):
    for name, rack in [("gpu1", "a"), ("gpu2", "a"), ("n1", "b")]:
        kubernetes.add_node(name, labels={"rack": rack})
    guard.write_rules({"name": "fatal-xid", "action": "evict", "repair": ["reboot"]})
    with StrictSlurm(tmp_path_factory.mktemp("slurm"), nodes=1) as slurm:
        limits = {"max_out": "100%", "per_group": [{"label": "rack", "max_out": 1}]}
        guard.start(schedulers=[on_kubernetes(kubernetes), on_slurm(slurm)], limits=limits)
        for name in ("gpu1", "gpu2", "n1"):
            guard.post(xid(name))
        guard.wait(lambda: slurm.reboots == 1, "the reboot in the other rack")
        assert kubernetes.is_cordoned("gpu1") and not kubernetes.is_cordoned("gpu2")
        assert "rack (a)" in guard.node("gpu2")["outcome"]

        assert "slurm keeps it drained" in run("release", "gpu1,n1", settle=False)
        guard.wait(lambda: kubernetes.is_cordoned("gpu2"), "the rack's place to change hands")
        assert not kubernetes.is_cordoned("gpu1") and "REBOOT_ISSUED" in slurm.node("n1").state
        slurm.reboot("n1")
        guard.wait(lambda: slurm.node("n1").state == {"IDLE"} and not slurm.node("n1").extra, "the node's return")
        assert slurm.reboots == 1 and not kubernetes.is_cordoned("n1")
        evidence = run("evidence", "n1")
        assert "GPU-n1" in evidence and "Xid 79" in evidence and "reboot" in evidence and "ada" in evidence
