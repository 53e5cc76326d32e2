"""A node's token against a real Slurm and the real controller."""

import json

import pytest

from healthguard.controller.http.access.tokens import Role
from tests.access.support import SECRET, TOKENS
from tests.end_to_end.conftest import guard  # noqa: F401
from tests.end_to_end.running import on_slurm

pytestmark = pytest.mark.servers


def test_naming_the_next_job_id_with_a_bad_metric_drains_no_other_node(guard, slurm):  # noqa: F811
    (guard.folder / "secret").write_text(SECRET)
    guard.write_rules(
        {"name": "slow", "scope": "job", "when": "step_time > 10", "severity": "page", "action": "cordon"}
    )
    guard.start(schedulers=[on_slurm(slurm)], secret_file="secret", synced=False)
    job = slurm.sbatch("sleep 600", "--hold", "-N2", nodelist="n2,n3")

    def report(node, step_time, **more):
        """Returns the jobs on the node's first GPU."""
        gpus = [{"index": index, "signals": {"util": 1}} | (more if index == 0 else {}) for index in range(4)]
        body = {"node": node, "gpus": gpus, "job_signals": {job: {"step_time": step_time}}}
        assert guard.request("POST", "/v1/reports", body, TOKENS.issue(Role.NODE, node))[0] == 200
        shown = guard.request("GET", f"/v1/nodes/{node}", token=TOKENS.issue(Role.VIEWER, "ann"))[1]
        return json.loads(shown)["gpus"][0].get("jobs")

    def drained():
        return {name for name, node in slurm.nodes().items() if node.drained}

    guard.wait(lambda: report("n1", 99, jobs=[{"id": job}]) and drained() == {"n1"}, "the node's own drain")
    slurm.scontrol("release", job)
    guard.wait(lambda: all([report("n2", 1), report("n3", 1)]), "the real job")
    guard.wait(lambda: not drained(), "the end of the false finding")
    report("n1", 99, jobs=[{"id": job}])
    assert "node=n2" not in guard.log() and "node=n3" not in guard.log()
    guard.wait(lambda: report("n2", 99) and drained() == {"n2", "n3"}, "the job's own metric to act")
