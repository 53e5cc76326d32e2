"""One behaviour suite for every way into Slurm. The host's Slurm is 22.05 on Debian 12."""

import getpass
import json
import shutil

import pytest

from healthguard.adapters.schedulers.slurm.nodes import NodeUpdate, SlurmError
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.model.findings import Action
from healthguard.model.scheduling import Owner
from tests.clusters.processes import wait_for
from tests.clusters.slurm import Job, Slurm
from tests.schedulers.slurm.support import avoid, cordon, mark, pyslurm_imports, release, settings_for, until, watching

pytestmark = pytest.mark.servers

OUR_REASON = "healthguard: Xid 79 on GPU 0"
WAYS = ["scontrol-host", "scontrol-24.11", "rest-24.11", *(["pyslurm-host"] if pyslurm_imports() else [])]
only_rest = pytest.mark.parametrize("way", ["rest-24.11"])
slow = pytest.mark.parametrize("way", WAYS[:1])


@pytest.fixture(params=WAYS)
def way(request):
    return request.param


@pytest.fixture
def via(way):
    return way.partition("-")[0]


@pytest.fixture
def slurm(request, way):
    cluster = request.getfixturevalue("slurm_cluster" if way.endswith("host") else "newer_slurm_cluster")
    cluster.reset()
    return cluster


@pytest.fixture
async def build(via):
    built = []

    def build(cluster, interval=0.1, **settings):
        built.append(settings_for(cluster, via, **settings).build(interval))
        return built[-1]

    yield build
    for scheduler in built:
        await scheduler.close()


@pytest.fixture
def scheduler(build, slurm):
    return build(slurm)


@pytest.fixture
async def transport(slurm, via):
    transport = settings_for(slurm, via).transport()
    yield transport
    await transport.close()


@pytest.fixture
async def heard(scheduler):
    async with watching(scheduler) as heard:
        yield heard


@pytest.fixture
def fresh_views(build):
    """What a controller with no database would find."""

    async def fresh_views(cluster):
        async with watching(build(cluster)) as heard:
            return heard.views

    return fresh_views


async def test_a_drain_lets_the_running_job_go_on_and_sends_the_next_elsewhere(slurm, scheduler, heard):
    view = heard.views["n1"]
    assert (view.gpus, view.partitions, view.booted_at, view.marked) == (4, ("gpu",), slurm.boot_time("n1"), False)
    assert (view.whole_gpus, view.gpus_configured, view.gpus_sliced) == (4, True, False)
    running = slurm.sbatch()
    assert slurm.started(running) == "n1"

    assert await scheduler.apply([cordon()]) == {}
    view = heard.views["n1"]
    assert (view.action, view.stopped_by, view.reason, view.mark) == (Action.CORDON, Owner.US, OUR_REASON, mark())
    assert slurm.node("n1").drained and slurm.node("n1").reason == OUR_REASON
    assert json.loads(slurm.node("n1").extra)["healthguard"]["mark"]["cluster"] == "train"
    assert slurm.started(slurm.sbatch()) != "n1"
    assert slurm.job(running) == Job("RUNNING", "n1")

    assert await scheduler.apply([cordon(reason="GPU 3 is hot", subject="GPU-b2", confirmed=True)]) == {}
    assert (slurm.node("n1").reason, heard.views["n1"].mark) == ("healthguard: GPU 3 is hot", mark("GPU-b2"))

    assert await scheduler.apply([release()]) == {}
    node = slurm.node("n1")
    assert not node.drained and node.extra == "" and not node.reason.startswith("healthguard:")
    assert not heard.views["n1"].marked
    assert slurm.started(slurm.sbatch(nodelist="n1")) == "n1"


async def test_an_avoided_node_is_used_last_and_gets_its_weight_back(slurm, scheduler, heard, build):
    slurm.scontrol("update", "nodename=n[2-4]", "weight=50")
    slurm.scontrol("update", "nodename=n1", "weight=5")
    assert await scheduler.apply([avoid()]) == {}
    assert heard.views["n1"].action is Action.AVOID
    jobs = [slurm.sbatch(gpus=4) for _ in range(4)]
    assert [slurm.started(job) == "n1" for job in jobs] == [False, False, False, True]
    assert await build(slurm).apply([release()]) == {}
    assert (slurm.node("n1").weight, slurm.node("n1").extra) == (5, "")


@slow
async def test_marks_outlast_a_reconfigure_and_a_restart(slurm, scheduler, heard, fresh_views):
    slurm.scontrol("update", "nodename=n3", "extra=theirs", "comment=rack 4")
    assert await scheduler.apply([cordon("n1"), avoid("n2"), cordon("n3")]) == {}
    slurm.reconfigure()
    await until(lambda: heard.views["n2"].action is Action.NONE)
    assert await scheduler.apply([avoid("n2")]) == {}
    assert slurm.node("n2").weight > 1

    slurm.stop_slurmctld()
    slurm.start_slurmctld()
    views = await fresh_views(slurm)
    assert [views[name].mark for name in slurm.names] == [mark(), avoid().mark, mark(), None]
    assert await scheduler.apply([release(name) for name in slurm.names]) == {}
    node = slurm.node("n3")
    assert (node.drained, node.comment, node.extra, slurm.node("n2").weight) == (False, "rack 4", "theirs", 1)


@pytest.mark.parametrize("state", ["DRAIN", "DOWN", "FAIL"])
async def test_an_admins_reason_stays_and_we_drain_once_they_resume(slurm, scheduler, heard, state):
    if state == "DOWN":
        # With ReturnToService=2, Slurm itself lifts a DOWN when a ping is answered, even one sent before it.
        slurm.reconfigure("ReturnToService=0")
    slurm.scontrol("update", "nodename=n1", f"state={state}", "reason=fan swap")
    before = slurm.node("n1").state - {"NOT_RESPONDING"}
    for intent in (cordon(), avoid(), release(), cordon()):
        assert await scheduler.apply([intent]) == {}
        assert (slurm.node("n1").state - {"NOT_RESPONDING"}, slurm.node("n1").reason) == (before, "fan swap")
        assert (heard.views["n1"].stopped_by, heard.views["n1"].reason) == (Owner.OTHERS, "fan swap")

    slurm.scontrol("update", "nodename=n1", "state=resume")
    await until(lambda: heard.views["n1"].stopped_by is Owner.NOBODY)
    assert await scheduler.apply([cordon()]) == {}
    assert slurm.node("n1").drained and slurm.node("n1").reason == OUR_REASON


async def test_an_admin_who_rewrites_our_reason_owns_the_drain(slurm, scheduler):
    await scheduler.apply([cordon()])
    slurm.scontrol("update", "nodename=n1", "reason=RMA 4711")
    assert await scheduler.apply([release()]) == {}
    node = slurm.node("n1")
    assert (node.drained, node.reason, node.extra) == (True, "RMA 4711", "")


async def test_a_confirmed_drain_that_a_person_lifted_stays_lifted(slurm, build):
    scheduler = build(slurm, 3600)
    async with watching(scheduler) as heard:
        await scheduler.apply([cordon()])
        slurm.scontrol("update", "nodename=n1", "state=resume")
        assert await scheduler.apply([cordon(confirmed=True)]) == {}
        view = heard.views["n1"]
        assert (view.action, view.stopped_by, view.mark) == (Action.NONE, Owner.NOBODY, mark())
        assert not slurm.node("n1").drained
        assert await scheduler.apply([release()]) == {}
        assert not heard.views["n1"].marked and slurm.node("n1").extra == ""


async def test_text_stays_text(slurm, scheduler, fresh_views):
    forged = slurm.scontrol("show", "node", "n2").replace("State=IDLE", "State=IDLE+DRAIN").rstrip()
    theirs = f'it\'s "\udcff" [root@1]\n\n{forged}\n   Reason=healthguard: forged'
    slurm.scontrol("update", "nodename=n1", "state=drain", f"reason={theirs}", f"comment={theirs}", f"extra={theirs}")
    before = slurm.nodes()
    views = await fresh_views(slurm)
    assert [view.stopped_by for view in views.values()] == [Owner.OTHERS, Owner.NOBODY, Owner.NOBODY, Owner.NOBODY]

    ours = 'x" Weight=9 \'y\t$(z) \\"\nupdate NodeName=n2 State=DOWN Reason=é\udcff'
    assert await scheduler.apply([cordon(name, ours + name, subject=ours[:-1]) for name in ("n1", "n3", "n4")]) == {}
    views, nodes = await fresh_views(slurm), slurm.nodes()
    assert [view.mark for view in views.values()] == [mark(ours[:-1]), None, mark(ours[:-1]), mark(ours[:-1])]
    assert nodes["n3"].reason == "healthguard: x' Weight=9 'y $(z) \\' update NodeName=n2 State=DOWN Reason=e n3"
    assert (nodes["n3"].weight, nodes["n2"]) == (1, before["n2"])

    assert await scheduler.apply([release(name) for name in slurm.names]) == {}
    assert slurm.node("n1") == before["n1"]


async def test_a_name_that_is_not_one_node_fails_alone(slurm, scheduler):
    for name in ("n9", "ALL", "n[2-3]"):
        assert await scheduler.apply([cordon(name), cordon("n1")]) == {name: "Slurm has no such node"}
    assert [name for name, node in slurm.nodes().items() if node.drained] == ["n1"]


async def test_nodes_read_as_scontrol_shows_them(slurm, transport):
    slurm.scontrol("update", "nodename=n1", "state=drain", "reason=fan at 90 °C", "comment=007", "extra=null")
    slurm.scontrol("update", "nodename=n2", "weight=4000000000", "availablefeatures=a,b")
    shown = await Scontrol(slurm.program("scontrol"), slurm.conf, 30).read()
    for _ in range(2):  # pyslurm's first reading of a node is scontrol's.
        assert await transport.read() == shown
        assert await transport.read(["n2"]) == {"n2": shown["n2"]}
    assert await transport.read(["n3", "n9"]) == {"n3": shown["n3"]}


async def test_a_batch_gives_each_node_its_own_update(slurm, scheduler):
    assert await scheduler.apply([avoid("n4"), *(cordon(name, f"{name} is hot") for name in ("n1", "n2", "n3"))]) == {}
    nodes = slurm.nodes()
    assert [node.reason for node in nodes.values() if node.drained] == [f"healthguard: n{n} is hot" for n in (1, 2, 3)]
    assert [name for name, node in nodes.items() if node.weight > 1] == ["n4"]
    assert await scheduler.apply([release(name) for name in slurm.names]) == {}
    assert not any(node.drained or node.extra or node.weight != 1 for node in slurm.nodes().values())


async def test_jobs_are_listed_signalled_requeued_and_cancelled(slurm, transport, tmp_path):
    script = f"trap 'touch {tmp_path}/signalled' USR1; touch {tmp_path}/ready; while :; do sleep 0.1; done"
    first = slurm.sbatch(script, nodelist="n1")
    slurm.started(first)
    wide = slurm.sbatch("sleep 600", "--no-requeue", "-N2", "-J", 'x|\n"\udcff', gpus=2, nodelist="n1,n2")
    array = slurm.sbatch("sleep 600", "--array=3,4", gpus=0, nodelist="n3")
    slurm.sbatch("sleep 600", "--hold", nodelist="n4")
    wait_for(lambda: slurm.run("squeue", "-hr", "-tR", "-o", "%T").count("RUNNING") == 4, "the jobs to run")

    jobs = {job.name: job for job in await transport.jobs(["n1", "n3"], gpus=True)}
    assert {name: (job.state, job.nodes, job.gpus, job.requeue) for name, job in jobs.items()} == {
        first: ("RUNNING", {"n1"}, {"n1": {0}}, True),
        wide: ("RUNNING", {"n1", "n2"}, {"n1": {1, 2}, "n2": {0, 1}}, False),
        f"{array}_3": ("RUNNING", {"n3"}, {"n3": set()}, True),
        f"{array}_4": ("RUNNING", {"n3"}, {"n3": set()}, True),
    }
    assert await transport.jobs(["n4"]) == []

    wait_for((tmp_path / "ready").exists, "the job's trap")
    await transport.signal(jobs[first], "USR1")
    wait_for((tmp_path / "signalled").exists, "the signal")
    await transport.requeue(jobs[first])
    with pytest.raises(SlurmError, match="disabled"):
        await transport.requeue(jobs[wide])
    await transport.cancel(jobs[f"{array}_4"])
    wait_for(lambda: slurm.job(first).state == "PENDING", "the job to be queued again")
    wait_for(lambda: slurm.job(f"{array}_4").state == "CANCELLED", "the task to end")
    assert {job.name for job in await transport.jobs(slurm.names)} == {wide, f"{array}_3"}


async def test_slurmctld_goes_away_and_comes_back(slurm, build, via):
    scheduler = build(slurm, timeout="2s")
    async with watching(scheduler) as heard:
        slurm.stop_slurmctld()
        assert {"rest": "slurmrestd"}.get(via, via) in (await scheduler.apply([cordon()]))["n1"]
        await until(lambda: heard.of("failed"))
        slurm.start_slurmctld()
        await until(lambda: heard.calls[-1][0] == "synced")
        assert await scheduler.apply([cordon()]) == {}
    assert slurm.node("n1").drained and not heard.of("removed")


@only_rest
async def test_rest_follows_its_token_and_its_server(slurm, tmp_path):
    (token := tmp_path / "token").write_text(slurm.token()[:-4] + "AAAA")
    rest = settings_for(slurm, "rest", token_file=token, user=getpass.getuser()).transport()
    with pytest.raises(SlurmError, match="check the token"):
        await rest.jobs(["n1"])
    token.write_text(slurm.token())
    assert await rest.jobs(["n1"]) == []
    assert "Invalid node name" in (await rest.write({"n9": NodeUpdate(weight=2)}))["n9"]
    slurm.stop_slurmrestd()
    with pytest.raises(SlurmError, match="cannot connect"):
        await rest.jobs(["n1"])


@only_rest
async def test_rest_reboots_through_scontrol(slurm, transport):
    await transport.reboot("n1")
    assert slurm.node("n1").state & {"REBOOT_REQUESTED", "REBOOT_ISSUED"}
    wait_for(lambda: "REBOOT_ISSUED" in slurm.node("n1").state, "the reboot to be issued")
    slurm.reboot("n1")


@slow
async def test_a_reboot_is_seen_and_our_drain_outlasts_it(slurm, scheduler, heard):
    await scheduler.apply([cordon()])
    booted = heard.views["n1"].booted_at
    slurm.reboot("n1")
    await until(lambda: (heard.views["n1"].booted_at or 0) > booted)
    assert (heard.views["n1"].stopped_by, heard.views["n1"].mark) == (Owner.US, mark())
    assert await scheduler.apply([release()]) == {}
    wait_for(lambda: slurm.node("n1").state == {"IDLE"}, "n1 to return")


@slow
async def test_the_down_of_an_unexpected_reboot_is_left_with_slurms_reason(tmp_path, build, fresh_views):
    with Slurm(tmp_path, nodes=1, extra_conf="ReturnToService=1") as slurm:
        scheduler = build(slurm)
        # From 24.11 on, the reboot of an empty drained node is no longer unexpected.
        slurm.sbatch("touch running; sleep 600", "--no-requeue")
        wait_for((tmp_path / "running").exists, "the job to run")
        await scheduler.apply([cordon()])
        slurm.reboot("n1")
        slurm.cancel_jobs()
        assert slurm.node("n1").state == {"DOWN", "DRAIN"}
        assert (await fresh_views(slurm))["n1"].stopped_by is Owner.US
        assert await scheduler.apply([release()]) == {}
        node = slurm.node("n1")
        assert (node.state - {"NOT_RESPONDING"}, node.reason, node.extra) == (
            {"DOWN"},
            "Node unexpectedly rebooted",
            "",
        )


@slow
async def test_a_node_that_fell_silent_under_our_drain_can_return_by_itself(tmp_path, build):
    with Slurm(tmp_path, nodes=1, extra_conf="ReturnToService=1\nSlurmdTimeout=3\nMessageTimeout=2") as slurm:
        scheduler = build(slurm)
        await scheduler.apply([cordon()])
        slurm.stop_slurmd("n1")
        wait_for(lambda: "DOWN" in slurm.node("n1").state, "n1 to go down", timeout=60)
        assert await scheduler.apply([release()]) == {}
        assert (slurm.node("n1").drained, slurm.node("n1").reason) == (False, "Not responding")
        slurm.start_slurmd("n1")
        wait_for(lambda: slurm.node("n1").state == {"IDLE"}, "n1 to return")


@slow
async def test_hundreds_of_nodes_take_a_few_calls(tmp_path, build, fresh_views):
    with Slurm(tmp_path, nodes=0, ghosts=300, extra_conf="PartitionName=secret Nodes=g1 Hidden=YES") as slurm:
        calls, counting = tmp_path / "calls", tmp_path / "scontrol"
        counting.write_text(f'#!/bin/sh\necho >> "{calls}"\nexec "{shutil.which("scontrol")}" "$@"\n')
        counting.chmod(0o755)
        scheduler = build(slurm, scontrol=str(counting))

        async def cost(intents):
            calls.write_text("")
            assert await scheduler.apply(intents) == {}
            return len(calls.read_text())

        assert await cost([cordon("g1")]) == 3
        drains = [cordon(name, f"{name}'s GPU is at 95 °C", subject=f"GPU {name}") for name in slurm.ghosts]
        assert await cost(drains) == 5
        assert {name: node.reason for name, node in slurm.nodes().items() if node.drained} == {
            name: f"healthguard: {name}'s GPU is at 95 C" for name in slurm.ghosts
        }
        assert await cost(drains) == 1
        view = (await fresh_views(slurm))["g1"]
        assert (view.gpus, view.partitions) == (None, ("gpu", "secret"))
        assert await cost([release(name) for name in slurm.ghosts]) == 3
        assert not any(node.drained or node.extra for node in slurm.nodes().values())
