"""Runs the `capped_*.py` files, each in a process with little memory and CPU time: no refusal may need much."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

MEMORY = 2**30
CPU_SECONDS = 90
_CAPPED = f"""
import resource, sys, pytest
resource.setrlimit(resource.RLIMIT_AS, ({MEMORY}, {MEMORY}))
resource.setrlimit(resource.RLIMIT_CPU, ({CPU_SECONDS}, {CPU_SECONDS}))
sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", "--timeout=0", "--durations=4", *sys.argv[1:]]))
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize("name", ["capped_reports.py", "capped_files.py"])
def test_each_limit_takes_what_fits_and_refuses_the_rest(name, tmp_path):
    command = [sys.executable, "-c", _CAPPED, f"--basetemp={tmp_path}/inner", str(Path(__file__).with_name(name))]
    # Each thread would reserve address space that it never uses.
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1", "MALLOC_ARENA_MAX": "1"}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    print(done.stdout[-6000:], done.stderr[-2000:])
    assert done.returncode == 0
