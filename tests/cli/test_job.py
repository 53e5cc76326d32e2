import json
from urllib.parse import unquote

import msgspec
import pytest

from healthguard.controller.http.access.tokens import Role
from healthguard.core.options import RACK_LABEL, SWITCH_LABELS
from healthguard.features.job.query import job_view
from healthguard.model.report import Event, Gpu, Job, Port, Report
from healthguard.model.signals import Scope
from healthguard.terminal.client import ask
from tests.cli.test_status import controller, token  # noqa: F401
from tests.core.cluster import Cluster
from tests.core.world import FATAL, HOUR, RULES, World, names

BUSY = {"util": 1, "sm_active": 0.8, "sm_clock": 1980, "temperature": 60}
JOB = "vision/train"


@pytest.fixture
def world(monkeypatch):
    world = World(Cluster("k8s", names(2)))
    world.cluster.edit("gpu1", labels={RACK_LABEL: "r7", SWITCH_LABELS[0]: "leaf3"})

    def answer(_controller, _token, path, posted, ca_file):
        name = unquote(path.removeprefix("/v1/jobs/"))
        return msgspec.json.encode(job_view(world.core.queries, name, world.now))

    monkeypatch.setattr("healthguard.terminal.client.ask", answer)
    return world


def run(world, nodes=2, odd=None, usual=BUSY, up=1, events=(), job_id=JOB):
    """`odd` changes GPU 3 of the last node, and `up` and `events` are that node's too."""
    for node in names(nodes):
        last = node == f"gpu{nodes}"
        pod = f"{job_id}-{node}"
        job = Job(job_id, "vision", "ada\x1b[2J", pod=pod, started=1_800_000_000 - 2 * HOUR)
        values = [usual | (odd or {}) if last and index == 3 else usual for index in range(8)]
        gpus = [
            Gpu(f"GPU-{node}-{index}", index, model="NVIDIA H100", signals=one, jobs=[job], nic=f"mlx5_{index}")
            for index, one in enumerate(values)
        ]
        ports = [Port("mlx5_0/1", {"up": up if last else 1, "speed": 400})]
        world.core.apply(Report(node, gpus=gpus, ports=ports, events=list(events) if last else []), world.now)
    world.wait(10)


def test_a_healthy_job(cli, world):
    run(world, odd={"sm_clock": 1900, "sm_active": 0.7})
    out = cli("job", JOB).out
    for words in ("team vision", "running for 2h", "16 GPUs on 2 nodes", "r7", "leaf3", "1980 MHz", "mlx5_0/1"):
        assert words in out
    assert "No GPU, rank or port stands out." in out
    assert "\x1b" not in out


@pytest.mark.parametrize(
    ("odd", "words"),
    [
        (
            {"sm_clock": 1100, "throttle_thermal": 1},
            "clock 1100 MHz against the job's median of 1980 MHz, throttled by heat",
        ),
        ({"sm_active": 0.2}, "SM activity 20% against the job's median of 80%, with no throttle reason"),
    ],
)
def test_the_slowest_gpu_is_named(cli, world, odd, words):
    run(world, odd=odd)
    assert f"Slowest GPU: gpu2 GPU 3: {words}" in cli("job", JOB).out
    assert [(one["kind"], one["subject"]) for one in cli("job", JOB, "--json").json["outliers"]] == [
        ("slow_gpu", "GPU-gpu2-3")
    ]


def test_an_idle_job_has_no_slowest_and_a_silent_one_is_not_compared(cli, world):
    run(world, usual=BUSY | {"util": 0, "sm_active": 0}, odd={"sm_clock": 345})
    assert cli("job", JOB, "--json").json["outliers"] == []
    world.wait(HOUR, step=600)
    assert "were not compared" in cli("job", JOB).out


def test_erring_parts_the_slowest_rank_and_mfu(cli, world):
    run(world)
    run(world, up=0, events=[Event(code=FATAL, index=5)])
    fleet = world.core._engine.fleet
    fleet.jobs[JOB].ranks = {"collective_latency": {"11": 0.9, "0": 0.11, "1": 0.1}}
    own = {"parameters": 1e9, "tokens_per_second": 989e3}
    fleet.tables[Scope.JOB].queue([fleet.jobs[JOB].row], [own], world.now, "test")
    out = cli("job", JOB).out
    for words in ("Erring GPU: gpu2 GPU 5: Xid 79", "Erring port: gpu2 port mlx5_0/1: down", "Slowest rank: rank 11:"):
        assert words in out
    assert "Finding fatal (page): gpu2 GPU 5" in out
    assert "tokens_per_second 989000" in out
    assert "MFU 37.5%" in out


def test_thousands_of_gpus_are_a_summary(cli, world):
    run(world, nodes=256, odd={"sm_clock": 900})
    out = cli("job", JOB).out
    assert len(out.splitlines()) < 25
    for words in ("2048 GPUs on 256 nodes", "Slowest GPU: gpu256 GPU 3", "mlx5_3", "255 nodes not listed"):
        assert words in out


def test_a_job_is_found_by_a_pod_and_a_slip_gets_a_hint(cli, world):
    run(world)
    for name in ("vision/train-gpu2", "train-gpu2", "train"):
        assert cli("job", name, "--json").json["id"] == JOB
    result = cli("job", "vision/trian")
    assert (result.code, result.out) == (1, "")
    assert f"did you mean {JOB}?" in result.err
    run(world, nodes=1, job_id="speech/train")
    assert "fits 2 jobs: speech/train, vision/train" in cli("job", "train").err


def test_through_a_real_controller(cli, write, controller, tmp_path):  # noqa: F811
    report = {"node": "gpu1", "gpus": [{"index": 0, "signals": BUSY, "jobs": [{"id": JOB}]}]}
    ask(controller, tmp_path / write("node", token(Role.NODE)), "/v1/reports", json.dumps(report).encode())
    viewer = "--controller", controller, "--token-file", write("viewer", token(Role.VIEWER))
    assert cli("job", JOB, *viewer, "--json").json["nodes"][0]["node"] == "gpu1"
    assert json.loads(ask(controller, tmp_path / "viewer", f"/v1/jobs/{JOB}"))["id"] == JOB
    assert "404: no job that holds a GPU is called '9'" in cli("job", "9", *viewer).err
    assert "403" in cli("job", JOB, "--controller", controller, "--token-file", "node").err


def test_a_job_known_only_from_a_restored_finding_keeps_its_team_and_is_not_called_fine(cli, world):
    world.reload(f"{RULES}\n  - {{name: busy-job, scope: job, when: all(util > 0.9), severity: ticket}}")
    run(world)
    world.wait(HOUR / 4)
    run(world)
    world.restart()
    out = cli("job", JOB).out
    for words in ("team vision", "No GPU is known to be held by it", "Finding busy-job"):
        assert words in out
    assert "stands out" not in out
    run(world)
    assert "16 GPUs on 2 nodes" in cli("job", JOB).out
