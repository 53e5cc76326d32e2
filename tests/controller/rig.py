"""A real controller, core, store and API in this process, with a scheduler and a pager that can be told to fail."""

import asyncio
from contextlib import asynccontextmanager
from dataclasses import dataclass

from aiohttp.test_utils import TestClient, TestServer

from healthguard.adapters.notifiers.base import Retry
from healthguard.adapters.store.store import Store
from healthguard.config.policies import load_policy
from healthguard.controller.controller import Adapters, Controller
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.server import HttpServer
from healthguard.core.core import Core
from healthguard.core.options import CoreOptions, Mode, PlannerOptions, Quota
from healthguard.features.base import install_features
from healthguard.model.findings import Severity
from healthguard.model.records import RecordKind
from healthguard.tools.demo.simulation import SimulatedScheduler

NAMES = ["gpu1", "gpu2", "gpu3"]


async def until(check):
    async with asyncio.timeout(60):
        while not (result := check()):
            await asyncio.sleep(0.005)
    return result


class Scheduler(SimulatedScheduler):
    def __init__(self):
        super().__init__(NAMES)
        self.calls = []
        self.refused = set()
        self.gate = asyncio.Event()
        """Writes hang while it is clear."""
        self.gate.set()

    async def apply(self, intents):
        self.calls.append(intents)
        await self.gate.wait()
        await super().apply([intent for intent in intents if intent.node not in self.refused])
        return {intent.node: "forbidden" for intent in intents if intent.node in self.refused}

    def out(self):
        return [name for name, view in self.views.items() if view.action.out]


class Pager:
    def __init__(self):
        self.messages = []
        self.down = False

    async def send(self, message):
        if self.down:
            raise Retry("it is down")
        self.messages.append(message)

    def told(self, key):
        return [message.status for message in self.messages if message.key == key]


class Clock:
    def __init__(self):
        self.now = 1_800_000_000.0

    def __call__(self):
        return self.now


@dataclass
class Rig:
    controller: Controller
    store: Store
    scheduler: Scheduler
    pagers: list
    clock: Clock
    client: TestClient

    async def post(self, report, **options):
        """Returns the status."""
        async with self.client.post("/v1/reports", json=report, **options) as reply:
            return reply.status

    async def status_of(self, path, **options):
        async with self.client.get(path, **options) as reply:
            return reply.status

    async def get(self, path):
        async with self.client.get(path, raise_for_status=True) as reply:
            return await (reply.json() if path.startswith("/v1") else reply.text())


@asynccontextmanager
async def running(folder, scheduler=None, sources=(), tokens=None, mode=Mode.ENFORCE, per_second=50, prepare=None):
    """`prepare` gets the controller before it starts."""
    scheduler, pagers, clock = scheduler or Scheduler(), {"first": Pager(), "second": Pager()}, Clock()
    terms = PlannerOptions("train", mode, Quota.parse("100%"), schedulers={"fake": None})
    options = CoreOptions(planner=terms, channels=dict.fromkeys(pagers, frozenset({Severity.PAGE})))
    store = await Store.open(folder)
    snapshot = await store.load()
    core = Core(load_policy([]), options, clock(), snapshot)
    controller = Controller(core, store, Adapters({"fake": scheduler}, sources, pagers), clock, keep_history=86400)
    install_features(controller, records=snapshot.records)
    api = HttpServer(
        controller,
        tokens if isinstance(tokens, ServerCredentials) else ServerCredentials(tokens),
        per_second,
        snapshot.records.get(RecordKind.ACCESS),
    )
    if prepare:
        prepare(controller)
    task = asyncio.create_task(controller.run())
    try:
        async with TestClient(TestServer(api.application())) as client:
            await until(lambda: controller.ready.is_set() or task.done())
            yield Rig(controller, store, scheduler, list(pagers.values()), clock, client)
    finally:
        task.cancel()
        await asyncio.wait([task])
        await store.close()
    assert task.cancelled(), task.exception()
