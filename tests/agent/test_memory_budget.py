"""What the agent and its NVML child go without."""

import subprocess
import sys
from ctypes.util import find_library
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
from healthguard.memory_budget import block_ssl, block_unused_modules
block_unused_modules()
block_ssl()
import sys, healthguard.agent.service
print("dataclasses" in sys.modules)
from healthguard.adapters.sources import kernel_log_file, pod_resources_grpc
from healthguard.vendors.amd import probe
from healthguard.vendors.nvidia import kernel
from healthguard.vendors.nvidia.nvml import probe
"""
    assert printed(script) == ["False"]


def test_a_deferred_function_loads_its_module_when_called():
    script = """
from healthguard.memory_budget import defer_ctypes_util
defer_ctypes_util()
import sys
from ctypes.util import find_library
print("subprocess" in sys.modules, find_library("c"), find_library("c"), "subprocess" in sys.modules)
"""
    assert printed(script) == ["False", find_library("c"), find_library("c"), "True"]
