"""From a fault to back in service on a real Slurm. A reboot is a counted order, and then a restart of one slurmd."""

import pytest

from tests.clusters.kubernetes import PODS
from tests.clusters.processes import wait_for
from tests.end_to_end.running import on_kubernetes, on_slurm, scraping
from tests.schedulers.slurm.way_back import StrictSlurm
from tests.standins.exporter import Exporter

pytestmark = pytest.mark.servers


@pytest.fixture
def slurm(tmp_path_factory):
    with StrictSlurm(tmp_path_factory.mktemp("slurm"), nodes=3) as cluster:
        yield cluster


@pytest.fixture
def exporter(slurm, guard):
    guard.write_rules({"name": "fatal-xid", "action": "evict", "repair": ["reboot"]})
    with Exporter(*slurm.names) as exporter:
        guard.config["sources"] = [scraping(exporter)]
        yield exporter


def step(guard, name):
    return (guard.node(name).get("lifecycle") or {}).get("step")


def boot(slurm, exporter, name):
    exporter[name].gpus[1].xid = 0
    slurm.reboot(name)


def test_a_node_is_emptied_rebooted_once_verified_and_returned(guard, slurm, exporter, tmp_path):
    notes = tmp_path / "notes"
    job = slurm.checkpointing_job(notes, "n1")
    slurm.scontrol("update", "nodename=n3", "state=drain", "reason=new cables")
    guard.config["repair_despite"] = ["drain"]
    guard.start(schedulers=[on_slurm(slurm) | {"checkpoint_signal": "USR1", "grace": "2s"}], soak="2s")
    guard.wait_for_gpus("n1", "n3")
    exporter["n1"].gpus[1].xid = exporter["n3"].gpus[1].xid = 79
    guard.wait(lambda: slurm.node("n1").drained, "the drain")
    waiting = slurm.sbatch(nodelist="n1")

    guard.wait(lambda: slurm.reboots == 2, "both reboots")
    guard.restart()
    exporter["n1"].hang = True
    boot(slurm, exporter, "n1")
    guard.restart()
    guard.wait(lambda: step(guard, "n1") == "verifying", "the verification")
    boot(slurm, exporter, "n3")
    assert slurm.node("n1").state == {"IDLE", "DRAIN"} and slurm.job(waiting).state == "PENDING"

    exporter["n1"].hang = False
    guard.restart()
    guard.wait(lambda: step(guard, "n1") == step(guard, "n3") == "back", "the return")
    assert slurm.started(waiting) == "n1"
    guard.wait(lambda: slurm.job(job).state == "COMPLETED", "the job to finish elsewhere")
    assert sorted(notes.read_text().split()) == ["n2", "ready", "script", "step"]
    guard.wait(lambda: not guard.pager.open_alerts, "the resolve, which waits until Slurm shows the node back")
    guard.settle()
    theirs = slurm.node("n3")
    assert (theirs.drained, theirs.reason, theirs.extra) == (True, "new cables : reboot issued", "")
    assert slurm.reboots == 2 and not guard.pager.open_alerts and guard.desk.received == []


def test_a_machine_in_both_schedulers_loses_its_job_before_its_pod(guard, slurm, kubernetes, exporter):
    kubernetes.add_node("n1")
    kubernetes.create_gpu_pod("slurmd")
    assert kubernetes.bound_to("slurmd") == "n1"
    job = slurm.sbatch("sleep 600", "--no-requeue", nodelist="n1")
    slurm.started(job)
    guard.start(schedulers=[on_kubernetes(kubernetes), on_slurm(slurm)])
    guard.wait_for_gpus("n1")
    exporter["n1"].gpus[1].xid = 79
    guard.wait(lambda: "cannot be requeued" in str(guard.node("n1")), "the eviction to be blocked")
    assert slurm.node("n1").drained and kubernetes.is_cordoned("n1")
    assert (guard.rules("n1"), guard.status()["out"]) == (["fatal-xid"], 1)
    assert "deletionTimestamp" not in kubernetes.pod("slurmd")["metadata"]

    slurm.scontrol("update", f"jobid={job}", "requeue=1")
    guard.wait(lambda: "deletionTimestamp" in kubernetes.pod("slurmd")["metadata"], "the pod's eviction")
    assert slurm.job(job).state == "PENDING" and slurm.reboots == 0
    kubernetes.request("DELETE", f"{PODS}/slurmd", {"gracePeriodSeconds": 0})
    wait_for(lambda: slurm.reboots == 1, "the reboot")
    assert len(guard.pager.pages) == 1
