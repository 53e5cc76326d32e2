"""Which jobs are servers, and how long `stranded-allocation` waits for them across a restart."""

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
    ],
)
def test_a_job_is_a_server_by_its_owner_and_name(job, expected):
    assert is_server(job) is expected
