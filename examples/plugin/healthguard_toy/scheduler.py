"""A scheduler whose whole cluster is one JSON file, such as {"gpu1": {"gpus": 8}}.

It calls a node that takes no new work "parked". It implements only what every scheduler must: `watch` and `apply`.
A real scheduler would be reached with `healthguard.api.HttpClient`, so that a slow answer blocks nothing else.
"""

import asyncio
from collections.abc import Sequence
from pathlib import Path

import msgspec

from healthguard.api import (
    Action,
    Intent,
    Mark,
    NodeView,
    Observer,
    Owner,
    RelativePath,
    Scheduler,
    SchedulerSettings,
    Wording,
)

US = "healthguard"


class ToyNode(msgspec.Struct, frozen=True, omit_defaults=True):
    gpus: int
    parked_by: str | None = None
    last_choice: bool = False
    mark: Mark | None = None
    """healthguard rebuilds its findings from this after it has lost its database."""


def view_of(name: str, node: ToyNode) -> NodeView:
    owner = {None: Owner.NOBODY, US: Owner.US}.get(node.parked_by, Owner.OTHERS)
    action = Action.CORDON if owner is Owner.US else Action.AVOID if node.last_choice else Action.NONE
    unreadable = node.mark is None and action is not Action.NONE
    return NodeView(name=name, gpus=node.gpus, action=action, stopped_by=owner, mark=node.mark, unreadable=unreadable)


def changed(node: ToyNode, intent: Intent) -> ToyNode:
    if intent.confirmed and node.parked_by != US and intent.action is not Action.NONE:
        return node  # A person has unparked the node since the intent was made.
    parked_by = node.parked_by
    if parked_by in (None, US):  # If someone else has parked the node, that stays as it is.
        parked_by = US if intent.action.out else None
    return ToyNode(node.gpus, parked_by, intent.action is Action.AVOID, intent.mark)


class ToyScheduler(Scheduler):
    def __init__(self, file: Path, interval: float) -> None:
        self._file, self._interval = file, interval
        self._observer: Observer | None = None
        self._views: dict[str, NodeView] | None = None
        """What the observer has been told. None if it needs the whole list."""

    async def watch(self, observer: Observer) -> None:
        self._observer, self._views = observer, None
        while True:
            try:
                self._report(self._read())
            except (OSError, msgspec.DecodeError) as error:
                self._views = None
                observer.failed(f"cannot read {self._file.name}: {error}")
            await asyncio.sleep(self._interval)

    async def apply(self, intents: Sequence[Intent]) -> dict[str, str]:
        try:
            before = self._read()
            after = before | {one.node: changed(before[one.node], one) for one in intents if one.node in before}
            if after != before:
                draft = self._file.with_suffix(".new")
                draft.write_bytes(msgspec.json.encode(after))
                draft.replace(self._file)
        except (OSError, msgspec.DecodeError) as error:
            return {one.node: f"cannot change {self._file.name}: {error}" for one in intents}
        self._report(after)
        return {one.node: "there is no such node" for one in intents if one.node not in after}

    def _report(self, nodes: dict[str, ToyNode]) -> None:
        assert self._observer, "healthguard calls `apply` only while `watch` runs"
        before, self._views = self._views, {name: view_of(name, node) for name, node in nodes.items()}
        if before is None:
            self._observer.synced(list(self._views.values()))
            return
        for name in before.keys() - nodes.keys():
            self._observer.removed(name)
        for name, view in self._views.items():
            if view != before.get(name):
                self._observer.changed(view)

    def _read(self) -> dict[str, ToyNode]:
        return msgspec.json.decode(self._file.read_bytes(), type=dict[str, ToyNode])


class ToySettings(SchedulerSettings):
    """The entry `{type: toy, file: nodes.json}` under `schedulers`."""

    wording = Wording(stopped="parked", stop="parking", resume_command=("toyctl", "unpark", "{node}"))

    file: RelativePath

    def build(self, interval: float) -> Scheduler:
        return ToyScheduler(self.file, interval)
