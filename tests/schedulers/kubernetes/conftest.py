import asyncio
from dataclasses import dataclass

import pytest

from healthguard.adapters.schedulers.base import Scheduler
from healthguard.adapters.schedulers.kubernetes.settings import KubernetesSettings
from tests.schedulers.kubernetes.support import Recorder, until


@dataclass
class Running:
    scheduler: Scheduler
    seen: Recorder
    watching: asyncio.Task

    async def apply(self, *intents):
        assert await self.scheduler.apply(intents) == {}

    async def stop_watching(self):
        """From here on, the scheduler knows only what it knew and what its own requests tell it."""
        self.watching.cancel()
        await asyncio.wait([self.watching])
        assert self.watching.cancelled(), self.watching.exception()

    async def stop(self):
        await self.stop_watching()
        await self.scheduler.close()


@pytest.fixture
async def start():
    """Starts a scheduler, and waits for its first list or its first failure."""
    started = []

    async def start(kubeconfig, **settings):
        scheduler = KubernetesSettings(type="kubernetes", kubeconfig=kubeconfig, **settings).build(interval=1)
        seen = Recorder()
        started.append(running := Running(scheduler, seen, asyncio.create_task(scheduler.watch(seen))))
        await until(lambda: seen.calls or running.watching.done())
        return running

    yield start
    for running in started:
        await running.stop()
