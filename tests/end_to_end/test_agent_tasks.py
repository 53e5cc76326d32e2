"""The real agent's repair steps and active checks, ordered by a stand-in controller."""

import json
import os
import signal

import pytest

from tests.agent.test_checks import running
from tests.clusters.processes import wait_for
from tests.end_to_end.agent import Agent
from tests.standins.nvml import FakeNvml
from tests.standins.service import Answer, Service
from tests.vendors.test_dcgmi import version_4


class Orders(Service):
    directive = b"{}"

    def accept(self, request):
        return Answer(202, self.directive)


class Rig:
    def __init__(self, agent, orders, nvml):
        self.agent, self.orders, self.nvml = agent, orders, nvml

    def order(self, task_id, name, purpose="repair", mode="enforce", **more):
        task = {"id": task_id, "purpose": purpose, "name": name, "boot_id": self.agent.boot_id} | more
        self.orders.directive = json.dumps({"mode": mode, "task": task}).encode()

    def withdraw(self):
        self.orders.directive = b'{"mode": "enforce"}'

    def reports(self, count=3):
        """The next few. All but the first were made after a reply with the present directive."""
        seen = len(self.orders.requests)
        self.agent.wait(lambda: len(self.orders.requests) >= seen + count, "more reports")
        return [json.loads(request.body) for request in self.orders.requests[seen:]]

    def outcome(self, task_id):
        def found():
            outcomes = (json.loads(request.body).get("outcome") for request in self.orders.requests[::-1])
            return next((one for one in outcomes if one and one["id"] == task_id), None)

        outcome = self.agent.wait(found, f"the outcome of {task_id}")
        return outcome["ok"], outcome.get("note", "")

    def hold(self, task_id, name, purpose="repair", **more):
        """Starts a step that runs until `script` lets it end. Returns its process id."""
        before = len(self.agent.runs())
        self.agent.script(name, hold=True)
        self.order(task_id, name, purpose, **more)
        self.agent.wait(lambda: len(self.agent.runs()) > before, "the step to start")
        pid = int((self.agent.folder / f"steps/{name}.pid").read_text())
        self.agent.wait(lambda: f"[{pid}," in (self.agent.state / "tasks.json").read_text(), "its process's entry")
        return pid


@pytest.fixture
def rig(tmp_path):
    nvml = FakeNvml(tmp_path / "nvml")
    with Orders() as orders, Agent(tmp_path / "agent", orders.url, env=nvml.env) as agent:
        says = ["sh", "-c", 'echo "$HEALTHGUARD_GPU $HEALTHGUARD_PCI $HEALTHGUARD_INDEX"']
        agent.config |= {
            "interval": "50ms",
            "repairs": [
                agent.step("reset", "{gpu}", "{pci}.0", "-i={index}"),
                agent.step("reboot"),
                agent.step("site"),
                {"name": "says", "command": says},
            ],
            "verify": [agent.step("dcgm", format="dcgmi"), agent.step("nccl"), agent.step("slow", timeout="300ms")],
        }
        yield Rig(agent, orders, nvml)


def test_only_what_is_listed_runs_and_only_when_enforcing_in_its_own_boot(rig):
    agent = rig.agent.start()
    assert rig.reports(1)[0]["offers"] == {
        "repairs": ["reset", "reboot", "site", "says"],
        "checks": ["dcgm", "nccl", "slow"],
    }
    for more in ({"mode": "notify"}, {"mode": "observe"}, {"boot_id": "earlier"}):
        rig.order("a", "site", **more)
        assert not any("outcome" in report for report in rig.reports())
    for task_id, name, more, cause in [
        ("b", "nccl", {}, "not listed under 'repairs'"),
        ("c", "site", {"purpose": "check"}, "not listed under 'verify'"),
        ("d", "site", {"boot_id": None}, "names no boot"),
        ("e", "reset", {"gpus": ["--all"]}, "has read no GPU '--all'"),
        ("f", "reset", {}, "none to run it for"),
    ]:
        rig.order(task_id, name, **more)
        ok, note = rig.outcome(task_id)
        assert (ok, cause in note) == (False, True)
    assert agent.runs() == []
    rig.order("g", "says", gpus=["not from here", rig.nvml.pci(1)])
    assert rig.outcome("g") == (True, f"{rig.nvml.uuid(1)} {rig.nvml.pci(1)} 1")
    rig.withdraw()
    assert "outcome" not in rig.reports()[-1]


def test_a_reset_needs_an_idle_gpu_has_the_driver_to_itself_and_runs_once(rig):
    agent, nvml = rig.agent, rig.nvml
    nvml.set(1, processes={5000000: 2**30})  # Above any real pid, so it has no name.
    agent.start(kernel_log=str(agent.folder))  # With no log to read, it holds NVML open for its Xids.
    agent.wait(lambda: nvml.watching, "NVML to be held")
    both = [nvml.uuid(0), nvml.pci(1)]
    rig.order("a", "reset", gpus=both)
    assert rig.outcome("a") == (False, f"not run: {nvml.uuid(1)} still has processes: 5000000")
    nvml.set(1, processes={})
    rig.hold("b", "reset", gpus=both)
    inits = nvml.inits
    assert rig.reports(4)[-1].keys().isdisjoint({"gpus", "signals", "outcome"})
    assert (nvml.held, nvml.inits) == (False, inits)
    agent.script("reset")
    assert rig.outcome("b") == (True, "")
    agent.wait(lambda: nvml.watching, "the readings to go on")
    agent.restart()
    assert rig.reports()[-1]["outcome"] == {"id": "b", "ok": True}
    assert agent.runs() == [f"reset {nvml.uuid(gpu)} {nvml.pci(gpu)}.0 -i={gpu}" for gpu in (0, 1)]


def test_checks_fail_with_their_cause_and_only_a_check_is_stopped(rig):
    agent = rig.agent.start()
    agent.script("dcgm", 226, version_4("Fail"))
    rig.order("a", "dcgm", "check")
    assert rig.outcome("a") == (False, "memory failed on GPU 1: DBE found")
    agent.script("nccl", 3, "noise\n" * 10**5 + "Out of bounds values : 7 FAILED\n")
    rig.order("b", "nccl", "check")
    assert rig.outcome("b") == (False, "exit code 3: noise noise Out of bounds values : 7 FAILED")
    agent.script("slow", hold=True)
    rig.order("c", "slow", "check")
    assert rig.outcome("c")[1].startswith("timed out after")
    check = rig.hold("d", "nccl", "check")
    rig.withdraw()
    agent.wait(lambda: not running(check), "the check to be stopped")
    rig.order("d", "nccl", "check")
    assert "outcome" not in rig.reports()[-1]
    repair = rig.hold("e", "site")
    rig.order("f", "reboot")
    rig.reports()
    assert (running(repair), agent.runs()[-1]) == (True, "site")
    agent.script("site")
    assert rig.outcome("f") == (True, "")
    assert agent.runs().count("nccl") == 2


def test_a_crash_repeats_nothing_and_going_down_is_no_failure(rig):
    agent = rig.agent.start()
    repair = rig.hold("a", "site")
    agent.process.popen.kill()
    agent.restart()
    assert ("outcome" in rig.reports()[-1], running(repair)) == (False, True)
    agent.script("site")
    assert rig.outcome("a") == (False, "interrupted by a restart of the agent")
    for task_id, name in (("b", "reboot"), ("c", "site")):
        os.killpg(rig.hold(task_id, name), signal.SIGTERM)
        assert agent.stop() == 0
        if name == "site":
            agent.reboot()
        agent.start()
        assert not any("outcome" in report for report in rig.reports())
    assert agent.runs() == ["site", "reboot", "site"]


def made_folder(path):
    try:
        path.mkdir()
    except FileExistsError:
        return False
    return True


def test_nothing_runs_without_a_sound_record_of_it(rig):
    agent = rig.agent
    agent.state.mkdir(mode=0o700)
    (agent.state / "tasks.json").write_text("[{")
    agent.start()
    rig.order("a", "reboot")
    assert "was damaged" in rig.outcome("a")[1]
    wait_for(lambda: made_folder(agent.state / "tasks.new"), "the agent to finish writing its record")
    rig.order("b", "reboot")
    assert rig.outcome("b")[1].startswith("not run: cannot write")
    assert agent.runs() == []
    (agent.state / "tasks.new").rmdir()
    agent.stop()
    rig.order("c", "reboot")
    agent.start(interval="1h")
    assert rig.outcome("c") == (True, "")
