"""An in-memory scheduler that keeps the contract of `schedulers.base`, and what an admin can do to its nodes."""

import itertools
from dataclasses import dataclass, field, replace

from healthguard.model.drains import DrainStatus
from healthguard.model.findings import Action, State
from healthguard.model.scheduling import Mark, NodeView, Owner

_serial = itertools.count()


@dataclass
class Machine:
    name: str
    uid: str = field(default_factory=lambda: f"uid-{next(_serial)}")
    boot: int = 1
    labels: dict = field(default_factory=dict)
    gpus: int | None = 8
    whole_gpus: int | None = None
    taint: Action = Action.NONE
    stopped_by: Owner = Owner.NOBODY
    their_reason: str | None = None
    our_reason: str = ""
    mark: Mark | None = None
    damaged: bool = False
    state: State = State.HEALTHY
    maintenance: str | None = None
    reservation: str | None = None
    automation: str | None = None
    last_automation: str | None = None
    powered_down: bool = False
    taints: tuple = ()
    later_taints: tuple = ()

    @property
    def action(self):
        if self.stopped_by is Owner.US:
            return Action.CORDON
        return Action.TAINT if self.taint.out and self.stopped_by is Owner.NOBODY else self.taint

    def view(self):
        return NodeView(
            name=self.name,
            uid=self.uid,
            taints=self.taints,
            later_taints=self.later_taints,
            boot_id=f"boot-{self.boot}",
            gpus=self.gpus,
            whole_gpus=self.whole_gpus,
            labels=self.labels,
            maintenance=self.maintenance,
            reservation=self.reservation,
            automation=self.automation,
            last_automation=self.last_automation,
            powered_down=self.powered_down,
            action=self.action,
            stopped_by=self.stopped_by,
            reason=self.their_reason or self.our_reason or None,
            mark=self.mark,
            unreadable=self.damaged,
            drift="" if self.state is State.HEALTHY else f"{self.state} {self.our_reason}",
        )


class Cluster:
    """With `drains`, it is like Slurm: every out-mark is a drain. Otherwise a taint stands beside the cordon."""

    def __init__(self, name, nodes, drains=False):
        self.name, self.drains = name, drains
        self.nodes = {node: Machine(node) for node in nodes}
        self.observer = None
        self.slow = False
        """Writes stay in flight."""
        self.failing = False
        self.loses_replies = False
        """Writes take effect, and are reported as failed."""
        self.writes = []
        self.work = {}
        """By node: the names of its jobs."""
        self.protected = {}
        """By job: why it cannot be evicted."""
        self.mute = False
        """Questions about work get no answer."""
        self.evicted, self.reboots = [], []

    def __getitem__(self, name):
        return self.nodes[name]

    def connect(self, observer):
        self.observer = observer
        observer.synced([node.view() for node in self.nodes.values()])

    def apply(self, intent, uid):
        """Returns the cause of a failure. `uid` is that of the node for which the write was begun."""
        node = self.nodes.get(intent.node)
        if self.failing or node is None or node.uid != uid:
            return "the scheduler refused"
        if intent.confirmed and intent.action is not Action.NONE and node.stopped_by is Owner.NOBODY:
            return None
        stops = intent.action.out if self.drains else intent.action.rank >= Action.CORDON.rank
        wanted = replace(
            node,
            taint=Action.NONE if self.drains and stops else min(intent.action, Action.CORDON, key=lambda a: a.rank),
            stopped_by=Owner.OTHERS if node.stopped_by is Owner.OTHERS else Owner.US if stops else Owner.NOBODY,
            our_reason=intent.reason,
            mark=intent.mark,
            damaged=False,
            state=intent.state,
        )
        if wanted != node:
            self.writes.append(intent)
            self.edit(intent.node, **vars(wanted))
        return "the reply was lost" if self.loses_replies else None

    def empty(self, request):
        """Work that is told to end is gone by the next question."""
        work = tuple(self.work.get(request.node, ()))
        to_end = tuple(job for job in work if not request.only or any(job in (gpu.jobs or ()) for gpu in request.only))
        if not request.evict:
            return DrainStatus(work=work)
        ending = [job for job in to_end if job not in self.protected]
        self.evicted += ending
        self.work[request.node] = [job for job in work if job not in ending]
        blocked = next((self.protected[job] for job in to_end if job in self.protected), None)
        return DrainStatus(work=work, to_end=to_end, blocked=blocked, ending=tuple(ending) if blocked else ())

    def edit(self, node, /, **changes):
        self.nodes[node] = replace(self.nodes[node], **changes)
        if self.observer:
            self.observer.changed(self.nodes[node].view())

    def cordon(self, name, reason=None):
        self.edit(name, stopped_by=Owner.OTHERS, their_reason=reason)

    def uncordon(self, name):
        self.edit(name, stopped_by=Owner.NOBODY, their_reason=None)

    def reboot(self, name):
        self.edit(name, boot=self[name].boot + 1)

    def damage_mark(self, name):
        if self[name].mark:
            self.edit(name, mark=None, damaged=True)

    def delete(self, name):
        gone = self.nodes.pop(name)
        if self.observer:
            self.observer.removed(name)
        return gone

    def create(self, name, **fields):
        self.nodes[name] = Machine(name)
        self.edit(name, **fields)

    def recreate(self, name):
        gone = self.delete(name)
        self.create(name, boot=gone.boot, labels=gone.labels)
