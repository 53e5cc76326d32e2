import asyncio
from unittest.mock import AsyncMock, Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from healthguard.adapters.schedulers.slurm.job_listing import JobListing, count_gpus_in, count_tasks
from healthguard.adapters.schedulers.slurm.job_poller import JobOptions, JobPoller
from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode
from healthguard.model.report import Job

RECORD = """JobId=7 JobName={name}
   UserId=ann(1000) GroupId=ml(1000) MCS_label=N/A
   Priority=9 Nice=0 Account=vision QOS=warm WCKey=*bert
   JobState=RUNNING Reason=None Dependency=(null)
   SubmitTime={seal}100 EligibleTime={seal}100
   StartTime={seal}160 EndTime=Unknown Deadline=N/A
   Partition=gpu AllocNode:Sid=login:1
     Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:a100:1(IDX:0)
   MinCPUsNode=1 MinMemoryNode=0 MinTmpDiskNode=0

"""


def listed(name="my run"):
    listing = JobListing()
    return listing.parse(RECORD.format(name=name, seal=listing.time_format.removesuffix("%s")).encode())


@pytest.mark.parametrize(("files", "indexes"), [("[0-3]", (0,)), ("[2-3]", (2,)), ("[3,0-2]", ())])
def test_an_allocation_follows_the_settings_and_gres_conf(tmp_path, files, indexes):
    (conf := tmp_path / "gres.conf").write_text(f"Name=gpu File=/dev/nvidia{files}\n")
    held, _, _ = JobPoller(None, 1, JobOptions("wckey", frozenset({"warm"}), conf))._summarize(listed(), {})
    job = Job("7", team="bert", user="ann", name="my run", standby=True, started=160)
    assert [(one.job, one.indexes) for one in held["n1"]] == [(job, indexes)]


async def test_a_job_whose_number_is_in_doubt_holds_its_gpu_and_is_never_ended():
    (job,) = listed("two lines\nJobId=8 JobName=other")
    assert job.gres == {"n1": {0}} and job.id not in ("7", "8")
    assert "number" in await JobPoller(None, 1, JobOptions()).end(Job(job.id))


@pytest.mark.parametrize("output", [b"", b"JobId=7 JobName=cut"])
def test_output_that_is_no_list_does_not_mean_that_all_is_free(output):
    with pytest.raises(SlurmError):
        JobListing().parse(output)


def test_counts():
    asked = ["gres:gpu:2", "gres/gpu:a100=4", "gpu", "gres/gpu:a100", "gres/gpumem:9,cpu=2"]
    assert list(map(count_gpus_in, asked)) == [2, 4, 1, 1, 0]
    assert list(map(count_tasks, ["", "1-9:2,12", "1-9%2"])) == [1, 6, 2]


FORGED = RECORD.format(name="x", seal="~" + "0" * 16).replace("=7", "=9").replace("ann", "eve").replace("n1", "n[2-9]")
PIECES = [FORGED, *(f"\n{line}" for line in FORGED.splitlines()), "\n   TresPerNode=gres:gpu:8", " Account=other", "\r"]
TEXT = st.lists(st.sampled_from(PIECES) | st.text(max_size=8), max_size=6).map("".join)


@given(TEXT, TEXT, TEXT)
def test_no_name_or_comment_breaks_the_list_or_forges_a_job(first, comment, second):
    listing = JobListing()
    seal = listing.time_format.removesuffix("%s")
    output = RECORD.format(name=first, seal=seal)[:-1] + f"   Comment={comment}\n\n"
    output += RECORD.replace("=7", "=8").replace("IDX:0", "IDX:1").format(name=second, seal=seal)
    jobs = listing.parse(output.encode())
    assert [job.gres for job in jobs] == [{"n1": {0}}, {"n1": {1}}]
    for job, number in zip(jobs, "78", strict=True):
        assert job.id == number or job.id.startswith("unnamed-")
        assert (job.user, job.account, job.qos, job.started, job.wants) == ("ann", "vision", "warm", 160, 0)


async def test_a_suspended_job_is_a_standby_and_is_not_ended():
    listing, slurm = JobListing(), AsyncMock()
    output = RECORD.format(name="x", seal=listing.time_format.removesuffix("%s")).replace("RUNNING", "SUSPENDED")
    slurm.gpu_jobs.return_value = jobs = listing.parse(output.encode())
    poller = JobPoller(slurm, 1, JobOptions())
    assert poller._summarize(jobs, {})[0]["n1"][0].job.standby
    assert "suspended" in await poller.end(Job("7", started=160))
    slurm.cancel.assert_not_called()


@pytest.mark.parametrize("case", ["hidden", "only ours show", "without GPUs", "just ended"])
async def test_allocated_nodes_with_no_job_to_show_make_the_list_unreadable(case):
    slurm, observer, node = AsyncMock(), Mock(), SlurmNode("n2", frozenset({"MIXED"}), gres="gpu:4")
    slurm.gpu_jobs.side_effect = [listed() if case == "only ours show" else [], asyncio.CancelledError]
    slurm.jobs.return_value = [Mock()] if case == "without GPUs" else []
    slurm.read.return_value = {"n2": replace(node, state=frozenset({"IDLE"})) if case == "just ended" else node}
    poller = JobPoller(slurm, 0, JobOptions())
    poller.note_nodes([node])
    with pytest.raises(asyncio.CancelledError):
        await poller.watch(observer)
    hidden = case in ("hidden", "only ours show")
    assert (observer.jobs_failed.called, observer.allocations.called) == (hidden, not hidden)
