"""Which jobs are servers, and how long `stranded-allocation` waits for them across a restart."""

from dataclasses import replace

import pytest

from healthguard.model.report import Job
from healthguard.model.timing import TimingOptions
from healthguard.model.workloads import is_server
from tests.core.world import HOUR, World
from tests.rules.rig import builtin

STEP = 1200


@pytest.mark.parametrize(
    ("job", "expected"),
    [
        (Job("4711"), False),
        (Job("slurm-2:12_3@gpu7"), False),
        (Job("4711", name="ollama"), None),
        (Job("ml/batch-inference", workload="batch"), False),
        (Job("serving/jupyter-ada"), False),
        (Job("ml/code-server-7d9c6b5f4d-x2k8p"), False),
        (Job("ml/ada-notebook", workload="server"), False),
        (Job("ml/notebook-search-predictor-0"), None),
        (Job("ml/ranker-7d9c6b5f4d-x2k8p"), True),
        (Job("ml/vLLM-0"), True),
        (Job("77", workload="server"), True),
        (Job("ml/nightly-28456789-x2k8p"), None),
        (Job("ml/reserved-animation"), None),
        (Job("ml/trainer-0"), False),
        (Job("ml/training-api-7d9c6b5f4d-x2k8p"), True),
        (Job("ml/constraint-solver"), None),
    ],
)
def test_a_job_is_a_server_by_its_owner_and_name(job, expected):
    assert is_server(job) is expected


def run(world, hours, job, util=0):
    for _ in range(round(hours * HOUR / STEP)):
        world.now += STEP
        world.report("gpu1", signals={"util": util, "memory_used": 6e10}, jobs=[job])
        world.settle()
    return world.rules("gpu1")


def test_a_restart_neither_shortens_a_servers_wait_nor_keeps_its_ticket_open_after_a_request():
    world = World(policy=builtin())
    world.options = replace(world.options, timing=TimingOptions(interval=STEP, stale_after=HOUR, boot_grace=0))
    world.restart()
    server = Job("ml/chat", workload="server", started=world.now - 99 * HOUR)
    run(world, 1, server, util=0.5)
    world.restart()
    assert not run(world, 22, server)
    assert list(run(world, 2, server)) == ["stranded-allocation"]
    world.restart()
    assert list(run(world, 1, server)) == ["stranded-allocation"]
    run(world, 1 / 3, server, util=0.002)
    assert not run(world, 2 / 3, server)
