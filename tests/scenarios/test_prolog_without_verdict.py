"""When the agent gives no verdict, the prolog goes by our note in Slurm, whichever release the agent is from."""

import subprocess

import pytest

from tests.end_to_end.running import ROOT

NOTE = '{"healthguard":{"mark":{"findings":[{"rule":"fatal-xid","opened":100}]}}}'
NODE = f"NodeName=n1\n   State=MIXED\n   BootTime=200\n   Extra={NOTE}"


@pytest.mark.parametrize(
    ("said", "status", "refused"),
    [
        ("the agent is dead or frozen: no such file", 69, True),
        ("letting jobs through: the agent is dead or frozen: no such file", 0, True),
        ("letting jobs through: the agent gave no answer", 0, True),
        ("", 124, True),
        ("letting jobs through: the mode, the policy, the limit or a person keeps this node in", 0, False),
    ],
)
def test_a_gate_that_was_closed_before_the_boot_does_not_skip_the_check(tmp_path, said, status, refused):
    (gate := tmp_path / "gate").mkdir(mode=0o700)
    (gate / "closed").touch()
    (gate / "python").write_text(f"{tmp_path}/python\n")
    (gate / "python").chmod(0o600)
    (tmp_path / "python").write_text(f"#!/bin/sh\necho '{said}'; exit {status}\n")
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\necho \"$@\" >>{tmp_path}/calls; echo '{NODE}'\n")
    for name in ("python", "scontrol", "calls"):
        (tmp_path / name).touch()
        (tmp_path / name).chmod(0o755)
    env = {
        "HEALTHGUARD_STATE": str(tmp_path),
        "HEALTHGUARD_SCONTROL": f"{tmp_path}/scontrol",
        "HEALTHGUARD_HOOK_LOG": f"{tmp_path}/log",
        "SLURMD_NODENAME": "n1",
    }
    assert subprocess.run(["/bin/sh", ROOT / "slurm/prolog"], env=env, timeout=60).returncode == refused
    assert ("State=DRAIN" in (tmp_path / "calls").read_text()) == refused
    assert "ended with status" not in (tmp_path / "log").read_text()
