"""Emptying and rebooting on a virtual clock, and the readers behind them."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.gres import candidates
from healthguard.adapters.schedulers.slurm.job_listing import JobListing, gpu_indexes, parse_queue
from healthguard.adapters.schedulers.slurm.nodes import NoAnswerError, SlurmError, SlurmJob, SlurmNode
from healthguard.adapters.schedulers.slurm.notes import NodeNote, place_note
from healthguard.adapters.schedulers.slurm.rebooting import reboot
from healthguard.adapters.schedulers.slurm.requeue import FORGET_AFTER, EvictionOptions, Requeuer
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.adapters.schedulers.slurm.updates import update_for
from healthguard.model.drains import DrainRequest, SickGpu
from healthguard.model.findings import GpuIdentity
from tests.schedulers.slurm.support import cordon, mark, release

PLAIN = "Name=gpu File=/dev/nvidia[0-3]"


def node(state="MIXED+DRAIN", gres="gpu:4", reason="healthguard: x"):
    return SlurmNode("n1", frozenset(state.split("+")), gres=gres, reason=reason)


def job(id="7", gpus=None, state="RUNNING", **more):
    held = {} if gpus is None else {"n1": frozenset(gpus)}
    return SlurmJob(id=id, state=state, nodes=frozenset({"n1"}), gpus=held, **more)


def sick(minor=None, index=None, jobs=None):
    return SickGpu(GpuIdentity(index=index), minor, jobs)


class Memory:
    def __init__(self, *jobs, state="MIXED+DRAIN", **terms):
        self.node, self.queue, self.orders = node(state), list(jobs), []
        self.now, self.order_takes, self.failure = 0.0, 0.0, None
        self._requeuer = Requeuer(self, EvictionOptions(**terms), lambda: self.now)

    async def evict(self, at=0.0, only=()):
        self.now = at
        return (await self._requeuer.empty([DrainRequest(node="n1", evict=True, only=only)]))["n1"]

    async def read(self, names=None):
        return {"n1": self.node}

    async def write(self, updates):
        return {}

    async def jobs(self, nodes, gpus=False):
        return self.queue

    async def reservations(self):
        return []

    async def signal(self, job, signal):
        self._order(f"{signal} {job.name}")

    async def requeue(self, job):
        self._order(f"requeue {job.name}")

    async def cancel(self, job):
        self._order(f"cancel {job.name}")

    async def reboot(self, node):
        self._order(f"reboot {node}")

    def _order(self, order):
        self.orders.append(order)
        self.now += self.order_takes
        if self.failure:
            raise self.failure


@pytest.mark.parametrize("state", ["ALLOCATED+DRAIN", "MIXED+DRAIN", "IDLE+COMPLETING+DRAIN", "DRAINING", "DRAIN"])
async def test_a_busy_or_unreadable_node_that_shows_no_job_is_neither_empty_nor_rebooted(state):
    slurm = Memory(state=state)
    assert not (await slurm.evict()).empty
    assert await reboot(slurm, "n1") and slurm.orders == []


async def test_a_job_is_signalled_once_and_requeued_after_its_grace():
    slurm = Memory(job(), job("8", state="COMPLETING"), checkpoint_signal="USR1", grace=60)
    for now in (0, 30, 59):
        assert (await slurm.evict(now)).to_end == ("job 7", "job 8")
    assert slurm.orders == ["USR1 7"]
    await slurm.evict(60)
    assert slurm.orders == ["USR1 7", "requeue 7"]


@pytest.mark.parametrize(("later", "restarts"), [(FORGET_AFTER, 0), (100, 1)])
async def test_an_old_signal_does_not_count(later, restarts):
    slurm = Memory(job(), checkpoint_signal="USR1", grace=60)
    await slurm.evict()
    slurm.queue = [job(restarts=restarts)]
    await slurm.evict(later)
    assert slurm.orders == ["USR1 7", "USR1 7"]


@pytest.mark.parametrize(("failure", "signals"), [(SlurmError("refused"), 2), (NoAnswerError("slow"), 1)])
async def test_only_a_refused_signal_is_sent_again_and_only_within_the_grace(failure, signals):
    slurm = Memory(job(), checkpoint_signal="USR1", grace=60)
    slurm.failure = failure
    answers = [await slurm.evict(now) for now in (0, 30, 60)]
    assert slurm.orders == ["USR1 7"] * signals + ["requeue 7"]
    assert answers[-1].blocked == f"job 7: {failure}"


async def test_a_job_that_must_stay_gets_no_signal_as_that_could_kill_it():
    slurm = Memory(job(batch=False), checkpoint_signal="USR1")
    assert (await slurm.evict()).blocked == "job 7 cannot be requeued, as it is interactive"
    assert slurm.orders == []


async def test_no_order_rests_on_an_old_listing():
    slurm = Memory(job("7"), job("8"))
    slurm.order_takes = 20
    await slurm.evict()
    assert slurm.orders == ["requeue 7"]


@pytest.mark.parametrize(
    ("conf", "gpu", "ended", "unsure"),
    [
        (PLAIN, sick(minor=1), ["2"], ["4"]),
        (PLAIN, sick(minor=1, jobs=()), ["2"], []),
        ("", sick(jobs=("4", "default/pod")), ["4"], []),
        ("", sick(minor=1), [], ["1", "2", "4"]),
        ("AutoDetect=nvml", sick(minor=1, index=0), [], ["1", "2", "4"]),
        ("AutoDetect=nvml", sick(minor=1, index=2), ["2"], ["4"]),
    ],
)
async def test_a_job_that_may_be_innocent_is_not_ended(tmp_path, conf, gpu, ended, unsure):
    (tmp_path / "gres.conf").write_text(conf)
    slurm = Memory(job("1", {0}), job("2", {1, 2}), job("3", ()), job("4"), gres_conf=tmp_path / "gres.conf")
    answer = await slurm.evict(only=(gpu,))
    assert slurm.orders == [f"requeue {id}" for id in ended]
    assert answer.to_end == tuple(f"job {id}" for id in sorted(ended + unsure))
    assert bool(answer.blocked) == bool(unsure)


@pytest.mark.parametrize(
    ("conf", "gres", "indexes"),
    [
        ("NodeName=n2 Name=gpu File=/dev/nvidia0\nnodename=n[1,3] name=gpu file=/dev/nvidia[0,2-3] # x", "gpu:3", {1}),
        ("Name=gpu File=/dev/nvidia[2,0-1]", "gpu:3", {0, 2}),
        ("Name=gpu Type=a File=/dev/nvidia1,/dev/nvidia2\nName=nic File=/dev/x", "gpu:a:2", {1}),
        (PLAIN, "gpu:8", None),
        (PLAIN, "gpu:1g.5gb:4", None),
        ("Name=gpu File=/dev/dri/renderD[128-131]", "gpu:4", None),
        ("NodeName=n[ Name=gpu", "gpu:4", None),
    ],
)
def test_a_gpus_index_follows_gres_conf(conf, gres, indexes):
    assert candidates(conf, node(gres=gres), sick(minor=2)) == indexes


@pytest.mark.parametrize(
    ("gres", "indexes"),
    [("", set()), ("gpu:a100:3(IDX:0-1,3),nic:1(CNT:1)", {0, 1, 3}), ("gpu(CNT:2)", None), ("shard:2(0/8,2/8)", None)],
)
def test_a_jobs_gres_gives_its_indexes(gres, indexes):
    assert gpu_indexes(gres) == indexes


FORGED = st.sampled_from(
    ["\n   SubmitTime=~0", "\n     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:3)", "\n   MinCPUsNode="]
)


@settings(derandomize=True, max_examples=50)
@given(st.lists(FORGED | st.text()).map("".join))
def test_no_name_or_comment_changes_a_jobs_gpus(text):
    details = JobListing()
    output = (
        f"JobId=7 JobName={text}\n   SubmitTime={details.time_format}\n"
        f"     Nodes=n[1-2] CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:1)\n   MinCPUsNode=1\n   Comment={text}\n"
    )
    assert details.parse_gpu_indexes(output.encode()) == {"n1": {1}, "n2": {1}}


def test_a_queue_that_cannot_be_read_is_an_error():
    assert parse_queue(b"9|9|1-5%2|N/A|PENDING|1|1|0||\n") == []
    with pytest.raises(SlurmError, match="not a list of jobs"):
        parse_queue(b"7|7|N/A|N/A|RUNN")


async def test_a_reboot_with_no_answer_may_have_been_ordered_and_is_not_sent_again():
    slurm = Memory(state="IDLE+DRAIN")
    slurm.failure = NoAnswerError("slow")
    assert await reboot(slurm, "n1") is None and slurm.orders == ["reboot n1"]


@pytest.mark.parametrize(
    ("script", "name", "certain"),
    [
        ("sleep 600", "n1", False),
        ("echo Socket timed out on send/recv operation >&2; exit 1", "n1", False),
        ("echo Invalid user id >&2; exit 1", "n1", True),
        ("exit 0", "asap", True),
    ],
)
async def test_scontrol_tells_a_refused_reboot_from_an_unanswered_one(tmp_path, script, name, certain):
    program = tmp_path / "scontrol"
    program.write_text(f"#!/bin/sh\n{script}\n")
    program.chmod(0o755)
    with pytest.raises(SlurmError) as raised:
        await Scontrol(str(program), None, 0.1 if "sleep" in script else 30).reboot(name)
    assert isinstance(raised.value, NoAnswerError) != certain


@pytest.mark.parametrize(
    ("state", "additions", "sent", "reason"),
    [
        ("DOWN+DRAIN", "reboot issued : reboot timed out", "RESUME", "Not responding"),
        (
            "DOWN+DRAIN+NOT_RESPONDING",
            "reboot issued : reboot timed out",
            "UNDRAIN",
            "reboot issued : reboot timed out",
        ),
        ("DOWN+DRAIN+NOT_RESPONDING", "reboot issued", "UNDRAIN", "Not responding"),
        ("DOWN+DRAIN", "reboot issued", "UNDRAIN", "Node unexpectedly rebooted"),
    ],
)
def test_only_the_down_that_our_reboot_left_is_lifted(state, additions, sent, reason):
    down = node(state, reason=f"healthguard: x : {additions}")
    update = update_for(replace(down, extra=place_note(down, NodeNote(mark(), rebooted=True))[1]), release())
    assert (update.state, update.reason) == (sent, reason)


def test_an_empty_prefix_adopts_nothing():
    assert update_for(node(reason="new cables"), replace(cordon(), adopt="")).reason is None


def test_a_signal_brings_a_grace_time_with_it(tmp_path):
    terms = SlurmSettings(type="slurm", conf=tmp_path / "slurm.conf", checkpoint_signal="SIGUSR1").eviction()
    assert terms == EvictionOptions("USR1", 120, False, tmp_path / "gres.conf")
