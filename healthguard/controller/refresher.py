"""Keeps open alerts alive in Alertmanager, which resolves whatever is not repeated.

Repeats do not pass through the outbox, and are stored nowhere. After a restart they go on for the incidents that each
channel has been told of and whose resolve has not been decided.
"""

import asyncio
from collections.abc import Iterator, Mapping

from healthguard.adapters.notifiers.alertmanager import Alertmanager
from healthguard.adapters.notifiers.base import Notifier
from healthguard.controller.controller import Controller
from healthguard.core.core import Core
from healthguard.core.incidents.findings import fault_of
from healthguard.core.incidents.incident import LIMIT
from healthguard.core.incidents.notifications import MAX_FINDINGS
from healthguard.core.options import Mode
from healthguard.core.planner.outcome import describe
from healthguard.model.findings import Finding, weight
from healthguard.model.messages import Message

LOOK_EVERY = 1.0


class Refresher:
    def __init__(self, controller: Controller, notifiers: Mapping[str, Notifier]) -> None:
        """Make it before the controller runs, so that what was stored cannot overwrite a newer message."""
        self._controller = controller
        self._notifiers = {
            channel: notifier
            for channel, notifier in notifiers.items()
            if isinstance(notifier, Alertmanager) and controller.mode is not Mode.OBSERVE
        }
        for channel, notifier in self._notifiers.items():
            for message, since in _still_firing(controller.core, channel, controller.clock()):
                notifier.remember(message, since)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as group:
            for channel, notifier in self._notifiers.items():
                group.create_task(self._repeat(notifier))
                group.create_task(self._watch(channel, notifier))

    async def _repeat(self, notifier: Alertmanager) -> None:
        try:
            while True:
                self._controller.supervisor.call("repeating alerts", notifier.refresh)
                await asyncio.sleep(notifier.refresh_every)
        finally:
            await notifier.close()

    async def _watch(self, channel: str, notifier: Alertmanager) -> None:
        while True:
            self._controller.stats.refresh_errors[channel] = notifier.trouble
            await asyncio.sleep(LOOK_EVERY)


def _still_firing(core: Core, channel: str, now: float) -> Iterator[tuple[Message, float]]:
    """Each with the time at which its incident opened."""
    by_incident: dict[str | None, list[Finding]] = {}
    for case in core.engine.findings:
        by_incident.setdefault(case.finding.incident, []).append(case.finding)
    for key, incident in core.incidents.incidents.items():
        if (told := incident.told.get(channel)) is None:
            continue
        findings, part = by_incident.get(key, []), told.part
        nodes = sorted(part.nodes if part else {node for member in incident.members.values() for node in member.nodes})
        if part:
            findings = [finding for finding in findings if fault_of(finding) in part.faults]
        message = Message(
            key=key,
            cluster=core.options.planner.cluster,
            status="firing",
            severity=told.severity,
            summary=part.summary if part else incident.summary,
            nodes=nodes,
            findings=sorted(findings, key=weight, reverse=True)[:MAX_FINDINGS],
            actions={
                node.name: describe(core.planner, node) for name in nodes if (node := core.engine.fleet.find(name))
            },
            link=core.options.incidents.link([] if incident.rule == LIMIT else nodes),
            time=now,
        )
        yield message, incident.opened
