"""What the agent and its NVML child go without."""

import subprocess
import sys
from pathlib import Path

from tests.end_to_end.agent import Agent
from tests.standins.webhook import Webhook


def printed(script):
    return subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout.split()


def test_an_agent_without_tls_loads_no_openssl(tmp_path):
    controller = Webhook()
    try:
        with Agent(tmp_path, controller.url, kmsg=True) as agent:
            agent.start()
            assert "libcrypto" not in Path(f"/proc/{agent.process.popen.pid}/maps").read_text()
    finally:
        controller.close()


def test_what_the_agent_imports_late_needs_nothing_that_it_goes_without():
    script = """
from healthguard.agent.__main__ import UNUSED, go_without
go_without(*UNUSED, "ssl")
import sys, healthguard.agent.service
print("dataclasses" in sys.modules)
from healthguard.adapters.sources import kernel_follow_file, pod_resources_grpc
from healthguard.vendors.amd import probe
from healthguard.vendors.nvidia import kernel
from healthguard.vendors.nvidia.nvml import probe
"""
    assert printed(script) == ["False"]


def test_a_deferred_function_loads_its_module_when_called():
    script = """
from healthguard.lean import defer
defer("colorsys", "rgb_to_hsv")
import sys
from colorsys import rgb_to_hsv
print(hasattr(sys.modules["colorsys"], "hsv_to_rgb"), rgb_to_hsv(1, 1, 1)[2], rgb_to_hsv(0, 0, 0)[2])
print(hasattr(sys.modules["colorsys"], "hsv_to_rgb"))
"""
    assert printed(script) == ["False", "1", "0", "True"]
