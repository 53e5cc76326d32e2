"""The real controller, store and built-in policy over a simulated fleet, on a fast clock.

Only the faults are scripted. Every finding, action and message in the story is the controller's own.
"""

import asyncio
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

from aiohttp import web
from msgspec import Struct

from healthguard.adapters.store.store import Store
from healthguard.config.policies import load_policy
from healthguard.controller.controller import Adapters, Controller
from healthguard.controller.http.access.credentials import ServerCredentials
from healthguard.controller.http.server import HttpServer
from healthguard.core.core import Core
from healthguard.core.decision import Decision
from healthguard.core.options import CoreOptions, PlannerOptions
from healthguard.features.base import install_features
from healthguard.model.findings import Severity
from healthguard.model.messages import Message
from healthguard.model.records import Snapshot
from healthguard.model.report import Signals
from healthguard.model.timing import TimingOptions
from healthguard.tools.demo.simulation import SimulatedFleet, SimulatedScheduler

NODES = 48
STEP = 30.0
MINUTES = 130
RUNS_FOR = 15.0
"""How many real seconds the story takes at the default speed."""
SPEED = MINUTES * 60 / RUNS_FOR
LIVE_STEP = 2.0
"""Seconds between reports once the story is over and the clock runs at its true speed."""


class StoryLine(Struct):
    """One moment of the story."""

    minute: float
    kind: str
    node: str
    text: str


def _script(fleet: SimulatedFleet) -> dict[int, tuple[str, str, Callable[[], None]]]:
    """By minute: the node, what happens to it, and how."""
    node = fleet.nodes
    slow: dict[int, Signals] = {2: {"sm_clock": 1410, "power": 400, "power_limit": 400, "throttle_power_cap": 1}}
    idle: dict[int, Signals] = {5: {"util": 0, "sm_active": 0, "tensor_active": 0, "power": 75}}
    return {
        1: ("gpu21", "a job leaves GPU 5 idle", lambda: node["gpu21"].forced.update(idle)),
        2: ("gpu45", "GPU 2 is capped at 400 W; colour by sm_clock", lambda: node["gpu45"].forced.update(slow)),
        4: ("gpu03", "a buggy kernel logs Xid 13", lambda: node["gpu03"].log_xid(1, 13, "Graphics Exception")),
        10: ("gpu07", "GPU 3 logs Xid 79", lambda: node["gpu07"].log_xid(3, 79, "GPU has fallen off the bus.")),
        25: ("gpu12", "GPU 6 starts to correct errors", lambda: node["gpu12"].errors_per_second.update({6: 1.5})),
        45: ("gpu07", "an engineer reboots the node", node["gpu07"].reboot),
        55: ("gpu[36-39]", "job 4709 hangs, and looks 100% busy", lambda: fleet.hang("4709")),
        75: ("gpu30", "a fan fails beside GPU 0", lambda: node["gpu30"].heat.update({0: 0.0})),
        100: ("gpu[36-39]", "its owner restarts job 4709", lambda: fleet.restart("4709")),
    }


class _Narrator:
    """Describes the controller's decisions, and stands in for the pager and the ticket system."""

    def __init__(self, tell: Callable[[StoryLine], None]) -> None:
        self.minute = 0.0
        self._tell = tell
        self._open: set[str] = set()

    def say(self, kind: str, node: str, text: str) -> None:
        self._tell(StoryLine(self.minute, kind, node, text))

    def decided(self, decision: Decision) -> None:
        for finding in decision.findings:
            where = finding.node or f"job {finding.subject}"
            if finding.cleared is not None:
                self.say("cleared", where, f"{finding.rule}: {finding.cleared_because}")
            elif finding.id not in self._open:
                self._open.add(finding.id)
                quiet = " (recorded only)" if finding.severity is Severity.INFO else ""
                self.say("finding", where, f"{finding.rule}: {finding.summary}{quiet}")
        for change in decision.action_changes:
            if change.action.out:
                self.say("out", change.node, f"{change.action}: no new work lands here")
            else:
                self.say("back", change.node, "the node returns to service")

    async def send(self, message: Message) -> None:
        firing = message.status == "firing"
        text = message.summary if firing else f"the {message.severity} is resolved"
        self.say(message.severity if firing else "resolved", ",".join(message.nodes), text)


class Demo:
    """Owns the simulated fleet, its clock and its controller. `healthguard demo` calls `play`."""

    def __init__(self, store: Store, tell: Callable[[StoryLine], None]) -> None:
        self._fleet, self._narrator = SimulatedFleet(NODES), _Narrator(tell)
        # The story ends at about the present time.
        start = time.time() // STEP * STEP - MINUTES * 60
        options = CoreOptions(
            TimingOptions(interval=STEP),
            PlannerOptions("demo", schedulers={"simulated": None}),
            channels={"on-call": frozenset({Severity.TICKET, Severity.PAGE})},
        )
        scheduler = SimulatedScheduler(list(self._fleet.nodes))
        adapters = Adapters({"simulated": scheduler}, notifiers={"on-call": self._narrator})
        core = Core(load_policy([]), options, start, Snapshot())
        self.controller = Controller(core, store, adapters, lambda: start + self._narrator.minute * 60, 86400)
        install_features(self.controller, simulated=True)
        self.controller.listeners = [self._narrator.decided]
        self.url = ""

    async def play(self, speed: float) -> None:
        script = _script(self._fleet)
        for step in range(int(MINUTES * 60 / STEP)):
            minute = self._narrator.minute = step * STEP / 60
            if minute in script:
                name, text, happen = script[int(minute)]
                self._narrator.say("simulated", name, text)
                happen()
            await asyncio.gather(self._step(STEP), asyncio.sleep(STEP / speed))

    async def carry_on(self) -> None:
        """Keeps the fleet reporting, in real time, until it is cancelled."""
        while True:
            self._narrator.minute += LIVE_STEP / 60
            await asyncio.gather(self._step(LIVE_STEP), asyncio.sleep(LIVE_STEP))

    async def _step(self, elapsed: float) -> None:
        """The simulated clock stands still until the controller has done all that this moment asks."""
        controller = self.controller
        for report in self._fleet.reports(controller.clock(), elapsed):
            controller.report(report)
        controller.decide()
        await controller.stored()
        while any(reconciler.pending for reconciler in controller.reconcilers.values()) or any(
            notifier.pending for notifier in controller.dispatcher.status()
        ):
            await asyncio.sleep(0.002)


@asynccontextmanager
async def running_demo(tell: Callable[[StoryLine], None]) -> AsyncIterator[Demo]:
    """The demo's controller runs, and serves the web UI on a free loopback port, until the block ends."""
    async with AsyncExitStack() as stack:
        store = await Store.open(Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="healthguard-demo-"))))
        stack.push_async_callback(store.close)
        demo = Demo(store, tell)
        group = await stack.enter_async_context(asyncio.TaskGroup())
        stack.callback(group.create_task(demo.controller.run()).cancel)
        application = HttpServer(demo.controller, ServerCredentials(), reports_per_second=1).application()
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=1)
        await runner.setup()
        stack.push_async_callback(runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        demo.url = f"http://127.0.0.1:{runner.addresses[0][1]}/"
        await demo.controller.ready.wait()
        yield demo
