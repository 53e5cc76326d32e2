"""Today's agent goes on where a release's agent stopped: with two unsent events, two finished tasks and a shut gate."""

import json
import shutil
import socket

import pytest

from tests.clusters.processes import wait_for
from tests.released import story
from tests.released.product import PATIENCE, read_json
from tests.standins.nvml import FakeNvml
from tests.standins.service import Answer, Service


class Controller(Service):
    """Answers each report with the same directive."""

    PATH = ""

    def __init__(self, directive):
        self.directive, self.reports = directive, []
        super().__init__()

    def accept(self, request):
        self.reports.append(json.loads(request.body))
        return Answer(200, json.dumps(self.directive).encode(), {"Content-Type": "application/json"})

    def events(self):
        return [event for report in self.reports for event in report.get("events", ())]


@pytest.fixture
def controller(release):
    with Controller(read_json(release / "agent/gate/directive.json")["directive"]) as controller:
        yield controller


def start_agent(product, controller):
    folder = product.folder
    shutil.copy(product.release / "kern.log", folder)
    # The copy of the log is the same file, but for its inode.
    spool = read_json(folder / "agent/spool.json")
    spool["place"]["cursors"][0]["inode"] = (folder / "kern.log").stat().st_ino
    (folder / "agent/spool.json").write_text(json.dumps(spool))
    (folder / "boot_id").write_text(spool["boot_id"])
    (folder / "agent.yaml").write_text(story.agent_config(controller.url))
    return product.spawn(
        "agent", "--config", "agent.yaml", "--controller", controller.url, **FakeNvml(folder / "n3", 1).env
    )


def test_it_sends_only_what_was_unsent_and_reads_on_from_its_cursor(product, release, controller):
    spool = read_json(release / "agent/spool.json")
    unsent = spool["sealed"] + spool["waiting"]
    start_agent(product, controller)
    story.log_xid(product.folder, 13)
    wait_for(lambda: any(event["code"] == 13 for event in controller.events()), "the new event", PATIENCE)
    *old, new = controller.events()
    assert len(unsent) == 2 and len(old) == 2
    assert [{key: today.get(key) for key in event} for today, event in zip(old, unsent, strict=True)] == unsent
    assert new["id"] == f"{spool['place']['stems'][0]}:{(product.folder / 'kern.log').stat().st_size}"


def test_it_repeats_the_outcome_of_an_old_task_and_does_not_run_it_again(product, release, controller):
    task = read_json(release / "agent/tasks.json")[0]
    controller.directive["task"] = {key: task[key] for key in ("id", "purpose", "name", "boot_id")}
    start_agent(product, controller)
    outcomes = wait_for(lambda: [one["outcome"] for one in controller.reports if "outcome" in one], "it", PATIENCE)
    assert outcomes[0].items() >= task["outcome"].items()
    assert not (product.folder / "runs").exists()


def test_the_gate_stays_shut_for_the_same_fault_while_the_controller_is_away(product, release, controller, monkeypatch):
    """Under another key in `seen`, an old fault would count as new, and drain a node that a person has resumed."""
    before, state = read_json(release / "agent/gate/directive.json"), product.folder / "agent"
    controller.fail(503)
    start_agent(product, controller)
    wait_for((state / "gate/closed").exists, "the gate to shut", PATIENCE)
    story.log_xid(product.folder, 79)
    size = (product.folder / "kern.log").stat().st_size
    wait_for(lambda: read_json(state / "spool.json")["place"]["cursors"][0]["offset"] == size, "the line", PATIENCE)

    # This is what the prolog asks. The socket's full path may be too long.
    monkeypatch.chdir(state / "gate")
    with socket.socket(socket.AF_UNIX) as hook, hook.makefile() as answers:
        hook.connect("socket")
        hook.sendall(b'{"ask": "verdict"}\n')
        (cause,) = json.loads(answers.readline())["local"]
    assert [[cause["finding"]["rule"], cause["finding"]["opened"]]] == before["drained"] and cause["shown"]
    after = read_json(state / "gate/directive.json")
    assert [one["opened"] for one in after["seen"].values() if one["event"]["code"] == 79] == [before["drained"][0][1]]
