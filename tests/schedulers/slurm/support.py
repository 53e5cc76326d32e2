"""Intents, an observer, a running watch and the ways into a cluster, for the tests of the Slurm scheduler."""

import asyncio
import contextlib
import importlib.util
import os
import subprocess
import sys

from healthguard.adapters.schedulers.slurm.settings import SlurmSettings
from healthguard.model.findings import Action, Severity
from healthguard.model.scheduling import MARK_VERSION, Intent, Mark, MarkedFinding
from healthguard.model.signals import Scope


def mark(subject="GPU-a1", action=Action.CORDON):
    finding = MarkedFinding("fatal-xid", Scope.GPU, subject, Severity.PAGE, action, 1798200000.25, "6b1f", "0000:3b:00")
    return Mark(MARK_VERSION, "train", (finding,), {"agent": "6b1f"})


def cordon(node="n1", reason="Xid 79 on GPU 0", subject="GPU-a1", confirmed=False):
    return Intent(node=node, action=Action.CORDON, reason=reason, mark=mark(subject), confirmed=confirmed)


def avoid(node="n1"):
    return Intent(node=node, action=Action.AVOID, reason="ECC errors", mark=mark(action=Action.AVOID))


def release(node="n1"):
    return Intent(node=node, action=Action.NONE)


def pyslurm_imports():
    if importlib.util.find_spec("pyslurm") is None:
        return False
    env = {**os.environ, "PYSLURM_DISABLE_AUTO_INIT": "1"}
    return subprocess.run([sys.executable, "-c", "import pyslurm"], env=env, capture_output=True).returncode == 0


def settings_for(cluster, via, **settings):
    rest = {"url": cluster.url, "token_file": cluster.token_file} if via == "rest" else {}
    given = {"conf": cluster.conf, "scontrol": cluster.program("scontrol"), **rest, **settings}
    return SlurmSettings(type="slurm", via=via, **given)


class Heard:
    def __init__(self):
        self.views = {}
        self.calls = []

    def synced(self, views):
        self.views = {view.name: view for view in views}
        self.calls.append(("synced", sorted(self.views)))

    def changed(self, view):
        self.views[view.name] = view
        self.calls.append(("changed", view))

    def removed(self, name):
        del self.views[name]
        self.calls.append(("removed", name))

    def failed(self, cause):
        self.calls.append(("failed", cause))

    def of(self, kind):
        return [detail for call, detail in self.calls if call == kind]


async def until(check):
    async with asyncio.timeout(30):
        while not check():
            await asyncio.sleep(0.01)


@contextlib.asynccontextmanager
async def watching(scheduler):
    heard = Heard()
    task = asyncio.create_task(scheduler.watch(heard))
    try:
        await until(lambda: heard.calls or task.done())
        yield heard
    finally:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
        await scheduler.close()
