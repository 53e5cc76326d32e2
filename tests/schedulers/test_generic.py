"""What a scheduler gets by default when it implements only `watch` and `apply`."""

import asyncio
from typing import Literal

import pytest
from msgspec.structs import replace

from healthguard.adapters.schedulers.base import MarkedNode, Scheduler
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from healthguard.adapters.schedulers.settings import SchedulerSettings
from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.checkup import Level, Needs
from healthguard.model.drains import DrainRequest
from healthguard.model.errors import UserError
from healthguard.model.findings import Action
from healthguard.model.scheduling import MARK_VERSION, Mark, NodeView, Owner


class Minimal(Scheduler):
    def __init__(self, failure):
        self.failure, self.observer = failure, None
        self.views = {
            "clean": NodeView(name="clean"),
            "theirs": NodeView(name="theirs", stopped_by=Owner.OTHERS),
            "ours": NodeView(name="ours", action=Action.CORDON, mark=Mark(MARK_VERSION, "train", ())),
            "leftover": NodeView(name="leftover", drift="a label"),
        }

    async def watch(self, observer):
        self.observer = observer
        try:
            match self.failure:
                case "raises":
                    raise OSError("no route")
                case "returns":
                    return
                case "reports":
                    observer.failed("access denied")
                case None:
                    observer.synced(list(self.views.values()))
            await asyncio.Event().wait()
        finally:
            self.observer = None

    async def apply(self, intents):
        for intent in intents:
            self.views[intent.node] = replace(self.views[intent.node], action=intent.action, mark=intent.mark, drift="")
            self.observer.changed(self.views[intent.node])
        return {}


class MinimalSettings(SchedulerSettings):
    type: Literal["minimal"] = "minimal"
    failure: str | None = None

    def build(self, interval):
        return Minimal(self.failure)


async def test_the_cleaner_lifts_only_our_marks_and_does_so_while_the_watch_runs():
    cleaner = MinimalSettings().cleaner()
    assert await cleaner.controllers() == []
    assert await cleaner.find() == [MarkedNode("ours", ("mark",), "train"), MarkedNode("leftover", ("mark",), None)]
    assert await cleaner.lift(["ours", "leftover"]) == {}
    assert await cleaner.find() == []
    await cleaner.close()


@pytest.mark.parametrize(
    ("failure", "error"), [("raises", "no route"), ("reports", "access denied"), ("returns", "no list of nodes")]
)
async def test_a_scheduler_that_cannot_be_read_is_neither_clean_nor_healthy(failure, error):
    settings = MinimalSettings(failure=failure)
    with pytest.raises(UserError, match=error):
        await settings.cleaner().find()
    with pytest.raises(UserError, match=error):
        await settings.probe("minimal", Needs())


async def test_the_probe_says_what_it_did_not_check_and_what_the_scheduler_cannot_do():
    assert await MinimalSettings().probe("minimal", Needs()) == []
    unchecked, evicts, ends = await MinimalSettings().probe("minimal", Needs(writes=True, evicts=True, ends_jobs=True))
    assert (unchecked.severity, unchecked.check) == (Level.NOTE, "scheduler.unchecked")
    assert (evicts.severity, ends.severity) == (Level.ERROR, Level.ERROR)
    assert "evicts work" in evicts.summary and "ends jobs" in ends.summary


async def test_a_node_whose_work_cannot_be_listed_is_never_empty():
    status = (await Minimal(None).empty([DrainRequest(node="ours", evict=True)]))["ours"]
    assert not status.empty and "cannot list or evict work" in status.error


def test_each_scheduler_shows_its_own_resume_command_or_none():
    assert KubernetesSettings.wording.resume("gpu1") == "kubectl uncordon gpu1"
    assert SlurmSettings.wording.resume("a b") == "scontrol update 'nodename=a b' state=resume"
    assert MinimalSettings.wording.resume("gpu1") is None
