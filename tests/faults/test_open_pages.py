"""A page about the controller itself, from one run to the next."""

import asyncio
from contextlib import asynccontextmanager

from healthguard.controller.dispatcher import DirectSender
from healthguard.controller.self_alerts import DECISIONS, OpenPages, SelfAlert
from healthguard.core.options import CoreOptions
from healthguard.model.findings import Severity
from tests.controller.rig import Pager, until

KEY = "default-controller"


@asynccontextmanager
async def run(pager, *folders):
    options = CoreOptions(channels={"pager": frozenset({Severity.PAGE})})
    alert = SelfAlert(*DECISIONS, DirectSender({"pager": pager}), options, lambda: 0.0, OpenPages(folders, "me"))
    task = asyncio.create_task(alert.run())
    yield alert
    task.cancel()


async def turns():
    for _ in range(20):
        await asyncio.sleep(0)


async def test_the_next_run_resolves_it_once_it_knows_and_the_one_after_says_nothing(tmp_path):
    pager, folders = Pager(), (tmp_path / "missing", tmp_path)
    async with run(pager, *folders) as alert:
        alert.set("a bug")
        await until(lambda: pager.messages)
    async with run(pager, *folders) as alert:
        await turns()
        assert pager.told(KEY) == ["firing"]
        alert.set(None)
        await until(lambda: not list(tmp_path.iterdir()))
    async with run(pager, *folders) as alert:
        alert.set(None)
        await turns()
    assert pager.told(KEY) == ["firing", "resolved"]
