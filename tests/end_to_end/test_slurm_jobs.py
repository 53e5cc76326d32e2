import getpass

import pytest

from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.allocations import PendingJob
from tests.end_to_end.running import on_slurm

pytestmark = pytest.mark.servers


def test_real_jobs_are_placed_by_minor_and_only_the_idle_one_is_ended(guard, slurm):
    idle = slurm.sbatch("sleep 600", "-Avision", "-Jmy run", nodelist="n1")
    slurm.started(idle)
    busy = slurm.sbatch("sleep 600", "-Aspeech", gpus=2, nodelist="n1")
    slurm.started(busy)
    rule = {"name": "idle", "when": "allocated and util < 0.01", "severity": "ticket", "end_job": "1s"}
    guard.write_rules(rule)
    guard.start(schedulers=[on_slurm(slurm)])

    def report(*util):
        gpus = [{"uuid": f"GPU-{i}", "index": i, "minor": 3 - i, "signals": {"util": util[i]}} for i in range(4)]
        guard.post({"node": "n1", "gpus": gpus})
        return [gpu.get("jobs") for gpu in guard.node("n1")["gpus"]]

    jobs = guard.wait(lambda: None not in (jobs := report(0, 1, 1, 1)) and jobs, "the jobs")
    assert [[job["id"] for job in held] for held in jobs] == [[], [busy], [busy], [idle]]
    assert {"team": "vision", "user": getpass.getuser(), "name": "my run"}.items() <= jobs[3][0].items()
    guard.wait(lambda: report(0, 0, 1, 0)[3] == [], "the idle job's end")
    assert (slurm.job(idle).state, slurm.job(busy).state) == ("CANCELLED", "RUNNING")


class Enough(Exception):
    pass


class Once:
    def allocations(self, by_node, complete):
        self.held = {node: [(one.job.id, one.indexes) for one in held] for node, held in by_node.items()}
        self.jobs = {one.job.id: one.job for held in by_node.values() for one in held}

    def pending_jobs(self, pending):
        self.pending = pending
        raise Enough

    def jobs_failed(self, cause):
        raise AssertionError(cause)


@pytest.mark.parametrize("via", ["scontrol", "rest"])
async def test_arrays_heterogeneous_jobs_and_demand(via, request):
    slurm = request.getfixturevalue("newer_slurm_cluster" if via == "rest" else "slurm_cluster")
    slurm.reset()
    rest = {"url": slurm.url, "token_file": slurm.token_file} if via == "rest" else {}
    scheduler = SlurmSettings(type="slurm", via=via, conf=slurm.conf, **rest).build(1)
    mixed = slurm.sbatch("sleep 600", "--gres=gpu:1", "-wn2", ":", gpus=3, nodelist="n3")
    array = slurm.sbatch("sleep 600", "--array=1-5", "-Avision", gpus=2, nodelist="n1")
    slurm.sbatch("sleep 600", "--hold")
    slurm.started(f"{array}_2")
    slurm.started(f"{mixed}+1")
    with pytest.raises(Enough):
        await scheduler.watch_jobs(seen := Once())
    assert sorted(seen.held.pop("n1")) == [(f"{array}_1", (0, 1)), (f"{array}_2", (2, 3))]
    assert seen.held == {"n2": [(mixed, (0,))], "n3": [(mixed, (0, 1, 2))]}
    assert seen.pending == [PendingJob("vision", gpus=6, jobs=3)]
    assert await scheduler.end_job(seen.jobs[f"{array}_1"]) is None
    assert slurm.job(f"{array}_1").state != "RUNNING" == slurm.job(f"{array}_2").state
    slurm.cancel_jobs()
    await scheduler.close()
