"""Order, failures and settings, over a transport or an scontrol that the test controls."""

import asyncio
import os

import pytest
from msgspec.structs import replace
from pydantic import ValidationError

from healthguard.adapters.schedulers.slurm.nodes import SlurmError, SlurmNode
from healthguard.adapters.schedulers.slurm.scheduler import SlurmScheduler
from healthguard.adapters.schedulers.slurm.scontrol import Scontrol
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from tests.schedulers.slurm.support import cordon, release, until, watching


class Memory:
    """Takes drains only. A poll samples the nodes at once, and answers when `answering` is set."""

    def __init__(self, *names):
        self.nodes = {name: SlurmNode(name, frozenset({"IDLE"})) for name in names}
        self.refused = set()
        self.written = []
        self.polls = 0
        self.answering = asyncio.Event()
        self.answering.set()

    async def read(self, names=None):
        nodes = {name: node for name, node in self.nodes.items() if names is None or name in names}
        if names is None:
            self.polls += 1
            await self.answering.wait()
        return nodes

    async def write(self, updates):
        self.written.append(updates)
        for name in updates.keys() - self.refused:
            drained = frozenset({"IDLE", updates[name].state})
            self.nodes[name] = SlurmNode(name, drained, reason=updates[name].reason, extra=updates[name].extra)
        return dict.fromkeys(updates, "Invalid user id") if self.refused else {}

    async def close(self):
        pass

    async def polled(self, times=2):
        target = self.polls + times
        await until(lambda: self.polls >= target)


async def test_only_differences_are_told_and_watching_writes_nothing():
    slurm = Memory("n1", "n2")
    async with watching(SlurmScheduler(slurm, 0.001)) as heard:
        await slurm.polled()
        assert heard.calls == [("synced", ["n1", "n2"])]
        slurm.nodes["n3"] = replace(slurm.nodes.pop("n2"), name="n3")
        await slurm.polled()
    assert heard.calls[1:] == [("removed", "n2"), ("changed", heard.views["n3"])]
    assert slurm.written == []


async def test_a_poll_from_before_a_write_is_not_told_after_it():
    slurm = Memory("n1")
    scheduler = SlurmScheduler(slurm, 0.001)
    async with watching(scheduler) as heard:
        slurm.answering.clear()
        await slurm.polled(1)
        assert await scheduler.apply([cordon()]) == {}
        assert heard.views["n1"].action is Action.CORDON
        slurm.answering.set()
        await slurm.polled()
        assert [view.action for view in heard.of("changed")] == [Action.CORDON]

        slurm.nodes["n1"] = replace(slurm.nodes["n1"], state=frozenset({"IDLE"}))
        await slurm.polled()
        assert heard.views["n1"].action is Action.NONE


async def test_the_read_back_decides_who_failed():
    slurm = Memory("n1", "n2")
    slurm.refused = {"n2"}
    failures = await SlurmScheduler(slurm, 1).apply([cordon("n1"), cordon("n2"), cordon("n3")])
    assert failures == {"n2": "Invalid user id", "n3": "Slurm has no such node"}


async def test_a_node_that_matches_is_not_written():
    slurm = Memory("n1", "n2")
    scheduler = SlurmScheduler(slurm, 1)
    for _ in range(2):
        assert await scheduler.apply([cordon("n1"), release("n2")]) == {}
    assert [list(updates) for updates in slurm.written] == [["n1"]]


async def test_an_unreadable_node_keeps_its_view_and_is_not_written():
    slurm = Memory("n1")
    scheduler = SlurmScheduler(slurm, 0.001)
    async with watching(scheduler) as heard:
        await scheduler.apply([cordon()])
        slurm.nodes["n1"] = SlurmNode("n1")
        await slurm.polled()
        assert await scheduler.apply([release()]) == {"n1": "its state cannot be read"}
    assert heard.views["n1"].action is Action.CORDON
    assert len(slurm.written) == 1


@pytest.fixture
def hanging(tmp_path):
    program = tmp_path / "scontrol"
    program.write_text('#!/bin/sh\necho $$ > "$0.pid"\nexec sleep 600\n')
    program.chmod(0o755)
    return program


def assert_gone(program):
    with pytest.raises(ProcessLookupError):
        os.kill(int(program.with_suffix(".pid").read_text()), 0)


async def test_a_hung_scontrol_is_killed(hanging):
    with pytest.raises(SlurmError, match="no answer within 1s"):
        await Scontrol(str(hanging), None, 1).read()
    assert_gone(hanging)


async def test_a_cancelled_call_leaves_no_process(hanging):
    task = asyncio.create_task(Scontrol(str(hanging), None, 600).read())
    pid = hanging.with_suffix(".pid")
    await until(lambda: pid.exists() and pid.read_text())
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_gone(hanging)


def test_a_missing_scontrol_or_conf_is_the_users_to_fix(tmp_path, hanging):
    with pytest.raises(UserError, match="cannot find the program"):
        SlurmSettings(type="slurm", scontrol=str(tmp_path / "absent")).build(10)
    with pytest.raises(UserError, match=r"absent\.conf"):
        SlurmSettings(type="slurm", scontrol=str(hanging), conf=tmp_path / "absent.conf").build(10)


def test_a_path_to_scontrol_starts_at_the_file_and_a_bare_name_does_not(tmp_path):
    def program(given):
        return SlurmSettings.model_validate({"type": "slurm", "scontrol": given}, context={"folder": tmp_path}).scontrol

    assert (program("./scontrol"), program("scontrol")) == (str(tmp_path / "scontrol"), "scontrol")


def test_a_timeout_of_zero_is_refused():
    with pytest.raises(ValidationError, match="greater than 0"):
        SlurmSettings(type="slurm", timeout=0)
