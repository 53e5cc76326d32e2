"""What the real agent tells the real controller about its driver, its log and the devices that it leaves alone."""

from tests.end_to_end.test_agent import agent, findings, node, nvml  # noqa: F401
from tests.standins.nvml import Error


def test_an_ignored_gpu_a_missed_log_and_a_driver_that_fails_and_recovers(guard, agent, nvml):  # noqa: F811
    guard.start()
    nvml.set(0, ecc_uncorrectable=3)
    agent.xid(79, pci=nvml.pci(0))
    agent.xid(31, pci=nvml.pci(1))
    agent.start("--ignore-gpu", nvml.pci(0), interval="100ms")
    agent.wait(lambda: findings(guard, "application-xid") and len(node(guard)["gpus"]) == 2, "the log and the GPUs")
    assert [gpu["signals"].get("ignored") for gpu in node(guard)["gpus"]] == [1, None]
    assert [finding["rule"] for finding in node(guard)["findings"]] == ["application-xid"]

    agent.kernel_log.write_text("")
    [finding] = agent.wait(lambda: findings(guard, "kernel-log-missed"), "the gap in the log")
    assert "truncated" in finding["summary"]
    assert agent.log().count("faults may have been missed") == 1

    nvml.system(error=Error.VERSION_MISMATCH)
    [finding] = agent.wait(lambda: findings(guard, "driver-failed"), "the failed driver")
    assert (finding["action"], "version mismatch" in finding["summary"]) == ("cordon", True)
    nvml.recover()
    agent.wait(lambda: node(guard)["signals"]["driver_failed"] == 0, "the driver to work")
