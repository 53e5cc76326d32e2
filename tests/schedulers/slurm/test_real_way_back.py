"""Emptying, rebooting and adopting, against a real Slurm."""

import asyncio

import pytest
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.drains import DrainRequest, DrainStatus, SickGpu
from healthguard.model.findings import GpuIdentity
from healthguard.model.scheduling import Owner
from tests.clusters.processes import wait_for
from tests.clusters.slurm import Job
from tests.schedulers.slurm.support import cordon, release, until, watching
from tests.schedulers.slurm.way_back import StrictSlurm

pytestmark = pytest.mark.servers

FORGERY = "x\n   SubmitTime=1\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:4(IDX:0-3)\n9|9|N/A|N/A|RUNNING|1|1|0|n4|"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with StrictSlurm(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


@pytest.fixture
def slurm(cluster):
    cluster.reset()
    return cluster


def build(slurm, **settings):
    program = slurm.program("scontrol")
    return SlurmSettings(type="slurm", via="scontrol", scontrol=program, conf=slurm.conf, **settings).build(0.1)


async def ask(scheduler, node="n1", **request):
    return (await scheduler.empty([DrainRequest(node=node, **request)]))[node]


async def evict(scheduler, node="n1", left=(), **request):
    async with asyncio.timeout(60):
        while (answer := await ask(scheduler, node, evict=True, **request)).to_end != left or answer.error:
            await asyncio.sleep(0.2)
    return answer


def running(slurm, *jobs):
    wait_for(lambda: all(slurm.job(job).state == "RUNNING" for job in jobs), f"{jobs} to run")


def queued_again(slurm, job):
    return slurm.run("squeue", "-h", "-j", job, "-O", "State,RestartCnt").split()[:2] == ["PENDING", "1"]


async def test_every_kind_of_job_is_work_and_only_a_drained_nodes_jobs_are_ended(slurm):
    hidden = slurm.sbatch("sleep 600", "-psecret", f"-J{FORGERY}", nodelist="n1")
    array = slurm.sbatch("sleep 600", "--array=0-1", gpus=4, nodelist="n2")
    pinned = slurm.sbatch("sleep 600", "--no-requeue", nodelist="n1")
    mixed = slurm.run("sbatch", "--parsable", "-wn3", ":", "-wn1", "--wrap", "sleep 600").strip()
    second = str(int(mixed) + 1)
    running(slurm, hidden, f"{array}_0", pinned, f"{mixed}+1")
    slurm.scontrol("suspend", f"{array}_0")
    scheduler = build(slurm)
    answers = await scheduler.empty([DrainRequest(node=name) for name in ("n1", "n2", "n4", "gone")])
    assert answers["n1"] == DrainStatus(work=(f"job {hidden}", f"job {pinned}", f"job {second}"))
    assert answers["n2"] == DrainStatus(work=(f"job {array}_0",))
    assert answers["n4"].empty and "no such node" in answers["gone"].error
    assert (await ask(scheduler, evict=True)).blocked == "the node is not drained"
    assert slurm.job(hidden) == Job("RUNNING", "n1")

    await scheduler.apply([cordon("n1"), cordon("n2")])
    answer = await evict(scheduler, left=(f"job {pinned}",))
    assert answer.blocked == f"job {pinned} cannot be requeued, as it is marked --no-requeue"
    assert (await evict(scheduler, "n2")).empty
    wait_for(lambda: all(queued_again(slurm, job) for job in (hidden, mixed, f"{array}_0")), "the jobs to queue")
    assert slurm.job(pinned) == Job("RUNNING", "n1") and not queued_again(slurm, f"{array}_1")
    assert "0" not in slurm.run("squeue", "-ah", "-o", "%Q").split(), "a job is held"

    assert (await evict(build(slurm, cannot_requeue="cancel"))).empty
    assert slurm.job(pinned).state == "CANCELLED"


async def test_only_the_task_on_the_sick_gpu_is_requeued(slurm):
    array = slurm.sbatch("echo $SLURM_JOB_GPUS > gpu-$SLURM_ARRAY_TASK_ID; sleep 600", "-a0-1", f"-J{FORGERY}")
    told = slurm.folder / "gpu-1"
    minor = int(wait_for(lambda: told.exists() and told.read_text(), "the last task to start"))
    node = slurm.job(f"{array}_1").node
    scheduler = build(slurm)
    await scheduler.apply([cordon(node)])
    answer = await ask(scheduler, node, evict=True, only=(SickGpu(GpuIdentity(uuid="GPU-a1")),))
    assert "neither gres.conf nor telemetry" in answer.blocked and slurm.job(f"{array}_1").state == "RUNNING"

    answer = await evict(scheduler, node, only=(SickGpu(GpuIdentity(uuid="GPU-a1"), minor),))
    assert answer == DrainStatus(work=(f"job {array}_0",))
    assert queued_again(slurm, f"{array}_1") and slurm.job(f"{array}_0").state == "RUNNING"


async def test_a_reboot_is_refused_with_the_cause(slurm):
    scheduler = build(slurm)
    job = slurm.sbatch(nodelist="n1")
    running(slurm, job)
    slurm.scontrol("update", "nodename=n3", "state=down", "reason=new cables")
    slurm.scontrol("update", "nodename=n3", "state=drain", "reason=new cables")
    await scheduler.apply([cordon("n1"), cordon("n4")])
    before = slurm.nodes()
    assert await scheduler.reboot("n1") == f"job {job} is still on the node"
    assert await scheduler.reboot("n2") == "the node is not drained"
    assert "someone else" in await scheduler.reboot("n3")
    assert "no node called" in await scheduler.reboot("ALL")

    conf = slurm.conf.read_text()
    slurm.conf.write_text(conf.replace("RebootProgram", "#RebootProgram"))
    try:
        slurm.scontrol("reconfigure")
        assert "RebootProgram" in await scheduler.reboot("n4")
    finally:
        slurm.reconfigure()
    for name, node in slurm.nodes().items():
        assert node.reason == before[name].reason and not node.state & {"REBOOT_REQUESTED", "REBOOT_ISSUED"}


async def test_another_tools_drain_is_adopted_only_by_its_prefix(slurm):
    slurm.scontrol("update", "nodename=n1", "state=drain", "reason=NHC: check_gpu failed")
    slurm.scontrol("update", "nodename=n2", "state=drain", "reason=not NHC: new cables")
    slurm.scontrol("update", "nodename=n3", "state=down", "reason=NHC: check_gpu failed")
    scheduler, names = build(slurm), ("n1", "n2", "n3")
    async with watching(scheduler) as heard:
        assert await scheduler.apply([replace(cordon(name), adopt="NHC:") for name in names]) == {}
        assert [heard.views[name].stopped_by for name in names] == [Owner.US, Owner.OTHERS, Owner.OTHERS]
        assert heard.views["n1"].mark == cordon().mark
        assert await scheduler.apply([release(name) for name in names]) == {}
    assert not slurm.node("n1").drained
    assert [slurm.node(name).reason for name in names[1:]] == ["not NHC: new cables", "NHC: check_gpu failed"]


async def test_a_node_that_boots_after_slurms_time_out_stays_out_and_is_then_returned(slurm):
    slurm.reconfigure("ResumeTimeout=1")
    slurm.wait_until_idle()
    slurm.scontrol("update", "nodename=n3", "state=drain", "reason=new cables")
    scheduler, names = build(slurm), ("n1", "n2", "n3")
    async with watching(scheduler) as heard:
        await scheduler.apply([cordon(name) for name in names])
        booted = heard.views["n1"].booted_at
        assert await scheduler.reboot("n3") == "someone else has drained the node: new cables"
        scheduler.allow_under_others({"drain"})
        assert [await scheduler.reboot(name) for name in ("n1", "n1", "n3")] == [None] * 3
        slurm.scontrol("reboot", "n2")
        wait_for(lambda: all("timed out" in slurm.node(name).reason for name in names), "the time-outs", 90)
        assert slurm.reboots == 3
        assert await scheduler.apply([cordon("n1", confirmed=True), cordon("n2", confirmed=True), cordon("n3")]) == {}
        slurm.reboot("n1")
        await until(lambda: (heard.views["n1"].booted_at or 0) > booted)
        assert all(slurm.node(name).state >= {"DOWN", "DRAIN"} for name in names)
        assert await scheduler.apply([release(name) for name in names]) == {}
    assert all(view.stopped_by is Owner.US for view in heard.of("changed") if view.name == "n1" and view.mark)
    assert slurm.started(slurm.sbatch(nodelist="n1")) == "n1"
    assert "DOWN" in slurm.node("n2").state, "that reboot was not ours"
    assert slurm.node("n3").drained and slurm.node("n3").reason.startswith("new cables")
