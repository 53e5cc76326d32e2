"""What the prolog adds to a job on a healthy node: `python -m benchmarks.prolog`.

The real agent runs, and its controller reads a real slurmctld. The hook is launched as slurmd launches it: directly,
with a small environment. Afterwards an Xid must make the same hook refuse a job.
"""

import argparse
import shutil
import tempfile
from pathlib import Path

from benchmarks.launching import medians, run_once
from benchmarks.secured import Secured, quietly, reporting_agent
from benchmarks.table import Row, show
from tests.clusters.slurm import Slurm
from tests.end_to_end.running import ROOT, on_slurm

TARGET = 3
PROLOG = ROOT / "slurm/prolog"


def run(folder, slurm, rounds):
    empty = folder / "empty"
    empty.write_text("#!/bin/sh\n")
    empty.chmod(0o755)
    with Secured(folder / "guard") as guard:
        guard.start(mode="enforce", schedulers=[on_slurm(slurm)])
        with reporting_agent(folder, guard, node="n1") as agent:
            environment = {
                "HEALTHGUARD_STATE": str(agent.state),
                "HEALTHGUARD_HOOK_LOG": str(folder / "hook.log"),
                "HEALTHGUARD_SCONTROL": shutil.which("scontrol"),
                "SLURM_CONF": str(slurm.conf),
                "SLURMD_NODENAME": "n1",
                "SLURM_JOB_ID": "1",
            }
            ours, baseline = medians([([PROLOG], 0), ([empty], 0)], rounds, environment)
            agent.xid(79, pci="0000:18:00")
            agent.wait(lambda: run_once([PROLOG], environment)[0] == 1, "the prolog to refuse a job")
    return Row("Prolog on a healthy node", ours, baseline, f"at most {TARGET}x", ours <= TARGET * baseline, "ms")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2000)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, quietly(), Slurm(Path(folder) / "slurm") as slurm:
        row = run(Path(folder), slurm, rounds)
    show([row])


if __name__ == "__main__":
    main()
