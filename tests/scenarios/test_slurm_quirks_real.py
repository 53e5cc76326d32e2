"""Power saving, reservations, left-over reasons and stateless nodes, on real Slurm clusters."""

import asyncio
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from healthguard.model.scheduling import Owner
from tests.clusters import slurm_unpacked
from tests.clusters.processes import wait_for
from tests.clusters.slurm import Slurm
from tests.end_to_end.agent import Agent
from tests.end_to_end.conftest import guard as guard
from tests.end_to_end.running import ROOT, on_slurm, xid
from tests.schedulers.slurm.support import avoid, cordon, release, settings_for, until, watching
from tests.standins.nvml import FakeNvml

pytestmark = pytest.mark.servers

BOOT_ID = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
POWER_SAVING = """
SuspendProgram=/bin/true
ResumeProgram=/bin/true
SuspendTime=100000
SuspendTimeout=1
ResumeTimeout=600
SlurmctldParameters=power_save_interval=1
"""


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    """Slurm 22.05 with our prolog. Each test has nodes of its own, which is quicker than a reset."""
    folder = tmp_path_factory.mktemp("old")
    settings = f"HEALTHGUARD_STATE={folder}/$SLURMD_NODENAME/state HEALTHGUARD_HOOK_LOG={folder}/hooks.log"
    (folder / "prolog").write_text(f"#!/bin/sh\n{settings} exec /bin/dash {ROOT}/slurm/prolog\n")
    (folder / "prolog").chmod(0o755)
    conf = f"Prolog={folder}/prolog\nSchedulerParameters=batch_sched_delay=0,sched_interval=1,nohold_on_prolog_fail"
    with Slurm(folder, nodes=4, extra_conf=conf + POWER_SAVING) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def new(tmp_path_factory):
    """Slurm 24.11, which keeps a reason after a resume. Its epilog fails."""
    conf = f"ReturnToService=1\nEpilog=/bin/false{POWER_SAVING}"
    root = slurm_unpacked.install()
    with Slurm(tmp_path_factory.mktemp("new"), nodes=4, extra_conf=conf, root=root, rest=True) as cluster:
        yield cluster


def update(slurm, names, *fields):
    slurm.scontrol("update", f"nodename={names}", *fields)


def prolog(slurm, name):
    env = {"SLURMD_NODENAME": name, "SLURM_JOB_ID": "1", **slurm.env}
    return subprocess.run([slurm.folder / "prolog"], env=env, timeout=90).returncode


def test_a_sick_node_that_is_powered_down_is_woken_drained_and_returns_on_proof(guard, old):
    guard.write_rules({"name": "fatal-xid", "repair": ["reboot"]})
    guard.start(schedulers=[on_slurm(old) | {"match": {"nodes": "n1"}}], soak="1h")
    update(old, "n1", "state=drain", "reason=new cables")
    guard.post(xid("n1"))
    guard.wait(lambda: old.node("n1").extra, "the mark")
    job = old.sbatch("true", nodelist="n1")
    old.stop_slurmd("n1")
    update(old, "n1", "state=power_down")
    guard.wait(lambda: "POWERING_UP" in old.node("n1").state, "the node to be woken")
    guard.wait(lambda: old.node("n1").reason.startswith("healthguard: fatal-xid"), "the reason that Slurm has erased")
    old.start_slurmd("n1", booted=True)
    guard.wait(lambda: guard.node("n1")["lifecycle"]["step"] == "verifying", "the verification")
    assert old.node("n1").drained and old.job(job).state == "PENDING" and guard.rules("n1") == ["fatal-xid"]

    def returned():
        guard.post(xid("n1", events=[], gpus=[{**xid("n1")["gpus"][0], "signals": {"util": 0}}]))
        return not old.node("n1").drained

    guard.restart(soak="500ms").wait(returned, "the return")


def test_a_power_down_releases_no_node(guard, new):
    ways = {"n1": "power_down_asap", "n2": "power_down_force"}
    scheduler = {"type": "slurm", "conf": str(new.conf), "scontrol": new.program("scontrol")}
    guard.start(schedulers=[scheduler | {"match": {"nodes": "n[1-2]"}}])
    for name in ways:
        guard.post(xid(name))
    guard.settle()
    for name, way in ways.items():
        new.stop_slurmd(name)
        update(new, name, f"state={way}")
    guard.wait(lambda: all(new.node(name).state >= {"POWERED_DOWN", "DRAIN"} for name in ways), "the drains")
    assert [guard.rules(name) for name in ways] == [["fatal-xid"]] * 2


async def test_slurmrestd_shows_a_reservation_and_wakes_a_node_drained(new):
    update(new, "n3", "instanceid=i-1")
    scheduler = settings_for(new, "rest").build(0.1)
    async with watching(scheduler) as heard:
        await scheduler.apply([cordon("n3")])
        new.scontrol(
            *("create", "reservation", "reservation=m1", "nodes=n3", "flags=maint", "users=root"),
            *("starttime=now", "duration=60"),
        )
        await until(lambda: heard.views["n3"].reservation)
        assert (heard.views["n3"].reservation, heard.views["n3"].machine_id) == ("the reservation m1 (MAINT)", "i-1")
        async with watching(settings_for(new, "scontrol").build(0.1)) as other:
            assert other.views["n3"] == heard.views["n3"]
        assert await scheduler.reboot("n3") == "the node is in the reservation m1 (MAINT)"
        new.scontrol("delete", "reservation=m1")

        new.stop_slurmd("n3")
        update(new, "n3", "state=power_down")
        await until(lambda: heard.views["n3"].stopped_by is Owner.NOBODY)
        assert heard.views["n3"].powered_down and await scheduler.apply([cordon("n3")]) == {}
        async with asyncio.timeout(30):
            while await scheduler.wake("n3"):
                await asyncio.sleep(0.2)
        await until(lambda: "POWERING_UP" in new.node("n3").state)
        new.start_slurmd("n3", booted=True)
        await until(lambda: not heard.views["n3"].powered_down)
        assert heard.views["n3"].stopped_by is Owner.US


async def test_a_release_hides_no_later_reason_and_a_new_field_does_not_raise_a_weight(new, tmp_path):
    newer = tmp_path / "scontrol"
    newer.write_text(f'#!/bin/sh\n{new.program("scontrol")} "$@" | sed "s/^   Extra=.*/&\\n   Parameters=a/"\n')
    newer.chmod(0o755)
    scheduler = settings_for(new, "scontrol", scontrol=str(newer)).build(0.1)
    for _ in range(2):
        assert await scheduler.apply([avoid("n4")]) == {} and new.node("n4").weight == 1_000_000_001
    assert await scheduler.apply([cordon("n4")]) == await scheduler.apply([release("n4")]) == {}
    assert new.node("n4").weight == 1
    new.sbatch("true", nodelist="n4")
    wait_for(lambda: new.node("n4").drained, "the epilog to fail")
    assert new.node("n4").reason == "Epilog error"

    # Slurm writes this reason when the node stops answering. It returns the node only once the reason is mended.
    update(new, "n4", "state=down", "reason=Not responding : Not responding")
    assert await scheduler.apply([release("n4")]) == {}
    new.stop_slurmd("n4")
    new.start_slurmd("n4")
    wait_for(lambda: "DOWN" not in new.node("n4").state, "ReturnToService=1")


def test_no_job_starts_on_a_stateless_node_that_was_out_before_its_reboot(guard, old):
    guard.start(schedulers=[on_slurm(old) | {"match": {"nodes": "n[2-4]"}}])
    nvml = FakeNvml(old.folder / "nvml", gpus=4)
    with Agent(old.folder / "n2", guard.url, "n2", nvml.env).start() as agent:
        agent.wait((agent.state / f"gate/open-{BOOT_ID}").exists, "the gate to open")
        agent.xid(79, pci=nvml.pci(1))
        guard.post(xid("n4"))
        guard.wait(lambda: old.node("n2").drained and old.node("n4").drained, "the drains")
        guard.stop()
        agent.reboot()
        shutil.rmtree(agent.state)
        old.scontrol("reboot", "nextstate=resume", "n2")
        wait_for(lambda: "REBOOT_ISSUED" in old.node("n2").state, "the reboot")
        sick, healthy = old.sbatch(f"touch {old.folder}/ran", nodelist="n2"), old.sbatch("true", nodelist="n3")
        old.reboot("n2")
        wait_for(
            lambda: old.run("squeue", "-hj", sick, "-O", "State,RestartCnt").split() == ["PENDING", "1"], "the job"
        )
        assert old.node("n2").drained and old.node("n2").reason.startswith("healthguard: fatal-xid: it was out")
        assert not (old.folder / "ran").exists() and old.run("squeue", "-hj", sick, "-o", "%Q").strip() != "0"
        assert old.job(healthy).state == "COMPLETED" and not old.node("n3").drained
        assert os.listdir(old.folder / "n3/state/gate") == [f"checked-{BOOT_ID}"]

        agent.start()
        assert prolog(old, "n2") == 1
        update(old, "n2,n4", "state=resume")
        assert prolog(old, "n2") == prolog(old, "n4") == 0, "a person has resumed them"
